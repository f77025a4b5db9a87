"""The first half of a step: split the batch, differentiate, reduce."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from funcshard.distributed.session import Session
from funcshard.functional import autodiff
from funcshard.functional.messages import check_choice, check_count, listing
from funcshard.functional.notes import Notes
from funcshard.functional.slots import Tree
from funcshard.training.batch import split
from funcshard.training.call import Call, LossFn
from funcshard.training.lend import Loan
from funcshard.training.loss import Reading
from funcshard.training.metrics import Metrics, Totals, total
from funcshard.training.recipe import Recipe
from funcshard.training.store import Store
from funcshard.training.sums import GradientSum, gradient_sum

logger = logging.getLogger("funcshard")


@dataclass(frozen=True)
class Gradients:
    """The true gradient is `factor` times what the store's packs hold now."""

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
        if compile:
            raise NotImplementedError("compile=True is not available yet. Leave it out.")
        self.loss_fn, self.microbatches, self.engine = loss_fn, microbatches, engine
        self._checked = False

    def __call__(
        self, store: Store, session: Session, batch: Any, args: tuple, kwargs: dict
    ) -> Gradients:
        check_can_step(store)
        call = Call(self.loss_fn, store, args, kwargs)
        microbatches = split(batch, self.microbatches)
        recipes = [each.recipe for each in (store, *call.guests)]
        modules = [module for recipe in recipes for module in recipe.slots.modules]

        engine, reason = self._first_engine(session, recipes, modules), None
        while True:
            with call.open() as loan:
                attempt = _Attempt(call, loan, gradient_sum(store, session), engine, modules)
                refusal = attempt.run(microbatches, check=not self._checked)
            squares = attempt.sums.finish()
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
        self._checked |= bool(attempt.readings)

        scale = store.progress.loss_scale or 1.0
        factor = 1 / (totals.weight * scale) if totals.weight else 0.0
        engine = "func" if engine == "auto" else engine
        return summarize(store, totals, factor, attempt.buffers, attempt.notes, engine)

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
            logger.warning("This step uses autograd in place of torch.func: %s", reason)


class _Attempt:
    """One pass over this rank's microbatches with one engine."""

    def __init__(
        self, call: Call, loan: Loan, sums: GradientSum, engine: str, modules: Sequence[Any]
    ) -> None:
        self.call, self.loan, self.sums, self.modules = call, loan, sums, modules
        self.may_refuse = engine == "auto"
        self.differentiate = autodiff.ENGINES["func" if self.may_refuse else engine]
        self.buffers, self.notes = call.store.buffers, call.store.progress.notes
        self.readings: list[Reading] = []

    def run(self, microbatches: list[tuple[Any, int]], check: bool) -> str | None:
        """Returns why `torch.func` refused on some rank, or `None`."""
        session, refusal = self.sums.session, None
        with session.serving("reduce", self.sums.reduce):
            try:
                for number, (batch, examples) in enumerate(microbatches):
                    with self.call.microbatch(number, self.notes) as notes:
                        self._forward_and_backward(batch, examples, check)
                    self.notes = notes
                    self.sums.flush()
            except RuntimeError as error:
                if not (self.may_refuse and session.intact) or _out_of_memory(error):
                    raise
                refusal = f"{type(error).__name__}: {error}"[:1000]
            return next(filter(None, session.share(refusal)), None)

    def _forward_and_backward(self, batch: Any, examples: int, check: bool) -> None:
        store = self.call.store

        def forward(weights: Tree) -> tuple[Tensor, float | None]:
            reading = self.call.run(batch, examples, self.buffers, weights)
            self.readings.append(reading)
            weightless = isinstance(reading.weight, float) and reading.weight == 0
            return reading.loss, None if weightless else store.progress.loss_scale or 1.0

        def sink(name: str, grad: Tensor) -> None:
            reading = self.readings[-1]
            if not reading.used:
                self.sums.begin(reading.weight)
            reading.used.add(name)
            self.sums.add(name, grad.detach().to_dense())

        loss = self.differentiate(forward, self.loan.trainable, sink, self.modules)
        self.readings[-1].loss = loss.detach()
        self.buffers = self.call.buffers()
        if check:
            _check_no_bypass(store, loss)


def summarize(
    store: Store, totals: Totals, factor: float, buffers: Tree, notes: Notes, engine: str | None
) -> Gradients:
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
        return Gradients(factor, store.buffers, store.progress.notes, metrics)
    return Gradients(
        factor, *_buffers_of(totals.first_rank_with_data, store, buffers, notes), metrics
    )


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


def _check_no_bypass(store: Store, loss: Tensor) -> None:
    """A reference to a parameter that was taken before the step still has the initial weights."""
    originals = store.recipe.slots.originals()
    trainable = {name: originals[name] for name in store.names if name in originals}
    if stale := autodiff.reached_by(loss, trainable):
        raise ValueError(
            f"The loss uses the module's own copy of {listing(stale)}, which does not train. "
            "Something holds the parameter from before the step, such as a list or a closure. "
            "Read it from the `model` that the loss function is given, as in `model.layer.weight`."
        )


def _out_of_memory(error: RuntimeError) -> bool:
    """The CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
