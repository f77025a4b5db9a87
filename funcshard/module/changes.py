"""Noticing that the user has added, removed or replaced a module's members after `fs.init`."""

import sys
from collections.abc import Iterable
from functools import reduce
from itertools import chain, compress
from operator import methodcaller, ne
from typing import NoReturn

import torch
from torch import Tensor

from funcshard.module.slots import Slots, children_of, member_dicts
from funcshard.module.tracked import unwatched
from funcshard.runtime.messages import listing

ADVICE = "A state keeps the layers that fs.init was given. Call fs.init again after such a change."


class Changes:
    """`check` costs a list comparison, until something differs."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._plain = [name for name in slots.own if name not in slots.quantised]
        self._shapes = self._read_shapes()
        self._remember()

    def _remember(self) -> None:
        modules = list(self._slots.model.modules())
        self._dicts = member_dicts(modules)
        self._children = [(each, type(each), dict(children_of(each))) for each in modules]
        self._filled = [members for members in self._dicts if members]
        self._members = self._read_members()
        self._parameters = {name for name, _ in self._slots.model.named_parameters()}
        self._definitions = {cls: _definition(cls) for cls in set(map(type, modules))}

    def _read_shapes(self) -> list[torch.Size]:
        with unwatched():
            return list(map(Tensor.size, map(self._slots.own.__getitem__, self._plain)))

    def _read_members(self) -> list[int]:
        members = chain.from_iterable(map(methodcaller("values"), self._filled))
        return [sum(map(len, self._dicts)), *map(id, members)]

    def check(self) -> list[str]:
        """What has changed since the last call. Raises if the state no longer fits the module."""
        if (shapes := self._read_shapes()) != self._shapes:
            _refuse(compress(self._plain, map(ne, shapes, self._shapes)))
        if not self._slots.has_its_buffers():
            self._check_places(self._slots.buffer_names)
        found = [
            f"the class {cls.__name__} was defined again"
            for cls, definition in self._definitions.items()
            if _definition(cls) is not definition
        ]
        if (members_differ := self._read_members() != self._members) or found:
            found += self._changed_members() if members_differ else []
            self._remember()
        return found

    def undo(self) -> None:
        """Take back what a forward that was cut short has left, such as a parametrization."""
        for module, cls, children in self._children:
            if list(children_of(module).keys()) != list(children):
                module.__class__ = cls
                children_of(module).clear()
                children_of(module).update(children)

    def _changed_members(self) -> list[str]:
        slots = self._slots
        self._check_places(slots.parameter_names)
        now = dict(slots.model.named_parameters(remove_duplicate=False))
        held = set(map(id, now.values()))
        lost = [name for name in slots.parameter_names if id(slots.read(name)) not in held]
        if replaced := [name for name in lost if name in now]:
            raise ValueError(
                f"The modules that held {listing(replaced, 3)} were replaced after fs.init, so the "
                f"new ones would not train. {ADVICE}"
            )
        if odd := [name for name in slots.parameter_names if not self._still_fits(name)]:
            _refuse(odd)
        slots.take_over_hooks()
        own = set(slots.identities())
        added = [n for n, p in now.items() if id(p) not in own and n not in self._parameters]
        if idle := [name for name in added if now[name].requires_grad]:
            raise ValueError(
                f"{listing(idle, 3)} were added after fs.init, so they would not train. {ADVICE}"
            )
        lost = [name for name in lost if name in self._parameters]
        changes = {"were added": added, "were removed": lost}
        return [f"{listing(names, 3)} {what}" for what, names in changes.items() if names]

    def _still_fits(self, name: str) -> bool:
        slots, own = self._slots, self._slots.own[name]
        now = (holder[key] for holder, key in slots.places[name])
        is_left = all(each is own or each.is_meta for each in now)
        return is_left or name in slots.quantised or slots.replacement(name) is not None

    def _check_places(self, names: list[str]) -> None:
        places = self._slots.places
        gone = [n for n in names if any(k not in h or h[k] is None for h, k in places[n])]
        if gone:
            raise ValueError(f"The model has lost {listing(gone, 3)} since fs.init. {ADVICE}")


def _refuse(names: Iterable[str]) -> NoReturn:
    raise ValueError(f"{listing(names, 3)} were resized, tied or untied after fs.init. {ADVICE}")


def _definition(cls: type) -> object:
    """What the name of `cls` stands for now. Running a notebook's cell again changes that."""
    module = sys.modules.get(cls.__module__)
    return reduce(
        lambda o, name: getattr(o, "__dict__", {}).get(name), cls.__qualname__.split("."), module
    )
