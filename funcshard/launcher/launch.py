"""Starting ranks on this machine, as torchrun would, but from a function."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch

from funcshard.distributed.job.network import ON_THE_LOOPBACK, host_store
from funcshard.distributed.relay import RankTraceback
from funcshard.distributed.world import world_size
from funcshard.launcher.pickling import Definitions, Outcome, pack_job, unpack_outcome
from funcshard.launcher.processes import KILL_DELAY, Worker, start_monitor
from funcshard.runtime.event_loop import cancellable
from funcshard.runtime.interrupts import uninterrupted
from funcshard.runtime.messages import check_count
from funcshard.runtime.tracebacks import filtered

T = TypeVar("T")

Handler = Callable[[int, str, Any], None]
"""Takes a rank, a kind of message and its content: text for a stream or "died", or else bytes."""

_GRACE = 5.0
"""After one rank fails, how many seconds the others get to end by themselves."""


@filtered
def launch(fn: Callable[..., T], *args: Any, nprocs: int) -> list[T]:
    """Run `fn(*args)` on `nprocs` local ranks, and return their results in rank order.

    Each rank is a new process that is sent `fn` by value, so closures and functions from a
    notebook work, and a script needs no `__main__` guard. What the ranks print appears here as it
    happens. If a rank raises, all are stopped and its exception is raised here, with its traceback
    as the cause. However this call ends, the ranks and their child processes end with it.
    """
    job = pack_job(fn, args)  # First, so that a mistake costs no start-up.
    with cancellable(), closing(Ranks(nprocs)) as ranks:
        return ranks.run_packed(*job)


def _print(rank: int, stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)


class Ranks:
    """Local rank processes that run one job after another, in `main` of `module`."""

    def __init__(
        self, nprocs: int, module: str = "funcshard.launcher.worker", capture: bool = False
    ) -> None:
        check_count("nprocs", nprocs)
        if world_size() > 1:
            raise RuntimeError(
                "This process is already one of several ranks, so it cannot launch more. "
                "Call the function directly, or start the script with plain `python`. If the tasks "
                "of srun or mpirun are independent, set WORLD_SIZE=1."
            )
        self._store = host_store()
        self.workers: list[Worker] = []
        self.busy = set(range(nprocs))
        """The ranks that are starting up, or have not finished the last job."""
        self.closed = False
        self._monitor: subprocess.Popen[bytes] | None = None
        try:
            with uninterrupted():
                for rank in range(nprocs):
                    variables = environment(rank, nprocs, self._store.port)
                    self.workers.append(Worker(variables, module, capture))
                self._monitor = start_monitor(self.workers)
        except BaseException:
            self.close()
            raise

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        return self.run_packed(*pack_job(fn, args))

    def send(self, job: bytes) -> None:
        self.busy.update(range(len(self.workers)))
        for worker in self.workers:
            with suppress(OSError):  # A rank that is gone is reported when its answer is due.
                worker.connection.send_bytes(job)

    def run_packed(self, job: bytes, definitions: Definitions) -> list[Any]:
        self.send(job)
        outcomes: dict[int, Outcome] = {}

        def receive(rank: int, kind: str, content: Any) -> None:
            if kind == "died":
                outcomes[rank] = Outcome(RuntimeError(content), "", -math.inf)
            elif kind == "done":
                outcome = outcomes[rank] = unpack_outcome(content, definitions)
                if outcome.trace is not None:
                    outcome.value.__cause__ = RankTraceback(f"on rank {rank}\n{outcome.trace}")
            else:
                _print(rank, kind, content)

        while self.busy and all(outcome.trace is None for outcome in outcomes.values()):
            self._listen(None, receive)
        self.wait(_GRACE, receive)
        if failures := [outcome for outcome in outcomes.values() if outcome.trace is not None]:
            raise min(failures, key=lambda outcome: outcome.time).value  # The first is the cause.
        return [outcomes[rank].value for rank in sorted(outcomes)]

    def wait(self, seconds: float, handle: Handler) -> None:
        """Handle messages until all ranks are done, but for no longer than `seconds`."""
        deadline = time.monotonic() + seconds
        while self.busy and (left := deadline - time.monotonic()) > 0:
            self._listen(left, handle)
        self._listen(0, handle)

    def _listen(self, timeout: float | None, handle: Handler) -> None:
        sources = {pipe: worker for worker in self.workers for pipe in worker.pipes}
        sources |= {w.connection: w for w in self.workers if w.rank in self.busy}
        ready = wait([source for source in sources if not source.closed], timeout)
        for source in filter(ready.__contains__, sources):  # Output goes before a result.
            kind, content = sources[source].read(source)
            if kind in ("done", "died"):
                self.busy.remove(sources[source].rank)
            handle(sources[source].rank, kind, content)

    def death(self) -> str | None:
        return next((w.death() for w in self.workers if w.process.poll() is not None), None)

    def close(self, handle: Handler = _print) -> None:
        """End the ranks and their children. Idle ranks get time to run their exit handlers."""
        with uninterrupted():
            self.closed, workers = True, self.workers
            for worker in workers:
                worker.connection.close()
            deadline = time.monotonic() + (0 if self.busy else _GRACE)
            while time.monotonic() < deadline and any(w.process.poll() is None for w in workers):
                self._listen(0.02, handle)
            for worker in workers:
                worker.signal(signal.SIGTERM)
                worker.signal(signal.SIGCONT)
            deadline = time.monotonic() + KILL_DELAY
            while time.monotonic() < deadline and any(worker.signal(0) for worker in workers):
                time.sleep(0.02)
            for worker in workers:
                worker.signal(signal.SIGKILL)
                worker.process.wait()
            self._listen(0, handle)
            for pipe in (pipe for worker in workers for pipe in worker.pipes):
                pipe.close()
            if self._monitor is not None:
                with self._monitor:
                    self._monitor.kill()


def environment(rank: int, nprocs: int, port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": max(torch.get_num_threads() // nprocs, 1), **ON_THE_LOOPBACK}
    settings = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": nprocs,
        "LOCAL_WORLD_SIZE": nprocs,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # The launcher hosts the store, and not rank 0.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    return {name: str(value) for name, value in {**defaults, **os.environ, **settings}.items()}
