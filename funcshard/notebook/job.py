"""Following one cell on the ranks, from the kernel."""

import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle

from funcshard.launcher.pickling import pack
from funcshard.notebook import engine
from funcshard.notebook.cluster import Cluster
from funcshard.notebook.output import Output
from funcshard.notebook.tracebacks import CellError, CellInterrupt, Failure, explain, name_ranks

RESTART = "The ranks have ended, and their variables are gone. Run fs.start_ranks again."
WAIT = "Let the ranks finish that cell, or call `ranks.close()` and then fs.start_ranks."

_PATIENCE = 5.0
"""After how many seconds the user is told of ranks that have not stopped."""

_INTERRUPTED = (
    "KeyboardInterrupt: the ranks have stopped, and keep their variables. "
    "If a step was under way, `state = state.latest()` picks up its result."
)


class Job:
    """A function that all ranks run."""

    def __init__(self, cluster: Cluster, function: Callable[[], Any]) -> None:
        self._cluster, self._pickled = cluster, pack(function)[0]
        self._inbox: queue.SimpleQueue[tuple[int, dict[str, Any]]] = queue.SimpleQueue()
        self._output = Output()
        self._results: list[Any] = []
        self._failures: dict[int, Failure] = {}
        self._started: set[int] = set()
        self._to_interrupt: set[int] = set()
        self._interrupts = 0

    def busy(self) -> list[int]:
        return [rank for rank, result in enumerate(self._results) if not result.done()]

    def run(self) -> Any:
        """Show the output as it comes. Returns rank 0's result, or raises for all ranks."""
        with self._forwarding_interrupts():
            self._results = self._cluster.submit(
                lambda *item: self._inbox.put(item), engine.perform, self._pickled
            )
            try:
                self._follow()
            finally:
                self._output.finish()
        stops = {r for r, f in self._failures.items() if f.summary.startswith("KeyboardInterrupt")}
        if any(not self._failures[rank].echo for rank in self._failures.keys() - stops):
            raise CellError(explain(self._failures))
        if stops or self._interrupts:
            raise CellInterrupt(_INTERRUPTED)
        if self._failures:
            raise CellError(explain(self._failures))
        results = [result.get() for result in self._results]
        return cloudpickle.loads(results[0])

    def _follow(self) -> None:
        deadline = None
        while not (all(r.wait_for_output(0) for r in self._results) and self._inbox.empty()):
            with suppress(queue.Empty):
                self._receive(*self._inbox.get(timeout=0.02))
            if self._inbox.empty() and (death := self._cluster.death()):
                self._abandon(death)
            # A signal that came before a rank had started would be lost.
            for rank in self._to_interrupt & self._started:
                self._to_interrupt.remove(rank)
                self._cluster.interrupt(rank)
            if self._interrupts > 1:
                raise CellInterrupt(f"KeyboardInterrupt: no longer waiting. {WAIT}")
            if deadline is None and (self._failures or self._interrupts):
                deadline = time.monotonic() + _PATIENCE
            if deadline is not None and time.monotonic() > deadline:
                deadline = float("inf")
                self._report_delay()

    def _receive(self, rank: int, message: dict[str, Any]) -> None:
        kind, content = message["msg_type"], message["content"]
        news = content.get("data", {}).get(engine.NEWS)
        if news is None:
            self._output.show(rank, kind, content)
        elif "started" in news:
            self._started.add(rank)
        elif "failure" in news:
            self._failures[rank] = Failure(*news["failure"])
        else:
            time.sleep(0.5)  # A dying process closes its pipes before it can be seen to have died.
            self._abandon(self._cluster.death() or news["lost"])

    def _abandon(self, reason: str) -> None:
        self._cluster.close()
        raise CellError(f"{reason}\n{RESTART}")

    def _report_delay(self) -> None:
        if running := [rank for rank in self.busy() if rank not in self._failures]:
            if not self._interrupts:
                print(explain(self._failures), file=sys.stderr)
            then = "again to stop waiting" if self._interrupts else "to stop the cell"
            print(f"Waiting for {name_ranks(running)}. Interrupt {then}.", file=sys.stderr)

    @contextmanager
    def _forwarding_interrupts(self) -> Iterator[None]:
        """An exception at any point of `_follow` could drop a message, so none is raised."""

        def forward(*_: object) -> None:
            self._interrupts += 1
            self._to_interrupt.update(range(self._cluster.size))

        if threading.current_thread() is not threading.main_thread():  # Such as a widget's.
            yield
            return
        previous = signal.signal(signal.SIGINT, forward)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
