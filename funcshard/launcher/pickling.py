"""Pickling what is sent to ranks, and what those of `launch` send back.

Functions and classes from a script or a notebook cell travel by value, with their source lines.
On the way back they travel as numbers: cloudpickle would overwrite the methods of the caller's
class with copies, which no longer see the notebook's variables.
"""

import inspect
import io
import itertools
import linecache
import marshal
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple, cast

import cloudpickle

from funcshard.distributed.shard_group import is_distributed

Definitions = Sequence[object]
"""The functions and classes that a job took by value, in the same order on both sides."""

_serials = itertools.count()


class Outcome(NamedTuple):
    value: Any
    """The result, or the exception if there is a `trace`."""
    trace: str | None
    time: float


class _Pickler(cloudpickle.Pickler):
    def __init__(self, known: Definitions = ()) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.definitions: list[object] = []
        self.filenames: set[str] = set()
        self._numbers = {id(definition): number for number, definition in enumerate(known)}

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if is_distributed(value):
            raise TypeError("A DTensor holds one rank's shard. Make it whole with fs.gather.")
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            # cloudpickle knows plain modules only, unlike `torch.ops` or `torch.backends.cudnn`.
            return pkgutil.resolve_name, (value.__name__,)
        if isinstance(value, CodeType):
            self.filenames.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name.
        if (reduction := super().reducer_override(value)) is not NotImplemented:
            self.definitions.append(value)
        return reduction


def pack_job(fn: Callable[..., Any], args: tuple) -> tuple[bytes, Definitions]:
    if not callable(fn):
        raise TypeError(
            f"fs.launch needs a function, not a {type(fn).__name__}. "
            "Write fs.launch(train, *args, nprocs=2), and not fs.launch(train(*args), nprocs=2)."
        )
    try:
        return pack((fn, args))
    except Exception as error:
        raise TypeError(
            f"fs.launch cannot send {_unsendable(fn, args)} to the ranks. Make it inside the "
            f"function that you launch. The cause: {error}"
        ) from error


def pack(value: object) -> tuple[bytes, Definitions]:
    pickler = _Pickler()
    pickler.dump(value)
    definitions = list(pickler.definitions)
    cells = {
        name: linecache.getlines(name) for name in pickler.filenames if not os.path.exists(name)
    }
    pickler.dump((definitions, cells))  # The same pickler refers back to what it has sent.
    return pickler.file.getvalue(), definitions


def unpack(packed: bytes) -> tuple[Any, Definitions]:
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    value = unpickler.load()
    definitions, cells = unpickler.load()
    for name, lines in cells.items():  # With no mtime, linecache never looks for a file.
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    scopes = {id(f.__globals__): f.__globals__ for f in definitions if inspect.isfunction(f)}
    for variables in scopes.values():
        _Scope(variables).register()
    return value, definitions


class _Scope:
    """Stands in for the module of functions that came by value, with copies of their globals.

    `torch.compile` looks globals up in `sys.modules[__name__]`. The rank's own module of that name
    lacks them, or has other values.
    """

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables

    def register(self) -> None:
        self.__name__ = f"{vars(self).get('__name__', '__main__')}.sent_{next(_serials)}"
        sys.modules[self.__name__] = cast(ModuleType, self)


def pack_outcome(outcome: Outcome, definitions: Definitions) -> bytes:
    pickler = _Pickler(definitions)
    pickler.dump(outcome)
    return pickler.file.getvalue()


def unpack_outcome(packed: bytes, definitions: Definitions) -> Outcome:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return definitions[number]

    return Unpickler(io.BytesIO(packed)).load()


def _unsendable(fn: Callable[..., Any], args: tuple) -> str:
    parts = {f"argument {number}": arg for number, arg in enumerate(args, start=1)}
    if inspect.isfunction(fn):
        scope = inspect.getclosurevars(fn)
        used = {**scope.globals, **scope.nonlocals}
        parts |= {f"`{name}`, which {fn.__name__} uses,": value for name, value in used.items()}
    for description, part in parts.items():
        try:
            _Pickler().dump(part)
        except Exception:
            return description
    return "something that the function uses"
