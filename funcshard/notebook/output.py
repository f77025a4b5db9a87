"""Showing in one cell what several ranks print and display."""

import sys
from collections import defaultdict
from typing import Any

import cloudpickle
from IPython.display import clear_output, publish_display_data

from funcshard.launcher.processes import STREAMS


class Output:
    """Rank 0's output appears as it would from one process. That of the others is labelled."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, str], str] = defaultdict(str)
        self._mid_line: dict[str, bool] = {}
        self._displays: dict[int, list[dict[str, Any]]] = defaultdict(list)

    def show(self, rank: int, kind: str, content: Any) -> None:
        if kind in STREAMS and rank != 0:
            self._write_lines(rank, kind, content)
        elif kind in STREAMS and content:
            self._write(kind, content)
        elif kind == "display":
            arguments = cloudpickle.loads(content)
            if not arguments.get("update"):
                self._displays[rank].append(arguments)
            if rank == 0:
                publish_display_data(**arguments)
        elif kind == "clear":
            self._displays[rank].clear()
            if rank == 0:
                clear_output(wait=cloudpickle.loads(content))

    def finish(self) -> None:
        """Show the other ranks' displays, except those that only repeat rank 0's."""
        for (rank, stream), text in list(self._unfinished.items()):
            if text:
                self._write_lines(rank, stream, "\n")
        shown = [content["data"] for content in self._displays.pop(0, [])]
        for rank, contents in sorted(self._displays.items()):
            for content in contents:
                if content["data"] in shown:
                    continue
                if content["data"].keys() == {"text/plain"}:
                    self._write_lines(rank, "stdout", content["data"]["text/plain"] + "\n")
                else:
                    self._write_lines(rank, "stdout", "\n")
                    publish_display_data(**content)

    def _write_lines(self, rank: int, stream: str, text: str) -> None:
        """Whole lines only, and of a progress bar only its last state."""
        *lines, rest = (self._unfinished[rank, stream] + text).split("\n")
        self._unfinished[rank, stream] = rest[max(rest.rstrip("\r").rfind("\r"), 0) :]
        if lines:
            last_states = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
            labelled = "".join(f"[rank {rank}] {line}\n" for line in last_states)
            self._write(stream, "\n" * self._mid_line.get(stream, False) + labelled)

    def _write(self, stream: str, text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)
        self._mid_line[stream] = not text.endswith("\n")
