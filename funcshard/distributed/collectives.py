"""Plain collectives among some of the ranks, on process groups that only funcshard uses.

On the user's own groups, these could pair up with the user's collectives, since ranks on different
paths get to the entries of a schedule at different places in the user's code.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcshard.distributed.job.channel import Partition
from funcshard.distributed.job.groups import is_nccl
from funcshard.distributed.world import World
from funcshard.runtime import device as devices
from funcshard.runtime.capturing import is_recording, transfer

_TAG = 0x5F5  # Keeps these transfers apart from the rounds on the same group.

# torch 2.13 deprecates the second name for the first, which 2.11 lacks.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class RankGroup:
    """This rank's group of `partition`, in which it is number `index`. All make theirs together.

    With a `purpose`, the groups of the partition go their own ways, on process groups of their own.
    """

    def __init__(
        self,
        world: World,
        device: torch.device,
        partition: Partition,
        backend: str,
        purpose: str = "",
    ) -> None:
        self._is_counted = not purpose
        self.world, self.device, self.partition, self.backend = world, device, partition, backend
        self.ranks = next(ranks for ranks in partition if world.rank in ranks)
        self.index, self.size = self.ranks.index(world.rank), len(self.ranks)
        self.process_group: Any = None
        """A group of one has none, and never calls torch, which would take the default group."""
        if self.size > 1:
            self.process_group = world.own_group(partition, backend, purpose)

    @cached_property
    def _on_this_host(self) -> int:
        """How many of the members are."""
        hosts = self.world.channel.hosts if self.world.channel else [""]
        return sum(hosts[rank] == hosts[self.world.rank] for rank in self.ranks)

    def count_to_each(self, size: int) -> None:
        """Count the bytes of an all-to-all."""
        self.world.traffic["sent"] += size * (self.size - 1)
        self.world.traffic["between hosts"] += size * (self.size - self._on_this_host)

    def count_around(self, size: int) -> None:
        """Count the bytes that each rank passes on in a ring, which leaves each host once."""
        near = self._on_this_host
        self.world.traffic["sent"] += size
        self.world.traffic["between hosts"] += size // near if near < self.size else 0

    @property
    def streams(self) -> devices.Streams:
        return devices.streams_of(self.device)

    @property
    def _pairwise(self) -> bool:
        """gloo's own collectives take up to three times as long as sends and receives."""
        return self.device.type == "cpu" and self.backend == "gloo"

    @transfer
    def wait(self, *works: dist.Work) -> None:
        """With NCCL this orders the stream and returns, where a time limit would block the host."""
        timeout = self.world.coordinator.timeout
        limit = (timedelta(seconds=timeout),) if self.backend == "gloo" else ()
        for work in works:
            self.world.transfer(work.wait, *limit)
        if works and is_nccl(self.backend) and not is_recording():
            self.world.watchdog.expect(self.streams.record(), timeout)

    def start_all_gather(self, rows: Tensor, mine: Tensor) -> list[dist.Work]:
        """Fill one row of `rows` with each rank's `mine`. They move as bytes, in any dtype."""
        if rows.dtype is not torch.uint8:
            rows, mine = rows.view(torch.uint8), mine.view(torch.uint8)
        if self._pairwise or self.size == 1:
            places = rows.unbind()
            if mine.data_ptr() != places[self.index].data_ptr():
                places[self.index].copy_(mine)
            return self._start_pairwise(places, [mine] * self.size)
        self.count_around(mine.nbytes * (self.size - 1))
        return [self._start(all_gather_single, rows.view(-1), mine)]

    def start_all_gathers(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[dist.Work]:
        """`start_all_gather` of each pair. NCCL takes them in one call and one launch."""
        if self._pairwise or self.size == 1 or len(pairs) < 2:
            return [work for pair in pairs for work in self.start_all_gather(*pair)]
        outputs = [rows.view(-1).view(torch.uint8) for rows, _ in pairs]
        inputs = [mine.view(torch.uint8) for _, mine in pairs]
        self.count_around(sum(mine.nbytes for mine in inputs) * (self.size - 1))
        return [self._start(_all_gather_coalesced, outputs, inputs)]

    def plan_all_to_all(
        self, space: Tensor, rows: Tensor
    ) -> tuple[Callable[[], list[dist.Work]], list[Tensor]]:
        """What starts to send row `i` of `rows` to rank `i`, and where the rows for this rank will
        be: in `space` as a whole, or one by one. Both arguments are bytes of one shape."""
        if not self._pairwise and self.size > 1:
            return partial(self._start_all_to_all, space.view(-1), rows.view(-1)), [space]
        # The last row of `space` is spared, so it takes no pages.
        received, sent = [*space[: self.index], rows[self.index], *space[self.index : -1]], [*rows]
        return lambda: self._start_pairwise(received, sent), received

    def all_to_all(
        self, flat: Tensor, sent: list[int], received: list[int], out: Tensor | None = None
    ) -> Tensor:
        """Send `sent[i]` elements of `flat` to rank `i`, and receive `received[i]` from it."""
        if self.size == 1:
            return flat.clone()
        out = flat.new_empty(sum(received)) if out is None else out
        self.count_to_each((sum(sent) - sent[self.index]) * flat.itemsize // (self.size - 1))
        self.wait(self._start(dist.all_to_all_single, out, flat, received, sent))
        return out

    def copy_from(self, index: int, tensor: Tensor) -> None:
        if self.size > 1:
            self.count_around(tensor.nbytes)
            self.wait(self._start(dist.broadcast, tensor, self.ranks[index]))

    def all_reduce(self, tensor: Tensor) -> None:
        if self.size > 1:
            self.count_around(2 * tensor.nbytes * (self.size - 1) // self.size)
            self.wait(self._start(dist.all_reduce, tensor))

    def _start_all_to_all(self, space: Tensor, rows: Tensor) -> list[dist.Work]:
        self.count_to_each(rows.nbytes // self.size)
        return [self._start(dist.all_to_all_single, space, rows)]

    @transfer
    def _start(self, collective: Callable[..., Any], *args: Any) -> dist.Work:
        work = collective(*args, group=self.process_group, async_op=True)
        self.world.count_transfer(self._is_counted)
        return work

    @transfer
    def _start_pairwise(self, out: Sequence[Tensor], rows: Sequence[Tensor]) -> list[dist.Work]:
        self.count_to_each(rows[0].nbytes)
        if not (others := [(self.index + gap) % self.size for gap in range(1, self.size)]):
            return []
        group, start = self.process_group, self.world.transfer
        works = [start(group.recv, [out[other]], other, _TAG) for other in others]
        works += [start(group.send, [rows[other]], other, _TAG) for other in others]
        self.world.count_transfer(self._is_counted)
        return works


def _all_gather_coalesced(outputs: list, inputs: list, group: Any, async_op: bool) -> dist.Work:
    return group.allgather_into_tensor_coalesced(outputs, inputs)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> str:
    """The one that moves the tensors of `device` in `group`."""
    entries = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return dict(entries).get(device.type, "gloo")
