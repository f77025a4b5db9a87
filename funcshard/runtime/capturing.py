"""What the code of a step has to know of `capture=True`. The rest is in `funcshard.capture`."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, NoReturn, Protocol, TypeVar

from torch import Tensor

from funcshard.runtime.tracebacks import users_lines

F = TypeVar("F", bound=Callable[..., Any])


class Watcher(Protocol):
    """Sees the operators of a step that is being warmed up or recorded."""

    records: bool
    refuses_reads: bool
    sees_operators: bool

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict, transfer: bool) -> Any:
        """Run the call as one opaque operator."""

    def constant(self, tensor: Tensor) -> Tensor:
        """A device copy of a host tensor, which lives as long as the CUDA graph."""

    def seeded(self, key: tuple[int, ...]) -> AbstractContextManager[None]:
        """The block's random draws depend on `key` alone, which each replay gives anew."""


watcher: Watcher | None = None


def is_recording() -> bool:
    return watcher is not None and watcher.records


def refuse(cause: str) -> NoReturn:
    lines = "".join(f"\n  {line}" for line in users_lines(traceback.walk_stack(sys._getframe())))
    raise ValueError(f"This step cannot be captured: it {cause}. Or use capture=False.{lines}")


def reading() -> AbstractContextManager[None]:
    """Allow host reads in this block. Their results must not affect what is recorded."""
    return _switched_off("refuses_reads")


@contextmanager
def unseen() -> Iterator[None]:
    """The block's operators are neither checked nor recorded."""
    with _switched_off("sees_operators"):
        yield


def _switched_off(switch: str) -> AbstractContextManager[None]:
    return nullcontext() if watcher is None else setting(watcher, switch, False)


@contextmanager
def setting(target: object, name: str, value: object) -> Iterator[None]:
    outer = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, outer)


def _opaque(function: Callable[..., Any], transfer: bool) -> Any:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if watcher is None:
            return function(*args, **kwargs)
        return watcher.call(function, args, kwargs, transfer)

    return call


def kernel(function: F) -> F:
    """Marks a function that bypasses torch's dispatcher, so that it is recorded as one call."""
    return _opaque(function, transfer=False)


def transfer(function: F) -> F:
    """Marks a `kernel` that other ranks wait for. A CPU replays it even after an error."""
    return _opaque(function, transfer=True)
