"""Clipping, and the update with its averages. This is where a state is donated."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.schedule import with_latest
from funcshard.distributed.world import rank
from funcshard.formats.progress import Progress
from funcshard.optim.ema import decay_at
from funcshard.optim.rule import Rule, Step
from funcshard.optim.schedules import value_at
from funcshard.runtime import stages
from funcshard.runtime.device import host_empty
from funcshard.runtime.interrupts import guard_new_handlers, held
from funcshard.runtime.messages import listing
from funcshard.runtime.randomness import seeded
from funcshard.state import live
from funcshard.state.param_group import ParamGroup
from funcshard.state.progress import Outcome, Pending
from funcshard.state.storage import Storage
from funcshard.step import group_state
from funcshard.step.optimizers import GroupOptimizer, Update
from funcshard.step.reduce import Gradients
from funcshard.step.totals import Download, Totals
from funcshard.step.weights import Buffers
from funcshard.weighing import proportions

logger = logging.getLogger("funcshard")

MAX_FAILURES = 20
"""The step that would make this many in a row that are not finite, or have no weight, raises."""


class Reduced(NamedTuple):
    """A step up to its commit point."""

    gradients: Gradients
    totals: Totals
    buffers: Buffers
    schedule: str
    engine: str | None


class Rates(NamedTuple):
    """The numbers that each rank works out for the step in hand."""

    lrs: dict[Rule, float]
    """For the rules that have leaves, in the order in which the user wrote them."""
    loss_scale: float
    decays: dict[str, float]
    updates: int
    numbers: dict[Rule, dict[str, float]]
    """The others that change, for the rules that have any."""
    options: dict[str, Any]
    """Those in the groups of a `torch.optim` class."""

    def settings(self, clip_norm: object) -> dict[str, Any]:
        """What must be the same on all ranks. `fs.init` has compared the fixed numbers."""
        lrs = {f"the lr of rule {n} ({r.name})": lr for n, (r, lr) in enumerate(self.lrs.items())}
        for n, rule in enumerate(self.lrs if self.numbers else ()):
            numbers = self.numbers.get(rule, {}).items()
            lrs |= {f"the {key} of rule {n} ({rule.name})": value for key, value in numbers}
        averages = {f"the decay of {name!r}": decay for name, decay in self.decays.items()}
        counts = {"the number of updates": self.updates, "the loss scale": self.loss_scale}
        return counts | lrs | self.options | averages | {"clip_norm": clip_norm}


def wait_for_rates(storage: Storage) -> Rates:
    """This needs the outcome of the step before. By now the device has this step's forward and
    backward in its queue, so it stays busy even if the host has to wait."""
    config, progress = storage.config, storage.resolve().progress
    sources, updates = config.torch_optimizers, progress.updates
    for source in sources:
        source.check_unchanged()
    lrs = {rule: value_at("lr", rule.lr, updates) for rule in storage.rules}
    decays = {name: decay_at(ema.decay, updates) for name, ema in config.averages.items()}
    numbers = {
        rule: {name: schedule(updates) for name, schedule in rule._schedules.items()}
        for rule in storage.rules
        if rule._schedules
    }
    return Rates(lrs, progress.loss_scale or 1.0, decays, updates, numbers, sources.settings())


def check_clip_norm(clip_norm: float | None) -> None:
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise ValueError(f"clip_norm must be a positive number, or None, not {clip_norm!r}.")


def clip(reduced: Reduced, clip_norm: float | None) -> Reduced:
    """As `clip_grad_norm_`. Only the factor changes, which the update applies as it reads."""
    if clip_norm is None:
        return reduced
    totals = reduced.totals
    factor = totals.scalars.factor * (clip_norm / (totals.grad_norm + 1e-6)).clamp(max=1)
    return reduced._replace(totals=replace(totals, scalars=totals.scalars._replace(factor=factor)))


Apply = Callable[[Tensor], list[Exception]]
"""Queues an update, given its table of settings. Returns what the rules raised."""


def update_and_average(
    storage: Storage, optimizer: GroupOptimizer, reduced: Reduced, rates: Rates
) -> None:
    """Commit the step, and queue its update, which the device may skip. Frees the gradients.

    All ranks call this in lockstep. The new weights are gathered in the order of the schedule.
    """
    gradients, totals, buffers, schedule, _ = reduced

    def apply(table: Tensor) -> list[Exception]:
        settings = ops.Settings.of(table, storage.groups[0].master.device)
        return update_groups(storage, optimizer, gradients.shards, totals, settings, schedule)

    commit(storage, gradients, totals, rates, buffers, apply)


def commit(
    storage: Storage,
    gradients: Gradients,
    totals: Totals,
    rates: Rates,
    buffers: Buffers,
    apply: Apply,
) -> None:
    """The host's part of an update."""
    stages.begin("update")
    storage.ledger.raise_refusal()
    _check_not_idle(storage, totals)
    _check_not_stuck(storage, gradients, totals)
    tensors, attributes = buffers
    progress = replace(storage.resolve().progress, step=storage.step + 1, attributes=attributes)
    progress = replace(progress, schedules=with_latest(storage.schedules, storage.learned))
    applied = progress.after_update(storage.config.precision.growth_interval)
    for source in storage.config.torch_optimizers if progress.group_state else ():
        numbers, kept = group_state.advance(storage, source, gradients, totals)
        rates, applied = rates._replace(numbers=numbers), replace(applied, group_state=kept)
    pending = _pending(storage, progress, applied, totals)
    table = table_of(storage, totals.usage, rates)
    storage.say_if_continued()
    guard_new_handlers()
    with held():
        # If one rank has failed since the last round, the counts show that it missed the update.
        storage.shard_group.world.count_transfer()
        storage.full_weights.wait()
        storage.advance(progress, tensors, pending)
        with torch.no_grad():
            errors = apply(table)
        live.show(storage)
        for source in storage.config.torch_optimizers if storage.model.follows else ():
            source.show(applied.group_state)
    if totals.download.ready():  # So that a skipped step is reported as early as it can be.
        storage.resolve()
    if errors and totals.download.result().applied:
        raise RuntimeError(
            f"An update rule raised {errors[0]!r}. Where it did, the weights were left as they "
            "were. The rest of the step was applied, and `state.latest()` has the result."
        ) from errors[0]


