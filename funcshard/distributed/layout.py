"""How leaves are cut into shards and packed into flat buffers.

A leaf is cut along dim 0 as `torch.chunk` cuts it, which is `DTensor`'s `Shard(0)`. Scalars have
no dim 0, so they go in a replicated layout, where every rank's shard is the full leaf.

There are two kinds of flat buffer. A *full* buffer holds unsharded leaves, one after another. A
*shard* buffer holds one rank's shard of each leaf, at offsets that are the same on all ranks.
"""

import math
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.ops import ALIGN, Segments

LARGE_LEAF = {"cpu": 1 << 18, "gpu": 1 << 23}


def padded(count: int) -> int:
    return -(-count // ALIGN) * ALIGN


class Leaf(NamedTuple):
    name: str
    shape: torch.Size
    strides: tuple[int, ...]
    rows: int
    """The rows in a full shard. The last ranks may have fewer, or none."""
    width: int
    """The elements in a full shard."""
    shard_at: int
    full_at: int


def is_large(leaf: Leaf, device: torch.device) -> bool:
    """Whether an all-gather of its own costs a leaf less than a copy out of a shared one."""
    return leaf.shape.numel() >= LARGE_LEAF["cpu" if device.type == "cpu" else "gpu"]


class Piece(NamedTuple):
    """Elements `low` to `high` of every rank's shard of a leaf, `at` that offset in a bucket."""

    leaf: Leaf
    low: int
    high: int
    at: int


class Bucket(NamedTuple):
    """A stretch of the shard buffer that is communicated in one go."""

    span: slice
    pieces: dict[str, Piece]

    @property
    def width(self) -> int:
        return self.span.stop - self.span.start


class Layout:
    """The layout of `shapes` over `ranks` ranks, as the one at `index` sees it."""

    def __init__(
        self, shapes: Mapping[str, torch.Size], index: int, ranks: int, *, replicated: bool = False
    ) -> None:
        self.index, self.ranks, self.replicated = index, ranks, replicated
        self.leaves: dict[str, Leaf] = {}
        self.shard_size = self.full_size = 0
        for name, shape in shapes.items():
            rows = 1 if replicated else -(-shape[0] // ranks)
            width = rows * math.prod(shape[1:])
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
            offsets = self.shard_size, self.full_size
            self.leaves[name] = Leaf(name, shape, strides, rows, width, *offsets)
            self.shard_size += padded(width)
            self.full_size += padded(shape.numel())

    def span(self, leaf: Leaf, index: int | None = None) -> slice:
        """The elements of the flattened leaf that a rank holds: by default, this rank."""
        start = 0 if self.replicated else (self.index if index is None else index) * leaf.width
        count = leaf.shape.numel()
        return slice(min(start, count), min(start + leaf.width, count))

    def row_span(self, leaf: Leaf) -> slice:
        """The rows of the leaf that this rank holds."""
        start, count = self.index * leaf.rows, leaf.shape[0]
        return slice(min(start, count), min(start + leaf.rows, count))

    def rows(self, leaf: Leaf) -> slice | EllipsisType:
        """The index that takes this rank's shard from the full leaf."""
        return ... if self.replicated else self.row_span(leaf)

    def full(self, leaf: Leaf, buffer: Tensor) -> Tensor:
        """The leaf's place in a full buffer."""
        return buffer[leaf.full_at : leaf.full_at + leaf.shape.numel()].view(leaf.shape)

    def shard(self, leaf: Leaf, buffer: Tensor) -> Tensor:
        """The leaf's place in this rank's shard buffer."""
        if self.replicated:
            return buffer[leaf.shard_at]
        rows = self.row_span(leaf)
        shape = torch.Size([rows.stop - rows.start, *leaf.shape[1:]])
        return buffer[leaf.shard_at : leaf.shard_at + shape.numel()].view(shape)

    def segments(self, *, full_master: bool, full_target: bool) -> Segments:
        """This rank's shards, for an update whose master and target buffers are of these kinds."""
        table = []
        for leaf in self.leaves.values():
            span = self.span(leaf)
            full_at, length = leaf.full_at + span.start, span.stop - span.start
            # Taking in the padding keeps blocks aligned and lets neighbours join. In a full
            # buffer, though, what follows a shard is padding only at the end of the leaf.
            if length == leaf.shape.numel() or not (full_master or full_target):
                length = padded(length)
            master_at = full_at if full_master else leaf.shard_at
            target_at = full_at if full_target else leaf.shard_at
            table.append([leaf.shard_at, master_at, target_at, length])
        return Segments(np.array(table, dtype=np.int64))

    def buckets(self, elements: int) -> list[Bucket]:
        """Cut the shard buffer into buckets of at most `elements` over all ranks.

        Only a leaf that is larger than a bucket is divided among several.
        """
        limit = padded(max(elements // self.ranks, 1))
        buckets: list[Bucket] = []
        for leaf in self.leaves.values():
            for low in range(0, leaf.width, limit):
                high = min(low + limit, leaf.width)
                start, stop = leaf.shard_at + low, leaf.shard_at + padded(high)
                if not buckets or stop - buckets[-1].span.start > limit:
                    buckets.append(Bucket(slice(start, start), {}))
                span, pieces = buckets[-1]
                pieces[leaf.name] = Piece(leaf, low, high, start - span.start)
                buckets[-1] = Bucket(slice(span.start, stop), pieces)
        return buckets

    def pairs(self, piece: Piece, full: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a full leaf, and of a bucket that has one row for each rank."""
        leaf, low, high, at = piece
        flat, columns = full.reshape(-1), rows[:, at : at + high - low]
        count, rest = divmod(len(flat), leaf.width)
        yield flat[: count * leaf.width].view(count, leaf.width)[:, low:high], columns[:count]
        if rest > low:
            tail = flat[count * leaf.width :][low:high]
            yield tail, columns[count, : len(tail)]
