"""Replacing methods of one object, where a library builds that object and offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def do_nothing(*_: Any, **__: Any) -> None:
    pass


def patch(target: object, **attributes: Any) -> None:
    vars(target).update(attributes)


@contextmanager
def patched(target: object, **attributes: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(target).items() if name in attributes}
    patch(target, **attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        patch(target, **before)
