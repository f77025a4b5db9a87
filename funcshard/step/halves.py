"""The two halves of a step, for users who edit gradients or compute their own."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from funcshard.functional.messages import listing
from funcshard.functional.slots import Tree
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage
from funcshard.step.call import LossFn
from funcshard.step.gradients import Differentiator, check_can_step, summarize
from funcshard.step.loss import LossOutput
from funcshard.step.metrics import Metrics, total
from funcshard.step.reduce import gradient_sum
from funcshard.step.update import check_clip_norm, commit


def value_and_grad(
    loss_fn: LossFn | None = None,
    *,
    microbatches: int = 1,
    autodiff: str = "auto",
    compile: bool = False,
) -> Callable[..., Any]:
    """Turn `loss_fn` into a function `(state, batch, ...) -> ((metrics, buffers), grads)`.

    It consumes nothing. `grads` is yours: reduced, unscaled, placed like `state.trainable`, and
    without the unused leaves. The options are those of `train_step`.
    """
    if loss_fn is None:
        return partial(
            value_and_grad, microbatches=microbatches, autodiff=autodiff, compile=compile
        )
    differentiate = Differentiator(loss_fn, microbatches, autodiff, compile)

    def function(
        state: State, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[tuple[Metrics, Tree], Tree]:
        with opened(state, "value_and_grad") as (storage, coordinator):
            gradients = differentiate(storage, coordinator, batch, args, kwargs)
            storage.latest_attributes = gradients.attributes
            unused = set(gradients.metrics.unused)
            copies = {
                group: (gradients.shards.pop(group) * gradients.factor).to(
                    group.master_group.device
                )
                for group in storage.groups
            }
            groups = {name: storage.group_of[name] for name in storage.names if name not in unused}
            grads = {name: group.view(name, copies[group]) for name, group in groups.items()}
        return (gradients.metrics, dict(gradients.buffers)), grads

    return function


def apply_gradients(
    state: State,
    grads: Mapping[str, Tensor | None],
    *,
    buffers: Tree | None = None,
    clip_norm: float | None = None,
) -> tuple[State, Metrics]:
    """Clip, update and average, or skip if `grads` is empty or not finite. This donates `state`.

    A `DTensor` gradient is taken as reduced. A plain one is this rank's own, and is averaged over
    all ranks, with zero from those that lack it. A leaf that all ranks lack is untouched.
    """
    with opened(state, "apply_gradients") as (storage, coordinator):
        check_can_step(storage)
        check_clip_norm(clip_norm)
        given = _checked(storage, grads, buffers)
        shard_group = storage.config.shard_group
        shards = {
            name: s for name, g in given.items() if (s := shard_group.shard_of(g)) is not None
        }
        sums = gradient_sum(storage, coordinator, narrow=False)
        with coordinator.serving("reduce", sums.reduce):
            sums.begin(1 / shard_group.world.size)
            for name in storage.names:
                if name in given and name not in shards:
                    sums.add(name, given[name].detach().to_dense().to(shard_group.device))
            sums.flush()
            coordinator.exchange()
        outputs = [LossOutput(torch.tensor(math.nan), 1.0, {}, set(given))] if given else []
        totals = total(coordinator, outputs, sums.finish(shards), storage.names)

        new = storage.buffers if buffers is None else buffers
        new = {
            name: new[name].detach().to(shard_group.device, copy=True) for name in storage.buffers
        }
        attributes = storage.progress.attributes if buffers is None else storage.latest_attributes
        gradients = summarize(sums, totals, 1.0 if totals.weight else 0.0, new, attributes, None)
        metrics = dataclasses.replace(gradients.metrics, weight=math.nan)
        return commit(storage, coordinator, gradients, clip_norm), metrics


def _checked(storage: Storage, grads: Mapping[str, Tensor | None], buffers: Tree | None) -> Tree:
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict like state.trainable, not a {type(grads).__name__}.")
    given = {name: grad for name, grad in grads.items() if grad is not None}
    if unknown := [name for name in given if name not in storage.group_of]:
        raise ValueError(f"These gradients belong to no trainable leaf: {listing(unknown)}.")
    for name, grad in given.items():
        shape = storage.config.specs[name].shape
        if not isinstance(grad, Tensor) or grad.shape != shape:
            found = tuple(grad.shape) if isinstance(grad, Tensor) else type(grad).__name__
            raise ValueError(f"The gradient of {name} must have shape {tuple(shape)}, not {found}.")
    if buffers is not None and (odd := buffers.keys() ^ storage.buffers.keys()):
        raise ValueError(f"`buffers` must be like state.buffers. It differs in {listing(odd)}.")
    return given
