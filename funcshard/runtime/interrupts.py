"""Signal handlers, run only where they cannot see half an update or leave other ranks waiting.

Python runs a handler on the main thread between any two instructions, and it may raise, exit or
save. Inside `guarded()`, a signal waits until the place suits its handler:

| Handler               | Between collective calls | In a collective call                         |
|-----------------------|--------------------------|----------------------------------------------|
| Python's own, Ctrl-C  | User's code, `deliver()` | User's code, `deliver()`                     |
| That of a timer       | User's code, `deliver()` | User's code, which it may be meant to limit  |
| Any other             | User's code, `deliver()` | User's code that has run for `_PATIENCE` s   |

The user's code is a function that `interruptible` calls, or the body of `fs.bind`. The stack tells
it from funcshard's, so this costs next to nothing until a signal comes.

A call may be more `patient` than that, or `hurried`.

A handler is not cut short by another. Its own code counts as the user's in a collective call, and
so the other signals wait for the funcshard calls that it makes.

As a way out of a long save or load, a second Ctrl-C after a while is raised on the spot. Only
`held()`, which covers the update and all communication, resists that too.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 30 times as long, over its enums.
import _thread
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import compress, pairwise
from types import FrameType
from typing import Any, NamedTuple, Self, TypeVar

from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from funcshard.runtime.loader_workers import Handler, sparing

T = TypeVar("T")

_PATIENCE = 3.0
_LONG_PATIENCE = 30.0
_SIGNALS = sorted(map(int, signal.valid_signals()))
_TIMERS = frozenset({signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF})

# Sending the same signal again would be seen by asyncio, and a late one would be handled twice.
# This one is ignored by default.
_REMINDER = signal.SIGURG
_REMINDER_PERIOD = 0.02

# In anyone's code. Cut short, these would leave torch in `no_grad`.
_DELICATE = frozenset({"__enter__", "__exit__", "__del__"})


class _Pending(NamedTuple):
    handler: Handler
    since: float


class _Thread(threading.local):
    """Only the main thread ever guards, or has a signal pending."""

    def __init__(self) -> None:
        self.guarding = self.in_call = False
        self.holds = 0
        self.pending: dict[int, _Pending] = {}
        self.entered = 0.0
        """When the user's code was last called while a signal was pending."""
        self.patient = False
        self.hurried: Callable[[], bool] = lambda: False
        self.followed: int | None = None
        """The signal whose handler is running because another rank's is."""
        self.raised: int | None = None
        """The signal whose handler has raised since the last collective call began."""


_this = _Thread()
os.register_at_fork(after_in_child=lambda: vars(_this).update(guarding=False, pending={}))


class _Guard:
    """Stands in for a handler. The user's code may keep it, so it also works outside a guard."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _this.guarding:
            self.handler(number, frame)
        elif number != _this.followed:  # Or this is the signal that was only late.
            waited = time.monotonic() - _keep(number, self.handler).since
            if self.handler is signal.default_int_handler and waited > _PATIENCE:
                deliver()
            _deliver_in_users_code(frame or sys._getframe(1))


class _Rescue:
    """An unraisable hook. Python drops what a weakref's callback or a finalizer raises, so a signal
    that lands in one would be lost. This has it delivered again."""

    def __init__(self, error: BaseException, number: int, handler: Handler) -> None:
        self._error, self._signal = error, (number, handler)
        self.outer: Callable[[Any], object] = sys.unraisablehook

    def __call__(self, unraisable: Any) -> None:
        if unraisable.exc_value is self._error:
            _keep(*self._signal)
        else:
            self.outer(unraisable)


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
                while isinstance(sys.unraisablehook, _Rescue):
                    sys.unraisablehook = sys.unraisablehook.outer
            finally:
                _this.guarding = False
                deliver()


def guard_new_handlers() -> None:
    """The user's code may have installed some since the guard began."""
    for number in _handled() if _this.guarding else ():
        handler = _signal.getsignal(number)
        if not isinstance(handler, _Guard) and handler is not _remind:
            _signal.signal(number, _Guard(sparing(handler)))  # It stays so after the guard.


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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """`held()`, where there may be no guard yet."""
    with guarded(), held():
        yield


@contextmanager
def patient() -> Iterator[None]:
    """Any handler but Ctrl-C's waits for this block, unless the user's code seems to be stuck."""
    outer, _this.patient = _this.patient, True
    try:
        yield
    finally:
        _this.patient = outer


def is_patient() -> bool:
    return _this.patient


@contextmanager
def hurried(unless: Callable[[], bool]) -> Iterator[None]:
    """In this block, a signal's wait does not start anew with each call of the user's code."""
    outer, _this.hurried = _this.hurried, lambda: not unless()
    try:
        yield
    finally:
        _this.hurried = outer


