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
from funcshard.parallel.all_gather import WeightAllGather
from funcshard.parallel.layout import Layout
from funcshard.parallel.shard_group import ShardGroup

TRANSPORTS = ("auto", "peer", "collective")
GPU_BUCKET_SIZE = 1 << 24

# A row of a bucket travels behind a header that holds its weight, so a weight that was computed
# on a GPU never visits the host. The header's size keeps the row aligned.
_HEADER = 128

Arrival = Callable[[], tuple[list[Tensor], list[Tensor]]]
"""Waits for a bucket, and returns the sources and weights for `ops.reduce`."""

FullBuffers = Sequence[tuple[Layout, Tensor]]
"""Whole buffers of weights, of which each member updates its shards."""


class Buffer(NamedTuple):
    """A flat buffer that each member has. `peers` are the others', where they are in reach."""

    mine: Tensor
    peers: list[Tensor]
    owner: object = None


class Transport(ABC):
    """One bucket is in flight at a time: call its `Arrival` before the next `outbox`."""

    name: str
    cpu_bucket_size: int

    @classmethod
    def default_bucket_size(cls, shard_group: ShardGroup) -> int:
        return cls.cpu_bucket_size if shard_group.device.type == "cpu" else GPU_BUCKET_SIZE

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        self.shard_group = shard_group
        self._capacity = shard_group.size * (_HEADER + row_bytes)
        self.nbytes = 2 * self._capacity if shard_group.size > 1 else 0
        """The size of the two boxes that buckets pass through."""

    def send_buffer(self, width: int, dtype: torch.dtype, weight: float | Tensor) -> Tensor:
        """The rows to fill for the next `send`, one for each member."""
        rows = self._rows(self._next_send_buffer(), width * dtype.itemsize)
        rows[:, :8].view(torch.float64).fill_(weight)
        return rows[:, _HEADER:].view(dtype)

    @abstractmethod
    def send(self, width: int, dtype: torch.dtype) -> Arrival:
        """Start to move each row of the outbox to its member."""

    @abstractmethod
    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        """A zeroed buffer for weights."""

    @abstractmethod
    def weight_all_gather(self, full_buffers: FullBuffers, bucket_size: int) -> Callable[[], None]:
        """What to call after `ops.update`, so that every member can read all the new weights."""

    @abstractmethod
    def fence(self) -> None:
        """Order all members' direct reads and writes before this against those after it."""

    @abstractmethod
    def _next_send_buffer(self) -> Tensor: ...

    def _rows(self, slot: Tensor, row_bytes: int) -> Tensor:
        return slot[: self.shard_group.size * (_HEADER + row_bytes)].view(self.shard_group.size, -1)

    @staticmethod
    def _opened(rows: Sequence[Tensor], dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
        sources = [row[_HEADER:].view(dtype) for row in rows]
        return sources, [row[:8].view(torch.float64) for row in rows]


class Collective(Transport):
    """An all-to-all in place of a reduce-scatter: the bytes are as many, but the sum is in fp32
    and in rank order, whatever the dtype in transit."""

    name = "collective"
    cpu_bucket_size = 1 << 22  # Each message through gloo makes the ranks wait for each other.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        size = self._capacity if shard_group.size > 1 else 0
        self._send_buffer, self._recv_buffer = torch.empty(
            2, size, dtype=torch.uint8, device=shard_group.device
        )

    def send(self, width: int, dtype: torch.dtype) -> Arrival:
        recv_buffer, send_buffer = (
            self._rows(b, width * dtype.itemsize) for b in (self._recv_buffer, self._send_buffer)
        )
        rows, works = self.shard_group.start_all_to_all(recv_buffer, send_buffer)
        self.shard_group.world.in_flight += works

        def arrival() -> tuple[list[Tensor], list[Tensor]]:
            self.shard_group.drain()
            return self._opened(rows, dtype)

        return arrival

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        return Buffer(torch.zeros(size, dtype=dtype, device=self.shard_group.device), [])

    def weight_all_gather(self, full_buffers: FullBuffers, bucket_size: int) -> Callable[[], None]:
        return (
            WeightAllGather(self.shard_group, full_buffers, bucket_size, self._send_buffer)
            if full_buffers
            else self.fence
        )

    def fence(self) -> None:
        """No member touches another's memory."""

    def _next_send_buffer(self) -> Tensor:
        self.shard_group.drain()  # A step that failed may have left a bucket in flight.
        return self._send_buffer


class Peer(Transport):
    """Two outboxes take turns, so a bucket needs one barrier. A member that refills an outbox has
    passed the barrier of the bucket between, which all reach only after they have read it."""

    name = "peer"
    cpu_bucket_size = 1 << 20  # It stays in the cache between staging and reducing.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        self._memory = peer_memory.allocate(shard_group, 2 * self._capacity)
        self._turn = 0
        self._serial = 0

    def send(self, width: int, dtype: torch.dtype) -> Arrival:
        send_buffers = [self._send_buffer_of(member) for member in range(self.shard_group.size)]
        self._turn ^= 1
        coordinator = self.shard_group.world.coordinator
        sent_in = coordinator.rounds

        def arrival() -> tuple[list[Tensor], list[Tensor]]:
            if self.shard_group.device.type == "cuda" or coordinator.rounds == sent_in:
                self._memory.barrier()  # On CPU, any round since the send has been one.
            rows = [
                self._rows(box, width * dtype.itemsize)[self.shard_group.index]
                for box in send_buffers
            ]
            return self._opened(rows, dtype)

        return arrival

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        shared = peer_memory.allocate(self.shard_group, size * dtype.itemsize)
        buffers = [buffer[: size * dtype.itemsize].view(dtype) for buffer in shared.buffers]
        return Buffer(buffers.pop(self.shard_group.index), buffers, shared)

    def weight_all_gather(self, full_buffers: FullBuffers, bucket_size: int) -> Callable[[], None]:
        return self.fence  # The kernel has stored to every member.

    def fence(self) -> None:
        self._memory.barrier()

    def _next_send_buffer(self) -> Tensor:
        if (
            self._serial != self.shard_group.world.coordinator.serial
        ):  # A failed session may end off beat.
            self._serial, self._turn = self.shard_group.world.coordinator.serial, 0
        return self._send_buffer_of(self.shard_group.index)

    def _send_buffer_of(self, member: int) -> Tensor:
        return self._memory.buffers[member][self._turn * self._capacity :]


def choose_transport(shard_group: ShardGroup, choice: str) -> type[Transport]:
    """On GPUs `"auto"` stays with NCCL, because the peer kernels have not been timed against it."""
    if (
        shard_group.size == 1
        or choice == "collective"
        or (choice == "auto" and shard_group.device.type != "cpu")
    ):
        return Collective
    reason = peer_memory.why_unreachable(shard_group)
    if reason and choice == "peer":
        raise ValueError(f"transport='peer' is not possible: {reason}. Use transport='auto'.")
    return Collective if reason else Peer
