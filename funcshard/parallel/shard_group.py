"""The ranks that a state is sharded over, and the plain collectives among them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcshard.parallel.layout import Layout, padded
from funcshard.parallel.world import World, connect
from funcshard.runtime.watchdog import mark_stream

_BATCH_BYTES = 16 << 20
_TAG = 0x5F5  # Keeps these transfers apart from a user's own on the same group.

# torch 2.13 deprecates the second name for the first, which 2.11 lacks.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class ShardGroup:
    """The ranks that hold one copy of a state between them. This one is number `index`.

    A two-dimensional mesh has a team in each row, and the teams are `replicas` of each other.
    """

    def __init__(self, world: World, device: torch.device, mesh: DeviceMesh | None = None) -> None:
        self.world, self.device = world, device
        self.members = [world.rank]
        self.mesh: DeviceMesh | None = None
        self.group: Any = None
        self.replicas: dist.ProcessGroup | None = None
        if world.channel is not None:
            self.mesh = mesh or DeviceMesh.from_group(world.group_for(device), device.type)
            self.group = self.mesh.get_group(self.mesh.ndim - 1)
            self.members = dist.get_process_group_ranks(self.group)
            if len(self.members) < world.size:
                self.replicas = self.mesh.get_group(0)
            world.channel.groups |= {world.group_for(device), *self.mesh.get_all_groups()}
        self.index, self.size = self.members.index(world.rank), len(self.members)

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
        names = ("replicate", "shard")
        return ShardGroup(
            self.world, cpu, DeviceMesh.from_group(groups, "cpu", grid, mesh_dim_names=names)
        )

    def layout(self, shapes: Mapping[str, torch.Size]) -> Layout:
        """A layout of leaves that are all scalars, or none of them."""
        return Layout(shapes, self.index, self.size, replicated=not any(shapes.values()))

    def expose(self, shard: Tensor, shape: torch.Size) -> Tensor:
        """This rank's shard as users see it: a `DTensor` view, or itself with one process."""
        if self.mesh is None:
            return shard
        from torch.distributed.tensor import DTensor  # A slow import.

        stride = torch.empty(shape, device="meta").stride()
        placements = _placements(self.mesh, shape)
        return DTensor.from_local(shard, self.mesh, placements, shape=shape, stride=stride)

    def shard_of(self, leaf: Any) -> Tensor | None:
        """The inverse of `expose`. `None` if `leaf` is not a `DTensor`."""
        if not is_distributed(leaf):
            return None
        mesh = leaf.device_mesh
        if self.mesh is None or not torch.equal(mesh.mesh, self.mesh.mesh):
            raise ValueError("This DTensor is on another mesh than the state. Use fs.gather on it.")
        placements = _placements(mesh, leaf.shape)
        if leaf.placements != placements:
            with self.world.coordinator.lockstep():
                leaf = leaf.redistribute(mesh, placements)
        return leaf.to_local().detach()

    def wait(self, *works: dist.Work) -> None:
        """With NCCL this orders the stream and returns, where a time limit would block the host."""
        if not works:
            return
        timeout = self.world.coordinator.timeout
        queued = self.device.type == "cuda" and "cuda:nccl" in dist.get_backend_config(self.group)
        with self.world.transferring():
            for work in works:
                work.wait() if queued else work.wait(timedelta(seconds=timeout))
        if queued:
            self.world.watchdog.expect(mark_stream(self.device), timeout)

    def drain(self) -> None:
        """Wait for the bucket in flight, if there is one."""
        works, self.world.in_flight = self.world.in_flight, []
        self.wait(*works)

    def start_all_gather(self, rows: Tensor, mine: Tensor) -> list[dist.Work]:
        """Fill one row of `rows` with each member's `mine`. They move as bytes, in any dtype."""
        rows, mine = rows.view(torch.uint8), mine.view(torch.uint8)
        if self.device.type == "cpu":
            works = self._start_pairwise(rows.unbind(), mine.expand_as(rows))
            rows[self.index] = mine
            return works
        return [self._start(_all_gather, rows.view(-1), mine)]

    def start_all_to_all(self, space: Tensor, rows: Tensor) -> tuple[list[Tensor], list[dist.Work]]:
        """Send row `i` of `rows` to member `i`. Also returns where each member's row for this rank
        will be: in `space`, which has the shape of `rows`, or still in `rows`."""
        if self.device.type == "cpu":  # The last row of `space` is spared, so it takes no pages.
            received = [*space[: self.index], rows[self.index], *space[self.index : -1]]
            return received, self._start_pairwise(received, rows)
        return list(space), [self._start(dist.all_to_all_single, space, rows)]

    def _start(self, collective: Callable[..., Any], *args: Any, group: Any = None) -> dist.Work:
        work = collective(*args, group=group or self.group, async_op=True)
        self.world.count_transfer()
        return work

    def _start_pairwise(self, out: Sequence[Tensor], rows: Tensor) -> list[dist.Work]:
        """gloo's own collectives take up to three times as long as sends and receives."""
        others = [(self.index + gap) % self.size for gap in range(1, self.size)]
        with self.world.transferring():
            works = [self.group.recv([out[other]], other, _TAG) for other in others]
            works += [self.group.send([rows[other]], other, _TAG) for other in others]
        self.world.count_transfer()
        return works

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[i]` elements of `flat` to member `i`, and receive `received[i]` from it."""
        out = flat.new_empty(sum(received))
        self.wait(self._start(dist.all_to_all_single, out, flat, received, sent))
        return out

    def copy_from(self, member: int, tensor: Tensor) -> None:
        self.wait(self._start(dist.broadcast, tensor, self.members[member]))

    def sum_over_replicas(self, tensor: Tensor) -> None:
        self.wait(self._start(dist.all_reduce, tensor, group=self.replicas))

    def gather(self, layout: Layout, shards: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """Whole leaves in `dtype`, from a shard buffer. They may be views of it."""
        leaves = layout.leaves.values()
        if self.size == 1 or layout.replicated:
            return {leaf.name: layout.shard(leaf, shards).to(self.device, dtype) for leaf in leaves}
        options: dict[str, Any] = {"dtype": dtype, "device": self.device}
        full = {leaf.name: torch.empty(leaf.shape, **options) for leaf in leaves}
        with self.world.coordinator.lockstep():
            for bucket in layout.buckets(_BATCH_BYTES // dtype.itemsize):
                rows = torch.empty(self.size, bucket.width, **options)
                self.wait(*self.start_all_gather(rows, shards[bucket.span].to(**options)))
                for name, piece in bucket.pieces.items():
                    for place, part in layout.pairs(piece, full[name], rows):
                        place.copy_(part)
        return full

    def broadcast(self, tensors: Mapping[str, Tensor], source: int) -> Iterator[tuple[str, Tensor]]:
        """Rank `source`'s tensors, a batch at a time. Elsewhere only shapes and dtypes are read.

        The results are views of one buffer a batch. Copy those that you keep.
        """
        batch: dict[str, Tensor] = {}
        size = 0
        for number, (name, tensor) in enumerate(tensors.items(), start=1):
            batch[name] = tensor
            size += padded(tensor.nbytes)
            if size >= _BATCH_BYTES or number == len(tensors):
                yield from self._broadcast_batch(batch, size, source).items()
                batch, size = {}, 0

    def _broadcast_batch(
        self, batch: dict[str, Tensor], size: int, source: int
    ) -> dict[str, Tensor]:
        flat = torch.empty(size, dtype=torch.uint8, device=self.device)
        views, at = {}, 0
        for name, tensor in batch.items():
            views[name] = flat[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            at += padded(tensor.nbytes)
            if self.world.rank == source:
                views[name].copy_(tensor.detach())
        with self.world.coordinator.lockstep():
            group = self.world.group_for(self.device)
            self.wait(self._start(dist.broadcast, flat, source, group=group))
        return views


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
    if not leaf.numel() or not leaf.ndim or leaf.placements != _placements(mesh, leaf.shape):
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


def _placements(mesh: DeviceMesh, shape: torch.Size) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return (*[Replicate()] * (mesh.ndim - 1), Shard(0) if shape else Replicate())
