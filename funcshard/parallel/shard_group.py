"""The ranks that a state is sharded over, and the plain collectives among them."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcshard.parallel.layout import Layout
from funcshard.parallel.world import World, connect
from funcshard.runtime.device import record_event

_TAG = 0x5F5  # Keeps these transfers apart from a user's own on the same group.

# torch 2.13 deprecates the second name for the first, which 2.11 lacks.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class ShardGroup:
    """The ranks that hold one copy of a state between them. This one is number `index`.

    A two-dimensional mesh has one in each row, and `replicate_group` runs down this rank's column.
    """

    def __init__(self, world: World, device: torch.device, mesh: DeviceMesh | None = None) -> None:
        self.world, self.device = world, device
        self.ranks = [world.rank]
        self.mesh: DeviceMesh | None = None
        self.process_group: Any = None
        self.replicate_group: dist.ProcessGroup | None = None
        if world.channel is not None:
            self.mesh = mesh or DeviceMesh.from_group(world.group_for(device), device.type)
            self.process_group = self.mesh.get_group(self.mesh.ndim - 1)
            self.ranks = dist.get_process_group_ranks(self.process_group)
            if len(self.ranks) < world.size:
                self.replicate_group = self.mesh.get_group(0)
            world.channel.groups |= {world.group_for(device), *self.mesh.get_all_groups()}
        self.index, self.size = self.ranks.index(world.rank), len(self.ranks)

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

    @cached_property
    def _everyone(self) -> "ShardGroup":
        return ShardGroup(self.world, self.device)

    @cached_property
    def _on_nccl(self) -> bool:
        backends = dist.get_backend_config(self.process_group)
        return self.device.type == "cuda" and "cuda:nccl" in backends

    @property
    def _pairwise(self) -> bool:
        """gloo's own collectives take up to three times as long as sends and receives."""
        return self.device.type == "cpu"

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
        if self.mesh is None or not torch.equal(mesh.mesh, self.mesh.mesh):
            raise ValueError("This DTensor is on another mesh than the state. Use fs.gather on it.")
        placements = placements_on(mesh, bool(leaf.ndim))
        if leaf.placements != placements:
            with self.world.coordinator.lockstep():
                return full_copy(leaf)[self.rows(len(leaf)) if leaf.ndim else ...]
        return leaf.to_local().detach()

    def wait(self, *works: dist.Work) -> None:
        """With NCCL this orders the stream and returns, where a time limit would block the host."""
        if not works:
            return
        timeout = self.world.coordinator.timeout
        with self.world.transferring():
            for work in works:
                work.wait() if self._on_nccl else work.wait(timedelta(seconds=timeout))
        if self._on_nccl:
            self.world.watchdog.expect(record_event(self.device), timeout)

    def drain(self) -> None:
        """Wait for the bucket in flight, if there is one."""
        works, self.world.in_flight = self.world.in_flight, []
        self.wait(*works)

    def start_all_gather(self, rows: Tensor, mine: Tensor) -> list[dist.Work]:
        """Fill one row of `rows` with each rank's `mine`. They move as bytes, in any dtype."""
        rows, mine = rows.view(torch.uint8), mine.view(torch.uint8)
        if self._pairwise:
            places = rows.unbind()
            places[self.index].copy_(mine)
            return self._start_pairwise(places, [mine] * self.size)
        return [self._start(_all_gather, rows.view(-1), mine)]

    def received_rows(self, space: Tensor, rows: Tensor) -> list[Tensor]:
        """Where an all-to-all leaves each rank's row for this one: in `space`, or in `rows`."""
        if self._pairwise:  # The last row of `space` is spared, so it takes no pages.
            return [*space[: self.index], rows[self.index], *space[self.index : -1]]
        return list(space)

    def start_all_to_all(self, space: Tensor, rows: Tensor, received: list[Tensor]) -> None:
        """Send row `i` of `rows` to rank `i`. After `drain`, the `received_rows` are there."""
        if self._pairwise:
            self.world.in_flight += self._start_pairwise(received, rows)
        else:
            space, rows = space[: rows.nbytes], rows.view(-1).view(torch.uint8)
            self.world.in_flight.append(self._start(dist.all_to_all_single, space, rows))

    def _start(self, collective: Callable[..., Any], *args: Any, group: Any = None) -> dist.Work:
        work = collective(*args, group=group or self.process_group, async_op=True)
        self.world.count_transfer()
        return work

    def _start_pairwise(self, out: Sequence[Tensor], rows: Any) -> list[dist.Work]:
        others = [(self.index + gap) % self.size for gap in range(1, self.size)]
        with self.world.transferring():
            works = [self.process_group.recv([out[other]], other, _TAG) for other in others]
            works += [self.process_group.send([rows[other]], other, _TAG) for other in others]
        self.world.count_transfer()
        return works

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[i]` elements of `flat` to rank `i`, and receive `received[i]` from it."""
        out = flat.new_empty(sum(received))
        self.wait(self._start(dist.all_to_all_single, out, flat, received, sent))
        return out

    def copy_from(self, index: int, tensor: Tensor) -> None:
        self.wait(self._start(dist.broadcast, tensor, self.ranks[index]))

    def sum_over_replicas(self, tensor: Tensor) -> None:
        self.wait(self._start(dist.all_reduce, tensor, group=self.replicate_group))

    def copy_from_first_replica(self, tensor: Tensor) -> None:
        group = self.replicate_group
        assert group is not None
        flat = tensor.view(-1).view(torch.uint8)
        self.wait(self._start(dist.broadcast, flat, dist.get_global_rank(group, 0), group=group))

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
        """Every rank's `row`, those of other replicas too."""
        if self.world.size == 1:
            return row[None]
        rows = row.new_empty(self.world.size, len(row))
        with self.world.coordinator.lockstep():
            self.wait(*self._everyone.start_all_gather(rows, row))
        return rows

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> Tensor:
        """Rank `source`'s tensors of one dtype, flattened and joined. Elsewhere only their sizes
        and dtype are read."""
        size = sum(tensor.numel() for tensor in tensors)
        flat = torch.empty(size, dtype=tensors[0].dtype, device=self.device)
        if self.world.rank == source:
            torch.cat([tensor.detach().to(self.device).reshape(-1) for tensor in tensors], out=flat)
        if self.world.size > 1 and size:
            with self.world.coordinator.lockstep():
                self._everyone.copy_from(source, flat.view(torch.uint8))
        return flat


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
    _all_gather(rows.view(-1).view(torch.uint8), mine.view(-1).view(torch.uint8), group)
    connect().count_transfer()
    full = rows.flatten(0, 1)
    return full if len(full) == len(leaf) else full[: len(leaf)].clone()


def placements_on(mesh: DeviceMesh, is_split: bool) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return (*[Replicate()] * (mesh.ndim - 1), Shard(0) if is_split else Replicate())
