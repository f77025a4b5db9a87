"""Hooks that tell an adapter when the user's own loop calls its model."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import torch
from torch import nn
from torch.jit import ScriptModule

Listener = Callable[[nn.Module, Any], Any]
"""Takes the module that is called and its arguments, and may return others."""

_DEPTH = 2
"""A loop calls a model, or its parts, such as `self.generator` or `model.vae.encoder`."""

_listeners: WeakKeyDictionary[nn.Module, WeakMethod[Listener]] = WeakKeyDictionary()
"""The hook holds nothing itself, so a copy of a module tells nobody."""


class Entries:
    def __init__(self, models: list[nn.Module], listener: Listener) -> None:
        modules = level = models
        for _ in range(_DEPTH):
            level = [child for each in level for child in each.children()]
            modules = modules + level
        self._handles = []
        for module in dict.fromkeys(modules):
            if any(True for _ in module.parameters()) and not isinstance(module, ScriptModule):
                _listeners[module] = WeakMethod(listener)
                hook = module.register_forward_pre_hook(_tell, with_kwargs=True, prepend=True)
                self._handles.append(hook)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _tell(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return None
    listener = (known := _listeners.get(module)) and known()
    return listener(module, (args, kwargs)) if listener else None
