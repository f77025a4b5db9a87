"""Tracebacks that show the user's frames, without those that only lead to them.

A frame is funcshard's or the user's, and that of a library such as torch counts as its caller's.
funcshard's frames are dropped, except those that lead to an error which it did not mean to raise:
that may be a bug of its own. Nothing here runs until something is raised.
"""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ContextDecorator
from functools import partial, wraps
from types import FrameType, TracebackType
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

SWITCH = "FUNCSHARD_TRACEBACK_FILTERING"

_NOTE = f"funcshard's frames are hidden. Set {SWITCH}=off to see them."

_LIBRARIES = {"IPython", "cloudpickle", "numpy", "optree", "safetensors", "torch", "triton"}
_LIBRARIES |= sys.stdlib_module_names

# The model's layers and its backward pass are the user's, even where funcshard calls them.
_MODEL = ("torch.nn.modules.", "torch.autograd.graph")
_MODULE_CALL = "torch.nn.modules.module"  # It puts two frames before every `forward`.


def filtered(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that users call: filter the traceback of whatever it raises."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _filter_for_caller(error)
            raise  # Unlike `raise error`, this does not add this frame again.

    return call


def filtered_context(
    function: Callable[P, AbstractContextManager[T]],
) -> Callable[P, "FilteredContext[T]"]:
    """`filtered`, for a `contextmanager` and its block."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> FilteredContext[T]:
        return FilteredContext(partial(function, *args, **kwargs))

    return call


class FilteredContext(ContextDecorator, Generic[T]):
    def __init__(self, make: Callable[[], AbstractContextManager[T]]) -> None:
        self._make = make
        self._entered: list[AbstractContextManager[T]] = []

    @filtered
    def __enter__(self) -> T:
        manager = self._make()
        value = manager.__enter__()
        self._entered.append(manager)
        return value

    @filtered
    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool | None:
        swallowed = self._entered.pop().__exit__(kind, error, trace)
        if error is not None:
            _filter_for_caller(error)
        return swallowed


def filtered_traceback(error: BaseException) -> TracebackType | None:
    """The traceback that the user should see. That of `error` stays as it is."""
    if os.environ.get(SWITCH) == "off":
        return error.__traceback__
    shown: list[TracebackType] = []
    hidden: list[TracebackType] = []  # Since the user's last frame.
    for entry in _entries(error.__traceback__):
        ours = _is_ours(entry.tb_frame)
        if ours or (ours is None and hidden):
            hidden.append(entry)
        else:
            shown.append(entry)
            hidden.clear()
    if hidden and _may_be_our_fault(error, hidden):
        shown += hidden
    result = None
    for entry in reversed(shown):
        if _module(entry.tb_frame) != _MODULE_CALL:
            result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result


def format_error(error: BaseException) -> str:
    """What Python would print for `error`, with its traceback filtered."""
    return "".join(traceback.format_exception(type(error), error, filtered_traceback(error)))


def users_lines(stack: Iterable[tuple[FrameType, int]]) -> list[str]:
    """Where the user's loss function is, and where the innermost code that it called is.

    `stack` begins with the innermost frame.
    """
    found: list[tuple[str, int]] = []
    for frame, line in stack:
        if frame.f_code.co_name == "interruptible" and _is_ours(frame):
            ends = found[-1:] + found[:1]
            break
        if _is_ours(frame) is False:
            found.append((frame.f_code.co_filename, line))
    else:  # In backward, or in a hook.
        ends = found[:1]
    return [f"{f}:{n}: {linecache.getline(f, n).strip()}" for f, n in dict.fromkeys(ends)]


def _filter_for_caller(error: BaseException) -> None:
    """Filter `error` in place, and the errors behind it that funcshard caught."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    owners = (_is_ours(frame) for frame in frames if _module(frame) != __name__)
    if next((ours for ours in owners if ours is not None), False):
        return  # funcshard called itself, and the outer call needs all frames to place the fault.
    before, chain = _entries(error.__traceback__), [error]
    for each in chain:
        each.with_traceback(filtered_traceback(each))
        for earlier in (each.__cause__, each.__context__):
            if earlier is None or earlier.__traceback__ is None or earlier in chain:
                continue
            if _is_ours(earlier.__traceback__.tb_frame):
                chain.append(earlier)

    after = {entry.tb_frame for entry in _entries(error.__traceback__)}
    hid = any(_is_ours(entry.tb_frame) and entry.tb_frame not in after for entry in before)
    # funcshard's own messages are complete, and stay the last thing that the user reads.
    if hid and not _is_our_raise(before[-1]) and _NOTE not in getattr(error, "__notes__", ()):
        error.add_note(_NOTE)


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool | None:
    """`None` for a library's frame."""
    module = _module(frame)
    package = module.partition(".")[0]
    in_model = module.startswith(_MODEL) and module != _MODULE_CALL
    return None if package in _LIBRARIES and not in_model else package == "funcshard"


def _is_our_raise(entry: TracebackType) -> bool:
    return bool(_is_ours(entry.tb_frame)) and _line(entry).startswith("raise ")


def _may_be_our_fault(error: BaseException, entries: list[TracebackType]) -> bool:
    if isinstance(error, KeyboardInterrupt | SyntaxError) or _is_our_raise(entries[-1]):
        return False
    # If our last line only forwards `*args, **kwargs`, the user's arguments were wrong.
    last = [entry for entry in entries if _is_ours(entry.tb_frame)][-1]
    return not re.search(r"args, \**kwargs", _line(last))


def _line(entry: TracebackType) -> str:
    return linecache.getline(entry.tb_frame.f_code.co_filename, entry.tb_lineno or 0).lstrip()
