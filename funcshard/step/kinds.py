"""Kinds of input. A graph serves all calls that differ in nothing but their tensors' values."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter, is_not
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from funcshard.data.batch import Split
from funcshard.data.containers import SCALARS, Attribute, attributes, fields, is_sequence, replaced
from funcshard.functional.attribute_index import Reading
from funcshard.functional.messages import digest
from funcshard.functional.slots import Slots, count_module_hooks
from funcshard.graphs.operators import is_dense
from funcshard.state.storage import Storage
from funcshard.step.hooks import hooks_to_run
from funcshard.step.inputs import Arguments

_Place = tuple[int, str]
"""The id of a module's `__dict__`, and a key in it."""


class Kind:
    """A call's inputs, as its `tensors` and as `facts` about all the rest."""

    def __init__(self, arguments: Arguments, split: Split, changed: set[str]) -> None:
        self._arguments, self._split, self._changed = arguments, split, changed
        self.facts: dict[str, Any] = {}
        """By the words that a warning would use for each."""
        self.kept: list[object] = []
        """What has its id among the facts, and so must not be freed."""
        self.tensors: list[Tensor] = []
        self.containers: set[str] = set()
        self._walk(self._note)

    @property
    def key(self) -> Hashable:
        return tuple(self.facts.items())

    def with_tensors(self, tensors: list[Tensor]) -> tuple[Arguments, Split]:
        """The inputs, with aliases of `tensors` that the loss function may reshape or flag."""
        pairs = zip(tensors, self.tensors, strict=True)
        aliases = (new.detach().requires_grad_(old.requires_grad) for new, old in pairs)
        return self._walk(lambda *_: next(aliases))

    def _note(self, path: str, tensor: Tensor) -> Tensor:
        if not is_dense(tensor):
            raise ValueError(f"capture=True takes dense tensors only, which {path} is not.")
        strides = "" if tensor.is_contiguous() else f" with strides {tensor.stride()}"
        flag = " that requires a gradient" * tensor.requires_grad
        self.facts[path] = f"{tuple(tensor.shape)} of {tensor.dtype}{strides}{flag}"
        self.tensors.append(tensor)
        return tensor

    def _walk(self, take: Callable[[str, Tensor], Tensor]) -> tuple[Arguments, Split]:
        def visit(node: Any, path: str, in_batch: bool = False) -> Any:
            if isinstance(node, Tensor):
                return take(path, node)
            children = None if path in self._changed else _children(node, in_batch)
            if children is None:
                self._note_constant(node, path)
                return node
            self.facts[path] = type(node), *children
            self.containers.add(path)
            new = {key: visit(child, _step(path, key), in_batch) for key, child in children.items()}
            changes = {key: child for key, child in new.items() if child is not children[key]}
            return replaced(node, changes) if changes else node

        (args, kwargs, storages), (parts, size) = self._arguments, self._split
        parts = list(parts)
        names = ["batch"] if len(parts) == 1 else [f"microbatch {i}" for i in range(len(parts))]
        parts = [(visit(part, name, True), n) for name, (part, n) in zip(names, parts, strict=True)]
        self.facts["the number of examples"] = size, *(int(examples) for _, examples in parts)
        args = [visit(each, f"args[{number}]") for number, each in enumerate(args)]
        kwargs = {key: visit(each, key) for key, each in kwargs.items()}
        return Arguments(args, kwargs, storages), Split(parts, size)

    def _note_constant(self, value: Any, path: str) -> None:
        if path in self._changed:
            self.facts[path] = _identity(value, self.kept)
            return
        self.facts[path] = _fact(value, self.kept)
        for key, attribute in attributes(value).items() if type(value) not in SCALARS else ():
            if (inner := _step(path, key)) not in self._changed:
                self.facts[inner] = _shallow(attribute, self.kept)


def _children(node: Any, in_batch: bool) -> dict[Any, Any] | None:
    if is_sequence(node) and SCALARS.issuperset(map(type, node)):
        return None
    if (children := fields(node)) is not None or not in_batch or callable(node):
        return children
    found = attributes(node)  # A loader makes a new object for each batch.
    return found if any(isinstance(value, Tensor) for value in found.values()) else None


def _step(path: str, key: Any) -> str:
    return f"{path}.{key.name}" if isinstance(key, Attribute) else f"{path}[{key!r}]"


def _fact(value: Any, kept: list[object]) -> Any:
    if isinstance(value, np.ndarray):  # It is on the host, so a graph holds its values.
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()[:8]
    if type(value) in SCALARS or is_sequence(value):
        return repr(value)
    if isinstance(value, set):
        return frozenset(value)
    by_value = isinstance(value, Hashable) and type(value).__eq__ is not object.__eq__
    return (type(value), value) if by_value else _identity(value, kept)


