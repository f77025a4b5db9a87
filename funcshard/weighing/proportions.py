"""Checking that the microbatches' weights put the whole batch's loss together.

A microbatch has one weight. If its loss adds means with different denominators, that serves them
all only while those are in the same proportion everywhere. The evidence travels as further
columns of the step's totals, so the device can judge it.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from funcshard.weighing.weigh import ADVICE, Scalar, Weighing

UNEQUAL = -(2.0**100)
"""Stands where a step's totals would report a weight that is a mistake."""
MESSAGE = (
    "The loss adds up means over different things, such as tokens and examples, and their "
    "proportion differs between microbatches or ranks. So no weight gives the whole batch's loss. "
    f"{ADVICE} Or add sums, each divided by its count in the whole batch."
)
_TOLERANCE = 1e-8
"""For the variance of a proportion's logarithm. Denominators may be sums in fp32."""

Columns = dict[tuple, tuple[Scalar, Scalar]]

LOSS, WEIGHT = (None, "loss"), (None, "weight")
"""The second has no value. Its weight is the examples', or that of `fs.Weighted`."""
SUM, COUNTS, _EXAMPLES = (None, "sum"), (None, "counts"), (None, "examples")
GIVEN = {(None, "given"): (1.0, 0.0)}


def columns(weighing: Weighing, weight: Scalar, others: list[Scalar]) -> Columns:
    """A microbatch's, each with a weight and a value."""
    found: Columns = {(None, weighing.unit): (1.0, 0.0)}
    for number, other in enumerate(others):
        ratio = (other + 1e-30) / (weight + 1e-30)
        value = ratio.log() if isinstance(ratio, Tensor) else math.log(ratio)
        key = weighing.unit, len(others), number
        found[None, "ratio", *key] = other + weight, value
        found[None, "square", *key] = other + weight, value * value
    return found


def check_units(keys: Collection[tuple]) -> None:
    if SUM in keys and any(unit in keys for unit in (_EXAMPLES, COUNTS, *GIVEN)):
        raise ValueError(f"The loss is a sum in one microbatch and a mean in another. {ADVICE}")


def mismatches(totals: Mapping[tuple, tuple[Any, Any]]) -> list[Any]:
    """Flags, of which none may be true. `totals` has each column's weighted sum and weight."""
    flags, keys = [], totals.keys()
    if _EXAMPLES in keys and COUNTS in keys:  # The counts have to be those of the examples.
        flags.append(totals[LOSS][1] != totals[WEIGHT][1])
    for key in keys:
        if key[:2] == (None, "ratio"):
            (total, weight), (squares, _) = totals[key], totals[None, "square", *key[2:]]
            flags.append(squares * weight - total * total > _TOLERANCE * weight * weight)
    return flags


def needs_check(keys: Collection[tuple]) -> bool:
    return (_EXAMPLES in keys and COUNTS in keys) or any(k[:2] == (None, "ratio") for k in keys)
