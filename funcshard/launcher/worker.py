"""The main loop of a rank that `launch` started."""

import os
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from funcshard.checkpoint.background import finish_alone
from funcshard.distributed.world import rank, wait_for_others
from funcshard.launcher.pickling import Definitions, Outcome, pack_outcome, unpack, unpack_outcome
from funcshard.launcher.processes import send
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.tracebacks import format_error


def open_connection(descriptor: int) -> Connection:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # A forked data loader that held this open would hide the rank's death from the launcher.
    os.register_at_fork(after_in_child=connection.close)
    return connection


def main(descriptor: int) -> None:
    connection = open_connection(descriptor)
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in streams:  # Whole lines, so that those of two ranks do not mix.
        stream.reconfigure(line_buffering=True, write_through=False)
    with suppress(EOFError, ConnectionError):  # The launcher has closed the connection.
        while True:
            outcome = _run(connection.recv_bytes())
            for stream in streams:
                with suppress(OSError, ValueError):  # The function may have closed it.
                    stream.flush()
            send(connection, "done", outcome)
            wait_for_others()


def _run(job: bytes) -> bytes:
    definitions: Definitions = ()
    try:
        (fn, args), definitions = unpack(job)
        try:
            return _returned(interruptible(fn, *args), definitions)
        finally:  # After an error too, since the launcher is about to end the process.
            finish_alone()
    except BaseException as error:
        return _raised(error, definitions)


def _returned(result: object, definitions: Definitions) -> bytes:
    try:
        return pack_outcome(Outcome(result, None, time.monotonic()), definitions)
    except Exception as error:
        raise TypeError(
            f"fs.launch cannot send back what rank {rank()} returned. Return plain values, "
            f"tensors or modules. The cause: {error}"
        ) from error


def _raised(error: BaseException, definitions: Definitions) -> bytes:
    outcome = Outcome(error, format_error(error), time.monotonic())
    if isinstance(error, Exception):
        with suppress(Exception):  # Not every exception survives pickling.
            unpack_outcome(packed := pack_outcome(outcome, definitions), definitions)
            return packed
    stand_in = RuntimeError(f"rank {rank()} failed with {error!r}")
    return pack_outcome(outcome._replace(value=stand_in), definitions)
