"""Transports: how gradients reach the rank that owns them, and new weights reach all ranks.

Both run the same two kernels. With `Peer`, the kernels' sources and destinations are the other
ranks' memory. With `Collective` they are local, and `torch.distributed` moves the bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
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

Fill = Callable[[Tensor], object]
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

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        self.shard_group = shard_group
        self._capacity = shard_group.size * (HEADER + row_bytes) if shard_group.size > 1 else 0
        self.nbytes = 2 * self._capacity
        """The size of the two buffers that buckets pass through."""
        self._views: dict[tuple[int, int, torch.dtype], tuple] = {}

    def reduce_scatter(
        self, width: int, dtype: torch.dtype, fill: Fill, weight: float | Tensor
    ) -> Receive:
        """Have `fill` write a row for each rank, behind its header, and start to send them."""
        if (key := (self._next_turn(), width, dtype)) not in self._views:
            size = self.shard_group.size * (HEADER + width * dtype.itemsize)
            rows, received = self._rows(key[0], size)
            sources = [row[HEADER:].view(dtype) for row in received]
            weights = [row.view(torch.float64)[0] for row in received]
            header = rows.view(torch.float64)[:, 0]
            self._views[key] = rows.view(dtype), header, received, (sources, weights)
        rows, header, received, result = self._views[key]
        fill(rows)
        header.fill_(weight)
        wait = self._send(rows, received)
        return lambda: wait() or result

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
    def _next_turn(self) -> int:
        """Which send buffer is free."""

    @abstractmethod
    def _rows(self, turn: int, size: int) -> tuple[Tensor, list[Tensor]]:
        """The `size` bytes of rows to send, and where each rank's row for this one will be."""

    @abstractmethod
    def _send(self, rows: Tensor, received: list[Tensor]) -> Callable[[], None]:
        """Returns what waits for the `received` rows."""


class Collective(Transport):
    """An all-to-all in place of a reduce-scatter: the bytes are as many, but the sum is in fp32
    and in rank order, whatever the dtype in transit."""

    cpu_bucket_size = 1 << 22  # Each message through gloo makes the ranks wait for each other.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        self._staging = torch.empty(2, self._capacity, dtype=torch.uint8, device=shard_group.device)

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        return Buffer(torch.zeros(size, dtype=dtype, device=self.shard_group.device), [])

    def plan_all_gather(self, buffers: FullBuffers) -> Callable[[], None]:
        return AllGather(self.shard_group, buffers, self._staging) if buffers else self.fence

    def fence(self) -> None:
        """No rank touches another's memory."""

    def _next_turn(self) -> int:
        self.shard_group.drain()  # A step that failed may have left a bucket in flight.
        return 0

    def _rows(self, turn: int, size: int) -> tuple[Tensor, list[Tensor]]:
        rows, space = self._staging[:, :size].unflatten(1, (self.shard_group.size, -1))
        return rows, self.shard_group.received_rows(space, rows)

    def _send(self, rows: Tensor, received: list[Tensor]) -> Callable[[], None]:
        self.shard_group.start_all_to_all(self._staging[1], rows, received)
        return self.shard_group.drain


class Peer(Transport):
    """Two send buffers take turns, so a bucket needs one barrier. A rank that refills one has
    passed the barrier of the bucket between, which all reach only after they have read it."""

    cpu_bucket_size = 1 << 20  # It stays in the cache between staging and reducing.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        self._memory = peer_memory.allocate(shard_group, self.nbytes)
        self._turn = self._serial = 0

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        shared = peer_memory.allocate(self.shard_group, size * dtype.itemsize)
        buffers = [buffer[: size * dtype.itemsize].view(dtype) for buffer in shared.buffers]
        return Buffer(buffers.pop(self.shard_group.index), buffers, shared)

    def plan_all_gather(self, buffers: FullBuffers) -> Callable[[], None]:
        return self.fence  # The kernel has stored to every rank.

    def fence(self) -> None:
        self._memory.barrier()

    def _next_turn(self) -> int:
        serial = self.shard_group.world.coordinator.serial
        self._turn = 1 - self._turn if serial == self._serial else 0  # A call may fail off beat.
        self._serial = serial
        return self._turn

    def _rows(self, turn: int, size: int) -> tuple[Tensor, list[Tensor]]:
        index, ranks = self.shard_group.index, self.shard_group.size
        everyone = [b[turn * self._capacity :][:size].view(ranks, -1) for b in self._memory.buffers]
        return everyone[index], [rows[index] for rows in everyone]

    def _send(self, rows: Tensor, received: list[Tensor]) -> Callable[[], None]:
        coordinator = self.shard_group.world.coordinator
        sent_in = coordinator.rounds

        def wait() -> None:
            if not self._memory.ordered_by_rounds or coordinator.rounds == sent_in:
                self._memory.barrier()

        return wait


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
