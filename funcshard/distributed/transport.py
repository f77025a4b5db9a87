"""Transports: how gradients reach the rank that owns them, and new weights reach all ranks.

Both run the same two kernels. With `Peer`, the kernels' sources and destinations are the other
ranks' memory. With `Collective` they are local, and `torch.distributed` moves the bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.distributed import memory
from funcshard.distributed.layout import Layout
from funcshard.distributed.publisher import Publisher
from funcshard.distributed.team import Team

TRANSPORTS = ("auto", "peer", "collective")
GPU_BUCKET_SIZE = 1 << 24

# A row of a bucket travels behind a header that holds its weight, so a weight that was computed
# on a GPU never visits the host. The header's size keeps the row aligned.
_HEADER = 128

Arrival = Callable[[], tuple[list[Tensor], list[Tensor]]]
"""Waits for a bucket, and returns the sources and weights for `ops.reduce`."""

Wholes = Sequence[tuple[Layout, Tensor]]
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
    def default_bucket_size(cls, team: Team) -> int:
        return cls.cpu_bucket_size if team.device.type == "cpu" else GPU_BUCKET_SIZE

    def __init__(self, team: Team, row_bytes: int) -> None:
        self.team = team
        self._capacity = team.size * (_HEADER + row_bytes)
        self.nbytes = 2 * self._capacity if team.size > 1 else 0
        """The size of the two boxes that buckets pass through."""

    def outbox(self, width: int, dtype: torch.dtype, weight: float | Tensor) -> Tensor:
        """The rows to fill for the next `send`, one for each member."""
        rows = self._rows(self._next_outbox(), width * dtype.itemsize)
        rows[:, :8].view(torch.float64).fill_(weight)
        return rows[:, _HEADER:].view(dtype)

    @abstractmethod
    def send(self, width: int, dtype: torch.dtype) -> Arrival:
        """Start to move each row of the outbox to its member."""

    @abstractmethod
    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        """A zeroed buffer for weights."""

    @abstractmethod
    def publisher(self, wholes: Wholes, bucket_size: int) -> Callable[[], None]:
        """What to call after `ops.update`, so that every member can read all the new weights."""

    @abstractmethod
    def fence(self) -> None:
        """Order all members' direct reads and writes before this against those after it."""

    @abstractmethod
    def _next_outbox(self) -> Tensor: ...

    def _rows(self, slot: Tensor, row_bytes: int) -> Tensor:
        return slot[: self.team.size * (_HEADER + row_bytes)].view(self.team.size, -1)

    @staticmethod
    def _opened(rows: Sequence[Tensor], dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
        sources = [row[_HEADER:].view(dtype) for row in rows]
        return sources, [row[:8].view(torch.float64) for row in rows]


class Collective(Transport):
    """An all-to-all in place of a reduce-scatter: the bytes are as many, but the sum is in fp32
    and in rank order, whatever the dtype in transit."""

    name = "collective"
    cpu_bucket_size = 1 << 22  # Each message through gloo makes the ranks wait for each other.

    def __init__(self, team: Team, row_bytes: int) -> None:
        super().__init__(team, row_bytes)
        size = self._capacity if team.size > 1 else 0
        self._outbox, self._inbox = torch.empty(2, size, dtype=torch.uint8, device=team.device)

    def send(self, width: int, dtype: torch.dtype) -> Arrival:
        inbox, outbox = (self._rows(b, width * dtype.itemsize) for b in (self._inbox, self._outbox))
        rows, works = self.team.start_all_to_all(inbox, outbox)
        self.team.world.in_flight += works

        def arrival() -> tuple[list[Tensor], list[Tensor]]:
            self.team.drain()
            return self._opened(rows, dtype)

        return arrival

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        return Buffer(torch.zeros(size, dtype=dtype, device=self.team.device), [])

    def publisher(self, wholes: Wholes, bucket_size: int) -> Callable[[], None]:
        return Publisher(self.team, wholes, bucket_size, self._outbox) if wholes else self.fence

    def fence(self) -> None:
        """No member touches another's memory."""

    def _next_outbox(self) -> Tensor:
        self.team.drain()  # A step that failed may have left a bucket in flight.
        return self._outbox


class Peer(Transport):
    """Two outboxes take turns, so a bucket needs one barrier. A member that refills an outbox has
    passed the barrier of the bucket between, which all reach only after they have read it."""

    name = "peer"
    cpu_bucket_size = 1 << 20  # It stays in the cache between staging and reducing.

    def __init__(self, team: Team, row_bytes: int) -> None:
        super().__init__(team, row_bytes)
        self._memory = memory.allocate(team, 2 * self._capacity)
        self._turn = 0
        self._serial = 0

    def send(self, width: int, dtype: torch.dtype) -> Arrival:
        outboxes = [self._outbox_of(member) for member in range(self.team.size)]
        self._turn ^= 1
        session = self.team.world.session
        sent_in = session.rounds

        def arrival() -> tuple[list[Tensor], list[Tensor]]:
            if self.team.device.type == "cuda" or session.rounds == sent_in:
                self._memory.barrier()  # On CPU, any round since the send has been one.
            rows = [self._rows(box, width * dtype.itemsize)[self.team.index] for box in outboxes]
            return self._opened(rows, dtype)

        return arrival

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        shared = memory.allocate(self.team, size * dtype.itemsize)
        buffers = [buffer[: size * dtype.itemsize].view(dtype) for buffer in shared.buffers]
        return Buffer(buffers.pop(self.team.index), buffers, shared)

    def publisher(self, wholes: Wholes, bucket_size: int) -> Callable[[], None]:
        return self.fence  # The kernel has stored to every member.

    def fence(self) -> None:
        self._memory.barrier()

    def _next_outbox(self) -> Tensor:
        if self._serial != self.team.world.session.serial:  # A failed session may end off beat.
            self._serial, self._turn = self.team.world.session.serial, 0
        return self._outbox_of(self.team.index)

    def _outbox_of(self, member: int) -> Tensor:
        return self._memory.buffers[member][self._turn * self._capacity :]


def choose_transport(team: Team, choice: str) -> type[Transport]:
    """On GPUs `"auto"` stays with NCCL, because the peer kernels have not been timed against it."""
    if team.size == 1 or choice == "collective" or (choice == "auto" and team.device.type != "cpu"):
        return Collective
    reason = memory.why_unreachable(team)
    if reason and choice == "peer":
        raise ValueError(f"transport='peer' is not possible: {reason}. Use transport='auto'.")
    return Collective if reason else Peer
