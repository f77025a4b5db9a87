"""What error messages, and the checks behind them, share."""

import hashlib
import inspect
import re
from collections.abc import Collection, Iterable
from numbers import Integral


def listing(names: Iterable[object], limit: int = 8) -> str:
    """The first few of `names`, and how many more there are."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def shortened(text: str, width: int) -> str:
    """`text`, cut between words. `textwrap.shorten` would join its lines and drop a long path."""
    if len(text) <= width:
        return text
    return (re.sub(r"\w+\Z", "", text[: width + 1]) or text)[:width] + "..."


def described(value: object) -> str:
    """A short phrase for a value of the wrong kind, which is often a method that was not called."""
    if inspect.isroutine(value):
        return f"`{getattr(value, '__name__', 'a function')}`, which was not called"
    return shortened(repr(value), 80)


def digest(value: object) -> str:
    """A short text by which ranks compare a long `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{option}={value!r} is unknown. Use one of {listing(map(repr, choices))}."
        )


def check_count(option: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{option} must be an integer of at least {least}, not {value!r}.")


def check_flag(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {value!r}.")
