"""The module's own parameters, made to show a state's leaves between calls.

Each parameter stays the object that it was, so optimizers, lists and closures keep up. It is put
on the state's memory where this rank holds that in full, and is lazy otherwise. A write lands in
that memory or in a copy, and the state takes it up at its next call.

No parameter refers to a state or to its module. So a state that is dropped frees all but the
weights, with no wait for the garbage collector.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from itertools import filterfalse
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from funcshard.module.aliases import move_off, on_own_storage
from funcshard.module.gathered import LazyWeight
from funcshard.module.lazy import Lazy, Source
from funcshard.module.overlaps import views_in_attributes
from funcshard.module.slots import Slots, Tree
from funcshard.module.tracked import (
    GRAD,
    Tracked,
    become,
    class_for,
    is_plain,
    is_same_view,
    marks_of,
    own_class,
    unwatched,
)

_LINK = methodcaller("get", "_link")


class Leaves(Protocol):
    """One state's leaves, in the dtypes that the module shows them in."""

    device: torch.device
    edits: Tree
    """The full values that were written on this rank, and that the state has yet to take up."""

    def template(self, name: str) -> Tensor: ...
    def memory(self, name: str) -> Tensor | None:
        """The leaf itself, if a plain tensor can show it."""

    def read(self, name: str) -> Tensor: ...
    def edit(self, name: str, overwrites: bool) -> None: ...
    def pin(self, name: str, holder: Tensor, anywhere: bool = False) -> Tensor:
        """`read`, at an address that stays valid while `holder` lives and the leaf is unchanged."""


class Window(Source):
    """The source of a lazy tensor that shows a leaf. Its views follow it to another state's."""

    casts_later = False

    def __init__(self, leaves: Leaves, name: str) -> None:
        self.leaves, self.name = leaves, name

    def fetch(self) -> Tensor:
        return self.leaves.read(self.name)

    def prepare_write(self, overwrites: bool = False) -> None:
        self.leaves.edit(self.name, overwrites)

    def pin(self, holder: Tensor) -> Tensor:
        return self.leaves.pin(self.name, holder)

    def storage(self, holder: Tensor) -> Tensor:
        return self.leaves.pin(self.name, holder, anywhere=True)

    def tensor(self) -> Tensor:
        """A new tensor that shows the leaf."""
        if (memory := self.leaves.memory(self.name)) is not None:
            return on_own_storage(memory) if type(memory) is Tensor else memory.data
        return Lazy.of(self, self.leaves.template(self.name), self.leaves.device)


class Link(Window):
    """What a parameter keeps, as `_link`, while it shows a leaf."""

    def __init__(self, leaves: Leaves, name: str, home: torch.device) -> None:
        super().__init__(leaves, name)
        self.home = home
        """The device that the parameter came on."""
        self.marks: tuple[int, int, int] | None = None
        """Those of the parameter when its writes were last noted."""
        self.views: list[View] = []
        self.storage_in_use: Callable[[], torch.UntypedStorage | None] = lambda: None
        """That of a plain parameter as it was shown, for as long as any tensor is on it."""

    def freeze(self) -> None:
        """The lazy tensors that still have this source keep the values that they have now."""
        values = self.fetch().clone()
        self.__class__ = _Frozen  # type: ignore[assignment]
        vars(self).clear()
        Source.__init__(self, "an alias", lambda: values)


class _Frozen(Source):
    casts_later, writes = False, 1

    def pin(self, holder: Tensor) -> Tensor:
        return self.fetch()

    storage = pin


