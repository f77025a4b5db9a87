"""Summing weighted gradients over microbatches and ranks into a shard buffer for each pack."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from funcshard import ops
from funcshard.functional.slots import Tree
from funcshard.parallel.coordinator import Coordinator
from funcshard.parallel.layout import Layout, Piece
from funcshard.parallel.transport import Arrival
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage
from funcshard.step.loss import Scalar


def gradient_sum(
    storage: Storage, coordinator: Coordinator, *, narrow: bool = True
) -> "GradientSum":
    """With `narrow`, gradients travel in the compute dtype, and otherwise in the master's."""
    local = storage.config.shard == "optimizer" or storage.config.shard_group.size == 1
    return (LocalSum if local else StreamedSum)(storage, coordinator, narrow)


class GradientSum(ABC):
    """For each microbatch, call `begin`, `add` and `flush`, while the session serves `"reduce"`
    with `reduce`. When all ranks are done, call `finish`, and take the `shards`."""

    small = 0
    """The gradients of leaves with fewer elements than this are not needed before `flush`."""

    def __init__(self, storage: Storage, coordinator: Coordinator, narrow: bool) -> None:
        self.storage, self.coordinator, self.narrow = storage, coordinator, narrow
        self.weight: Scalar = 0.0
        self.shards: dict[ParamGroup, Tensor] = {}
        self._landed: set[int] = set()
        device = storage.config.shard_group.device
        self._squares = torch.zeros(len(storage.buckets), dtype=torch.float64, device=device)
        """Each bucket's part of the squared norm. On the CPU, a small tensor kept for each would
        split the holes that freed gradients leave, and no later gradient would fit in them."""
        self._in_flight: tuple[int, Arrival] | None = None
        self._shortage: RuntimeError | None = None

    def begin(self, weight: Scalar) -> None:
        self.weight = weight

    @abstractmethod
    def add(self, name: str, grad: Tensor) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def _fill(self, index: int) -> None:
        """Put this rank's contribution to a bucket in the `_outbox`."""

    @abstractmethod
    def _complete(self) -> None:
        """Make `shards` hold the sum over this rank's team, for every pack."""

    def reduce(self, index: int) -> None:
        """Start to reduce a bucket. It lands at the next call, so backward overlaps its transit."""
        self._land()
        self._fill(index)
        self._in_flight = index, self.storage.transport.send(*self._format(index))

    def finish(self, reduced: Tree | None = None) -> Scalar:
        """Add shards that are `reduced` already. Returns this rank's part of the squared norm."""
        self._complete()
        if self._shortage:
            raise self._shortage
        storage, shard_group = self.storage, self.storage.config.shard_group
        if shard_group.size > 1 and shard_group.replicas is None and not reduced:
            return self._squares.sum()
        if shard_group.replicas is not None:
            with self.coordinator.lockstep():
                for group in storage.groups:
                    shard_group.sum_over_replicas(self.shards[group])
        for name, shard in (reduced or {}).items():
            group = storage.group_of[name]
            group.shard(name, self.shards[group]).add_(shard.to(shard_group.device))
        groups = (
            storage.groups
            if shard_group.replicas is None or shard_group.replicas.rank() == 0
            else []
        )
        squares = [ops.reduce(self.shards[group]) for group in groups if _is_counted(group.layout)]
        return torch.stack(squares).sum() if squares else 0.0

    def _shard(self, group: ParamGroup) -> Tensor:
        if group not in self.shards:
            size, dtype = group.layout.shard_size, group.kind.master
            self.shards[group] = torch.empty(size, dtype=dtype, device=group.device)
        return self.shards[group]

    def _format(self, index: int) -> tuple[int, torch.dtype]:
        group, bucket = self.storage.buckets[index]
        return bucket.width, group.kind.compute if self.narrow else group.kind.master

    def _send_buffer(self, index: int, weight: Scalar) -> Tensor:
        return self.storage.transport.send_buffer(*self._format(index), weight)

    def _land(self) -> None:
        if self._in_flight is not None:
            (index, arrival), self._in_flight = self._in_flight, None
            group, bucket = self.storage.buckets[index]
            sources, weights = arrival()
            try:
                out = self._shard(group)[bucket.span]
            except RuntimeError as error:  # Out of memory. The other ranks' transfers must end.
                self._shortage = error
                return
            squares = ops.reduce(out, sources, weights, accumulate=index in self._landed)
            self._landed.add(index)
            if _is_counted(group.layout):
                self._squares[index] = squares


