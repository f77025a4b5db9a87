"""Forward and backward over a rank's microbatches, with an engine that accepts the loss."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, cached_property
from itertools import chain
from typing import Any

import torch

from funcshard.distributed.world import rank
from funcshard.module import autodiff
from funcshard.module.compiler import Compiler, RegionalCompiler
from funcshard.module.remat import heeds_switch, warn_of_idle_switch
from funcshard.runtime import stages
from funcshard.runtime.interrupts import guard_new_handlers, held
from funcshard.runtime.messages import check_choice, check_flag, digest
from funcshard.state.storage import Storage
from funcshard.step.agreement import check_ranks_agree
from funcshard.step.backward import Backward, FullGraph
from funcshard.step.buffers import announce_buffers
from funcshard.step.call import Call, calling
from funcshard.step.collectives import Refused, refusing_collectives
from funcshard.step.effects import agree_on_effects, announce_effects
from funcshard.step.inputs import Inputs, LossFn
from funcshard.step.microbatches import Loop
from funcshard.step.patience import for_a_step
from funcshard.step.reduce import Reducer
from funcshard.step.totals import announce_columns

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

    def check(self, storages: list[Storage]) -> None:
        check_can_step(storages[0])
        if self._engine == "func" and _needs_autograd(storages):
            raise ValueError(
                "torch.func cannot differentiate through shard='params' or remat. "
                "Use autodiff='auto' or 'autograd'."
            )

    def __call__(self, inputs: Inputs, settings: Callable[[], dict[str, Any]] = dict) -> Backward:
        """The meeting that ends the last microbatch carries all that the ranks have to agree on
        before an update, and also compares their `settings`.

        A rank on which `torch.func` refuses goes on with autograd, and tells the others then. It
        cannot meet them first, since they may be waiting for it in a collective of the user's.
        """
        storage, storages = inputs.storage, inputs.arguments.storages
        engine, reason = self._first_engine(storages)
        reducer = Reducer(storage, inputs.split.size, storage.loss_scale)
        backward = Backward(inputs, reducer, engine, self._full_graph if engine == "func" else None)
        settings = cache(settings)

        def run(batch: Any, examples: int) -> None:
            nonlocal reason
            reason = self._run(backward, call, (batch, examples)) or reason

        def announce() -> list[Any]:
            reducer.end()
            columns = announce_columns(storage, backward.outputs)
            buffers, effects = announce_buffers(storage, backward.buffers), announce_effects(call)
            mine = [backward.engine, reason, effects, columns, buffers, digest(settings())]
            guard_new_handlers()
            return mine

        reduces_each = storage.config.shard != "optimizer" and storage.shard_group.size > 1
        context = calling(self._loss_fn, inputs.arguments, compiler=self._regional)
        with context as call, reducer.serving():
            loop = Loop(inputs, storage.schedules, meet_after_each=reduces_each)
            with loop.following(), for_a_step(storages):
                everyone = zip(*loop.run(run, announce), strict=True)
            stages.begin("reduce")
        engines, reasons, effects, backward.columns, backward.all_buffers, digests = everyone
        backward.effects, backward.schedule = agree_on_effects(call, effects), loop.schedule.text
        check_ranks_agree(storage.coordinator, settings(), digests)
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

    def _run(self, backward: Backward, call: Call, microbatch: tuple[Any, int]) -> str | None:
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
        if _needs_autograd(storages):
            return "autograd", None
        if self._engine == "auto" and any(each.model.slots.quantised for each in storages):
            return "autograd", None  # The libraries' autograd functions are not written for it.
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
    if storage.bound_weights:
        raise RuntimeError(
            "This state is inside fs.bind, which holds its module in eval mode. "
            "Step it after the `with` block."
        )


def _needs_autograd(storages: list[Storage]) -> bool:
    return any(each.config.shard == "params" or each.model.recomputed for each in storages)


def _out_of_memory(error: BaseException) -> bool:
    """The CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
