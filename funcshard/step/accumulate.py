"""The accumulator, on which every step runs: it binds, takes a backward, and steps.

    accumulator = Accumulator(storage, microbatches)
    with accumulator.bound(inputs):
        for batch in accumulator.split(batches):
            with accumulator.microbatch():
                accumulator.backward(loss, output, pull_back)
    metrics = accumulator.step(clip_norm)

`train_step` does all of this in one collective call. A trainer makes a call of each microbatch, and
runs its own code in between. Until `update`, no state has changed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from funcshard.distributed.views import base_of
from funcshard.module.compiler import RegionalCompiler
from funcshard.module.graph import may_communicate
from funcshard.module.slots import Tree
from funcshard.runtime import stages
from funcshard.runtime.device import on_this_stream, upload
from funcshard.runtime.interrupts import guard_new_handlers
from funcshard.runtime.messages import digest, listing
from funcshard.state.storage import Storage
from funcshard.step import hooks
from funcshard.step.agreement import check_ranks_agree
from funcshard.step.buffers import announce_buffers, next_buffers, unspoiled
from funcshard.step.call import Call, calling
from funcshard.step.inputs import Inputs
from funcshard.step.loss import LossOutput, Scalar
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.microbatches import Loop
from funcshard.step.optimizers import GroupOptimizer
from funcshard.step.reduce import Reducer
from funcshard.step.refusal import Refusal
from funcshard.step.totals import announce_columns, sum_over_ranks
from funcshard.step.update import Rates, Reduced, clip, update_and_average, wait_for_rates
from funcshard.step.weights import Buffers, Role
from funcshard.step.writes import has_written, keep_writes

T = TypeVar("T")

Sink = Callable[[str, Tensor], None]
PullBack = Callable[[Tensor, Sink], None]
"""Runs backward from a cotangent of the loss, and hands over each leaf's gradient as it comes."""


class _Closing(NamedTuple):
    """All that the ranks have to agree on before an update. It takes one round."""

    columns: list[Any]
    buffers: list[Any]
    hooks: str
    settings: str
    edits: int
    """How often the user has written to the gradients that were given."""


