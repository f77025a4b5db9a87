"""Modules' scalar attributes, which have to stay in step with the tensors that they describe."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from funcshard.module.attribute_index import MODULE_INTERNALS
from funcshard.module.slots import Attributes, Slots, module_hook_ids

_SCALARS = (int, float, bool, type(None))
_ABSENT: Any = ()


class Snapshot:
    """The attributes of all modules at one moment."""

    def __init__(self, slots: Slots) -> None:
        self._modules, self._numbers = slots.named_modules, slots.numbers
        self._reading = slots.attributes.read()
        self._next_hook = RemovableHandle.next_id

    def changes(self, paths: Iterable[str] | None = None) -> Attributes:
        """The scalars that have been set since, in all modules or in those at `paths`."""
        found = {}
        for path in self._modules if paths is None else paths:
            own = self.of_module(path)
            found[path] = {
                key: value
                for key, value in vars(self._modules[path]).items()
                if value is not (old := own.get(key, _ABSENT))
                and _is_scalar(value)
                and (old is _ABSENT or _is_scalar(old))
                and key not in MODULE_INTERNALS
            }
        return found

    def flags(self) -> Attributes:
        """The booleans among the `changes`, such as one that says that an adapter is merged."""
        flags = {
            path: {key: value for key, value in values.items() if isinstance(value, bool)}
            for path, values in self.changes().items()
        }
        return {path: values for path, values in flags.items() if values}

    def of_module(self, path: str) -> dict[str, Any]:
        return self._reading.of_module(self._numbers[path])

    def undo(self, changes: Attributes) -> None:
        for path, values in changes.items():
            own = self.of_module(path)
            keys = [key for key in values if not self._notes_hooks(path, values[key])]
            _set(vars(self._modules[path]), {key: own.get(key, _ABSENT) for key in keys})

    def _notes_hooks(self, path: str, value: object) -> bool:
        """New hooks stay, so a flag that says so must too, or they would be registered twice."""
        if value is not True or RemovableHandle.next_id == self._next_hook:
            return False
        hooks = module_hook_ids(list(self._modules[path].modules()))
        return max(hooks, default=-1) >= self._next_hook


class LiveAttributes:
    """The attributes that go with buffers, as one module shows them.

    A rotary embedding that grows its table also records the new length in an attribute. If the
    buffer were dropped or taken from another rank while the attribute stayed, the module would
    trust a table that it no longer has. So when forward replaces a module's buffer, its changes to
    that module's scalar attributes go wherever the buffers go.
    """

    def __init__(self, slots: Slots) -> None:
        self._modules = slots.named_modules
        self._first: Attributes = {}
        """What each attribute was before any state had it."""
        self._put: Attributes = {}

    def put(self, attributes: Attributes) -> None:
        for path in self._first.keys() | attributes.keys():
            current, first = vars(self._modules[path]), self._first.setdefault(path, {})
            values = attributes.get(path, {})
            first.update({key: current.get(key, _ABSENT) for key in values.keys() - first.keys()})
            _set(current, first | values)
        self._put = attributes

    def edits(self) -> Attributes:
        """Those that have been set since the last `put`."""
        found: Attributes = {}
        for path, first in self._first.items():
            for key, old in (first | self._put.get(path, {})).items():
                new = vars(self._modules[path]).get(key, _ABSENT)
                if new is not old and _is_scalar(new):
                    found.setdefault(path, {})[key] = _plain(new)
        return found

    @contextmanager
    def borrowed(self, before: Snapshot) -> Iterator[None]:
        put = self._put
        try:
            yield
        finally:
            before.undo(self._first)
            self._put = put

    def changed(self, before: Snapshot, buffers: Iterable[str], old: Attributes) -> Attributes:
        """`old`, with what forward has changed in the modules whose `buffers` it has replaced."""
        paths = {name.rpartition(".")[0] for name in buffers} | old.keys()
        changes = before.changes(paths)
        for path, values in changes.items():
            first, was = self._first.setdefault(path, {}), before.of_module(path)
            first.update({key: was.get(key, _ABSENT) for key in values.keys() - first.keys()})
        now = {path: vars(self._modules[path]) for path in changes}
        keys = {path: [*old.get(path, ()), *values] for path, values in changes.items()}
        return {
            path: {
                key: _plain(now[path][key]) for key in each if _is_scalar(now[path].get(key, ()))
            }
            for path, each in keys.items()
        }


def _set(attributes: dict[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        if value is _ABSENT:
            attributes.pop(key, None)
        else:
            attributes[key] = value


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _is_scalar(value: object) -> bool:
    """A length that was computed from positions is a tensor without dimensions."""
    return type(value) in _SCALARS or (type(value) is Tensor and value.ndim == 0)
