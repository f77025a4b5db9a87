"""An undo log of what one call writes to its weights.

A write goes ahead in place, so the model sees what it would see in plain PyTorch. When the call
ends, the old values go back, and the caller has the new ones to apply or refuse.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.module.lazy import Lazy
from funcshard.module.slots import Tree, span_of
from funcshard.module.watched import is_cast_of, is_plain, memory_of, unwatched


class Write(NamedTuple):
    before: Tensor
    after: Tensor
    repeated: Tensor | None
    """Whether a microbatch changed an element that an earlier one had changed."""


class WriteLog:
    """Until a leaf is written to, this costs nothing for it."""

    def __init__(self, leaves: Tree) -> None:
        self._leaves = leaves
        self.bound: Tree = {}
        """The aliases of the leaves that are in the module now."""
        self.writes: dict[str, Write] = {}
        """As of the last `settle`."""
        self.problems: dict[str, str] = {}
        """The leaves whose change no state could keep, with what the model did to them."""
        self._before: Tree = {}
        self._touched: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._moved: Tree = {}
        """The memory of the aliases whose `.data` was set."""

    def before_write(self, tensor: Tensor, new_data: Tensor | None) -> bool:
        """See `watched.watchers`."""
        if new_data is None:
            start, stop = span_of(tensor)
            spans = ((name, span_of(moved)) for name, moved in self._moved.items())
            moved = [name for name, (low, high) in spans if low < stop and start < high]
            names = self._overlapping(tensor) + moved
        elif (name := self._names.get(id(tensor))) is None:
            return True  # This moves a view, and leaves its weight alone.
        else:
            names = [] if _same_view(new_data, tensor) or is_cast_of(new_data, tensor) else [name]
            if others := set(self._overlapping(new_data)) - {name}:
                self.problems[name] = f"put it on the memory of {min(others)}"
            self._moved[name] = memory_of(new_data).detach()
        for name in names:
            self.touch(name)
        return bool(names) or new_data is not None or not tensor.numel()

    def touch(self, name: str) -> None:
        self._touched.add(name)
        self._counts[name] += 1
        if name not in self._before:
            self._before[name] = memory_of(self._leaves[name].clone())

    def settle(self, replaced: Tree) -> None:
        """End a microbatch. The module has put the `replaced` tensors in the place of weights."""
        if not (self._touched or replaced):
            return
        with unwatched():
            for name in replaced:
                self.touch(name)
            touched = sorted(self._touched)
            for name in touched:
                self._take_value(name, memory_of(replaced.get(name, self.bound[name])).detach())
        for name in touched:
            before, after = self._before[name], self._leaves[name].clone()
            repeated = None
            if (last := self.writes.get(name)) and name not in self.problems:
                repeated = ((last.after != before) & ~_is_close(after, last.after)).any()
                repeated = repeated if last.repeated is None else repeated | last.repeated
            self.writes[name] = Write(before, after, repeated)
        self._touched.clear()

    def rebind(self, bound: Tree) -> None:
        self.bound, self._moved = bound, {}
        vars(self).pop("_names", None)

    def roll_back(self) -> None:
        """Undo the writes since the last `settle`."""
        for name in self._touched:
            write = self.writes.get(name)
            self._restore(name, write.after if write else self._before[name])
        self._touched.clear()

    def undo(self) -> bool:
        """Undo all writes. Returns whether there were any."""
        for name, before in reversed(self._before.items()):
            self._restore(name, before)
        return bool(self._before)

    def written(self) -> list[str]:
        return [*self._before, *self.problems]

    def is_touched(self, name: str) -> bool:
        """Since the last `settle`."""
        return name in self._touched

    def round_trips(self) -> list[str]:
        """The leaves that a later write has put back but for rounding. This reads the device."""
        twice = ((name, w) for name, w in self.writes.items() if self._counts[name] > 1)
        return [name for name, write in twice if _is_back(write.before, write.after)]

    def forget(self, names: Iterable[str]) -> None:
        """Call this after `undo`."""
        for name in list(names):
            for record in (self._before, self.writes, self.problems):
                record.pop(name, None)

    def _restore(self, name: str, values: Tensor) -> None:
        if not isinstance(leaf := self._leaves[name], Lazy):  # That was written to in a copy.
            leaf.data.copy_(values)

    def _take_value(self, name: str, value: Tensor) -> None:
        leaf, before = self._leaves[name], self._before[name]
        if (value.shape, value.dtype) != (before.shape, before.dtype):
            self.problems[name] = f"made it {tuple(value.shape)} of {value.dtype}"
        elif isinstance(leaf, Lazy):
            if not leaf.is_set_to(value):
                leaf.data = value
        elif not _same_view(value, leaf):
            leaf.data.copy_(value.clone())  # It may be another view of the same memory.

    @cached_property
    def _names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self.bound.items()}

    @cached_property
    def _spans(self) -> tuple[list[tuple[int, int, str]], list[int]]:
        """The leaves by address, and the highest address that each or an earlier one reaches."""
        plain = ((name, leaf) for name, leaf in self._leaves.items() if is_plain(type(leaf)))
        spans = sorted((*span_of(leaf), name) for name, leaf in plain)
        return spans, list(accumulate((stop for _, stop, _ in spans), max))

    def _overlapping(self, tensor: Tensor) -> list[str]:
        (spans, reach), (start, stop) = self._spans, span_of(tensor)
        candidates = spans[bisect_right(reach, start) : bisect_right(spans, (stop,))]
        return [name for _, high, name in candidates if start < high]


def _is_close(first: Tensor, second: Tensor) -> Tensor:
    """Which elements differ by rounding at most, as after a second renormalisation."""
    return torch.isclose(first, second, rtol=_rounding(first), atol=0, equal_nan=True)


def _is_back(before: Tensor, after: Tensor) -> bool:
    largest = float(before.abs().max()) if before.numel() else 0
    return torch.allclose(after, before, rtol=0, atol=_rounding(before) * largest)


def _rounding(tensor: Tensor) -> float:
    return 4 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0


def _same_view(first: Tensor, second: Tensor) -> bool:
    def place(tensor: Tensor) -> tuple:
        return memory_of(tensor).data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    return place(first) == place(second)
