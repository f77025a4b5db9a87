"""Weighing a loss that is compiled into one graph.

Dynamo records `begin` and `end` as they are. When its graph is then traced into operators, they put
a `Tracer` around the calls between them, and the denominators become outputs of the graph.

This is the only use of the list of functions that Dynamo has traced.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from funcshard.runtime import capturing
from funcshard.weighing.numbers import Scope, named
from funcshard.weighing.tracer import Tracer
from funcshard.weighing.weigh import ADVICE, Size, Weighing, weigh

_UNITS = "examples", "counts", "sum"
_MOST_TERMS = 16


class Sizes(NamedTuple):
    """The arguments of `begin`."""

    tensors: list[Tensor] | None
    size: Size


class _Tracing(NamedTuple):
    loss_fn: Callable[..., Any]
    arguments: Any
    stack: ExitStack
    begun: list[tuple[Tracer, Size]]

    def scopes(self) -> list[Scope]:
        """No frame of the user's runs, so all that were traced count, with the loss function's
        variables."""
        (args, kwargs), function = self.arguments, inspect.unwrap(self.loss_fn)
        given = [*args, *kwargs.values(), *getattr(function, "keywords", {}).values()]
        function = getattr(function, "func", function)
        given += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        given += getattr(function, "__defaults__", None) or ()
        libraries = tuple(f"/{name}/" for name in ("torch", "funcshard/step", "funcshard/module"))
        traced = TracingContext.get_traced_code() or ()
        codes = [c for c in traced if not any(name in c.co_filename for name in libraries)]
        namespace = getattr(function, "__globals__", {})
        return [Scope(code, [*named(code, namespace), *given], is_running=False) for code in codes]


_active: list[_Tracing] = []
_refusals: list[str] = []
"""Graphs hold their numbers. An error in mid-trace would leave `torch.func` half entered."""


@contextmanager
def tracing(loss_fn: Callable[..., Any], arguments: Any) -> Iterator[None]:
    """Around each call of the compiled function, since any may compile."""
    with ExitStack() as stack:
        _active.append(_Tracing(loss_fn, arguments, stack, []))
        try:
            yield
        finally:
            _active.pop()


@torch.compiler.allow_in_graph
def begin(tensors: list[Tensor] | None, rows: int, total: int | None, doubt: str) -> Tensor:
    token = torch.zeros((), device="cpu")
    if get_proxy_mode() is not None:
        active = _active[-1]
        tracer = Tracer(tensors and list(tensors), rows, bool(doubt), active.scopes)
        active.begun.append((active.stack.enter_context(tracer), Size(rows, total, doubt)))
    return token


@torch.compiler.allow_in_graph
def end(token: Tensor, is_bare: bool, loss: Tensor, aux: list[Tensor]) -> tuple[Tensor, ...]:
    """The loss, a constant that tells its form, and the denominators that the form has."""
    weighing, refusal, active = Weighing("examples", 1.0, [], {}), -1, _active[-1]
    if active.begun:
        active.stack.close()
        tracer, size = active.begun.pop()
        try:
            if is_bare:
                loss, weighing = weigh(tracer, loss, dict(enumerate(aux)), size)
            if len(weighing.others) > _MOST_TERMS:
                raise ValueError(f"A compiled loss adds over {_MOST_TERMS} counted means. {ADVICE}")
        except ValueError as error:
            weighing, refusal = weighing._replace(others=[]), len(_refusals)
            _refusals.append(str(error))
    unit, weight, others, of_aux = weighing
    form = [refusal, _UNITS.index(unit), len(others), *(i in of_aux for i in range(len(aux)))]
    values = [weight, *others, *[0] * (_MOST_TERMS - len(others))]
    values += [of_aux.get(i, 0) for i in range(len(aux))]
    zero = loss.detach().new_zeros((), dtype=torch.float64)
    counts = torch.stack([zero + value for value in values])
    return loss.clone(), torch.tensor(form, device="cpu"), counts


def weighing_of(scalars: dict[Any, Any], paths: list[Any]) -> Weighing | None:
    """Takes what `end` returned out of `scalars`."""
    with capturing.reading():
        refusal, unit, others, *has_own = scalars.pop("form").tolist()
    if refusal >= 0:
        raise ValueError(_refusals[refusal])
    weight, *counts = scalars.pop("counts").unbind()
    if "weight" in scalars:
        return None
    own = zip(paths, counts[_MOST_TERMS:], has_own, strict=True)
    aux = {path: count for path, count, flag in own if flag}
    return Weighing(_UNITS[unit], weight, counts[:others], aux)
