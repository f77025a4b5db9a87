"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import dedent

import psutil
from jupyter_client import KernelManager

ROOT = Path(__file__).parents[2]
TIMEOUT = 120


def kernel_environment(folder):
    """Keeps IPython's and temporary files in `folder`."""
    (folder / "tmp").mkdir(exist_ok=True)
    places = {"IPYTHONDIR": folder / "ipython", "TMPDIR": folder / "tmp"}
    inherited = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    return inherited | {name: str(path) for name, path in places.items()} | {"OMP_NUM_THREADS": "1"}


@dataclass
class Cell:
    printed: str = ""
    displays: list = field(default_factory=list)
    error: str | None = None
    kinds: list = field(default_factory=list)
    """The types of its output messages, in order."""
    number: int = 0


class Kernel:
    def __init__(self, folder, timeout=TIMEOUT):
        self.folder, self.timeout = folder, timeout
        self.manager = KernelManager()
        self.manager.start_kernel(env=kernel_environment(folder), cwd=folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)
        self.run("__import__('gc').set_threshold(100_000)")  # Makes large imports faster.

    @property
    def process(self):
        return psutil.Process(self.manager.provisioner.pid)

    def restart(self):
        self.manager.restart_kernel()
        self.client.wait_for_ready(TIMEOUT)

    def attempt(self, code, interrupt_at=()):
        """Run a cell, and interrupt it as it prints each text of `interrupt_at`."""
        cell, cues = Cell(), list(interrupt_at)

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            if kind not in ("status", "execute_input"):
                cell.kinds.append(kind)
            if kind == "stream":
                cell.printed += content["text"]
                if cues and cues[0] in cell.printed:
                    cues.pop(0)
                    self.manager.interrupt_kernel()
            elif kind in ("display_data", "execute_result"):
                cell.displays.append(content["data"])
            elif kind == "error":
                cell.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))

        reply = self.client.execute_interactive(
            dedent(code).strip(), output_hook=collect, timeout=self.timeout, stop_on_error=False
        )
        cell.number = reply["content"]["execution_count"]
        if reply["content"]["status"] != "ok" and cell.error is None:
            cell.error = cell.printed
        return cell

    def run(self, code):
        cell = self.attempt(code)
        assert cell.error is None, cell.error
        return cell

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").printed)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