class View:
    """A view of a parameter or buffer that a module keeps in an attribute."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.tensor = weakref.ref(view)
        offset = view.storage_offset() - base.storage_offset()
        self._geometry, self._is_detached = (view.shape, view.stride(), offset), view.is_leaf

    def of(self, base: Tensor) -> Tensor:
        """The same view of another contiguous `base`."""
        shape, strides, offset = self._geometry
        base = base.data if self._is_detached else base
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    def follow(self, base: Tensor) -> None:
        if (view := self.tensor()) is not None:
            with torch.enable_grad():
                new = self.of(base)
            if not is_same_view(view, new):
                become(view, new, type(new))


def views_of(slots: Slots, tensors: Tree) -> dict[str, list[View]]:
    """Those that lie within a contiguous tensor, in its dtype, and so can follow it."""
    found: dict[str, list[View]] = {}
    for name, view in views_in_attributes(slots, tensors):
        if view is not (base := tensors[name]) and base.is_contiguous():
            found.setdefault(name, []).append(View(view, base))
    return found


class GradListener(Protocol):
    def before_grad_access(self, param: Tensor, frame: FrameType) -> None: ...


grad_listeners: weakref.WeakSet[GradListener] = weakref.WeakSet()
"""A step sets no `.grad`. A trainer does, once it is told that some code wants one."""


class WithOwnGrad(Tensor):
    """One of the module's own parameters, or an alias that has it as `_own`."""

    @property
    def grad(self) -> Tensor | None:
        own = _announced(self)
        with unwatched():
            return GRAD.__get__(own)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        own = _announced(self)
        with unwatched():
            GRAD.__set__(own, grad)


def own_of(param: Tensor) -> Tensor:
    return vars(param).get("_own", param)


def _announced(param: Tensor) -> Tensor:
    own = own_of(param)
    if not torch.compiler.is_compiling():
        for listener in list(grad_listeners):
            listener.before_grad_access(own, sys._getframe(2))
    return own


class _Shown(WithOwnGrad):
    _moves: int

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """The parameter leaves the state's memory until the state takes up its new values."""
        if self.is_set_to(value) if isinstance(self, Lazy) else is_same_view(self, value):
            return
        value = value.detach().clone() if isinstance(value, Lazy) else value.detach()
        old = weakref.ref(self._source) if isinstance(self, Lazy) else lambda: None
        if old() is not None:
            vars(self)["_link"] = copy.copy(link_of(self))
        become(self, value, class_for(_ShownPlain, type(self)))
        self._moves += 1
        if isinstance(source := old(), Link):  # As in torch, its aliases keep the old values.
            source.freeze()


class _ShownPlain(_Shown, Tracked):
    pass


class _ShownLazy(_Shown, LazyWeight):
    pass


def link_of(tensor: Tensor) -> Link | None:
    return _LINK(vars(tensor))


