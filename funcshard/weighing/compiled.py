"""Weighing a loss that is compiled into one graph.

Dynamo records `begin` and `end` as they are. When its graph is then traced into operators, they put
a `Tracer` around the calls between them, and the denominators become outputs of the graph.

This is the only use of the list of functions that Dynamo has traced.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.traceback import get_current_meta

from funcshard.runtime import capturing
from funcshard.weighing.numbers import Origin, traced_origin
from funcshard.weighing.tracer import Tracer
from funcshard.weighing.weigh import ADVICE, Size, Weighing, weigh

_UNITS = "examples", "counts", "sum"
_MOST_TERMS = 16
_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"


class Sizes(NamedTuple):
    """The arguments of `begin`."""

    tensors: list[Tensor] | None
    size: Size


class _Tracing(NamedTuple):
    stack: ExitStack
    begun: list[tuple[Tracer, Size]]

    def origin(self, number: float, symbol: str) -> Origin:
        """No frame of the user's runs, but the graph's node has the lines that made it."""
        traced = TracingContext.get_traced_code() or []
        lines = re.findall(
            r'File "(.*)", line (\d+), in (.*)', get_current_meta().get("stack_trace", "")
        )
        own = [each for each in lines if not each[0].startswith(_LIBRARIES)]
        codes = [_code_at(traced, file, int(line), name) for file, line, name in reversed(own)]
        if not codes or None in codes:
            return "unknown"
        return traced_origin(codes, int(own[-1][1]), number, symbol)  # type: ignore[arg-type]


def _code_at(codes: list[CodeType], file: str, line: int, name: str) -> CodeType | None:
    named = (code for code in codes if (code.co_filename, code.co_name) == (file, name))
    return next((code for code in named if line in (each for *_, each in code.co_lines())), None)


_active: list[_Tracing] = []
_refusals: list[str] = []
"""Graphs hold their numbers. An error in mid-trace would leave `torch.func` half entered."""


@contextmanager
def tracing() -> Iterator[None]:
    """Around each call of the compiled function, since any may compile."""
    with ExitStack() as stack:
        _active.append(_Tracing(stack, []))
        try:
            yield
        finally:
            _active.pop()


@torch.compiler.allow_in_graph
def begin(tensors: list[Tensor] | None, rows: int, total: int | None, doubt: str) -> Tensor:
    token = torch.zeros((), device="cpu")
    if get_proxy_mode() is not None:
        active = _active[-1]
        tracer = Tracer(tensors and list(tensors), rows, bool(doubt), active.origin)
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