def interruptible(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the user's `function`, which a handler may end at any moment."""
    if _this.pending:
        _this.entered = time.monotonic()
    return function(*args, **kwargs)


def is_pending() -> bool:
    """Whether `deliver` has a handler to run, once this rank is between collective calls."""
    if _this.pending and _is_in_handler(sys._getframe(1)):
        return any(map(_is_ctrl_c, list(_this.pending.values())))
    return bool(_this.pending)


def deliver() -> None:
    """Run the handlers that are due. In a collective call or a handler, only Ctrl-C's is."""
    if _this.pending:
        _run(lambda _, pending: _is_ctrl_c(pending), sys._getframe(1))


def follow(number: int, *, now: bool) -> None:
    """Act as if this rank had got the signal that another got, if it has a handler for that."""
    guard = _signal.getsignal(number)
    if not (_this.guarding and isinstance(guard, _Guard)):
        return
    _keep(number, guard.handler)
    if now:
        outer, _this.followed = _this.followed, number
        try:
            _run(lambda each, _: each == number, sys._getframe(1))
        finally:
            _this.followed = outer


def being_handled() -> int | None:
    """The signal that this thread acts on: in its handler, or after that has raised."""
    error = sys.exception()
    return (
        _signal_of(traceback.walk_stack(sys._getframe()))
        or (signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal_behind(error))
        or _this.raised
    )


def signal_behind(error: BaseException | None) -> int | None:
    """The signal whose handler raised `error`. Ctrl-C is told by its type, and does not count."""
    if error is None or isinstance(error, KeyboardInterrupt):
        return None
    return _signal_of(reversed(list(traceback.walk_tb(error.__traceback__))))


def _is_ctrl_c(pending: _Pending) -> bool:
    return pending.handler is signal.default_int_handler


def _is_in_handler(frame: FrameType | None) -> bool:
    return frame is not None and _signal_of(traceback.walk_stack(frame)) is not None


def _signal_of(frames: Iterable[tuple[FrameType, int]]) -> int | None:
    """Between calls a handler runs unguarded. It is known by its arguments: a signal, a frame."""
    for frame, _ in frames:
        names, rest, _, values = inspect.getargvalues(frame)
        more = values.get(rest or "")
        arguments = [*map(values.get, names), *(more if type(more) is tuple else ())]
        for first, second in pairwise(arguments):
            if type(second) is FrameType and isinstance(first, int) and first in _SIGNALS:
                return int(first)
    return None


def _keep(number: int, handler: Handler) -> _Pending:
    """Like the kernel, this merges a signal with one of its number that is pending."""
    pending, new = _this.pending, _Pending(handler, time.monotonic())

    def remind(thread: int) -> None:
        while time.sleep(_REMINDER_PERIOD) or pending.get(number) is new:  # type: ignore[func-returns-value]
            signal.pthread_kill(thread, _REMINDER)

    kept = pending.setdefault(number, new)
    if kept is new and _signal.getsignal(_REMINDER) in (_signal.SIG_DFL, _remind):
        _signal.signal(_REMINDER, _remind)
        with suppress(RuntimeError):  # Python is shutting down.
            # `threading` takes locks, which the interrupted code may hold.
            _thread.start_new_thread(remind, (threading.get_ident(),))
    return kept


def _remind(_: int, frame: FrameType | None) -> None:
    """The thread may have gone on to the user's code by now, or be asleep there."""
    if _this.pending:
        _deliver_in_users_code(frame)


def _deliver_in_users_code(frame: FrameType | None) -> None:
    modules, caller = [], frame
    while caller is not None and caller.f_code is not interruptible.__code__:
        modules.append(str(caller.f_globals.get("__name__")))
        if modules[-1].startswith("funcshard.") or caller.f_code.co_name in _DELICATE:
            return
        if modules[-1] == "__main__" and caller.f_code.co_name == "<module>":
            break  # A cell, which a live rank runs from funcshard's own code.
        caller = caller.f_back
    compiled = any(module.startswith("torch._dynamo.") for module in modules)  # With fake tensors.

    def is_due(number: int, pending: _Pending) -> bool:
        waited = time.monotonic() - max(pending.since, 0 if _this.hurried() else _this.entered)
        if _this.patient:
            urgent = waited > _LONG_PATIENCE
        else:
            urgent = number in _TIMERS or waited > _PATIENCE
        return (urgent and not compiled) or _is_ctrl_c(pending)

    _run(is_due, frame)


def _run(due_in_call: Callable[[int, _Pending], bool], frame: FrameType | None) -> None:
    """In the order of the signals' numbers, which is the same on all ranks."""
    free = not (_this.in_call or _is_in_handler(frame))
    for number, pending in sorted(_this.pending.items()):
        due = not _this.holds and (free or due_in_call(number, pending))
        if due and _this.pending.pop(number, None) is not None:
            try:
                # Under `torch.func`, a handler could not even read a tensor that it has copied.
                with temporarily_clear_interpreter_stack() if _this.in_call else nullcontext():
                    interruptible(pending.handler, number, frame)
            except BaseException as error:
                if _this.guarding:
                    sys.unraisablehook = _Rescue(error, number, pending.handler)
                _this.raised = _this.raised if _this.in_call else number
                _run(due_in_call, frame)
                raise
