"""One rank's exception, as a message and as the exception that the other ranks raise."""

from typing import Any

import torch

from funcshard.runtime.messages import shortened
from funcshard.runtime.tracebacks import format_error

# It is raised on all as the first of these types that fits it, so that an `except` clause takes
# the same branch everywhere. Any other becomes a RuntimeError.
_KINDS: tuple[type[BaseException], ...] = (
    KeyboardInterrupt,
    torch.OutOfMemoryError,
    NotImplementedError,
    FloatingPointError,
    ZeroDivisionError,
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    OSError,
    KeyError,
    IndexError,
    AssertionError,
    AttributeError,
    MemoryError,
    TypeError,
    ValueError,
)


class RankTraceback(Exception):
    """The `__cause__` of an error from another process. It holds the traceback from there."""


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError)


def summary(rank: int, error: BaseException) -> str:
    return shortened(f"rank {rank} failed with {type(error).__name__}: {error}", 4000)


def as_message(rank: int, error: BaseException) -> list[Any]:
    kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
    return [kind, summary(rank, error), f"on rank {rank}\n{format_error(error)[-8000:]}"]


def as_error(message: list[Any]) -> BaseException:
    kind, text, trace = message
    error = (RuntimeError if kind is None else _KINDS[kind])(text)
    error.__cause__ = RankTraceback(trace)
    return error
