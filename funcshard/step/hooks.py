"""Running parameters' gradient hooks: once a step, on the gradient of the whole batch.

A hook may clamp or normalise, so it cannot run on each microbatch's part or on each rank's rows.
Every rank gathers the reduced gradients of a group that has hooks, runs them, and keeps its rows.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from funcshard import ops
from funcshard.module.slots import Hooks
from funcshard.module.tracked import unwatched
from funcshard.runtime.messages import digest, listing
from funcshard.runtime.randomness import seeded
from funcshard.state.storage import Storage
from funcshard.step.loss import LossOutput
from funcshard.step.reduce import Gradients, is_counted
from funcshard.step.totals import Totals, sum_over_ranks
from funcshard.step.weights import bound, full_leaves
from funcshard.step.writes import has_written, keep_writes


def of_trainable(storage: Storage) -> dict[str, Hooks]:
    hooks = storage.model.slots.hooks()
    return {name: each for name, each in hooks.items() if name in storage.group_of}


def announce(storage: Storage) -> str:
    counts = _counts(of_trainable(storage))
    return digest(counts) if counts else ""


def agreed(storage: Storage, announced: Sequence[str]) -> dict[str, Hooks]:
    hooks = of_trainable(storage) if any(announced) else {}
    if len(set(announced)) > 1:
        counts = storage.coordinator.exchange(_counts(hooks))
        names = dict.fromkeys(name for each in counts for name in each)
        odd = [n for n in names if any(each.get(n) != counts[0].get(n) for each in counts)]
        raise ValueError(
            f"The ranks have different gradient hooks on {listing(odd)}. Each rank runs them on "
            "the whole gradient, so register them on every rank, even one that only logs."
        )
    return hooks


def _counts(hooks: dict[str, Hooks]) -> dict[str, list[int]]:
    return {name: list(map(len, hooks[name])) for name in sorted(hooks)}


def run(
    storage: Storage,
    hooks: dict[str, Hooks],
    outputs: Sequence[LossOutput],
    gradients: Gradients,
    totals: Totals,
) -> tuple[Gradients, Totals]:
    """The gradients after their hooks, and the totals with the new norm."""
    factor, shards = totals.scalars.factor, gradients.shards
    reached = set(compress(storage.number_of, totals.usage.sum(axis=0)))
    same_draws = seeded(storage.shard_group.device, storage.seed, storage.step)
    with bound(storage, meet=False) as weights:
        with weights.microbatch(), same_draws, torch.no_grad():
            for group in storage.groups:
                shards[group] = shard = (
                    shards[group].to(group.device, group.key.master).mul_(factor)
                )
                names = [n for n in group.rules if n in hooks and n in reached]
                full = full_leaves(storage, group, shard) if names else {}
                for name in names:
                    own = storage.model.slots.own[name]
                    grad = _hooked(name, hooks[name], own, full[name].clone())
                    leaf = group.layout.leaves[name]
                    group.layout.shard(leaf, shard).copy_(grad[group.layout.rows(leaf)])
        if any(storage.coordinator.exchange(has_written(weights))):
            keep_writes(weights)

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
    earlier = param.grad
    try:
        for hook in list(after.values()):
            with unwatched():
                param.grad = grad.to(param.dtype)
            hook(param)
            grad = _checked(name, grad, param.grad)
    finally:
        param.grad = earlier
    return grad


def _checked(name: str, old: Tensor, new: Tensor | None) -> Tensor:
    if not isinstance(new, Tensor) or new.shape != old.shape:
        found = f"the shape {tuple(new.shape)}" if isinstance(new, Tensor) else repr(new)
        raise ValueError(
            f"A gradient hook of {name} must leave a gradient of shape {tuple(old.shape)}, not "
            f"{found}. To step or drop gradients yourself, use fs.value_and_grad."
        )
    return new
