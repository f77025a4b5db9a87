"""Fixed addresses for the buffers and the loss scale, which an eager step allocates anew."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch

from funcshard.module.slots import Tree
from funcshard.ops import foreach
from funcshard.state.storage import Storage

_serials = count()


class Static:
    """A storage's static tensors and graphs. All are replaced once they no longer fit it."""

    def __init__(self, storage: Storage) -> None:
        self.serial, frozen = next(_serials), storage.frozen
        with torch.inference_mode(False):
            self.buffers = foreach.clone(storage.buffers)
            self.loss_scale = None if storage.loss_scale is None else storage.loss_scale.clone()
        self.graphs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        """By step function, and then by kind of input."""
        self._addresses = frozen.addresses()
        # Keep the memory alive, so that no new tensor can get one of these addresses.
        self._frozen = [t.detach() for n, t in frozen.tree.items() if n not in frozen.flat_shards]

    def fits(self, storage: Storage) -> bool:
        same = storage.buffers is self.buffers or _forms(storage.buffers) == _forms(self.buffers)
        return same and storage.frozen.addresses() == self._addresses


def memory_of(storage: Storage) -> Static:
    if storage.static is None or not storage.static.fits(storage):
        storage.static = Static(storage)
    return storage.static


def fill(storage: Storage) -> Static:
    """Copy the storage's buffers and loss scale to their static tensors, before a replay."""
    storage.full_weights.wait()
    static = memory_of(storage)
    if storage.buffers is not static.buffers:
        foreach.copy_((static.buffers[name], buffer) for name, buffer in storage.buffers.items())
    if static.loss_scale is not None and storage.loss_scale is not None:
        static.loss_scale.copy_(storage.loss_scale)
    return static


@contextmanager
def recording_on(storage: Storage) -> Iterator[None]:
    """In this block the storage holds its static tensors, so a graph records their addresses."""
    static, own = fill(storage), (storage.buffers, storage.loss_scale)
    storage.buffers, storage.loss_scale = static.buffers, static.loss_scale
    try:
        yield
    finally:
        storage.buffers, storage.loss_scale = own


def _forms(buffers: Tree) -> dict[str, tuple]:
    return dict(zip(buffers, map(attrgetter("shape", "dtype"), buffers.values()), strict=True))
