"""The processes behind live ranks: starting them, reaching them, and ending them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ipyparallel

from funcshard.launcher.launch import environment, host_store
from funcshard.notebook import engine, hub
from funcshard.parallel.world import TIMEOUT

Listener = Callable[[int, dict[str, Any]], None]
"""Is given a rank and one of its messages, on another thread."""


class Client(ipyparallel.Client):
    """Hears all of a job's messages in order. The stock client streams them from too late on."""

    listener: Callable[[dict[str, Any]], None]

    def send_apply_request(self, *args: Any, **kwargs: Any) -> Any:
        def listen(future: Any) -> None:
            future.iopub_callbacks.append(self.listener)

        return super().send_apply_request(*args, **kwargs | {"message_future_hook": listen})

    def activate(self, *args: Any, **kwargs: Any) -> None:
        """Leave `%%px` to `start_ranks`."""


class Cluster:
    """A hub and the ranks, in a process group of their own that the kernel's Ctrl-C misses."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.closed = False
        self._folder = Path(tempfile.mkdtemp(prefix="funcshard-"))
        self._store: object = None
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._client: Client | None = None
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._store = store = host_store()
        environments = [environment(rank, self.size, store.port) for rank in range(self.size)]
        self._spawn("the hub", ["-P", hub.__file__], environments[0])
        self._wait_until(lambda: self._address("engine") and self._address("client"))
        start = f"import sys, {engine.__name__} as e; e.main(int(sys.argv[1]), sys.argv[2])"
        for rank, variables in enumerate(environments):
            self._spawn(f"rank {rank}", ["-c", start], variables)
        self._client = client = Client(self._address("client"), ipython_dir=str(self._folder))
        self._wait_until(lambda: len(client.ids) == self.size)
        results = self.submit(lambda rank, message: None, engine.prepare)
        self._wait_until(lambda: all(result.done() for result in results))
        for result in results:
            result.get()

    def _spawn(self, name: str, arguments: list[str], variables: dict[str, str]) -> None:
        with (self._folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, *arguments, str(os.getpid()), str(self._folder)],
                env=variables | {"IPYTHONDIR": str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._processes["the hub"].pid if self._processes else 0,
            )

    def _address(self, role: str) -> dict[str, Any] | None:
        """`None` until the hub has written all of its connection file."""
        with suppress(FileNotFoundError, json.JSONDecodeError):
            return json.loads((self._folder / f"security/ipcontroller-{role}.json").read_bytes())
        return None

    def _wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not ready():
            if death := self.death():
                raise RuntimeError(f"The ranks could not start: {death}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The ranks did not start within {TIMEOUT:g} s.")
            time.sleep(0.05)

    def submit(self, listener: Listener, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Start `function(*args)` on every rank. Returns their `AsyncResult`s."""
        assert self._client is not None
        results = []
        for rank in range(self.size):
            self._client.listener = partial(listener, rank)
            results.append(self._client[rank].apply_async(function, *args))
        return results

    def interrupt(self, rank: int) -> None:
        self._processes[f"rank {rank}"].send_signal(signal.SIGINT)

    def death(self) -> str | None:
        """Which process has ended, how, and with what last words."""
        for name, process in self._processes.items():
            if (code := process.poll()) is not None:
                how = f"exit code {code}" if code >= 0 else f"signal {-code}"
                hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
                log = (self._folder / f"{name}.log").read_text(errors="replace").strip()[-2000:]
                return f"{name} died with {how}{hint}." + (f" Its log ends:\n{log}" if log else "")
        return None

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._client is not None:
            self._client.close(linger=0)
        if self._processes:
            with suppress(ProcessLookupError):  # The group holds the ranks' data loaders too.
                os.killpg(self._processes["the hub"].pid, signal.SIGKILL)
        for process in self._processes.values():
            process.wait()
        self._store = None
        shutil.rmtree(self._folder, ignore_errors=True)
