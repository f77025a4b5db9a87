"""A rank's process: its messages, and making sure that it does not outlive the launcher."""

import codecs
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

STREAMS = ("stdout", "stderr")

KILL_DELAY = 2
"""Seconds from SIGTERM to SIGKILL, in which `multiprocessing` unlinks its shared memory."""

# Its input closes when the launcher ends, even by `kill -9`. A thread in each rank would not do,
# since a rank may be stopped, or stuck with the GIL.
_MONITOR = f"""
read _
kill -s TERM -- "$@"
kill -s CONT -- "$@"
sleep {KILL_DELAY}
kill -s KILL -- "$@"
"""


def send(connection: Connection, kind: str, payload: bytes) -> None:
    """On a rank: send a message to the launcher."""
    connection.send(kind)
    connection.send_bytes(payload)


class Worker:
    """A rank's process, which runs `main` of `module`. Its children join its process group."""

    def __init__(self, environment: dict[str, str], module: str, capture: bool) -> None:
        self.rank = int(environment["RANK"])
        # A terminal or a file is inherited. A notebook's cell is only an object in this process.
        piped = [n for n in STREAMS if capture or getattr(sys, n) is not getattr(sys, f"__{n}__")]
        self.connection, theirs = Pipe()
        # Collecting garbage among torch's modules would take a quarter of a short rank's time.
        load = f"import gc; gc.disable(); from {module} import main; gc.freeze(); gc.enable()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"{load}; main({theirs.fileno()})"],
                env=environment | ({"PYTHONIOENCODING": "utf-8"} if piped else {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if "stdout" in piped else None,
                stderr=subprocess.PIPE if "stderr" in piped else None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C comes to the launcher alone.
            )
        self.pipes = {getattr(self.process, name): name for name in piped}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in piped}
        self._gone = False

    def read(self, source: Any) -> tuple[str, Any]:
        """The next message from one of the pipes or the connection, once that is readable."""
        if source is self.connection:
            try:
                kind, data = source.recv(), source.recv_bytes()
            except (EOFError, OSError):
                return "died", self.death()
        else:  # One read takes all that a pipe can hold.
            kind, data = self.pipes[source], os.read(source.fileno(), 1 << 20)
            if not data:
                source.close()
        return kind, self._decoders[kind].decode(data) if kind in STREAMS else data

    def signal(self, number: int) -> bool:
        """Signal the rank and its children. Returns whether there were any."""
        self.process.poll()
        try:
            if not self._gone:  # Once the group is gone, its id may be reused.
                os.killpg(self.process.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS raises the second for zombies.
            self._gone = True
        return not self._gone

    def death(self) -> str:
        """Wait for the process to end, and say how it did."""
        code = self.process.wait()
        self.signal(signal.SIGTERM)  # A child that shares its sockets would hide its death.
        if code == -signal.SIGKILL:
            cause = "most often means that the host ran out of memory"
            return f"rank {self.rank} was killed by SIGKILL, which {cause}."
        if code < 0:
            return f"rank {self.rank} was killed by signal {-code} ({signal.strsignal(-code)})."
        return f"rank {self.rank} died with exit code {code}."


def start_monitor(workers: Sequence[Worker]) -> subprocess.Popen[bytes]:
    """A process that ends `workers` if this one dies."""
    monitor = subprocess.Popen(
        ["/bin/sh", "-c", _MONITOR, "funcshard", *(str(-w.process.pid) for w in workers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert monitor.stdin is not None
    os.register_at_fork(after_in_child=monitor.stdin.close)  # A fork may outlive this process.
    return monitor
