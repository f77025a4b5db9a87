"""Finding out that a rule which says `elementwise=True` is not.

Such a rule is given slices that end anywhere, so a norm or a test of `ndim` in it would silently
give other results. It is tried on a few numbers, and refused only on evidence that chance cannot
explain: rules may draw random numbers, from any generator.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.optim.rule import Rule, Step, checked_update
from funcshard.runtime.randomness import seeded

_HALF = 128  # Whole SIMD vectors, since the elements after the last one may round differently.
_COUNTS = 1, 2, 1000  # The last is past most warm-ups.
_ORDER = [bool(number.bit_count() % 2) for number in range(32)]
"""Which of two trials to repeat. It is aperiodic, so a rule that counts calls cannot match it."""


class _Outcome(NamedTuple):
    changes: Tensor
    """How the last `_HALF` elements of the leaf and of its state changed."""
    draws: Tensor
    """The next random numbers, which differ if the rule took more or fewer."""

    def equals(self, other: "_Outcome") -> bool:
        return torch.allclose(self.changes, other.changes, rtol=1e-3, atol=1e-6, equal_nan=True)


def check_elementwise(rule: Rule, like: Tensor) -> None:
    """`like` has the dtype and device of the master weights."""
    with seeded(torch.device("cpu")):
        flat = torch.randn(1 + len(_COUNTS), 2 * _HALF, device="cpu").to(like)
    larger = torch.cat([flat[:, :_HALF].abs() * 1000, flat[:, _HALF:]], dim=1)
    trials = {
        "the other elements, as with a norm or a mean": larger,
        "the leaf's size, or its place in the leaf": flat[:, _HALF:],
        "the leaf's shape, as with a test of `ndim`": flat.unflatten(1, (16, -1)),
    }
    for cause, numbers in trials.items():
        if _differs(rule, flat, numbers):
            raise ValueError(
                f"The {rule.name} rule says elementwise=True, but its result for an element "
                f"depends on {cause}. It would be given flat slices of leaves. "
                "Drop `elementwise=True`, and it is given whole leaves."
            )


def _differs(rule: Rule, *trials: Tensor) -> bool:
    try:
        first, second = outcomes = [_try(rule, numbers) for numbers in trials]
        if first.equals(second) or not torch.equal(first.draws, second.draws):
            return False
        if first.draws.is_cuda and _has_drawn(first):
            # A GPU's generator advances as far for few numbers as for many, so it tells nothing.
            return _differs(rule, *(numbers.cpu() for numbers in trials))
        return all(_try(rule, trials[which]).equals(outcomes[which]) for which in _ORDER)
    except Exception:  # A rule may count on flat slices, or on numbers like those of its model.
        return False


def _has_drawn(outcome: _Outcome) -> bool:
    with seeded(outcome.draws.device):
        return not torch.equal(outcome.draws, torch.rand_like(outcome.draws))


def _try(rule: Rule, numbers: Tensor) -> _Outcome:
    """`numbers` stacks a leaf and its gradients."""
    param, *grads = numbers.clone()
    with seeded(numbers.device):
        state = rule.init(param.clone())
        for count, grad in zip(_COUNTS, grads, strict=True):
            param, state = checked_update(rule, param, grad, state, Step(0.1, count))
        draws = torch.rand(4, device=numbers.device)
    changes = [param - numbers[0], *state.values()]
    return _Outcome(torch.stack([t.flatten()[-_HALF:].to(numbers) for t in changes]), draws)
