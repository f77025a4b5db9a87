"""AdamW, SGD and Muon, with the argument names, defaults and results of `torch.optim`.

Any of their real numbers may be a schedule.
"""

import math
from collections.abc import Sized
from functools import partial
from typing import Any

import torch
from torch import Tensor

from funcshard.optim.rule import FusedAdamW, LeafState, Rule, Step, annotated
from funcshard.optim.schedules import NOT_NEGATIVE, Range, Schedule, value_at
from funcshard.runtime.messages import check_choice, check_count

Number = float | Schedule

_COEFFICIENTS = tuple(f"ns_coefficients[{place}]" for place in range(3))
_BETAS = "betas", Range(0, math.nextafter(1, 0), "two numbers, at least 0 and below 1")
_FINITE = Range(-math.inf, math.inf, "a finite number")
_CHECKS = {"beta1": _BETAS, "beta2": _BETAS} | {name: (name, _FINITE) for name in _COEFFICIENTS}
"""The option that an error names, and its range, where that is not simply 0 or more."""


class _Numbers:
    """A rule's numbers by name. Each is checked now if it is fixed, or else at every step."""

    def __init__(self, **numbers: Number) -> None:
        self.fixed = dict.fromkeys(numbers, math.nan)
        self.schedules: dict[str, Schedule] = {}
        for name, number in numbers.items():
            option, allowed = _CHECKS.get(name, (name, NOT_NEGATIVE))
            if callable(number):
                self.schedules[name] = partial(value_at, option, number, allowed=allowed)
            else:
                self.fixed[name] = value_at(option, number, 0, allowed)

    def at(self, step: Step) -> list[Any]:
        """`step` has the schedules' values, unless a user's rule wraps this one."""
        missing = {n: f(step.updates) for n, f in self.schedules.items() if n not in step._numbers}
        values = {**self.fixed, **step._numbers, **missing}
        return [values[name] for name in self.fixed]

    def of(self, rule: Rule, *options: float) -> Rule:
        settings = tuple(map(float, (*self.fixed.values(), *options)))
        varying = tuple(self.schedules)
        return annotated(rule, settings=settings, varying=varying, schedules=self.schedules)


