"""Having a module and its torch optimizer show a state, and noting what the user does to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from funcshard.distributed.reads import CACHE_BYTES, Readable
from funcshard.module import bind
from funcshard.module.live import link_of
from funcshard.module.slots import Attributes, Slots, Tree
from funcshard.module.tracked import is_same_view
from funcshard.state.edits import local_memory
from funcshard.state.leaves import Leaves, Place
from funcshard.state.storage import Storage
from funcshard.state.torch_state import show_optimizer_state

_shown: WeakKeyDictionary[nn.Module, ref[Leaves]] = WeakKeyDictionary()
"""Whose buffers each module holds. Two states' models may have a module in common."""


def show(storage: Storage) -> None:
    """All ranks call this in lockstep, after an `fs.init`, an update or a load."""
    if storage.model.follows:
        _show(storage)


def _show(storage: Storage) -> None:
    if storage.leaves is None:
        storage.leaves = _leaves_of(storage)
    storage.leaves.arrivals = storage.full_weights.arrivals
    show_optimizer_state(storage)
    bind.when_unbound(storage.model.slots, partial(_show_in_module, storage, storage.leaves))


def _show_in_module(storage: Storage, leaves: Leaves) -> None:
    model = storage.model
    model.parameters.show(leaves)
    model.buffers.put(storage.buffers)
    model.attributes.put(storage.attributes)
    if not holds_buffers_of(storage):
        model.buffers.move_constants(leaves.device)
        hide(model.slots)
        _shown.update(dict.fromkeys(model.slots.modules, ref(leaves)))
        leaves.lost_buffers = False


@contextmanager
def unfollowed(storage: Storage) -> Iterator[None]:
    """In this block, the module and the optimizer stay as they are, whichever state is updated."""
    storage.model.follows = False
    try:
        yield
    finally:
        storage.model.follows = True


def show_again(storage: Storage) -> None:
    """After some of its leaves have moved to other memory."""
    was_shown, storage.leaves = is_shown(storage), None
    if was_shown:
        _show(storage)


def set_buffers(
    storage: Storage, buffers: Tree, attributes: Attributes, may_differ: bool = False
) -> None:
    """Between two of a trainer's microbatches. Their forms `may_differ` from the other ranks'."""
    forms = [
        {n: (b.shape, b.dtype) for n, b in each.items()} for each in (buffers, storage.buffers)
    ]
    storage.has_new_buffers |= may_differ and forms[0] != forms[1]
    storage.set_buffers(
        {n: b.clone() if b.is_inference() else b for n, b in buffers.items()}, attributes
    )
    if holds_buffers_of(storage) and not bind.is_bound(storage.model.slots):
        storage.model.buffers.put(storage.buffers)
        storage.model.attributes.put(attributes)


def hide(slots: Slots) -> None:
    """The module no longer shows the state that it has shown, nor do the modules in it."""
    owners = set(slots.buffer_owners)
    for module in slots.modules:
        if (shown := _shown.pop(module, None)) and module in owners and (leaves := shown()):
            leaves.lost_buffers = True


def is_shown(storage: Storage) -> bool:
    shown = _shown.get(storage.model.slots.model)
    return shown is not None and storage.leaves is not None and shown() is storage.leaves


def holds_buffers_of(storage: Storage) -> bool:
    return is_shown(storage) and not storage.leaves.lost_buffers  # type: ignore[union-attr]


def altered_before(slots: Slots) -> set[str]:
    """The parameters that an earlier state has trained or edited."""
    links = {name: link for name, own in slots.own.items() if (link := link_of(own))}
    altered = {leaves: leaves.altered() for leaves in {link.leaves for link in links.values()}}  # type: ignore[attr-defined]
    return {name for name, link in links.items() if link.name in altered[link.leaves]}


def note_edits(storage: Storage) -> None:
    """Find what the user has done to the module on this rank. Nothing communicates."""
    model = storage.model
    if storage.leaves is None or bind.is_bound(model.slots):
        return
    model.parameters.note_writes(storage.leaves)
    if not holds_buffers_of(storage):
        return
    if attributes := model.attributes.edits():
        merged = {path: storage.attributes.get(path, {}) | new for path, new in attributes.items()}
        storage.set_buffers(storage.buffers, storage.attributes | merged)
        model.attributes.put(storage.attributes)
        storage.has_new_buffers = True
    storage.has_new_buffers |= model.buffers.note_writes()
    if not model.buffers.are_on(storage.buffers):
        _note_buffers(storage)


def _note_buffers(storage: Storage) -> None:
    model, old = storage.model, storage.buffers
    model.buffers.adopt()
    new = {name: old[name] for name in model.slots.buffer_names}
    for name, value in model.buffers.read().items():
        if name in old and is_same_view(value, old[name]):
            new[name] = old[name]
            continue
        storage.has_new_buffers = True
        with torch.inference_mode(False):
            value = value.to(storage.shard_group.device, copy=value.is_inference())
            is_cast = (
                name in old and old[name].shape == value.shape and old[name].dtype != value.dtype
            )
            new[name] = merged(old[name], value) if is_cast else value
    storage.set_buffers(new, storage.attributes)


def merged(precise: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
    """`written` in the dtype of `precise`, whose values stay wherever they round to the same."""
    written = written.to(precise.device)
    if written.dtype == precise.dtype:
        return written
    return torch.where(precise.to(written.dtype) == written, precise, written.to(precise.dtype))


def _leaves_of(storage: Storage) -> Leaves:
    dtypes, places = storage.model.parameters.dtypes, dict[str, Place]()

    cache = 0 if storage.config.is_tight else CACHE_BYTES

    def place(name: str, local: torch.Tensor | None, shards: Readable | None) -> Place:
        shape = storage.model.leaves[name].shape
        return Place(name, torch.empty(shape, dtype=dtypes[name], device="meta"), local, shards)

    for group in storage.groups:
        in_full = group.own_master and group.is_full
        shards = Readable(storage.shard_group, group.layout, group.master, in_full, cache)
        for name in group.rules:
            has_master = group.key.master == dtypes[name] and not (group.is_split or group.offload)
            if group.is_full and group.key.compute == dtypes[name] and not has_master:
                local: torch.Tensor | None = group.full_weights[name]
            else:
                local = None if group.is_split else group.shard(name, group.master)
            places[name] = place(name, local, shards if group.is_split else None)

    flats = dict.fromkeys(storage.frozen.flat_shards.values())
    ranks = storage.shard_group
    readables = {f: Readable(ranks, f.layout, f.shards.mine, False, cache) for f in flats}
    for name, leaf in storage.frozen.tree.items():
        if (flat := storage.frozen.flat_shards.get(name)) and ranks.size > 1:
            places[name] = place(name, None, readables[flat])
        else:
            places[name] = place(name, local_memory(leaf), None)

    leaves = Leaves(places, storage.shard_group, storage.config.timeout, storage.edits.any, cache)
    leaves.altered, leaves.trainable = storage.ledger.altered, set(storage.names)
    storage.edits.listen(leaves)
    storage.frozen.edits.listen(leaves)
    return leaves
