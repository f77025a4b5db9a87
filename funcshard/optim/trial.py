"""Finding out that a `torch.optim` class would give other results when it is sharded.

It is run as usual on two small parameters, and then as funcshard runs it. A class that takes a
norm over all its parameters, or needs a closure, shows that here and not in training. One that
does so only after a warm-up, or every so many steps, shows it when its count of steps is set ahead.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from funcshard.optim.classes import for_training, refusal, stand_in
from funcshard.optim.prodigy import Piece
from funcshard.optim.rule import Rule, Step, assign, checked_update
from funcshard.optim.torch_optimizer import TorchOptimizer
from funcshard.runtime.messages import shortened
from funcshard.runtime.randomness import seeded

_SCALES = [(1.0, 1.0), (1e3, 1.0), (1e-3, 1.0), (1.0, 1e3)]
"""The scales of the two gradients at each step. Large ones trigger any clipping."""
_LATE = 1_008_000
"""A step that is past any warm-up, and a multiple of the usual periods."""
_MOST = 64
"""The largest dimension that is tried. 8-bit optimizers quantise a matrix of this size."""


def check_class(source: TorchOptimizer, trainable: Collection[str], device: torch.device) -> None:
    if source.is_built_in:
        return
    firsts = [[p for name, p in group.items() if name in trainable][:1] for group in source.params]
    # Groups of one class rarely differ in kind, and a model may have one for each layer.
    for index, [param] in [pair for pair in enumerate(firsts) if pair[1]][:4]:
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                usual = _run(_as_usual, source, index, param, device)
                sharded = _run(_as_sharded, source, index, param, device)
        except Exception as error:
            if str(error).startswith(type(source.optimizer).__name__ + " cannot"):
                raise
            raised = shortened(repr(error), 200)
            cause = f"a step on dense gradients, without a closure, raised {raised}"
            raise refusal(source.optimizer, cause) from error
        if any(map(_differ, usual, sharded)):
            raise refusal(
                source.optimizer,
                "its update of one parameter depends on the others, or on its place",
            )


def _differ(usual: Tensor, sharded: Tensor) -> bool:
    return not torch.allclose(usual, sharded, rtol=1e-3, atol=1e-3 * float(usual.abs().max()))


def _run(
    way: Callable[[Any, list[nn.Parameter]], Callable[[int], None]],
    source: TorchOptimizer,
    index: int,
    like: Tensor,
    device: torch.device,
) -> list[Tensor]:
    """How far the weights move in the first steps, and in a late one."""
    with seeded(device):
        shape = [min(size, _MOST if dim < 2 else 3) for dim, size in enumerate(like.shape)]
        # Small weights, so that even Prodigy's first steps are not lost in rounding.
        start, grads = torch.randn(2, 2, *shape, device=device) * 1e-2
        params = [nn.Parameter(weights.clone()) for weights in start]
        for param in params:
            vars(param).update(vars(like))
        groups = [for_training(group, [], 0.5) for group in source.groups]
        groups[index]["params"] = params
        step = way(stand_in(source.optimizer, groups), params)

        def move(scales: tuple[float, float], skipped: int = 0) -> None:
            for param, grad, scale in zip(params, grads, scales, strict=True):
                param.grad = grad * (100 * scale)
            step(skipped)

        for scales in _SCALES:
            move(scales)
        early = torch.stack([*params])
        moves = [early - start]
        with suppress(Exception):  # A class may have been told that its run is shorter.
            move(_SCALES[1], skipped=_LATE - len(_SCALES) - 1)
            late = torch.stack([*params]) - early
            if 1e-3 * early.abs().max() < late.abs().max() < math.inf:  # Not lost in rounding.
                moves.append(late)
        return moves


def _as_usual(optimizer: Any, params: list[nn.Parameter]) -> Callable[[int], None]:
    def step(skipped: int) -> None:
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"] + skipped
        optimizer.step()

    return step


def _as_sharded(optimizer: Any, params: list[nn.Parameter]) -> Callable[[int], None]:
    leaves = {str(place): param for place, param in enumerate(params)}
    source = TorchOptimizer(optimizer, leaves)
    rules = assign(source.partition, leaves, {name: [name] for name in leaves}).values()
    kept, count = source.first_group_state(), 0

    def form(rule: Rule, tensor: Any) -> Tensor:
        return tensor.detach().view(-1) if rule.elementwise else tensor.detach()

    states = [rule.init(form(rule, param)) for rule, param in zip(rules, params, strict=True)]

    def step(skipped: int) -> None:
        nonlocal kept, count
        pieces = [
            Piece(source.index_of[rule], form(rule, p), form(rule, p.grad), state, not count, 0)
            for rule, p, state in zip(rules, params, states, strict=True)
        ]
        numbers: dict[Rule, dict[str, float]] = {}
        if kept:
            numbers, kept = source.advance(kept, lambda f: torch.add(*map(f, pieces)).tolist())
        count += 1 + skipped
        for rule, (_, param, grad, state, *_) in zip(rules, pieces, strict=True):
            told = Step(0.5, count, count - 1, numbers.get(rule, {}))
            new, after = checked_update(rule, param.clone(), grad, state, told)
            param.copy_(new)
            state.update({key: after[key].to(old) for key, old in state.items()})

    return step
