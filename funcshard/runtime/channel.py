"""The side channel: an all-gather of small JSON messages on the CPU, which names lost ranks."""

import json
import os
import select
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from funcshard.runtime import descriptors
from funcshard.runtime.failures import FailureDetector, hang_up

# A message travels as a frame of fixed size that starts with its length. Longer ones take a
# second trip. A pipe takes 4096 bytes in one atomic write.
_PIPE_FRAME = 4096
_GLOO_FRAME = 256
_FAN_OUT = 8
_GLANCE = 0.1
"""How many seconds apart a waiting rank looks whether it should leave."""


class Channel:
    """Messages go through pipes if all ranks are on one host, and otherwise through gloo."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.lost: str | None = None
        """Why the ranks can no longer work together, once that is so."""
        self.groups = {group}
        """The process groups to hang up on then."""
        self.transfers = 0
        """How many collectives this rank has begun. At every exchange, all have begun as many."""
        self.detector = FailureDetector(group)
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
        frames = (self._through_pipes if self._readers else self._through_gloo)(frame, timeout)
        longest = max(int.from_bytes(frame[:4]) for frame in frames)
        if longest > len(frame) - 4:
            texts = self._through_gloo(text.ljust(longest), timeout)
        else:
            texts = [frame[4 : 4 + longest] for frame in frames]
        return json.loads(b"[" + b",".join(texts) + b"]")

    def meet(self, timeout: float, leaving: Callable[[], bool]) -> bool:
        """Wait until all ranks are here, or return False because this one is `leaving()`.

        A rank that has left might as well never have come, and the others wait for it to come
        again. So there are two rounds: one to arrive, and one to say whether one has stayed.
        """
        while True:
            if not self._left_early:
                self.post(None)
            if self._readers and not self._wait_for_pipes(timeout, leaving):
                if not self._left_early:
                    self.post(False)
                self._left_early = True
                return False
            self.collect(b"null", timeout)
            if self._left_early:  # These rounds belong to the meeting that this rank left.
                self.collect(b"false", timeout)
                self._left_early = False
                continue
            stayed = self.exchange(not leaving(), timeout)
            if all(stayed) or not stayed[self.rank]:
                return stayed[self.rank]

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
        hang_up(self.groups)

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
