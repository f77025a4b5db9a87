"""The ranks that a state is sharded over."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcshard.distributed.collectives import RankGroup, all_gather_single, backend_of
from funcshard.distributed.job.channel import Partition
from funcshard.distributed.layout import Layout
from funcshard.distributed.world import World, connect


class Hosts(NamedTuple):
    """A shard group that spans several hosts, with as many ranks on each."""

    within: RankGroup
    across: RankGroup
    """The ranks that have the same place on their hosts as this one."""
    order: Tensor
    """The shard group's members by their place on their hosts, and then by rank."""


class ShardGroup(RankGroup):
    """The ranks that hold one copy of a state between them.

    A two-dimensional mesh has one in each row, and `replicas` runs down this rank's column.
    """

    def __init__(self, world: World, device: torch.device, mesh: DeviceMesh | None = None) -> None:
        self.mesh: DeviceMesh | None = None
        grid, backend = [[world.rank]], "gloo"
        if world.channel is not None:
            self.mesh = mesh or DeviceMesh.from_group(world.group_for(device), device.type)
            grid = self.mesh.mesh.view(-1, self.mesh.mesh.shape[-1]).tolist()
            backend = backend_of(self.mesh.get_group(self.mesh.ndim - 1), device)
        super().__init__(world, device, _partition(grid), backend)
        self.everyone = self._among([range(world.size)])
        if world.on_host is None and world.channel is not None:
            cpu, ranks = torch.device("cpu"), _partition([range(world.size)])
            world.on_host = RankGroup(world, cpu, ranks, "gloo")
        self.replicas = self._among(zip(*grid, strict=True)) if len(grid) > 1 else None

    def _among(self, groups: Iterable[Iterable[int]]) -> RankGroup:
        return RankGroup(self.world, self.device, _partition(groups), self.backend)

    @cached_property
    def hosts(self) -> Hosts | None:
        """All ranks must ask for it together. It is `None` on all, or on none."""
        channel, mine = self.world.channel, [[self.world.rank]]
        within: list[list[int]] = []
        across: list[list[int]] = []
        for ranks in self.partition:
            by_host: dict[str, list[int]] = {}
            for rank in ranks:
                by_host.setdefault(channel.hosts[rank] if channel else "", []).append(rank)
            if len(set(map(len, by_host.values()))) > 1 or len(by_host) in (1, len(ranks)):
                return None
            columns = [sorted(column) for column in zip(*by_host.values(), strict=True)]
            within += by_host.values()
            across += columns
            mine = columns if ranks == self.ranks else mine
        place = {rank: index for index, rank in enumerate(self.ranks)}
        order = torch.tensor([place[r] for column in mine for r in column], device=self.device)
        return Hosts(self._among(within), self._among(across), order)

    @cached_property
    def on_host(self) -> "ShardGroup":
        """The same ranks, for tensors on the CPU. All ranks must ask for it together."""
        cpu = torch.device("cpu")
        if self.mesh is None or self.mesh.ndim == 1:
            return ShardGroup(self.world, cpu)
        grid = self.mesh.mesh
        groups = [
            dist.new_subgroups_by_enumeration(lines.tolist(), backend="gloo")[0]
            for lines in (grid.T, grid)
        ]
        mesh = DeviceMesh.from_group(groups, "cpu", grid, mesh_dim_names=("replicate", "shard"))
        return ShardGroup(self.world, cpu, mesh)

    def layout(self, shapes: Mapping[str, torch.Size]) -> Layout:
        """A layout of leaves that are all scalars, or none of them."""
        return Layout(shapes, self.index, self.size, replicated=not any(shapes.values()))

    @property
    def in_call(self) -> bool:
        """Whether a step, or another call that all ranks make, is running."""
        return self.world._coordinator is not None

    def rows(self, count: int) -> slice:
        """This rank's of `count` rows."""
        size = -(-count // self.size)
        return slice(min(self.index * size, count), min((self.index + 1) * size, count))

    def shard_of(self, leaf: Any) -> Tensor | None:
        """This rank's shard of `leaf`, or `None` if `leaf` is not a `DTensor`."""
        if not is_distributed(leaf):
            return None
        mesh = leaf.device_mesh
        if self.mesh is None or not (mesh is self.mesh or torch.equal(mesh.mesh, self.mesh.mesh)):
            raise ValueError("This DTensor is on another mesh than the state. Use fs.gather on it.")
        placements = placements_on(mesh, bool(leaf.ndim))
        if leaf.placements != placements:
            with self.world.coordinator.lockstep():
                return full_copy(leaf)[self.rows(len(leaf)) if leaf.ndim else ...]
        return leaf.to_local().detach()

    def gather_rows(self, shard: Tensor, shape: torch.Size) -> Tensor:
        """The full tensor, on the device of `shard`. All ranks must call this in lockstep."""
        width = -(-shape[0] // self.size) * shape[1:].numel()
        rows = shard.new_empty(self.size, width, device=self.device)
        if width:
            mine = rows.new_empty(width)
            mine[: shard.numel()] = shard.reshape(-1)
            self.wait(*self.start_all_gather(rows, mine))
        return rows.view(-1)[: shape.numel()].view(shape).to(shard.device)

    def gather_scalars(self, row: Tensor) -> Tensor:
        """Every rank's `row`, those of other replicas too. All ranks call this in lockstep."""
        if self.world.size == 1:
            return row[None]
        rows = row.new_empty(self.world.size, len(row))
        self.wait(*self.everyone.start_all_gather(rows, row))
        return rows

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> Tensor:
        """Rank `source`'s tensors of one dtype, flattened and joined. Elsewhere only their sizes
        and dtype are read. All ranks must call this in lockstep."""
        size = sum(tensor.numel() for tensor in tensors)
        flat = torch.empty(size, dtype=tensors[0].dtype, device=self.device)
        if self.world.rank == source:
            torch.cat([tensor.detach().to(self.device).reshape(-1) for tensor in tensors], out=flat)
        if size:
            self.everyone.copy_from(source, flat.view(torch.uint8))
        return flat


def _partition(groups: Iterable[Iterable[int]]) -> Partition:
    return tuple(sorted(tuple(sorted(ranks)) for ranks in groups))


def check_mesh(mesh: object, world: World, device: torch.device) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a torch DeviceMesh, not a {type(mesh).__name__}.")
    in_order = mesh.ndim <= 2 and bool((mesh.mesh.diff() > 0).all())
    backwards = "replic" in (mesh.mesh_dim_names or [""])[-1]
    if not in_order or backwards or mesh.size() != world.size or mesh.device_type != device.type:
        raise ValueError(
            f"mesh must hold all {world.size} ranks on {device.type}, in the shape (shard,) or "
            f"(replicate, shard), with each row in ascending order. This is {mesh}."
        )


def is_distributed(value: object) -> bool:
    """Whether `value` is a `DTensor`, told without the slow import of that class."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def full_copy(leaf: Any) -> Tensor:
    """A plain copy of a tensor. For a `DTensor`, all ranks must call this in lockstep."""
    if not is_distributed(leaf):
        return leaf.detach().clone()
    mesh = leaf.device_mesh
    if not leaf.numel() or not leaf.ndim or leaf.placements != placements_on(mesh, True):
        return leaf.detach().full_tensor().clone()
    # `full_tensor` uses a collective that gloo lacks for CUDA tensors, and it keeps the padding.
    group, shard = mesh.get_group(mesh.ndim - 1), leaf.to_local().detach()
    rows = shard.new_empty(group.size(), -(-len(leaf) // group.size()), *leaf.shape[1:])
    mine = rows[group.rank()].clone()
    mine[: len(shard)] = shard
    all_gather_single(rows.view(-1).view(torch.uint8), mine.view(-1).view(torch.uint8), group)
    connect().count_transfer()
    full = rows.flatten(0, 1)
    return full if len(full) == len(leaf) else full[: len(leaf)].clone()


def placements_on(mesh: DeviceMesh, is_split: bool) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return (*[Replicate()] * (mesh.ndim - 1), Shard(0) if is_split else Replicate())