def _shallow(value: Any, kept: list[object]) -> Hashable:
    return repr(value) if type(value) in SCALARS else _identity(value, kept)


def _identity(value: Any, kept: list[object]) -> Hashable:
    kept.append(value)
    return f"the {type(value).__name__} at {id(value):#x}"


class Kinds:
    """Tells the kinds of one step function's calls.

    What the loss function itself changes is its own record, such as a list to log into or a cache.
    That is left out, or each capture would make the next call a new kind.
    """

    def __init__(self) -> None:
        self._changed: set[str] = set()
        self._models: WeakKeyDictionary[Slots, _Attributes] = WeakKeyDictionary()

    def __call__(self, arguments: Arguments, split: Split) -> Kind:
        kind, device = (
            Kind(arguments, split, self._changed),
            arguments.storages[0].shard_group.device,
        )
        for number, storage in enumerate(arguments.storages):
            whose = f"the model of further state {number}" if number else "the model"
            kind.facts |= {f"{what} of {whose}": fact for what, fact in self._of(storage, kind)}
        is_on = torch.is_autocast_enabled(device.type)
        kind.facts["autocast"] = is_on and torch.get_autocast_dtype(device.type)
        return kind

    def _of(self, storage: Storage, kind: Kind) -> Iterator[tuple[str, Hashable]]:
        """No Python runs for each module or leaf, as long as they stay as they were."""
        slots = storage.model.slots
        hooks = [(name, *map(list, each)) for name, each in hooks_to_run(storage).items()]
        yield "the memory", storage.static_memory().serial
        yield "the mode", bytes(map(bool, map(attrgetter("training"), slots.modules))).hex()
        yield "a hook", (count_module_hooks(slots.modules), digest(hooks))
        yield "requires_grad", frozenset(slots.paused)
        yield (
            "an attribute",
            (self._attributes(slots).fact(slots, kind.kept), repr(storage.attributes)),
        )

    def _attributes(self, slots: Slots) -> "_Attributes":
        return self._models.setdefault(slots, _Attributes())

    def watch(self, arguments: Arguments) -> Callable[[], dict[str, Any]]:
        """Call the result after the loss function has run. It returns the attributes of modules
        that were changed, by name, with the values that they had."""
        alone, models = Split([], 0), [each.model.slots for each in arguments.storages]
        before = Kind(arguments, alone, self._changed)
        readings = [slots.attributes.read() for slots in models]

        def end() -> dict[str, Any]:
            old, new = before.facts, Kind(arguments, alone, self._changed).facts
            roots = [f"args[{i}]" for i in range(len(arguments.args))] + list(arguments.kwargs)
            for path in {path for path in old | new if old.get(path) != new.get(path)}:
                root = next(r for r in roots if path == r or path.startswith((f"{r}.", f"{r}[")))
                # An object counts by its identity anyway, so its other attributes still can.
                self._changed.add(root if root in before.containers else path)
            changes: dict[str, Any] = {}
            for slots, reading in zip(models, readings, strict=True):
                changes |= self._attributes(slots).leave_out_changes(slots, reading)
            return changes

        return end


class _Attributes:
    """The plain attributes of a model's modules, such as a dropout's rate."""

    def __init__(self) -> None:
        self._left_out: set[_Place] = set()
        self._values: list[Any] | None = None
        self._fact = ""

    def fact(self, slots: Slots, kept: list[object]) -> str:
        reading, old = slots.attributes.read(), self._values
        if old is None or len(old) != len(reading.values) or any(map(is_not, old, reading.values)):
            values = _by_place(reading).items()
            facts = [(place, _shallow(v, [])) for place, v in values if place not in self._left_out]
            self._values, self._fact = reading.values, digest(facts)
        kept.append(self._values)
        return self._fact

    def leave_out_changes(self, slots: Slots, before: Reading) -> dict[str, Any]:
        old, new = _by_place(before), _by_place(slots.attributes.read())
        places = [p for p in old | new if p not in old or p not in new or not _same(old[p], new[p])]
        self._left_out.update(places)
        self._values = None
        paths = {id(vars(module)): path for path, module in slots.named_modules.items()}
        return {f"{paths[at]}.{key}".lstrip("."): old.get((at, key)) for at, key in places}


def _by_place(reading: Reading) -> dict[_Place, Any]:
    places = zip(map(id, reading.listing.holders), reading.listing.keys, strict=True)
    return dict(zip(places, reading.values, strict=True))


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) in SCALARS and repr(first) == repr(second))
