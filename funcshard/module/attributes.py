"""Modules' scalar attributes, which have to stay in step with the tensors that they describe."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from funcshard.module.attribute_index import MODULE_INTERNALS
from funcshard.module.slots import Attributes, Slots

_SCALARS = (int, float, bool, type(None))
_ABSENT: Any = ()


class Snapshot:
    """The attributes of all modules at one moment."""

    def __init__(self, slots: Slots) -> None:
        self._modules, self._numbers = slots.named_modules, slots.numbers
        self._reading = slots.attributes.read()

    def changes(self, paths: Iterable[str] | None = None) -> Attributes:
        """The scalars that have been set since, in all modules or in those at `paths`."""
        found = {}
        for path in self._modules if paths is None else paths:
            own = self._reading.of_module(self._numbers[path])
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

    def undo(self, changes: Attributes) -> None:
        for path, values in changes.items():
            own, current = self._reading.of_module(self._numbers[path]), vars(self._modules[path])
            for key in values:
                if key in own:
                    current[key] = own[key]
                else:
                    del current[key]


@contextmanager
def bound(
    slots: Slots, attributes: Attributes, own: Snapshot, take_late: bool = False
) -> Iterator[Attributes]:
    """`slots.borrowed()`, with `attributes` set. What it yields holds the new ones after exit.

    A rotary embedding that grows its table also records the new length in an attribute. If the
    buffer were dropped or taken from another rank while the attribute stayed, the module would
    trust a table that it no longer has. So when forward replaces a module's buffer, its changes to
    that module's scalar attributes go wherever the buffers go.
    """
    new: Attributes = {}
    with slots.borrowed(take_late):
        try:
            for path, values in attributes.items():
                vars(slots.named_modules[path]).update(values)
            yield new
        finally:
            names = [*slots.replaced(slots.buffers())]
            names += slots.late_buffers().keys() - slots.buffers().keys() if take_late else ()
            changes = own.changes({name.rpartition(".")[0] for name in names} | attributes.keys())
            own.undo(changes)
            for path, values in changes.items():
                new[path] = {k: v.item() if isinstance(v, Tensor) else v for k, v in values.items()}


def _is_scalar(value: object) -> bool:
    """A length that was computed from positions is a tensor without dimensions."""
    return type(value) in _SCALARS or (type(value) is Tensor and value.ndim == 0)
