"""The ranks that share a sequence, and how they stay in step.

They run the same code on the same batch. Before each transfer they meet on the CPU, and say what
they are about to do. So none starts an all-to-all that another will miss because it has raised,
has run out of memory or has taken another path, and the host never waits for the device to know.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from funcshard.distributed.collectives import RankGroup
from funcshard.distributed.coordinator import Coordinator
from funcshard.distributed.shard_group import ShardGroup
from funcshard.distributed.world import World
from funcshard.formats.values import decode, encode
from funcshard.runtime.interrupts import held
from funcshard.runtime.messages import listing
from funcshard.runtime.randomness import RandomState

T = TypeVar("T")

_FAILED = -1
_FRAME = struct.Struct("2q")
_SAMPLES = 1024
_TOLERANCE = 0.02
"""Two GPUs may round an encoder's output differently. Other noise or data differs by far more."""
_ADVICE = (
    "Pass like=state to fs.shard_batch or fs.BatchSampler, and draw from the global generators or "
    "from ones that the ranks of a group have seeded alike."
)
_groups: dict[tuple, "ContextGroup"] = {}


class ContextGroup:
    """`size` neighbouring ranks. All ranks make theirs together."""

    def __init__(self, world: World, device: torch.device, backend: str, size: int) -> None:
        self.device = device
        partition = tuple(tuple(range(at, at + size)) for at in range(0, world.size, size))
        self._ranks = RankGroup(world, self.device, partition, backend, "sequences")
        self._on_host = RankGroup(world, torch.device("cpu"), partition, "gloo", "meetings")
        self.index, self.size = self._ranks.index, size
        self.is_lean = False
        """Whether the call in hand saves memory wherever it can."""
        self._is_open = False
        """Whether the other ranks may still expect this one at a meeting."""
        self._unheard: list[Callable[[], object]] = []
        assert world.channel is not None
        self._channel, exchange = world.channel, world.coordinator.exchange
        # There are eight meetings for each layer, and a pipe is much quicker than gloo.
        is_near = all(exchange(self._channel.neighbours.issuperset(self._ranks.ranks)))
        self._pipes = (
            self._channel.barrier_pipes(partition, exchange, "meetings") if is_near else None
        )

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For a loop over `same` batches. A rank that raises in it tells the next meeting."""
        while self._unheard:
            self._unheard.pop()()
        self._is_open = True
        try:
            yield
        finally:
            if self._is_open and not self._channel.lost:
                # It does not wait, since another rank may need its gathers to get that far.
                with held():
                    self._unheard.append(self._post(_FAILED, 0))
            self._is_open = False

    def same(self, parts: Iterable[T], tensors_of: Callable[[T], list[Tensor]]) -> Iterator[T]:
        for part in parts:
            self.check_alike(tensors_of(part), "batches")
            yield part
        self.meet("the end of its batches")
        self._is_open = False

    def meet(self, what: str, value: int = 0) -> list[int]:
        """Every rank's `value`, once all are about to do `what`."""
        with held():
            tokens, values = zip(*self._post(_token(what), value)(), strict=True)
            self._is_open = len(set(tokens)) == 1
        if _FAILED in tokens:
            self._ranks.world.coordinator.exchange()  # It raises that rank's error.
        if not self._is_open:
            raise ValueError(
                f"{self._members} share a sequence, but have different batches or take different "
                f"paths. This one is at {what}. {_ADVICE}"
            )
        return list(values)

    def _post(self, *mine: int) -> Callable[[], Sequence[Sequence[int]]]:
        """Send two numbers to the group. The result waits for every rank's."""
        if (pipes := self._pipes) is None:
            rows = self._start_gather(torch.tensor(mine, device="cpu"))
            return lambda: rows().tolist()
        pipes.send(frame := _FRAME.pack(*mine))

        def hear() -> list[tuple[int, ...]]:
            timeout = self._ranks.world.coordinator.timeout
            with self._channel.waiting("transfer"):
                pipes.wait(timeout, leaving=lambda: self._channel.lost)
                self._channel.check()
            frames = pipes.read(_FRAME.size)
            return [_FRAME.unpack(frames.get(rank, frame)) for rank in self._ranks.ranks]

        return hear

    def _start_gather(self, mine: Tensor) -> Callable[[], Tensor]:
        rows = mine.new_empty(self.size, len(mine))
        works = self._on_host.start_all_gather(rows, mine)

        def finish(sent: Tensor = mine) -> Tensor:  # gloo reads `sent` until then.
            self._on_host.wait(*works)
            return rows

        return finish

    @property
    def _members(self) -> str:
        return f"Ranks {self._ranks.ranks[0]} to {self._ranks.ranks[-1]}"

    def check_alike(self, tensors: Sequence[Tensor], what: str) -> None:
        """The host waits for the device here."""
        tensors = [each for each in tensors if each.layout is torch.strided and not each.is_nested]
        samples = [_sample(each).cpu() for each in tensors]
        mine = torch.cat([torch.zeros(1, dtype=torch.float64, device="cpu"), *samples])
        with held():
            self.meet(f"{what} of the shapes {listing((list(t.shape) for t in tensors), 99)}")
            rows = self._start_gather(mine)()
        columns = rows[:, 1:].split(list(map(len, samples)), 1) if samples else ()
        for tensor, each in zip(tensors, columns, strict=True):
            tolerance = _TOLERANCE if tensor.is_floating_point() or tensor.is_complex() else 0
            if (each - each[0]).norm(dim=1).max() > tolerance * each[0].norm():
                self._is_open = False
                raise ValueError(
                    f"{self._members} share a sequence, but their {what} differ, in a tensor of "
                    f"shape {list(tensor.shape)}. {_ADVICE}"
                )

    def all_to_all(
        self, pieces: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[torch.Size]]
    ) -> list[list[Tensor]]:
        """Send `pieces[i]` to rank `i`, and get tensors of `shapes[i]` from it, in one dtype."""
        sent, received = [[piece.shape for piece in each] for each in pieces], shapes
        sizes = [[sum(shape.numel() for shape in each) for each in way] for way in (sent, received)]
        flat, out = (pieces[0][0].new_empty(sum(each)) for each in sizes)
        for places, each in zip(_views(flat, sent), pieces, strict=True):
            for place, piece in zip(places, each, strict=True):
                place.copy_(piece)
        with held():
            self.meet(f"an all-to-all of {len(shapes[0])} tensors of {flat.dtype}")
            sent_bytes, received_bytes = ([n * flat.itemsize for n in each] for each in sizes)
            self._ranks.all_to_all(
                flat.view(torch.uint8), sent_bytes, received_bytes, out.view(torch.uint8)
            )
        return _views(out, received)


