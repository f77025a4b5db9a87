"""Running a function of full leaves on sharded ones, with each leaf on one rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from funcshard.distributed.layout import Layout, Leaf
from funcshard.distributed.shard_group import ShardGroup
from funcshard.ops import foreach

_ROUND = 1 << 22
"""The elements that a rank takes at a time, unless one leaf is larger."""


def spread_over_ranks(
    shard_group: ShardGroup,
    layout: Layout,
    names: Sequence[str],
    function: Callable[..., None],
    read: Tensor,
    written: Sequence[Tensor],
    replicated: Mapping[str, Mapping[str, Tensor]],
) -> None:
    """Call `function(name, read, *written)` with each leaf's full tensors from shard buffers.

    What it changes in `written`, and in the leaf's `replicated` tensors, reaches all ranks.
    """
    leaves = [layout.leaves[name] for name in names]
    if layout.replicated or layout.ranks == 1:
        for leaf in leaves:
            function(leaf.name, *(layout.shard(leaf, buffer) for buffer in (read, *written)))
        return
    for shares in _rounds(leaves, layout.ranks):
        assignment = _Assignment(shard_group, layout, shares)
        full = [assignment.gather(buffer) for buffer in (read, *written)]
        for leaf, *tensors in zip(shares[layout.index], *map(assignment.split, full), strict=True):
            function(leaf.name, *tensors)
        for flat, buffer in zip(full[1:], written, strict=True):
            assignment.scatter(flat, buffer)
        assignment.share(replicated)


def _rounds(leaves: list[Leaf], ranks: int) -> Iterator[list[list[Leaf]]]:
    """Each rank's leaves, for one set of collectives. Small leaves, such as adapters, share one."""
    leaves = sorted(leaves, key=lambda leaf: -leaf.shape.numel())  # So that ranks finish together.
    start = 0
    while start < len(leaves):
        count = ranks * max(_ROUND // max(leaves[start].shape.numel(), 1), 1)
        yield [leaves[start + rank : start + count : ranks] for rank in range(ranks)]
        start += count


class _Assignment:
    """Rank `i` of the group gets the leaves `shares[i]`."""

    def __init__(self, shard_group: ShardGroup, layout: Layout, shares: list[list[Leaf]]) -> None:
        self._shard_group, self._layout, self._shares = shard_group, layout, shares
        self._mine = shares[layout.index]

        def size(leaf: Leaf, rank: int) -> int:
            span = layout.span(leaf, rank)
            return span.stop - span.start

        self._sent = [sum(size(leaf, layout.index) for leaf in share) for share in shares]
        self._pieces = [[size(leaf, rank) for leaf in self._mine] for rank in range(layout.ranks)]
        """What each rank holds of each of this rank's leaves."""
        self._received = list(map(sum, self._pieces))

    def _shards(self, buffer: Tensor) -> list[Tensor]:
        return [self._layout.shard(leaf, buffer).view(-1) for s in self._shares for leaf in s]

    def gather(self, buffer: Tensor) -> Tensor:
        """This rank's leaves in full, end to end."""
        flat = torch.cat(self._shards(buffer))
        flat = self._shard_group.all_to_all(flat, self._sent, self._received)
        return _transposed(flat, self._pieces)

    def split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([leaf.shape.numel() for leaf in self._mine])
        return [part.view(leaf.shape) for part, leaf in zip(parts, self._mine, strict=False)]

    def scatter(self, flat: Tensor, buffer: Tensor) -> None:
        """The reverse of `gather`."""
        flat = _transposed(flat, [*zip(*self._pieces, strict=True)])
        flat = self._shard_group.all_to_all(flat, self._received, self._sent)
        foreach.split_columns(flat, self._shards(buffer))

    def share(self, replicated: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Give all ranks what each has for its leaves, in one collective."""
        ranks, index = self._layout.ranks, self._layout.index
        parts = [
            [t.view(-1).view(torch.uint8) for leaf in share for t in replicated[leaf.name].values()]
            for share in self._shares
        ]
        if everything := [part for own in parts for part in own]:
            sizes = [sum(map(len, own)) for own in parts]
            flat = torch.cat([everything[0][:0], *parts[index] * ranks])
            flat = self._shard_group.all_to_all(flat, [sizes[index]] * ranks, sizes)
            foreach.split_columns(flat, everything)


def _transposed(flat: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:
    """`flat` holds pieces of these `sizes` row by row. The result has them column by column."""
    if len(sizes) < 2 or len(sizes[0]) < 2:
        return flat
    pieces, width = flat.split([size for row in sizes for size in row]), len(sizes[0])
    return torch.cat([piece for column in range(width) for piece in pieces[column::width]])
