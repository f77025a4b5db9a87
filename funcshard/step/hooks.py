"""Running parameters' gradient hooks: once a step, on the gradient of the whole batch.

A hook may clamp or normalise, so it cannot run on each microbatch's part or on each rank's rows.
Every rank gathers the reduced gradients of a group that has hooks, runs them, and keeps its rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor, nn

from funcshard import ops
from funcshard.module.lazy import Lazy
from funcshard.module.slots import Hooks
from funcshard.module.watched import bound_class, unwatched
from funcshard.runtime.randomness import seeded
from funcshard.state.storage import Storage
from funcshard.step.bind import Weights, full_leaves, unsharded
from funcshard.step.loss import LossOutput
from funcshard.step.reduce import Gradients, is_counted
from funcshard.step.totals import Totals, sum_over_ranks


def hooks_to_run(storage: Storage) -> dict[str, Hooks]:
    slots = storage.model.slots
    hooks = slots.hooks(slots.parameters())
    return {name: each for name, each in hooks.items() if name in storage.group_of}


def run_hooks(
    storage: Storage,
    hooks: dict[str, Hooks],
    outputs: Sequence[LossOutput],
    gradients: Gradients,
    totals: Totals,
) -> tuple[Gradients, Totals]:
    """The gradients after their hooks, and the totals with the new norm."""
    factor = totals.scalars.factor
    reached = set(compress(storage.number_of, totals.usage.sum(axis=0)))
    own, shards = storage.model.slots.parameters(), gradients.shards
    same_draws = seeded(storage.shard_group.device, storage.seed, storage.step)
    with unsharded(storage) as weights, weights.reading(), same_draws, torch.no_grad():
        for group in storage.groups:
            shards[group] = shard = shards[group].to(group.key.master).mul_(factor)
            names = [n for n in group.rules if n in hooks and n in reached]
            full = full_leaves(storage, group, shard) if names else {}
            for name in names:
                with _standing_in(weights, name, own[name], shard.dtype) as param:
                    grad = _hooked(name, hooks[name], param, full[name].clone())
                leaf = group.layout.leaves[name]
                group.layout.shard(leaf, shard).copy_(grad[group.layout.rows(leaf)])

    replicas = storage.shard_group.replicas
    counted = shards if replicas is None or replicas.index == 0 else {}
    parts = [ops.reduce(shard) for group, shard in counted.items() if is_counted(group.layout)]
    squares = torch.stack([torch.zeros_like(totals.grad_norm), *parts]).sum()
    if storage.loss_scale is not None:  # A hook that clamps must not hide an overflow.
        squares = squares + totals.grad_norm * 0
    gradients = Gradients(shards, gradients.factor / factor, squares)
    return gradients, sum_over_ranks(storage, outputs, gradients)


def _hooked(name: str, hooks: Hooks, param: Tensor, grad: Tensor) -> Tensor:
    before, after = hooks
    for hook in list(before.values()):
        grad = _checked(name, grad, grad if (result := hook(grad)) is None else result)
    for hook in list(after.values()):
        param.grad = grad
        hook(param)
        grad = _checked(name, grad, param.grad)
    return grad


def _checked(name: str, old: Tensor, new: Tensor | None) -> Tensor:
    if not isinstance(new, Tensor) or new.shape != old.shape:
        found = f"the shape {tuple(new.shape)}" if isinstance(new, Tensor) else repr(new)
        raise ValueError(
            f"A gradient hook of {name} must leave a gradient of shape {tuple(old.shape)}, not "
            f"{found}. To step or drop gradients yourself, use fs.value_and_grad."
        )
    return new


@contextmanager
def _standing_in(weights: Weights, name: str, own: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """The module's own parameter with the state's values, since hooks often close over it."""
    slots, leaf = weights.storage.model.slots, weights.trainable[name]
    values = (leaf.fetch() if isinstance(leaf, Lazy) else leaf).to(dtype)
    param = nn.Parameter(values) if own.is_meta else own
    with unwatched():
        before = param.data, param.grad, type(param)
        param.grad, param.data = None, values
    param.__class__ = bound_class(slots.classes[name], type(param))
    slots.assign({name: param})
    try:
        yield param
    finally:
        param.__class__ = before[2]
        param.grad = None
        param.data, param.grad = before[:2]
        slots.assign({name: weights.log.bound[name]})
