"""The Python numbers that a loss function gives to torch, which a graph holds as constants.

A new kind of input runs twice. Numbers that differ between those runs come from something that a
replay would freeze, such as a counter in a closure or the clock.
"""

import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import optree

_Lines = dict[str, list[str]]
"""The numbers of each call, by the line that made it."""


class Numbers:
    def __init__(self) -> None:
        self._blocks: dict[tuple[int, ...], _Lines] = {}
        self._lines: _Lines | None = None

    @contextmanager
    def of_block(self, name: tuple[int, ...]) -> Iterator[None]:
        """A block that is repeated, as after torch.func has refused it, starts afresh."""
        self._blocks[name] = self._lines = defaultdict(list)
        try:
            yield
        finally:
            self._lines = None

    def note(self, args: tuple, kwargs: dict) -> None:
        if self._lines is not None and (found := _numbers_in((args, kwargs))) and (at := _line()):
            self._lines[at].append(", ".join(map(str, found)))

    def difference(self, later: "Numbers") -> str | None:
        """Lines that ran more often in one of the runs do not count, since they fill caches."""
        for name, lines in self._blocks.items():
            for line, calls in lines.items():
                again = later._blocks.get(name, {}).get(line, [])
                for first, second in zip(calls, again, strict=False):
                    if first != second and len(calls) == len(again):
                        return f"{first:.60} and then {second:.60}, at {line}"
        return None


def _numbers_in(tree: Any) -> list[Number]:
    leaves = optree.tree_leaves(tree)
    ends = [end for each in leaves if isinstance(each, slice) for end in (each.start, each.stop)]
    return [each for each in (*leaves, *ends) if isinstance(each, Number)]


def _line() -> str | None:
    """The line that is calling torch, beyond all modes, unless it is funcshard's."""
    found = None
    for frame, number in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code.co_name == "__torch_function__":
            found = None
        elif found is None and package != "torch":
            found = package, f"{frame.f_code.co_filename}:{number}"
    return found[1] if found and found[0] != "funcshard" else None
