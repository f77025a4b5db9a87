"""The ranks that a state is sharded over, and the plain collectives among them."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from funcshard.distributed.layout import Layout, padded
from funcshard.distributed.world import World

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_BATCH_BYTES = 16 << 20

# torch 2.13 deprecates the second name for the first, which 2.11 lacks.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Team:
    """The ranks that hold one copy of a state between them. This one is number `index`."""

    def __init__(self, world: World, device: torch.device) -> None:
        self.world, self.device = world, device
        self.index, self.size = world.rank, world.size
        self.members = list(range(world.size))
        self.mesh: DeviceMesh | None = None
        self.group: dist.ProcessGroup | None = None
        if world.size > 1:
            self.group = world.group_for(device)
            self.mesh = dist.DeviceMesh.from_group(self.group, device.type)

    def layout(self, shapes: Mapping[str, torch.Size]) -> Layout:
        """A layout of leaves that are all scalars, or none of them."""
        scalars = not any(shapes.values())
        return Layout(shapes, self.index, self.size, replicated=scalars)

    def expose(self, shard: Tensor, shape: torch.Size) -> Tensor:
        """This rank's shard as users see it: a `DTensor` view, or itself with one process."""
        if self.mesh is None:
            return shard
        from torch.distributed.tensor import DTensor, Replicate, Shard  # A slow import.

        stride = torch.empty(shape, device="meta").stride()
        placement = Shard(0) if shape else Replicate()
        return DTensor.from_local(shard, self.mesh, [placement], shape=shape, stride=stride)

    def shard_of(self, leaf: Tensor) -> Tensor | None:
        """The inverse of `expose`. `None` if `leaf` is a plain tensor."""
        if not is_distributed(leaf):
            return None
        from torch.distributed.tensor import DTensor, Replicate, Shard

        assert isinstance(leaf, DTensor)
        placement = Shard(0) if leaf.ndim else Replicate()
        return leaf.redistribute(self.mesh, [placement]).to_local().detach()

    def wait(self, work: dist.Work) -> None:
        """On CUDA this orders the stream and returns; a time limit would block the host."""
        if self.device.type == "cuda":
            work.wait()
        else:
            work.wait(timedelta(seconds=self.world.session.timeout))

    def start_all_gather(self, rows: Tensor, mine: Tensor) -> dist.Work:
        """Fill one row of `rows` with each member's `mine`. They move as bytes, in any dtype."""
        out = rows.view(-1).view(torch.uint8)
        return _all_gather(out, mine.view(torch.uint8), self.group, async_op=True)

    def start_all_to_all(self, out: Tensor, rows: Tensor) -> dist.Work:
        """Send row `i` of `rows` to member `i`, and receive its row for this rank in `out[i]`."""
        out, rows = out.view(torch.uint8), rows.view(torch.uint8)
        return dist.all_to_all_single(out, rows, group=self.group, async_op=True)

    def redeal(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[i]` elements of `flat` to member `i`, and receive `received[i]` from it."""
        out = flat.new_empty(sum(received))
        self.wait(dist.all_to_all_single(out, flat, received, sent, self.group, async_op=True))
        return out

    def copy_from(self, member: int, tensor: Tensor) -> None:
        self.wait(dist.broadcast(tensor, self.members[member], self.group, async_op=True))

    def gather(self, layout: Layout, shards: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """Whole leaves in `dtype`, from a shard buffer. They may be views of it."""
        leaves = layout.leaves.values()
        if self.size == 1 or layout.replicated:
            return {leaf.name: layout.shard(leaf, shards).to(dtype) for leaf in leaves}
        whole = {leaf.name: shards.new_empty(leaf.shape, dtype=dtype) for leaf in leaves}
        with self.world.session.lockstep():
            for bucket in layout.buckets(_BATCH_BYTES // dtype.itemsize):
                rows = shards.new_empty(self.size, bucket.width, dtype=dtype)
                self.wait(self.start_all_gather(rows, shards[bucket.span].to(dtype)))
                for name, piece in bucket.pieces.items():
                    for place, part in layout.pairs(piece, whole[name], rows):
                        place.copy_(part)
        return whole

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
        with self.world.session.lockstep():
            group = self.world.group_for(self.device)
            self.wait(dist.broadcast(flat, source, group, async_op=True))
        return views


def is_distributed(value: object) -> bool:
    """Whether `value` is a `DTensor`, told without the slow import of that class."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")
