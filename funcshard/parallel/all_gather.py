"""Completing whole buffers through `torch.distributed`, after each member has updated its shards.

A large leaf that divides evenly is gathered in place. The rest are copied through a box, a bucket
at a time. All views are made once, since a step would spend more on them than on the copies.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from funcshard.ops import ALIGN
from funcshard.ops.update import copy_each
from funcshard.parallel.layout import Layout, travels_alone
from funcshard.parallel.shard_group import ShardGroup


class _Trip(NamedTuple):
    """One all-gather of `rows`. Each pair of views is a destination and its source."""

    rows: Tensor
    before: list[tuple[Tensor, Tensor]]
    after: list[tuple[Tensor, Tensor]]


class WeightAllGather:
    def __init__(
        self,
        shard_group: ShardGroup,
        full_buffers: Sequence[tuple[Layout, Tensor]],
        bucket_size: int,
        box: Tensor,
    ) -> None:
        self._shard_group = shard_group
        self._large: list[Tensor] = []
        self._trips: list[_Trip] = []
        for layout, buffer in full_buffers:
            small = {}
            for name, leaf in layout.leaves.items():
                full = layout.full(leaf, buffer)
                if travels_alone(leaf, bucket_size) and len(full) % shard_group.size == 0:
                    self._large.append(full.view(shard_group.size, -1))
                else:
                    small[name] = full
            self._trips += self._plan(small, box.view(buffer.dtype))

    def _plan(self, full_buffers: dict[str, Tensor], box: Tensor) -> Iterator[_Trip]:
        shard_group = self._shard_group
        layout = shard_group.layout({name: full.shape for name, full in full_buffers.items()})
        for bucket in layout.buckets(len(box) - len(box) % (shard_group.size * ALIGN)):
            trip = _Trip(box[: shard_group.size * bucket.width].view(shard_group.size, -1), [], [])
            for name, piece in bucket.pieces.items():
                part = full_buffers[name].view(-1)[layout.span(piece.leaf)][piece.low : piece.high]
                trip.before.append((trip.rows[shard_group.index, piece.at :][: len(part)], part))
                trip.after.extend(layout.pairs(piece, full_buffers[name], trip.rows))
            yield trip

    def __call__(self) -> None:
        shard_group = self._shard_group
        shard_group.drain()  # The box may be that of a bucket in flight.
        with shard_group.world.coordinator.lockstep():
            started = [
                shard_group.start_all_gather(rows, rows[shard_group.index]) for rows in self._large
            ]
            shard_group.wait(*(work for works in started for work in works))
            for rows, before, after in self._trips:
                _copy(before)
                shard_group.wait(*shard_group.start_all_gather(rows, rows[shard_group.index]))
                _copy(after)


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    copy_each([place for place, _ in pairs], [source for _, source in pairs])
