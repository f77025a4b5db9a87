"""Running a function of full leaves on sharded ones, with each leaf on one rank."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from funcshard.ops import foreach
from funcshard.parallel.layout import Layout, Leaf
from funcshard.parallel.shard_group import ShardGroup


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
    leaves.sort(key=lambda leaf: -leaf.shape.numel())  # So that the ranks finish together.
    for start in range(0, len(leaves), layout.ranks):
        assignment = _Assignment(shard_group, layout, leaves[start : start + layout.ranks])
        full = [assignment.gather(buffer) for buffer in (read, *written)]
        if assignment.mine is not None:
            function(assignment.mine.name, *full)
        for tensor, buffer in zip(full[1:], written, strict=True):
            assignment.scatter(tensor, buffer)
        assignment.share(replicated)


class _Assignment:
    """Rank `i` of the group gets `leaves[i]`."""

    def __init__(self, shard_group: ShardGroup, layout: Layout, leaves: list[Leaf]) -> None:
        self._shard_group, self._layout, self.leaves = shard_group, layout, leaves
        self.mine = leaves[layout.index] if layout.index < len(leaves) else None
        spans = [layout.span(leaf) for leaf in leaves]
        self._sent = [span.stop - span.start for span in spans] + [0] * (layout.ranks - len(leaves))
        spans = [layout.span(self.mine, i) for i in range(layout.ranks)] if self.mine else []
        self._received = [span.stop - span.start for span in spans] or [0] * layout.ranks

    def gather(self, buffer: Tensor) -> Tensor:
        flat = torch.cat([self._layout.shard(leaf, buffer).view(-1) for leaf in self.leaves])
        full = self._shard_group.all_to_all(flat, self._sent, self._received)
        return full.view(self.mine.shape) if self.mine else full

    def scatter(self, full: Tensor, buffer: Tensor) -> None:
        flat = self._shard_group.all_to_all(full.view(-1), self._received, self._sent)
        for leaf, shard in zip(self.leaves, flat.split(self._sent), strict=False):
            self._layout.shard(leaf, buffer).view(-1).copy_(shard)

    def share(self, replicated: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Give all ranks what each has for its leaf, in one collective."""
        ranks, index = self._layout.ranks, self._layout.index
        parts = [
            [tensor.view(-1).view(torch.uint8) for tensor in replicated[leaf.name].values()]
            for leaf in self.leaves
        ] + [[]] * (ranks - len(self.leaves))
        if everything := [part for own in parts for part in own]:
            sizes = [sum(map(len, own)) for own in parts]
            flat = torch.cat([everything[0][:0], *parts[index] * ranks])
            flat = self._shard_group.all_to_all(flat, [sizes[index]] * ranks, sizes)
            foreach.split_columns(flat, everything)
