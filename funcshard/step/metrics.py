"""Metrics, and the one exchange in which the ranks work them out together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from funcshard.display.shown import Shown
from funcshard.parallel.coordinator import Coordinator
from funcshard.step.loss import LossOutput, Path, Scalar, check_weight, unflatten


@dataclass(frozen=True, kw_only=True)
class Metrics(Shown):
    """What a step measured, as Python values that are the same on all ranks.

    A number that a call does not compute is NaN, as is the loss of a step without data.
    """

    loss: float = math.nan
    """The weighted mean over all microbatches and ranks."""
    grad_norm: float = math.nan
    """The global norm before clipping."""
    skipped: bool = False
    """Whether the gradient was not finite or the total weight was zero, so nothing changed."""
    unused: tuple[str, ...] = ()
    """The trainable leaves that no rank gave a gradient."""
    aux: Any = field(default_factory=dict)
    """The loss function's extra scalars, averaged like the loss."""
    engine: str | None = None
    """`"func"` or `"autograd"`, or `None` if nothing was differentiated."""
    weight: float = 0.0
    """The total weight: examples, or whatever `fs.Weighted` counted."""
    lr: float = math.nan
    """This step's learning rate. In a partition, that of the first group that has leaves."""
    loss_scale: float = 1.0

    def as_dict(self, *, prefix: str = "") -> dict[str, float]:
        """The numbers that the call computed, in a flat dict for TensorBoard or Weights & Biases.

        `skipped` is 0 or 1, and `unused` is a count.

        >>> Metrics(loss=0.5, weight=8.0, aux={"top": (0.25, 0.75)}).as_dict(prefix="val/")
        {'val/loss': 0.5, 'val/weight': 8.0, 'val/aux/top/0': 0.25, 'val/aux/top/1': 0.75}
        """
        numbers: dict[str, float] = {}
        # A loss or a norm that came out as NaN is news, so other fields tell what was computed.
        if not math.isnan(self.weight):
            numbers |= {"loss": self.loss, "weight": self.weight}
        if not math.isnan(self.lr):
            numbers |= {"grad_norm": self.grad_norm, "lr": self.lr, "loss_scale": self.loss_scale}
            numbers |= {"skipped": self.skipped, "unused": len(self.unused)}
        paths, values, _ = optree.tree_flatten_with_path({"aux": self.aux})  # type: ignore[arg-type, var-annotated]
        numbers |= {"/".join(map(str, p)): value for p, value in zip(paths, values, strict=True)}
        return {prefix + name: float(value) for name, value in numbers.items()}


class Totals(NamedTuple):
    """Sums over all microbatches and ranks."""

    weight: float
    loss: float
    aux: Any
    squares: float
    unused: tuple[str, ...]
    first_rank_with_data: int | None


def total(
    coordinator: Coordinator,
    outputs: Sequence[LossOutput],
    squares: Scalar = 0.0,
    names: Sequence[str] = (),
) -> Totals:
    """Every rank adds the same numbers in the same order, so all get the same bits."""
    columns = [[r.weight, r.loss, *r.aux.values()] for r in outputs]
    numbers = iter(_to_floats([squares, *(value for column in columns for value in column)]))
    own_squares = next(numbers)
    sums: dict[Path | None, np.ndarray] = {None: np.zeros(2)}  # `None` is the loss itself.
    used: set[str] = set()
    for output in outputs:
        weight = next(numbers)
        values = {path: next(numbers) for path in [None, *output.aux]}
        check_weight(weight)
        if weight:
            used |= output.used
            for path, value in values.items():
                _add(sums, path, [weight * value, weight])

    # A bit for each unused leaf, so that the usual message is short.
    unused = np.packbits(np.array([name not in used for name in names], dtype=bool))
    entries = [[path, *pair.tolist()] for path, pair in sums.items()]
    reports = coordinator.exchange([bool(outputs), own_squares, unused.tobytes().hex(), entries])

    sums = {}
    for _, _, bits, entries in reports:
        unused &= np.frombuffer(bytes.fromhex(bits), dtype=np.uint8)
        for path, *pair in entries:
            _add(sums, None if path is None else tuple(path), pair)
    weighted_loss, weight = sums.pop(None).tolist()
    return Totals(
        weight=weight,
        loss=weighted_loss / weight if weight else math.nan,
        aux=unflatten({p: float(s[0] / s[1]) for p, s in sums.items() if p is not None}),
        squares=sum(report[1] for report in reports),
        unused=tuple(names[i] for i in np.flatnonzero(np.unpackbits(unused)).tolist()),
        first_rank_with_data=next((i for i, report in enumerate(reports) if report[0]), None),
    )


def _add(sums: dict[Path | None, np.ndarray], path: Path | None, pair: list[float]) -> None:
    with np.errstate(invalid="ignore", over="ignore"):
        sums[path] = sums.get(path, 0) + np.array(pair)


def _to_floats(values: list[Scalar]) -> list[float]:
    """Reads all that are on a GPU at once. This is the step's one host synchronisation."""
    on_gpu = {i: v.double() for i, v in enumerate(values) if isinstance(v, Tensor) and v.is_cuda}
    read = (
        dict(zip(on_gpu, torch.stack([*on_gpu.values()]).tolist(), strict=True)) if on_gpu else {}
    )
    return [read[i] if i in read else float(value) for i, value in enumerate(values)]
