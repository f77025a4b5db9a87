"""Starting ranks on this machine, as torchrun would, but from a function."""

import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from funcshard.functional.messages import check_count
from funcshard.launcher.pickling import Definitions, Outcome, pack_job, unpack_outcome
from funcshard.launcher.processes import Worker, end, listen, start_sweeper
from funcshard.parallel.coordinator import RankTraceback
from funcshard.parallel.world import world_size
from funcshard.runtime.interrupts import uninterrupted

T = TypeVar("T")

_GRACE = 5.0
"""After one rank fails, how many seconds the others get to end by themselves."""


def launch(fn: Callable[..., T], *args: Any, nprocs: int) -> list[T]:
    """Run `fn(*args)` on `nprocs` local ranks, and return their results in rank order.

    Each rank is a new process that is sent `fn` by value, so closures and functions from a
    notebook work, and a script needs no `__main__` guard. What the ranks print appears here as it
    happens. If a rank raises, all are stopped and its exception is raised here, with its traceback
    as the cause. However this call ends, the ranks and their child processes end with it.
    """
    job = pack_job(fn, args)  # First, so that a mistake costs no start-up.
    with Ranks(nprocs) as ranks:
        return ranks.run_packed(*job)


class Ranks:
    """Local rank processes that run one function after another."""

    def __init__(self, nprocs: int) -> None:
        check_count("nprocs", nprocs)
        if world_size() > 1:
            raise RuntimeError(
                "This process is already one of several ranks, so it cannot launch more. "
                "Call the function directly, or start the script with plain `python`."
            )
        self._store = host_store()
        port = self._store.port
        self._workers: list[Worker] = []
        self._sweeper: subprocess.Popen[bytes] | None = None
        self._idle = False
        try:
            with uninterrupted():
                for rank in range(nprocs):
                    self._workers.append(Worker(environment(rank, nprocs, port)))
                self._sweeper = start_sweeper(self._workers)
        except BaseException:
            self.close()
            raise

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        return self.run_packed(*pack_job(fn, args))

    def run_packed(self, job: bytes, definitions: Definitions) -> list[Any]:
        self._idle = False
        for worker in self._workers:
            with suppress(OSError):  # A rank that is gone is reported below.
                worker.connection.send_bytes(job)
        waiting = {worker.connection: rank for rank, worker in enumerate(self._workers)}
        outcomes: dict[int, Outcome] = {}
        deadline = None
        while waiting and (deadline is None or time.monotonic() < deadline):
            patience = None if deadline is None else deadline - time.monotonic()
            for connection in listen(self._workers, list(waiting), patience):
                rank = waiting.pop(connection)
                outcomes[rank] = self._receive(rank, definitions)
                if outcomes[rank].trace is not None and deadline is None:
                    deadline = time.monotonic() + _GRACE
        listen(self._workers, [], 0)
        self._idle = not waiting
        if failures := [outcome for outcome in outcomes.values() if outcome.trace is not None]:
            raise min(failures, key=lambda outcome: outcome.time).value  # The rest follow from it.
        return [outcomes[rank].value for rank in sorted(outcomes)]

    def _receive(self, rank: int, definitions: Definitions) -> Outcome:
        worker = self._workers[rank]
        try:
            packed = worker.connection.recv_bytes()
        except (EOFError, OSError):
            return Outcome(RuntimeError(f"rank {rank} {worker.cause_of_death()}."), "", -math.inf)
        outcome = unpack_outcome(packed, definitions)
        if outcome.trace is not None:
            outcome.value.__cause__ = RankTraceback(f"on rank {rank}\n{outcome.trace}")
        return outcome

    def close(self) -> None:
        with uninterrupted():
            end(self._workers, _GRACE if self._idle else 0)  # Lets exit handlers flush their files.
            if self._sweeper is not None:
                with self._sweeper:
                    self._sweeper.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def host_store() -> dist.TCPStore:
    """Where local ranks meet. Keep it for as long as they run."""
    listener = socket.create_server(("127.0.0.1", 0))  # By itself a store listens everywhere.
    return dist.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def environment(rank: int, nprocs: int, port: int) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": max(torch.get_num_threads() // nprocs, 1),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
    }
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
