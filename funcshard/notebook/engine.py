"""A live rank: an ipyparallel engine that has joined the others and ends each cell with them."""

import faulthandler
import linecache
import math
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import optree
import torch
from ipyparallel.engine.app import IPEngine
from IPython import get_ipython
from IPython.display import publish_display_data

from funcshard.launcher.pickling import unpack
from funcshard.notebook import tracebacks
from funcshard.notebook.hub import end_with_kernel
from funcshard.parallel.world import connect, local_gpu, rank, wait_for_others
from funcshard.runtime.finalizers import finishing
from funcshard.state.state import State
from funcshard.step.evaluate import gather

NEWS = "application/vnd.funcshard+json"
"""The type of the displays in which a rank tells the kernel how its job is going."""

_END = "the end of the cell"
_interruptible = False


def main(kernel: int, folder: str) -> None:
    end_with_kernel(kernel, folder)
    faulthandler.enable(os.dup(2), all_threads=False)  # To the log, which outlasts a crash.
    if torch.cuda.is_available():
        torch.cuda.set_device(local_gpu())
    connect()  # Later, a rank that failed before `fs.init` would leave the others waiting there.
    IPEngine.launch_instance(
        [
            f"--profile-dir={folder}",
            f"--IPEngine.id={rank()}",
            "--IPEngine.enable_nanny=False",  # The kernel signals and watches its ranks itself.
            "--IPEngine.max_heartbeat_misses=0",
            "--InteractiveShell.cache_size=0",  # `Out` would keep old states on the GPU.
            "--HistoryManager.enabled=False",
            "--log-level=ERROR",
        ]
    )


def prepare() -> None:
    """Take interrupts and tracebacks over from IPython."""
    shell = get_ipython()
    shell.kernel.pre_handler_hook = shell.kernel.post_handler_hook = lambda: None
    shell.showtraceback = shell.showsyntaxerror = lambda *args, **kwargs: None


def _interrupt(*_: object) -> None:
    """Only the user's code is interrupted. The ranks must always get to the end of the cell."""
    if _interruptible:
        raise KeyboardInterrupt


def perform(job: bytes) -> bytes | None:
    """Run a pickled function, and wait for the other ranks. Rank 0 returns the pickled result."""
    global _interruptible
    signal.signal(signal.SIGINT, _interrupt)  # As in a kernel, a user's handler lasts one cell.
    result = None
    try:
        try:
            _interruptible = True
            _tell(started=True)
            function: Callable[[], Any] = unpack(job)[0]
            value = function()
            result = cloudpickle.dumps(value) if rank() == 0 else None
        finally:
            _interruptible = False
    except BaseException as error:
        _interruptible = False
        _tell(failure=tracebacks.describe(error))  # At once, since another rank may be stuck.
        with suppress(BaseException), connect().collective_call(_END, math.inf):
            raise  # Ranks that wait in a step hear of it, and raise too.
    while True:
        with suppress(KeyboardInterrupt):  # That of another rank.
            wait_for_others(_END)
            break
    channel = connect().channel
    if channel is not None and channel.lost:
        _tell(lost=channel.lost)
    return result


def _tell(**news: Any) -> None:
    publish_display_data({NEWS: news})


def run_cell(code: str, number: int) -> None:
    """Tracebacks call the cell by the `number` that it has in the notebook."""
    shell, name = get_ipython(), f"<cell {number}>"
    while name in linecache.cache:  # One cell may hold several `%px` lines.
        name = f"{name[:-1]}+>"
    shell.compile.get_code_name = lambda *_: name
    shell.run_cell(code, store_history=True).raise_error()


def evaluate(expression: str) -> Any:
    """Tensors go to the host one by one, so that a GPU never holds more than one whole leaf."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        full = gather(leaf)
        return full.cpu() if rank() == 0 else None

    value = get_ipython().ev(expression)
    return optree.tree_map(fetch, value, is_leaf=lambda node: isinstance(node, State))


def finish() -> None:
    with finishing():
        pass


def assign(variables: dict[str, Any]) -> None:
    get_ipython().push(variables)
