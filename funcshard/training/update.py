"""The second half of a step: clip, update, average. This is where a state is donated."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.session import Session
from funcshard.functional.messages import listing
from funcshard.optim.ema import decay_at
from funcshard.optim.rule import Rule
from funcshard.optim.schedules import value_at
from funcshard.training import looped, unfused
from funcshard.training.gradients import Gradients
from funcshard.training.pack import Pack
from funcshard.training.state import State
from funcshard.training.store import Store

logger = logging.getLogger("funcshard")

MAX_FAILURES = 20
"""The non-finite step that would make this many in a row raises."""


def check_clip_norm(clip_norm: float | None) -> None:
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise ValueError(f"clip_norm must be a positive number, or None, not {clip_norm!r}.")


def commit(
    store: Store,
    session: Session,
    gradients: Gradients,
    clip_norm: float | None,
    compile: bool = False,
) -> State:
    """Apply `gradients`, and let their memory go, or skip them. Returns the successor state."""
    recipe, progress, metrics = store.recipe, store.progress, gradients.metrics
    if metrics.skipped:
        return _skip(store, session, gradients)

    factor = gradients.factor
    if clip_norm is not None:
        factor *= min(1.0, clip_norm / (metrics.grad_norm + 1e-6))
    rules = {rule for pack in store.packs for rule in pack.rules}
    lrs = {rule: value_at("lr", rule.lr, progress.updates) for rule in rules}
    decay = None if recipe.ema is None else decay_at(recipe.ema.decay, progress.updates)
    used = {pack: np.ones(len(pack.counts), dtype=bool) for pack in store.packs}
    for name in metrics.unused:
        pack = store.pack_of[name]
        used[pack][pack.numbers[name]] = False
    counts = {pack: (pack.counts + 1) * used[pack] for pack in store.packs}
    loops = {}
    if compile:
        with _plain_arithmetic(store):
            loops = looped.prepare(counts, factor, lrs, decay)

    errors: list[Exception] = []
    with session.lockstep(), _plain_arithmetic(store):
        store.version += 1  # The commit point. Up to here, an error has consumed nothing.
        store.progress = progress.after_update(recipe.precision.growth_interval, gradients.notes)
        store.buffers, store.latest_notes = gradients.buffers, gradients.notes
        store.unused = metrics.unused
        for pack in store.packs:
            grad = pack.bring_home(gradients.shards.pop(pack))
            pack.counts += used[pack]
            if loop := loops.get(pack):
                loop(grad)
            elif pack.kind.rule is None:
                pack.store(_adamw(pack, grad, counts[pack], factor, lrs), decay)
            else:
                errors += unfused.update(pack, grad, counts[pack], factor, lrs[pack.kind.rule])
                pack.store(None, decay)
        store.publish()
    if errors:
        raise RuntimeError(
            f"An update rule raised {errors[0]!r}. Where it did, the weights were left as they "
            "were. The rest of the step was applied, and `state.latest()` has the result."
        ) from errors[0]
    return State(store)


@contextmanager
def _plain_arithmetic(store: Store) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(store.recipe.team.device.type, enabled=False):
        yield


def _adamw(
    pack: Pack, grad: Tensor, counts: np.ndarray, factor: float, lrs: dict[Rule, float]
) -> ops.AdamW:
    fused = [(rule._fused, lrs[rule]) for rule in pack.rules if rule._fused]
    by_rule = np.array([[f.sign * factor, lr, *f[1:]] for f, lr in fused])
    settings = np.column_stack([counts, by_rule[pack.rule_numbers]])
    return ops.AdamW(grad, pack.moments["exp_avg"], pack.moments["exp_avg_sq"], settings)


def _skip(store: Store, session: Session, gradients: Gradients) -> State:
    before, overflow = store.progress, not math.isfinite(gradients.metrics.grad_norm)
    progress = before.after_overflow() if overflow else before.after_idle_step()
    if progress.failures >= MAX_FAILURES:
        raise FloatingPointError(
            f"The gradient has not been finite for {MAX_FAILURES} steps in a row, in "
            f"{listing(_non_finite(store, session, gradients))}. The state is as the last good "
            "step left it. Look for bad data or a division by zero, or lower the learning rate."
        )
    if progress.failures > before.failures and store.recipe.team.world.rank == 0:
        logger.warning("Step %d was skipped: its gradient is not finite.", before.step)
    with session.lockstep():
        store.version += 1
        store.progress = progress
    return State(store)


def _non_finite(store: Store, session: Session, gradients: Gradients) -> list[str]:
    """The leaves that spoil the norm. A gradient may be finite and still overflow when squared."""
    grads = {name: p.shard(name, gradients.shards[p]) for name, p in store.pack_of.items()}
    mine = [name for name, grad in grads.items() if not grad.square().sum().isfinite()]
    found = {name for names in session.share(mine) for name in names}
    return [name for name in store.names if name in found]
