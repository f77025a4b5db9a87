"""Ctrl-C, delivered only where it cannot tear a state or leave other ranks waiting.

Python raises `KeyboardInterrupt` between any two instructions, so even a `finally` block can be cut
short. Inside `guarded()` it is raised in two kinds of place only:

- in the user's own code: a function that `interruptible` calls, or the body of `fs.bind`;
- at `deliver()`, which the coordinator calls where another rank's failure could be raised as well.

Anywhere else it is kept until one of those is reached, or the guard ends. The handler tells the
places apart by looking at the stack, so this costs nothing until a signal comes.

As a way out of a long save or load, a second Ctrl-C after a while is raised on the spot. Only
`held()`, which covers the update and all communication, resists that too.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self, TypeVar

T = TypeVar("T")

_INSISTENCE = 3.0
"""After a signal has been kept for this many seconds, the next is delivered anywhere."""

# In anyone's code. Cut short, these would leave torch in `no_grad`, or swallow the interrupt.
_DELICATE = frozenset({"__enter__", "__exit__", "__del__"})


class _Thread(threading.local):
    """Python runs signal handlers on the main thread, so no other ever has one pending."""

    pending: Callable[[int, FrameType | None], object] | None = None
    """The user's handler, while a signal waits for it."""
    since = 0.0
    holds = 0
    obstacle: FrameType | None = None
    """The frame that keeps a signal waiting, if it is known."""


_this = _Thread()


class _Guard:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _this.pending is None:
            _this.pending, _this.since = self.handler, time.monotonic()
        _this.obstacle = _obstacle(frame)
        if _this.obstacle is None or time.monotonic() - _this.since > _INSISTENCE:
            deliver(frame)
        if _this.pending is not None and sys.getprofile() is None:
            sys.setprofile(_retry)


@contextmanager
def guarded() -> Iterator[None]:
    """Ctrl-C does not interrupt funcshard's own code in this block."""
    handler = signal.getsignal(signal.SIGINT)
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or not callable(handler) or isinstance(handler, _Guard):
        yield
        return
    guard = _Guard(handler)
    signal.signal(signal.SIGINT, guard)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is guard:  # Or the user has set another meanwhile.
            signal.signal(signal.SIGINT, handler)
        deliver()


class held:
    """Inside `guarded()`, nothing in this block is interrupted, not even the user's code."""

    def __enter__(self) -> Self:
        _this.holds += 1
        return self

    def __exit__(self, *error: object) -> None:
        _this.holds -= 1

    def is_in_the_way(self) -> bool:
        """Whether a signal waits for this block, and for no outer one."""
        return _this.pending is not None and _this.holds == 1


@contextmanager
def uninterrupted() -> Iterator[None]:
    """`held()`, where there may be no guard yet."""
    with guarded(), held():
        yield


def interruptible(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the user's `function`, which Ctrl-C may end at any moment."""
    return function(*args, **kwargs)


def deliver(frame: FrameType | None = None) -> None:
    """Run the user's handler, which as a rule raises `KeyboardInterrupt`, if a signal is due."""
    if (handler := _this.pending) and not _this.holds:
        _this.pending = _this.obstacle = None
        if sys.getprofile() is _retry:
            sys.setprofile(None)
        handler(signal.SIGINT, frame or sys._getframe(1))


def _retry(frame: FrameType, event: str, callee: Any) -> None:
    """Sees each call while a signal is pending, and delivers it at the first in the user's code.

    Looking at the stack for every call would slow a compilation down many times. So that waits
    until the obstacle has returned, or has called the user's code.
    """
    if (event == "return" and frame is _this.obstacle) or frame.f_code is interruptible.__code__:
        _this.obstacle = None
    starts = event == "call" or (event == "c_call" and callee.__name__ not in _DELICATE)
    if starts and _this.obstacle is None:
        _this.obstacle = _obstacle(frame)
        if _this.obstacle is None:
            deliver(frame)


def _obstacle(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that must not be interrupted. There is none in the user's code."""
    while frame is not None and frame.f_code is not interruptible.__code__:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("funcshard.") or frame.f_code.co_name in _DELICATE:
            return frame
        if module == "__main__" and frame.f_code.co_name == "<module>":
            break  # A cell, which a live rank runs from funcshard's own code.
        frame = frame.f_back
    return None
