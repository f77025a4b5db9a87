"""Ending a wait for a GPU that waits for a lost rank.

NCCL only queues a collective. If a rank never joins it, the others' hosts block later, in whatever
next reads a result, where no timeout applies. So a thread watches the queue. When it gives up, the
collectives are aborted, and the host goes on. Its next round raises, and so does reading a result.
"""

import threading
import time
from collections import deque

from funcshard.runtime.channel import Channel
from funcshard.runtime.device import Event, has_passed

_PERIOD = 0.5
_PATIENCE = 5.0
"""A rank may have done its part and left, so a transfer gets this many seconds in any case."""


class Watchdog:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._queue: deque[tuple[Event, float, float]] = deque()
        threading.Thread(target=self._watch, name="funcshard watchdog", daemon=True).start()

    def expect(self, event: Event, timeout: float) -> None:
        """Give up on the other ranks unless the device passes `event` in time."""
        self._queue.append((event, time.monotonic(), timeout))

    def _watch(self) -> None:
        queue, channel = self._queue, self._channel
        while not channel.lost:
            time.sleep(_PERIOD)
            while queue and has_passed(queue[0][0]):
                queue.popleft()
            if queue:
                _, queued, timeout = queue[0]
                waited = time.monotonic() - queued
                if waited >= timeout:
                    channel.give_up([], stalled_for=timeout)
                elif waited >= _PATIENCE and (channel.ended() or channel.detector.has_begun()):
                    channel.give_up(channel.ended())
