"""Metrics, which stay on their way from the device until they are first read."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import optree
from torch import Tensor

from funcshard.display.report import Displayed, Report, Row, Table, shorten
from funcshard.display.tables import format_number
from funcshard.runtime.messages import listing
from funcshard.step.loss import check_weight
from funcshard.step.totals import Totals
from funcshard.step.update import Rates

_MOST_ROWS = 24


@dataclass(frozen=True, kw_only=True)
class Metrics(Displayed):
    """What a step measured, as Python values that are the same on all ranks.

    The first read waits until the device has reduced that step's gradient, and needs no other
    rank. A number that a call does not compute is NaN, as is the loss of a step without data.
    """

    loss: float = math.nan
    """That of the whole batch, over all microbatches and ranks."""
    grad_norm: float = math.nan
    """The global norm before clipping."""
    skipped: bool = False
    """Whether the gradient was not finite or the total weight was zero, so nothing changed."""
    unused: tuple[str, ...] = ()
    """The trainable leaves that no rank gave a gradient."""
    aux: Any = field(default_factory=dict)
    """What else the loss function returned. Bare numbers are averaged."""
    engine: str | None = None
    """`"func"` or `"autograd"`, or `None` if nothing was differentiated."""
    weight: float = 0.0
    """The total weight: examples, or whatever `fs.Weighted` counted."""
    lr: float = math.nan
    """This step's learning rate. In a partition, that of the first group that has leaves."""
    loss_scale: float = 1.0

    def as_dict(self, *, prefix: str = "") -> dict[str, float]:
        """The numbers that the call computed, in a flat dict for TensorBoard or Weights & Biases.

        `skipped` is 0 or 1, and `unused` is a count. Tensors are left out.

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
        pairs = zip(paths, values, strict=True)
        numbers |= {"/".join(map(str, p)): v for p, v in pairs if not isinstance(v, Tensor)}
        return {prefix + name: float(value) for name, value in numbers.items()}

    def __getattribute__(self, name: str) -> Any:
        values = object.__getattribute__(self, "__dict__")
        if name != "__class__" and (read := values.get("_read")):
            values.update(vars(read()))
            values.pop("_read", None)
        return object.__getattribute__(self, name)

    def _report(self) -> Report:
        numbers = self.as_dict()
        for quiet, usual in {"skipped": 0, "unused": 0, "loss_scale": 1}.items():
            if numbers.get(quiet) == usual:
                del numbers[quiet]
        rows = [Row([name, format_number(value)]) for name, value in numbers.items()]
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS:] = [Row([f"({len(rows) - _MOST_ROWS} more)", ""])]
        facts = ["skipped"] * self.skipped + [f"engine={self.engine!r}"] * bool(self.engine)
        notes = [f"Unused: {listing(map(shorten, self.unused), 3)}."] if self.unused else []
        return Report("Metrics", facts, [Table(["name", "value"], rows)], notes)


def deferred_metrics(
    totals: Totals, rates: Rates | None = None, engine: str | None = None
) -> Metrics:
    """An evaluation has no `rates`, and `apply_gradients` has no `engine` and so no loss."""
    download = totals.download

    def read() -> Metrics:
        result = download.result()
        check_weight(result.bad_weight)
        metrics = Metrics(loss=result.loss, aux=result.aux, weight=result.weight, engine=engine)
        if rates is None:
            return metrics
        return replace(
            metrics if engine else Metrics(weight=math.nan),
            grad_norm=result.grad_norm,
            skipped=not result.applied,
            unused=result.unused,
            lr=next(iter(rates.lrs.values())),
            loss_scale=rates.loss_scale,
        )

    metrics = Metrics.__new__(Metrics)
    vars(metrics)["_read"] = read
    return metrics
