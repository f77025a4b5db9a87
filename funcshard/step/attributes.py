"""Which of the modules' attributes go with the buffers that `apply_gradients` is given.

A cache's length belongs to the table that one call of `value_and_grad` returned, and users may make
several calls before they apply one. So it is remembered by buffer, and not in the state.
"""

from collections import deque
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from funcshard.module.slots import Attributes, Tree
from funcshard.ops import foreach
from funcshard.state.config import ModelSpec
from funcshard.state.storage import Storage

_returned_with = WeakTensorKeyDictionary()
"""For each buffer that was returned, the attributes of that call."""

_recent: WeakKeyDictionary[ModelSpec, deque[tuple[Tree, Attributes]]] = WeakKeyDictionary()
"""The last calls that changed attributes, by which copies of their buffers are recognised."""


def hand_out(storage: Storage, buffers: Tree, attributes: Attributes) -> Tree:
    """`buffers`, with copies in place of the state's own."""
    own = {name: buffer for name, buffer in buffers.items() if buffer is storage.buffers.get(name)}
    buffers = buffers | foreach.clone(own)
    if not any(attributes.values()) and storage.model not in _recent:
        return buffers
    for buffer in buffers.values():
        _returned_with[buffer] = attributes
    cached = {name: b for name, b in buffers.items() if attributes.get(_module(name))}
    if attributes != storage.attributes:
        _recent.setdefault(storage.model, deque(maxlen=4)).append((cached, attributes))
    return buffers


def attributes_of(storage: Storage, buffers: Tree) -> Attributes:
    if not (recent := _recent.get(storage.model)):
        return storage.attributes
    candidates = [(storage.buffers, storage.attributes), *recent]
    result = {}
    for path in dict.fromkeys(path for _, attributes in candidates for path in attributes):
        given = {name: buffer for name, buffer in buffers.items() if _module(name) == path}
        known = [_returned_with[buffer] for buffer in given.values() if buffer in _returned_with]
        if not known:
            scores = [_likeness(given, tree) for tree, _ in candidates]
            known = [candidates[max(range(len(scores)), key=lambda i: (scores[i], i))][1]]
        if values := known[0].get(path):
            result[path] = values
    return result


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _likeness(given: Tree, other: Tree) -> tuple[int, int]:
    """How many buffers have the same shape, and how many the same values."""
    pairs: list[tuple[Tensor, Tensor]] = [(b, other[n]) for n, b in given.items() if n in other]
    pairs = [(first, second) for first, second in pairs if first.shape == second.shape]
    return len(pairs), sum(torch.equal(first.to(second), second) for first, second in pairs)
