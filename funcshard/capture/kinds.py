"""Kinds of input. A graph serves all calls that differ in nothing but their tensors' values."""

import hashlib
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import chain
from operator import attrgetter, is_not
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from funcshard.capture import static
from funcshard.data.batch import Split
from funcshard.data.containers import SCALARS, Attribute, attributes, fields, is_sequence, replaced
from funcshard.module.attribute_index import Reading
from funcshard.module.operators import is_dense
from funcshard.module.slots import Slots, module_hook_ids
from funcshard.runtime.messages import digest
from funcshard.state.storage import Storage
from funcshard.step.hooks import of_trainable
from funcshard.step.inputs import Arguments

_Place = tuple[int, str]
"""The id of a module's `__dict__`, and a key in it."""

_DEPTH = 4
"""How many containers deep an argument's attribute is compared. They may refer to each other."""


class Kind:
    """A call's inputs, as its `tensors` and as `facts` about all the rest."""

    def __init__(self, arguments: Arguments, split: Split) -> None:
        self._arguments, self._split = arguments, split
        self.facts: dict[str, Any] = {}
        """Keyed by descriptions, which a warning quotes."""
        self.kept: list[object] = []
        """The objects that are compared by `id`, kept alive so that no other gets that `id`."""
        self.tensors: list[Tensor] = []
        self.paths: list[str] = []
        """Where each of the `tensors` is in the inputs."""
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
        self.paths.append(path)
        return tensor

    def _walk(self, take: Callable[[str, Tensor], Tensor]) -> tuple[Arguments, Split]:
        def visit(node: Any, path: str, in_batch: bool = False) -> Any:
            if isinstance(node, Tensor):
                return take(path, node)
            if (children := _children(node, in_batch)) is None:
                self._note_constant(node, path)
                return node
            self.facts[path] = type(node), *children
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
        self.facts[path] = _fact(value, self.kept)
        if any(value is each.model.slots.model for each in self._arguments.storages):
            return  # `Kinds` looks into a state's model, at less cost.
        for key, attribute in attributes(value).items() if type(value) not in SCALARS else ():
            self.facts[_step(path, key)] = _nested(attribute, self.kept, _DEPTH)
        if isinstance(value, nn.Module):  # A teacher's weights may have been given new memory.
            tensors = filter(is_dense, chain(value.parameters(), value.buffers()))
            self.facts[f"the memory of {path}"] = digest([*map(Tensor.data_ptr, tensors)])
            self.facts[f"the mode of {path}"] = tuple(each.training for each in value.modules())


def watch_arguments(arguments: Arguments) -> Callable[[], list[str]]:
    """Returns a function that lists what has changed in them since, other than tensors' values."""

    def read() -> tuple[dict[str, Any], Kind]:
        kind = Kind(arguments, Split([], 0))
        tensors = zip(kind.paths, kind.tensors, strict=True)
        return kind.facts | {path: (kind.facts[path], id(t)) for path, t in tensors}, kind

    before = read()  # The `Kind` in it keeps the objects alive, so their ids stay unique.

    def changes() -> list[str]:
        old, new = before[0], read()[0]
        return [path for path in old | new if old.get(path) != new.get(path)]

    return changes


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


def _nested(value: Any, kept: list[object], depth: int) -> Hashable:
    """Numbers and strings by value, in containers too, and all else by identity."""
    if type(value) in SCALARS or isinstance(value, torch.Size | torch.device):
        return repr(value)
    children = depth and (attributes(value) if isinstance(value, Namespace) else fields(value))
    if not isinstance(children, dict):
        return _identity(value, kept)
    return tuple((key, _nested(child, kept, depth - 1)) for key, child in children.items())


def _identity(value: Any, kept: list[object]) -> Hashable:
    kept.append(value)
    return f"the {type(value).__name__} at {id(value):#x}"


