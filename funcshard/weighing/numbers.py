"""Whether a Python number that scales a sum is a constant, as in `0.5 * total`.

Otherwise it may be a size, as in `total / len(x)`. torch sees only the number, so the running code
is asked whether it holds that number, and whether it measures anything.
"""

import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

from funcshard.runtime.interrupts import interruptible

_MEASURES = frozenset({"len", "shape", "size", "numel", "nelement", "item", "tolist"})


class Scope(NamedTuple):
    """A function of the user's."""

    code: CodeType
    variables: Iterable[Any]
    """What it can reach and did not compute: globals, and the loss function's own inputs."""
    holders: Iterable[Any] = ()
    """Other objects whose attributes it may read, such as `self`."""
    is_running: bool = True
    """Otherwise it has been traced into a graph, which has copies of its numbers."""

    @property
    def measures(self) -> bool:
        return not _MEASURES.isdisjoint(self.code.co_names)


def running_scopes() -> list[Scope]:
    """From the innermost out to the loss function."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    # Blocks are called through `interruptible` too, from this package.
    inside = takewhile(
        lambda f: f.f_code is not interruptible.__code__ or _is_ours(f.f_back), stack
    )
    frames = [f for f in inside if not _package(f.f_globals).startswith(("torch.", "funcshard."))]
    scopes = []
    for frame in frames:
        code, values = frame.f_code, frame.f_locals
        inputs = code.co_varnames[2 : code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
        given = map(values.get, inputs if frame is frames[-1] else ())
        variables = [*named(code, frame.f_globals), *given]
        scopes.append(Scope(code, variables, [values.get("self"), values.get("model")]))
    return scopes


def _package(namespace: Mapping[str, Any]) -> str:
    return f"{namespace.get('__name__')}."


def _is_ours(frame: Any) -> bool:
    return _package(frame.f_globals).startswith(f"{__package__}.")


def named(code: CodeType, namespace: Mapping[str, Any]) -> list[Any]:
    return [namespace[name] for name in code.co_names if name in namespace]


def is_constant(
    number: float, scopes: list[Scope], divides: bool, fits: bool, *, is_single: bool
) -> bool:
    """`fits` says whether the batch has a size that would give this number.

    For a single example `beta / len(x)` equals `beta`, and is told from it by being a new object.
    """
    measures = any(scope.measures for scope in scopes)
    held = (
        value is number
        or (abs(value) == abs(number) and not (is_single and scope.is_running and value == number))
        for scope in scopes
        for value in _numbers(scope)
    )
    if any(held):
        # A size is an integer, and a small one is easily in the code by chance.
        return not (fits and measures and isinstance(number, int))
    return not (divides or measures)


def _numbers(scope: Scope) -> Iterator[float]:
    values = [*scope.code.co_consts, *scope.variables]
    for holder in [*scope.variables, *scope.holders]:
        values += named(scope.code, getattr(holder, "__dict__", {}))
    return (value for value in values if isinstance(value, int | float))
