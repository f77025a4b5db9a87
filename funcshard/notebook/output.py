"""Showing in one cell what several ranks print and display."""

import sys
from collections import defaultdict
from typing import Any

from IPython.display import clear_output, publish_display_data


class Output:
    """Rank 0's output appears as it would from one process. That of the others is labelled."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, str], str] = defaultdict(str)
        self._mid_line: dict[str, bool] = {}
        self._displays: dict[int, list[dict[str, Any]]] = defaultdict(list)

    def show(self, rank: int, kind: str, content: dict[str, Any]) -> None:
        """Take one message of the Jupyter protocol."""
        if kind == "stream" and rank == 0:
            self._write(content["name"], content["text"])
        elif kind == "stream":
            self._write_lines(rank, content["name"], content["text"])
        elif kind in ("display_data", "execute_result"):
            self._displays[rank].append(content)
            if rank == 0:
                _publish(content)
        elif kind == "update_display_data" and rank == 0:
            _publish(content, update=True)
        elif kind == "clear_output":
            self._displays[rank].clear()
            if rank == 0:
                clear_output(wait=content["wait"])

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
                    _publish(content)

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


def _publish(content: dict[str, Any], **options: Any) -> None:
    transient = content.get("transient") or {}
    publish_display_data(content["data"], content["metadata"], transient=transient, **options)
