"""Marks where each stage of a step begins. They do nothing unless `fs.profile` listens."""

from collections.abc import Callable

listeners: list[Callable[[str], None]] = []


def begin(stage: str) -> None:
    """The stage lasts until the next one begins."""
    for listener in listeners:
        listener(stage)
