"""Choosing how a loss function is differentiated, and remembering what has refused it."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

from torch import Tensor, nn

from funcshard.distributed.world import rank
from funcshard.module.compiler import Compiler, RegionalCompiler
from funcshard.module.graph import leaves_behind
from funcshard.module.remat import heeds_switch, is_switched_on, warn_of_idle_switch
from funcshard.module.tracked import InModule
from funcshard.runtime.interrupts import held
from funcshard.runtime.messages import check_choice, check_flag, listing
from funcshard.state.storage import Storage
from funcshard.step.grad import Vjp, with_autograd, with_func
from funcshard.step.inputs import Inputs, LossFn, check_can_capture, check_can_step

logger = logging.getLogger("funcshard")


class Engine:
    """That of one step function."""

    def __init__(
        self, loss_fn: LossFn, autodiff: str, compile: bool, capture: bool = False
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"The loss function must be callable, not a {type(loss_fn).__name__}.")
        check_choice("autodiff", autodiff, ("auto", "func", "autograd"))
        check_flag("compile", compile)
        self.loss_fn, self.autodiff, self.captures = loss_fn, autodiff, capture
        self._compiler = Compiler() if compile else None
        self._regional = RegionalCompiler(self._compiler) if self._compiler else None
        self._has_run = False

    def check(self, storages: list[Storage]) -> None:
        check_can_step(storages[0])
        if self.captures:
            check_can_capture(storages)
        if self.autodiff == "func" and _needs_autograd(storages):
            raise ValueError(
                "torch.func cannot differentiate through shard='params' or remat, which memory= "
                "and offload='weights' use too, or context_parallel. "
                "Use autodiff='auto' or 'autograd'."
            )

    def choose(
        self, inputs: Inputs, refusal: str | None
    ) -> tuple[str, Vjp, RegionalCompiler | None]:
        """The engine's name, the engine, and what compiles the blocks for it."""
        tries = self.autodiff == "auto" and not refusal and self._may_try_func(inputs)
        if tries or self.autodiff == "func":
            return "func", self._full_graph or with_func, None
        return "autograd", with_autograd, None if inputs.is_trial else self._regional

    def give_up_func(self, reason: str) -> None:
        if self.autodiff == "auto" and rank() == 0:
            change = "is compiled in parts" if self._compiler else "uses autograd"
            instead = "one torch.func graph" if self._compiler else "torch.func"
            logger.warning("This step %s in place of %s: %s", change, instead, reason)
        self.autodiff = "autograd"

    def check_first_loss(self, inputs: Inputs, loss: Tensor) -> None:
        """Refuse parameters that would not train, and warn of settings that have no effect."""
        if self._has_run or inputs.is_trial:
            return
        storage = inputs.storage
        if foreign := [tuple(p.shape) for p in leaves_behind(loss) if _is_foreign(p)]:
            raise ValueError(
                "The loss uses parameters that are in no State, so they would not train. Their "
                f"shapes are {listing(foreign, 3)}. Add them to the model before fs.init, or call "
                "requires_grad_(False) on them."
            )
        self._has_run = True
        if self._compiler and not self._compiler.graphs:
            logger.warning("compile=True found nothing in this step that Dynamo could trace.")
        if rank() == 0 and not (storage.model.recomputed or inputs.recomputed):
            warn_of_idle_switch(storage.model.slots.model, storage.names)

    @cached_property
    def _full_graph(self) -> Vjp | None:
        if self._compiler is None:
            return None
        with held():  # This loads Dynamo, which is slow, and broken for good if it is cut short.
            from funcshard.step import full_graph

        return full_graph.FullGraph(self._compiler)

    def _may_try_func(self, inputs: Inputs) -> bool:
        storages = inputs.arguments.storages
        # The quantising libraries' autograd functions are not written for it.
        if _needs_autograd(storages) or any(each.model.slots.quantised for each in storages):
            return False
        modules = list(chain.from_iterable(each.model.slots.modules for each in storages))
        # Even in eval mode, transformers' switch leaves a hook that it refuses.
        if any(map(is_switched_on, modules)):
            if any(map(heeds_switch, modules)):
                self.give_up_func("activation checkpointing is on")
            return False
        return isinstance(inputs.split.parts, Sequence)  # A loader could not give them again.


def _is_foreign(leaf: Tensor) -> bool:
    return isinstance(leaf, nn.Parameter) and not isinstance(leaf, InModule)


def _needs_autograd(storages: list[Storage]) -> bool:
    return bool(storages[0].model.context) or any(
        s.config.shards_weights or s.config.budget or s.model.recomputed for s in storages
    )
