"""Running a model's inner modules without the tracer, which costs host time for each torch call.

A model spends nearly all its calls in modules that turn rows into rows. One that has done so while
it was watched runs unwatched from then on, for as long as it is called in the same way.

This is the only use of torch's private stack of function modes.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch._C import (
    _get_function_stack_at,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)

from funcshard.module.blocks import find_blocks
from funcshard.runtime.interrupts import interruptible
from funcshard.weighing.tracer import Tracer


class Spared:
    """What is known of one model's modules, from its children down to its repeated blocks."""

    def __init__(self, model: nn.Module) -> None:
        inner = {
            id(m)
            for block in find_blocks(model).values()
            for m in block.modules()
            if m is not block
        }
        self._paths = {
            module: f"{path}."
            for path, module in model.named_modules()
            if path and id(module) not in inner and _is_worth_sparing(module)
        }
        self._quiet_calls: dict[nn.Module, set[tuple]] = {}
        self._chosen: list[nn.Module] | None = None
        self._forwards: dict[nn.Module, partial] = {}

    def modules(self) -> list[nn.Module]:
        """The outermost that are known to be quiet, and all that are not known yet."""
        if self._chosen is None:
            quiet = [self._paths[module] for module in self._quiet_calls]
            self._chosen = [
                module
                for module, path in self._paths.items()
                if not any(path != outer and path.startswith(outer) for outer in quiet)
            ]
        return self._chosen

    def forward(self, module: nn.Module, forward: Callable, is_compiled: bool) -> Callable:
        """Each is made once, since Dynamo would compile a model again for a new one."""
        made = self._forwards.get(module)
        if made is None or made.args[2] != forward:
            made = partial(_run, self, module, forward, is_compiled)
            self._forwards[module] = update_wrapper(made, forward, updated=())  # type: ignore[assignment]
        return made

    def is_quiet(self, module: nn.Module, call: tuple) -> bool:
        return call in self._quiet_calls.get(module, ())

    def learn(self, module: nn.Module, call: tuple, is_quiet: bool) -> None:
        if module in self._paths and is_quiet:
            self._quiet_calls.setdefault(module, set()).add(call)
        elif module in self._paths:
            del self._paths[module]
            self._quiet_calls.pop(module, None)
        self._chosen = None


def _is_worth_sparing(module: nn.Module) -> bool:
    """Most of torch's own layers make one call, and its containers are not called."""
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return True
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return not owner.__module__.startswith("torch.")


def _run(
    spared: Spared,
    module: nn.Module,
    forward: Callable,
    is_compiled: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return forward(*args, **kwargs)
    depth = _len_torch_function_stack()
    if not (depth and isinstance(tracer := _get_function_stack_at(depth - 1), Tracer)):
        return interruptible(forward, *args, **kwargs)
    # A model computes a loss if it is given labels, or only in training.
    call = module.training, len(args), *(key for key, value in kwargs.items() if value is not None)
    if not (is_compiled or spared.is_quiet(module, call)):
        result, is_quiet = tracer.watch(forward, args, kwargs)
        spared.learn(module, call, is_quiet)
        return result
    _pop_torch_function_stack()
    try:
        result = interruptible(forward, *args, **kwargs)
    finally:
        _push_on_torch_function_stack(tracer)
    if not tracer.note_unwatched(args, kwargs, result):
        spared.learn(module, call, is_quiet=False)
    return result
