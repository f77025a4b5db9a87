"""What a loss function returns."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.runtime.device import upload
from funcshard.runtime.messages import described
from funcshard.weighing import proportions
from funcshard.weighing.proportions import LOSS, WEIGHT
from funcshard.weighing.weigh import Scalar, Weighing

Path = tuple[str | int, ...]

_NOT_A_MEAN = " Wrap a tensor in fs.Collected for its rows, or in fs.Summed for a total."


@dataclass(frozen=True)
class Weighted:
    """A loss that is a mean over `weight` things, whatever a step would make of the bare loss.

    The step's loss is `sum(mean * weight) / sum(weight)` over all microbatches and ranks. With
    weight 0 the microbatch contributes nothing, even if its mean is NaN. In `aux` it is such a
    mean with a weight of its own.
    """

    mean: Tensor
    weight: float | Tensor


@dataclass(frozen=True)
class Summed:
    """In `aux`, the sum over microbatches and ranks: a float, or a float64 tensor on the CPU."""

    value: float | Tensor


@dataclass(frozen=True)
class Collected:
    """In `aux`, the rows of all ranks, each with its microbatches in order, as a tensor on the CPU.

    A scalar is one row.
    """

    rows: Tensor


class Aggregate(NamedTuple):
    """What became of a `Summed`, a `Collected`, or a `Weighted` in `aux`."""

    kind: str
    parts: list[Tensor]


Column = tuple[Any, ...]
"""A path of `aux`, or one of the columns in `proportions`, which start with `None`."""


@dataclass(frozen=True)
class LossOutput:
    """The numbers of one microbatch."""

    columns: dict[Column, tuple[Scalar, Scalar]]
    """Each with its weight and its value. The ranks sum up their weighted means."""
    used: set[str] = field(default_factory=set)
    """The leaves that backward has given a gradient."""
    aggregates: dict[Path, Aggregate] = field(default_factory=dict)

    @staticmethod
    def of(weight: Scalar, loss: Scalar = math.nan, used: Iterable[str] = ()) -> "LossOutput":
        return LossOutput({LOSS: (weight, loss), WEIGHT: (weight, 0.0)}, set(used))

    def shared(self, index: int, ranks: int) -> "LossOutput":
        """For one of several `ranks` that all have this microbatch, so that it counts once."""
        columns = {key: (weight / ranks, value) for key, (weight, value) in self.columns.items()}
        return LossOutput(columns, self.used, {} if index else self.aggregates)

    @property
    def weight(self) -> Scalar:
        return self.columns[WEIGHT][0]

    @property
    def loss_weight(self) -> Scalar:
        """That of the loss and its gradient. For a mean over tokens, it is their number."""
        return self.columns[LOSS][0]

    @property
    def weightless(self) -> bool:
        """Whether the host knows that it counts for nothing."""
        return isinstance(self.weight, float) and self.weight == 0


_Key = str | tuple[Path, str]
"""`"loss"`, `"weight"`, or a path of `aux` with the field that holds its value, if any."""


def unpack(result: Any) -> dict[_Key, Any]:
    """Check what a loss function returned, and flatten it."""
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    scalars: dict[_Key, Any] = dict(_flatten(aux, ()))
    if isinstance(loss, Weighted):
        scalars["weight"] = loss.weight
        loss = loss.mean
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        kind = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        found = described(loss) if inspect.isroutine(loss) else f"a {kind}"
        hint = " Return its `.loss`." if hasattr(loss, "loss") else ""
        raise TypeError(
            "The loss function must return a floating-point scalar tensor, an fs.Weighted, or "
            f"(loss, aux). Its loss was {found}.{hint}"
        )
    if loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, but it has shape {tuple(loss.shape)}. Return its .mean()."
        )
    scalars["loss"] = loss
    return scalars


def widened(loss: Tensor) -> Tensor:
    """The loss scale does not fit in fp16."""
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))


def bare_numbers(scalars: dict[_Key, Any]) -> dict[Path, Tensor]:
    """The tensors in `aux` that have no wrapper."""
    tensors = ((key, value) for key, value in scalars.items() if isinstance(value, Tensor))
    return {key[0]: value for key, value in tensors if isinstance(key, tuple) and not key[1]}


def as_output(
    scalars: dict[_Key, Any], weighing: Weighing | None, examples: int, device: torch.device
) -> LossOutput:
    """Turn what `unpack` found into numbers."""
    weight = _scalar(scalars.get("weight", examples), device, "The weight of fs.Weighted")
    if not isinstance(weight, Tensor):
        check_weight(weight)
    output = LossOutput.of(weight, _scalar(scalars["loss"], device, "The loss"))
    count = partial(_scalar, device=device, what="The denominator of a mean")
    if weighing is not None:
        first, *others = map(count, [weighing.weight, *weighing.others])
        output.columns[LOSS] = first, output.columns[LOSS][1]
        output.columns.update(proportions.columns(weighing, first, others))
    elif "weight" in scalars:
        output.columns.update(proportions.GIVEN)
    for key, value in scalars.items():
        match key:
            case (path, ""):
                own = count(weighing.aux[path]) if weighing and path in weighing.aux else weight
                output.columns[path] = own, _scalar(value, device, name_of(path), _NOT_A_MEAN)
            case (path, "value"):
                total = _tensor(value, device, path, torch.float64)
                output.aggregates[path] = Aggregate("Summed", [total])
            case (path, "rows"):
                rows = torch.atleast_1d(_tensor(value, device, path))
                output.aggregates[path] = Aggregate("Collected", [rows])
            case (path, "mean"):
                sums = _weighted(value, scalars[path, "weight"], device, path)
                output.aggregates[path] = Aggregate("Weighted", [sums])
    return output


def name_of(path: Path) -> str:
    return "aux" + "".join(f"[{key!r}]" for key in path)


def _weighted(mean: Any, weight: Any, device: torch.device, path: Path) -> Tensor:
    """The weighted value, the weight, and the weight again if it is a mistake."""
    mean = _scalar(mean, device, f"The mean of {name_of(path)}")
    weight = _scalar(weight, device, f"The weight of {name_of(path)}")
    if not isinstance(weight, Tensor):
        check_weight(weight)
        weight = _tensor(weight, device, path, torch.float64)
    good = (weight >= 0) & (weight < math.inf)
    sums = [(weight * mean).masked_fill(weight == 0, 0), weight, weight.masked_fill(good, 0)]
    return torch.func.debug_unwrap(torch.stack(sums))


def _tensor(value: Any, device: torch.device, path: Path, dtype: Any = None) -> Tensor:
    """A copy, since the model may write to the original."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        value = torch.tensor(np.asarray(value), device="cpu")
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    if not is_dense or (dtype and value.is_complex()):
        raise ValueError(
            f"{name_of(path)} must hold a dense tensor of numbers, not {described(value)}."
        )
    copy = upload(value.detach(), device).to(dtype or value.dtype, copy=True)
    return torch.func.debug_unwrap(copy)