def group_of(shard_group: ShardGroup, size: int) -> ContextGroup:
    """States share one, since what one's failed call has left unheard comes before another's."""
    world, options = shard_group.world, (shard_group.device, shard_group.backend, size)
    if (key := (world.channel, *options)) not in _groups:
        _groups[key] = ContextGroup(world, *options)
    return _groups[key]


def _views(flat: Tensor, shapes: Sequence[Sequence[torch.Size]]) -> list[list[Tensor]]:
    parts = iter(flat.split([shape.numel() for each in shapes for shape in each]))
    return [[next(parts).view(shape) for shape in each] for each in shapes]


def _token(what: str) -> int:
    return zlib.crc32(what.encode())


def _sample(tensor: Tensor) -> Tensor:
    """Whole numbers, such as tokens, are also summed, so that any one of them counts."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES | 1]
    if flat.is_floating_point() or flat.is_complex():
        return (sample.abs() if flat.is_complex() else sample).double().nan_to_num(0, 0, 0)
    return torch.cat([sample.double(), flat.sum().double()[None]])


def share_draws(coordinator: Coordinator, rank: int, size: int, device: torch.device) -> None:
    """Give each group of `size` ranks the global generators of its first. All ranks call this."""
    generators = RandomState(device)
    mine = encode(generators.state_dict(), "the generators")
    sums, first = coordinator.exchange(zlib.crc32(mine)), rank - rank % size
    if any(each != sums[at - at % size] for at, each in enumerate(sums)):
        theirs = coordinator.exchange(mine.hex() if rank == first else None)[first]
        generators.load_state_dict(decode(bytes.fromhex(theirs), device))
