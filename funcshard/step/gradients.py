"""Forward and backward over a rank's microbatches, with an engine that accepts the loss."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from funcshard.data.batch import Split
from funcshard.functional import autodiff
from funcshard.functional.compiler import Compiler, RegionalCompiler
from funcshard.functional.kept import release_cached_tensors
from funcshard.functional.messages import check_choice, check_flag, listing
from funcshard.functional.remat import heeds_switch, warn_of_idle_switch
from funcshard.functional.slots import Slots, Tree
from funcshard.functional.stale import stale_error
from funcshard.parallel.world import rank
from funcshard.runtime.device import on_this_stream
from funcshard.runtime.interrupts import held
from funcshard.state.storage import Storage
from funcshard.step.call import Call, LossFn, calling, resolve_arguments
from funcshard.step.collectives import Refused, refusing_collectives
from funcshard.step.effects import Effects, agree_on_effects, announce
from funcshard.step.loss import LossOutput
from funcshard.step.patience import for_a_step
from funcshard.step.reduce import Reducer
from funcshard.step.weightless import unspoiled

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

    def __call__(self, storage: Storage, split: Split, args: tuple, kwargs: dict) -> "Backward":
        """A rank on which `torch.func` refuses goes on with autograd, and tells the others after.

        It cannot meet them first, since they may be waiting for it in a collective of the user's.
        """
        check_can_step(storage)
        arguments = resolve_arguments(storage, args, kwargs)
        models = [each.model.slots for each in arguments.storages]
        engine, reason = self._first_engine(arguments.storages)
        reducer = Reducer(storage, split.size, storage.loss_scale)
        full_graph = self._full_graph if engine == "func" else None
        backward = Backward(storage, reducer, engine, models, full_graph)
        with calling(self._loss_fn, arguments, compiler=self._regional) as call, reducer.serving():
            with for_a_step(arguments.storages):
                for microbatch in split.parts:
                    reason = self._run(backward, call, microbatch) or reason
            reducer.end()
            mine = [backward.engine, reason, announce(call, backward.buffers[0])]
            engines, reasons, effects = zip(*storage.coordinator.exchange(mine), strict=True)
        backward.effects = agree_on_effects(call, effects)
        if "autograd" in engines:
            backward.engine = "autograd"
        if self._engine == "auto" and (reason := next(filter(None, reasons), None)):
            self._stay_with_autograd(reason)
        if backward.outputs and not self._checked and self._compiler and not self._compiler.graphs:
            logger.warning("compile=True found nothing in this step that Dynamo could trace.")
        if backward.outputs and not self._checked and rank() == 0 and not storage.model.recomputed:
            warn_of_idle_switch(storage.model.slots.model, storage.names)
        self._checked |= bool(backward.outputs)
        return backward

    def _run(self, backward: "Backward", call: Call, microbatch: tuple[Any, int]) -> str | None:
        """Returns why `torch.func` refused this microbatch, if it did."""
        storage, refusal = call.storage, None
        if backward.engine == "func" and self._engine == "auto":
            coordinator, number = storage.coordinator, len(backward.outputs)
            # Dynamo refuses while it traces, which is before anything has run.
            safe = self._compiler or storage.shard_group.world.size == 1
            try:
                with (
                    nullcontext() if safe else refusing_collectives(lambda: not coordinator.intact)
                ):
                    backward.run(call, *microbatch, check=not self._checked)
            except (RuntimeError, Refused) as error:
                if not coordinator.intact or _out_of_memory(error):
                    raise
                refusal = f"{type(error).__name__}: {error}"[:1000]
                call.rewind(number)
                backward.repeat_with_autograd(number, refusal)
            else:
                backward.accept()
                return None
        backward.run(call, *microbatch, check=not self._checked)
        backward.accept()
        return refusal

    def _first_engine(self, storages: list[Storage]) -> tuple[str, str | None]:
        """Does not try `torch.func` where it is certain to refuse. Says why, if that is news."""
        if any(each.config.shard == "params" or each.model.recomputed for each in storages):
            if self._engine == "func":
                raise ValueError(
                    "torch.func cannot differentiate through shard='params' or remat. "
                    "Use autodiff='auto' or 'autograd'."
                )
            return "autograd", None
        modules = list(chain.from_iterable(each.model.slots.modules for each in storages))
        if self._engine == "auto" and autodiff.func_must_refuse(modules):
            is_on = any(map(heeds_switch, modules))
            return "autograd", "activation checkpointing is on" if is_on else None
        return "func" if self._engine == "auto" else self._engine, None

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


def _out_of_memory(error: BaseException) -> bool:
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
        models: Sequence[Slots],
        full_graph: FullGraph | None,
    ) -> None:
        self.reducer, self.engine = reducer, engine
        self.outputs: list[LossOutput] = []
        self.effects = Effects({}, {}, False)
        self.buffers = self._new_buffers = storage.buffers, storage.attributes
        self._refused: tuple[LossOutput, str] | None = None
        """The first try at this microbatch and why it ended, if some of its gradients count."""
        self._models, self._full_graph = models, full_graph
        self._add = on_this_stream(storage.shard_group.device, reducer.add)

    def run(self, call: Call, batch: Any, examples: int, check: bool) -> None:
        """Forward and backward of the next microbatch. Then `accept` it, or repeat it."""
        if self.engine == "func" and call.compiler:
            call = replace(call, compiler=None)
        with call.microbatch(len(self.outputs), self.buffers[1]) as attributes:
            loss = self._differentiate(call, batch, examples, self.buffers[0])
            self._new_buffers = call.buffers(), attributes
        if check and loss is not None:
            _check_no_bypass(call.storage, loss)

    def accept(self) -> None:
        self.reducer.flush()
        buffers, attributes = self._new_buffers
        if buffers and not self.reducer.single:  # Alone, a weight of 0 skips the whole step.
            buffers = unspoiled(self.buffers[0], buffers, self.outputs[-1].weight)
        self.buffers, self._refused = (buffers, attributes), None

    def repeat_with_autograd(self, number: int, refusal: str) -> None:
        """Undo what microbatch `number` did, but for gradients that have been reduced already."""
        self.engine, self._full_graph = "autograd", None
        if len(self.outputs) > number:
            output = self.outputs.pop()
            if not self.reducer.retract():
                self._refused = output, refusal

    def _differentiate(self, call: Call, batch: Any, examples: int, buffers: Tree) -> Tensor | None:
        if self._full_graph:
            output, grads = self._full_graph(call, batch, examples, buffers)
            release_cached_tensors(self._models)
            self._begin(output)
            while grads and not output.weightless:
                self._sink(*grads.popitem())
            return None

        def forward(weights: Tree) -> tuple[Tensor, bool]:
            loss, output = call.run(batch, examples, buffers, weights)
            self._begin(output)
            return loss, not output.weightless

        engine, leaves = autodiff.ENGINES[self.engine], call.weights[0].trainable
        options = autodiff.Options(call.storage.loss_scale, self._models, self.reducer.overlaps)
        return engine(forward, leaves, self._sink, options)

    def _begin(self, output: LossOutput) -> None:
        self.outputs.append(output)
        if self._refused is None:
            self.reducer.begin(output.weight)
        else:
            _check_same_loss(output, *self._refused)

    def _sink(self, name: str, grad: Tensor) -> None:
        self.outputs[-1].used.add(name)
        if self._refused is None or name not in self._refused[0].used:
            self._add(name, grad)


def _check_same_loss(second: LossOutput, first: LossOutput, refusal: str) -> None:
    """Some leaves have the gradient of the first try, and the rest get that of the second."""
    pairs = (first.loss, second.loss), (first.weight, second.weight)
    if not all(np.isclose(float(a), float(b), rtol=1e-3, equal_nan=True) for a, b in pairs):
        raise RuntimeError(
            "torch.func refused this step half-way through backward, and the loss function gave "
            f'another loss when it was repeated. Pass autodiff="autograd". The refusal: {refusal}'
        )


def _check_no_bypass(storage: Storage, loss: Tensor) -> None:
    """Finds what `OwnCopies` cannot: a tensor computed from a parameter before the step."""
    reached = {id(leaf): leaf for leaf in autodiff.leaves_behind(loss)}
    originals = storage.model.slots.originals.items()
    own = [name for name, param in originals if reached.pop(id(param()), None) is not None]
    if foreign := [tuple(p.shape) for p in reached.values() if type(p) is nn.Parameter]:
        logger.warning(
            "The loss uses parameters that are in no State and will not train, of the shapes %s. "
            "Add them to the model before fs.init, or call requires_grad_(False) on them.",
            listing(foreign, 3),
        )
    if stale := [name for name in own if name in storage.group_of]:
        raise stale_error(listing(stale))
