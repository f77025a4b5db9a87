"""The containers that batches come in: what is inside one, and a copy with something else inside.

optree is not enough. It sorts a dict's keys, and takes other mappings, dataclasses and
plain objects for leaves. The caller's containers are never written to.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


class Attribute(NamedTuple):
    """The key of a child that is an attribute, and not an item."""

    name: str


class PerExample(list):
    """Marks a list that `shard_batch` cut by example, if a step could take it for columns."""


def is_array(node: Any) -> bool:
    """Whether `node` is a tensor or a numpy array that has rows."""
    return isinstance(node, Tensor | np.ndarray) and node.ndim > 0


def is_sequence(node: Any) -> bool:
    """A named tuple's items are fields, and a `torch.Size` is one value."""
    if isinstance(node, tuple):
        return not (isinstance(node, torch.Size) or optree.is_namedtuple(node))
    return isinstance(node, list | deque | range)


def fields(node: Any) -> dict[Any, Any] | None:
    """The children that a container declares, by key. A leaf and a plain object have `None`."""
    if isinstance(node, Tensor) or type(node) in SCALARS:
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple | list | deque | range):
        return None if isinstance(node, torch.Size) else dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {Attribute(f.name): getattr(node, f.name, None) for f in dataclasses.fields(node)}
    if isinstance(node, SimpleNamespace):
        return attributes(node)
    if optree.tree_is_leaf(node):
        return None
    return dict(enumerate(_flatten(node)[0]))


def attributes(node: Any) -> dict[Attribute, Any]:
    """Those in an object's `__dict__` and slots."""
    found = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(node, "__dict__"))
    for kind in type(node).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(node)
    return {Attribute(name): value for name, value in found.items() if isinstance(name, str)}


def replaced(node: Any, changes: dict[Any, Any]) -> Any:
    """A copy of `node` in which the keys of `changes` have those children."""
    if type(node) is dict:
        return node | changes
    if isinstance(node, tuple | list | deque | range):
        return with_items(node, [changes.get(i, item) for i, item in enumerate(node)])
    items = {key: child for key, child in changes.items() if not isinstance(key, Attribute)}
    if isinstance(node, Mapping):
        clone = _with_entries(node, items)
        if type(clone) is dict:
            return clone
    elif items:
        children, structure = _flatten(node)
        return structure.unflatten(items.get(i, child) for i, child in enumerate(children))
    else:
        clone = _copy(node)
    for key in changes.keys() - items.keys():
        object.__setattr__(clone, key.name, changes[key])
    return clone


def with_items(sequence: Any, items: list[Any]) -> Any:
    """A sequence of the same type. A subclass's constructor may want other arguments."""
    if type(sequence) in (list, PerExample, range):
        return items
    if optree.is_structseq(sequence):
        return type(sequence)(items)
    if isinstance(sequence, tuple):
        return tuple.__new__(type(sequence), items)
    clone = copy.copy(sequence)
    clone.clear()
    clone.extend(items)
    return clone


def _flatten(node: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """One level of a class that is registered with optree."""
    return optree.tree_flatten(node, is_leaf=lambda child: child is not node)


def _with_entries(mapping: Mapping, changes: dict[Any, Any]) -> Any:
    """A mapping that cannot be written to, or only through to the original, becomes a dict."""
    entries = dict(mapping.items())
    if not isinstance(mapping, MutableMapping):
        return entries | changes
    clone = _copy_with_storage(mapping)
    for key, child in changes.items():
        clone[key] = child
        if child is not entries[key] and mapping[key] is child:
            mapping[key] = entries[key]
            return entries | changes
    for key, value in attributes(clone).items():  # Some mappings keep each entry twice.
        if key.name in changes and value is entries[key.name]:
            object.__setattr__(clone, key.name, changes[key.name])
    return clone


def _copy_with_storage(mapping: Any, depth: int = 3) -> Any:
    """A shallow copy of a wrapper would share the dict that it wraps."""
    clone = _copy(mapping)
    entries = set(map(id, mapping.values()))
    for key, value in attributes(clone).items() if depth else ():
        if id(value) in entries:
            continue
        if isinstance(value, MutableMapping):
            object.__setattr__(clone, key.name, _copy_with_storage(value, depth - 1))
        elif type(value) is list:
            object.__setattr__(clone, key.name, value.copy())
    return clone


def _copy(node: Any) -> Any:
    """`copy.copy` looks up `__setstate__` on an empty object. A `__getattr__` that forwards to the
    object's entries then recurses forever, so such a class is copied by hand."""
    kind: Any = type(node)
    if not hasattr(kind, "__getattr__") or hasattr(kind, "__copy__"):
        return copy.copy(node)
    clone = kind.__new__(kind)
    for key, value in attributes(node).items():
        object.__setattr__(clone, key.name, value)
    if isinstance(node, dict):
        for name, value in node.items():
            clone[name] = value
    return clone
