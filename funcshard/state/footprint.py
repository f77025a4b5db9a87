"""The sizes of a state's parts, which are known before it has memory."""

from collections.abc import Sequence

import torch

from funcshard.distributed.layout import Layout, is_large
from funcshard.distributed.shard_group import ShardGroup
from funcshard.distributed.transport import transport_bytes
from funcshard.memory.placement import Footprint, Home, Part
from funcshard.ops.backend import chunk_size, uses_triton
from funcshard.state.config import Config, ModelSpec
from funcshard.state.frozen import frozen_parts
from funcshard.state.param_group import GroupLayout, row_bytes


def footprint_of(
    config: Config, model: ModelSpec, shard_group: ShardGroup, groups: Sequence[GroupLayout]
) -> Footprint:
    trainable = {name for group in groups for name in group.rules}
    specs = {name: spec for name, spec in model.leaves.items() if name not in trainable}

    def by_unit(layout: Layout, dtypes: dict[str, torch.dtype]) -> dict[int, tuple[int, int]]:
        sizes: dict[int, tuple[int, int]] = {}
        for name, leaf in layout.leaves.items():
            size, unit = (
                layout.ranks * leaf.width * dtypes[name].itemsize,
                model.unit_of.get(name, 0),
            )
            total, copied = sizes.get(unit, (0, 0))
            sizes[unit] = total + size, copied + size * (not is_large(leaf, shard_group.device))
        return sizes

    def trained(group: GroupLayout) -> Part:
        key, layout = group.key, group.layout
        homes = [Home.WHOLE] if key.scalar else config.homes
        gradient = layout.shard_size * key.master.itemsize
        sharded = dict(key.moments)
        extras = (
            t for state in group.states.values() for k, t in state.items() if k not in sharded
        )
        moments = layout.shard_size * sum(dtype.itemsize for dtype in sharded.values())
        return Part(
            list(group.rules),
            homes,
            trains=True,
            full=layout.full_size * key.compute.itemsize,
            shard=layout.shard_size * key.compute.itemsize,
            by_unit=by_unit(layout, dict.fromkeys(group.rules, key.compute)),
            masters={home: gradient for home in homes if not group.is_own_master(home, False)},
            optimizer=moments + sum(t.nbytes for t in extras) + len(config.averages) * gradient,
            gradient=gradient,
        )

    def frozen(names: list[str]) -> Part:
        layout = shard_group.layout({name: specs[name].shape for name in names})
        dtypes = {name: specs[name].frozen for name in names}
        full = sum(specs[name].shape.numel() * dtypes[name].itemsize for name in names)
        shard = sum(leaf.width * dtypes[name].itemsize for name, leaf in layout.leaves.items())
        return Part(names, config.homes, False, full, shard, by_unit(layout, dtypes))

    whole = (spec for spec in specs.values() if not spec.shardable)
    fixed = sum(spec.shape.numel() * spec.frozen.itemsize for spec in whole) + model.buffer_bytes
    row = row_bytes(groups)
    return Footprint(
        parts=[*map(trained, groups), *map(frozen, frozen_parts(specs, config, model))],
        fixed=fixed + transport_bytes(shard_group.size, row),
        offloads=config.offloads,
        is_alone=shard_group.world.size == 1,
        keeps_gathered=config.keep_gathered,
        is_tight=config.is_tight,
        downloads=shard_group.replicas is None,
        row=row,
        rule_scratch=max((_scratch(group, shard_group.device) for group in groups), default=0),
    )


def _scratch(group: GroupLayout, device: torch.device) -> int:
    """The twin holds three copies of a chunk, and another rule about eight of a chunk or leaf."""
    blank, rule = torch.empty(0, device=device), group.key.rule
    if rule is None and (blank.is_meta or uses_triton(blank)):
        return 0
    elements = min(group.layout.shard_size, chunk_size(blank))
    if rule is not None and not rule.elementwise:
        elements = max(leaf.shape.numel() for leaf in group.layout.leaves.values())
    return (3 if rule is None else 8) * elements * group.key.master.itemsize
