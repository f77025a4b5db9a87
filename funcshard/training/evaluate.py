"""Using a state without training it: `gather`, `bind` and `eval_step`."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import optree
from torch import Tensor

from funcshard.distributed.interrupts import guarded
from funcshard.distributed.team import is_distributed, whole_copy
from funcshard.distributed.world import connect
from funcshard.functional.messages import check_choice, check_count
from funcshard.functional.notes import bound
from funcshard.functional.precision import autocast
from funcshard.training.batch import split
from funcshard.training.call import Call, LossFn, refresh_edited
from funcshard.training.lend import lend
from funcshard.training.metrics import Metrics, total
from funcshard.training.state import State, opened, store_of
from funcshard.training.store import Store
from funcshard.training.writes import forbidding_writes

T = TypeVar("T")

WEIGHTS = ("params", "ema")


def gather(tree: T) -> T:
    """Plain, whole copies of the tensors in `tree`. If any is sharded, all ranks must call this."""
    leaves, structure = optree.tree_flatten(tree)  # type: ignore[arg-type, var-annotated]

    def copies() -> Any:
        return structure.unflatten(whole_copy(x) if isinstance(x, Tensor) else x for x in leaves)

    pairs = zip(structure.paths(), leaves, strict=True)
    sharded = [(path, leaf.shape, leaf.dtype) for path, leaf in pairs if is_distributed(leaf)]
    if not sharded:
        return copies()
    digest = hashlib.sha256(repr(sharded).encode()).hexdigest()[:8]
    with connect().together(f"gather of tree {digest}") as session, session.lockstep():
        return copies()


@contextmanager
def bind(state: State, *, weights: str = "params") -> Iterator[Any]:
    """The module with the state's `"params"` or `"ema"` weights, in eval mode, without gradients.

    One rank alone may bind the live weights, below `shard="params"`. Sharded weights need all
    ranks to enter the block, though each may then run whatever it likes, or nothing. Buffer writes
    are dropped, and the module gets its own tensors and modes back on exit.
    """
    store = store_of(state)
    recipe = store.recipe
    check_weights(store, weights)
    with guarded(), ExitStack() as stack:
        if weights == "ema" or store.sheets or store.edited():
            stack.enter_context(store.together(f"bind of {weights}"))
            refresh_edited([store])
        loan = stack.enter_context(lend(store, weights))
        if not store.sheets:
            stack.close()  # The weights are whole now, so this rank needs the others no longer.
        stack.callback(setattr, store, "bound", store.bound)
        store.bound = True
        with bound(recipe.slots, store.progress.notes), recipe.slots.evaluating():
            loan.bind(store.buffers)
            with forbidding_writes(loan), autocast(recipe.precision, recipe.team.device):
                yield recipe.slots.model


def eval_step(
    loss_fn: LossFn | None = None, *, microbatches: int = 1, weights: str = "params"
) -> Callable[..., Any]:
    """Turn `loss_fn` into `evaluate(state, batch, ...) -> metrics`, which consumes nothing.

    The loss and `aux` are weighted over microbatches and ranks as in `train_step`, in eval mode
    and without gradients. To average over several batches, weight each by `metrics.weight`.
    Each call since the last step draws new random numbers, the same for either `weights`.
    """
    check_count("microbatches", microbatches)
    check_choice("weights", weights, WEIGHTS)
    if loss_fn is None:
        return partial(eval_step, microbatches=microbatches, weights=weights)

    def evaluate(state: State, batch: Any, *args: Any, **kwargs: Any) -> Metrics:
        with opened(state, f"an evaluation of {weights}") as (store, session):
            check_weights(store, weights)
            call = Call(loss_fn, store, args, kwargs)
            readings = []
            call.salt = store.count_evaluation(weights)
            with call.open(weights), ExitStack() as stack:
                for each in call.stores:
                    stack.enter_context(each.recipe.slots.evaluating())
                for number, (part, examples) in enumerate(split(batch, microbatches)):
                    with call.microbatch(number, store.progress.notes):
                        readings.append(call.run(part, examples, store.buffers))
            totals = total(session, readings)
        return Metrics(loss=totals.loss, aux=totals.aux, weight=totals.weight)

    return evaluate


def check_weights(store: Store, weights: str) -> None:
    check_choice("weights", weights, WEIGHTS)
    if weights == "ema" and store.recipe.ema is None:
        raise ValueError("This state keeps no EMA. Pass ema=fs.EMA(decay) to fs.init.")
