"""The first half of a step: split the batch, differentiate, reduce."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from funcshard.data.batch import split
from funcshard.functional import autodiff
from funcshard.functional.attributes import Attributes
from funcshard.functional.compiler import Compiler
from funcshard.functional.messages import check_choice, check_count, check_flag, listing
from funcshard.functional.regional import RegionalCompiler
from funcshard.functional.slots import Tree
from funcshard.parallel.coordinator import Coordinator
from funcshard.runtime.interrupts import held
from funcshard.state.config import Config
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage
from funcshard.step.attempt import Attempt, FullGraph
from funcshard.step.call import Call, LossFn
from funcshard.step.metrics import Metrics, Totals, total
from funcshard.step.reduce import GradientSum, gradient_sum

logger = logging.getLogger("funcshard")


@dataclass(frozen=True)
class Gradients:
    """The true gradient is `factor` times the `shards`."""

    shards: dict[ParamGroup, Tensor]
    factor: float
    buffers: Tree
    attributes: Attributes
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
        self._parts = RegionalCompiler(self._compiler) if self._compiler else None

    @cached_property
    def _whole(self) -> FullGraph | None:
        if self._compiler is None:
            return None
        with held():  # This loads Dynamo, which is slow, and broken for good if it is cut short.
            from funcshard.step import full_graph

        return full_graph.FullGraph(self._compiler)

    def __call__(
        self, storage: Storage, coordinator: Coordinator, batch: Any, args: tuple, kwargs: dict
    ) -> Gradients:
        check_can_step(storage)
        call = Call(self.loss_fn, storage, args, kwargs)
        microbatches = split(batch, self.microbatches)
        recipes = [each.config for each in call.storages]
        modules = [module for config in recipes for module in config.slots.modules]

        engine, reason = self._first_engine(coordinator, recipes, modules), None
        while True:
            call.parts = self._parts if engine == "autograd" else None
            with call.open() as binding:
                sums = gradient_sum(storage, coordinator)
                attempt = Attempt(call, binding, sums, engine, modules, self._whole)
                refusal = attempt.run(microbatches, check=not self._checked)
            squares = sums.finish()
            if refusal is None:
                break
            engine, reason = "autograd", refusal

        totals = total(coordinator, attempt.outputs, squares, storage.names)
        if totals.weight and len(totals.unused) == len(storage.names):
            raise ValueError(
                "The loss reaches no trainable leaf on any rank. Look for torch.no_grad(), "
                ".detach() or .item() on its path, and compute it with the `model` that the loss "
                f"function is given. The trainable leaves are {listing(storage.names, 3)}."
            )
        if reason is not None:
            self._settle(storage.config, reason)
        if attempt.outputs and not self._checked and self._compiler and not self._compiler.graphs:
            logger.warning("compile=True found nothing in this step that Dynamo could trace.")
        self._checked |= bool(attempt.outputs)

        scale = storage.progress.loss_scale or 1.0
        factor = 1 / (totals.weight * scale) if totals.weight else 0.0
        return summarize(sums, totals, factor, attempt.buffers, attempt.attributes, attempt.engine)

    def _first_engine(
        self, coordinator: Coordinator, recipes: list[Config], modules: list[Any]
    ) -> str:
        """Does not try `torch.func` where it is certain to refuse."""
        if self.engine == "autograd":
            return "autograd"
        if any(config.shard == "params" or config.remat for config in recipes):
            if self.engine == "func":
                raise ValueError(
                    "torch.func cannot differentiate through shard='params' or remat. "
                    "Use autodiff='auto' or 'autograd'."
                )
            return "autograd"
        if self.engine == "auto" and any(coordinator.exchange(autodiff.func_must_refuse(modules))):
            self._settle(recipes[0], "activation checkpointing is on")
        return self.engine

    def _settle(self, config: Config, reason: str) -> None:
        self.engine = "autograd"
        if config.shard_group.world.rank == 0:
            change = "is compiled in parts" if self._compiler else "uses autograd"
            instead = "one torch.func graph" if self._compiler else "torch.func"
            logger.warning("This step %s in place of %s: %s", change, instead, reason)


def summarize(
    sums: GradientSum,
    totals: Totals,
    factor: float,
    buffers: Tree,
    attributes: Attributes,
    engine: str | None,
) -> Gradients:
    storage = sums.storage
    norm = math.sqrt(totals.squares) * factor if factor else 0.0
    metrics = Metrics(
        loss=totals.loss,
        grad_norm=norm,
        skipped=not (factor and math.isfinite(norm)),
        unused=totals.unused,
        aux=totals.aux,
        engine=engine,
        weight=totals.weight,
        lr=storage.first_lr(),
        loss_scale=storage.progress.loss_scale or 1.0,
    )
    if metrics.skipped or totals.first_rank_with_data is None:
        buffers, attributes = storage.buffers, storage.progress.attributes
    else:
        buffers, attributes = _buffers_of(totals.first_rank_with_data, storage, buffers, attributes)
    shards, sums.shards = sums.shards, {}
    return Gradients(shards, factor, buffers, attributes, metrics)


def check_can_step(storage: Storage) -> None:
    if not storage.names:
        raise ValueError(
            "This state has nothing trainable, so it cannot be stepped. Choose leaves with "
            "fs.init(..., trainable=...) or fs.set_trainable."
        )
    if storage.bound:
        raise RuntimeError(
            "This state is inside fs.bind, which holds its module in eval mode. "
            "Step it after the `with` block."
        )


def _buffers_of(
    source: int, storage: Storage, buffers: Tree, attributes: Attributes
) -> tuple[Tree, Attributes]:
    """Rank `source`'s buffers, on all ranks. Forward may have changed their shapes or dtypes."""
    shard_group = storage.config.shard_group
    if shard_group.world.size == 1 or not buffers:
        return buffers, attributes
    changed = {
        name: [list(new.shape), str(new.dtype).removeprefix("torch.")]
        for name, old in storage.buffers.items()
        if ((new := buffers[name]).shape, new.dtype) != (old.shape, old.dtype)
    }
    changed, attributes = shard_group.world.coordinator.exchange([changed, attributes])[source]
    if shard_group.world.rank != source:
        buffers = storage.buffers | {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (shape, dtype) in changed.items()
        }
    ordered = {name: buffers[name] for name in storage.buffers}
    return {
        name: buffer.clone() for name, buffer in shard_group.broadcast(ordered, source)
    }, attributes
