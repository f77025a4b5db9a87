"""A trainer's gradient, from its backward to its `zero_grad`.

It is the sum of three parts: the microbatches in an accumulator, reduced shards, and what is in
`param.grad`. Each passes into the next only when it has to. So a loop that clips, steps and zeroes
all of it sets no `.grad`, and any other finds there what it would under DDP.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from funcshard.distributed.shard_group import is_distributed
from funcshard.module.live import own_of
from funcshard.module.slots import Tree
from funcshard.module.tracked import GRAD, unwatched
from funcshard.ops import foreach
from funcshard.runtime.messages import digest
from funcshard.runtime.tracebacks import filtered
from funcshard.state import live
from funcshard.state.edits import local_memory
from funcshard.state.state import State, opened, storage_behind
from funcshard.state.storage import Storage
from funcshard.state.take_up import edits_of, take_up
from funcshard.step.accumulate import Accumulator
from funcshard.step.agreement import check_ranks_agree
from funcshard.step.halves import apply_gradients, gradient_tree
from funcshard.step.inputs import check_can_step
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.optimizers import GroupOptimizer
from funcshard.step.update import Rates, Reduced, clip, update_and_average, wait_for_rates
from funcshard.step.weights import outdate

logger = logging.getLogger("funcshard")


class Shards(NamedTuple):
    """A gradient that has been reduced."""

    storage: Storage
    reduced: Reduced
    origin: int
    used: Tree
    """The parameters that it reaches."""
    clip_norms: tuple[float, ...] = ()

    @staticmethod
    def of(accumulator: Accumulator, times: float) -> "Shards":
        """All ranks call this in lockstep."""
        storage, reduced = accumulator.storage, accumulator.reduce(times=times)
        names = compress(storage.number_of, reduced.totals.usage.sum(axis=0))
        used = {name: storage.model.slots.own[name] for name in names}
        return Shards(storage, reduced, storage.coordinator.serial, used)

    def lie_within(self, params: list[Tensor]) -> bool:
        return set(map(id, params)).issuperset(map(id, self.used.values()))


class Gradient:
    """It is DDP's: the sum over microbatches, and the mean over ranks."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.accumulator: Accumulator | None = None
        self._shards: Shards | None = None
        self.zeros: set[str] = set()
        """The leaves that `zero_grad(set_to_none=False)` has left with a gradient."""
        self.is_unused = False
        """Whether one has been reduced since the last step or `zero_grad`."""
        self.is_torn = False
        """Whether a microbatch that failed has taken earlier ones with it. They share one sum."""
        self._norms: list[Tensor] = []
        """Of the gradients that have been put into `param.grad` since the last step."""

    @property
    def state(self) -> State:
        """The newest, also if Ctrl-C came between a step and the assignment of its result."""
        self._state = self._state.latest()
        return self._state

    @property
    def is_hidden(self) -> bool:
        """Whether any of it is not in `param.grad`."""
        return bool(self.accumulator or self._shards or self.zeros or self.is_torn)

    def clear(self) -> None:
        self.accumulator = self._shards = None
        self.zeros, self.is_unused, self.is_torn, self._norms = set(), False, False, []
        with unwatched():
            for name in self._shown():
                GRAD.__set__(self._storage.model.slots.own[name], None)

    def hold(self, shards: Shards) -> None:
        live.set_buffers(shards.storage, *shards.reduced.buffers)
        if shards.used:
            self._show_shards()
            self._shards, self.zeros, self.is_unused = shards, set(), True

    @filtered
    def reduce(self) -> None:
        """All ranks call this together."""
        accumulator, self.accumulator = self.accumulator, None
        if accumulator is not None:
            with opened(self.state, "reducing the gradient") as storage:
                accumulator.buffers = storage.buffers, storage.attributes
                shards = Shards.of(accumulator, times=len(accumulator.outputs))
            self.hold(shards)

    def show(self) -> None:
        """Put all of it into `param.grad`."""
        self.reduce()
        self._show_shards()

    def before_access(self, name: str, frame: FrameType) -> None:
        """The code in `frame` is about to read or assign the `.grad` of a leaf."""
        self.reduce()
        is_zeroing = _is_torchs_zero_grad(frame)
        self.is_torn &= not is_zeroing
        keeps_zeros = is_zeroing and not frame.f_locals["set_to_none"]
        if is_zeroing and not keeps_zeros:
            self.zeros.discard(name)
        if (shards := self._shards) is None or name not in shards.used:
            return
        self.is_unused &= not is_zeroing
        if is_zeroing and shards.lie_within(parameters_of(frame.f_locals["self"])):
            self._shards, self.zeros = None, self.zeros.union(shards.used if keeps_zeros else ())
        else:
            self._show_shards()

    @filtered
    def clip(self, params: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """As `clip_grad_norm_`. All ranks call this together."""
        self.reduce()
        own = list(map(own_of, params))
        if (shards := self._all_of(own)) is None or norm_type != 2:
            self._average_plain()
            self._show_shards()
            return torch.nn.utils.clip_grad_norm_(own, max_norm, norm_type)
        before, after = shards.reduced, clip(shards.reduced, max_norm)
        norm = before.totals.grad_norm
        after = after._replace(totals=replace(after.totals, grad_norm=_clipped(norm, max_norm)))
        self._shards = shards._replace(reduced=after, clip_norms=(*shards.clip_norms, max_norm))
        return norm.float()

    @filtered
    def step(self, optimizer: Optimizer) -> Metrics:
        """Update the leaves that `optimizer` has. All ranks call this together."""
        if self.is_torn:
            self.clear()
            if self._storage.shard_group.world.rank == 0:
                message = "Step %d changes no weight, since an error has spoiled its gradient."
                logger.warning(message, self.state.step)
        self.reduce()
        self.is_unused, params = False, parameters_of(optimizer)
        if metrics := self._step_from_shards(self._all_of(params)):
            return metrics
        self._show_shards()
        own, ids = self._storage.model.slots.own, set(map(id, params))
        grads = {name: grad for name, grad in self._shown().items() if id(own[name]) in ids}
        norms, self._norms = self._norms, []
        if grads and norms and self._storage.loss_scale is not None:
            # A clamp may have hidden an overflow, so a norm that is not finite spoils them again.
            local_memory(next(iter(grads.values()))).add_(torch.stack(norms).sum() * 0)
        metrics = apply_gradients(self.state, grads)[1]
        outdate(self._storage, grads)
        return metrics

    def _step_from_shards(self, shards: Shards | None) -> Metrics | None:
        """Unless a rank has none, as when it alone has looked at a `.grad`."""
        rates: list[Rates] = []

        def settings() -> dict[str, Any]:
            return rates[0].settings(repr(shards and shards.clip_norms))

        def opening(storage: Storage) -> list[Any]:
            check_can_step(storage)
            edits = edits_of(storage)
            rates[:] = [wait_for_rates(storage)]
            return [edits, shards and digest(settings())]

        with opened(self.state, "an optimizer's step", opening) as storage:
            edits, digests = zip(*storage.coordinator.openings, strict=True)
            take_up(storage, edits)
            if shards is None or not all(digests):
                return None
            check_ranks_agree(storage.coordinator, settings(), digests)
            # The update empties the dict, and the gradient must last until `zero_grad`.
            gradients = shards.reduced.gradients
            gradients = gradients._replace(shards=dict(gradients.shards))
            buffers = storage.buffers, storage.attributes
            reduced = shards.reduced._replace(gradients=gradients, buffers=buffers)
            update_and_average(storage, GroupOptimizer(), reduced, rates[0])
            outdate(storage, shards.used)
            return deferred_metrics(reduced.totals, rates[0], reduced.engine)

    @property
    def _storage(self) -> Storage:
        return storage_behind(self.state)

    def _all_of(self, params: list[Tensor]) -> Shards | None:
        """The shards, if they are the whole gradient of `params` and of nothing else."""
        with unwatched():
            has_grad = any(grad is not None for grad in map(GRAD.__get__, params))
        shards = self._shards
        return shards if shards and not has_grad and shards.lie_within(params) else None

    def _shown(self) -> Tree:
        storage = self._storage
        with unwatched():
            grads = map(GRAD.__get__, map(storage.model.slots.own.__getitem__, storage.names))
            return {
                n: grad for n, grad in zip(storage.names, grads, strict=True) if grad is not None
            }

    def _show_shards(self) -> None:
        shards, self._shards = self._shards, None
        if shards is not None:
            self._average_plain()
            self._norms.append(shards.reduced.totals.grad_norm)
            self._add(shards)

    def _add(self, shards: Shards) -> None:
        grads, sums = gradient_tree(*shards[:3], on_device=True), []
        with unwatched():
            for name, grad in grads.items():
                if (old := GRAD.__get__(own := shards.used[name])) is None:
                    GRAD.__set__(own, grad if grad.dtype == own.dtype else grad.to(own.dtype))
                else:
                    sums.append((local_memory(old), local_memory(grad)))
        foreach.add_(sums)

    def _average_plain(self) -> None:
        """A plain `.grad` is this rank's own. The user's code, or its own backward, has set it."""
        plain = {name: grad for name, grad in self._shown().items() if not is_distributed(grad)}
        if not plain or self._storage.shard_group.world.size == 1:
            return
        with opened(self.state, "averaging plain gradients") as storage:
            accumulator = Accumulator(storage, 1, has_gradients=True)
            accumulator.given(plain)
            shards = Shards.of(accumulator, times=1)
        with unwatched():
            for name in plain:
                GRAD.__set__(storage.model.slots.own[name], None)
        self._add(shards)


def _clipped(norm: Tensor, limit: float) -> Tensor:
    """One that is not finite stays so, since the loss scale goes by it."""
    return norm.clamp(max=limit).where(norm.isfinite(), norm)


def parameters_of(owner: nn.Module | Optimizer) -> list[Tensor]:
    if isinstance(owner, nn.Module):
        return list(map(own_of, owner.parameters()))
    return [param for group in owner.param_groups for param in group["params"]]


def _is_torchs_zero_grad(frame: FrameType) -> bool:
    """That of a module or of an optimizer. Neither has a hook."""
    return frame.f_code.co_name == "zero_grad" and frame.f_globals["__name__"].startswith("torch.")
