"""The exponential moving average of the weights."""

from dataclasses import dataclass
from typing import TypeVar

import optree
from torch import Tensor

from funcshard.optim.schedules import Schedule, value_at

T = TypeVar("T")


@dataclass(frozen=True)
class EMA:
    """An average that starts as the initial weights and advances after each applied update.

    `decay` is a number, or a function of the number of updates applied so far.
    """

    decay: float | Schedule

    def __post_init__(self) -> None:
        if not callable(self.decay):
            decay_at(self.decay, 0)


def decay_at(decay: float | Schedule, updates: int) -> float:
    return value_at("EMA decay", decay, updates, most=1)


def ema_update(average: T, params: T, decay: float | Tensor) -> T:
    """Return `decay * average + (1 - decay) * params`, leaf by leaf.

    A `decay` that is a tensor stays on its device, and so its range is not checked.

    >>> import torch
    >>> ema_update({"w": torch.zeros(2)}, {"w": torch.ones(2)}, 0.75)
    {'w': tensor([0.2500, 0.2500])}
    """
    weight = 1 - (decay.reshape(()) if isinstance(decay, Tensor) else decay_at(decay, 0))
    return optree.tree_map(lambda old, new: old.lerp(new.to(old.dtype), weight), average, params)  # type: ignore[arg-type, return-value]
