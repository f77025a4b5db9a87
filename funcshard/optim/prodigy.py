"""Prodigy (Mishchenko and Defazio, arXiv 2306.06101), with the options of `prodigyopt`.

Its step size `d` comes from two sums over all leaves, which its own `step` takes between two loops.
Here the sums come first and change nothing, and what is left is an element-wise rule. `fs.init`
checks the result against the installed class.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.optim.classes import Group
from funcshard.optim.rule import LeafState, Rule, Step, annotated

KEPT = ("d", "d_max", "d_numerator", "k")
_VARYING = ("d", "rate", "new_d", "moves")


class Piece(NamedTuple):
    """A flat part of a group's leaves, before the update."""

    group: int
    param: Tensor
    grad: Tensor
    state: LeafState
    is_first: bool
    """Whether this is its first update."""
    start: int
    """Where it starts in its leaf."""


Total = Callable[[Callable[[Piece], Tensor]], Sequence[float]]
"""Sums a function over the pieces, on all ranks, of the leaves that have a gradient."""


def rule(groups: Callable[[], list[Group]], index: int, lr: Callable[[int], float]) -> Rule:
    keys = ["s", "p0", "exp_avg_sq", *["exp_avg"] * (groups()[0]["betas"][0] > 0)]

    def init(param: Tensor) -> LeafState:
        return {key: torch.zeros_like(param) for key in keys}

    def update(
        param: Tensor, grad: Tensor, state: LeafState, step: Step
    ) -> tuple[Tensor, LeafState]:
        first, group = groups()[0], groups()[index]
        beta1, beta2 = first["betas"]
        d, rate, new_d, moves = (step._numbers[key] for key in _VARYING)
        grad = _with_decay(first, group, param, grad)
        if step.count == 1:
            state["p0"] = param
        if step.lr > 0:
            state["s"] = _next_s(first, group, state["s"], grad, d, rate)
            state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=d * d * (1 - beta2))
            if "exp_avg" in state:
                state["exp_avg"].mul_(beta1).add_(grad, alpha=d * (1 - beta1))
        if not moves:
            return param, state
        if first["decouple"]:
            param = param.add(param, alpha=-group["weight_decay"] * rate)
        direction = state["exp_avg"] if "exp_avg" in state else grad * new_d
        spread = state["exp_avg_sq"].sqrt() + new_d * group["eps"]
        return param.addcdiv(direction, spread, value=-rate), state

    result = Rule(init, update, lr=lr, elementwise=True, name="Prodigy")
    return annotated(result, eager=True, varying=_VARYING)


def advance(groups: list[Group], total: Total) -> tuple[dict[str, float], dict[str, float]]:
    """The numbers that every group's rule needs for this step, and the next values of `KEPT`."""
    first, lr = groups[0], max(float(group["lr"]) for group in groups)
    if any(group["lr"] not in (0, lr) for group in groups):
        raise ValueError("Prodigy needs one lr for all groups, apart from those whose lr is 0.")
    (beta1, beta2), d, count = first["betas"], first["d"], first["k"] + 1
    rate = d * lr
    if first["use_bias_correction"]:
        rate *= math.sqrt(1 - beta2**count) / (1 - beta1**count)

    def sums(piece: Piece) -> Tensor:
        group = groups[piece.group]
        every = slice(-piece.start % group["slice_p"], None, group["slice_p"])
        param, s, p0 = (t[every] for t in (piece.param, piece.state["s"], piece.state["p0"]))
        grad = _with_decay(first, group, param, piece.grad[every])
        gain = (grad * (p0 - param)).sum() * (0 if piece.is_first else d / group["d0"] * rate)
        size = _next_s(first, group, s, grad, d, rate).abs().sum()
        return torch.stack([gain, size]) * float(group["lr"] > 0)

    gain, size = total(sums)
    kept = {key: first[key] for key in KEPT}
    if size:
        numerator = first["d_numerator"] * _beta3(first) + gain
        estimate = first["d_coef"] * numerator / size
        most = max(first["d_max"], estimate)
        limit = (max(d, estimate) if d == groups[-1]["d0"] else d) * first["growth_rate"]
        kept = {"d": min(most, limit), "d_max": most, "d_numerator": numerator, "k": count}
    return {"d": d, "rate": rate, "new_d": kept["d"], "moves": bool(size)}, kept


def _with_decay(first: Group, group: Group, param: Tensor, grad: Tensor) -> Tensor:
    return grad if first["decouple"] else grad.add(param, alpha=group["weight_decay"])


def _next_s(first: Group, group: Group, s: Tensor, grad: Tensor, d: float, rate: float) -> Tensor:
    weight = d / group["d0"] * (d if group["safeguard_warmup"] else rate)
    return (s * _beta3(first)).add_(grad, alpha=weight)


def _beta3(first: Group) -> float:
    return math.sqrt(first["betas"][1]) if first["beta3"] is None else first["beta3"]
