"""From the form of a bare loss to its weight among the microbatches of all ranks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from funcshard.weighing.forms import PER_EXAMPLE, Count, Terms, as_terms
from funcshard.weighing.tracer import Tracer

Scalar = float | Tensor
"""A number. One that was computed on the device stays there in float64, since reading it stalls."""

ADVICE = "Return fs.Weighted(loss, count), to say what each microbatch counts for."


class Size(NamedTuple):
    """What is known of a microbatch's examples."""

    rows: int
    total: int | None
    """On all ranks and in all microbatches."""
    doubt: str = ""
    """Why `rows` may be wrong."""


class Weighing(NamedTuple):
    unit: str
    """`"examples"` or `"counts"` for a mean, and `"sum"`."""
    weight: Scalar
    others: list[Scalar]
    """The denominators of its other terms. They must be in one proportion in all microbatches."""
    aux: dict[Any, Scalar]
    """Those of the bare numbers in `aux` that are not means over examples."""


def weigh(
    tracer: Tracer, loss: Tensor, aux: Mapping[Any, Any], size: Size, communicated: bool = False
) -> tuple[Tensor, Weighing]:
    """The loss to differentiate, and its weight.

    A sum that has `communicated` may be over other ranks' examples too, and counts as a mean.
    """
    terms = as_terms(form := tracer.form_of(loss))
    if form is None and len(tracer.compiled_counts) == 1:
        terms = Terms((tracer.compiled_counts[0].detach,))
    if communicated and (terms.nonlinear or terms.total is not None):
        terms = PER_EXAMPLE
    if terms.nonlinear:
        raise ValueError(
            f"The loss applies `{terms.nonlinear}` to the whole batch, so it cannot be put "
            f"together from microbatches and ranks. {ADVICE}"
        )
    means = {key: as_terms(tracer.form_of(value)) for key, value in aux.items()}
    own = {key: each.means[0] for key, each in means.items() if each.is_mean and each.means[0]}
    values = {count: _value(count) for count in {*terms.means, *own.values()} if count}
    of_aux = {key: values[count] for key, count in own.items()}
    if terms.is_sum:
        return loss, Weighing("sum", 1.0, [], of_aux)

    counts = sorted(terms.means, key=lambda count: count is None) or [None]
    if terms.total is not None:
        if size.total is None:
            raise ValueError(
                "The loss adds a sum over the batch to other terms, which takes the number of all "
                "examples. Pass fs.Microbatches a list, or make every term a mean."
            )
        # Averaged over the examples, this gives the sum and the other terms once each.
        loss = loss + (size.total / size.rows - 1) * terms.total.sum()
        counts = list(dict.fromkeys([*counts, None]))
    if None in counts and size.doubt:
        raise ValueError(f"The batch's examples cannot be counted, since {size.doubt}. {ADVICE}")
    weight, *others = (values[count] if count else float(size.rows) for count in counts)
    return loss, Weighing("counts" if counts[0] else "examples", weight, others, of_aux)


def _value(count: Count) -> Scalar:
    assert count is not None
    value = count()
    return value.detach().reshape(()) if isinstance(value, Tensor) else value * 1.0
