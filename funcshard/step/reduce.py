"""Summing weighted gradients over microbatches and ranks, into a shard buffer for each group."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.buckets import copy_in
from funcshard.distributed.layout import Layout
from funcshard.distributed.transport import HEADER, Fill
from funcshard.module.slots import Tree
from funcshard.ops import foreach
from funcshard.runtime import accounts
from funcshard.runtime.device import Event
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage
from funcshard.step.loss import Scalar

_BACKLOG = 4
"""How many buckets backward may be ahead of the side stream, or a block's share if that is more."""

_Contribution = tuple[Fill, Scalar]
"""What fills a bucket's rows, and their weight."""


class Gradients(NamedTuple):
    """The weighted sum of all microbatches' gradients is `factor` times the `shards`."""

    shards: dict[ParamGroup, Tensor]
    factor: Scalar
    squares: Scalar
    """This rank's part of the squared norm of the shards."""


class Reducer:
    """Takes gradients a leaf at a time, and does all its work on them a bucket at a time.

    While `serving`, call `begin`, `add` and `flush` for each of the `microbatches`, and then `end`.
    Once the ranks have met after that, call `finish`. Gradients are in the compute dtype, unless
    `in_master_dtype`. With `offload`, each bucket's sum goes on to the host, unless `on_device`.
    """

    def __init__(
        self,
        storage: Storage,
        microbatches: int | None,
        loss_scale: Tensor | None,
        in_master_dtype: bool = False,
        on_device: bool = False,
    ) -> None:
        self._storage, self._microbatches = storage, microbatches
        self._loss_scale, self._in_master_dtype = loss_scale, in_master_dtype
        self._ranks, self._device = storage.shard_group.size, storage.shard_group.device
        self.single = microbatches == storage.shard_group.world.size == 1
        """Then there is nothing to sum, and the gradient keeps its dtype."""
        self.size = len(storage.buckets) if self._ranks > 1 else 0
        self._streams = storage.shard_group.streams
        self._limit = 2 * storage.config.bucket_size // self._ranks
        self._overlaps = storage.overlaps and not in_master_dtype
        is_summed_again = in_master_dtype or storage.shard_group.replicas is not None
        self._downloads = storage.offload and not (on_device or is_summed_again)

        self._weights: list[Scalar] = []
        self._waiting: dict[int, Tree] = {}
        self._widths: dict[int, int] = {}
        """How many elements of each rank's row are waiting, by bucket."""
        self._local_sums: dict[int, Tensor] = {}
        """At `shard="optimizer"`, the rows of each bucket over the microbatches so far."""
        self._copying: deque[tuple[Event, object]] = deque()
        """Gradients that the side stream may not have read yet, each with the end of that."""
        self._shards: dict[ParamGroup, Tensor] = {}
        self._written: set[int] = set()
        self._shortage: RuntimeError | None = None

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            with self._storage.coordinator.serving("reduce", self):
                yield
        finally:
            if self._ranks > 1 or self._downloads:
                self._streams.join()
            self._copying.clear()

    def begin(self, weight: Scalar) -> None:
        self._weights.append(weight)

    def add(self, name: str, grad: Tensor) -> None:
        if grad.requires_grad or not (grad.layout is torch.strided and grad.is_contiguous()):
            grad = grad.detach().to_dense().contiguous()
        accounts.book("gradients", grad)
        due = []
        for index in self._storage.buckets_of[name]:
            waiting = self._waiting.setdefault(index, {})
            if name in waiting:
                waiting[name] = waiting[name] + grad
                continue
            waiting[name] = grad
            if not self._overlaps:
                continue
            pieces = self._storage.buckets[index][1].pieces
            self._widths[index] = self._widths.get(index, 0) + pieces[name].high - pieces[name].low
            if len(waiting) == len(pieces):
                due.append(index)
        # A bucket with an unused leaf never fills up. It goes when it holds too much memory.
        if self._overlaps and not due and sum(self._widths.values()) > self._limit:
            due.append(max(self._widths, key=self._widths.__getitem__))
        if due:
            self._dispatch(due)

    def flush(self) -> None:
        self._dispatch(list(self._waiting | (self._local_sums if self._is_last() else {})))
        self._release(keep=0)
        if self._shortage:
            raise self._shortage

    def expect_last(self) -> None:
        """The next microbatch is this rank's last."""
        self._microbatches = len(self._weights) + 1

    def end(self) -> None:
        """This rank has no more microbatches. From here on, it needs no more memory."""
        self._microbatches = len(self._weights)
        for group in self._storage.groups:
            self._shard(group)
        self.flush()

    def finish(self, reduced: Tree | None = None) -> Gradients:
        """Also adds shards that are `reduced` already."""
        storage, shard_group = self._storage, self._storage.shard_group
        if self._shortage:
            raise self._shortage
        shards = {group: self._shard(group) for group in storage.groups}
        self._shards = {}
        if self._downloads:
            self._streams.record().synchronize()
        for index, (group, bucket) in enumerate(storage.buckets):
            if index not in self._written:
                shards[group][bucket.span].zero_()
        if (replicas := shard_group.replicas) is not None:
            for shard in shards.values():
                replicas.all_reduce(shard)
        groups = ((storage.group_of[name], name, shard) for name, shard in (reduced or {}).items())
        foreach.add_((g.shard(name, shards[g]), part.to(self._device)) for g, name, part in groups)

        factor = self._weights[0] if self.single else 1.0
        factor = factor if self._loss_scale is None else factor / self._loss_scale
        if self._downloads or not (self.single or replicas is not None or reduced):
            return Gradients(shards, factor, self._squares.sum())
        counted = shards if replicas is None or replicas.index == 0 else {}
        squares = [ops.reduce(s) for group, s in counted.items() if is_counted(group.layout)]
        total = torch.stack(squares).sum() if squares else 0.0
        return Gradients(shards, factor, total)

    def _is_last(self) -> bool:
        return len(self._weights) == self._microbatches

    def _is_deferred(self) -> bool:
        return self._storage.config.shard == "optimizer" and not self._is_last()

    def _dispatch(self, indices: list[int]) -> None:
        """Deal with buckets that have all the gradients that they will get for now."""
        if self._ranks > 1 and not self._is_deferred():
            self._storage.coordinator.request([("reduce", index) for index in indices])
            return
        for index in indices:
            (group, bucket), grads = self._storage.buckets[index], self._take(index)
            if self._downloads and self._ranks == 1:
                self._download(index, self._rows(index, grads))
            elif self.single and index not in self._written:
                copy_in(group.layout, bucket, grads)(self._shard(group)[None, bucket.span])
                self._written.add(index)
            elif self.single:
                self._shard(group)[bucket.span] += self._rows(index, grads)
            elif self._ranks == 1:
                self._accumulate(index, [self._rows(index, grads)], [self._weight()])
            else:
                self._accumulate_locally(index, grads)

    def _download(self, index: int, rows: Tensor) -> None:
        weight = rows.new_ones((), dtype=torch.float64) if self.single else self._weight()
        self._allocate(self._storage.buckets[index][0])
        with self._streams.beside():
            self._accumulate(index, [rows], [weight])
            if self._streams.are_concurrent:
                self._copying.append((self._streams.record(), (rows, weight)))
        self._release(keep=_BACKLOG)

    def _take(self, index: int) -> Tree:
        self._widths.pop(index, None)
        return self._waiting.pop(index, {})

    def _rows(self, index: int, grads: Tree) -> Tensor:
        """A bucket in memory of its own, flat."""
        group, bucket = self._storage.buckets[index]
        rows = accounts.empty(
            "gradients", (self._ranks, bucket.width), self._dtype(group), self._device
        )
        copy_in(group.layout, bucket, grads)(rows)
        return rows.view(-1)

    def _accumulate_locally(self, index: int, grads: Tree) -> None:
        rows, begun = self._rows(index, grads), index in self._local_sums
        if not begun:
            dtype = self._storage.buckets[index][0].key.master
            self._local_sums[index] = accounts.empty("gradients", rows.shape, dtype, self._device)
        ops.reduce(self._local_sums[index], [rows], [self._weight()], accumulate=begun)

    def _local_mean(self, index: int) -> _Contribution:
        """The mean travels, since the weighted sum could overflow fp16."""
        sums, total = self._local_sums.pop(index).view(self._ranks, -1), self._total_weight
        return lambda rows: torch.div(sums, total, out=rows[:, -sums.shape[1] :]), total

    @cached_property
    def _total_weight(self) -> Scalar:
        return sum(self._weights)

    def _weight(self) -> Tensor:
        """This microbatch's, on the device."""
        if not isinstance(weight := self._weights[-1], Tensor):
            weight = torch.full((), weight, dtype=torch.float64, device=self._device)
            self._weights[-1] = weight
        return weight

    def serve(self, index: int, later: Iterator[int] | None) -> bool:
        """Start to reduce a bucket, with whatever this rank has for it by now."""
        (group, bucket), mine = self._storage.buckets[index], None
        needed = not self._is_deferred() and (index in self._waiting or index in self._local_sums)
        try:
            mine = self._contribution(index) if needed else None
            if not self._shortage:
                self._allocate(group)
        except RuntimeError as error:  # Out of memory. The other ranks' transfers must go on.
            self._shortage = self._shortage or error
        fill, weight = mine or (lambda rows: None, 0.0)
        with self._streams.beside():
            transport, deliver = self._storage.transport, partial(self._deliver, index)
            transport.reduce_scatter(bucket.width, self._dtype(group), fill, weight, deliver)
            if mine and self._streams.are_concurrent:
                self._copying.append((self._streams.record(), mine))
        self._release(keep=max(_BACKLOG, self.size // 24))
        return needed

    def settle(self) -> None:
        if self._ranks > 1:
            with self._streams.beside():
                self._storage.transport.finish()

    def abandon(self) -> None:
        self._waiting, self._widths, self._local_sums = {}, {}, {}
        self._shortage = self._shortage or RuntimeError("This step has failed.")

    def _contribution(self, index: int) -> _Contribution:
        (group, bucket), grads = self._storage.buckets[index], self._take(index)
        if index not in self._local_sums:
            header = HEADER // self._dtype(group).itemsize
            return copy_in(group.layout, bucket, grads, header), self._weights[-1]
        if grads:
            self._accumulate_locally(index, grads)
        return self._local_mean(index)

    def _release(self, keep: int) -> None:
        """The model's stream may use a gradient's memory again once it has waited for its copy."""
        while len(self._copying) > keep:
            self._streams.wait(self._copying[0][0])
            self._copying.popleft()

    def _deliver(self, index: int, sources: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        if not self._shortage:
            self._accumulate(index, sources, weights)

    def _accumulate(self, index: int, sources: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        group, bucket = self._storage.buckets[index]
        out = place = self._shard(group)[bucket.span]
        if self._downloads:
            out = self._staging[: place.nbytes].view(place.dtype)
            if index in self._written:
                out.copy_(place, non_blocking=True)
        squares = ops.reduce(out, sources, weights, accumulate=index in self._written)
        if self._downloads:
            place.copy_(out, non_blocking=True)
        self._written.add(index)
        if is_counted(group.layout):
            self._squares[index] = squares

    @cached_property
    def _squares(self) -> Tensor:
        """Each bucket's part of the squared norm. On the CPU, a small tensor kept for each would
        split the holes that freed gradients leave, and no later gradient would fit in them."""
        return torch.zeros(len(self._storage.buckets), dtype=torch.float64, device=self._device)

    @cached_property
    def _staging(self) -> Tensor:
        """Where a bucket is summed on its way to the host. Only the side stream uses it."""
        rows = (bucket.width * group.key.master.itemsize for group, bucket in self._storage.buckets)
        return accounts.empty("gradients", [max(rows)], torch.uint8, self._device)

    def _allocate(self, group: ParamGroup) -> None:
        """All that `_accumulate` needs. Call this on the model's stream, whose memory it is."""
        self._shard(group), self._squares, self._downloads and self._staging

    def _shard(self, group: ParamGroup) -> Tensor:
        if group not in self._shards:
            shape = [group.layout.shard_size]
            dtype = self._dtype(group) if self.single and not self._downloads else group.key.master
            account: accounts.Account = "host" if self._downloads else "shards"
            self._shards[group] = accounts.empty(account, shape, dtype, self._device)
        return self._shards[group]

    def _dtype(self, group: ParamGroup) -> torch.dtype:
        return group.key.master if self._in_master_dtype else group.key.compute


def is_counted(layout: Layout) -> bool:
    """Of the copies of a replicated gradient, only the first counts towards the norm."""
    return layout.shard_size > 0 and (layout.index == 0 or not layout.replicated)