def adamw(
    lr: Number = 1e-3,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """`torch.optim.AdamW`. Without `amsgrad`, it runs in the fused update kernel."""
    return adam(lr, betas, eps, weight_decay, amsgrad, maximize, coupled=False)


def adam(
    lr: Number,
    betas: tuple[Number, Number],
    eps: Number,
    weight_decay: Number,
    amsgrad: bool,
    maximize: bool,
    *,
    coupled: bool,
) -> Rule:
    if not _is_sequence(betas, 2):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas!r}.")
    numbers = _Numbers(beta1=betas[0], beta2=betas[1], eps=eps, weight_decay=weight_decay)
    keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])]

    def init(param: Tensor) -> LeafState:
        return {key: torch.zeros_like(param) for key in keys}

    def update(
        param: Tensor, grad: Tensor, state: LeafState, step: Step
    ) -> tuple[Tensor, LeafState]:
        beta1, beta2, eps, weight_decay = numbers.at(step)
        grad = -grad if maximize else grad
        if coupled:
            grad = _add(grad, param, weight_decay)
        mean = state["exp_avg"].lerp(grad, 1 - beta1)
        square = _add(state["exp_avg_sq"] * beta2, grad * grad, 1 - beta2)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if amsgrad:
            square = new["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(square)
        # CUDA divides by a number and by a tensor differently, and a captured step has tensors.
        spread = square.sqrt() * (1 - beta2**step.count) ** -0.5 + eps
        decayed = param if coupled else param * (1 - step.lr * weight_decay)
        return decayed - step.lr / (1 - beta1**step.count) * mean / spread, new

    rule = Rule(init, update, lr=lr, elementwise=True, name="adamw")
    fused = FusedAdamW(**numbers.fixed, maximize=bool(maximize), coupled=coupled)
    return annotated(numbers.of(rule, amsgrad, maximize, coupled), fused=None if amsgrad else fused)


def sgd(
    lr: Number = 1e-3,
    momentum: Number = 0,
    dampening: Number = 0,
    weight_decay: Number = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """`torch.optim.SGD`."""
    if callable(momentum) and dampening:
        momentum = partial(_never_zero, momentum)
    numbers = _Numbers(momentum=momentum, dampening=dampening, weight_decay=weight_decay)
    if nesterov and (not momentum or dampening):
        raise ValueError("nesterov=True needs a positive momentum and dampening=0.")

    def init(param: Tensor) -> LeafState:
        return {"momentum_buffer": torch.zeros_like(param)} if momentum else {}

    def update(
        param: Tensor, grad: Tensor, state: LeafState, step: Step
    ) -> tuple[Tensor, LeafState]:
        momentum, dampening, weight_decay = numbers.at(step)
        direction = _add(-grad if maximize else grad, param, weight_decay)
        if state:
            later = step.count > 1  # No branch, since a compiled rule's count is a tensor.
            before = state["momentum_buffer"]
            velocity = before * (momentum * later) + direction * (1 - dampening * later)
            direction = _add(direction, velocity, momentum) if nesterov else velocity
            # At a momentum of 0, torch leaves the buffer as it is.
            state = {"momentum_buffer": _where(momentum > 0, velocity, before)}
        return param - step.lr * direction, state

    rule = Rule(init, update, lr=lr, elementwise=True, name="sgd")
    return numbers.of(rule, nesterov, maximize)


def muon(
    lr: Number = 1e-3,
    weight_decay: Number = 0.1,
    momentum: Number = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Number, Number, Number] = (3.4445, -4.775, 2.0315),
    eps: Number = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Rule:
    """`torch.optim.Muon`. It takes matrices only, and the ranks share them out."""
    check_count("ns_steps", ns_steps)
    if adjust_lr_fn is not None:
        check_choice("adjust_lr_fn", adjust_lr_fn, ("original", "match_rms_adamw"))
    if not _is_sequence(ns_coefficients, 3):
        raise ValueError(f"ns_coefficients must be three numbers, not {ns_coefficients!r}.")
    powers = dict(zip(_COEFFICIENTS, ns_coefficients, strict=True))
    numbers = _Numbers(weight_decay=weight_decay, momentum=momentum, eps=eps, **powers)

    def orthogonalize(matrix: Tensor, eps: float, *coefficients: float) -> Tensor:
        """Newton-Schulz iteration in bf16, which drives the singular values towards 1."""
        if matrix.shape[0] > matrix.shape[1]:
            return orthogonalize(matrix.T, eps, *coefficients).T
        linear, cubic, quintic = coefficients
        x = matrix.bfloat16()
        x = x / x.norm().clamp(min=eps)
        for _ in range(ns_steps):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x

    def init(param: Tensor) -> LeafState:
        if param.ndim != 2:
            raise ValueError(
                f"muon takes matrices only, not shape {tuple(param.shape)}. Give the other leaves "
                "another rule: partition({lambda name, leaf: leaf.ndim == 2: muon(), '*': adamw()})"
            )
        return {"momentum_buffer": torch.zeros_like(param)}

    def update(
        param: Tensor, grad: Tensor, state: LeafState, step: Step
    ) -> tuple[Tensor, LeafState]:
        weight_decay, momentum, *rest = numbers.at(step)
        velocity = state["momentum_buffer"].lerp(grad, 1 - momentum)
        direction = orthogonalize(grad.lerp(velocity, momentum) if nesterov else velocity, *rest)
        rows, columns = param.shape
        if adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / columns))
        decayed = param * (1 - step.lr * weight_decay)
        return decayed - direction.to(param.dtype) * (step.lr * gain), {"momentum_buffer": velocity}

    rule = Rule(init, update, lr=lr, name="muon")
    return numbers.of(rule, nesterov, ns_steps, adjust_lr_fn == "match_rms_adamw")


def _add(tensor: Tensor, other: Tensor, alpha: float | Tensor) -> Tensor:
    """A scheduled number is a tensor in a compiled or captured rule."""
    if isinstance(alpha, Tensor):
        return tensor + other * alpha
    return tensor.add(other, alpha=alpha) if alpha else tensor


def _where(condition: bool | Tensor, first: Tensor, second: Tensor) -> Tensor:
    if isinstance(condition, Tensor):
        return torch.where(condition, first, second)
    return first if condition else second


def _is_sequence(value: object, length: int) -> bool:
    return isinstance(value, Sized) and len(value) == length


def _never_zero(momentum: Schedule, updates: int) -> float:
    """torch skips dampening at the first momentum above 0, which the rule takes to be step 1."""
    if (value := momentum(updates)) == 0:
        raise ValueError("With dampening, a momentum that changes must stay above 0.")
    return value
