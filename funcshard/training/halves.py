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
from funcshard.training.call import LossFn
from funcshard.training.gradients import Differentiator, check_can_step, summarize
from funcshard.training.loss import Reading
from funcshard.training.metrics import Metrics, total
from funcshard.training.state import State, opened
from funcshard.training.store import Store
from funcshard.training.sums import gradient_sum
from funcshard.training.update import check_clip_norm, commit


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
        with opened(state, "value_and_grad") as (store, session):
            gradients = differentiate(store, session, batch, args, kwargs)
            store.latest_notes = gradients.notes
            unused = set(gradients.metrics.unused)
            copies = {
                pack: (gradients.shards.pop(pack) * gradients.factor).to(pack.home.device)
                for pack in store.packs
            }
            packs = {name: store.pack_of[name] for name in store.names if name not in unused}
            grads = {name: pack.view(name, copies[pack]) for name, pack in packs.items()}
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
    with opened(state, "apply_gradients") as (store, session):
        check_can_step(store)
        check_clip_norm(clip_norm)
        given = _checked(store, grads, buffers)
        team = store.recipe.team
        shards = {name: s for name, g in given.items() if (s := team.shard_of(g)) is not None}
        sums = gradient_sum(store, session, narrow=False)
        with session.serving("reduce", sums.reduce):
            sums.begin(1 / team.world.size)
            for name in store.names:
                if name in given and name not in shards:
                    sums.add(name, given[name].detach().to_dense().to(team.device))
            sums.flush()
            session.share()
        readings = [Reading(torch.tensor(math.nan), 1.0, {}, set(given))] if given else []
        totals = total(session, readings, sums.finish(shards), store.names)

        new = store.buffers if buffers is None else buffers
        new = {name: new[name].detach().to(team.device, copy=True) for name in store.buffers}
        notes = store.progress.notes if buffers is None else store.latest_notes
        gradients = summarize(sums, totals, 1.0 if totals.weight else 0.0, new, notes, None)
        metrics = dataclasses.replace(gradients.metrics, weight=math.nan)
        return commit(store, session, gradients, clip_norm), metrics


def _checked(store: Store, grads: Mapping[str, Tensor | None], buffers: Tree | None) -> Tree:
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict like state.trainable, not a {type(grads).__name__}.")
    given = {name: grad for name, grad in grads.items() if grad is not None}
    if unknown := [name for name in given if name not in store.pack_of]:
        raise ValueError(f"These gradients belong to no trainable leaf: {listing(unknown)}.")
    for name, grad in given.items():
        shape = store.recipe.specs[name].shape
        if not isinstance(grad, Tensor) or grad.shape != shape:
            found = tuple(grad.shape) if isinstance(grad, Tensor) else type(grad).__name__
            raise ValueError(f"The gradient of {name} must have shape {tuple(shape)}, not {found}.")
    if buffers is not None and (odd := buffers.keys() ^ store.buffers.keys()):
        raise ValueError(f"`buffers` must be like state.buffers. It differs in {listing(odd)}.")
    return given
