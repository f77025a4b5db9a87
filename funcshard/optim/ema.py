"""The exponential moving average of the weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import optree
from torch import Tensor

from funcshard.optim.schedules import Range, Schedule, value_at

T = TypeVar("T")

_DECAYS = Range(0, 1, "a number, between 0 and 1")


@dataclass(frozen=True)
class EMA:
    """An average that starts as the initial weights and advances after each applied update.

    `decay` is a number, or a function of the number of updates applied so far.
    """

    decay: float | Schedule

    def __post_init__(self) -> None:
        if not callable(self.decay):
            decay_at(self.decay, 0)

    @staticmethod
    def power(length: float) -> "EMA":
        """The power-function average of Karras et al. (arXiv 2312.02696), for `fs.posthoc_ema`.

        It grows with the run. `length` is their sigma_rel: the standard deviation of the averaging
        profile, as a fraction of the updates so far. They track 0.05 and 0.1.

        >>> [round(EMA.power(0.1).decay(updates), 3) for updates in (0, 9, 999)]
        [0.0, 0.433, 0.992]
        """
        return EMA(PowerDecay(exponent_of(length)))


@dataclass(frozen=True)
class PowerDecay:
    """It weighs the weights after update `t` by about `t ** exponent`."""

    exponent: float

    def __call__(self, updates: int) -> float:
        return (updates / (updates + 1)) ** (self.exponent + 1)


def exponent_of(length: float) -> float:
    """The root of `length**2 = (g + 1) / ((g + 2)**2 * (g + 3))`. An even mean has 12**-0.5."""
    if not hasattr(length, "__float__") or not 0.001 <= length <= 0.28:
        raise ValueError(
            f"length is a fraction of the run, from 0.001 to 0.28, such as 0.1, not {length!r}."
        )
    inverse = float(length) ** -2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


def exponents_of(averages: Mapping[str, EMA]) -> dict[str, float]:
    decays = ((name, ema.decay) for name, ema in averages.items())
    return {name: decay.exponent for name, decay in decays if isinstance(decay, PowerDecay)}


Averages = EMA | Mapping[str, EMA]


def checked_averages(ema: object) -> Averages | None:
    if ema is None or isinstance(ema, EMA):
        return ema
    if not isinstance(ema, Mapping) or not all(isinstance(each, EMA) for each in ema.values()):
        raise TypeError(
            f"ema must be an fs.EMA, as in ema=fs.EMA(0.999), or a dict of them, not {ema!r}."
        )
    for name in ema:
        if not isinstance(name, str) or name == "params" or not re.fullmatch(r"[\w.=+-]+", name):
            raise ValueError(
                f"{name!r} cannot name an average. Use a string of letters, digits and `_.=+-`, "
                "other than 'params'."
            )
    return dict(ema) or None


def decay_at(decay: float | Schedule, updates: int) -> float:
    return value_at("EMA decay", decay, updates, _DECAYS)


def ema_update(average: T, params: T, decay: float | Tensor) -> T:
    """Return `decay * average + (1 - decay) * params`, leaf by leaf.

    A `decay` that is a tensor stays on its device, and so its range is not checked.

    >>> import torch
    >>> ema_update({"w": torch.zeros(2)}, {"w": torch.ones(2)}, 0.75)
    {'w': tensor([0.2500, 0.2500])}
    """
    weight = 1 - (decay.reshape(()) if isinstance(decay, Tensor) else decay_at(decay, 0))
    return optree.tree_map(lambda old, new: old.lerp(new.to(old.dtype), weight), average, params)  # type: ignore[arg-type, return-value]
