"""The options of `fs.init`, as a trainer's switch takes them."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from funcshard.module.precision import Precision
from funcshard.runtime.messages import check_choice, shortened
from funcshard.state.config import SHARD_LEVELS
from funcshard.state.init import init
from funcshard.state.state import State

_PLACEMENT = ["shard", "precision", "device", "transport", "mesh", "keep_gathered", "timeout"]
_PLACEMENT += ["seed", "memory", "offload"]


def may_shard_weights(options: Mapping[str, Any]) -> bool:
    """Given those of `fs.init`. Such a model may fit on no device, and forward needs all ranks."""
    is_open = options.get("memory") is not None and options.get("shard") is None
    return is_open or options.get("shard") == "params" or options.get("offload") == "weights"


def frozen_state(module: nn.Module, options: Mapping[str, Any], *more: str) -> State:
    """Of a model that runs beside the one that trains, placed by the same options of `fs.init`."""
    chosen = {name: options[name] for name in (*_PLACEMENT, *more) if name in options}
    return init(module, trainable=[], **chosen)


def check_options(owner: str, options: Mapping[str, Any], owned: Mapping[str, str]) -> None:
    """`owned` has those of `fs.init` that the trainer decides, each with how to set it."""
    known = [name for name in inspect.signature(init).parameters if name not in ("model", *owned)]
    for name in options.keys() - known:
        advice = owned.get(name, f"It takes these options of fs.init: {', '.join(known)}.")
        raise TypeError(f"{owner} has no option {name!r}. {advice}")
    # `fs.init` would say so only once the model and the data have been loaded.
    check_choice("shard", options.get("shard") or "grads", SHARD_LEVELS)


def precision_of(compute: torch.dtype, scaler: Any) -> Precision:
    """With the settings of a trainer's `GradScaler`, if it has one."""
    if scaler is None or not scaler.is_enabled():
        return Precision(compute)
    if (scaler.get_growth_factor(), scaler.get_backoff_factor()) != (2, 0.5):
        raise ValueError(
            "funcshard cannot honour this GradScaler. Leave its growth_factor at 2 and "
            "backoff_factor at 0.5."
        )
    scale, interval = scaler.get_scale(), scaler.get_growth_interval()
    return Precision(compute, loss_scale=scale, growth_interval=interval)


def subclass_of(given: Any, stock: type, ours: type, options: Mapping[str, Any]) -> Any:
    """`ours` goes right above `stock`, so a subclass's methods reach it by `super()`."""
    if not (isinstance(given, type) and issubclass(given, stock)):
        name = stock.__name__
        raise TypeError(
            f"sharded takes {stock.__module__.partition('.')[0]}.{name} or a subclass of it, not "
            f"{shortened(repr(given), 80)}. Write sharded({name})(...)."
        )
    if issubclass(given, ours):
        raise TypeError(f"{given.__name__} is sharded already. Pass the class it is from.")
    members = {"_init_options": options, "__module__": ours.__module__.rpartition(".")[0]}
    bases = (ours,) if given is stock else (given, ours)
    return types.new_class(f"Sharded{given.__name__}", bases, {}, lambda body: body.update(members))
