"""Running a module's own code for `state_dict` and `load_state_dict`, around a checkpoint.

Weights are stored as they are, whatever that code makes of them. What else it stores is kept too,
and what else it does on loading is done, once the module has the loaded weights.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from funcshard.module.slots import as_parameters
from funcshard.ops import foreach
from funcshard.state.state import State, opened, storage_of
from funcshard.state.storage import Storage
from funcshard.weights import extra_state
from funcshard.weights.custom_io import LOADING, SAVING, Side, custom_code
from funcshard.weights.names import join, unwrap, without_wrappers

KEY = "_state_dict"
"""The entries are stored like the extra state of this name."""

Entries = Mapping[str, Mapping[str, Any]]
"""By module, what its `state_dict` has beside weights, buffers and extra state."""


def owners(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that may have such code. A hook could be on any, so it counts here."""
    names = [(name, side) for side in (SAVING, LOADING) for name in custom_code(module, side)]
    if not all(_is_a_childs(module, name, side) for name, side in names):
        yield path, module
    elif names:
        for name, child in module.named_children():
            yield from owners(child, join(path, name))


def _is_a_childs(module: nn.Module, function: str, side: Side) -> bool:
    kind, _, method = function.rpartition(".")
    inner = {base.__qualname__ for each in module.modules() for base in type(each).__mro__}
    return method in side.methods and kind in inner - {b.__qualname__ for b in type(module).__mro__}


def entries_of(storage: Storage) -> Entries:
    """All ranks must call this."""
    slots = storage.model.slots
    if not custom_code(model := unwrap(slots.model), SAVING):
        return {}

    def entries() -> Entries:
        with without_wrappers(model):
            return {path: each for path, module in owners(model) if (each := _additions(module))}

    # With blank weights, whatever is computed from them is blank too, and so is left out.
    blanks = {
        name: torch.empty(spec.shape, dtype=spec.frozen, device="meta")
        for name, spec in storage.model.leaves.items()
        if name in slots.parameter_set and name not in slots.parts
    }
    try:
        with slots.borrowed():
            slots.put(as_parameters(blanks) | foreach.clone(storage.buffers))
            return entries()
    except RuntimeError:  # That code needs their values.
        return entries()


def _additions(module: nn.Module) -> dict[str, Any]:
    held = dict(module.named_parameters(remove_duplicate=False))
    names = {*held, *dict(module.named_buffers(remove_duplicate=False))}
    return {
        key: value
        for key, value in module.state_dict().items()
        if not (_belongs(key, names) or extra_state.is_key(key))
        and not (isinstance(value, Tensor) and value.is_meta)
    }


def _belongs(key: str, names: set[str]) -> bool:
    """A quantised weight's parts are named after it."""
    return any(prefix in names for prefix in accumulate(key.split("."), join))


def run_loading_code(state: State, entries: Entries) -> None:
    """Have each such module load its own `state_dict`, with `entries`. All ranks must call this."""
    storage = storage_of(state)
    if not (custom_code(model := unwrap(storage.model.slots.model), LOADING) or entries):
        return
    altered = storage.altered()
    with without_wrappers(model):
        for path, module in owners(model):
            _reload(storage, module, entries.get(path, {}))
    with opened(state, "loading modules"):
        pass  # The state takes up the writes, which frees them.
    for edited in (storage.ledger.edited, storage.frozen.edited):
        edited &= altered  # They changed no value, so `frozen=False` still leaves a base out.


def _reload(storage: Storage, module: nn.Module, added: Mapping[str, Any]) -> None:
    slots, params = storage.model.slots, dict(module.named_parameters(remove_duplicate=False))
    packed = {id(slots.read(name)) for name in slots.quantised}
    skipped = {name for name, param in params.items() if id(param) in packed}
    given = module.state_dict()  # It is changed in place, to keep its versions.
    for key in list(given):
        value = given.pop(key)
        if not _belongs(key, skipped):
            given[key] = _copy(value)
    given.update(added)
    weights = [(param, _copy(param)) for param in module.parameters() if id(param) not in packed]
    with storage.shard_group.world.collective_call("loading a module", storage.config.timeout):
        pass  # No rank writes while another reads.
    try:
        module.load_state_dict(given, strict=False)
    except Exception as error:
        if added:
            raise
        message = "%s cannot load its own state_dict (%r), so it only gets its tensors."
        storage.model.warn_once(message, type(module).__name__, error)
    finally:
        with torch.no_grad():  # That code may convert the weights of other files as it loads.
            for param, value in weights:
                param.copy_(value)


def _copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
