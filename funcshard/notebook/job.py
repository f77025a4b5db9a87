"""Following one cell on the ranks, from the kernel."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import cloudpickle

from funcshard.launcher.launch import Ranks
from funcshard.launcher.pickling import pack
from funcshard.notebook.output import Output
from funcshard.notebook.tracebacks import (
    CellError,
    CellInterrupt,
    Failure,
    explain,
    locate,
    name_ranks,
)
from funcshard.runtime.event_loop import cancellable
from funcshard.runtime.interrupts import deliver, guarded, uninterrupted
from funcshard.runtime.tracebacks import SWITCH

_RESTART = "The ranks have ended, and their variables are gone. Run fs.start_ranks again."
_BUSY = (
    "The ranks are still running an earlier cell. Let them finish it, or if they are stuck, call "
    "`ranks.close()` and then fs.start_ranks."
)

_PATIENCE = 5.0
"""After how many seconds the user is told of ranks that have not stopped."""

_DOUBLE_CLICK = 1.0
"""Interrupts within this many seconds reach the ranks as one, which lets their cleanup run."""

_INTERRUPTED = (
    "The ranks have stopped, and keep their variables. "
    "If a step was under way, `state = state.latest()` in a %%px cell picks up its result."
)


class Job:
    """A function that all ranks run."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._output = Output()
        self._results: dict[int, bytes] = {}
        self._failures: dict[int, Failure] = {}
        self._started: set[int] = set()
        self._interrupts: list[float] = []
        """When the user interrupted."""

    @cancellable()
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Show the output as it comes. Returns rank 0's result, or raises for all ranks."""
        if self._ranks.closed:
            raise CellError(_RESTART)
        if death := self._ranks.death():
            self._abandon(death)
        if not Job(self._ranks).wait(0.5):  # An abandoned cell's last messages may be unread.
            raise CellError(_BUSY)
        packed, _ = pack((function, args, os.environ.get(SWITCH)))
        with guarded():
            self._ranks.send(packed)
            try:
                self._follow()
            finally:
                self._output.finish()
        stops = {r for r, f in self._failures.items() if f.summary.startswith("KeyboardInterrupt")}
        causes = {rank for rank, failure in self._failures.items() if not failure.echo}
        if (stops or self._interrupts) and causes <= stops:
            where = f"{locate(self._failures)}\n" if self._failures else "KeyboardInterrupt\n"
            raise CellInterrupt(where + _INTERRUPTED)
        if self._failures:
            raise CellError(explain(self._failures))
        return cloudpickle.loads(self._results[0])

    def wait(self, seconds: float) -> bool:
        """Receive messages for up to `seconds`. Returns whether all ranks are done."""
        with uninterrupted():  # Ctrl-C in the middle of a message would lose the rest of it.
            self._ranks.wait(seconds, self._receive)
        return not self._ranks.busy

    def _follow(self) -> None:
        deadline, passed_on = None, -math.inf
        to_interrupt: set[int] = set()
        while self._ranks.busy:
            if self._has_given_up():
                raise CellInterrupt(
                    "KeyboardInterrupt: no longer waiting. The ranks keep their variables, and "
                    "take a new cell once they have ended this one."
                )
            try:
                self.wait(0.02)
                deliver()
            except KeyboardInterrupt:
                self._interrupts.append(time.monotonic())
                if self._interrupts[-1] > passed_on + _DOUBLE_CLICK:
                    passed_on = self._interrupts[-1]
                    to_interrupt |= self._ranks.busy
            for rank in to_interrupt & self._started:  # A rank ignores a signal between jobs.
                to_interrupt.remove(rank)
                self._ranks.workers[rank].process.send_signal(signal.SIGINT)
            if deadline is None and (self._failures or self._interrupts):
                deadline = time.monotonic() + _PATIENCE
            if deadline is not None and time.monotonic() > deadline:
                deadline = math.inf
                self._report_delay()

    def _has_given_up(self) -> bool:
        """A second interrupt ends the wait, but only after the ranks have had time to stop."""
        if len(self._interrupts) < 2:
            return False
        first, second, *_ = self._interrupts
        return time.monotonic() > max(first + _PATIENCE, second + _DOUBLE_CLICK)

    def _receive(self, rank: int, kind: str, content: Any) -> None:
        if kind == "started":
            self._started.add(rank)
        elif kind == "failed":
            self._failures[rank] = cloudpickle.loads(content)
        elif kind == "done":
            self._results[rank] = content
        elif kind == "died":
            self._abandon(content)
        elif kind == "lost":
            time.sleep(0.5)  # A dying process closes its pipes before it can be seen to have died.
            self._abandon(self._ranks.death() or cloudpickle.loads(content))
        else:
            self._output.show(rank, kind, content)

    def _abandon(self, reason: str) -> None:
        self._ranks.close(self._output.show)
        raise CellError(f"{reason}\n{_RESTART}")

    def _report_delay(self) -> None:
        running = sorted(self._ranks.busy - self._failures.keys())
        if running and len(self._interrupts) < 2:
            if not self._interrupts:
                print(explain(self._failures), file=sys.stderr)
            then = "again to stop waiting" if self._interrupts else "to stop the cell"
            print(f"Waiting for {name_ranks(running)}. Interrupt {then}.", file=sys.stderr)
