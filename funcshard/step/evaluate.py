"""Using a state without training it: `gather`, `bind` and `eval_step`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

import optree
from torch import Tensor

from funcshard.data.batch import Splitter
from funcshard.functional.messages import check_choice, digest
from funcshard.functional.precision import autocast
from funcshard.parallel.shard_group import full_copy, is_distributed
from funcshard.parallel.views import identity_of
from funcshard.parallel.world import connect
from funcshard.runtime.interrupts import guarded, held
from funcshard.runtime.tracebacks import filtered, filtered_context
from funcshard.state.state import State, opened, storage_of
from funcshard.state.storage import Storage
from funcshard.step.bind import Weights, unsharded
from funcshard.step.call import calling
from funcshard.step.inputs import LossFn, Opener, check_unchanged
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.microbatches import Loop
from funcshard.step.patience import for_an_evaluation
from funcshard.step.totals import Outputs, sum_over_ranks
from funcshard.step.writes import agree_on_writes, changed_values, refuse

T = TypeVar("T")

WEIGHTS = ("params", "ema")


@filtered
def gather(tree: T) -> T:
    """Plain, full copies of the tensors in `tree`. If any is sharded, all ranks must call this."""
    leaves, structure = optree.tree_flatten(tree)  # type: ignore[arg-type, var-annotated]

    def copies() -> Any:
        return structure.unflatten(full_copy(x) if isinstance(x, Tensor) else x for x in leaves)

    pairs = zip(structure.paths(), leaves, strict=True)
    sharded = [(path, identity_of(leaf)) for path, leaf in pairs if is_distributed(leaf)]
    if not sharded:
        return copies()
    call = connect().collective_call(f"gather of tree {digest(sharded)}")
    with call as coordinator, coordinator.lockstep():
        return copies()


@filtered_context
@contextmanager
def bind(state: State, *, weights: str = "params") -> Iterator[Any]:
    """The module with the state's `"params"` or `"ema"` weights, in eval mode, without gradients.

    One rank alone may bind the live weights, below `shard="params"`. Sharded weights need all
    ranks to enter the block, though each may then run whatever it likes, or nothing. Buffer writes
    are dropped, and the module gets its own tensors and modes back on exit.
    """
    storage = storage_of(state)
    slots, device = storage.model.slots, storage.shard_group.device
    check_weights(storage, weights)
    with guarded(), ExitStack() as stack:
        if weights == "ema" or storage.flat_shards or storage.edited():
            stack.enter_context(opened(state, f"bind of {weights}"))
        check_unchanged(storage)
        leaves = stack.enter_context(unsharded(storage, weights))
        if not storage.flat_shards:
            stack.close()  # The weights are full now, so this rank needs the others no longer.
        cast = autocast(storage.config.precision, device)
        # The block may well compare the bound weights with the module's own parameters.
        views = storage.model.own_copies.unreadable(storage.group_of, parameters=False)
        with storage.binding(), leaves.watching(), leaves.evaluating(), cast, views:
            yield slots.model
        if values := changed_values(leaves)[0]:
            if storage.shard_group.world.size > 1:
                refuse(list(values), "the other ranks cannot follow a write in fs.bind")
            with held():
                storage.write(values, weights)


def eval_step(
    loss_fn: LossFn | None = None, *, microbatches: int = 1, weights: str = "params"
) -> Callable[..., Any]:
    """Turn `loss_fn` into `evaluate(state, batch, ...) -> metrics`, which consumes nothing.

    The loss and `aux` are weighted over microbatches and ranks as in `train_step`, in eval mode
    and without gradients. To cover a whole loader, pass `fs.Microbatches(loader)` as the batch.
    Each call since the last step draws new random numbers, the same for either `weights`.
    """
    splitter = Splitter(microbatches)
    check_choice("weights", weights, WEIGHTS)
    if loss_fn is None:
        return partial(eval_step, microbatches=microbatches, weights=weights)

    open_call = Opener(loss_fn, splitter, lambda storages: check_weights(storages[0], weights))

    def evaluate(state: State, batch: Any, *args: Any, **kwargs: Any) -> Metrics:
        def run(part: Any, examples: int) -> None:
            with call.microbatch(next(numbers), storage.attributes, salt):
                outputs.append(call.run(part, examples, call.weights[0].buffers)[1])

        with open_call(state, f"an evaluation of {weights}", batch, args, kwargs) as inputs:
            storage, coordinator = storage_of(state), inputs.storage.coordinator
            salt, outputs, numbers = storage.count_evaluation(weights), Outputs(), count()
            with calling(loss_fn, inputs.arguments, weights) as call:
                if weights != "params":  # A rank may have had no memory for the average's cast.
                    coordinator.exchange()
                # It sums no gradient, so its schedule need not wait for an update.
                known = {**storage.schedules, **storage.learned}
                loop = Loop(inputs, known, meet_after_each=bool(coordinator.sizes))
                with loop.following(), for_an_evaluation(storage), ExitStack() as stack:
                    for each in call.weights:
                        stack.enter_context(each.evaluating())
                    loop.run(run, lambda: None)
                coordinator.exchange()  # A module's `train` may have needed its weights.
            # What forward writes to the average, or to the frozen leaves with it, is dropped.
            _keep_writes(storage, call.weights[weights != "params" :])
            return deferred_metrics(sum_over_ranks(storage, outputs))

    return filtered(evaluate)


def _keep_writes(storage: Storage, bound: list[Weights]) -> None:
    if any(storage.coordinator.exchange(any(each.log.written() for each in bound))):
        writes = agree_on_writes(bound)
        with storage.coordinator.lockstep():
            for each, values in writes.items():
                each.write(values)


def check_weights(storage: Storage, weights: str) -> None:
    check_choice("weights", weights, WEIGHTS)
    if weights == "ema" and storage.config.ema is None:
        raise ValueError("This state keeps no EMA. Pass ema=fs.EMA(decay) to fs.init.")
