"""The module's own buffers, put on the memory of a state's or of a microbatch's copies.

Each stays the object that it was, so a list that holds it keeps up with forward.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, filterfalse
from operator import attrgetter, is_

import torch
from torch import Tensor

from funcshard.module.lazy import Lazy
from funcshard.module.live import views_of
from funcshard.module.slots import Slots, Tree, writes_to_each
from funcshard.module.tracked import DATA, into_transform, is_same_view

_SHAPE = attrgetter("shape")


class LiveBuffers:
    def __init__(self, slots: Slots) -> None:
        self._slots, self._own = slots, slots.buffers()
        self._views = views_of(slots, self._own)
        self._last: tuple[list[Tensor], list] = [], []
        """What was `put` last, and the `_facts` after that."""
        self._writes = self._count_writes()
        self._homes = {name: (buffer.device, buffer.dtype) for name, buffer in self._own.items()}

    def home(self, name: str) -> tuple[torch.device, torch.dtype] | None:
        """The device and dtype that a buffer came with, unless forward has made it."""
        if name not in self._homes:
            return None
        device, dtype = self._homes[name]
        return torch.device("cpu") if device.type == "meta" else device, dtype

    def put(self, buffers: Tree) -> None:
        """Make `buffers` the module's. Any other that forward has added is taken out."""
        if self._is_unchanged(buffers):
            return
        tensors = dict(buffers)
        for name, own in self._own.items():
            new = buffers[name]
            if own.is_meta or own.is_inference() or new.is_inference() or own.requires_grad:
                self._own[name] = own = _alias(new, like=own)
            else:
                DATA.__set__(own, new)
            tensors[name] = own
        for name, views in self._views.items():
            for view in views if buffers[name].is_contiguous() else ():
                view.follow(self._own[name])
        self._slots.put_buffers(tensors)
        self._last, self._writes = (list(buffers.values()), self._facts()), self._count_writes()

    def _count_writes(self) -> list[int]:
        return list(writes_to_each(filterfalse(Tensor.is_inference, self._own.values())))

    def note_writes(self) -> bool:
        """Whether any has been written to in place since the last call."""
        before, self._writes = self._writes, self._count_writes()
        return before != self._writes

    def _facts(self) -> list:
        """They change when a buffer of the module is replaced, added or moved."""
        holders = self._slots.buffer_holders()
        own = list(self._own.values())
        return [
            [*map(id, chain.from_iterable(holders))],
            [*map(Tensor.data_ptr, own)],
            [*map(_SHAPE, own)],
        ]

    def _is_unchanged(self, buffers: Tree) -> bool:
        last, facts = self._last
        same = len(last) == len(buffers) and all(map(is_, last, buffers.values()))
        return same and self._facts() == facts

    def move_constants(self, device: torch.device) -> None:
        """Sparse buffers are in no state."""
        self._slots.assign({name: buffer.to(device) for name, buffer in self._slots.sparse.items()})

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """On exit, the module's own buffers are on the memory that they are on now."""
        last = self._last
        before = [(name, own, DATA.__get__(own)) for name, own in self._own.items()]
        try:
            yield
        finally:
            self._last, self._writes = last, self._count_writes()
            for name, own, memory in before:
                if not (own.is_meta or own.is_inference()):
                    DATA.__set__(own, memory)
                    for view in self._views.get(name, ()) if own.is_contiguous() else ():
                        view.follow(own)

    @contextmanager
    def traced(self) -> Iterator[None]:
        """Bring them into the running transform of `torch.func`, which refuses other writes."""
        slots, plain = self._slots, self._slots.buffers()
        slots.put({name: into_transform(buffer) for name, buffer in plain.items()})
        try:
            yield
        finally:
            replaced = slots.replaced(plain)
            slots.put({name: buffer for name, buffer in plain.items() if name not in replaced})

    def read(self) -> Tree:
        """Aliases of the module's buffers as they are now. One that is `None` is left out."""
        now = self._slots.buffers() | self._slots.late_buffers()
        return {
            name: _alias(buffer)
            for name, buffer in now.items()
            if buffer is not None and not buffer.is_meta
        }

    def let_go_of(self, names: list[str]) -> None:
        """These were assigned anew. As in torch, whoever holds the old ones keeps those."""
        for name in self._own.keys() & names:
            self._own[name] = _alias(self._own[name], like=self._own[name])
            self._views.pop(name, None)

    def adopt(self) -> None:
        """Go on with the objects that the user has assigned between calls."""
        for name, new in self._slots.replaced(self._own).items():
            if new is not None and not new.is_meta:
                self._own[name] = new
                self._views.pop(name, None)

    def are_on(self, buffers: Tree) -> bool:
        if self._is_unchanged(buffers):
            return True
        now = self._slots.buffers() | self._slots.late_buffers()
        if now.keys() != buffers.keys() or not all(
            map(is_, map(now.get, self._own), self._own.values())
        ):
            return False
        return all(is_same_view(now[name], buffer) for name, buffer in buffers.items())


def _alias(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Without a graph, or the wrapper of `torch.func`."""
    tensor = tensor.clone() if isinstance(tensor, Lazy) else tensor  # A view of a sharded weight.
    alias = torch.func.debug_unwrap(tensor).detach()
    vars(alias).update(vars(like) if like is not None else {})
    return alias