def update_groups(
    storage: Storage,
    optimizer: GroupOptimizer,
    shards: dict[ParamGroup, Tensor],
    totals: Totals,
    settings: ops.Settings,
    schedule: str,
) -> list[Exception]:
    """The device's part of an update. It empties `shards`."""
    scalars, reached, errors = totals.scalars, totals.usage.sum(axis=0) > 0, []
    if storage.offload:  # The host runs this update, so it has to wait.
        scalars = ops.StepScalars(*(scalar.cpu() for scalar in scalars))
    with torch.autocast(storage.shard_group.device.type, enabled=False):
        for group, leaves in storage.numbers_of.items():
            grad = shards.pop(group)
            if grad.device != group.master.device:  # Cast first, so that the copy is a pinned one.
                grad = grad.to(group.key.master)
                grad = host_empty(grad.shape, grad.dtype, grad.device).copy_(grad)
            own = scalars._replace(updated=scalars.updated[leaves])
            update = Update(grad, own, settings.part(leaves), reached[leaves])
            with _draws_of(storage, group):
                errors += optimizer(group, update)
        storage.all_gather_weights(schedule)
    return errors


def _draws_of(storage: Storage, group: ParamGroup) -> AbstractContextManager[None]:
    """A torch class may add noise, which must be the same wherever a leaf has copies."""
    if group.key.rule is None or not group.key.rule._eager:
        return nullcontext()
    place = storage.numbers_of[group].start, group.layout.index * group.is_split
    return seeded(group.master.device, -1, storage.seed, storage.step, *place)


