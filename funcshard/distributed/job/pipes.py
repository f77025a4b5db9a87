"""Pipes among the ranks of one Linux host. They are quick, and tell at once when a rank dies."""

import fcntl
import mmap
import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from funcshard.distributed.job import descriptors

Exchange = Callable[[Any], list[Any]]
"""Sends a value to all ranks of the job, and returns every rank's."""

_POLL = 0.1
"""How many seconds apart a waiting rank checks whether it should leave."""


class Unanswered(RuntimeError):
    """`ranks` have died, or have been silent for `stalled_for` seconds."""

    def __init__(self, ranks: list[int], stalled_for: float | None = None) -> None:
        self.ranks, self.stalled_for = ranks, stalled_for


class Pipes:
    """One from each of `ranks` to each other. All ranks of the job make theirs together."""

    def __init__(self, rank: int, ranks: Sequence[int], exchange: Exchange) -> None:
        pipes = {other: os.pipe() for other in ranks if other != rank}
        self._readers = {reader: other for other, (reader, _) in pipes.items()}
        try:
            offers = exchange({r: descriptors.path_of(writer) for r, (_, writer) in pipes.items()})
            self._writers = [os.open(offers[other][str(rank)], os.O_WRONLY) for other in pipes]
            exchange(None)
        finally:
            for _, writer in pipes.values():
                os.close(writer)
        # A forked data loader that held these open would hide its rank's death.
        os.register_at_fork(after_in_child=self.close)

    def send(self, frame: bytes) -> None:
        for writer in self._writers:
            with suppress(BrokenPipeError):  # Reading tells which rank is gone.
                os.write(writer, frame)

    def wait(self, timeout: float, leaving: Callable[[], object] = bool) -> bool:
        """Whether each pipe holds a frame. False if this rank is `leaving()` before that."""
        waiting = dict(self._readers)
        poller = select.poll()
        for reader in waiting:
            poller.register(reader, select.POLLIN)
        deadline = time.monotonic() + timeout
        while waiting:
            ready = poller.poll(_POLL * 1000)
            for reader, events in ready:
                if not events & select.POLLIN:
                    raise Unanswered(self.ended())
                poller.unregister(reader)
                del waiting[reader]
            if not ready and leaving():
                return False
            if not ready and time.monotonic() >= deadline:
                raise Unanswered(list(waiting.values()), timeout)
        return True

    def read(self, size: int) -> dict[int, bytes]:
        """A frame from each other rank, after `wait`."""
        return {rank: os.read(reader, size) for reader, rank in self._readers.items()}

    def ended(self) -> list[int]:
        """The ranks that have died or hung up."""
        poller = select.poll()
        for reader in self._readers:
            poller.register(reader, select.POLLHUP)
        return [self._readers[reader] for reader, _ in poller.poll(0)]

    def close(self) -> None:
        while self._writers:
            os.close(self._writers.pop())


class Decisions:
    """A boolean in shared memory for each round, set by the first rank to propose a value.

    A rank can be one round ahead of another, so two are kept.
    """

    def __init__(self, exchange: Exchange) -> None:
        own = os.memfd_create("funcshard")
        os.ftruncate(own, 16)
        self._descriptor = os.open(exchange(descriptors.path_of(own))[0], os.O_RDWR)
        exchange(None)
        os.close(own)
        self._words = memoryview(mmap.mmap(self._descriptor, 16)).cast("Q")

    def decide(self, number: int, proposal: bool, timeout: float) -> bool:
        self._lock(timeout)
        try:
            decided, answer = divmod(self._words[number % 2], 2)
            if decided == number:
                return bool(answer)
            self._words[number % 2] = 2 * number + proposal
            return proposal
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _lock(self, timeout: float) -> None:
        """Blocking would have no time limit, and a rank may be frozen while it has the lock."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(BlockingIOError, PermissionError):
                return fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(1e-5)
        raise Unanswered([], timeout)
