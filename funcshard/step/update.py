"""The second half of a step: clip, update, average. This is where a state is donated."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from funcshard import ops
from funcshard.functional.messages import listing
from funcshard.optim.ema import decay_at
from funcshard.optim.rule import Rule
from funcshard.optim.schedules import value_at
from funcshard.parallel.coordinator import Coordinator
from funcshard.state.param_group import ParamGroup
from funcshard.state.state import State
from funcshard.state.storage import Storage
from funcshard.step import looped, unfused
from funcshard.step.gradients import Gradients

logger = logging.getLogger("funcshard")

MAX_FAILURES = 20
"""The non-finite step that would make this many in a row raises."""


def check_clip_norm(clip_norm: float | None) -> None:
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise ValueError(f"clip_norm must be a positive number, or None, not {clip_norm!r}.")


def commit(
    storage: Storage,
    coordinator: Coordinator,
    gradients: Gradients,
    clip_norm: float | None,
    compile: bool = False,
) -> State:
    """Apply `gradients`, and let their memory go, or skip them. Returns the successor state."""
    config, progress, metrics = storage.config, storage.progress, gradients.metrics
    if metrics.skipped:
        return _skip(storage, coordinator, gradients)

    factor = gradients.factor
    if clip_norm is not None:
        factor *= min(1.0, clip_norm / (metrics.grad_norm + 1e-6))
    rules = {rule for group in storage.groups for rule in group.rules}
    lrs = {rule: value_at("lr", rule.lr, progress.updates) for rule in rules}
    decay = None if config.ema is None else decay_at(config.ema.decay, progress.updates)
    used = {group: np.ones(len(group.counts), dtype=bool) for group in storage.groups}
    for name in metrics.unused:
        group = storage.group_of[name]
        used[group][group.numbers[name]] = False
    counts = {group: (group.counts + 1) * used[group] for group in storage.groups}
    loops = {}
    if compile:
        with _plain_arithmetic(storage):
            loops = looped.prepare(counts, factor, lrs, decay)

    errors: list[Exception] = []
    with coordinator.lockstep(), _plain_arithmetic(storage):
        storage.version += 1  # The commit point. Up to here, an error has consumed nothing.
        storage.progress = progress.after_update(
            config.precision.growth_interval, gradients.attributes
        )
        storage.buffers, storage.latest_attributes = gradients.buffers, gradients.attributes
        storage.unused = metrics.unused
        for group in storage.groups:
            grad = group.to_master_device(gradients.shards.pop(group))
            group.counts += used[group]
            if loop := loops.get(group):
                loop(grad)
            elif group.kind.rule is None:
                group.store(_adamw(group, grad, counts[group], factor, lrs), decay)
            else:
                errors += unfused.update(group, grad, counts[group], factor, lrs[group.kind.rule])
                group.store(None, decay)
        storage.all_gather_weights()
    if errors:
        raise RuntimeError(
            f"An update rule raised {errors[0]!r}. Where it did, the weights were left as they "
            "were. The rest of the step was applied, and `state.latest()` has the result."
        ) from errors[0]
    return State(storage)


@contextmanager
def _plain_arithmetic(storage: Storage) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(storage.config.shard_group.device.type, enabled=False):
        yield


def _adamw(
    group: ParamGroup, grad: Tensor, counts: np.ndarray, factor: float, lrs: dict[Rule, float]
) -> ops.AdamW:
    fused = [(rule._fused, lrs[rule]) for rule in group.rules if rule._fused]
    by_rule = np.array([[f.sign * factor, lr, *f[1:]] for f, lr in fused])
    settings = np.column_stack([counts, by_rule[group.rule_numbers]])
    return ops.AdamW(grad, group.moments["exp_avg"], group.moments["exp_avg_sq"], settings)


def _skip(storage: Storage, coordinator: Coordinator, gradients: Gradients) -> State:
    before, overflow = storage.progress, not math.isfinite(gradients.metrics.grad_norm)
    progress = before.after_overflow() if overflow else before.after_idle_step()
    if progress.failures >= MAX_FAILURES:
        raise FloatingPointError(
            f"The gradient has not been finite for {MAX_FAILURES} steps in a row, in "
            f"{listing(_non_finite(storage, coordinator, gradients))}. The state is as the last "
            "good "
            "step left it. Look for bad data or a division by zero, or lower the learning rate."
        )
    if progress.failures > before.failures and storage.config.shard_group.world.rank == 0:
        logger.warning("Step %d was skipped: its gradient is not finite.", before.step)
    with coordinator.lockstep():
        storage.version += 1
        storage.progress = progress
    return State(storage)


def _non_finite(storage: Storage, coordinator: Coordinator, gradients: Gradients) -> list[str]:
    """The leaves that spoil the norm. A gradient may be finite and still overflow when squared."""
    grads = {name: p.shard(name, gradients.shards[p]) for name, p in storage.group_of.items()}
    mine = [name for name, grad in grads.items() if not grad.square().sum().isfinite()]
    found = {name for names in coordinator.exchange(mine) for name in names}
    return [name for name in storage.names if name in found]
