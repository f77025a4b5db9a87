"""The plain numbers that a module keeps about a buffer that it replaces.

A rotary embedding that grows its table also records the new length in an attribute. If the buffer
were dropped (by `bind`, a skipped step or a repeat) or taken from another rank while the attribute
stayed, the module would trust a table that it no longer has. So when forward replaces a module's
buffer, its changes to that module's scalar attributes go wherever the buffers go.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from funcshard.functional.slots import Slots

Attributes = dict[str, dict[str, Any]]
"""By module name, the attributes that differ from the module's own."""

_SCALARS = (int, float, bool, type(None))


@contextmanager
def bound(slots: Slots, attributes: Attributes) -> Iterator[Attributes]:
    """`slots.borrowed()`, with `attributes` set. What it yields holds the new ones after exit."""
    own = {
        path: {key: value for key, value in vars(module).items() if _is_scalar(value)}
        for path, module in slots.buffer_owners.items()
    }
    new: Attributes = {}
    with slots.borrowed():
        try:
            for path, values in attributes.items():
                vars(slots.buffer_owners[path]).update(values)
            yield new
        finally:
            for path in {name.rpartition(".")[0] for name in slots.replaced()} | attributes.keys():
                current = vars(slots.buffer_owners[path])
                new[path] = {
                    key: value.item() if isinstance(value, Tensor) else value
                    for key, old in own[path].items()
                    if _is_scalar(value := current.get(key, ()))
                    and value is not old
                    and key != "training"
                }
                current.update({key: own[path][key] for key in new[path]})


def _is_scalar(value: object) -> bool:
    """A length that was computed from positions is a tensor without dimensions."""
    return type(value) in _SCALARS or (type(value) is Tensor and value.ndim == 0)
