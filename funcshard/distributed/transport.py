"""Transports: how gradients reach the rank that owns them, and new weights reach all ranks.

All run the same kernels. With `Peer`, the kernels' sources and destinations are the other ranks'
memory. With `Collective` they are local, and `torch.distributed` moves the bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed import peer_memory
from funcshard.distributed.all_gather import AllGather, FullBuffers
from funcshard.distributed.shard_group import Hosts, ShardGroup

HEADER = 128
"""The bytes before each row of a bucket. They hold its weight, so that a weight that was computed
on a GPU never visits the host. Their number keeps the row aligned."""

_TURNS = 2

Fill = Callable[[Tensor], object]
Deliver = Callable[[list[Tensor], list[Tensor]], object]
"""Takes the sources and weights for `ops.reduce`."""


class Buffer(NamedTuple):
    """A flat buffer that each rank has. `peers` are the others', where they are in reach."""

    mine: Tensor
    peers: list[Tensor]
    owner: object = None


_Transfer = Iterator[bool]
"""Each step takes a bucket one stage on, and says whether it still needs its turn's buffers."""


class _Route(NamedTuple):
    """The views for buckets of one width and dtype, in one of the buffers that take turns."""

    rows: Tensor
    header: Tensor
    send: Callable[[Deliver], _Transfer]
    turns: Collection[int]
    """The turns whose buffers it must have to itself."""


def transport_bytes(ranks: int, row_bytes: int) -> int:
    """The size of the buffers that buckets pass through."""
    return 2 * ranks * (_TURNS * HEADER + row_bytes) if ranks > 1 else 0


class Transport(ABC):
    """Buckets take turns in a ring of buffers. Call all this on the side stream."""

    cpu_bucket_size: int

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        self.shard_group = shard_group
        self.nbytes = transport_bytes(shard_group.size, row_bytes)
        self._capacity = self.nbytes // 2
        self._turn = 0
        self._routes: dict[tuple[int, int, torch.dtype], _Route] = {}
        self._in_flight: dict[_Transfer, Collection[int]] = {}
        """Oldest first, each with the turns that it holds."""

    def reduce_scatter(
        self, width: int, dtype: torch.dtype, fill: Fill, weight: float | Tensor, deliver: Deliver
    ) -> None:
        """Have `fill` write a row for each rank, behind its header, and start to send them.

        A later call, or `finish`, will `deliver` the rows for this rank.
        """
        if (key := (self._turn, width, dtype)) not in self._routes:
            size = self.shard_group.size * (HEADER + width * dtype.itemsize)
            self._routes[key] = self._route(self._turn, size, dtype)
        route = self._routes[key]
        for earlier in list(self._in_flight):
            while any(turn in route.turns for turn in self._in_flight.get(earlier, ())):
                self._step(earlier)
        fill(route.rows)
        route.header.fill_(weight)
        self._in_flight[route.send(deliver)] = route.turns
        self._step_all()
        self._turn = (self._turn + 1) % _TURNS

    def restart(self) -> None:
        """Begin at the first turn, as graphs that were recorded at different times all must."""
        self.fence()
        self._turn = 0

    def finish(self) -> None:
        while self._in_flight:
            self._step_all()

    def _step_all(self) -> None:
        """Newest first, so that its transfer has started before the oldest is waited for."""
        for transfer in reversed(list(self._in_flight)):
            self._step(transfer)

    def _step(self, transfer: _Transfer) -> None:
        if (holds := next(transfer, None)) is None:
            del self._in_flight[transfer]
        elif not holds:
            self._in_flight[transfer] = ()

    @abstractmethod
    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        """A zeroed buffer for weights."""

    @abstractmethod
    def plan_all_gather(self, buffers: FullBuffers) -> AllGather | None:
        """What to call after `ops.update` and a `fence`, so that every rank has all the weights."""

    @abstractmethod
    def fence(self) -> None:
        """Order all ranks' direct reads and writes before this against those after it."""

    @abstractmethod
    def _route(self, turn: int, size: int, dtype: torch.dtype) -> _Route:
        """For a bucket of `size` bytes."""


