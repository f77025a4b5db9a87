"""Checks that the contenders trained alike, without which their times cannot be compared."""

import numpy as np


def outliers(what: str, values: dict[str, float], margin: float) -> list[str]:
    """A complaint for each contender whose value is not within `margin` of the first one's."""
    (baseline, expected), *rest = values.items()
    return [
        f"{name} ends at {what} of {value:.7g}, and {baseline} at {expected:.7g}."
        for name, value in rest
        if not abs(value - expected) <= margin
    ]


def strays(losses: dict[str, np.ndarray], bf16: bool) -> list[str]:
    """A complaint for each contender that ends at another loss than the first one that trains.

    The margin is a share of the loss or of its fall, whichever is less: with LoRA it falls little.
    """
    ends = {name: history[-1] for name, history in losses.items() if name != "floor"}
    if not ends:
        return []
    first, *_, last = losses[next(iter(ends))]
    return outliers("a loss", ends, _tolerance(bf16) * min(abs(first - last), last))


def stray_emas(distances: dict[str, float], bf16: bool) -> list[str]:
    """The same for the EMA's squared distance from the weights, since no loss depends on it."""
    ends = {name: distance for name, distance in distances.items() if name != "floor"}
    if not ends:
        return []
    return outliers("an EMA distance", ends, _tolerance(bf16) * next(iter(ends.values())))


def _tolerance(bf16: bool) -> float:
    return 0.03 if bf16 else 0.001
