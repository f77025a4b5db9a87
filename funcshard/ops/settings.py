"""The numbers of an update that change from step to step, as a table with a row for each leaf.

No kernel takes one of them as an argument, so a captured update follows its schedules.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.optim.rule import FusedAdamW, Step
from funcshard.runtime.device import as_array, upload

_LABEL, _LR, _COUNT, _UPDATES, _NUMBERS, _COEFFICIENTS, _AVERAGES = 0, 1, 2, 3, 4, 10, 19


def settings_table(
    steps: Sequence[tuple[FusedAdamW | None, Step]], labels: np.ndarray, decays: Collection[float]
) -> Tensor:
    """On the host. `labels` has each leaf's place in `steps`."""
    rows = np.zeros((len(steps), _AVERAGES + len(decays)))
    rows[:, _AVERAGES:] = [1 - decay for decay in decays]
    for label, (rule, step) in enumerate(steps):
        rows[label, :_NUMBERS] = label, step.lr, step.count, step.updates
        if rule is not None:
            rule = rule._replace(**step._numbers)  # type: ignore[arg-type]
            rows[label, _NUMBERS:_AVERAGES] = *rule, *_coefficients(rule, step)
        else:
            rows[label, _NUMBERS:_COEFFICIENTS][: len(step._numbers)] = [*step._numbers.values()]
    return torch.from_numpy(rows[labels])


def _coefficients(rule: FusedAdamW, step: Step) -> list[float]:
    """What the kernel reads from the start of a leaf's row, worked out in double."""
    sign = -1 if rule.maximize else 1
    correction = (1 - rule.beta2**step.count) ** -0.5
    l2, shrink = (rule.weight_decay, 1) if rule.coupled else (0, 1 - step.lr * rule.weight_decay)
    step_size = step.lr / (1 - rule.beta1**step.count)
    moments = 1 - rule.beta1, rule.beta2, 1 - rule.beta2
    return [sign, *moments, correction, rule.eps, shrink, step_size, l2]


class Settings(NamedTuple):
    """A table in float64. On a CPU, `host` is the memory of `rows`."""

    host: np.ndarray
    rows: Tensor

    @staticmethod
    def of(table: Tensor, device: torch.device) -> "Settings":
        return Settings(as_array(table), upload(table, device))

    def part(self, leaves: slice) -> "Settings":
        return Settings(self.host[leaves], self.rows[leaves])

    @property
    def labels(self) -> np.ndarray:
        """Leaves with one label have the same row, and are updated in the same steps."""
        return self.host[:, _LABEL]

    def adamw(self, leaf: int) -> FusedAdamW:
        *numbers, maximize, coupled = self.host[leaf, _NUMBERS:_COEFFICIENTS].tolist()
        return FusedAdamW._make([*numbers, bool(maximize), bool(coupled)])

    def step(self, leaf: int, varying: Sequence[str] = ()) -> Step:
        """`varying` names the rule's other numbers."""
        lr, count, updates, *numbers = self.host[leaf, _LR:_COEFFICIENTS].tolist()
        return Step(lr, int(count), int(updates), dict(zip(varying, numbers, strict=False)))

    def step_on_device(self, leaf: int, varying: Sequence[str] = ()) -> Step:
        """With tensors in the place of numbers."""
        row: Any = self.rows[leaf, _LR : _NUMBERS + len(varying)]
        lr, count, updates, *numbers = (number.clone() for number in row)
        return Step(lr, count, updates, dict(zip(varying, numbers, strict=True)))

    def decays(self, applied: Tensor) -> tuple[Tensor, ...]:
        """Each average's, or 1 if the step is skipped."""
        return (1 - self.rows[0, _AVERAGES:] * applied).unbind()

    def for_kernel(self, dtype: torch.dtype) -> Tensor:
        """AdamW's coefficients, and then the weight of the new value in each average."""
        return self.rows[:, _COEFFICIENTS:].to(dtype).contiguous()
