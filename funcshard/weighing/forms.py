"""What a tensor is in terms of the batch. One that has no form does not depend on the batch."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import reduce
from operator import add
from typing import NamedTuple

from torch import Tensor

Count = Callable[[], float | Tensor] | None
"""Gives the denominator of a mean, if the loss needs it. `None` is the number of examples."""


class Made(Enum):
    """A tensor that the loss function made from Python's numbers, which may be sizes."""

    ZERO, ANY = range(2)


class Rows(NamedTuple):
    """It has a part for each example."""

    is_ragged: bool = False
    """Whether the parts may differ in size, as after `x[mask]`."""
    is_moved: bool = False
    """Whether the examples may have left dimension 0, as after a transposition."""
    as_sum: tuple[Count, ...] = ()
    """If it has been divided by a count already, the mean that its sum is."""
    as_mean: tuple[Count, ...] = ()
    """If it has been divided by a mean, the mean that its mean is."""

    @property
    def is_scaled(self) -> bool:
        return bool(self.as_sum or self.as_mean)


class Terms(NamedTuple):
    """A linear combination of reductions over the batch."""

    means: tuple[Count, ...] = ()
    total: Tensor | None = None
    """The value of the terms that are sums."""
    has_constant: bool = False
    nonlinear: str = ""
    """The function that keeps it from being such a combination, if one does."""
    is_norm: bool = False
    """Whether its square is a sum."""
    elements: int = 0
    """How many the first of its terms reduced."""
    divisor: float = 0
    """If it is a sum that was divided by Python's numbers, their product."""
    is_stacked: bool = False
    """Whether it is a stack with an item for each example."""

    @property
    def is_sum(self) -> bool:
        return self.total is not None and not (self.means or self.has_constant or self.nonlinear)

    @property
    def is_mean(self) -> bool:
        return len(self.means) == 1 and self.total is None and not self.nonlinear


Form = Made | Rows | Terms

ROWS, RAGGED = Rows(), Rows(is_ragged=True)
PER_EXAMPLE, CONSTANT = Terms((None,)), Terms(has_constant=True)


def joined(rows: Sequence[Rows]) -> Rows:
    """The form of some function of these."""
    return Rows(any(each.is_ragged for each in rows), any(each.is_moved for each in rows))


def as_terms(form: Form | None) -> Terms:
    """A scalar whose reduction was not seen is taken for a mean over the examples."""
    if isinstance(form, Terms):
        return form
    if isinstance(form, Rows):
        return PER_EXAMPLE
    return Terms() if form is Made.ZERO else CONSTANT


def added(terms: Iterable[Terms]) -> Terms:
    terms = list(terms)
    totals = [each.total for each in terms if each.total is not None]
    return Terms(
        means=tuple(dict.fromkeys(count for each in terms for count in each.means)),
        total=reduce(add, totals) if totals else None,
        has_constant=any(each.has_constant for each in terms),
        nonlinear=next((each.nonlinear for each in terms if each.nonlinear), ""),
        elements=next((each.elements for each in terms if each.elements), 0),
    )
