"""The side channel: an all-gather of small JSON messages on the CPU, which names lost ranks."""

import json
import os
import select
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from funcshard.runtime import descriptors
from funcshard.runtime.failures import FailureDetector, hang_up
from funcshard.runtime.groups import Counts, all_groups, count_collectives

# A message travels as a frame of fixed size that starts with its length. Longer ones take a
# second trip. A pipe takes 4096 bytes in one atomic write.
_PIPE_FRAME = 4096
_GLOO_FRAME = 256
_FAN_OUT = 8
_GLANCE = 0.1
"""How many seconds apart a waiting rank looks whether it should leave."""


class Call(NamedTuple):
    name: str
    timeout: float


class Channel:
    """Messages go through pipes if all ranks are on one host, and otherwise through gloo."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.lost: str | None = None
        """Why the ranks can no longer work together, once that is so."""
        self.groups = {group}
        """The process groups to hang up on then, besides those that torch lists."""
        self.transfers = 0
        """How many collectives this rank has begun. At every exchange, all have begun as many."""
        self.call: Call | None = None
        """The collective call that this rank is in, or waits to begin."""
        self.failure: str | None = None
        """What this rank is trying to tell the others, if it has failed."""
        self.waiting = False
        self.rounds = 0
        self.detector = FailureDetector(group)
        self._counted: Counts = {}
        self._giving_up = threading.Lock()
        self._group = group
        self._left_early = False
        self._readers: dict[int, int] = {}
        self._writers: list[int] = []
        self.neighbours = self._find_neighbours(timeout)
        """The ranks whose descriptors, and so whose memory, this rank can open."""
        if all(self.exchange(len(self.neighbours) == self.size, timeout)):
            self._open_pipes(timeout)

    def exchange(self, message: Any, timeout: float) -> list[Any]:
        """Send `message` to every rank, and return every rank's."""
        return self.collect(self.post(message), timeout)

    def post(self, message: Any) -> bytes:
        """The half of an exchange that never waits. Give its result to `collect`."""
        if self._giving_up.locked() or self.lost:
            raise self.give_up([])
        text = json.dumps(message, separators=(",", ":")).encode()
        for writer in self._writers:
            with suppress(BrokenPipeError):  # Reading tells which rank is gone.
                os.write(writer, self._frame(text))
        return text

    def collect(self, text: bytes, timeout: float) -> list[Any]:
        frame = self._frame(text)
        self.waiting = True
        frames = (self._through_pipes if self._readers else self._through_gloo)(frame, timeout)
        self.waiting, self.rounds = False, self.rounds + 1
        longest = max(int.from_bytes(frame[:4]) for frame in frames)
        if longest > len(frame) - 4:
            texts = self._through_gloo(text.ljust(longest), timeout)
        else:
            texts = [frame[4 : 4 + longest] for frame in frames]
        return json.loads(b"[" + b",".join(texts) + b"]")

    def meet(self, token: int, timeout: float, leaving: Callable[[], bool]) -> set[int]:
        """Wait until all ranks are here, and return their `token`s, or none if it is `leaving()`.

        A rank that has left might as well never have come, and the others wait for it to come
        again. So there are two rounds: one to arrive, and one to say whether one has stayed.
        """
        while True:
            if not self._left_early:
                self.post(None)
            self.waiting = True
            if self._readers and not self._wait_for_pipes(timeout, leaving):
                if not self._left_early:
                    self.post(None)
                self._left_early, self.waiting = True, False
                return set()
            self.collect(b"null", timeout)
            if self._left_early:  # These rounds belong to the meeting that this rank left.
                self.collect(b"null", timeout)
                self._left_early = False
                continue
            tokens = self.exchange(None if leaving() else token, timeout)
            if tokens[self.rank] is None:
                return set()
            if None not in tokens:
                self._counted = count_collectives()
                return set(tokens)

    @contextmanager
    def making(self, call: Call) -> Iterator[None]:
        self.call = call
        try:
            yield
        finally:
            self.call = None

    def collectives(self) -> Counts:
        """Since the ranks last met, as earlier sends and receives may have been uneven."""
        counts = count_collectives()
        counts.pop(self._group.group_name, None)
        return {name: count - self._counted.get(name, 0) for name, count in counts.items()}

    def ended(self) -> list[int]:
        """The ranks that are known to have died or hung up. Only pipes tell that unasked."""
        poller = select.poll()
        for reader in self._readers:
            poller.register(reader, select.POLLHUP)
        return [self._readers[reader] for reader, _ in poller.poll(0)]

    def give_up(self, suspects: Collection[int], stalled_for: float | None = None) -> RuntimeError:
        """End all communication for good. Returns the error, which names the rank at fault."""
        with self._giving_up:
            self.lost = self.lost or self.detector.take(suspects, stalled_for, self._hang_up)
        return RuntimeError(self.lost)

    def abandon(self, reason: str) -> RuntimeError:
        """Like `give_up`, where the reason is known."""
        with self._giving_up:
            self.lost = self.lost or reason
            self.detector.declare(self.lost)
            self._hang_up()
        return RuntimeError(self.lost)

    def _frame(self, text: bytes) -> bytes:
        size = _PIPE_FRAME if self._readers else _GLOO_FRAME
        return (len(text).to_bytes(4) + text)[:size].ljust(size)

    def _through_pipes(self, frame: bytes, timeout: float) -> list[bytes]:
        self._wait_for_pipes(timeout)
        frames = [frame] * self.size
        for reader, rank in self._readers.items():
            frames[rank] = os.read(reader, len(frame))
        return frames

    def _wait_for_pipes(self, timeout: float, leaving: Callable[[], bool] = bool) -> bool:
        """Whether each pipe holds a frame. False if this rank is `leaving()` before that."""
        waiting = dict(self._readers)
        poller = select.poll()
        for reader in waiting:
            poller.register(reader, select.POLLIN)
        deadline = time.monotonic() + timeout
        while waiting:
            ready = poller.poll(_GLANCE * 1000)
            for reader, events in ready:
                if not events & select.POLLIN:
                    raise self.give_up(self.ended())
                poller.unregister(reader)
                del waiting[reader]
            if not ready and leaving():
                return False
            if not ready and time.monotonic() >= deadline:
                raise self.give_up(list(waiting.values()), stalled_for=timeout)
        return True

    def _through_gloo(self, frame: bytes, timeout: float) -> list[bytes]:
        """Bruck's all-gather: one hop for 8 ranks, three for 512, where gloo's ring takes 511.

        Row `i` holds the frame of the rank that is `i` places after this one.
        """
        rows = torch.empty(self.size, len(frame), dtype=torch.uint8, device="cpu")
        rows[0] = torch.frombuffer(bytearray(frame), dtype=torch.uint8)
        started = time.monotonic()
        known, peer = 1, self.rank
        try:
            while known < self.size:
                transfers = []
                for gap in range(known, min(known * _FAN_OUT, self.size), known):
                    space = rows[gap : gap + known]
                    peer = (self.rank + gap) % self.size
                    transfers.append((peer, self._group.recv([space], peer, 0)))
                    peer = (self.rank - gap) % self.size
                    transfers.append((peer, self._group.send([rows[: len(space)]], peer, 0)))
                for peer, transfer in transfers:  # noqa: B007 (the handler names `peer`)
                    transfer.wait(timedelta(seconds=timeout))
                known *= _FAN_OUT
        except RuntimeError as error:
            stalled = time.monotonic() - started >= timeout
            raise self.give_up([peer], stalled_for=timeout if stalled else None) from error
        return [row.tobytes() for row in rows.roll(self.rank, 0).numpy()]

    def _hang_up(self) -> None:
        self._close_writers()
        hang_up({*self.groups, *all_groups()})

    def _find_neighbours(self, timeout: float) -> set[int]:
        host = descriptors.host_identity()
        with open(os.devnull) as probe:
            offers = self.exchange([host, descriptors.path_of(probe.fileno())], timeout)
            found = {
                rank
                for rank, (other, path) in enumerate(offers)
                if host is not None and other == host and descriptors.can_open(path)
            }
            self.exchange(None, timeout)  # Keeps the probe open until all have tried it.
        return found

    def _open_pipes(self, timeout: float) -> None:
        pipes = {rank: os.pipe() for rank in range(self.size) if rank != self.rank}
        mine = {rank: descriptors.path_of(writer) for rank, (_, writer) in pipes.items()}
        offers = self.exchange(mine, timeout)
        writers = [os.open(offers[rank][str(self.rank)], os.O_WRONLY) for rank in pipes]
        self.exchange(None, timeout)
        for _, writer in pipes.values():
            os.close(writer)
        self._readers = {reader: rank for rank, (reader, _) in pipes.items()}
        self._writers = writers
        # A forked data loader that held these open would hide its rank's death.
        os.register_at_fork(after_in_child=self._close_writers)

    def _close_writers(self) -> None:
        while self._writers:
            os.close(self._writers.pop())
