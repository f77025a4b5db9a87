"""The two halves of a step, for users who edit gradients or compute their own."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from funcshard.data.batch import split
from funcshard.functional.messages import check_count, listing
from funcshard.functional.slots import Tree
from funcshard.runtime.device import upload
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage
from funcshard.step.buffers import next_buffers
from funcshard.step.call import LossFn
from funcshard.step.gradients import Differentiator, check_can_step
from funcshard.step.loss import LossOutput
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.optimizers import GroupOptimizer
from funcshard.step.reduce import Reducer
from funcshard.step.totals import check_reaches_leaves, sum_over_ranks
from funcshard.step.update import check_clip_norm, clip, update_and_average, wait_for_rates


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
    check_count("microbatches", microbatches)
    differentiate = Differentiator(loss_fn, autodiff, compile)

    def function(
        state: State, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[tuple[Metrics, Tree], Tree]:
        with opened(state, "value_and_grad") as storage:
            backward = differentiate(storage, split(batch, microbatches), args, kwargs)
            gradients = backward.reducer.finish()
            totals = sum_over_ranks(storage, backward.outputs, gradients)
            check_reaches_leaves(storage, totals)
            buffers, attributes = next_buffers(storage, totals, backward.buffers)
            storage.keep_attributes(attributes)
            shards = {}
            for group in storage.groups:
                shard = gradients.shards.pop(group).to(group.key.master)
                shards[group] = shard.mul_(totals.scalars.factor).to(group.master_group.device)
            metrics = deferred_metrics(totals, wait_for_rates(storage), backward.engine)
            unused = set(metrics.unused)  # The keys of `grads` depend on it, so the host waits.
            groups = {name: storage.group_of[name] for name in storage.names if name not in unused}
            grads = {name: group.view(name, shards[group]) for name, group in groups.items()}
        return (metrics, dict(buffers)), grads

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
    with opened(state, "apply_gradients") as storage:
        check_can_step(storage)
        check_clip_norm(clip_norm)
        given, shard_group = _checked(storage, grads, buffers), storage.shard_group
        shards = {n: s for n, g in given.items() if (s := shard_group.shard_of(g)) is not None}
        output = LossOutput(math.nan, 1 / shard_group.world.size, {}, set(given))
        reducer = Reducer(storage, 1, loss_scale=None, in_master_dtype=True)
        with reducer.serving():
            reducer.begin(output.weight)
            for name, group in storage.group_of.items():
                if name in given and name not in shards:
                    grad = upload(given[name].detach(), shard_group.device)
                    reducer.add(name, grad.to(group.key.master))
            reducer.flush()
            storage.coordinator.exchange()
        gradients = reducer.finish(shards)
        totals = clip(sum_over_ranks(storage, [output], gradients, bool(given)), clip_norm)
        attributes = storage.attributes if buffers is None else storage.latest_attributes
        new = next_buffers(storage, totals, (buffers or storage.buffers, attributes))
        rates = wait_for_rates(storage)
        update_and_average(storage, GroupOptimizer(), gradients, totals, rates, new)
        return State(storage), deferred_metrics(totals, rates)


def _checked(storage: Storage, grads: Mapping[str, Tensor | None], buffers: Tree | None) -> Tree:
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict like state.trainable, not a {type(grads).__name__}.")
    given = {name: grad for name, grad in grads.items() if grad is not None}
    if unknown := [name for name in given if name not in storage.group_of]:
        raise ValueError(f"These gradients belong to no trainable leaf: {listing(unknown)}.")
    for name, grad in given.items():
        shape = storage.model.leaves[name].shape
        if not isinstance(grad, Tensor) or grad.shape != shape:
            found = tuple(grad.shape) if isinstance(grad, Tensor) else type(grad).__name__
            raise ValueError(f"The gradient of {name} must have shape {tuple(shape)}, not {found}.")
    if buffers is not None and (odd := buffers.keys() ^ storage.buffers.keys()):
        raise ValueError(f"`buffers` must be like state.buffers. It differs in {listing(odd)}.")
    return given
