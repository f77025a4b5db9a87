"""The form of a torch call's result, given those of its arguments.

Where a call can be read both ways, it is read so that the loss is a mean over the examples.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import mul, truediv
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcshard.weighing.forms import (
    CONSTANT,
    PER_EXAMPLE,
    RAGGED,
    ROWS,
    Count,
    Form,
    Made,
    Rows,
    Terms,
    added,
    as_terms,
)
from funcshard.weighing.numbers import Scope, is_constant

_EPSILON = 1e-3
"""A number up to this that is added to a sum only keeps a division by it finite."""
_NUMBERS: Any = int, float, torch.SymInt, torch.SymFloat


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MAKE_ZEROS = _words("zeros zeros_like new_zeros")
_MAKE = _words(
    "tensor as_tensor scalar_tensor full ones empty eye arange linspace rand randn randint "
    "randperm ones_like full_like empty_like new_tensor new_ones new_full new_empty"
)
_LAYERS = _words("linear embedding embedding_bag conv1d conv2d conv3d")
_KEEP_SCALE = _words(
    "view reshape flatten squeeze unsqueeze expand expand_as view_as transpose permute contiguous "
    "clone detach to type type_as float double half bfloat16 neg masked_fill where getitem"
)
_KEEP_FORM = _KEEP_SCALE - {"where", "getitem"}
_LIKE_FIRST = _words(
    "to type_as view_as expand_as index_add index_copy index_put scatter scatter_add "
    "scatter_reduce masked_scatter"
)
_PICK = _words("nonzero argwhere masked_select unique repeat_interleave")
_CONTRACT = _words("dot vdot inner einsum tensordot trace matmul count_nonzero")
_NORMS = _words("norm linalg_norm linalg_vector_norm dist")
_STATISTICS = _words(
    "max min amax amin std var std_mean var_mean logsumexp prod median nanmedian quantile"
)
_NONLINEAR = _STATISTICS | _words(
    "sqrt rsqrt log log2 log10 log1p exp pow rpow square reciprocal rdiv rtruediv sigmoid tanh "
    "softplus mse_loss l1_loss"
)
_L2 = None, "fro", 2
_BOUNDS = _words("max maximum")


class Call(NamedTuple):
    name: str
    args: tuple
    kwargs: dict[str, Any]
    result: Tensor
    forms: list[Form]
    """Of the arguments that have one."""

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@cache
def name_of(function: Any) -> str:
    """Without what tells an operator or an in-place method from the function."""
    name = getattr(function, "__name__", "").strip("_")
    return {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div"}.get(name, name)


class Rules:
    """For one microbatch.

    Args:
        rows: Its number of examples.
        seeds_layers: Whether its data is in no tensor, so that layers' results must stand for it.
    """

    def __init__(
        self,
        rows: int,
        form_of: Callable[[Any], Form | None],
        scopes: Callable[[], list[Scope]],
        seeds_layers: bool,
    ) -> None:
        self._rows, self._form_of, self._scopes = rows, form_of, scopes
        self._seeds_layers = seeds_layers
        self.counts_read: set[float] = set()
        """The values of the sums that the loss function has read, as with `mask.sum().item()`."""

    def __call__(self, call: Call) -> Form | None:
        if (
            call.name in _KEEP_FORM
            and call.forms == [ROWS]
            and call.args
            and self._form_of(call.args[0])
        ):
            return ROWS
        if call.name in _MAKE_ZEROS:
            return Made.ZERO
        if call.name in _MAKE and not (call.forms and "tensor" in call.name):
            is_zero = call.name.endswith("tensor") and _is_number(call.args[-1], 0)
            return Made.ZERO if is_zero else Made.ANY
        if all(isinstance(form, Made) for form in call.forms):
            if call.name in _LAYERS or not call.forms:
                return self.of_layer(call.forms) if call.name in _LAYERS else None
            return call.forms[0] if call.name in _KEEP_FORM or call.name == "getitem" else Made.ANY
        rule = _RULES.get(call.name, Rules._loss if "reduction" in call.kwargs else Rules._other)
        return rule(self, call)

    def of_layer(self, forms: list[Form]) -> Form | None:
        """The form of what a layer returns when none of its inputs has rows."""
        return ROWS if self._seeds_layers else Made.ANY if forms else None

    def _other(self, call: Call) -> Form | None:
        name, first = call.name, self._form_of(call.args[0]) if call.args else None
        if name in _LIKE_FIRST and isinstance(first, Rows | Terms):
            return first if name in _KEEP_SCALE or isinstance(first, Terms) else Rows(first[0])
        if name in _LIKE_FIRST and name in _KEEP_SCALE:  # It takes only a dtype or a shape.
            return first
        if name in _LIKE_FIRST:
            return ROWS
        if not (rows := [form for form in call.forms if isinstance(form, Rows)]):
            return self._of_terms(call)
        if name in _KEEP_SCALE and (scaled := [each for each in rows if any(each[1:])]):
            return scaled[0]
        is_picked = name in _PICK or (name == "where" and len(call.args) == 1)
        if not call.result.ndim:
            if name in _CONTRACT or (name in _NORMS and call.argument(1, "p") == 1):
                return self._sum(rows[0], call.result, 0)
            if name in _STATISTICS or name in _NORMS:
                return Terms(
                    nonlinear=name, is_norm=name in _NORMS and call.argument(1, "p") in _L2
                )
        return RAGGED if is_picked or any(each.is_ragged for each in rows) else ROWS

    def _of_terms(self, call: Call) -> Form:
        """Other functions of a reduction are casts, or guards such as `clamp` and `nan_to_num`."""
        terms = [form for form in call.forms if isinstance(form, Terms)]
        is_bound = call.name in _BOUNDS and len(call.args) == 2 and len(terms) == 1
        is_square = call.name == "square" or (call.name == "pow" and _is_number(call.args[1], 2))
        if is_square and terms[0].is_norm:
            return Terms(total=call.result.clone())
        if call.name in _NONLINEAR | _NORMS and not is_bound:
            return _nonlinear(call, terms)
        if call.name == "neg":
            return _scaled(terms[0], -1, mul)
        # The condition of `where` is of the same terms as its value.
        return terms[-1] if call.name == "where" else terms[0]

    def _index(self, call: Call) -> Form | None:
        """A mask, or a list, may pick any number of elements from each example."""
        keys = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
        masks = (isinstance(key, Tensor) and key.dtype == torch.bool for key in keys)
        if isinstance(form := self._other(call), Rows) and (any(masks) or type(keys[0]) is list):
            return form._replace(is_ragged=True)
        return form._replace(is_stacked=False) if isinstance(form, Terms) else form

    def _join(self, call: Call) -> Form | None:
        items = call.argument(0, "tensors")
        if all(isinstance(form, Made | Rows) for form in call.forms):
            is_along_rows = call.name != "stack" and call.argument(1, "dim", 0) == 0
            return RAGGED if is_along_rows else self._other(call)
        if any(isinstance(form, Rows) for form in call.forms) and items[0].numel() > 1:
            return self._other(call)
        terms = added(as_terms(self._form_of(item))._replace(total=None) for item in items)
        if any(isinstance(form, Terms) and form.total is not None for form in call.forms):
            parts = [as_terms(self._form_of(item)).total for item in items]
            zero = torch.zeros_like(items[0])
            total = torch.cat([(zero if each is None else each).reshape(-1) for each in parts])
            is_whole = total.numel() == call.result.numel()
            terms = terms._replace(total=total.view_as(call.result) if is_whole else None)
        return terms._replace(is_stacked=len(items) == self._rows)

    def _assign(self, call: Call) -> Form | None:
        """`target[index] = value`. A loop over the examples may fill a vector that way."""
        target, value = map(self._form_of, call.args[::2])
        if isinstance(target, Rows) or not isinstance(value, Terms):
            return target if isinstance(target, Rows | Terms) else ROWS
        return ROWS if len(call.result) == self._rows else PER_EXAMPLE

    def _reduce(self, call: Call) -> Form | None:
        source, is_mean = call.argument(0, "input"), call.name.endswith("mean")
        if isinstance(form := self._form_of(source), Terms):
            if is_mean and form.is_stacked and call.result.numel() < max(source.numel(), 2):
                return PER_EXAMPLE
            total = None if form.total is None else call.result.clone()
            if total is not None and not form.is_sum:
                total = getattr(torch, call.name)(form.total)
            return form._replace(total=total, is_stacked=False)
        if not isinstance(form, Rows):
            return self._other(call)
        dims = call.argument(1, "dim", call.kwargs.get("axis"))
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
            if 0 in fitting or not fitting & reduced:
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
        form, source = RAGGED if any(each.is_ragged for each in rows) else ROWS, call.args[0]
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
        first, second = (
            Terms(reductions=0)
            if isinstance(each, _NUMBERS) and abs(each) <= _EPSILON
            else as_terms(form)
            for each, form in zip(operands, forms, strict=True)
        )
        factor = call.kwargs.get("alpha", 1) * (-1 if "sub" in call.name else 1)
        terms = added([first, second if factor == 1 else _scaled(second, factor, mul)])
        return terms._replace(is_stacked=first.is_stacked or second.is_stacked)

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
            scale = {"as_sum" if bottom.is_sum else "as_mean": (count,)} if count else {}
            return Rows(top.is_ragged, **scale)
        if count and (top.is_sum if bottom.is_sum else top.is_mean):
            return Terms((count,), reductions=top.reductions)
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
                scaled = other if operator is mul and any(other[1:]) else form
                return scaled._replace(is_ragged=form.is_ragged or other.is_ragged)
            if is_number and operator is truediv and factor in self.counts_read:
                return form._replace(as_sum=(lambda: factor,))
            is_made = other is Made.ANY and factor.is_floating_point() and factor.ndim < 2
            if is_made or (is_number and self._may_be_rows(factor, operator, value.numel())):
                return form._replace(as_sum=form.as_sum or (None,))
            return form
        assert isinstance(form, Terms)
        if isinstance(other, Terms | Rows):
            return self._other(call) if isinstance(other, Rows) else _nonlinear(call, [form, other])
        if is_number and (rescaled := self._by_number(form, factor, operator, call.result)):
            return rescaled
        if other is Made.ANY and form.total is not None:
            return PER_EXAMPLE
        return _scaled(form, factor, operator)

    def _by_number(self, form: Terms, number: Any, operator: Any, result: Tensor) -> Terms | None:
        """`None` if the number is a constant factor."""
        divides, is_rows = operator is truediv, type(number) is not float and number == self._rows
        if form.total is None and not form.divisor:
            if not is_rows or self._is_constant(number, operator, form.elements):
                return None
            if divides:  # The mean of a loop's results.
                return PER_EXAMPLE if form.reductions % self._rows == 0 else None
            measures = any(scope.measures for scope in self._scopes()[:1])
            is_sum = form.is_mean and not form.has_constant and form.reductions == 1 and measures
            return Terms(total=result.clone()) if is_sum and form.means == (None,) else None
        if self._is_constant(number, operator, form.elements):
            return None
        if not (divides and number % 1 == 0 and number > 0):
            return None if form.divisor else PER_EXAMPLE
        divisor = (form.divisor or 1) * number
        is_examples = divisor == self._rows and number not in self.counts_read
        return Terms((None if is_examples else lambda: divisor,), divisor=divisor)

    def _may_be_rows(self, number: Any, operator: Any, elements: int) -> bool:
        size = _size(number, operator)
        return size % self._rows == 0 < size and not self._is_constant(number, operator, elements)

    def _is_constant(self, number: Any, operator: Any, elements: int) -> bool:
        if not isinstance(number, int | float):
            return False  # A size that Dynamo has left open.
        size = (
            abs(number) if operator is mul and isinstance(number, int) else _size(number, operator)
        )
        fits = size == self._rows or (size > 0 and size % self._rows == elements % size == 0)
        divides = operator is truediv
        return is_constant(number, self._scopes(), divides, fits, is_single=self._rows == 1)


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
    if terms.is_sum:
        return terms.total.detach  # type: ignore[union-attr]
    if terms.is_mean and terms.elements and not terms.has_constant:
        return partial(mul, value.detach(), terms.elements)
    return None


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
    if not (count := max(each.reductions for each in terms)):
        return CONSTANT
    return Terms(nonlinear=call.name, reductions=count)


def _size(number: Any, operator: Callable) -> Any:
    """The whole number that `number` divides by, or else 0."""
    if not isinstance(number, int | float):
        return number if operator is truediv and isinstance(number, torch.SymInt) else 0
    size = abs(number) if operator is truediv or not number else 1 / abs(number)
    return round(size) if math.isfinite(size) and math.isclose(size, round(size)) else 0


def _is_number(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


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
