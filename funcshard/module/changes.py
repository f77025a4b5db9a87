"""Noticing that the user has changed a module after `fs.init`, which its state does not follow."""

import sys
from functools import reduce
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funcshard.module.slots import Slots, member_dicts, writes_to_each
from funcshard.runtime.messages import listing

ADVICE = "A state keeps the model that fs.init was given. Call fs.init again after such a change."

_STAND_IN = torch.empty(0, device="cpu")
"""For a tensor that has no address, or does not count its writes."""


class _Facts(NamedTuple):
    identity: int
    writes: int
    address: int
    requires_grad: bool
    device: Any


class Changes:
    """`check` costs a few list comparisons, until something differs."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._names = [*slots.parameter_names, *slots.buffer_names]
        self._remember()

    def _remember(self) -> None:
        modules = list(self._slots.model.modules())
        self._dicts = member_dicts(modules)
        self._filled = [members for members in self._dicts if members]
        self._members, self._facts = self._read_members(), self._read_facts()
        self._parameters = {name for name, _ in self._slots.model.named_parameters()}
        self._definitions = {cls: _definition(cls) for cls in set(map(type, modules))}

    def _read_members(self) -> list[int]:
        members = chain.from_iterable(map(methodcaller("values"), self._filled))
        return [sum(map(len, self._dicts)), *map(id, members)]

    def _read_facts(self) -> list[list]:
        """A list for each field of `_Facts`."""
        tensors = self._slots.read_all()
        plain = tensors
        if not {Tensor, nn.Parameter}.issuperset(map(type, tensors)) or any(
            map(Tensor.is_inference, tensors)
        ):
            plain = [t if _is_plain(t) else _STAND_IN for t in tensors]
        columns = (
            map(id, tensors),
            writes_to_each(plain),
            map(Tensor.data_ptr, plain),
            map(attrgetter("requires_grad"), tensors),
            map(attrgetter("device"), tensors),
        )
        return list(map(list, columns))

    def accept_values(self) -> None:
        """The module has been given a state's own values, which is no change to warn of."""
        facts, column = self._read_facts(), _Facts._fields.index("requires_grad")
        facts[column] = self._facts[column]
        self._facts = facts

    def check(self) -> list[str]:
        """What has changed since the last call. Raises if the state no longer fits the module."""
        found = [
            f"the class {cls.__name__} was defined again"
            for cls, definition in self._definitions.items()
            if _definition(cls) is not definition
        ]
        same_members = self._read_members() == self._members
        if not same_members:
            found += self._changed_members()
        try:
            facts = self._read_facts()
        except (KeyError, AttributeError, TypeError):
            self._check_places()
            raise
        if facts != self._facts:
            found += self._changed_tensors(facts)
        if found or not same_members or facts != self._facts:
            self._remember()
        return found

    def _changed_members(self) -> list[str]:
        self._check_places()
        now = dict(self._slots.model.named_parameters(remove_duplicate=False))
        held = set(map(id, now.values()))
        slots = self._slots
        own = {id(holder[key]) for n in slots.parameter_names for holder, key in slots.places[n]}
        lost = [name for name in slots.parameter_names if id(slots.read(name)) not in held]
        if replaced := [name for name in lost if name in now]:
            raise ValueError(
                f"The modules that held {listing(replaced, 3)} were replaced after fs.init, so the "
                f"new ones would not train. {ADVICE}"
            )
        added = [n for n, p in now.items() if id(p) not in own and n not in self._parameters]
        lost = [name for name in lost if name in self._parameters]
        return _described({"were added": added, "were removed": lost})

    def _check_places(self) -> None:
        places = self._slots.places
        gone = [
            name
            for name in self._names
            if any(key not in holder or holder[key] is None for holder, key in places[name])
        ]
        if gone:
            raise ValueError(f"The model has lost {listing(gone, 3)} since fs.init. {ADVICE}")

    def _changed_tensors(self, facts: list[list]) -> list[str]:
        switched, written = [], []
        for name, new, old in zip(
            self._names, map(_Facts, *facts), map(_Facts, *self._facts), strict=True
        ):
            if new.requires_grad != old.requires_grad:
                switched.append(name)
            elif new != old and new.device == old.device and new.device.type != "meta":
                written.append(name)  # Moving a module away, to free its memory, is no change.
        return _described({"had requires_grad changed": switched, "were changed": written})


def _described(names: dict[str, list[str]]) -> list[str]:
    return [f"{listing(found, 3)} {what}" for what, found in names.items() if found]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and not tensor.is_inference()


def _definition(cls: type) -> object:
    """What the name of `cls` stands for now. Running a notebook's cell again changes that."""
    module = sys.modules.get(cls.__module__)
    return reduce(
        lambda o, name: getattr(o, "__dict__", {}).get(name), cls.__qualname__.split("."), module
    )
