"""The main loop of a rank that `launch` started."""

import os
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from funcshard.distributed.ending import finishing
from funcshard.distributed.world import rank, wait_for_others


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # A forked data loader that held this open would hide the rank's death from the launcher.
    os.register_at_fork(after_in_child=connection.close)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    while True:
        try:
            job = connection.recv_bytes()
        except (EOFError, ConnectionError):
            return
        connection.send_bytes(_outcome(job))
        wait_for_others()


def _outcome(job: bytes) -> bytes:
    """`(result, None)`, or `(exception, traceback)`."""
    try:
        fn, args = cloudpickle.loads(job)
        with finishing():
            return cloudpickle.dumps((fn(*args), None))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            if isinstance(error, Exception):
                cloudpickle.loads(outcome := cloudpickle.dumps((error, trace)))
                return outcome
        except Exception:  # Not every exception survives pickling.
            pass
        return cloudpickle.dumps((RuntimeError(f"rank {rank()} failed with {error!r}"), trace))


def _end_with_launcher() -> None:
    """Standard input closes when the launcher ends, even by `kill -9`."""
    os.read(0, 1)
    os._exit(1)
