"""Summing a call's scalars over microbatches and ranks, on the device.

The ranks agree on the CPU which columns there are: the loss, each path of `aux`, and each set of
leaves that some microbatch used. One all-gather then carries their weighted sums.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.ops import StepScalars
from funcshard.runtime import device as devices
from funcshard.runtime import stages
from funcshard.runtime.capturing import is_recording
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage
from funcshard.step import aggregates
from funcshard.step.aggregates import Packing, Received
from funcshard.step.loss import (
    LOSS,
    WEIGHT,
    Column,
    LossOutput,
    Path,
    Scalar,
    check_weight,
    unflatten,
)
from funcshard.step.reduce import Gradients
from funcshard.weighing import proportions

_Row = dict[Column | int, tuple[Scalar, Scalar]]
"""A microbatch's columns, and one for the bit mask of the leaves that it left unused."""

_MERGE_AT = 64


class Result(NamedTuple):
    """The totals on the host. They are the same on all ranks."""

    columns: dict[Column, tuple[float, float]]
    """The weighted sum and the weight of each."""
    grad_norm: float
    applied: bool
    used: np.ndarray
    unused: tuple[str, ...]
    bad_weight: float
    """0, unless a weight on the device was negative or not finite."""
    aggregates: dict[Path, Received]

    @property
    def weight(self) -> float:
        return self.columns[WEIGHT][1]

    @property
    def loss(self) -> float:
        total, weight = self.columns[LOSS]
        return total if proportions.SUM in self.columns else total / weight if weight else math.nan

    @property
    def aux(self) -> Any:
        columns = ((path, *pair) for path, pair in self.columns.items() if None not in path)
        means = {path: total / weight for path, total, weight in columns if weight}
        return unflatten(means | {path: each.value() for path, each in self.aggregates.items()})


class Download:
    """A `Result` on its way to the host. It holds no device memory, so metrics may keep it."""

    def __init__(self, storage: Storage, totals: "Totals") -> None:
        self._values, self._event = devices.download(totals.values)
        self._paths, self._packing = totals.paths, totals.packing
        self._names, self._numbers = storage.names, storage.number_of
        self._channel = storage.shard_group.world.channel
        self._result: Result | None = None
        self.earlier: Result | None = None
        """Of the part of an evaluation that came before, which the result includes."""

    def ready(self) -> bool:
        return self._result is not None or self._event.query()

    def bad_weight(self) -> float:
        """Call this once it is `ready`, and before its `result`."""
        return float(self._values[2])

    def result(self) -> Result:
        """Waits for the device."""
        if self._result is None:
            self._event.synchronize()
            if self._channel is not None:  # An abort ends this wait too, and leaves garbage.
                self._channel.check()
            self._result, self._values = self._decode(), np.empty(0)  # Frees pinned memory.
        return self._result

    def _decode(self) -> Result:
        size = len(self._paths)
        ends = [3, 3 + size, 3 + 2 * size, len(self._values) - self._packing.size]
        head, sums, weights, flags, packed = np.split(self._values, ends)
        (applied, norm, bad_weight), used = head.tolist(), flags > 0
        columns = dict(self.earlier.columns) if self.earlier else {}
        for key, *pair in zip(self._paths, sums.tolist(), weights.tolist(), strict=True):
            total, weight = columns.get(key, (0.0, 0.0))
            columns[key] = total + pair[0], weight + pair[1]
        bad_weight = bad_weight or (self.earlier.bad_weight if self.earlier else 0)
        if self.earlier and not bad_weight:
            proportions.check_units(columns)
            bad_weight = proportions.UNEQUAL * any(proportions.mismatches(columns))
        unused = () if used.all() else tuple(n for n in self._names if not used[self._numbers[n]])
        received = self.earlier.aggregates if self.earlier else {}
        if self._packing.forms:
            received = self._packing.unpack(packed, received)
        _check_distinct(columns, {path: each.form for path, each in received.items()})
        return Result(columns, norm, bool(applied), used, unused, bad_weight, received)


