"""What a step otherwise makes anew, at the fixed addresses that its graphs read and write."""

from itertools import count
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from funcshard.module.slots import Tree
from funcshard.ops import foreach
from funcshard.state.frozen import FrozenLeaves

_serials = count()


class Static:
    """A storage has one for as long as it `fits`, and the graphs go with it."""

    def __init__(self, buffers: Tree, loss_scale: Tensor | None, frozen: FrozenLeaves) -> None:
        self.serial = next(_serials)
        with torch.inference_mode(False):
            self.buffers = foreach.clone(buffers)
            self.loss_scale = None if loss_scale is None else loss_scale.clone()
        self.graphs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        """Those of each step function."""
        self._full = [name for name in frozen.tree if name not in frozen.flat_shards]
        self._addresses = self._addresses_of(frozen)
        # While these hold the memory, no other tensor can have its address.
        self._frozen = [frozen.tree[name].detach() for name in self._full]

    def fits(self, buffers: Tree, frozen: FrozenLeaves) -> bool:
        same = buffers is self.buffers or _forms(buffers) == _forms(self.buffers)
        return same and self._addresses_of(frozen) == self._addresses

    def fill(self, buffers: Tree, loss_scale: Tensor | None) -> None:
        if buffers is not self.buffers:
            foreach.copy_((self.buffers[name], buffer) for name, buffer in buffers.items())
        if self.loss_scale is not None and loss_scale is not None:
            self.loss_scale.copy_(loss_scale)

    def _addresses_of(self, frozen: FrozenLeaves) -> list[int]:
        return list(map(Tensor.data_ptr, map(frozen.tree.__getitem__, self._full)))


def _forms(buffers: Tree) -> dict[str, tuple]:
    return dict(zip(buffers, map(attrgetter("shape", "dtype"), buffers.values()), strict=True))
