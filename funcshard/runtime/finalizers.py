"""Work that goes on in a thread, and must end before a launched rank reports its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

finalizers: list[Callable[[], None]] = []
"""Each waits for such work without the other ranks, and raises if it failed."""


@contextmanager
def finishing() -> Iterator[None]:
    """After an error too, since the launcher is about to end the process."""
    try:
        yield
    finally:
        for finish in finalizers:
            finish()
