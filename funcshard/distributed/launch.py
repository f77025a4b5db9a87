"""Starting ranks on this machine, as torchrun would, but from a function."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from funcshard.distributed.session import RankTraceback
from funcshard.distributed.world import world_size
from funcshard.functional.messages import check_count

T = TypeVar("T")

_GRACE = 5.0
"""After one rank fails, how many seconds the others get to end by themselves."""


def launch(fn: Callable[..., T], *args: Any, nprocs: int) -> list[T]:
    """Run `fn(*args)` on `nprocs` local ranks, and return their results in rank order.

    Each rank is a new process that is sent `fn` by value, so closures and functions from a
    notebook work, and a script needs no `__main__` guard. If a rank raises, all are stopped and
    its exception is raised here, with its traceback as the cause.
    """
    with Ranks(nprocs) as ranks:
        return ranks.run(fn, *args)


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
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._idle = False
        for rank in range(nprocs):
            ours, theirs = Pipe()
            with theirs:
                start = f"from funcshard.distributed.worker import main; main({theirs.fileno()})"
                process = subprocess.Popen(
                    [sys.executable, "-u", "-c", start],
                    env=environment(rank, nprocs, port),
                    stdin=subprocess.PIPE,  # Never written: the rank ends when it closes.
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C comes here alone, and then ends the ranks.
                )
            self._processes.append(process)
            self._connections.append(ours)

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        job = cloudpickle.dumps((fn, args))
        self._idle = False
        for connection in self._connections:
            with suppress(OSError):  # A rank that is gone is reported below.
                connection.send_bytes(job)
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        results: dict[int, T] = {}
        failures: list[BaseException] = []
        deadline = None
        while waiting:
            ready = wait(list(waiting), None if deadline is None else deadline - time.monotonic())
            if not ready:
                break
            for connection in filter(ready.__contains__, list(waiting)):
                rank = waiting.pop(connection)
                try:
                    result, trace = cloudpickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    code = self._processes[rank].wait()
                    failures.insert(0, RuntimeError(f"rank {rank} died with exit code {code}."))
                    continue
                if trace is None:
                    results[rank] = result
                else:
                    result.__cause__ = RankTraceback(f"on rank {rank}\n{trace}")
                    failures.append(result)
            if failures and deadline is None:
                deadline = time.monotonic() + _GRACE
        self._idle = not waiting
        if failures:
            raise failures[0]
        return [results[rank] for rank in sorted(results)]

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        deadline = time.monotonic() + (_GRACE if self._idle else 0)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):  # Lets exit handlers flush their files.
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.communicate()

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