def table_of(storage: Storage, usage: np.ndarray, rates: Rates) -> Tensor:
    """Leaves get one label if they have the same rule and count, and the same microbatches used
    them."""
    counts = storage.resolve().counts
    keys = counts * len(storage.rules) + storage.rule_numbers
    for used in usage:
        keys = np.unique(keys, return_inverse=True)[1] * 2 + used
    _, firsts, labels = np.unique(keys, return_index=True, return_inverse=True)
    rules = [storage.rules[number] for number in storage.rule_numbers[firsts].tolist()]
    pairs = zip(rules, counts[firsts].tolist(), strict=True)
    steps = []
    for rule, count in pairs:
        numbers = {key: rates.numbers[rule][key] for key in rule._varying}  # In the row's order.
        steps.append((rule._fused, Step(rates.lrs[rule], count + 1, rates.updates, numbers)))
    return ops.settings_table(steps, labels, rates.decays.values())


def _pending(storage: Storage, idle: Progress, applied: Progress, totals: Totals) -> Pending:
    """The host works out the progress for each way that the step can end. The device picks the
    next loss scale from them now, and the host picks the rest when it hears the result."""
    overflow, scale = idle.after_overflow(), storage.loss_scale
    if scale is not None:
        scale = scale.masked_fill(totals.scalars.applied, applied.loss_scale or 0)
        scale = scale.masked_fill(~totals.grad_norm.isfinite(), overflow.loss_scale or 0)
    skipped = storage.resolve()._replace(progress=idle, counts=storage.resolve().counts.copy())
    return Pending(scale, partial(_outcome, totals.download, skipped, applied, overflow))


def _outcome(
    download: Download, skipped: Outcome, applied: Progress, overflow: Progress
) -> Outcome:
    result = download.result()
    if result.applied:
        return Outcome(applied, skipped.counts + result.used, result.unused)
    if math.isfinite(result.grad_norm):
        return skipped._replace(idle=skipped.idle + 1)
    if result.bad_weight == proportions.UNEQUAL:
        return skipped._replace(progress=overflow, refusal=proportions.MESSAGE)
    if rank() == 0 and (result.bad_weight or overflow.failures > skipped.progress.failures):
        cause = "its gradient is not finite"
        if result.bad_weight:
            cause = f"fs.Weighted was given the weight {result.bad_weight}"
        logger.warning("Step %d was skipped: %s.", overflow.step - 1, cause)
    return skipped._replace(progress=overflow)


def _check_not_idle(storage: Storage, totals: Totals) -> None:
    """The host waits for the device only if this step could be the last of such a run."""
    if storage.resolve().idle + 1 < MAX_FAILURES:
        return
    if not (result := totals.download.result()).applied and math.isfinite(result.grad_norm):
        raise ValueError(
            f"{MAX_FAILURES} steps in a row have had nothing to train on. Look for empty batches, "
            "labels that are all ignored, an fs.Weighted whose weight is always 0, or an "
            "fs.Microbatches of a generator that is used up."
        )


def _check_not_stuck(storage: Storage, gradients: Gradients, totals: Totals) -> None:
    """The host waits for the device only if this step could be the last of such a run."""
    if storage.resolve().progress.after_overflow().failures < MAX_FAILURES:
        return
    if math.isfinite(totals.download.result().grad_norm):
        return

    def spoils_norm(grad: Tensor) -> bool:
        """A gradient may be finite and still overflow when squared."""
        return not grad.to(torch.promote_types(grad.dtype, torch.float32)).square().sum().isfinite()

    groups = storage.group_of.items()
    mine = [name for name, g in groups if spoils_norm(g.shard(name, gradients.shards[g]))]
    found = {name for names in storage.coordinator.exchange(mine) for name in names}
    raise FloatingPointError(
        f"The gradient has not been finite for {MAX_FAILURES} steps in a row, in "
        f"{listing(name for name in storage.names if name in found)}. The state is as the last "
        "good step left it. Look for bad data or a division by zero, or lower the learning rate."
    )
