"""The two halves of a step, for users who edit gradients or compute their own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from funcshard.data.batch import Splitter
from funcshard.distributed.views import Base
from funcshard.module.slots import Tree, alias
from funcshard.runtime.messages import listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state.edits import sharded
from funcshard.state.param_group import ParamGroup
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage
from funcshard.step.accumulate import Accumulator
from funcshard.step.attributes import attributes_of, hand_out
from funcshard.step.engine import Engine
from funcshard.step.inputs import Inputs, LossFn, Opener, check_can_step
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.repeat import Fitter
from funcshard.step.train import gradient
from funcshard.step.update import Reduced, check_clip_norm


def value_and_grad(
    loss_fn: LossFn | None = None,
    *,
    microbatches: int | str = 1,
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
    splitter, engine = Splitter(microbatches), Engine(loss_fn, autodiff, compile)
    fitted = Fitter(Opener(loss_fn, engine.check), loss_fn, compile)

    def run(inputs: Inputs) -> tuple[tuple[Metrics, Tree], Tree]:
        accumulator, reduced = gradient(engine, inputs)
        metrics = deferred_metrics(reduced.totals, accumulator.rates, reduced.engine)
        buffers = hand_out(inputs.storage, *reduced.buffers)
        return (metrics, buffers), gradient_tree(
            inputs.storage, reduced, inputs.storage.coordinator.serial
        )

    def function(
        state: State, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[tuple[Metrics, Tree], Tree]:
        return fitted(run, state, "value_and_grad", splitter, batch, args, kwargs)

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
        given = _checked(storage, grads, buffers)
        accumulator = Accumulator(storage, 1, has_gradients=True)
        if buffers is not None:
            accumulator.buffers = buffers or storage.buffers, attributes_of(storage, buffers)
        accumulator.given(given)
        metrics = accumulator.step(clip_norm)
        return State(storage), metrics


def gradient_tree(storage: Storage, reduced: Reduced, origin: int, on_device: bool = False) -> Tree:
    """The used leaves' gradients, unscaled. They are with the masters, unless `on_device`.

    `origin` is the number of the call that reduced them.
    """
    totals, shards = reduced.totals, {}
    for group in storage.groups:
        shard = reduced.gradients.shards.pop(group).to(group.key.master)
        shard.mul_(totals.scalars.factor.to(shard.device))
        shards[group] = shard.to(group.device if on_device else group.master_group.device)
    # A weight on the device may be 0. The keys depend on it, so then the host waits.
    used = totals.usage.sum(axis=0) if totals.usage_is_final else totals.download.result().used
    groups = {name: storage.group_of[name] for name in storage.names}
    return {
        name: _gradient(storage, group, name, shards[group], origin)
        for name, group in groups.items()
        if used[storage.number_of[name]]
    }


def _gradient(storage: Storage, group: ParamGroup, name: str, flat: Tensor, origin: int) -> Tensor:
    shard, shape = alias(group.shard(name, flat)), group.layout.leaves[name].shape
    ranks = group.master_group if flat.device == group.master.device else storage.shard_group
    if ranks.mesh is None:
        return shard
    label = f"gradient of {name}"
    return sharded(Base(ranks, shard, shape, bool(shape), label, origin, storage.config.timeout))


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
