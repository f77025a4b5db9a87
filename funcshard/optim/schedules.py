"""Schedules: functions of the number of updates applied so far, which is 0 at first."""

import math
from collections.abc import Callable
from typing import NamedTuple

from funcshard.runtime.messages import check_count, described

Schedule = Callable[[int], float]


class Range(NamedTuple):
    """The finite values that a setting may take, and how an error describes them."""

    least: float
    most: float
    text: str


NOT_NEGATIVE = Range(0, math.inf, "a number, finite and not negative")


def value_at(
    option: str, setting: float | Schedule, updates: int, allowed: Range = NOT_NEGATIVE
) -> float:
    """Evaluate a number or schedule, and check its value."""
    value = setting(updates) if callable(setting) else setting
    number = float(value) if hasattr(value, "__float__") else math.nan
    if not (allowed.least <= number <= allowed.most and math.isfinite(number)):
        source = f" (its schedule's value after {updates} updates)" if callable(setting) else ""
        raise ValueError(f"{option} must be {allowed.text}, not {described(value)}{source}.")
    return number


def linear(start: float, steps: int, *, end: float = 0.0) -> Schedule:
    """From `start` to `end` in a straight line over `steps` updates, and `end` from then on.

    >>> [linear(1.0, 4)(updates) for updates in range(6)]
    [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    check_count("steps", steps)
    return lambda updates: end + (start - end) * (1 - min(updates / steps, 1))


def cosine(start: float, steps: int, *, end: float = 0.0) -> Schedule:
    """From `start` to `end` along half a cosine over `steps` updates, and `end` from then on."""
    check_count("steps", steps)
    return lambda updates: (
        end + (start - end) * (1 + math.cos(math.pi * min(updates / steps, 1))) / 2
    )


def warmup(then: float | Schedule, steps: int) -> Schedule:
    """Rise from 0 over `steps` updates, and then follow a number or schedule from its start.

    >>> [warmup(linear(1.0, 2), 2)(updates) for updates in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    check_count("steps", steps, least=0)

    def schedule(updates: int) -> float:
        value = then(max(updates - steps, 0)) if callable(then) else then
        return value * updates / steps if updates < steps else value

    return schedule
