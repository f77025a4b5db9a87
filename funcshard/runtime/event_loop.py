"""Ctrl-C while funcshard keeps an event loop waiting, as in a cell with top-level `await`."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def cancellable() -> Iterator[None]:
    """Ctrl-C ends this block in a coroutine too.

    There, the handler of Jupyter or `asyncio.run` only asks the loop to cancel the task, and the
    loop does not run until the block has ended. So the block gets a `KeyboardInterrupt`. It leaves
    as a `CancelledError`, since a task that raises `KeyboardInterrupt` stops the whole loop.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or handler is signal.default_int_handler or not _in_main_loop():
        yield
        return
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    except KeyboardInterrupt as error:
        handler(signal.SIGINT, None)
        raise asyncio.CancelledError(*error.args) from None
    finally:
        signal.signal(signal.SIGINT, handler)


def _in_main_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return threading.current_thread() is threading.main_thread()
