"""A batch as a tree of parts that have paths and lengths, and a copy with some rows of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.data.containers import (
    SCALARS,
    Attribute,
    PerExample,
    attributes,
    fields,
    is_array,
    is_sequence,
    replaced,
    with_items,
)

_DEPTH = 3
"""How many plain objects deep a batch is searched. They may refer to each other."""


@dataclass(eq=False)
class Part:
    """A batch, or something inside one."""

    path: str
    value: Any
    length: int | None = None
    """Its rows or items, or `None` if it cannot be cut."""
    children: dict[Any, "Part"] = field(default_factory=dict)
    firm: bool = False
    """Whether it is or holds something that must have a row for each example."""

    @property
    def is_batch(self) -> bool:
        return self.path == "batch"

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def columns(self) -> list["Part"]:
        """The arrays and lists of strings, at any depth."""
        return [part for part in self.walk() if part.firm and not part.children]

    def holds_array(self) -> bool:
        return any(is_array(part.value) for part in self.walk())

    def take(self, cut: set["Part"], rows: slice, mark: bool = False) -> Any:
        """The value with only `rows` of each part in `cut`. With `mark`, each list of arrays that
        was cut becomes a `PerExample`."""
        value = self.value
        if self not in cut:
            taken = ((key, c, c.take(cut, rows, mark)) for key, c in self.children.items())
            changes = {key: new for key, child, new in taken if new is not child.value}
            return replaced(value, changes) if changes else value
        if isinstance(value, Tensor) and value.is_sparse:
            return value.narrow_copy(0, rows.start, rows.stop - rows.start)
        if isinstance(value, Tensor) and (value.is_nested or value.layout is not torch.strided):
            return self._rows_of_other_layout(rows)
        if isinstance(value, range) or not is_sequence(value):
            return value[rows]
        items = with_items(value, list(value)[rows])
        return PerExample(items) if mark and self.firm and self.children else items

    def _rows_of_other_layout(self, rows: slice) -> Tensor:
        try:
            return self.value[rows]
        except RuntimeError as error:
            kind = "nested" if self.value.is_nested else self.value.layout
            raise ValueError(
                f"The batch cannot be split, since torch takes no rows of {self.path}, a {kind} "
                "tensor. Split the batch yourself, and pass each rank's as fs.Microbatches(parts)."
            ) from error


def parse(value: Any, path: str = "batch", firm: bool = True, depth: int = _DEPTH) -> Part:
    if is_array(value):
        # A nested tensor may have no `shape`.
        rows = value.size(0) if isinstance(value, Tensor) else len(value)
        return Part(path, value, rows, firm=firm)
    if type(value) in SCALARS or isinstance(value, Tensor | np.ndarray | np.generic):
        return Part(path, value)
    length = len(value) if is_sequence(value) else None
    if length and all(isinstance(item, str) for item in value):
        return Part(path, value, length, firm=firm)
    if length is not None and SCALARS.issuperset(map(type, value)):
        return Part(path, value, length)
    declared = fields(value)
    if declared is None and _is_table(value):
        return Part(path, value, len(value))
    others = _undeclared(value, declared) if depth and length is None else {}
    if declared is None and path == "batch":  # A plain object's attributes are the columns.
        declared, others = others, {}
    children = {k: parse(v, path + _step(k), firm, depth) for k, v in (declared or {}).items()}
    children |= {k: parse(v, path + _step(k), False, depth - 1) for k, v in others.items()}
    return Part(path, value, length, children, any(child.firm for child in children.values()))


def _step(key: Any) -> str:
    return f".{key.name}" if isinstance(key, Attribute) else f"[{key!r}]"


def _is_table(value: Any) -> bool:
    """Another library's array, or a data frame."""
    sliceable = all(hasattr(type(value), name) for name in ("shape", "__len__", "__getitem__"))
    return sliceable and len(value.shape) > 0


def _undeclared(value: Any, declared: dict[Any, Any] | None) -> dict[Attribute, Any]:
    """The attributes that may hold examples too, such as a `BatchEncoding`'s encodings."""
    if type(value) is dict or callable(value) or isinstance(value, ModuleType):
        return {}
    found = attributes(value)
    if declared is None:  # A tokenizer or an image holds no array, and is not searched.
        return found if any(map(_shows_array, found.values())) else {}
    entries = set(map(id, declared.values()))
    keys = list(declared)
    return {
        key: child
        for key, child in found.items()
        if id(child) not in entries
        and (is_array(child) or (type(child) is list and not _lists_entries(child, keys, entries)))
    }


def _shows_array(value: Any) -> bool:
    """Whether `value` is an array, or a container that starts with one."""
    if isinstance(value, Mapping | list | tuple):
        value = next(iter(value.values() if isinstance(value, Mapping) else value), None)
    return is_array(value)


def _lists_entries(items: list, keys: list, values: set[int]) -> bool:
    """Whether a list is a container's own record of its keys or values."""
    return all(id(item) in values or (type(item) is str and item in keys) for item in items)
