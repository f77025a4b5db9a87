"""Using a state without training it: `gather`, `bind` and `eval_step`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import optree
from torch import Tensor

from funcshard.capture.capturer import Capturer, Program
from funcshard.capture.replay import Replay
from funcshard.data.batch import Microbatches, Splitter
from funcshard.distributed.shard_group import full_copy, is_distributed
from funcshard.distributed.views import identity_of
from funcshard.distributed.world import connect
from funcshard.memory.budget import name_the_cure
from funcshard.module.precision import autocast
from funcshard.runtime.allocator import capped
from funcshard.runtime.interrupts import deliver, guarded
from funcshard.runtime.messages import check_choice, check_flag, digest
from funcshard.runtime.tracebacks import filtered, filtered_context
from funcshard.state.state import State, opened, storage_of
from funcshard.state.storage import Storage
from funcshard.state.take_up import needs_take_up
from funcshard.step.call import calling
from funcshard.step.inputs import Inputs, LossFn, Opener, check_can_capture, check_unchanged
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.microbatches import Loop
from funcshard.step.repeat import Fitter, has_budget
from funcshard.step.totals import Outputs, Totals, sum_over_ranks
from funcshard.step.weights import Role, Weights, bound
from funcshard.step.writes import changed_values, has_written, keep_writes, refuse, write

T = TypeVar("T")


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
    """The module with the state's weights, in eval mode, without gradients.

    `weights` is `"params"`, `"ema"`, or the name of one of several averages.
    One rank alone may bind the live weights, below `shard="params"`. Sharded weights need all
    ranks to enter the block, though each may then run whatever it likes, or nothing. They are
    gathered once if they fit in half of the free memory. Buffer writes are dropped, and on exit
    the module has the weights and modes that it had before.
    """
    with bound_for_the_user(state, weights) as leaves:
        storage = leaves.storage
        with leaves.evaluating(), autocast(storage.config.precision, storage.shard_group.device):
            yield storage.model.slots.model


@contextmanager
def bound_for_the_user(
    state: State, weights: str, role: Role = "reads", keep_after: int = 0
) -> Iterator[Weights]:
    """The block is the user's code, in which a rank needs the others only for sharded weights."""
    storage = storage_of(state)
    check_weights(storage, weights)
    with guarded(), ExitStack() as stack:
        call = stack.enter_context(ExitStack())
        if weights != "params" or storage.flat_shards or needs_take_up(storage):
            call.enter_context(opened(state, f"bind of {weights}"))
        check_unchanged(storage)
        leaves = stack.enter_context(bound(storage, weights, role=role, keep_after=keep_after))
        if not leaves.are_lazy:
            call.close()
        with storage.binding(weights), _within_budget(storage):
            deliver()
            yield leaves
        if values := changed_values(leaves):
            if storage.shard_group.world.size > 1:
                refuse(values, "the other ranks cannot follow a write in fs.bind")
            with storage.collective_call("a write in fs.bind"):
                write(storage, values, weights)


@contextmanager
def _within_budget(storage: Storage) -> Iterator[None]:
    budget, device = storage.config.budget, storage.shard_group.device
    try:
        with capped(device, budget.bytes) if budget else nullcontext():
            yield
    except RuntimeError as error:
        name_the_cure(error, has_budget=budget is not None)
        raise