class Collective(Transport):
    """An all-to-all in place of a reduce-scatter: the bytes are as many, but the sum is in fp32
    and in rank order, whatever the dtype in transit."""

    cpu_bucket_size = 1 << 22  # Each message through gloo makes the ranks wait for each other.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        self._staging = torch.empty(2, self._capacity, dtype=torch.uint8, device=shard_group.device)
        hosts = shard_group.hosts if shard_group.size > 1 else None
        self._means = self._staging.new_empty(
            _TURNS, 2, self._capacity // hosts.within.size if hosts else 0
        )
        """For each turn, what this rank sends to other hosts and what it receives from them."""
        self.nbytes += self._means.nbytes
        shard_group.streams.share(self._staging, self._means)

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        return Buffer(torch.zeros(size, dtype=dtype, device=self.shard_group.device), [])

    def plan_all_gather(self, buffers: FullBuffers) -> AllGather | None:
        return AllGather(self.shard_group, buffers, self._staging) if buffers else None

    def fence(self) -> None:
        """No rank touches another's memory."""

    def _route(self, turn: int, size: int, dtype: torch.dtype) -> _Route:
        # The buffers have room for a bucket in the masters' dtype, and so for two in 16 bits.
        group, room = self.shard_group, self._capacity // _TURNS
        fits = size <= room
        rows, space = self._staging[:, turn * room * fits :][:, :size].unflatten(
            1, (group.size, -1)
        )
        if group.hosts is None:
            send = _in_one_level(group, rows, space, dtype)
        else:
            means = self._means[turn, :, : size // group.hosts.within.size]
            send = _in_two_levels(group.hosts, rows, space, means, dtype)
        return _Route(rows.view(dtype), _weights(rows), send, [turn] if fits else range(_TURNS))


def _in_one_level(
    group: ShardGroup, rows: Tensor, space: Tensor, dtype: torch.dtype
) -> Callable[[Deliver], _Transfer]:
    start, received = group.plan_all_to_all(space, rows)
    sources = _sources(received, dtype)

    def send(deliver: Deliver) -> _Transfer:
        works = start()
        # Waiting only after the next bucket's transfer has started keeps the link busy.
        yield from (True, True)
        group.wait(*works)
        deliver(*sources)

    return send


def _in_two_levels(
    hosts: Hosts, rows: Tensor, space: Tensor, means: Tensor, dtype: torch.dtype
) -> Callable[[Deliver], _Transfer]:
    """A host first sums what its ranks have for each owner, so that only that sum leaves it.

    Its rank number `i` does so for the ranks with that number on all hosts. The weighted mean
    travels on, since the sum could overflow fp16.
    """
    within, across, order = hosts
    words, sorted_words = rows.view(torch.int64), space.view(torch.int64)
    start_within, heard = within.plan_all_to_all(*(t.view(within.size, -1) for t in (rows, space)))
    parts, weights = [part.view(dtype) for part in heard], list(map(_weights, heard))
    sent, far_space = means.unflatten(1, (across.size, -1))
    mean, header = means[0].view(dtype), _weights(sent)
    start_across, received = across.plan_all_to_all(far_space, sent)
    sources = _sources(received, dtype)

    def send(deliver: Deliver) -> _Transfer:
        torch.index_select(words, 0, order, out=sorted_words)
        works = start_within()
        yield True
        within.wait(*works)
        header.fill_(ops.average(mean, parts, weights))  # That has written over the headers.
        works = start_across()
        yield False
        across.wait(*works)
        deliver(*sources)

    return send


class Peer(Transport):
    """A bucket needs one barrier. A rank that refills a buffer has passed the barrier of the
    bucket between, which all reach only after they have read it."""

    cpu_bucket_size = 1 << 20  # It stays in the cache between staging and reducing.

    def __init__(self, shard_group: ShardGroup, row_bytes: int) -> None:
        super().__init__(shard_group, row_bytes)
        self._memory = peer_memory.allocate(shard_group, self.nbytes)

    def allocate(self, size: int, dtype: torch.dtype) -> Buffer:
        shared = peer_memory.allocate(self.shard_group, size * dtype.itemsize)
        buffers = [buffer[: size * dtype.itemsize].view(dtype) for buffer in shared.buffers]
        return Buffer(buffers.pop(self.shard_group.index), buffers, shared)

    def plan_all_gather(self, buffers: FullBuffers) -> None:
        """The kernel has stored to every rank."""

    def fence(self) -> None:
        self._arrive()
        self._memory.wait()

    def _arrive(self) -> None:
        self.shard_group.world.traffic["barriers"] += 1
        self._memory.arrive()

    def _route(self, turn: int, size: int, dtype: torch.dtype) -> _Route:
        index, ranks, memory = self.shard_group.index, self.shard_group.size, self._memory
        everyone = [b[turn * self._capacity :][:size].view(ranks, -1) for b in memory.buffers]

        rows, sources = everyone[index], _sources([rows[index] for rows in everyone], dtype)

        def send(deliver: Deliver) -> _Transfer:
            self.shard_group.count_to_each(size // ranks)
            self._arrive()
            yield True
            memory.wait()
            deliver(*sources)

        # It holds every turn, since the others take its barrier to mean that it has read the last.
        return _Route(rows.view(dtype), _weights(rows), send, range(_TURNS))


def _sources(received: list[Tensor], dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    return [part[..., HEADER:].view(dtype) for part in received], list(map(_weights, received))


def _weights(rows: Tensor) -> Tensor:
    return rows.view(torch.float64)[..., 0]


TRANSPORTS: dict[str, type[Transport]] = {"peer": Peer, "collective": Collective}


def gpu_bucket_size(trainable: int) -> int:
    """Each bucket costs the host time. A model with hundreds can spare larger buffers."""
    return 1 << 26 if trainable > 1 << 32 else 1 << 24


def choose_transport(shard_group: ShardGroup, choice: str) -> str:
    """On GPUs `"auto"` stays with NCCL, because the peer kernels have not been timed against it."""
    on_gpus = shard_group.device.type != "cpu"
    if shard_group.size == 1 or choice == "collective" or (choice == "auto" and on_gpus):
        return "collective"
    reason = peer_memory.why_unreachable(shard_group)
    if reason and choice == "peer":
        raise ValueError(f"transport='peer' is not possible: {reason}. Use transport='auto'.")
    return "collective" if reason else "peer"
