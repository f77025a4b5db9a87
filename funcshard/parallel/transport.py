"""Transports: how gradients reach the rank that owns them, and new weights reach all ranks.

Both run the same two kernels. With `Peer`, the kernels' sources and destinations are the other
ranks' memory. With `Collective` they are local, and `torch.distributed` moves the bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.parallel import peer_memory
from funcshard.parallel.buckets import AllGather, FullBuffers
from funcshard.parallel.shard_group import ShardGroup

GPU_BUCKET_SIZE = 1 << 24

HEADER = 128
"""The bytes before each row of a bucket. They hold its weight, so that a weight that was computed
on a GPU never visits the host. Their number keeps the row aligned."""

Receive = Callable[[], tuple[list[Tensor], list[Tensor]]]
"""Waits for a bucket, and returns the sources and weights for `ops.reduce`."""


class Buffer(NamedTuple):
    """A flat buffer that each rank has. `peers` are the others', where they are in reach."""

    mine: Tensor
    peers: list[Tensor]
    owner: object = None


class Transport(ABC):
    """One bucket is in flight at a time: call its `Receive` before the next `reduce_scatter`."""

    cpu_bucket_size: int

    @classmethod
    def default_bucket_size(cls, device: torch.device) -> int:
        return cls.cpu_bucket_size if device.type == "cpu" else GPU_BUCKET_SIZE

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        self.shard_group = shard_group
        self._capacity = shard_group.size * (HEADER + row_bytes) if shard_group.size > 1 else 0
        self.nbytes = 2 * self._capacity
        """The size of the two buffers that buckets pass through."""

    def reduce_scatter(
        self,
        width: int,
        dtype: torch.dtype,
        fill: Callable[[Tensor], object],
        weight: float | Tensor,
    ) -> Receive:
        """Have `fill` write a row for each rank, behind its header, and start to send them."""
        rows = self._rows(self._send_buffer(), width * dtype.itemsize)
        fill(rows.view(dtype))
        rows.view(torch.float64)[:, 0].fill_(weight)
        arrive = self._send(rows)

        def receive() -> tuple[list[Tensor], list[Tensor]]:
            received = arrive()
            sources = [row[HEADER:].view(dtype) for row in received]
            return sources, [row.view(torch.float64)[0] for row in received]

        return receive

    @abstractmethod
    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        """A zeroed buffer for weights."""

    @abstractmethod
    def plan_all_gather(self, buffers: FullBuffers) -> Callable[[], None]:
        """What to call after `ops.update`, so that every rank can read all the new weights."""

    @abstractmethod
    def fence(self) -> None:
        """Order all ranks' direct reads and writes before this against those after it."""

    @abstractmethod
    def _send_buffer(self) -> Tensor: ...

    @abstractmethod
    def _send(self, rows: Tensor) -> Callable[[], Sequence[Tensor]]:
        """The result waits for each rank's row for this one."""

    def _rows(self, buffer: Tensor, row_bytes: int) -> Tensor:
        ranks = self.shard_group.size
        return buffer[: ranks * (HEADER + row_bytes)].view(ranks, -1)


class Collective(Transport):
    """An all-to-all in place of a reduce-scatter: the bytes are as many, but the sum is in fp32
    and in rank order, whatever the dtype in transit."""

    cpu_bucket_size = 1 << 22  # Each message through gloo makes the ranks wait for each other.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        self._staging = torch.empty(2, self._capacity, dtype=torch.uint8, device=shard_group.device)
        self._outgoing, self._incoming = self._staging

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        return Buffer(torch.zeros(size, dtype=dtype, device=self.shard_group.device), [])

    def plan_all_gather(self, buffers: FullBuffers) -> Callable[[], None]:
        return AllGather(self.shard_group, buffers, self._staging) if buffers else self.fence

    def fence(self) -> None:
        """No rank touches another's memory."""

    def _send_buffer(self) -> Tensor:
        self.shard_group.drain()  # A step that failed may have left a bucket in flight.
        return self._outgoing

    def _send(self, rows: Tensor) -> Callable[[], Sequence[Tensor]]:
        space = self._incoming[: rows.numel()].view_as(rows)
        received, works = self.shard_group.start_all_to_all(space, rows)
        self.shard_group.world.in_flight += works

        def arrive() -> Sequence[Tensor]:
            self.shard_group.drain()
            return received

        return arrive


class Peer(Transport):
    """Two send buffers take turns, so a bucket needs one barrier. A rank that refills one has
    passed the barrier of the bucket between, which all reach only after they have read it."""

    cpu_bucket_size = 1 << 20  # It stays in the cache between staging and reducing.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        self._memory = peer_memory.allocate(shard_group, self.nbytes)
        self._turn = 0
        self._serial = 0

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        shared = peer_memory.allocate(self.shard_group, size * dtype.itemsize)
        buffers = [buffer[: size * dtype.itemsize].view(dtype) for buffer in shared.buffers]
        return Buffer(buffers.pop(self.shard_group.index), buffers, shared)

    def plan_all_gather(self, buffers: FullBuffers) -> Callable[[], None]:
        return self.fence  # The kernel has stored to every rank.

    def fence(self) -> None:
        self._memory.barrier()

    def _send_buffer(self) -> Tensor:
        serial = self.shard_group.world.coordinator.serial
        if self._serial != serial:  # A call that failed may have ended off beat.
            self._serial, self._turn = serial, 0
        return self._memory.buffers[self.shard_group.index][self._turn * self._capacity :]

    def _send(self, rows: Tensor) -> Callable[[], Sequence[Tensor]]:
        start = self._turn * self._capacity + self.shard_group.index * rows.shape[1]
        self._turn ^= 1
        coordinator = self.shard_group.world.coordinator
        sent_in = coordinator.rounds

        def arrive() -> Sequence[Tensor]:
            if not self._memory.ordered_by_rounds or coordinator.rounds == sent_in:
                self._memory.barrier()
            return [buffer[start : start + rows.shape[1]] for buffer in self._memory.buffers]

        return arrive


TRANSPORTS: dict[str, type[Transport]] = {"peer": Peer, "collective": Collective}


def choose_transport(shard_group: ShardGroup, choice: str) -> str:
    """On GPUs `"auto"` stays with NCCL, because the peer kernels have not been timed against it."""
    on_gpus = shard_group.device.type != "cpu"
    if shard_group.size == 1 or choice == "collective" or (choice == "auto" and on_gpus):
        return "collective"
    reason = peer_memory.why_unreachable(shard_group)
    if reason and choice == "peer":
        raise ValueError(f"transport='peer' is not possible: {reason}. Use transport='auto'.")
    return "collective" if reason else "peer"
