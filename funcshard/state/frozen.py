"""A state's frozen leaves. No step writes to them, so a state's copies share them."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from funcshard.distributed.shard_group import is_distributed
from funcshard.distributed.transport import Transport
from funcshard.distributed.units import FlatShard
from funcshard.module.precision import LeafSpec
from funcshard.module.slots import Tree
from funcshard.state.edits import Edits
from funcshard.state.param_group import take_full, take_shard
from funcshard.weights.files import Rows


class FrozenLeaves:
    """Make one on all ranks together, and `place` each leaf."""

    def __init__(
        self, specs: Mapping[str, LeafSpec], transport: Transport, sharded: bool, timeout: float
    ) -> None:
        self._specs, self._shard_group = specs, transport.shard_group
        self.tree: Tree = dict.fromkeys(specs, torch.empty(0))
        self.edits = Edits(timeout, self._shard_group.world.coordinator.serial)
        self.edited: set[str] = set()
        """The leaves that users have changed in place."""
        self.flat_shards: dict[str, FlatShard] = {}
        names = [name for name, spec in specs.items() if sharded and spec.shardable]
        for dtype in dict.fromkeys(specs[name].frozen for name in names):
            shapes = {name: specs[name].shape for name in names if specs[name].frozen == dtype}
            layout = self._shard_group.layout(shapes)
            flat_shard = FlatShard(layout, transport.allocate(layout.shard_size, dtype))
            self.flat_shards |= dict.fromkeys(shapes, flat_shard)
        self._full = [name for name in specs if name not in self.flat_shards]

    def place(self, name: str, value: Rows, *, borrow: bool) -> None:
        """With `borrow`, a full tensor is kept and not copied if it can be."""
        group, spec = self._shard_group, self._specs[name]
        if flat_shard := self.flat_shards.get(name):
            layout = flat_shard.layout
            shard = layout.shard(layout.leaves[name], flat_shard.shards.mine)
            shard.copy_(take_shard(group, layout, name, value))
            self.tree[name] = self.edits.expose(("frozen", name), group, shard, spec.shape)
            return
        plain = isinstance(value, Tensor) and not is_distributed(value)
        full = take_full(group, value).to(group.device, spec.frozen, copy=plain and not borrow)
        self.tree[name] = full

    def addresses(self) -> list[int]:
        """Of the full leaves, which `replaced` or an assignment to `.data` may change."""
        return list(map(Tensor.data_ptr, map(self.tree.__getitem__, self._full)))

    def replaced(self, values: Tree) -> "FrozenLeaves":
        """With other full leaves. The old ones stay, since clones may share them."""
        result = copy.copy(self)
        result.tree, result.edited = self.tree | values, set(self.edited)
        result.edits = self.edits.without({("frozen", name) for name in values})
        return result
