"""Completing full buffers through `torch.distributed`, after each rank has written its shards."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from funcshard.ops import ALIGN, foreach
from funcshard.parallel.buckets import copy_out
from funcshard.parallel.layout import Layout, is_large
from funcshard.parallel.shard_group import ShardGroup

FullBuffers = Sequence[tuple[Layout, Tensor]]


class _Transfer(NamedTuple):
    rows: Tensor
    own_shards: list[tuple[Tensor, Tensor]]
    """Places in this rank's row, each with its source."""
    copy_out: Callable[[], None]


class AllGather:
    """A large leaf that divides evenly is gathered in place, and the rest a bucket at a time.

    `staging` has two rows, whose size is that of a bucket.
    """

    def __init__(self, shard_group: ShardGroup, buffers: FullBuffers, staging: Tensor) -> None:
        self._shard_group = shard_group
        self._in_place: list[Tensor] = []
        self._transfers: list[_Transfer] = []
        for layout, buffer in buffers:
            small = {}
            for name, leaf in layout.leaves.items():
                full = layout.full(leaf, buffer)
                large = is_large(leaf, buffer.device) or full.nbytes > staging[0].nbytes
                if large and len(full) % shard_group.size == 0:
                    self._in_place.append(full.view(shard_group.size, -1))
                else:
                    small[name] = full
            self._transfers += self._plan(small, *staging.view(buffer.dtype))

    def _plan(self, leaves: dict[str, Tensor], space: Tensor, spare: Tensor) -> Iterator[_Transfer]:
        layout = self._shard_group.layout({name: full.shape for name, full in leaves.items()})
        for bucket in layout.buckets(len(space) - len(space) % (layout.ranks * ALIGN)):
            rows, own = space[: layout.ranks * bucket.width].view(layout.ranks, -1), []
            for name, piece in bucket.pieces.items():
                shard = leaves[name].view(-1)[layout.span(piece.leaf)][piece.low : piece.high]
                own.append((rows[layout.index, piece.at :][: len(shard)], shard))
            yield _Transfer(rows, own, copy_out(layout, bucket, leaves, rows, spare))

    def __call__(self) -> None:
        """All ranks must call this in lockstep."""
        group = self._shard_group
        group.drain()  # The staging rows may be those of a bucket in flight.
        started = [group.start_all_gather(rows, rows[group.index]) for rows in self._in_place]
        group.wait(*(work for works in started for work in works))
        for rows, own_shards, finish in self._transfers:
            foreach.copy_(own_shards)
            group.wait(*group.start_all_gather(rows, rows[group.index]))
            finish()
