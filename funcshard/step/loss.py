"""What a loss function returns."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.data.batch import Guess

Scalar = float | Tensor
"""A number. One that was computed on the device stays there in float64, since reading it stalls."""

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Weighted:
    """A loss that is a mean over `weight` things, such as tokens, and not over the examples.

    The step's loss is `sum(mean * weight) / sum(weight)` over all microbatches and ranks. With
    weight 0 the microbatch contributes nothing, even if its mean is NaN.
    """

    mean: Tensor
    weight: float | Tensor


@dataclass(frozen=True)
class LossOutput:
    """The numbers of one microbatch."""

    loss: Scalar
    weight: Scalar
    aux: dict[Path, Scalar]
    used: set[str] = field(default_factory=set)
    """The leaves that backward has given a gradient."""

    @property
    def weightless(self) -> bool:
        """Whether the host knows that it counts for nothing."""
        return isinstance(self.weight, float) and self.weight == 0


def unpack(result: Any) -> dict[str | Path, Any]:
    """Check what a loss function returned, and flatten it to `"loss"`, `"weight"` and aux paths."""
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    scalars: dict[str | Path, Any] = dict(_flatten(aux, ()))
    if isinstance(loss, Weighted):
        scalars["weight"] = loss.weight
        loss = loss.mean
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        hint = " Return its `.loss`." if hasattr(loss, "loss") else ""
        raise TypeError(
            "The loss function must return a floating-point scalar tensor, an fs.Weighted, or "
            f"(loss, aux). Its loss was a {found}.{hint}"
        )
    if loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, but it has shape {tuple(loss.shape)}. Return its .mean()."
        )
    wide = torch.promote_types(loss.dtype, torch.float32)  # The loss scale does not fit in fp16.
    scalars["loss"] = loss.reshape(()).to(wide)
    return scalars


def as_output(scalars: dict[str | Path, Any], examples: int, device: torch.device) -> LossOutput:
    """Turn what `unpack` found into numbers."""
    if isinstance(examples, Guess) and "weight" not in scalars:
        examples.warn()
    weight = _scalar(scalars.get("weight", examples), device, "The weight of fs.Weighted")
    if not isinstance(weight, Tensor):
        check_weight(weight)
    aux = {
        path: _scalar(value, device, "aux" + "".join(f"[{key!r}]" for key in path))
        for path, value in scalars.items()
        if isinstance(path, tuple)
    }
    return LossOutput(_scalar(scalars["loss"], device, "The loss"), weight, aux)


def check_weight(weight: float) -> None:
    if not 0 <= weight < math.inf:
        raise ValueError(f"The weight of fs.Weighted must be finite and not negative: {weight}.")


def _scalar(value: Any, device: torch.device, what: str) -> Scalar:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.detach().reshape(())
        if value.is_cpu and device.type != "cpu":
            return float(value)
        return torch.func.debug_unwrap(value.to(device, torch.float64, copy=True))
    if isinstance(value, int | float | np.number):
        return float(value)
    found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.40}"
    raise ValueError(f"{what} must be a number or a scalar tensor, but it {found}.")


def _flatten(aux: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """optree would sort a dict's keys, and take a mapping of another class for a leaf."""
    if isinstance(aux, Mapping):
        for key, value in aux.items():
            yield from _flatten(value, (*path, str(key)))
    elif isinstance(aux, tuple | list):
        for index, value in enumerate(aux):
            yield from _flatten(value, (*path, index))
    elif aux is not None:
        yield path, aux


def unflatten(values: dict[Path, float]) -> Any:
    """Scalars in the structure that `unpack` found them in, with tuples for sequences.

    Ranks and microbatches may each have found another, so no treespec describes it.
    """
    if () in values:
        return values[()]
    groups: dict[str | int, dict[Path, float]] = {}
    for path, value in values.items():
        groups.setdefault(path[0], {})[path[1:]] = value
    children = {key: unflatten(group) for key, group in groups.items()}
    if children and all(isinstance(key, int) for key in children):
        return tuple(children.get(index) for index in range(int(max(children)) + 1))
    return children
