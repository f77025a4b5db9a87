"""Forward and backward over a rank's microbatches, with an engine that all ranks accept."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from funcshard.functional import autodiff
from funcshard.functional.compiler import Compiler, RegionalCompiler
from funcshard.functional.messages import check_choice, check_flag, listing
from funcshard.functional.slots import Tree
from funcshard.parallel.world import rank
from funcshard.runtime.device import on_this_stream
from funcshard.runtime.interrupts import held
from funcshard.state.storage import Storage
from funcshard.step.bind import forbidding_writes
from funcshard.step.call import Call, LossFn, calling, resolve_arguments
from funcshard.step.loss import LossOutput
from funcshard.step.reduce import Reducer

logger = logging.getLogger("funcshard")

FullGraph = Callable[[Call, Any, int, Tree], tuple[LossOutput, Tree]]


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
    ) -> "Backward":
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


class Backward:
    """Hands each gradient to the `reducer` as it is produced, and keeps the other results.

    A `full_graph` takes the place of the engine.
    """

    def __init__(
        self,
        storage: Storage,
        reducer: Reducer,
        engine: str,
        modules: Sequence[nn.Module],
        full_graph: FullGraph | None,
    ) -> None:
        self.reducer, self.engine = reducer, engine
        self.outputs: list[LossOutput] = []
        self.buffers = storage.buffers, storage.attributes
        self._modules, self._full_graph = modules, full_graph
        self._add = on_this_stream(storage.shard_group.device, reducer.add)

    def run(self, call: Call, microbatches: list[tuple[Any, int]], check: bool) -> None:
        for number, (batch, examples) in enumerate(microbatches):
            guard = forbidding_writes(call.weights[0]) if check else nullcontext()
            with call.microbatch(number, self.buffers[1]) as attributes, guard:
                loss = self._differentiate(call, batch, examples, self.buffers[0])
                self.buffers = call.buffers(), attributes
            if check and loss is not None:
                _check_no_bypass(call.storage, loss)
            del loss
            self.reducer.flush()

    def _differentiate(self, call: Call, batch: Any, examples: int, buffers: Tree) -> Tensor | None:
        if self._full_graph:
            output, grads = self._full_graph(call, batch, examples, buffers)
            autodiff.release_cached_tensors(self._modules)
            self._begin(output)
            while grads and not output.weightless:
                self._sink(*grads.popitem())
            return None

        def forward(weights: Tree) -> tuple[Tensor, bool]:
            loss, output = call.run(batch, examples, buffers, weights)
            self._begin(output)
            return loss, not output.weightless

        engine, leaves = autodiff.ENGINES[self.engine], call.weights[0].trainable
        options = autodiff.Options(call.storage.loss_scale, self._modules, self.reducer.overlaps)
        return engine(forward, leaves, self._sink, options)

    def _begin(self, output: LossOutput) -> None:
        self.outputs.append(output)
        self.reducer.begin(output.weight)

    def _sink(self, name: str, grad: Tensor) -> None:
        self.outputs[-1].used.add(name)
        self._add(name, grad)


def _check_no_bypass(storage: Storage, loss: Tensor) -> None:
    """A reference to a parameter that was taken before the step still has the initial weights."""
    reached = {id(leaf): leaf for leaf in autodiff.leaves_behind(loss)}
    originals = storage.model.slots.originals()
    own = [name for name, param in originals.items() if reached.pop(id(param), None) is param]
    if foreign := [tuple(p.shape) for p in reached.values() if type(p) is nn.Parameter]:
        logger.warning(
            "The loss uses parameters that are in no State and will not train, of the shapes %s. "
            "Add them to the model before fs.init, or call requires_grad_(False) on them.",
            listing(foreign, 3),
        )
    if stale := [name for name in own if name in storage.group_of]:
        raise ValueError(
            f"The loss uses the module's own copy of {listing(stale)}, which does not train. "
            "Something holds the parameter from before the step, such as a list or a closure. "
            "Read it from the `model` that the loss function is given, as in `model.layer.weight`."
        )
