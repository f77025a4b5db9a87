"""A thread that ends the waits which have no timeout of funcshard's, by closing the connections.

NCCL only queues a collective. If a rank never joins it, the others' hosts block later, in whatever
next reads a result. So the thread watches the queue. When it gives up, the collectives are
aborted, and the host goes on. Its next round raises, and so does reading a result.

The user's code may call `torch.distributed` too. A rank that is blocked there makes no
announcement, so it cannot hear that another has failed or has taken another path. So ranks that
have been without a round for a while tell the rendezvous store how many collectives they have
begun. A rank that has begun more than one that waits for it is deadlocked. With equal counts, it is
only slow.
"""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from funcshard.distributed.job.channel import Channel
from funcshard.distributed.job.groups import Counts, is_ahead
from funcshard.runtime.device import Event, has_passed

logger = logging.getLogger("funcshard")

_PERIOD = 0.5
_PATIENCE = 5.0
"""A rank may have done its part and left, so a transfer gets this many seconds in any case."""

_OWN = "funcshard's transfers"

_FAILED = (
    "The ranks cannot go on, and must restart from a checkpoint. While rank {rank} was in a "
    "collective of torch.distributed, {cause}"
)
_SKIPPED = (
    "The ranks cannot go on, and must restart from a checkpoint. Rank {rank} is in a collective of "
    "torch.distributed that rank {other} has not called, and rank {other} waits for it in {call}. "
    "All ranks of a group must call its collectives, in the same order and between the same "
    "funcshard calls. If they are in backward, or at shard='params', the ranks must also take the "
    "same path through the model."
)


class Watchdog:
    """Its thread also calls `when_idle` periodically, while this rank is between calls."""

    def __init__(self, channel: Channel, when_idle: Callable[[], None]) -> None:
        self._channel, self._when_idle = channel, when_idle
        self._queue: deque[tuple[Event, float, float]] = deque()
        self._rounds = channel.rounds
        self._standstill: _Standstill | None = None
        threading.Thread(target=self._watch, name="funcshard watchdog", daemon=True).start()

    def expect(self, event: Event, timeout: float) -> None:
        """Give up on the other ranks unless the device passes `event` in time."""
        self._queue.append((event, time.monotonic(), timeout))

    def _watch(self) -> None:
        while not self._channel.lost:
            time.sleep(_PERIOD)
            self._watch_queue()
            with suppress(RuntimeError):  # The user has destroyed a process group meanwhile.
                if self._channel.rounds == self._rounds and not self._channel.call:
                    self._when_idle()
                self._watch_collectives()

    def _watch_queue(self) -> None:
        queue, channel = self._queue, self._channel
        while queue and has_passed(queue[0][0]):
            queue.popleft()
        if queue:
            _, queued, timeout = queue[0]
            waited = time.monotonic() - queued
            if waited >= timeout:
                channel.give_up([], stalled_for=timeout)
            elif waited >= _PATIENCE and (channel.ended() or channel.detector.has_begun()):
                channel.give_up(channel.ended())

    def _watch_collectives(self) -> None:
        channel, rounds = self._channel, self._rounds
        self._rounds = channel.rounds
        if channel.rounds != rounds or not (channel.call or _in_torch_distributed()):
            self._standstill = None
            return
        counts = _counts(channel)
        if self._standstill is None or self._standstill.counts != counts:
            self._standstill = _Standstill(channel, counts)
            return
        self._standstill.report()
        if channel.waits_for != "round":  # A round has its own timeout.
            self._standstill.check_others()


class _Standstill:
    """A time in which this rank neither ends a round nor begins a collective."""

    def __init__(self, channel: Channel, counts: Counts) -> None:
        self.counts, self._channel = counts, channel
        self._began = self._looked = time.monotonic()
        self._heard: dict[int, tuple[Any, float]] = {}
        """Each other rank's last report, and when that was first seen."""

    def report(self) -> None:
        channel = self._channel
        waits_for, counts = channel.waits_for, dict(self.counts)
        waits_in = channel.call.name if waits_for and channel.call else None
        if waits_for != "round":  # Outside a round, ranks may be at different places in a schedule.
            del counts[_OWN]
        report = {"counts": counts, "waits in": waits_in, "failure": channel.failure}
        channel.detector.report(report | {"time": time.monotonic()})

    def check_others(self) -> None:
        """Give up if the other ranks' reports show a deadlock or a stall.

        Old reports stay in the store, so one is trusted only after it has been seen to change.
        """
        channel, now = self._channel, time.monotonic()
        timeout = channel.call.timeout if channel.call else float("inf")
        if now - self._looked < min(_PATIENCE, timeout / 2):
            return
        self._looked, behind, stalled = now, {}, []
        for rank, report in channel.detector.reports().items():
            if rank not in self._heard or self._heard[rank][0] != report:
                if rank in self._heard and report and is_ahead(self.counts, report["counts"]):
                    behind[rank] = report
                self._heard[rank] = report, now
            if now - (self._began if rank in behind else self._heard[rank][1]) >= timeout:
                stalled.append(rank)
        if self._is_over():
            return
        if waiting := {rank: report for rank, report in behind.items() if report["waits in"]}:
            logger.error("%s", channel.abandon(_deadlock(channel.rank, waiting)))
        elif stalled and not channel.waits_for:
            channel.give_up(stalled, stalled_for=timeout)

    def _is_over(self) -> bool:
        return self._channel.waits_for == "round" or _counts(self._channel) != self.counts


def _counts(channel: Channel) -> Counts:
    return channel.collectives() | {_OWN: channel.transfers}


def _deadlock(rank: int, waiting: dict[int, Any]) -> str:
    if cause := next(filter(None, (report["failure"] for report in waiting.values())), None):
        return _FAILED.format(rank=rank, cause=cause)
    other = min(waiting)
    return _SKIPPED.format(rank=rank, other=other, call=waiting[other]["waits in"])


def is_destroying_a_group() -> bool:
    frame = _main_frame()
    return frame is not None and frame.f_code.co_name == "destroy_process_group"


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _in_torch_distributed() -> bool:
    """Between calls, as in `fs.bind`, only a rank that is seen to be in a collective is watched."""
    frame = _main_frame()
    if frame is None or frame.f_code.co_name in ("send", "recv", "destroy_process_group"):
        return False  # These do not need the whole group.
    return str(frame.f_globals.get("__name__")).startswith("torch.distributed.")
