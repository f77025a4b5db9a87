"""The side channel: an all-gather of small JSON messages on the CPU, which names lost ranks."""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from funcshard.distributed.job import descriptors, environment
from funcshard.distributed.job.failures import FailureDetector, hang_up
from funcshard.distributed.job.groups import Counts, all_groups, count_collectives
from funcshard.distributed.job.pipes import Decisions, Exchange, Pipes, Unanswered
from funcshard.runtime import capturing

# A message travels as a frame that starts with its length, and whose size all ranks know. Longer
# ones take a second trip. A pipe takes 4096 bytes in one atomic write.
_PIPE_FRAME = 4096
_GLOO_FRAME = 256
_FAN_OUT = 8

Partition = tuple[tuple[int, ...], ...]
"""All ranks, in groups that are each in ascending order."""


class Call(NamedTuple):
    name: str
    timeout: float


class Channel:
    """Messages go through pipes if all ranks are on one host, and otherwise through gloo."""

    is_real = True

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.lost: str | None = None
        """Why the ranks can no longer work together, once that is so."""
        self.groups = {group}
        """The process groups that only funcshard uses."""
        self.transfers = 0
        """How many collectives this rank has begun. At every exchange, all have begun as many."""
        self.call: Call | None = None
        """The collective call that this rank is in, or waits to begin."""
        self.failure: str | None = None
        """What this rank is trying to tell the others, if it has failed."""
        self.waits_for: str | None = None
        """`"round"` or `"transfer"`, while this rank is blocked in one."""
        self.rounds = 0
        self.detector = FailureDetector(group)
        self._counted: Counts = {}
        self._giving_up = threading.Lock()
        self._lengths = deque([0], maxlen=8)
        """The longest message of each recent call."""
        self._meetings = 0
        self._left: Any = None
        """What this rank sent to a meeting that it left, whose frames it has yet to read."""
        self._pipes: Pipes | None = None
        self._barriers: dict[tuple[Partition, str], Pipes] = {}
        exchange = partial(self.exchange, timeout=timeout)
        self.hosts, self.neighbours = self._find_neighbours(exchange)
        """Each rank's host, and the ranks whose descriptors and memory this rank can open."""
        if all(exchange(len(self.neighbours) == self.size)):
            self._decisions = Decisions(exchange)
            self._pipes = Pipes(self.rank, range(self.size), exchange)

    def exchange(self, message: Any, timeout: float) -> list[Any]:
        """Send `message` to every rank, and return every rank's. Equal ones are one object."""
        return self._collect(self._post(message), timeout)

    def meet(self, message: Any, timeout: float, leaving: Callable[[], bool]) -> list[Any] | None:
        """Like `exchange`, but on one host it returns `None` if it is `leaving()` as it waits.

        A meeting that a rank has left is void, and the others wait for that rank to come again. In
        a race, the first rank to leave the meeting or to complete it decides for all.
        """
        is_valid = False
        while not is_valid:
            sent, self._left = self._left, None
            # The frames of a meeting that this rank has left are read first, and thrown away.
            if is_valid := sent is None:
                sent, self._meetings = self._post(message), self._meetings + 1
            if self._pipes is not None:
                with self.waiting("round"):
                    stayed = self._pipes.wait(timeout, leaving)
                    is_valid = is_valid and self._decisions.decide(self._meetings, stayed, timeout)
                if not (stayed or is_valid):
                    self._left = sent
                    return None
            messages = self._collect(sent, timeout)
        self._counted = count_collectives(self.groups)
        self._lengths.append(0)
        return messages

    def barrier_pipes(self, partition: Partition, exchange: Exchange, purpose: str = "") -> Pipes:
        """Pipes within this rank's group, which must be on one host. All ranks must call this."""
        if (key := (partition, purpose)) not in self._barriers:
            ranks = next(ranks for ranks in partition if self.rank in ranks)
            self._barriers[key] = Pipes(self.rank, ranks, exchange)
        return self._barriers[key]

    @contextmanager
    def making(self, call: Call) -> Iterator[None]:
        self.call = call
        try:
            yield
        finally:
            self.call = None

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        self.waits_for = what
        try:
            yield
        except Unanswered as error:
            raise self.give_up(error.ranks, error.stalled_for) from error.__cause__
        finally:
            self.waits_for = None

    def collectives(self) -> Counts:
        """The user's collectives since the last meeting. Totals differ after `send` and `recv`."""
        counts = count_collectives(self.groups)
        return {name: count - self._counted.get(name, 0) for name, count in counts.items()}

    def ended(self) -> list[int]:
        """The ranks that are known to have died or hung up. Without pipes, none is known."""
        return self._pipes.ended() if self._pipes else []

    def give_up(self, suspects: Collection[int], stalled_for: float | None = None) -> RuntimeError:
        """End all communication for good. Returns the error, which names the rank at fault."""
        with self._giving_up:
            self.lost = self.lost or self.detector.diagnose(suspects, stalled_for, self.hang_up)
        return RuntimeError(self.lost)

    def abandon(self, reason: str) -> RuntimeError:
        """Like `give_up`, where the reason is known."""
        with self._giving_up:
            self.lost = self.lost or reason
            self.detector.declare(self.lost)
            self.hang_up()
        return RuntimeError(self.lost)

    def check(self) -> None:
        """Raise if the collectives may have been aborted. That comes before the cause is known."""
        if self._giving_up.locked() or self.lost:
            raise self.give_up([])

    def _post(self, message: Any) -> bytes:
        self.check()
        text = json.dumps(message, separators=(",", ":")).encode()
        if self._pipes:
            self._pipes.send(self._frame(text))
        return text

    def _collect(self, text: bytes, timeout: float) -> list[Any]:
        frame = self._frame(text)
        with self.waiting("round"):
            frames = self._gather(frame, timeout)
            self.rounds += 1
            longest = max(int.from_bytes(each[:4]) for each in set(frames))
            if longest > len(frame) - 4:
                frames = self._through_gloo(self._frame(text, longest + 4), timeout)
                self.rounds += 1
        self._lengths[-1] = max(self._lengths[-1], longest)
        # Most ranks say the same, so hundreds of them cost no more to parse than a few.
        parsed = {each: json.loads(each[4 : 4 + longest]) for each in set(frames)}
        return [parsed[each] for each in frames]

    def _frame(self, text: bytes, size: int | None = None) -> bytes:
        if size is None:  # Through gloo, a frame fits the longest message of the recent calls.
            needed = max(_GLOO_FRAME, 1 << (max(self._lengths) + 32).bit_length())
            size = _PIPE_FRAME if self._pipes else min(needed, _PIPE_FRAME)
        return (len(text).to_bytes(4) + text)[:size].ljust(size)

    def _gather(self, frame: bytes, timeout: float) -> Sequence[bytes]:
        if self._pipes is None:
            return self._through_gloo(frame, timeout)
        self._pipes.wait(timeout)
        others = self._pipes.read(len(frame))
        return [others.get(rank, frame) for rank in range(self.size)]

    @capturing.unseen()
    def _through_gloo(self, frame: bytes, timeout: float) -> list[bytes]:
        """Bruck's all-gather: one hop for 8 ranks, three for 512, where gloo's ring takes 511.

        Row `i` holds the frame of the rank that is `i` places after this one.
        """
        memory = bytearray(frame) * self.size
        rows = torch.frombuffer(memory, dtype=torch.uint8).view(self.size, -1)
        started = time.monotonic()
        known, peer = 1, self.rank
        try:
            while known < self.size:
                transfers = []
                for gap in range(known, min(known * _FAN_OUT, self.size), known):
                    space = rows[gap : gap + known]
                    peer = (self.rank + gap) % self.size
                    transfers.append((peer, self.group.recv([space], peer, 0)))
                    peer = (self.rank - gap) % self.size
                    transfers.append((peer, self.group.send([rows[: len(space)]], peer, 0)))
                for peer, transfer in transfers:  # noqa: B007 (the handler names `peer`)
                    transfer.wait(timedelta(seconds=timeout))
                known *= _FAN_OUT
        except RuntimeError as error:
            stalled = time.monotonic() - started >= timeout
            raise Unanswered([peer], timeout if stalled else None) from error
        heard = bytes(memory)
        frames = [heard[at : at + len(frame)] for at in range(0, len(heard), len(frame))]
        return frames[-self.rank :] + frames[: -self.rank]

    def hang_up(self) -> None:
        for pipes in filter(None, (self._pipes, *self._barriers.values())):
            pipes.close()
        hang_up({*self.groups, *all_groups()})

    def _find_neighbours(self, exchange: Exchange) -> tuple[list[str], set[int]]:
        host, kernel = environment.node(), descriptors.host_identity()
        with open(os.devnull) as probe:
            offers = exchange([host, kernel, descriptors.path_of(probe.fileno())])
            found = {
                rank
                for rank, (_, other, path) in enumerate(offers)
                if kernel is not None and other == kernel and descriptors.can_open(path)
            }
            exchange(None)  # Keeps the probe open until all have tried it.
        return [offer[0] for offer in offers], found
