"""Background saves. The thread makes no collective calls, and only polls other ranks' files."""

import atexit
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from funcshard.checkpoint.folder import Abandoned, Draft, Shard
from funcshard.distributed.world import World
from funcshard.runtime.interrupts import deliver, signal_behind

logger = logging.getLogger("funcshard")

_POLL = 0.02
_AFTER_A_LOSS = 10.0
"""Once a rank is known to be lost, how many seconds a shard may take to grow."""

_pending: list["Saving"] = []
"""The background save that has not been waited for. There is one at most."""


class Saving:
    """What `fs.save` returns. Unless that was given `background=True`, the save is over."""

    def __init__(self, world: World, timeout: float, draft: Draft) -> None:
        self._world, self._timeout, self._draft = world, timeout, draft
        self._error: BaseException | None = None
        self._written, self._all_written, self._ended = (threading.Event() for _ in range(3))

    def wait(self) -> None:
        """Return once the checkpoint is on the disk, or raise. All ranks must call this."""
        if self not in _pending:
            return self._raise()
        try:
            with self._world.collective_call("the wait for a save", self._timeout) as coordinator:
                _await(self._written)
                coordinator.exchange()
                self._all_written.set()
                _await(self._ended)
                # A failed write is raised before rank 0's `Abandoned`, which only follows from it.
                if not isinstance(self._error, Abandoned):
                    self._raise()
                coordinator.exchange()
                self._raise()
                coordinator.exchange()
                self._forget()  # Before a signal's handler can begin the next save.
        except Exception as error:
            if self in _pending and signal_behind(error) is None:
                self._all_written.set()
                self._error = error
                self._forget()
            raise

    def _forget(self) -> None:
        _pending[:] = [saving for saving in _pending if saving is not self]

    def _start(self, shards: list[Shard], commit: Callable[[], None]) -> None:
        threading.Thread(target=self._run, args=(shards, commit), name="funcshard save").start()
        _pending.append(self)

    def _run(self, shards: list[Shard], commit: Callable[[], None]) -> None:
        self._attempt(lambda: self._draft.write(shards))
        self._written.set()
        if self._world.rank == 0:
            self._attempt(self._await_shards)
            if self._error is None:
                self._attempt(commit)
            self._draft.discard()
        self._ended.set()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            logger.error("The save to %s failed: %s", self._draft.folder, error)
            traceback.clear_frames(error.__traceback__)  # They hold the copy of the state.
            self._error = self._error or error

    def _await_shards(self) -> None:
        """Rank 0 commits as soon as it can, so a crash before the next `wait` loses nothing."""
        channel = self._world.channel
        sizes, grew = self._draft.unfinished(range(self._draft.manifest.shards)), time.monotonic()
        while sizes and not self._all_written.wait(_POLL * len(sizes) ** 0.5):
            before, sizes = sizes, self._draft.unfinished(sizes)
            if sizes != before:
                grew = time.monotonic()
            patience = _AFTER_A_LOSS if channel and channel.lost else self._timeout
            if time.monotonic() - grew > patience:
                return

    def _raise(self) -> None:
        if self._error is not None:
            self._error.add_note(f"This is from the background save to {self._draft.folder}.")
            raise self._error


def _await(event: threading.Event) -> None:
    while not event.wait(_POLL):
        deliver()


def wait_for_save() -> None:
    """All ranks must call this."""
    for saving in list(_pending):
        saving.wait()


def finish_alone() -> None:
    """Wait for this rank's thread without collectives, since other ranks may have exited."""
    while _pending:
        _pending[0]._ended.wait()
        _pending.pop()._raise()


def _finish_at_exit() -> None:
    try:
        finish_alone()
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exception in an exit handler does not change the exit status.


atexit.register(_finish_at_exit)  # On import, so that the program's own handlers run before it.
os.register_at_fork(after_in_child=_pending.clear)
