"""A live rank: it runs the kernel's jobs in an IPython shell, and ends each with the others."""

import faulthandler
import linecache
import math
import os
import signal
from contextlib import suppress
from typing import Any

import cloudpickle
import optree
import torch
from IPython import get_ipython

from funcshard.distributed.world import connect, local_gpu, rank, wait_for_others
from funcshard.launcher.pickling import unpack
from funcshard.launcher.worker import open_connection
from funcshard.notebook import tracebacks
from funcshard.notebook.shell import outbox, report, start_shell
from funcshard.runtime.tracebacks import SWITCH
from funcshard.state.state import State
from funcshard.step.evaluate import gather

_END = "the end of the cell"

_kernels_filtering = os.environ.get(SWITCH)


def main(descriptor: int) -> None:
    connection = open_connection(descriptor)
    faulthandler.enable(all_threads=False)
    if torch.cuda.is_available():
        torch.cuda.set_device(local_gpu())
    connect()  # Later, a rank that failed before `fs.init` would leave the others waiting there.
    start_shell(connection)
    report("done")
    with suppress(EOFError, ConnectionError):  # The kernel has closed the connection.
        while True:
            outbox.put(("done", _perform(connection.recv_bytes())))


def _perform(job: bytes) -> bytes:
    """Run a pickled function, and wait for the other ranks. Rank 0 returns the pickled result."""
    result = b""
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            report("started")
            (function, args, filtering), _ = unpack(job)
            _follow_switch(filtering)
            value = function(*args)
            result = cloudpickle.dumps(value) if rank() == 0 else b""
        finally:  # Only the user's code is interrupted, so that all ranks get to the end.
            signal.signal(signal.SIGINT, lambda *_: None)
    except BaseException as error:
        signal.signal(signal.SIGINT, lambda *_: None)  # The signal may have come in `finally`.
        report("failed", tracebacks.describe(error))  # At once, since another rank may be stuck.
        with suppress(BaseException), connect().collective_call(_END, math.inf):
            raise  # Ranks that wait in a step hear of it, and raise too.
    while True:
        with suppress(KeyboardInterrupt):  # It was relayed from another rank.
            wait_for_others(_END)
            break
    if (channel := connect().channel) is not None and channel.lost:
        report("lost", channel.lost)
    return result


def _follow_switch(filtering: str | None) -> None:
    """Copy the kernel's setting only when it changes, so that one from a `%%px` cell lasts."""
    global _kernels_filtering
    if filtering != _kernels_filtering:
        _kernels_filtering, os.environ[SWITCH] = filtering, filtering or "on"


def run_cell(code: str, number: int) -> None:
    """Tracebacks call the cell by the `number` that it has in the notebook."""
    shell, name = get_ipython(), f"<cell {number}>"
    while name in linecache.cache:  # One cell may hold several `%px` lines.
        name = f"{name[:-1]}+>"
    shell.compile.get_code_name = lambda *_: name
    shell.run_cell(code, store_history=True).raise_error()


def evaluate(expression: str) -> Any:
    """Tensors go to the host one by one, so that a GPU never holds more than one full leaf."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        full = gather(leaf)
        return full.cpu() if rank() == 0 else None

    value = get_ipython().ev(expression)
    return optree.tree_map(fetch, value, is_leaf=lambda node: isinstance(node, State))


def assign(variables: dict[str, Any]) -> None:
    get_ipython().push(variables)