class StreamedSum(GradientSum):
    """Asks for a bucket to be reduced as soon as backward has produced its gradients."""

    def __init__(self, storage: Storage, coordinator: Coordinator, narrow: bool) -> None:
        super().__init__(storage, coordinator, narrow)
        self._waiting: dict[int, dict[str, Tensor]] = {}
        self._sizes: dict[int, int] = {}
        """How many elements of each rank's row are waiting, by bucket."""
        self._offered: dict[int, tuple[dict[str, Tensor], int]] = {}
        """The buckets that this rank has asked for. To any other it contributes nothing."""

    def add(self, name: str, grad: Tensor) -> None:
        grad = grad.contiguous()
        due = []
        for index in self.storage.buckets_of[name]:
            pieces = self.storage.buckets[index][1].pieces
            waiting = self._waiting.setdefault(index, {})
            if name in waiting:
                waiting[name] = waiting[name] + grad
                continue
            waiting[name] = grad
            self._sizes[index] = self._sizes.get(index, 0) + pieces[name].high - pieces[name].low
            if len(waiting) == len(pieces):
                due.append(index)
        # A bucket with an unused leaf never fills up. It goes when it holds too much memory.
        config = self.storage.config
        if not due and sum(self._sizes.values()) * config.shard_group.size > 2 * config.bucket_size:
            due.append(max(self._sizes, key=self._sizes.__getitem__))
        self._offer(due)
        if grad.is_cuda:  # The host is ahead of the card already, so waiting costs nothing.
            self.coordinator.flush()

    def flush(self) -> None:
        self._offer(list(self._waiting))
        self.coordinator.flush()

    def _complete(self) -> None:
        self._land()
        for group in self.storage.groups:
            self._shard(group)
        for index, (group, bucket) in enumerate(self.storage.buckets):
            if index not in self._landed:
                self.shards[group][bucket.span].zero_()

    def _offer(self, indices: list[int]) -> None:
        if indices:
            self.coordinator.flush()
            self._offered = {i: (self._waiting.pop(i), self._sizes.pop(i)) for i in indices}
            self.coordinator.post([("reduce", index) for index in indices])

    def _fill(self, index: int) -> None:
        group, bucket = self.storage.buckets[index]
        grads, size = self._offered.pop(index, ({}, 0))
        rows = self._send_buffer(index, self.weight if grads else 0.0)
        leaves = (bucket.pieces[name].leaf for name in grads)
        ragged = any(leaf.width * len(rows) > leaf.shape.numel() for leaf in leaves)
        if grads and (ragged or size < bucket.width):
            rows.zero_()
        for name, grad in grads.items():
            for part, place in group.layout.pairs(bucket.pieces[name], grad, rows):
                place.copy_(part)


class LocalSum(GradientSum):
    """Sums this rank's whole gradient, and communicates once, after the last microbatch."""

    small = 4096

    def __init__(self, storage: Storage, coordinator: Coordinator, narrow: bool) -> None:
        super().__init__(storage, coordinator, narrow)
        self._total: Scalar = 0.0
        self._counts: Any = False
        """Whether the weight is not 0. If it is, the gradient may be NaN."""
        self._rows: dict[ParamGroup, Tensor] = {}
        """A row for each rank's shard. This rank's own row takes the team's sum in the end."""

    def begin(self, weight: Scalar) -> None:
        super().begin(weight)
        self._total, self._counts = self._total + weight, weight != 0

    def add(self, name: str, grad: Tensor) -> None:
        group, weight = self.storage.group_of[name], self.weight
        leaf = group.layout.leaves[name]
        rows = self._rows_of(group)
        if group.layout.ranks == 1 or not leaf.width:  # The shard is the whole leaf, so be quick.
            pairs = [(grad, rows.as_strided(leaf.shape, leaf.strides, leaf.shard_at))]
        else:
            pairs = list(group.layout.pairs(Piece(leaf, 0, leaf.width, leaf.shard_at), grad, rows))
        for part, place in pairs:
            if isinstance(weight, Tensor):
                place.addcmul_(torch.where(self._counts, part, 0), weight)
            else:
                place.add_(part, alpha=weight)

    def flush(self) -> None:
        pass

    def _rows_of(self, group: ParamGroup) -> Tensor:
        if group not in self._rows:
            shape = group.layout.ranks, group.layout.shard_size
            self._rows[group] = torch.zeros(shape, dtype=group.kind.master, device=group.device)
        return self._rows[group]

    def _complete(self) -> None:
        self.shards = {
            group: self._rows_of(group)[group.layout.index] for group in self.storage.groups
        }
        if self.storage.config.shard_group.size > 1:
            with self.coordinator.lockstep():
                for index in range(len(self.storage.buckets)):
                    self.reduce(index)
                self._land()
        self._rows = {}

    def _fill(self, index: int) -> None:
        group, bucket = self.storage.buckets[index]
        # The mean travels, since the weighted sum could overflow fp16.
        send_buffer = self._send_buffer(index, self._total)
        torch.div(self._rows[group][:, bucket.span], self._total, out=send_buffer)


def _is_counted(layout: Layout) -> bool:
    """Of the copies of a replicated gradient, only the first counts towards the norm."""
    return layout.shard_size > 0 and (layout.index == 0 or not layout.replicated)
