"""The two halves of a step, for users who edit gradients or compute their own."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from funcshard.data.batch import Splitter
from funcshard.distributed.views import Base, base_of
from funcshard.module.slots import Tree, alias
from funcshard.runtime.device import upload
from funcshard.runtime.messages import digest, listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state.edits import sharded
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage
from funcshard.step.agreement import check_ranks_agree
from funcshard.step.attributes import attributes_of, hand_out
from funcshard.step.buffers import announce_buffers, next_buffers
from funcshard.step.gradients import Differentiator, check_can_step
from funcshard.step.inputs import LossFn, Opener
from funcshard.step.loss import LossOutput
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.optimizers import GroupOptimizer
from funcshard.step.reduce import Reducer
from funcshard.step.reduced import differentiate_and_reduce
from funcshard.step.totals import announce_columns, sum_over_ranks
from funcshard.step.update import check_clip_norm, clip, update_and_average, wait_for_rates
from funcshard.step.writes import Writes, refuse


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
    splitter, differentiate = Splitter(microbatches), Differentiator(loss_fn, autodiff, compile)
    open_call = Opener(loss_fn, differentiate.check)

    def function(
        state: State, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[tuple[Metrics, Tree], Tree]:
        with open_call(state, "value_and_grad", partial(splitter, batch), args, kwargs) as inputs:
            storage = inputs.storage
            gradients, totals, new, writes, _, engine = differentiate_and_reduce(
                differentiate, None, inputs
            )
            buffers = hand_out(storage, *new)
            if writes:
                storage.unapplied = [*storage.unapplied[:1], writes]
            shards = {}
            for group in storage.groups:
                shard = gradients.shards.pop(group).to(group.key.master)
                shards[group] = shard.mul_(totals.scalars.factor).to(group.master_group.device)
            metrics = deferred_metrics(totals, wait_for_rates(storage), engine)
            # A weight on the device may be 0. The keys of `grads` depend on it, so the host waits.
            if totals.usage_is_final:
                used = totals.usage.sum(axis=0)
                unused = {name for name in storage.names if not used[storage.number_of[name]]}
            else:
                unused = set(metrics.unused)
            groups = {name: storage.group_of[name] for name in storage.names if name not in unused}
            grads = {name: _gradient(storage, name, shards[g]) for name, g in groups.items()}
        return (metrics, buffers), grads

    return filtered(function)


@filtered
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
            reducer.end()
            rates, unapplied = wait_for_rates(storage), _unapplied(storage)
            settings = rates.settings(clip_norm)
            settings |= {f"the gradient of {name}": "sharded" for name in sorted(shards)}
            attributes = storage.attributes if buffers is None else attributes_of(storage, buffers)
            buffers = buffers or storage.buffers
            mine = [
                sum(base.writes for base in map(base_of, given.values()) if base),
                announce_columns(storage, [output], has_data=bool(given)),
                announce_buffers(storage, (buffers, attributes)),
                digest(settings),
            ]
            edits, columns, forms, digests = zip(*storage.coordinator.exchange(mine), strict=True)
        if len(set(edits)) > 1:
            raise ValueError(
                "Some ranks edited the gradients in place, and others did not, or less often. An "
                "edit changes only its rank's rows, so make the same edits on every rank."
            )
        check_ranks_agree(storage.coordinator, settings, digests)
        gradients = reducer.finish(shards)
        totals = clip(sum_over_ranks(storage, [output], gradients, columns), clip_norm)
        new = next_buffers(storage, totals, buffers, forms)
        update_and_average(storage, GroupOptimizer(), gradients, totals, rates, new, unapplied)
        return State(storage), deferred_metrics(totals, rates)


def _unapplied(storage: Storage) -> Writes:
    """What the model wrote to its weights in `value_and_grad`, which may change nothing."""
    first, *later = storage.unapplied or [{}]
    if later:
        names = [name for values in first.values() for name in values]
        storage.unapplied = []
        refuse(names, "it did so in more than one value_and_grad since the last update")
    return first


def _gradient(storage: Storage, name: str, flat: Tensor) -> Tensor:
    group = storage.group_of[name]
    shard, shape = alias(group.shard(name, flat)), group.layout.leaves[name].shape
    if group.master_group.mesh is None:
        return shard
    label, timeout = f"gradient of {name}", storage.config.timeout
    origin = storage.coordinator.serial
    return sharded(Base(group.master_group, shard, shape, bool(shape), label, origin, timeout))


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
    slots = storage.model.slots
    fixed = {name for name in buffers or () if not slots.may_be_late(name)}
    if buffers is not None and (odd := fixed ^ set(slots.buffer_names)):
        raise ValueError(f"`buffers` must be like state.buffers. It differs in {listing(odd)}.")
    return given
