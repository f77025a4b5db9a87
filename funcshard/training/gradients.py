"""The first half of a step: split the batch, differentiate, reduce."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from funcshard.distributed.interrupts import held
from funcshard.distributed.session import Session
from funcshard.functional import autodiff
from funcshard.functional.compiler import Compiler
from funcshard.functional.messages import check_choice, check_count, check_flag, listing
from funcshard.functional.notes import Notes
from funcshard.functional.parts import Parts
from funcshard.functional.slots import Tree
from funcshard.training.attempt import Attempt, WholeGraph
from funcshard.training.batch import split
from funcshard.training.call import Call, LossFn
from funcshard.training.metrics import Metrics, Totals, total
from funcshard.training.pack import Pack
from funcshard.training.recipe import Recipe
from funcshard.training.store import Store
from funcshard.training.sums import GradientSum, gradient_sum

logger = logging.getLogger("funcshard")


@dataclass(frozen=True)
class Gradients:
    """The true gradient is `factor` times the `shards`."""

    shards: dict[Pack, Tensor]
    factor: float
    buffers: Tree
    notes: Notes
    metrics: Metrics


class Differentiator:
    """The options of a step function, and the engine that it has settled on."""

    def __init__(self, loss_fn: LossFn, microbatches: int, engine: str, compile: bool) -> None:
        if not callable(loss_fn):
            raise TypeError(f"The loss function must be callable, not a {type(loss_fn).__name__}.")
        check_count("microbatches", microbatches)
        check_choice("autodiff", engine, ("auto", *autodiff.ENGINES))
        check_flag("compile", compile)
        self.loss_fn, self.microbatches, self.engine = loss_fn, microbatches, engine
        self._checked = False
        self._compiler = Compiler() if compile else None
        self._parts = Parts(self._compiler) if self._compiler else None

    @cached_property
    def _whole(self) -> WholeGraph | None:
        if self._compiler is None:
            return None
        with held():  # This loads Dynamo, which is slow, and broken for good if it is cut short.
            from funcshard.training import whole

        return whole.WholeGraph(self._compiler)

    def __call__(
        self, store: Store, session: Session, batch: Any, args: tuple, kwargs: dict
    ) -> Gradients:
        check_can_step(store)
        call = Call(self.loss_fn, store, args, kwargs)
        microbatches = split(batch, self.microbatches)
        recipes = [each.recipe for each in call.stores]
        modules = [module for recipe in recipes for module in recipe.slots.modules]

        engine, reason = self._first_engine(session, recipes, modules), None
        while True:
            call.parts = self._parts if engine == "autograd" else None
            with call.open() as loan:
                sums = gradient_sum(store, session)
                attempt = Attempt(call, loan, sums, engine, modules, self._whole)
                refusal = attempt.run(microbatches, check=not self._checked)
            squares = sums.finish()
            if refusal is None:
                break
            engine, reason = "autograd", refusal

        totals = total(session, attempt.readings, squares, store.names)
        if totals.weight and len(totals.unused) == len(store.names):
            raise ValueError(
                "The loss reaches no trainable leaf on any rank. Look for torch.no_grad(), "
                ".detach() or .item() on its path, and compute it with the `model` that the loss "
                f"function is given. The trainable leaves are {listing(store.names, 3)}."
            )
        if reason is not None:
            self._settle(store.recipe, reason)
        if attempt.readings and not self._checked and self._compiler and not self._compiler.graphs:
            logger.warning("compile=True found nothing in this step that Dynamo could trace.")
        self._checked |= bool(attempt.readings)

        scale = store.progress.loss_scale or 1.0
        factor = 1 / (totals.weight * scale) if totals.weight else 0.0
        return summarize(sums, totals, factor, attempt.buffers, attempt.notes, attempt.engine)

    def _first_engine(self, session: Session, recipes: list[Recipe], modules: list[Any]) -> str:
        """Does not try `torch.func` where it is certain to refuse."""
        if self.engine == "autograd":
            return "autograd"
        if any(recipe.shard == "params" or recipe.remat for recipe in recipes):
            if self.engine == "func":
                raise ValueError(
                    "torch.func cannot differentiate through shard='params' or remat. "
                    "Use autodiff='auto' or 'autograd'."
                )
            return "autograd"
        if self.engine == "auto" and any(session.share(autodiff.func_must_refuse(modules))):
            self._settle(recipes[0], "activation checkpointing is on")
        return self.engine

    def _settle(self, recipe: Recipe, reason: str) -> None:
        self.engine = "autograd"
        if recipe.team.world.rank == 0:
            change = "is compiled in parts" if self._compiler else "uses autograd"
            instead = "one torch.func graph" if self._compiler else "torch.func"
            logger.warning("This step %s in place of %s: %s", change, instead, reason)


def summarize(
    sums: GradientSum,
    totals: Totals,
    factor: float,
    buffers: Tree,
    notes: Notes,
    engine: str | None,
) -> Gradients:
    store = sums.store
    norm = math.sqrt(totals.squares) * factor if factor else 0.0
    metrics = Metrics(
        loss=totals.loss,
        grad_norm=norm,
        skipped=not (factor and math.isfinite(norm)),
        unused=totals.unused,
        aux=totals.aux,
        engine=engine,
        weight=totals.weight,
        lr=store.first_lr(),
        loss_scale=store.progress.loss_scale or 1.0,
    )
    if metrics.skipped or totals.first_rank_with_data is None:
        buffers, notes = store.buffers, store.progress.notes
    else:
        buffers, notes = _buffers_of(totals.first_rank_with_data, store, buffers, notes)
    shards, sums.shards = sums.shards, {}
    return Gradients(shards, factor, buffers, notes, metrics)


def check_can_step(store: Store) -> None:
    if not store.names:
        raise ValueError(
            "This state has nothing trainable, so it cannot be stepped. Choose leaves with "
            "fs.init(..., trainable=...) or fs.set_trainable."
        )
    if store.bound:
        raise RuntimeError(
            "This state is inside fs.bind, which holds its module in eval mode. "
            "Step it after the `with` block."
        )


def _buffers_of(source: int, store: Store, buffers: Tree, notes: Notes) -> tuple[Tree, Notes]:
    """Rank `source`'s buffers, on all ranks. Forward may have changed their shapes or dtypes."""
    team = store.recipe.team
    if team.world.size == 1 or not buffers:
        return buffers, notes
    changed = {
        name: [list(new.shape), str(new.dtype).removeprefix("torch.")]
        for name, old in store.buffers.items()
        if ((new := buffers[name]).shape, new.dtype) != (old.shape, old.dtype)
    }
    changed, notes = team.world.session.share([changed, notes])[source]
    if team.world.rank != source:
        buffers = store.buffers | {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (shape, dtype) in changed.items()
        }
    ordered = {name: buffers[name] for name in store.buffers}
    return {name: buffer.clone() for name, buffer in team.broadcast(ordered, source)}, notes
