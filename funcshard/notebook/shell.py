"""The IPython shell of a live rank, which sends what it prints and displays to the kernel."""

import os
import queue
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from itertools import groupby
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from funcshard.launcher.processes import STREAMS, send

outbox: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()
"""A thread sends these, so that Ctrl-C tears no message and an idle kernel blocks no rank."""


def start_shell(connection: Connection) -> None:
    threading.Thread(target=_send_outbox, args=[connection], daemon=True).start()
    for name in STREAMS:
        _capture(name, connection)
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, cache_size=0)  # `Out` would keep old states.
    shell.display_pub.publish = shell.displayhook.write_format_data = _display
    shell.display_pub.clear_output = lambda wait=False: report("clear", wait)
    shell.ask_exit = sys.exit
    shell.loop_runner = _run_async
    # The kernel shows one traceback for all ranks, and inline figures need no GUI event loop.
    shell.showtraceback = shell.showsyntaxerror = shell.enable_gui = lambda *args, **kwargs: None


def report(kind: str, value: object = None) -> None:
    outbox.put((kind, cloudpickle.dumps(value)))


def _run_async(cell: Coroutine[Any, Any, Any]) -> Any:
    """IPython would leave an interrupted cell in the loop, to go on during the next that awaits."""
    loop = get_asyncio_loop()
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    finally:
        if task.cancel():
            loop.run_until_complete(task)


def _display(data: dict[str, Any], metadata: dict[str, Any] | None = None, **options: Any) -> None:
    report("display", {"data": data, "metadata": metadata, **options})


def _send_outbox(connection: Connection) -> None:
    with suppress(OSError):  # The kernel has gone.
        while True:
            batch = [outbox.get()]
            time.sleep(0.02)  # Jupyter drops text that comes in too many messages.
            batch += [outbox.get() for _ in range(outbox.qsize())]
            for kind, messages in groupby(batch, key=lambda message: message[0]):
                payloads = [payload for _, payload in messages]
                for payload in [b"".join(payloads)] if kind in STREAMS else payloads:
                    send(connection, kind, payload)


def _capture(name: str, connection: Connection) -> None:
    """Send a stream's text in order with the displays, which the stream's own pipe would not."""
    stream = getattr(sys, name)

    def write(text: str) -> int:
        if connection.closed:  # This is a fork, such as a data loader's worker.
            return type(stream).write(stream, text)
        outbox.put((name, str.encode(text, errors="backslashreplace")))
        return len(text)

    stream.write = write
