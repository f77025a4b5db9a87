"""`fs.to_module`: making a module a plain one again, which follows no state."""

from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from funcshard.checkpoint.export import full_leaf, leaves_of
from funcshard.module import bind
from funcshard.module.quantised import Quantised
from funcshard.module.tracked import is_same_view
from funcshard.runtime.tracebacks import filtered
from funcshard.state import live
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage


@filtered
def to_module(state: State, *, weights: str = "params", share_frozen: bool = False) -> nn.Module:
    """Put full copies of the state's `weights`, named as in `fs.bind`, and buffers into its module.

    Returns that module, a plain one that shares no memory with any state and needs no other rank,
    until a state of it is next updated or loaded. All ranks must call this, and the state stays
    valid. Each tensor gets the dtype and device that it came with, or the CPU for the meta device.

    Args:
        share_frozen: Leaves each frozen weight on the state's memory where that can be, so that a
            large base is not held twice. An edit of such a weight may then reach the state.
    """
    with opened(state, f"to_module of {weights}") as storage:
        model, slots = storage.model, storage.model.slots
        if storage.bound_weights or bind.is_bound(slots):
            raise RuntimeError("fs.bind would undo fs.to_module. Leave that block first.")
        for name, leaf in leaves_of(storage, weights).items():
            if name in slots.parameter_set and name not in slots.parts:
                shares = share_frozen and name in storage.frozen.tree
                model.parameters.release(name, partial(_copy, full_leaf(storage, leaf), shares))
        for weight in slots.quantised.values():
            _release_quantised(storage, weight, share_frozen)
        slots.put_own()
        model.buffers.put({name: _buffer(storage, name) for name in storage.buffers})
        model.attributes.put(storage.attributes)
        live.hide(slots)
    return slots.model


def _copy(value: Tensor, shares: bool, device: torch.device, dtype: torch.dtype) -> Tensor:
    return value.to(device, dtype, copy=not shares).detach()


def _buffer(storage: Storage, name: str) -> Tensor:
    """One that forward has made goes where the module's other tensors are."""
    model, buffer = storage.model, storage.buffers[name]
    if (home := model.buffers.home(name)) is None:
        owner = model.slots.model.get_submodule(name.rpartition(".")[0])
        devices = (each.device for each in chain(owner.parameters(), model.slots.own.values()))
        home = next(devices, torch.device("cpu")), buffer.dtype
    return _copy(buffer, False, *home)


def _release_quantised(storage: Storage, weight: Quantised, shares: bool) -> None:
    parameters = storage.model.parameters
    device, leaves = parameters.homes[weight.name], storage.frozen.tree
    full = {suffix: full_leaf(storage, leaves[weight.name + suffix]) for suffix in weight.suffixes}
    held = weight.take_apart(storage.model.slots.own[weight.name])
    if not (shares and all(is_same_view(held[suffix], part) for suffix, part in full.items())):
        parts = {suffix: _copy(part, False, device, part.dtype) for suffix, part in full.items()}
        parameters.put_quantised(weight.name, parts)
    parameters.forget_shown()