class Kinds:
    """Works out the `Kind` of each call of one step function, including its models' facts."""

    def __init__(self) -> None:
        self._models: WeakKeyDictionary[Slots, _Attributes] = WeakKeyDictionary()

    def __call__(self, arguments: Arguments, split: Split) -> Kind:
        kind, device = Kind(arguments, split), arguments.storages[0].shard_group.device
        for number, storage in enumerate(arguments.storages):
            whose = f"the model of further state {number}" if number else "the model"
            kind.facts |= {f"{what} of {whose}": fact for what, fact in self._of(storage, kind)}
        is_on = torch.is_autocast_enabled(device.type)
        kind.facts["autocast"] = is_on and torch.get_autocast_dtype(device.type)
        return kind

    def _of(self, storage: Storage, kind: Kind) -> Iterator[tuple[str, Hashable]]:
        """The facts of a model. While it is unchanged, they take no Python call per module."""
        slots = storage.model.slots
        hooks = [(name, *map(list, each)) for name, each in of_trainable(storage).items()]
        yield "the memory", static.memory_of(storage).serial
        yield "the mode", bytes(map(bool, map(attrgetter("training"), slots.modules))).hex()
        yield "a hook", (module_hook_ids(slots.modules), digest(hooks))
        yield "requires_grad", frozenset(slots.paused)
        yield (
            "an attribute",
            (self._attributes(slots).fact(slots, kind.kept), repr(storage.attributes)),
        )

    def _attributes(self, slots: Slots) -> "_Attributes":
        if slots not in self._models:
            self._models[slots] = _Attributes()
        return self._models[slots]

    @contextmanager
    def watching(self, arguments: Arguments, *, undo: bool = False) -> Iterator[dict[str, Any]]:
        """After the block, what it yields has the attributes of modules that were changed, by
        name, with the values that they had. With `undo`, they have those again."""
        changes: dict[str, Any] = {}
        with ExitStack() as stack:
            for slots in (each.model.slots for each in arguments.storages):
                stack.enter_context(self._attributes(slots).watching(slots, changes, undo))
            yield changes


class _Attributes:
    """The plain attributes of a model's modules, such as a dropout's rate, and the items of those
    that are lists and dicts, such as an adapter's scale.

    An attribute that forward has set more than once is an output, such as the last shape or
    activation. It is left out, or each run would make the next call a new kind.
    """

    def __init__(self) -> None:
        self._times_set = Counter[_Place]()
        self._dicts: list[dict] = []
        self._lists: list[list] = []
        self._seen: list[Any] = [self]
        self._fact = ""

    def fact(self, slots: Slots, kept: list[object]) -> str:
        reading = slots.attributes.read()
        now = self._objects(reading)
        if len(now) != len(self._seen) or any(map(is_not, now, self._seen)):
            values = {p: v for p, v in _by_place(reading).items() if self._times_set[p] < 2}
            self._dicts = [value for value in values.values() if isinstance(value, dict)]
            self._lists = [value for value in values.values() if isinstance(value, list)]
            self._seen, self._fact = self._objects(reading), digest(_facts(values, []))
        kept.append(self._seen)
        return self._fact

    def _objects(self, reading: Reading) -> list[Any]:
        inside = chain(self._dicts, map(dict.values, self._dicts), self._lists)
        return [*reading.values, *chain.from_iterable(inside)]

    @contextmanager
    def watching(self, slots: Slots, changes: dict[str, Any], undo: bool) -> Iterator[None]:
        old, kept = _by_place(slots.attributes.read()), list[object]()
        before = _facts(old, kept)
        items = {place: copy(v) for place, v in old.items() if undo and isinstance(v, dict | list)}
        try:
            yield
        finally:
            after = _facts(_by_place(slots.attributes.read()), kept)
            places = [place for place in before | after if before.get(place) != after.get(place)]
            self._times_set.update(places)
            self._seen = [self]
            holders = {
                id(vars(each)): (path, vars(each)) for path, each in slots.named_modules.items()
            }
            for place in places:
                (path, holder), key = holders[place[0]], place[1]
                changes[f"{path}.{key}".lstrip(".")] = old.get(place)
                if undo and place in old:
                    holder[key] = _refilled(old[place], items.get(place))
                elif undo:
                    del holder[key]


def _refilled(value: Any, items: dict | list | None) -> Any:
    if isinstance(items, list):
        value[:] = items
    elif items is not None:
        value.clear()
        value.update(items)
    return value


def _by_place(reading: Reading) -> dict[_Place, Any]:
    places = zip(map(id, reading.listing.holders), reading.listing.keys, strict=True)
    return dict(zip(places, reading.values, strict=True))


def _facts(values: dict[_Place, Any], kept: list[object]) -> dict[_Place, Hashable]:
    return {p: _nested(v, kept, isinstance(v, dict | list | tuple)) for p, v in values.items()}
