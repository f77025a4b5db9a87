"""The parts of `aux` that do not take the loss's weight: totals, rows, and means of their own.

They travel in the all-gather of the step's totals, so they cost no collective and no host read.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.runtime.device import upload
from funcshard.step.loss import Aggregate, Path, check_weight, name_of

Aggregates = dict[Path, Aggregate]


class _Form(NamedTuple):
    """What all microbatches must have in common."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    """Of a sum, or of one row."""

    def __str__(self) -> str:
        if self.kind == "Collected":
            return f"fs.Collected rows of {self.dtype} and shape {self.shape}"
        return f"fs.{self.kind}" + f" of shape {self.shape}" * (self.kind == "Summed")

    def words(self, rows: int) -> int:
        """How many float64s have room for so many rows."""
        return -(-rows * math.prod(self.shape) * getattr(torch, self.dtype).itemsize // 8)


def _form(kind: str, part: Tensor) -> _Form:
    shape = part.shape[1:] if kind == "Collected" else part.shape
    return _Form(kind, str(part.dtype).removeprefix("torch."), tuple(shape))


def check_alike(path: Path, first: object, second: object) -> None:
    if first != second:
        raise ValueError(
            f"{name_of(path)} is {first} in one microbatch and {second} in another, on this rank "
            "or on two. Return the same kind each time, and pad tensors to one shape."
        )


def _joined(each: Iterable[Aggregates]) -> Aggregates:
    """The parts of several microbatches, in their order."""
    found: Aggregates = {}
    for path, (kind, parts) in (item for aggregates in each for item in aggregates.items()):
        first = found.setdefault(path, Aggregate(kind, []))
        if first.parts:
            check_alike(path, _form(first.kind, first.parts[0]), _form(kind, parts[0]))
        first.parts.extend(parts)
    return found


def combined(each: Iterable[Aggregates]) -> Aggregates:
    """With each sum added up."""
    found = _joined(each)
    for kind, parts in found.values():
        if kind != "Collected" and len(parts) > 1:
            parts[:] = [torch.stack(parts).sum(0)]
    return found


def announce(each: Iterable[Aggregates]) -> list[Any]:
    return [
        [path, _form(kind, parts[0]), sum(map(len, parts)) if kind == "Collected" else 1]
        for path, (kind, parts) in _joined(each).items()
    ]


class Received(NamedTuple):
    form: _Form
    parts: list[list[Tensor]]
    """On the host: each rank's rows in their order, or a sum for each part of the evaluation."""

    def value(self) -> Any:
        parts = [part for of_rank in self.parts for part in of_rank]
        if self.form.kind == "Collected":
            return torch.cat(parts)
        total = parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)
        if self.form.kind == "Summed":
            return total if total.ndim else total.item()
        weighted, weight, bad_weight = total.tolist()
        check_weight(bad_weight)
        return weighted / weight if weight else math.nan


class Packing:
    """Where each aggregate lies in a rank's float64 numbers: first the sums, and then the rows as
    bytes, with room for the rank that has the most. All ranks work out the same."""

    def __init__(self, announced: Sequence[list[Any]]) -> None:
        self.forms: dict[Path, _Form] = {}
        self._rows: dict[Path, list[int]] = {}
        for rank, entries in enumerate(announced):
            for keys, (kind, dtype, shape), rows in entries:
                path, form = tuple(keys), _Form(kind, dtype, tuple(shape))
                check_alike(path, self.forms.setdefault(path, form), form)
                if kind == "Collected":
                    self._rows.setdefault(path, [0] * len(announced))[rank] = rows
        self._sums = {p: form.words(1) for p, form in self.forms.items() if p not in self._rows}
        self._room = {p: self.forms[p].words(max(rows)) for p, rows in self._rows.items()}
        self.summed = sum(self._sums.values())
        """How many of the numbers are to be added over the ranks. The rest are kept by rank."""
        self.size = self.summed + len(announced) * sum(self._room.values())

    def pack(self, aggregates: Aggregates, device: torch.device) -> Tensor:
        sizes = self._sums | self._room
        packed = torch.zeros(sum(sizes.values()), dtype=torch.float64, device=device)
        for path, place in zip(sizes, packed.split([*sizes.values()]), strict=True):
            if path in aggregates and place.numel():
                parts = [upload(part, device) for part in aggregates[path].parts]
                flat = (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(-1)
                place.view(flat.dtype)[: len(flat)].copy_(flat)
        return packed

    def unpack(self, values: np.ndarray, earlier: dict[Path, Received]) -> dict[Path, Received]:
        """Add the sums and then all ranks' rows to those of the `earlier` part of an evaluation."""
        numbers = torch.from_numpy(values.copy())  # They may lie in pinned memory, which is scarce.
        for path, form in self.forms.items():
            lists: list[list[Tensor]] = [[] for _ in self._rows.get(path, [0])]
            check_alike(path, earlier.setdefault(path, Received(form, lists)).form, form)
        sums = numbers[: self.summed].split([*self._sums.values()])
        for path, total in zip(self._sums, sums, strict=True):
            earlier[path].parts[0].append(total.view(self.forms[path].shape))
        at = self.summed
        for rank in range(len(next(iter(self._rows.values()), ()))):
            for path, room in self._room.items():
                (_, dtype, shape), rows = self.forms[path], self._rows[path][rank]
                flat = numbers[at : at + room].view(getattr(torch, dtype))
                earlier[path].parts[rank].append(flat[: rows * math.prod(shape)].view(rows, *shape))
                at += room
        return earlier
