"""AdamW, SGD and Muon, with the argument names, defaults and results of `torch.optim`."""

import math
from collections.abc import Sized

import torch
from torch import Tensor

from funcshard.functional.messages import check_choice, check_count
from funcshard.optim.rule import FusedAdamW, LeafState, Rule, Step
from funcshard.optim.schedules import Schedule


def adamw(
    lr: float | Schedule = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """`torch.optim.AdamW`. Without `amsgrad`, it runs in the fused update kernel."""
    _check_not_negative(eps=eps, weight_decay=weight_decay)
    if not _is_sequence(betas, 2) or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas!r}.")
    beta1, beta2 = betas
    keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])]

    def init(param: Tensor) -> LeafState:
        return {key: torch.zeros_like(param) for key in keys}

    def update(
        param: Tensor, grad: Tensor, state: LeafState, step: Step
    ) -> tuple[Tensor, LeafState]:
        mean = state["exp_avg"].lerp(-grad if maximize else grad, 1 - beta1)
        square = (state["exp_avg_sq"] * beta2).addcmul(grad, grad, value=1 - beta2)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if amsgrad:
            square = new["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(square)
        spread = square.sqrt() / (1 - beta2**step.count) ** 0.5 + eps
        decayed = param * (1 - step.lr * weight_decay)
        return decayed - step.lr / (1 - beta1**step.count) * mean / spread, new

    rule = Rule(init, update, lr=lr, elementwise=True, name="adamw")
    _record(rule, beta1, beta2, eps, weight_decay, amsgrad, maximize)
    if not amsgrad:
        fused = FusedAdamW(beta1, beta2, eps, weight_decay, bool(maximize))
        object.__setattr__(rule, "_fused", fused)
    return rule


def sgd(
    lr: float | Schedule = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Rule:
    """`torch.optim.SGD`."""
    _check_not_negative(momentum=momentum, dampening=dampening, weight_decay=weight_decay)
    if nesterov and (not momentum or dampening):
        raise ValueError("nesterov=True needs a positive momentum and dampening=0.")

    def init(param: Tensor) -> LeafState:
        return {"momentum_buffer": torch.zeros_like(param)} if momentum else {}

    def update(
        param: Tensor, grad: Tensor, state: LeafState, step: Step
    ) -> tuple[Tensor, LeafState]:
        direction = -grad if maximize else grad
        if weight_decay:
            direction = direction.add(param, alpha=weight_decay)
        if momentum:
            later = step.count > 1  # No branch, since a compiled rule's count is a tensor.
            velocity = state["momentum_buffer"] * (momentum * later)
            velocity = velocity + direction * (1 - dampening * later)
            direction = direction.add(velocity, alpha=momentum) if nesterov else velocity
            state = {"momentum_buffer": velocity}
        return param - step.lr * direction, state

    rule = Rule(init, update, lr=lr, elementwise=True, name="sgd")
    return _record(rule, momentum, dampening, weight_decay, nesterov, maximize)


def muon(
    lr: float | Schedule = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Rule:
    """`torch.optim.Muon`. It takes matrices only, and the ranks share them out."""
    _check_not_negative(weight_decay=weight_decay, momentum=momentum, eps=eps)
    check_count("ns_steps", ns_steps)
    if adjust_lr_fn is not None:
        check_choice("adjust_lr_fn", adjust_lr_fn, ("original", "match_rms_adamw"))
    if not _is_sequence(ns_coefficients, 3):
        raise ValueError(f"ns_coefficients must be three numbers, not {ns_coefficients!r}.")
    linear, cubic, quintic = ns_coefficients

    def orthogonalize(matrix: Tensor) -> Tensor:
        """Newton-Schulz iteration in bf16, which drives the singular values towards 1."""
        if matrix.shape[0] > matrix.shape[1]:
            return orthogonalize(matrix.T).T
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
        velocity = state["momentum_buffer"].lerp(grad, 1 - momentum)
        direction = orthogonalize(grad.lerp(velocity, momentum) if nesterov else velocity)
        rows, columns = param.shape
        if adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / columns))
        decayed = param * (1 - step.lr * weight_decay)
        return decayed - direction.to(param.dtype) * (step.lr * gain), {"momentum_buffer": velocity}

    rule, matches_rms = Rule(init, update, lr=lr, name="muon"), adjust_lr_fn == "match_rms_adamw"
    numbers = weight_decay, momentum, nesterov, *ns_coefficients, eps, ns_steps, matches_rms
    return _record(rule, *numbers)


def _record(rule: Rule, *settings: float) -> Rule:
    object.__setattr__(rule, "_settings", tuple(map(float, settings)))
    return rule


def _is_sequence(value: object, length: int) -> bool:
    return isinstance(value, Sized) and len(value) == length


def _check_not_negative(**options: float) -> None:
    for option, value in options.items():
        if not hasattr(value, "__float__") or not 0 <= value < math.inf:
            raise ValueError(f"{option} must be a number, finite and not negative, not {value!r}.")
