"""Lightning comes as two packages with the same code, whose classes are strangers to each other."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def in_use() -> list[Any]:
    """Those that have been imported, or else those that are installed. An import takes seconds."""
    installed = (name for name in _NAMES if find_spec(name.partition(".")[0]))
    return list(map(import_module, [name for name in _NAMES if name in sys.modules] or installed))


def package_of(thing: object) -> Any:
    """Of a trainer, module, callback, plugin or accelerator."""
    modules = [kind.__module__ for kind in type(thing).__mro__]
    return next(sys.modules[n] for n in _NAMES if any(m.startswith(f"{n}.") for m in modules))