class LiveParameters:
    """The parameters of one module, which all states from one `fs.init` share."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.dtypes = {name: leaf.dtype for name, leaf in slots.leaves().items()}
        self.homes = {name: _home(own) for name, own in slots.own.items()}
        unlinked = {name: own for name, own in self._plain().items() if not link_of(own)}
        self._views = views_of(slots, unlinked)
        self._shown: tuple[Callable[[], Leaves | None], list[Any]] = lambda: None, []
        """The leaves that were shown last, and what `_facts` gave, until those have changed."""

    def _plain(self) -> Tree:
        """Without the quantised weights."""
        own, quantised = self._slots.own, self._slots.quantised
        return {n: p for n, p in own.items() if n not in quantised} if quantised else own

    def _facts(self) -> list[Any]:
        """They change when any parameter is written to, moved, replaced, or shows other leaves."""
        own = self._plain().values()  # Each step asks, so the loops over them run in C.
        try:
            with unwatched():  # `share_memory` changes only the addresses, which lazy ones lack.
                addresses = list(map(Tensor.data_ptr, filterfalse(Lazy.__instancecheck__, own)))
            leaves = list(map(attrgetter("_link.leaves"), own))
            return [self._slots.identities(), marks_of(own), addresses, leaves]
        except (AttributeError, KeyError):  # Some are plain parameters again, or are gone.
            return []

    def note_writes(self, leaves: Leaves) -> None:
        """Add to `leaves.edits` what the parameters that show them were given."""
        last, facts = self._shown
        if last() is leaves and facts and self._facts() == facts:
            return
        self._shown = last, []
        left = []
        for name, own in self._plain().items():
            if (link := link_of(own)) is not None and link.leaves is leaves:
                _note_write(own, link)
                if (new := self._slots.replacement(name)) is not None:
                    leaves.edits[link.name] = new.detach()
                if not _is_on(own, link):
                    left.append(link.storage_in_use())
        move_off(left)

    def show(self, leaves: Leaves) -> None:
        """Every call that gets here has begun with `note_writes`."""
        slots, (last, facts) = self._slots, self._shown
        if last() is leaves and facts:
            return
        for name, own in list(self._plain().items()):
            link = link_of(own)
            if link is not None and link.leaves is not leaves:
                _note_write(own, link)  # The state that it leaves keeps what it was given.
            if (new := slots.replacement(name)) is not None:
                slots.own[name] = own = new
            self._point(own, leaves, name)
        for name in slots.quantised if last() is not leaves else ():
            self._point_quantised(name, leaves)
        slots.put_own()
        self._shown = weakref.ref(leaves), self._facts()

    def _point(self, own: Tensor, leaves: Leaves, name: str) -> None:
        if (link := link_of(own)) is None:
            vars(own)["_link"] = link = Link(leaves, name, _home(own))
            link.views = self._views.pop(name, [])
        elif link.leaves is leaves and [link.marks] == marks_of([own]) and _is_on(own, link):
            return
        link.leaves, link.name = leaves, name
        new = link.tensor()
        become(own, new, class_for(_ShownLazy if isinstance(new, Lazy) else _ShownPlain, type(own)))
        for view in link.views:
            view.follow(own)
        [link.marks] = marks_of([own])
        if is_plain(type(own)):
            link.storage_in_use = weakref.ref(own.untyped_storage())

    def _point_quantised(self, name: str, leaves: Leaves) -> None:
        weight, own = self._slots.quantised[name], self._slots.own[name]
        parts = {suffix: Window(leaves, name + suffix).tensor() for suffix in weight.suffixes}
        held = weight.take_apart(own)
        if not all(is_same_view(held[suffix], part) for suffix, part in parts.items()):
            self.put_quantised(name, parts, is_sharded=isinstance(parts[weight.suffixes[0]], Lazy))

    def put_quantised(self, name: str, parts: Tree, is_sharded: bool = False) -> None:
        weight, own = self._slots.quantised[name], self._slots.own[name]
        packed = parts[weight.suffixes[0]].detach()
        new = weight.assemble(parts)
        cls = class_for(LazyWeight, weight.cls) if isinstance(new, Lazy) else weight.cls
        attributes = dict(vars(new))
        become(own, new, cls)
        vars(own).update(attributes)
        weight.tell_layers(own, packed, bound=is_sharded)

    def release(self, name: str, value_of: Callable[[torch.device, torch.dtype], Tensor]) -> None:
        """Make a parameter a plain one again, on the device and in the dtype that are its own."""
        slots = self._slots
        if (new := slots.replacement(name)) is not None:
            slots.own[name] = new
        own = slots.own[name]
        link = link_of(own)
        with unwatched():
            device = link.home if link and _is_on(own, link) else own.device
            value = value_of(torch.device("cpu") if device.type == "meta" else device, own.dtype)
        become(own, value, own_class(type(own)))
        for key in ("_link", "_moves"):
            vars(own).pop(key, None)
        if link is not None:
            self._views[name] = link.views
            for view in link.views:
                view.follow(own)
        self.forget_shown()

    def forget_shown(self) -> None:
        self._shown = lambda: None, []

    def views(self) -> Mapping[str, Collection[View]]:
        own = self._slots.own
        links = zip(own, map(_LINK, map(vars, own.values())), strict=True)
        return self._views | {name: link.views for name, link in links if link and link.views}


def _home(own: Tensor) -> torch.device:
    if link := link_of(own):
        return link.home
    return torch.device("cpu") if own.is_meta else own.device


def _is_on(own: Tensor, link: Link) -> bool:
    """Whether it has not been moved off the leaf, as by `.data = ...` or `model.cpu()`."""
    memory = link.leaves.memory(link.name)
    return not is_plain(type(own)) if memory is None else is_same_view(own, memory)


def _note_write(own: Tensor, link: Link) -> None:
    """A lazy parameter has told its leaves itself."""
    [marks] = marks_of([own])
    if marks != link.marks and is_plain(type(own)):
        if own.shape == link.leaves.template(link.name).shape:
            link.leaves.edits[link.name] = own.detach()
        link.marks = marks
