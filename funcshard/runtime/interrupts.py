"""Signal handlers, run only where they cannot see half an update or leave other ranks waiting.

Python runs a handler on the main thread between any two instructions, and it may raise, exit or
save. So in a collective call a handler waits until the call ends, or until an evaluation is between
two microbatches. Only Ctrl-C stops the user's code at once: that is a function which
`interruptible` calls, or the body of `fs.bind`.

As a way out of a long save or load, a second Ctrl-C after a while is raised on the spot. Only
`held()`, which covers the update and all communication, resists that too.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 30 times as long, over its enums.
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress, pairwise
from types import FrameType
from typing import Any, NamedTuple, Self, TypeVar

from funcshard.runtime.loader_workers import Handler, sparing

T = TypeVar("T")

_PATIENCE = 3.0
_SIGNALS = sorted(map(int, signal.valid_signals()))
# Interrupting the first two could leave torch in `no_grad`. Python drops what a finalizer raises.
_UNINTERRUPTIBLE = frozenset({"__enter__", "__exit__", "__del__"})


class _Pending(NamedTuple):
    handler: Handler
    since: float

    @property
    def is_ctrl_c(self) -> bool:
        return self.handler is signal.default_int_handler


class _Thread(threading.local):
    """Only the main thread ever guards, or has a signal pending."""

    def __init__(self) -> None:
        self.guarding = self.in_call = False
        self.holds = 0
        self.pending: dict[int, _Pending] = {}
        self.followed: int | None = None
        """The signal whose handler is running because another rank's is."""
        self.raised: int | None = None
        """The signal whose handler has raised since the last collective call began."""


_this = _Thread()
os.register_at_fork(after_in_child=lambda: vars(_this).update(guarding=False, pending={}))


class _Guard:
    """Wraps a handler and defers it. `signal.signal` may hand this to the user's code, so outside
    `guarded()` it just calls the handler."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _this.guarding:
            self.handler(number, frame)
        elif number != _this.followed:  # Skip a signal whose handler is running for another rank.
            pending = _keep(number, self.handler)
            is_overdue = pending.is_ctrl_c and time.monotonic() - pending.since > _PATIENCE
            if is_overdue or _is_users_code(frame):
                deliver()


@contextmanager
def guarded() -> Iterator[None]:
    """No signal handler interrupts funcshard's own code in this block."""
    outermost = not _this.guarding and threading.current_thread() is threading.main_thread()
    try:
        _this.guarding |= outermost
        guard_new_handlers()
        yield
    finally:
        if outermost:
            try:
                for number in _handled():
                    if isinstance(guard := _signal.getsignal(number), _Guard):
                        _signal.signal(number, guard.handler)
                _this.guarding = False
            finally:  # A restored handler may raise at any line, so the flag is cleared twice.
                _this.guarding = False
                deliver()


def guard_new_handlers() -> None:
    """Wrap the handlers that are not wrapped yet, such as one that the loss function installed."""
    for number in _handled() if _this.guarding else ():
        if not isinstance(handler := _signal.getsignal(number), _Guard):
            _signal.signal(number, _Guard(sparing(handler)))  # `sparing` outlasts the guard.


def _handled() -> Iterator[int]:
    return compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))


class in_call:
    """Marks a collective call, in which other ranks count on this one."""

    def __enter__(self) -> None:
        _this.in_call, _this.raised = True, None

    def __exit__(self, *error: object) -> None:
        _this.in_call = False


class held:
    """Inside `guarded()`, nothing in this block is interrupted, not even the user's code."""

    def __enter__(self) -> Self:
        _this.holds += 1
        return self

    def __exit__(self, *error: object) -> None:
        _this.holds -= 1

    def is_in_the_way(self) -> bool:
        """Whether a signal waits for this block, and for no outer one."""
        return is_pending() and _this.holds == 1


def is_held() -> bool:
    return _this.holds > 0


@contextmanager
def uninterrupted() -> Iterator[None]:
    """`held()`, for code that may be outside `guarded()`."""
    with guarded(), held():
        yield


def interruptible(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the user's `function`, which Ctrl-C may end at any moment."""
    deliver()
    return function(*args, **kwargs)


def is_pending() -> bool:
    """Whether `deliver` has a handler to run, once this rank is between collective calls."""
    if _this.pending and _handler_in(sys._getframe(1)):
        return any(pending.is_ctrl_c for pending in list(_this.pending.values()))
    return bool(_this.pending)


def deliver(*, between_microbatches: bool = False) -> None:
    """Run the handlers that are due. In a collective call or a handler, only Ctrl-C's is."""
    if _this.pending:
        may_run = between_microbatches or not _this.in_call
        may_run = may_run and not _handler_in(sys._getframe(1))
        _run([n for n, pending in list(_this.pending.items()) if may_run or pending.is_ctrl_c])


def follow(number: int, *, now: bool) -> None:
    """Act as if this rank had got the signal that another got, if it has a handler for that."""
    guard = _signal.getsignal(number)
    if not (_this.guarding and isinstance(guard, _Guard)):
        return
    _keep(number, guard.handler)
    if now:
        outer, _this.followed = _this.followed, number
        try:
            _run([number])
        finally:
            _this.followed = outer


def being_handled() -> int | None:
    """The signal whose handler this thread is running, or is unwinding from."""
    error = sys.exception()
    return (
        _handler_in(sys._getframe())
        or (signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal_behind(error))
        or _this.raised
    )


def signal_behind(error: BaseException | None) -> int | None:
    """The signal whose handler raised `error`. Ctrl-C is told by its type, and does not count."""
    if error is None or isinstance(error, KeyboardInterrupt):
        return None
    return _signal_of(reversed(list(traceback.walk_tb(error.__traceback__))))


def _handler_in(frame: FrameType) -> int | None:
    return _signal_of(traceback.walk_stack(frame))


def _signal_of(frames: Iterable[tuple[FrameType, int]]) -> int | None:
    """The signal of the first handler among `frames`.

    Between calls handlers are not wrapped, so one is recognised by its (signal, frame) arguments.
    """
    for frame, _ in frames:
        if frame.f_code is _Guard.__call__.__code__:
            continue
        names, rest, _, values = inspect.getargvalues(frame)
        more = values.get(rest or "")
        arguments = [*map(values.get, names), *(more if type(more) is tuple else ())]
        for first, second in pairwise(arguments):
            if type(second) is FrameType and isinstance(first, int) and first in _SIGNALS:
                return int(first)
    return None


def _keep(number: int, handler: Handler) -> _Pending:
    """Like the kernel, this merges a signal with one of its number that is pending."""
    return _this.pending.setdefault(number, _Pending(handler, time.monotonic()))


def _is_users_code(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not interruptible.__code__:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module.startswith(("funcshard.", "weakref")) or function in _UNINTERRUPTIBLE:
            return False
        if (module, function) == ("__main__", "<module>"):
            break  # A notebook's cell, which a live rank runs from funcshard's own code.
        frame = frame.f_back
    return True


def _run(numbers: list[int]) -> None:
    """Run pending handlers by signal number, so that all ranks run them in the same order."""
    for number in () if _this.holds else sorted(numbers):
        if (pending := _this.pending.pop(number, None)) is not None:
            try:
                pending.handler(number, sys._getframe(1))
            except BaseException:
                _this.raised = _this.raised if _this.in_call else number
                _run(numbers)
                raise