class Accumulator:
    """The gradient of one update, summed over microbatches and ranks into shards.

    Args:
        microbatches: How many this rank has, if that is known.
        clip_norm: That of the update, if it is known before backward ends, or else `...`.
        has_gradients: Whether the gradients are `given`, and not computed.
        on_device: Keeps the gradient there until the update, even with `offload`.
    """

    def __init__(
        self,
        storage: Storage,
        microbatches: int | None,
        clip_norm: Any = ...,
        *,
        has_gradients: bool = False,
        on_device: bool = False,
    ) -> None:
        self.storage, self._clip_norm, self._has_gradients = storage, clip_norm, has_gradients
        scale = None if has_gradients else storage.loss_scale
        self.reducer = Reducer(storage, microbatches, scale, has_gradients, on_device)
        self.outputs: list[LossOutput] = []
        self.buffers: Buffers = storage.buffers, storage.attributes
        self.first_buffers = self.buffers
        self.engine: str | None = None
        self.refusal: Refusal | None = None
        """Set while `torch.func` is only being tried."""
        self._schedules, self._schedule = dict(storage.schedules), ""
        self._reduced: Tree = {}
        self._edits = 0
        self._closings: list[_Closing] = []

    @cached_property
    def rates(self) -> Rates:
        """They need the outcome of the step before, so ask only once backward is queued."""
        return wait_for_rates(self.storage)

    @contextmanager
    def bound(
        self, inputs: Inputs, compiler: RegionalCompiler | None = None, role: Role = "trains"
    ) -> Iterator[Call]:
        """The module has the weights to differentiate, and the ranks serve each other."""
        storage, self._inputs = self.storage, inputs
        is_alone = storage.shard_group.size == 1
        meets = bool(storage.flat_shards) if is_alone else storage.config.shard != "optimizer"
        self._add = on_this_stream(storage.shard_group.device, self.reducer.add)
        with calling(inputs, role=role, compiler=compiler) as self._call:
            with self.reducer.serving():
                self._loop = loop = Loop(inputs, self._schedules, meet_after_each=meets)
                with loop.following():
                    yield self._call
                stages.begin("reduce")
            self._schedule = loop.schedule.text
            self._hear(*zip(*loop.told, strict=True))
        del self._call

    def split(self, parts: Iterable[T], *, closes: bool = True) -> Iterator[T]:
        """This rank's `parts`. If no more follow, the last round also `closes` the sum."""

        def when_done() -> list[Any]:
            refused = self.refusal and self.refusal.reason
            wrote = [has_written(weights) for weights in self._call.weights]
            return [self.engine, refused, wrote, self._close() if closes and not refused else None]

        return self._loop.over(takewhile(lambda _: not self.is_refused, parts), when_done)

    @property
    def is_refused(self) -> bool:
        return self.refusal is not None and self.refusal.reason is not None

    @contextmanager
    def microbatch(self, *, seeded: bool = True) -> Iterator[None]:
        """The scope of one forward and `backward`."""
        call, draws = self._call, (len(self.outputs), 0) if seeded else None
        with self._inputs.guard(), self.refusal.catching(call) if self.refusal else nullcontext():
            self._collectives = call.count_collectives()
            with call.microbatch(draws, self.buffers):
                yield
            stages.begin("reduce")
            self.reducer.flush()
            self._take_buffers(*call.weights[0].new_buffers)

    def backward(self, loss: Tensor, output: LossOutput, pull_back: PullBack) -> None:
        """Each bucket is reduced as soon as it has its gradients."""
        stages.begin("backward")
        weight: Scalar = output.loss_weight
        scale: Scalar | None = self.storage.loss_scale
        counts = not output.weightless
        if self._call.count_collectives() != self._collectives:
            if self.refusal:
                raise RuntimeError("the loss function calls torch.distributed")
            if may_communicate(loss):
                # Gradient that crosses to another rank must take this rank's weight with it.
                # Divided by the usual weight, it stays within the range of fp16.
                weight, counts = float(self._inputs.most_examples), True
                scale = output.loss_weight / weight * (1.0 if scale is None else scale)
        sink = self.begin(output, weight)
        if counts:
            pull_back(_cotangent(loss, scale), sink)

    def begin(self, output: LossOutput, weight: Scalar) -> Sink:
        """In place of `backward`, for a trainer that runs that itself."""
        self.outputs.append(output)
        self.reducer.begin(weight)
        return self._sink

    def meet(self) -> None:
        self._loop.meet()

    def _sink(self, name: str, grad: Tensor) -> None:
        self.outputs[-1].used.add(name)
        self._add(name, grad)

    def given(self, grads: Tree) -> None:
        """A `DTensor` is taken as reduced. A plain gradient is averaged over the ranks."""
        storage, shard_group = self.storage, self.storage.shard_group
        shards = ((name, shard_group.shard_of(grad)) for name, grad in grads.items())
        self._reduced = {name: shard for name, shard in shards if shard is not None}
        self._edits = sum(base.writes for base in map(base_of, grads.values()) if base)
        self.outputs.append(LossOutput.of(1 / shard_group.world.size, used=grads))
        self.reducer.begin(self.outputs[-1].weight)
        for name, group in storage.group_of.items():
            if name in grads and name not in self._reduced:
                grad = upload(grads[name].detach(), shard_group.device)
                self.reducer.add(name, grad.to(group.key.master))

    def reduce(self, *, times: float = 1.0) -> Reduced:
        """The gradient's shards, multiplied by `times`, and the totals with their norm."""
        storage, coordinator = self.storage, self.storage.coordinator
        if not self._closings:
            with self.reducer.serving():
                self._closings = [_Closing(*each) for each in coordinator.exchange(self._close())]
        columns, buffers, hook_digests, settings, edits = zip(*self._closings, strict=True)
        if len(set(edits)) > 1:
            raise ValueError(
                "Some ranks edited the gradients in place, and others did not, or less often. An "
                "edit changes only its rank's rows, so make the same edits on every rank."
            )
        hooked = hooks.agreed(storage, hook_digests)
        check_ranks_agree(coordinator, self._settings(), settings)

        gradients = self.reducer.finish(self._reduced)
        gradients = gradients._replace(factor=gradients.factor * times) if times != 1 else gradients
        totals = sum_over_ranks(storage, self.outputs, gradients, columns)
        if hooked:
            with self._inputs.guard():
                gradients, totals = hooks.run(storage, hooked, self.outputs, gradients, totals)
        new = next_buffers(storage, totals, self.first_buffers, self.buffers[0], buffers)
        return Reduced(gradients, totals, new, self._schedule, self.engine)

    def update(self, reduced: Reduced, optimizer: GroupOptimizer | None = None) -> Metrics:
        """The commit point, the update and the EMA. The `State`s of this storage are now stale."""
        update_and_average(self.storage, optimizer or GroupOptimizer(), reduced, self.rates)
        return deferred_metrics(reduced.totals, self.rates, reduced.engine)

    def step(self, clip_norm: float | None, *, times: float = 1.0) -> Metrics:
        self._clip_norm = clip_norm
        return self.update(clip(self.reduce(times=times), clip_norm))

    def _take_buffers(self, buffers: Tree, attributes: Any) -> None:
        if gone := [name for name in self.storage.model.slots.buffer_names if name not in buffers]:
            raise ValueError(
                f"The model set the buffers {listing(gone)} to None, but a state's buffers must "
                "stay tensors. Keep such a cache in a plain attribute."
            )
        if buffers and not self.reducer.single:  # Alone, a weight of 0 skips the whole step.
            buffers = unspoiled(self.buffers[0], buffers, self.outputs[-1].weight)
        self.buffers = buffers, attributes

    def _settings(self) -> dict[str, Any]:
        if self._clip_norm is ...:
            return {}
        sharded = {f"the gradient of {name}": "sharded" for name in sorted(self._reduced)}
        return self.rates.settings(self._clip_norm) | sharded

    def _close(self) -> _Closing:
        storage = self.storage
        self.reducer.end()
        has_data = not self._has_gradients or bool(self.outputs[-1].used)
        closing = _Closing(
            announce_columns(storage, self.outputs, has_data=has_data),
            announce_buffers(self.first_buffers[0], self.buffers),
            "" if self._has_gradients else hooks.announce(storage),
            digest(self._settings()),
            self._edits,
        )
        guard_new_handlers()
        return closing

    def _hear(self, engines: tuple, reasons: tuple, wrote: tuple, closings: tuple) -> None:
        self.engine = "autograd" if "autograd" in engines else self.engine
        if reason := next(filter(None, reasons), None):
            self.refusal = Refusal(reason)
            self.refusal.undo(self._call)
            return
        for weights, *flags in zip(self._call.weights, *wrote, strict=True):
            if any(flags):
                keep_writes(weights)
        self._closings = [_Closing(*each) for each in closings if each]


def _cotangent(loss: Tensor, scale: Scalar | None) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.to(loss)
    return torch.full_like(loss, 1.0 if scale is None else scale)