@dataclass(frozen=True)
class Totals:
    scalars: StepScalars
    """Before clipping."""
    grad_norm: Tensor
    usage: np.ndarray
    """A row for each set of leaves that some microbatch used, and a column for each leaf."""
    usage_is_final: bool
    """Whether the host knows that each of those counts, since no weight is on the device."""
    first_rank_with_data: int | None
    values: Tensor
    paths: list[Column]
    packing: Packing
    _download: Download | None = None

    @property
    def download(self) -> Download:
        assert self._download is not None, "a graph's totals are downloaded after each replay"
        return self._download

    def downloaded(self, storage: Storage) -> "Totals":
        download = Download(storage, self)
        # A mistake is refused before anything has changed, if all ranks are sure to see it by now.
        if (self.values.is_cpu or storage.shard_group.world.size == 1) and download.ready():
            check_weight(download.bad_weight())
        return replace(self, _download=download)


class Outputs(list[LossOutput]):
    """An evaluation's outputs, merged every so often, so that memory does not grow with them."""

    def append(self, output: LossOutput) -> None:
        super().append(output)
        if len(self) % _MERGE_AT == 0:
            alike: dict[tuple[Column, ...], list[LossOutput]] = {}
            for each in self:
                alike.setdefault(tuple(each.columns), []).append(each)
            together = aggregates.combined(each.aggregates for each in self)
            self[:] = map(_merged, alike.values())
            self[0].aggregates.update(together)


def _merged(outputs: list[LossOutput]) -> LossOutput:
    """One output that counts as all of these, which have the same paths."""
    paths, rows = list(outputs[0].columns), [each.columns for each in outputs]
    numbers = (number for row in rows for cell in row.values() for number in cell)
    device = next((n.device for n in numbers if isinstance(n, Tensor)), None)
    total = _weighted_sums(rows, paths, 0.0, device or torch.device("cpu"))  # type: ignore[arg-type]
    bad_weight, (sums, weights) = total[1], total[2:].view(2, -1)
    cells = torch.stack([torch.where(bad_weight != 0, bad_weight, weights), sums / weights], 1)
    pairs = map(tuple, cells if device else cells.tolist())
    return LossOutput(dict(zip(paths, pairs, strict=True)))


