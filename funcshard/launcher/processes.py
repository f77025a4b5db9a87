"""The processes behind `launch`: their output, and making sure that none outlives it."""

import codecs
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

_LAST_WORDS = 2
"""Seconds from SIGTERM to SIGKILL, in which `multiprocessing` unlinks its shared memory."""

# Its input closes when the launcher ends, even by `kill -9`. A thread in each rank would not do,
# since a rank may be stopped, or stuck with the GIL.
_SWEEPER = f"""
read _
kill -s TERM -- "$@"
kill -s CONT -- "$@"
sleep {_LAST_WORDS}
kill -s KILL -- "$@"
"""


class Relay:
    """Copies a rank's output to `sys.stdout` or `sys.stderr`."""

    def __init__(self, pipe: IO[bytes], name: str) -> None:
        self.pipe, self._name = pipe, name
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def fileno(self) -> int:
        return self.pipe.fileno()

    def copy(self) -> None:
        """Call this when the pipe is readable. One read takes all that a pipe can hold."""
        if not (data := os.read(self.fileno(), 1 << 20)):
            self.pipe.close()
        print(self._decoder.decode(data), end="", file=getattr(sys, self._name), flush=True)


class Worker:
    """A rank's process. It leads a process group, which its own children join."""

    def __init__(self, environment: dict[str, str]) -> None:
        # A terminal or a file is inherited. A notebook's cell is only an object in this process.
        streams = {
            name: None if getattr(sys, name) is getattr(sys, f"__{name}__") else subprocess.PIPE
            for name in ("stdout", "stderr")
        }
        self.connection, theirs = Pipe()
        with theirs:
            start = f"from funcshard.launcher.worker import main; main({theirs.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", start],
                env=environment | ({"PYTHONIOENCODING": "utf-8"} if any(streams.values()) else {}),
                stdin=subprocess.DEVNULL,
                stdout=streams["stdout"],
                stderr=streams["stderr"],
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C comes to the launcher, which ends the ranks.
            )
        self.relays = [Relay(getattr(self.process, n), n) for n in streams if streams[n]]
        self._gone = False

    def signal(self, number: int) -> bool:
        """Signal the rank and its children. Returns whether there were any."""
        self.process.poll()
        try:
            if not self._gone:  # After that, the number may be another's.
                os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS raises the second for zombies.
            self._gone = True
        return not self._gone

    def cause_of_death(self) -> str:
        code = self.process.wait()
        self.signal(signal.SIGTERM)  # A child that shares its sockets would hide its death.
        if code == -signal.SIGKILL:
            return "was killed by SIGKILL, which most often means that the host ran out of memory"
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"died with exit code {code}"


def start_sweeper(workers: Sequence[Worker]) -> subprocess.Popen[bytes]:
    """A process that ends `workers` if this one dies."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _SWEEPER, "funcshard", *(str(-w.process.pid) for w in workers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def listen(
    workers: Sequence[Worker], connections: Sequence[Connection], timeout: float | None
) -> list[Connection]:
    """Wait for output or a message, and relay the output. Returns where there is a message."""
    relays = [relay for worker in workers for relay in worker.relays if not relay.pipe.closed]
    sources: list[Any] = [*connections, *relays]
    ready = wait(sources, timeout)
    for relay in filter(ready.__contains__, relays):
        relay.copy()
    return [connection for connection in connections if connection in ready]


def end(workers: Sequence[Worker], grace: float) -> None:
    """Give the ranks `grace` seconds to end by themselves. Then end them, and their children."""
    for worker in workers:
        worker.connection.close()
    deadline = time.monotonic() + grace
    while time.monotonic() < deadline and any(w.process.poll() is None for w in workers):
        listen(workers, [], 0.02)
    for worker in workers:
        worker.signal(signal.SIGTERM)
        worker.signal(signal.SIGCONT)
    deadline = time.monotonic() + _LAST_WORDS
    while time.monotonic() < deadline and any(worker.signal(0) for worker in workers):
        time.sleep(0.02)
    for worker in workers:
        worker.signal(signal.SIGKILL)
        worker.process.wait()
    listen(workers, [], 0)
    for relay in (relay for worker in workers for relay in worker.relays):
        relay.pipe.close()
