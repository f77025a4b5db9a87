"""Schedules: functions of the number of updates applied so far, which is 0 at first."""

import math
from collections.abc import Callable

from funcshard.runtime.messages import check_count

Schedule = Callable[[int], float]


def value_at(option: str, setting: float | Schedule, updates: int, most: float = math.inf) -> float:
    """Evaluate a number or schedule, and check that it lies between 0 and `most`."""
    value = setting(updates) if callable(setting) else setting
    if not hasattr(value, "__float__") or not (0 <= value <= most and math.isfinite(value)):
        bounds = "finite and not negative" if most == math.inf else f"between 0 and {most}"
        source = f" (its schedule's value after {updates} updates)" if callable(setting) else ""
        raise ValueError(f"{option} must be a number, {bounds}, not {value!r:.60}{source}.")
    return float(value)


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
