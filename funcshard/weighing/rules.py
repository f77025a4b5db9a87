"""The form of a torch call's result, given those of its arguments.

Where a call can be read both ways, it is read so that the loss is a mean over the examples.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from operator import mul, sub, truediv
from typing import Any

import torch
from torch import Tensor

from funcshard.weighing import calls
from funcshard.weighing.calls import Call
from funcshard.weighing.forms import (
    CONSTANT,
    PER_EXAMPLE,
    ROWS,
    Count,
    Form,
    Made,
    Rows,
    Terms,
    added,
    as_terms,
    joined,
)
from funcshard.weighing.numbers import Origin

_EPSILON = 1e-3
"""A number up to this that is added to a sum only keeps a division by it finite."""
_NUMBERS: Any = numbers.Real, torch.SymInt, torch.SymFloat


class Rules:
    """For one microbatch.

    Args:
        rows: Its number of examples.
        origin: Tells where a number comes from, given it and the symbol of the operator.
        seeds_layers: Whether its data is in no tensor, so that layers' results must stand for it.
    """

    def __init__(
        self,
        rows: int,
        form_of: Callable[[Any], Form | None],
        origin: Callable[[Any, str], Origin],
        seeds_layers: bool,
    ) -> None:
        self._rows, self._form_of, self._origin = rows, form_of, origin
        self._seeds_layers = seeds_layers
        self.counts_read: set[float] = set()
        """The values of the sums that the loss function has read, as with `mask.sum().item()`."""

    def __call__(self, call: Call) -> Form | None:
        if (
            call.name in calls.KEEP_FORM
            and call.forms == [ROWS]
            and call.args
            and self._form_of(call.args[0])
        ):
            return ROWS
        if call.name in calls.MAKE_ZEROS:
            return Made.ZERO
        if call.name in calls.MAKE and not (call.forms and "tensor" in call.name):
            is_zero = call.name.endswith("tensor") and _is_number(call.args[-1], 0)
            return Made.ZERO if is_zero else Made.ANY
        if all(isinstance(form, Made) for form in call.forms):
            if call.name in calls.LAYERS or not call.forms:
                return self.of_layer(call.forms) if call.name in calls.LAYERS else None
            return call.forms[0] if call.name in calls.KEEP_SCALE - {"where"} else Made.ANY
        rule = _RULES.get(call.name, Rules._loss if "reduction" in call.kwargs else Rules._other)
        return rule(self, call)

    def of_layer(self, forms: list[Form]) -> Form | None:
        """The form of what a layer returns when none of its inputs has rows."""
        return ROWS if self._seeds_layers else Made.ANY if forms else None

    def _other(self, call: Call) -> Form | None:
        name, first = call.name, self._form_of(call.args[0]) if call.args else None
        if name in calls.LIKE_FIRST:  # Of the others, it takes only a dtype, a shape or some items.
            if name in calls.KEEP_SCALE or isinstance(first, Terms):
                return first
            return joined([first]) if isinstance(first, Rows) else ROWS
        if name == "grad" and any(isinstance(form, Terms) and form.means for form in call.forms):
            return CONSTANT  # Each example's part depends on their number, as a statistic does.
        if not (rows := [form for form in call.forms if isinstance(form, Rows)]):
            return self._of_terms(call)
        form = next(
            (each for each in rows if each.is_scaled and name in calls.KEEP_SCALE), joined(rows)
        )
        if name in calls.MOVE and _moves_first_dimension(call):
            return form._replace(is_moved=True)
        if name in calls.PICK or (name == "where" and len(call.args) == 1):
            return form._replace(is_ragged=True)
        if call.result.ndim or self._is_squeezed(form):
            return form
        if name in calls.CONTRACT or (name in calls.NORMS and call.argument(1, "p") == 1):
            return self._sum(rows[0], call.result, 0)
        if name in calls.STATISTICS or name in calls.NORMS:
            return Terms(
                nonlinear=name, is_norm=name in calls.NORMS and call.argument(1, "p") in calls.L2
            )
        return form

    def _is_squeezed(self, form: Rows) -> bool:
        """Whether a single example may have lost its dimension, and its reductions are its own."""
        return self._rows == 1 and form.is_moved

    def _of_terms(self, call: Call) -> Form:
        terms = [form for form in call.forms if isinstance(form, Terms)]
        is_square = call.name == "square" or (call.name == "pow" and _is_number(call.args[1], 2))
        if is_square and terms[0].is_norm:
            return Terms(total=call.result.clone())
        if call.name == "neg":
            return _scaled(terms[0], -1, mul)
        if call.name in calls.LINEAR:  # The condition of `where` only guards its value.
            return terms[-1] if call.name == "where" else terms[0]
        if (
            call.name in calls.BOUNDS
            and len(terms) == 1
            and terms[0].is_sum
            and not call.result.ndim
        ):
            return terms[0]._replace(nonlinear=call.name)
        return _nonlinear(call, terms)

    def _index(self, call: Call) -> Form | None:
        """A mask, or a list, may pick any number of elements from each example."""
        keys = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
        masks = (isinstance(key, Tensor) and key.dtype == torch.bool for key in keys)
        if isinstance(form := self._other(call), Rows) and (any(masks) or list in map(type, keys)):
            return form._replace(is_ragged=True)
        return _with_values(form, call.result) if isinstance(form, Terms) else form

    def _join(self, call: Call) -> Form | None:
        items, is_first = call.argument(0, "tensors"), call.argument(1, "dim", 0) == 0
        has_rows = any(isinstance(form, Rows) for form in call.forms)
        if has_rows and (items[0].numel() > 1 or Terms not in map(type, call.forms)):
            form = joined([each for each in call.forms if isinstance(each, Rows)])
            flag = "is_moved" if call.name == "stack" else "is_ragged"
            return form._replace(**{flag: True}) if is_first else form  # type: ignore[arg-type]
        terms = [as_terms(self._form_of(item)) for item in items]
        return self._vector(terms, call.result, len(items))

    def _assign(self, call: Call) -> Form | None:
        """`target[index] = value` may collect the terms of a loss, or the losses of examples."""
        target, value = map(self._form_of, call.args[::2])
        if isinstance(target, Rows) or not isinstance(value, Terms):
            return target if isinstance(target, Rows | Terms) else ROWS
        earlier = target if isinstance(target, Terms) else Terms()
        return self._vector([earlier, value], call.result, len(call.result.reshape(-1)))

    def _vector(self, items: list[Terms], values: Tensor, length: int) -> Terms:
        terms = added(each._replace(total=None) for each in items)
        if any(each.total is not None for each in items):
            terms = _with_values(terms._replace(total=values), values)
        return terms._replace(is_stacked=length == self._rows)

    def _reduce(self, call: Call) -> Form | None:
        source, is_mean = call.argument(0, "input"), call.name.endswith("mean")
        if isinstance(form := self._form_of(source), Terms):
            if is_mean and form.is_stacked and call.result.numel() < max(source.numel(), 2):
                return PER_EXAMPLE
            return _with_values(form, call.result) if source.numel() > 1 else form
        if not isinstance(form, Rows):
            return self._other(call)
        dims = call.argument(1, "dim", call.kwargs.get("axis"))
        if dims is not None and self._is_squeezed(form) and 1 not in source.shape:
            return form
        if (is_over_batch := self._is_over_batch(source.shape, dims, form)) is None:
            return form._replace(as_sum=(None,)) if is_mean else form
        if not is_over_batch:
            return form
        if not is_mean:
            return self._sum(form, call.result, source.numel())
        if call.name == "nanmean":
            return Terms((partial(torch.count_nonzero, source == source),))
        return self._mean(form, source.numel() // max(call.result.numel(), 1))

    def _is_over_batch(self, shape: torch.Size, dims: Any, form: Rows) -> bool | None:
        """`None` if the sizes do not tell which dimension is that of the examples."""
        dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
        reduced = {dim % max(len(shape), 1) for dim in dims}
        if len(reduced) >= len(shape):
            return True
        fitting = {dim for dim, size in enumerate(shape) if size == self._rows}
        may_be_flat = form.is_ragged or shape[0] % self._rows == 0
        if 0 not in reduced:
            if (0 in fitting and not form.is_moved) or not fitting & reduced:
                return False
            return None if may_be_flat else True
        if fitting - reduced:
            return None if 0 in fitting else False
        return True if may_be_flat or fitting else None

    def _sum(self, form: Rows, result: Tensor, elements: int) -> Terms:
        """The total is a copy, since `+=` may change the result."""
        return Terms(form.as_sum) if form.as_sum else Terms(total=result.clone(), elements=elements)

    def _mean(self, form: Rows, elements: int) -> Terms:
        if form.as_mean:
            return Terms(form.as_mean)
        is_even = not form.is_ragged and elements % self._rows == 0
        return Terms((None if is_even else lambda: elements,), elements=elements)

    def _loss(self, call: Call) -> Form | None:
        """A function of `torch.nn.functional` that takes `reduction`."""
        reduction, options = call.kwargs["reduction"], call.kwargs
        if options.get("size_average") is not None or options.get("reduce") is not None:
            reduction = "sum" if options["size_average"] is False else "mean"
        rows = [form for form in call.forms if isinstance(form, Rows)]
        if not rows or call.result.ndim or reduction == "none":
            return self._other(call)
        form, source = joined(rows), call.args[0]
        if reduction == "sum":
            return self._sum(form, call.result, source.numel())
        if count := labels_counted(call.name, call.args, options):
            return Terms((count,))
        if call.name in ("mse_loss", "l1_loss") and options.get("weight") is not None:
            return Terms((options["weight"].sum,))
        return PER_EXAMPLE if call.name == "ctc_loss" else self._mean(form, source.numel())

    def _add(self, call: Call) -> Form | None:
        operands = call.argument(0, "input"), call.argument(1, "other")
        forms = list(map(self._form_of, operands))
        rows = [form for form in forms if isinstance(form, Rows)]
        if rows and (call.result.ndim or len(rows) == len(call.forms)):
            return rows[0] if len(rows) == 2 and rows[0] == rows[1] else self._other(call)
        if call.name == "rsub":
            forms, operands = forms[::-1], operands[::-1]
        first, second = map(self._addend, operands, forms)
        if first is None or second is None:  # As in `labels.numel() - padding.sum()`.
            terms = first or second
            return _with_values(terms, call.result) if terms.is_sum else added([terms, CONSTANT])
        factor = call.kwargs.get("alpha", 1) * (-1 if "sub" in call.name else 1)
        terms = added([first, second if factor == 1 else _scaled(second, factor, mul)])
        return terms._replace(is_stacked=first.is_stacked or second.is_stacked)

    def _addend(self, value: Any, form: Form | None) -> Any:
        """`None` for a number that may be a count."""
        if not isinstance(value, _NUMBERS):
            return as_terms(form)
        if abs(value) <= _EPSILON:
            return Terms()
        return CONSTANT if self._is_constant(value, sub) else None

    def _multiply(self, call: Call) -> Form | None:
        operands = call.argument(0, "input"), call.argument(1, "other")
        # Rows come before terms, and those before the rest.
        value, factor = sorted(operands, key=lambda each: _ORDER.get(type(self._form_of(each)), 2))
        return self._scale(call, value, factor, mul)

    def _divide(self, call: Call) -> Form | None:
        value, divisor = call.argument(0, "input"), call.argument(1, "other")
        top, bottom = self._form_of(value), self._form_of(divisor)
        if not isinstance(top, Rows | Terms) or call.kwargs.get("rounding_mode"):
            return _nonlinear(call, [bottom]) if isinstance(bottom, Terms) else self._other(call)
        if not isinstance(bottom, Terms):
            return self._scale(call, value, divisor, truediv)
        count = None if divisor.requires_grad or divisor.numel() > 1 else _as_count(bottom, divisor)
        if isinstance(top, Rows):
            form, means = joined([top]), (count,) if count else ()
            return form._replace(as_mean=means) if bottom.means else form._replace(as_sum=means)
        if count and (top.is_mean if bottom.means else top.is_sum):
            return Terms((count,))
        return _nonlinear(call, [top, bottom])

    def _scale(self, call: Call, value: Any, factor: Any, operator: Callable) -> Form | None:
        form, other = self._form_of(value), self._form_of(factor)
        is_number = isinstance(factor, _NUMBERS)
        if _is_number(factor, 0) and operator is mul:  # It only keeps a weight in the graph.
            return Made.ZERO
        if isinstance(form, Rows):
            if operator is mul and all(map(_is_averaged, (form, other))):
                return CONSTANT  # A batch statistic, as in `_nonlinear`.
            if isinstance(other, Rows):
                scaled = other if operator is mul and other.is_scaled else form
                return joined([form, other])._replace(as_sum=scaled.as_sum, as_mean=scaled.as_mean)
            if is_number and operator is truediv and factor in self.counts_read:
                return form._replace(as_sum=(lambda: factor,))
            is_made = (
                other is Made.ANY
                and factor.is_floating_point()
                and factor.numel() in (1, self._rows)
            )
            if is_made or (is_number and self._may_be_rows(factor, operator)):
                return form._replace(as_sum=form.as_sum or (None,))
            return form
        assert isinstance(form, Terms)
        if isinstance(other, Terms | Rows):
            return self._other(call) if isinstance(other, Rows) else _nonlinear(call, [form, other])
        if is_number and (rescaled := self._by_number(form, factor, operator, call.result)):
            return rescaled
        if other is Made.ANY and form.total is not None:
            is_count = operator is truediv and factor.numel() == 1 and not factor.requires_grad
            return Terms((factor.detach,)) if is_count else PER_EXAMPLE
        return _scaled(form, factor, operator)

    def _by_number(self, form: Terms, number: Any, operator: Any, result: Tensor) -> Terms | None:
        """`None` if the number only scales the terms."""
        if form.total is not None or form.divisor:
            if not result.is_floating_point() or self._is_constant(number, operator):
                return None
            if operator is mul or not number > 0:
                return None if form.divisor else PER_EXAMPLE
            divisor = (form.divisor or 1) * number
            is_examples = divisor == self._rows and number not in self.counts_read
            return Terms((None if is_examples else lambda: divisor,), divisor=divisor)
        divides = operator is truediv or isinstance(number, float)
        if divides and _size(number, operator) == self._rows:  # A loop has added examples' losses.
            return None if self._is_constant(number, operator) else PER_EXAMPLE
        if operator is mul and number == self._rows and self._origin(number, "*") == "rows":
            is_sum = form.means == (None,) and not (form.has_constant or form.nonlinear)
            return Terms(total=result.clone()) if is_sum else Terms(nonlinear="mul")
        return None

    def _may_be_rows(self, number: Any, operator: Any) -> bool:
        size = _size(number, operator)
        return size % self._rows == 0 < size and not self._is_constant(number, operator)

    def _is_constant(self, number: Any, operator: Any) -> bool:
        if not isinstance(number, numbers.Real):
            return False  # A size that Dynamo has left open.
        origin, size = self._origin(number, _SYMBOLS[operator]), _size(number, operator)
        if origin == "parameter":  # Whole divisors are counts, and other numbers are settings.
            return (
                not size
                if operator is truediv
                else operator is mul and (not size or size % self._rows != 0)
            )
        return origin == "constant"


def labels_counted(name: str, args: Sequence[Any], options: dict[str, Any]) -> Count:
    """The denominator of a mean of `cross_entropy` or `nll_loss` over class indices."""
    if name not in ("cross_entropy", "nll_loss") or args[1].is_floating_point():
        return None
    return partial(count_labels, args[1], options["ignore_index"], options["weight"])


def count_labels(labels: Tensor, ignored: int, class_weights: Tensor | None) -> Tensor:
    counts = labels != ignored
    weights = counts if class_weights is None else class_weights.detach()[labels * counts] * counts
    return weights.sum(dtype=torch.float64)


def _as_count(terms: Terms, value: Tensor) -> Count:
    """What a sum over the batch was before any guard, or what a mean is a sum of."""
    is_bounded = terms.nonlinear in calls.BOUNDS
    if terms.total is not None and (terms.is_sum or is_bounded):
        return terms.total.detach
    if terms.is_mean and terms.elements and not terms.has_constant:
        return partial(mul, value.detach(), terms.elements)
    return None


def _with_values(terms: Terms, values: Tensor) -> Terms:
    """The form of a part of a vector, or of its reduction. That cannot tell sums from the rest."""
    if terms.total is None:
        return terms._replace(is_stacked=False)
    return terms._replace(total=values.clone(), is_stacked=False) if terms.is_sum else PER_EXAMPLE


def _moves_first_dimension(call: Call) -> bool:
    source, result = call.args[0], call.result
    if call.name == "squeeze":
        return source.shape[:1] != result.shape[:1]
    return source.ndim > 1 and (source.size(0), source.stride(0)) != (
        result.size(0),
        result.stride(0),
    )


def _is_averaged(form: Form | None) -> bool:
    return isinstance(form, Terms) or (isinstance(form, Rows) and any(form.as_sum))


def _scaled(terms: Terms, factor: Any, operator: Callable) -> Terms:
    total = None if terms.total is None else operator(terms.total, factor)
    return terms._replace(total=total, is_norm=False)


def _nonlinear(call: Call, terms: list[Terms]) -> Terms:
    """A function of a vector of means is a batch statistic, as a router's balancing loss is. It
    sees one microbatch, and takes the weight of the other terms."""
    if any(each.is_stacked for each in terms):
        return PER_EXAMPLE._replace(is_stacked=True)
    if any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in call.args):
        return CONSTANT
    if not any(each.means or each.total is not None or each.nonlinear for each in terms):
        return CONSTANT
    return Terms(nonlinear=call.name)


def _size(number: Any, operator: Callable) -> Any:
    """The whole number that `number` divides by, or else 0."""
    if not isinstance(number, numbers.Real):
        return number if operator is truediv and isinstance(number, torch.SymInt) else 0
    size: Any = abs(number)
    size = size if operator is truediv or not number else 1 / size
    return round(size) if math.isfinite(size) and math.isclose(size, round(size)) else 0


def _is_number(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


_SYMBOLS = {mul: "*", truediv: "/", sub: "-"}
_ORDER: dict[type, int] = {Rows: 0, Terms: 1}
_RULES = {
    name: rule
    for names, rule in {
        "sum mean nansum nanmean": Rules._reduce,
        "add radd sub rsub subtract": Rules._add,
        "mul rmul multiply": Rules._multiply,
        "div truediv itruediv true_divide divide": Rules._divide,
        "stack cat concat concatenate hstack": Rules._join,
        "getitem": Rules._index,
        "setitem": Rules._assign,
    }.items()
    for name in names.split()
}