def check_weight(weight: float) -> None:
    if weight == proportions.UNEQUAL:
        raise ValueError(proportions.MESSAGE)
    if not 0 <= weight < math.inf:
        raise ValueError(f"The weight of fs.Weighted must be finite and not negative: {weight}.")


def _scalar(value: Any, device: torch.device, what: str, hint: str = "") -> Scalar:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.detach().reshape(())
        if value.is_cpu and device.type != "cpu":
            return float(value)
        return torch.func.debug_unwrap(value.to(device, torch.float64, copy=True))
    if isinstance(value, int | float | np.number):
        return float(value)
    is_tensor = isinstance(value, Tensor)
    found = f"has shape {tuple(value.shape)}" if is_tensor else f"is {described(value)}"
    raise ValueError(f"{what} must be a number or a scalar tensor, but it {found}.{hint}")


def _flatten(aux: Any, path: Path) -> Iterator[tuple[_Key, Any]]:
    """optree would sort a dict's keys, and take a mapping of another class for a leaf."""
    if isinstance(aux, Mapping):
        for key, value in aux.items():
            yield from _flatten(value, (*path, str(key)))
    elif isinstance(aux, tuple | list):
        for index, value in enumerate(aux):
            yield from _flatten(value, (*path, index))
    elif isinstance(aux, Summed):
        yield (path, "value"), aux.value
    elif isinstance(aux, Collected):
        yield (path, "rows"), aux.rows
    elif isinstance(aux, Weighted):
        yield (path, "mean"), aux.mean
        yield (path, "weight"), aux.weight
    elif aux is not None:
        yield (path, ""), aux


def unflatten(values: dict[Path, Any]) -> Any:
    """Values in the structure that `unpack` found them in, with tuples for sequences.

    Ranks and microbatches may each have found another, so no treespec describes it.
    """
    if () in values:
        return values[()]
    groups: dict[str | int, dict[Path, Any]] = {}
    for path, value in values.items():
        groups.setdefault(path[0], {})[path[1:]] = value
    children = {key: unflatten(group) for key, group in groups.items()}
    if children and all(isinstance(key, int) for key in children):
        return tuple(children.get(index) for index in range(int(max(children)) + 1))
    return children