def sum_over_ranks(
    storage: Storage,
    outputs: Sequence[LossOutput],
    gradients: Gradients | None = None,
    announced: Sequence[list[Any]] | None = None,
) -> Totals:
    """Every rank adds the same numbers in the same order, so all get the same bits.

    It takes a round, unless the ranks have just `announced` their columns in another.
    """
    stages.begin("totals")
    device, leaves = storage.shard_group.device, len(storage.names) if gradients else 0
    rows = _rows(storage, outputs, bool(gradients))
    if announced is None:
        announced = storage.coordinator.exchange(
            announce_columns(storage, outputs, bool(gradients))
        )
    paths, masks, first = _agree_on_columns(announced)
    packing = Packing([forms for _, _, forms, _ in announced])
    _check_distinct(paths, packing.forms)
    proportions.check_units(paths)
    bits = b"".join(mask.to_bytes(-(-leaves // 8), "little") for mask in masks)
    unpacked = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
    usage = unpacked.reshape(len(masks), -(-leaves // 8) * 8)[:, :leaves] == 0

    factor, squares = (gradients.factor, gradients.squares) if gradients else (1.0, 0.0)
    own = _weighted_sums(rows, [*paths, *masks], squares, device)
    size = len(own)
    if packing.size:
        mine = aggregates.combined(output.aggregates for output in outputs)
        own = torch.cat([own, packing.pack(mine, device)])
    # On the device this also keeps the update behind every rank's backward, whose weights a
    # peer's kernel is about to overwrite.
    gathered = storage.shard_group.gather_scalars(own)
    total = gathered[:, : size + packing.summed].sum(0)
    squares, bad_weight, (sums, weights) = total[0], total[1], total[2:size].view(2, -1)

    count = len(paths)
    used = (devices.upload(torch.from_numpy(usage), device) & (weights[count:, None] > 0)).any(0)
    has_gradient = used.any()
    if proportions.SUM not in paths:
        factor = factor / weights[0]
    if proportions.COUNTS in paths:  # There may be examples, and no token to learn from.
        has_gradient &= weights[0] > 0
    factor = torch.where(has_gradient, factor, 0)
    if proportions.needs_check(paths):
        columns = dict(zip(paths, zip(sums.unbind(), weights.unbind(), strict=True), strict=False))
        is_unequal = torch.stack(proportions.mismatches(columns)).any()
        bad_weight = bad_weight.masked_fill(is_unequal, proportions.UNEQUAL)
        factor = factor.masked_fill(is_unequal, math.nan)
    norm = torch.where(has_gradient, squares.sqrt() * factor, 0)
    norm = norm.masked_fill(bad_weight != 0, math.nan)
    applied = has_gradient & norm.isfinite()
    head = torch.stack([applied.double(), norm, bad_weight])
    packed = [total[size:], *gathered[:, len(total) :].unbind()] if packing.size else []
    values = torch.cat([head, sums[:count], weights[:count], used.double(), *packed])
    scalars = StepScalars(applied, used & applied, factor)
    is_final = not any(on_device for *_, on_device in announced)
    totals = Totals(scalars, norm, usage, is_final, first, values, paths, packing)
    return totals if is_recording() else totals.downloaded(storage)


def check_reaches_leaves(storage: Storage, totals: Totals) -> None:
    """The host waits for the device only if some microbatch reached no leaf at all."""
    if not (totals.usage.any(axis=1).all() or is_recording()):
        result = totals.download.result()
        if result.weight and not result.used.any():
            raise ValueError(
                "The loss reaches no trainable leaf on any rank. Look for torch.no_grad(), "
                ".detach() or .item() on its path, and compute it with the `model` that the loss "
                f"function is given. The trainable leaves are {listing(storage.names, 3)}."
            )


def announce_columns(
    storage: Storage, outputs: Sequence[LossOutput], with_leaves: bool = True, has_data: bool = True
) -> list[Any]:
    rows = _rows(storage, outputs, with_leaves)
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [f"{key:x}" if isinstance(key, int) else key for key in keys]
    forms = aggregates.announce(output.aggregates for output in outputs)
    on_device = any(isinstance(row[WEIGHT][0], Tensor) for row in rows)
    return [has_data and bool(rows), columns, forms, on_device]


def _check_distinct(means: Collection[Column], forms: Mapping[Path, object]) -> None:
    for path, form in forms.items():
        if path in means:
            aggregates.check_alike(path, "a bare number", form)


def _rows(storage: Storage, outputs: Sequence[LossOutput], with_leaves: bool) -> list[_Row]:
    rows: list[_Row] = []
    for output in outputs:
        if not output.weightless:
            unused = storage.number_of.keys() - output.used if with_leaves else ()
            mask = sum(1 << storage.number_of[name] for name in unused)
            rows.append({mask: (output.weight, 1.0), **output.columns})  # type: ignore[dict-item]
    return rows


def _agree_on_columns(everyone: Sequence[list[Any]]) -> tuple[list[Column], list[int], int | None]:
    """All ranks' paths and masks, and the first rank whose data may have weight."""
    found = [key for _, keys, *_ in everyone for key in keys]
    paths = dict.fromkeys([LOSS, WEIGHT, *(tuple(k) for k in found if not isinstance(k, str))])
    masks = dict.fromkeys(int(key, 16) for key in found if isinstance(key, str))
    first = next((rank for rank, (has, *_) in enumerate(everyone) if has), None)
    return list(paths), list(masks), first


def _weighted_sums(
    rows: list[_Row], columns: Sequence[Column | int], squares: Scalar, device: torch.device
) -> Tensor:
    """`squares`, the sum of the bad weights, each column's weighted sum, and each one's weight."""
    numbers = [squares]
    cells = [row.get(key, (0.0, 0.0)) for row in rows for key in columns]
    numbers += [weight for weight, _ in cells] + [value for _, value in cells]
    known = [0.0 if isinstance(number, Tensor) else number for number in numbers]
    uploaded = devices.upload(torch.tensor(known, dtype=torch.float64, device="cpu"), device)
    pairs = zip(numbers, uploaded.unbind(), strict=True)
    flat = torch.stack([number if isinstance(number, Tensor) else slot for number, slot in pairs])
    weights, values = flat[1:].view(2, len(rows), len(columns))
    good = (weights >= 0) & (weights < math.inf)
    bad_weight = weights.masked_fill(good, 0)[:, :1].sum(0)
    sums = (weights * values).masked_fill(weights == 0, 0).sum(0)
    return torch.cat([flat[:1], bad_weight, sums, weights.sum(0)])
