"""A state's frozen leaves. No step writes to them, so a state's copies share them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from funcshard.distributed.layout import Layout
from funcshard.distributed.shard_group import is_distributed
from funcshard.distributed.transport import Buffer, Transport
from funcshard.distributed.units import FlatShard
from funcshard.memory.placement import Home
from funcshard.module.precision import LeafSpec
from funcshard.module.slots import Tree
from funcshard.runtime.device import HostArena
from funcshard.state.config import Config, ModelSpec
from funcshard.state.edits import Edits, local_memory
from funcshard.state.param_group import take_full, take_shard
from funcshard.weights.files import Rows


def frozen_parts(
    specs: Mapping[str, LeafSpec], config: Config, model: ModelSpec
) -> list[list[str]]:
    """The leaves that have one home: each unit's, unless all stay on the device for good."""
    by_unit = config.budget or Home.HOST in config.homes
    parts: dict[int, list[str]] = {}
    for name, spec in specs.items():
        if spec.shardable:
            parts.setdefault(model.unit_of[name] if by_unit else 0, []).append(name)
    return list(parts.values())


class FrozenLeaves:
    """Make one on all ranks together, and `place` each leaf."""

    def __init__(
        self,
        specs: Mapping[str, LeafSpec],
        parts: list[list[str]],
        homes: Sequence[Home],
        transport: Transport,
        timeout: float,
    ) -> None:
        self._specs, self._parts, self._shard_group = specs, parts, transport.shard_group
        self.homes = list(homes)
        self.tree: Tree = dict.fromkeys(specs, torch.empty(0))
        self.edits = Edits(timeout, self._shard_group.world.coordinator.serial)
        self.edited: set[str] = set()
        """The leaves that users have changed in place."""
        self.users: WeakSet[Any] = WeakSet()
        """The storages that share these."""
        self._on_host: dict[int, dict[str, FlatShard]] = {}
        """A part that has been there keeps its pinned memory, which torch would not free."""
        self.flat_shards: dict[str, FlatShard] = {}
        for each in self._allocate(dict(enumerate(homes)), transport).values():
            self.flat_shards |= each
        self._full = [name for name in specs if name not in self.flat_shards]

    def _allocate(
        self, homes: Mapping[int, Home], transport: Transport
    ) -> dict[int, dict[str, FlatShard]]:
        """Memory for the shards of the parts that are not whole."""
        layouts = {part: self._layouts(part) for part in homes if homes[part] < Home.WHOLE}
        new = [part for part in layouts if homes[part] is Home.HOST and part not in self._on_host]
        sizes = (x.shard_size * dtype.itemsize for p in new for dtype, x in layouts[p].items())
        arena = HostArena(sum(sizes), self._shard_group.device)

        def shards(part: int, allocate: Callable[[int, torch.dtype], Buffer]) -> dict:
            flats = [FlatShard(x, allocate(x.shard_size, t)) for t, x in layouts[part].items()]
            return {name: flat for flat in flats for name in flat.layout.leaves}

        for part in new:
            self._on_host[part] = shards(part, lambda *form: Buffer(arena.empty(*form), []))
        return {
            part: shards(part, transport.allocate) if homes[part] else self._on_host[part]
            for part in layouts
        }

    def _layouts(self, part: int) -> dict[torch.dtype, Layout]:
        shapes: dict[torch.dtype, dict[str, torch.Size]] = {}
        for name in self._parts[part]:
            shapes.setdefault(self._specs[name].frozen, {})[name] = self._specs[name].shape
        return {dtype: self._shard_group.layout(each) for dtype, each in shapes.items()}

    def place(self, name: str, value: Rows, *, borrow: bool) -> None:
        """With `borrow`, a full tensor is kept and not copied if it can be."""
        group = self._shard_group
        if flat_shard := self.flat_shards.get(name):
            flat_shard.shard(name).copy_(take_shard(group, flat_shard.layout, name, value))
            self.tree[name] = self._exposed(name)
            return
        plain = isinstance(value, Tensor) and not is_distributed(value)
        dtype = self._specs[name].frozen
        self.tree[name] = take_full(group, value).to(group.device, dtype, copy=plain and not borrow)

    def _exposed(self, name: str) -> Tensor:
        group, shard = self._shard_group, self.flat_shards[name].shard(name)
        if group.mesh is None:
            return shard
        group = group if shard.device == group.device else group.on_host
        return self.edits.expose(("frozen", name), group, shard, self._specs[name].shape)

    def prepare_move(self, homes: Sequence[Home], transport: Transport) -> Callable[[], None]:
        """Copy this rank's rows to new memory. All ranks then call the result in lockstep."""
        group, specs = self._shard_group, self._specs
        changed = {part: home for part, home in enumerate(homes) if home != self.homes[part]}
        flats = {
            n: f for each in self._allocate(changed, transport).values() for n, f in each.items()
        }
        names, rows = [name for part in changed for name in self._parts[part]], {}
        for name in names:
            shape, mine = specs[name].shape, local_memory(self.tree[name]).detach()
            mine = mine if name in self.flat_shards else mine[group.rows(shape[0])]
            if name in flats:
                flats[name].shard(name).copy_(mine)
                continue
            count = -(-shape[0] // group.size)
            rows[name] = mine.new_empty(group.size, count, *shape[1:], device=group.device)
            rows[name][group.index, : len(mine)] = mine

        def commit() -> None:
            filled = [each.flatten(1) for each in rows.values() if each.numel()]
            group.wait(*group.start_all_gathers([(each, each[group.index]) for each in filled]))
            self.edits.forget({("frozen", name) for name in names})
            self.flat_shards = {n: f for n, f in self.flat_shards.items() if n not in rows} | flats
            self.tree |= {n: each.flatten(0, 1)[: specs[n].shape[0]] for n, each in rows.items()}
            self.tree |= {name: self._exposed(name) for name in flats}
            self._full = [name for name in specs if name not in self.flat_shards]
            self.homes = list(homes)

        return commit

    def addresses(self) -> list[int]:
        """Of the full leaves, which `replaced` or an assignment to `.data` may change."""
        return list(map(Tensor.data_ptr, map(self.tree.__getitem__, self._full)))

    def replaced(self, values: Tree) -> "FrozenLeaves":
        """With other full leaves. The old ones stay, since clones may share them."""
        result = copy.copy(self)
        result.tree, result.edited = self.tree | values, set(self.edited)
        result.users, result._on_host, result.edits = WeakSet(), {}, copy.copy(self.edits)
        result.edits.forget({("frozen", name) for name in values})
        return result
