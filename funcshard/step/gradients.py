"""Choosing the engine that differentiates a step, on all ranks alike."""

import logging
from functools import cached_property
from typing import Any

import torch
from torch import nn

from funcshard.functional import autodiff
from funcshard.functional.compiler import Compiler, RegionalCompiler
from funcshard.functional.messages import check_choice, check_flag
from funcshard.parallel.world import rank
from funcshard.runtime.interrupts import held
from funcshard.state.storage import Storage
from funcshard.step.call import LossFn, calling, resolve_arguments
from funcshard.step.microbatches import Backward, FullGraph
from funcshard.step.reduce import Reducer

logger = logging.getLogger("funcshard")


class Differentiator:
    """A loss function, and the engine that has turned out to accept it."""

    def __init__(self, loss_fn: LossFn, engine: str, compile: bool) -> None:
        if not callable(loss_fn):
            raise TypeError(f"The loss function must be callable, not a {type(loss_fn).__name__}.")
        check_choice("autodiff", engine, ("auto", *autodiff.ENGINES))
        check_flag("compile", compile)
        self._loss_fn, self._engine = loss_fn, engine
        self._checked = False
        self._compiler = Compiler() if compile else None
        self._regional = RegionalCompiler(self._compiler) if self._compiler else None

    @cached_property
    def _full_graph(self) -> FullGraph | None:
        if self._compiler is None:
            return None
        with held():  # This loads Dynamo, which is slow, and broken for good if it is cut short.
            from funcshard.step import full_graph

        return full_graph.FullGraph(self._compiler)

    def __call__(
        self, storage: Storage, microbatches: list[tuple[Any, int]], args: tuple, kwargs: dict
    ) -> Backward:
        """If `torch.func` refuses on some rank, all ranks start again with autograd."""
        check_can_step(storage)
        arguments, coordinator = resolve_arguments(storage, args, kwargs), storage.coordinator
        modules = [module for each in arguments.storages for module in each.model.slots.modules]

        def attempt(engine: str) -> tuple[Backward, str | None]:
            reducer, refusal = Reducer(storage, len(microbatches), storage.loss_scale), None
            full_graph = self._full_graph if engine == "func" else None
            regional = self._regional if engine == "autograd" else None
            backward = Backward(storage, reducer, engine, modules, full_graph)
            with calling(self._loss_fn, arguments, compiler=regional) as call, reducer.serving():
                try:
                    backward.run(call, microbatches, check=not self._checked)
                except RuntimeError as error:
                    may_refuse = engine == "func" and self._engine == "auto" and coordinator.intact
                    if not may_refuse or _out_of_memory(error):
                        raise
                    refusal = f"{type(error).__name__}: {error}"[:1000]
                return backward, next(filter(None, coordinator.exchange(refusal)), None)

        backward, refusal = attempt(self._first_engine(arguments.storages, modules))
        if refusal is not None:
            backward.reducer.discard()
            backward, _ = attempt("autograd")
            self._stay_with_autograd(refusal)
        if microbatches and not self._checked and self._compiler and not self._compiler.graphs:
            logger.warning("compile=True found nothing in this step that Dynamo could trace.")
        self._checked |= bool(microbatches)
        return backward

    def _first_engine(self, storages: list[Storage], modules: list[nn.Module]) -> str:
        """Does not try `torch.func` where it is certain to refuse."""
        if any(each.config.shard == "params" or each.model.recomputed for each in storages):
            if self._engine == "func":
                raise ValueError(
                    "torch.func cannot differentiate through shard='params' or remat. "
                    "Use autodiff='auto' or 'autograd'."
                )
            return "autograd"
        exchange = storages[0].coordinator.exchange
        if self._engine == "auto" and any(exchange(autodiff.func_must_refuse(modules))):
            self._stay_with_autograd("activation checkpointing is on")
        return "func" if self._engine == "auto" else self._engine

    def _stay_with_autograd(self, reason: str) -> None:
        self._engine = "autograd"
        if rank() == 0:
            change = "is compiled in parts" if self._compiler else "uses autograd"
            instead = "one torch.func graph" if self._compiler else "torch.func"
            logger.warning("This step %s in place of %s: %s", change, instead, reason)


def check_can_step(storage: Storage) -> None:
    if not storage.names:
        raise ValueError(
            "This state has nothing trainable, so it cannot be stepped. Choose leaves with "
            "fs.init(..., trainable=...) or fs.set_trainable."
        )
    if storage.in_bind:
        raise RuntimeError(
            "This state is inside fs.bind, which holds its module in eval mode. "
            "Step it after the `with` block."
        )


def _out_of_memory(error: RuntimeError) -> bool:
    """The CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