def eval_step(
    loss_fn: LossFn | None = None,
    *,
    microbatches: int | str = 1,
    weights: str = "params",
    capture: bool = False,
) -> Callable[..., Any]:
    """Turn `loss_fn` into `evaluate(state, batch, ...) -> metrics`, which consumes nothing.

    The loss and `aux` are weighted over microbatches and ranks as in `train_step`, in eval mode
    and without gradients. To cover a whole loader, pass `fs.Microbatches(loader)` as the batch.
    Each call since the last step draws new random numbers, the same for either `weights`.
    With `capture`, a batch is replayed as in `train_step`, and so is each item of a loader.
    """
    splitter = Splitter(microbatches)
    check_flag("capture", capture)
    if loss_fn is None:
        return partial(eval_step, microbatches=microbatches, weights=weights, capture=capture)

    def check(storages: list[Storage]) -> None:
        check_weights(storages[0], weights)
        if capture:
            check_can_capture(storages)
        if capture and weights != "params" and storages[0].offload:
            raise ValueError("capture=True cannot read an average that offload keeps on the host.")

    open_call, name = Opener(loss_fn, check, trains=False), f"an evaluation of {weights}"
    capturer, fitted = Capturer(open_call), Fitter(open_call, loss_fn)

    def evaluate(state: State, batch: Any, *args: Any, **kwargs: Any) -> Metrics:
        evaluation = _Evaluation(loss_fn, weights)
        program = Program(evaluation.run, evaluation.record, evaluation.replay, consumes=False)

        def run(batch: Any) -> Totals:
            if capture:
                return capturer(program, state, name, partial(splitter, batch), args, kwargs)
            return fitted(evaluation.run, state, name, splitter, batch, args, kwargs)

        # A loader's items are not kept, so each is a call of its own where it may run again.
        if not isinstance(batch, Microbatches) or not (capture or has_budget(state)):
            return deferred_metrics(run(batch))
        items, totals = (item for item, _ in splitter(batch).parts), None
        while totals is None or evaluation.has_data:
            earlier, totals = totals, run(Microbatches(islice(items, 1)))
            # This waits for the item before, so the host stays one ahead and holds no more.
            totals.download.earlier = earlier and earlier.download.result()
            evaluation.first += 1
        return deferred_metrics(totals)

    return filtered(evaluate)


class _Evaluation:
    """One call of an `eval_step`. Each item of a loader may be a run of its own."""

    def __init__(self, loss_fn: LossFn, weights: str) -> None:
        self._loss_fn, self._weights = loss_fn, weights
        self.first = 0
        """The number of the run's first microbatch."""
        self.has_data = False
        """Whether any rank had some in the last run."""
        self._salt = 0

    def _begin(self, inputs: Inputs) -> None:
        self._salt = self._salt or inputs.storage.count_evaluation(self._weights)
        self.has_data = inputs.has_data

    def run(self, inputs: Inputs) -> Totals:
        self._begin(inputs)
        storage, coordinator, weights = inputs.storage, inputs.storage.coordinator, self._weights
        outputs = Outputs()
        storage.full_weights.wait()
        with calling(inputs, weights) as call:
            if weights != "params":  # A rank may have had no memory for the average's cast.
                coordinator.exchange()
            # It sums no gradient, so its schedule need not wait for an update.
            known = {**storage.schedules, **storage.learned}
            loop = Loop(inputs, known, meet_after_each=bool(coordinator.sizes))
            collectives = call.count_collectives()
            with loop.following(), ExitStack() as stack:
                for each in call.weights:
                    stack.enter_context(each.evaluating())
                for number, part in enumerate(loop.over(inputs.split.parts, list), self.first):
                    # It may cover a whole loader, so handlers run meanwhile. Not if the loss has
                    # collectives: another rank may be in the next one, and would hear nothing.
                    deliver(between_microbatches=call.count_collectives() == collectives)
                    with inputs.guard(), call.microbatch((number, self._salt), None):
                        outputs.append(call.loss(self._loss_fn, *part)[1])
            if weights != "params":  # What forward writes beside an average is dropped.
                call.weights[0].drop_writes()
            wrote = coordinator.exchange([has_written(each) for each in call.weights])
            for each, *flags in zip(call.weights, *wrote, strict=True):
                if any(flags):
                    keep_writes(each)
        return sum_over_ranks(storage, outputs)

    def record(self, inputs: Inputs) -> Replay:
        return Replay(inputs, partial(self.run, inputs))

    def replay(self, inputs: Inputs, graph: Replay) -> Totals:
        self._begin(inputs)
        storage, keys = inputs.storage, graph.graph.keys

        def rekey(key: tuple[int, ...]) -> tuple[int, ...]:
            return storage.seed, storage.step, key[2], self.first + keys.index(key), self._salt

        graph.run(storage, rekey)
        storage.coordinator.exchange()  # On a CPU, a rank may have failed in it.
        return graph.totals(storage)


def check_weights(storage: Storage, weights: str) -> None:
    if weights == "ema" and storage.config.ema is None:
        raise ValueError("This state keeps no EMA. Pass ema=fs.EMA(decay) to fs.init.")
    check_choice("weights", weights, ("params", *storage.config.averages))
