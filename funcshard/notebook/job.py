"""Following one cell on the ranks, from the kernel."""

import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import cloudpickle

from funcshard.launcher.launch import Ranks
from funcshard.launcher.pickling import pack
from funcshard.notebook.output import Output
from funcshard.notebook.tracebacks import CellError, CellInterrupt, Failure, explain, name_ranks
from funcshard.runtime.interrupts import deliver, guarded, uninterrupted

_RESTART = "The ranks have ended, and their variables are gone. Run fs.start_ranks again."
_WAIT = "Let the ranks finish that cell, or call `ranks.close()` and then fs.start_ranks."

_PATIENCE = 5.0
"""After how many seconds the user is told of ranks that have not stopped."""

_INTERRUPTED = (
    "KeyboardInterrupt: the ranks have stopped, and keep their variables. "
    "If a step was under way, `state = state.latest()` picks up its result."
)


class Job:
    """A function that all ranks run."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._output = Output()
        self._results: dict[int, bytes] = {}
        self._failures: dict[int, Failure] = {}
        self._started: set[int] = set()
        self._interrupts = 0

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Show the output as it comes. Returns rank 0's result, or raises for all ranks."""
        if self._ranks.closed:
            raise CellError(_RESTART)
        if death := self._ranks.death():
            self._abandon(death)
        if not Job(self._ranks).wait(0.5):  # An abandoned cell's last messages may be unread.
            raise CellError(f"The ranks are still running an earlier cell. {_WAIT}")
        packed, _ = pack((function, args))
        with guarded():
            self._ranks.send(packed)
            try:
                self._follow()
            finally:
                self._output.finish()
        stops = {r for r, f in self._failures.items() if f.summary.startswith("KeyboardInterrupt")}
        causes = {rank for rank, failure in self._failures.items() if not failure.echo}
        if (stops or self._interrupts) and causes <= stops:
            raise CellInterrupt(_INTERRUPTED)
        if self._failures:
            raise CellError(explain(self._failures))
        return cloudpickle.loads(self._results[0])

    def wait(self, seconds: float) -> bool:
        """Receive messages for up to `seconds`. Returns whether all ranks are done."""
        with uninterrupted():  # Ctrl-C in the middle of a message would lose the rest of it.
            self._ranks.wait(seconds, self._receive)
        return not self._ranks.busy

    def _follow(self) -> None:
        deadline = None
        to_interrupt: set[int] = set()
        while self._ranks.busy:
            try:
                self.wait(0.02)
                deliver()
            except KeyboardInterrupt:
                self._interrupts += 1
                to_interrupt |= self._ranks.busy
            for rank in to_interrupt & self._started:  # A rank ignores a signal between jobs.
                to_interrupt.remove(rank)
                self._ranks.workers[rank].process.send_signal(signal.SIGINT)
            if self._interrupts > 1:
                raise CellInterrupt(f"KeyboardInterrupt: no longer waiting. {_WAIT}")
            if deadline is None and (self._failures or self._interrupts):
                deadline = time.monotonic() + _PATIENCE
            if deadline is not None and time.monotonic() > deadline:
                deadline = float("inf")
                self._report_delay()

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
        if running := sorted(self._ranks.busy - self._failures.keys()):
            if not self._interrupts:
                print(explain(self._failures), file=sys.stderr)
            then = "again to stop waiting" if self._interrupts else "to stop the cell"
            print(f"Waiting for {name_ranks(running)}. Interrupt {then}.", file=sys.stderr)
