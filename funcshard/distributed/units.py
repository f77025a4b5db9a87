"""Where fully sharded leaves are, and how those of a unit travel together."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.distributed.layout import Layout, is_large
from funcshard.distributed.transport import Buffer
from funcshard.ops import foreach
from funcshard.runtime.scratch import Scratch

_ALIGNMENT = 256
"""Of each leaf, in bytes. cuBLAS has slower kernels for less."""


class FlatShard:
    """A shard buffer of weights in their compute dtype."""

    def __init__(self, layout: Layout, shards: Buffer) -> None:
        self.layout, self.shards = layout, shards
        self._peer_shards: dict[str, list[Tensor]] = {}
        self.templates = {
            name: shards.mine.new_empty(leaf.shape, device="meta")
            for name, leaf in layout.leaves.items()
        }
        """Each full leaf's shape and dtype."""

    def shard(self, name: str) -> Tensor:
        """This rank's rows of a leaf."""
        return self.layout.shard(self.layout.leaves[name], self.shards.mine)

    def peer_shards(self, name: str) -> list[Tensor]:
        """Every rank's rows of a leaf, in peer memory."""
        if name not in self._peer_shards:
            layout, leaf, buffers = self.layout, self.layout.leaves[name], list(self.shards.peers)
            buffers.insert(layout.index, self.shards.mine)
            spans = (layout.span(leaf, index) for index in range(layout.ranks))
            self._peer_shards[name] = [
                buffer[leaf.shard_at :][: span.stop - span.start].view(-1, *leaf.shape[1:])
                for buffer, span in zip(buffers, spans, strict=True)
            ]
        return self._peer_shards[name]


class _Place(NamedTuple):
    """Of a leaf in the memory that it is copied out to. Views are dear, so each takes one call."""

    name: str
    dtype: torch.dtype
    as_rows: tuple[tuple[int, int], tuple[int, int], int]
    """Shape, strides and offset in bytes."""
    as_leaf: tuple[torch.Size, tuple[int, ...], int]


class Transfer:
    """One all-gather. It moves bytes, so its leaves may differ in dtype."""

    def __init__(self, leaves: Mapping[str, FlatShard]) -> None:
        self._shards: list[Tensor] = []
        self._places: list[_Place] = []
        self._size = 0
        for name, flat_shard in leaves.items():
            layout, buffer = flat_shard.layout, flat_shard.shards.mine
            leaf, at = layout.leaves[name], self._size
            self._shards.append(buffer[leaf.shard_at :][: leaf.width].view(torch.uint8))
            width = leaf.width * buffer.itemsize
            as_rows = (layout.ranks, width), (width, 1), at
            as_leaf = leaf.shape, leaf.strides, at // buffer.itemsize
            self._places.append(_Place(name, buffer.dtype, as_rows, as_leaf))
            self._size += _ALIGNMENT * -(-layout.ranks * width // _ALIGNMENT)
        self._widths = [len(shard) for shard in self._shards]
        self._dtypes = {place.dtype for place in self._places}
        self.device = buffer.device
        """That of the shards, which may be the host."""
        self.shape = layout.ranks, sum(self._widths)
        """Of the bytes that it fills."""

    def own_row(self, rows: Tensor, index: int) -> Tensor:
        if self.device != rows.device:
            for place, shard in zip(rows[index].split(self._widths), self._shards, strict=True):
                place.copy_(shard, non_blocking=True)
            return rows[index]
        return (
            self._shards[0] if len(self._shards) == 1 else torch.cat(self._shards, out=rows[index])
        )

    def leaves(self, rows: Tensor, scratch: Scratch) -> dict[str, Tensor]:
        """The full leaves, once `rows` are filled. A single one needs no copy."""
        memory = rows
        if len(self._places) > 1:
            memory = scratch.empty((self._size,), torch.uint8)
            targets = [memory.as_strided(*place.as_rows) for place in self._places]
            foreach.split_columns(rows, targets, self._widths)
        typed = {dtype: memory.view(dtype) for dtype in self._dtypes}
        return {name: typed[dtype].as_strided(*form) for name, dtype, _, form in self._places}


class Units:
    """Which leaves are gathered together, and the order in which `fs.bind` has used them."""

    def __init__(
        self, unit_of: Mapping[str, int], flat_shards: Mapping[str, FlatShard], device: torch.device
    ) -> None:
        self.unit_of, self.flat_shards = unit_of, flat_shards
        self.size = max((unit_of[name] for name in flat_shards), default=-1) + 1
        self.successors: dict[tuple[int, int], int] = {}
        """What followed each pair of units. One alone could not tell forward from backward."""
        together: dict[tuple[int, bool, str], dict[str, FlatShard]] = {}
        for name, flat_shard in flat_shards.items():
            leaf, (mine, peers, _) = flat_shard.layout.leaves[name], flat_shard.shards
            if leaf.width and not peers:
                key = unit_of[name], mine.is_cpu, name if is_large(leaf, device) else ""
                together.setdefault(key, {})[name] = flat_shard
        self.transfers: list[list[Transfer]] = [[] for _ in range(self.size)]
        """Of each unit. Its small leaves share one."""
        for (unit, *_), leaves in together.items():
            self.transfers[unit].append(Transfer(leaves))
        sizes = [0] * self.size
        for name, flat_shard in flat_shards.items():
            sizes[unit_of[name]] += flat_shard.layout.leaves[name].width
        by_size, spare = sorted(range(self.size), key=sizes.__getitem__), max(sizes, default=0) / 16
        totals = accumulate(sizes[unit] for unit in by_size)
        self.small = {unit for unit, total in zip(by_size, totals, strict=True) if total <= spare}
        """These stay gathered. A final norm would otherwise use up the prefetch of the head."""
