"""Taking up what the user has changed between calls, in a state's leaves, module or optimizer.

A rank may have done so alone. All then get the values of the lowest rank that has any.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import attrgetter, getitem

import torch
from torch import Tensor

from funcshard.formats.writing import same_bits
from funcshard.module.lazy import fetched
from funcshard.module.slots import Tree
from funcshard.module.tracked import is_same_view
from funcshard.ops import foreach
from funcshard.runtime.messages import digest, listing
from funcshard.state import live, torch_state
from funcshard.state.edits import Key, describe, local_memory, spread
from funcshard.state.storage import Storage


def edits_of(storage: Storage) -> str:
    """What this rank tells the others of its edits. It is empty if there are none."""
    live.note_edits(storage)
    torch_state.note_edits(storage)
    found = storage.found_edits()
    others = _edited_leaves(storage), storage.has_new_buffers, storage.has_new_optimizer_state
    if found or any(others) or storage.plain_views.handed_out:
        return digest(sorted(found.items()))
    return ""


def needs_take_up(storage: Storage) -> bool:
    """Whether the weights that a call would bind may lack an edit that this rank has made."""
    live.note_edits(storage)
    keys = [*storage.plain_views.handed_out, *storage.edits.found()]
    return bool(_edited_leaves(storage)) or any(key[0] == "trainable" for key in keys)


def absorb(storage: Storage) -> None:
    """Write this rank's edits to its own shards, where the state's leaves show them."""
    live.note_edits(storage)
    torch_state.note_edits(storage)
    for leaves, write in ((storage.leaves, _write_weight), (storage.moments, _write_moment)):
        if leaves is None:
            continue
        for name in leaves.edits.keys() - leaves.absorbed:
            write(storage, name, leaves.edits[name])
            leaves.absorbed.add(name)
            storage.shard_group.world.reads.note_write()
        if storage.shard_group.world.size == 1:
            leaves.edits.clear()
            leaves.absorbed.clear()


def take_up(storage: Storage, edits: Sequence[str]) -> None:
    """Make all ranks' shards and weights follow. `edits` has each rank's `edits_of`."""
    if not any(edits):
        return
    storage.full_weights.wait()
    coordinator = storage.coordinator
    _take_up_module(storage)
    _take_up_optimizer(storage)

    mine = storage.found_edits()
    everyone = coordinator.exchange(list(mine.items()))
    found = [{tuple(key): count for key, count in items} for items in everyone]
    keys, uneven = sorted({key for each in found for key in each}), []
    with coordinator.lockstep():
        if storage.shard_group.mesh is None:
            keys += storage.write_back_plain_views()
        else:
            uneven = spread(storage.shard_group, {key: _leaf(storage, key) for key in keys}, found)
        storage.note_altered(key[1] for key in keys if key[0] in ("trainable", "frozen"))
        keys += storage.plain_views.handed_out
        if any(key[0] in ("trainable", "frozen") for key in keys):
            storage.refresh()
        storage.clear_edits()
    if uneven:
        raise ValueError(
            f"Some ranks edited {listing(map(describe, uneven), 3)} in place, and others did "
            "not, or less often. An edit changes only its rank's rows, so the state now holds "
            "a part of it. Make the same edits on every rank, none under `if fs.rank() == 0`."
        )


def take_weights_of_module(storage: Storage) -> None:
    """From a plain module, as `fs.to_module` leaves it. All ranks call this."""
    slots = storage.model.slots
    for name, own in slots.parameters().items():
        if name not in slots.quantised and own.shape == storage.model.leaves[name].shape:
            _write_weight(storage, name, own)
    for name, buffer in storage.model.buffers.read().items():
        if name in storage.buffers and buffer.shape == storage.buffers[name].shape:
            storage.buffers[name].copy_(buffer)
    take_up(storage, storage.coordinator.exchange(edits_of(storage)))


def _take_up_module(storage: Storage) -> None:
    if storage.shard_group.world.size == 1:
        absorb(storage)
        storage.has_new_buffers = False
        return
    edits = dict(storage.leaves.edits) if storage.leaves else {}
    # Version counters miss some writes to buffers, so those also travel with any to weights.
    has_buffers = storage.has_new_buffers or bool(edits)
    for name, value in from_lowest_rank(storage, edits):
        _write_weight(storage, name, value)
    offers = storage.coordinator.exchange(storage.attributes if has_buffers else None)
    if (source := next((r for r, each in enumerate(offers) if each is not None), None)) is not None:
        is_source = source == storage.shard_group.world.rank
        new = dict(from_lowest_rank(storage, storage.buffers if is_source else {}))
        _set_buffers(storage, new, offers[source])
        storage.model.buffers.note_writes()  # That copy is no edit of the user's.
    if storage.leaves:
        storage.leaves.edits.clear()
        storage.leaves.absorbed.clear()
    storage.has_new_buffers = False


def _set_buffers(storage: Storage, new: Tree, attributes: dict) -> None:
    """In place where that can be, since the module and the user may hold the old ones."""
    old = storage.buffers
    same = [n for n, b in new.items() if n in old and (old[n].shape, old[n].dtype) == _form(b)]
    foreach.copy_((old[name], new[name]) for name in same)
    if len(same) == len(new) == len(old) and attributes == storage.attributes:
        return
    others = {name: value.clone() for name, value in new.items() if name not in same}
    storage.set_buffers({name: others.get(name, old.get(name)) for name in new}, attributes)  # type: ignore[misc]
    if live.is_shown(storage):
        live.show(storage)


def _take_up_optimizer(storage: Storage) -> None:
    if not storage.config.torch_optimizers:
        return
    moments = storage.moments
    for name, value in from_lowest_rank(storage, dict(moments.edits) if moments else {}):
        _write_moment(storage, name, value)
    if moments:
        moments.edits.clear()
        moments.absorbed.clear()
    is_new, storage.has_new_optimizer_state = storage.has_new_optimizer_state, False
    if any(storage.coordinator.exchange(is_new)):
        progress, counts, *_ = storage.resolve()
        message = "Call the optimizer's `eval` and `train` on all ranks, or on none."
        storage.coordinator.agree(
            [kept.get("train_mode") for kept in progress.group_state], message
        )
        imported, storage.has_imported = storage.has_imported, False
        storage.coordinator.agree((imported, counts.tolist()), torch_state.UNEQUAL)


def from_lowest_rank(storage: Storage, mine: Tree) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that any rank has, from the lowest that has it. All ranks call this."""
    shard_group, coordinator, seen = storage.shard_group, storage.coordinator, set[str]()
    forms = {n: [list(t.shape), str(t.dtype).removeprefix("torch.")] for n, t in mine.items()}
    budget = storage.config.budget
    limit = min(foreach.BATCH_BYTES, budget.bytes // 32) if budget else foreach.BATCH_BYTES
    for source, offered in enumerate(coordinator.exchange(forms)):
        blanks = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (shape, dtype) in offered.items()
            if name not in seen
        }
        seen.update(blanks)
        for batch in foreach.batches(blanks, limit):
            is_source = source == shard_group.world.rank
            # A lazy tensor is read here, where the other ranks still serve.
            sent = [fetched(mine[name]) if is_source else batch[name] for name in batch]
            with coordinator.lockstep():
                flat = shard_group.broadcast(sent, source)
            parts = flat.split([blank.numel() for blank in batch.values()])
            yield from ((n, p.view(batch[n].shape)) for n, p in zip(batch, parts, strict=True))


def _write_weight(storage: Storage, name: str, value: Tensor) -> None:
    """A value that is only the leaf in another dtype, or on another device, changes nothing."""
    storage.full_weights.wait()
    if group := storage.group_of.get(name):
        key, target = ("trainable", name), group.shard(name, group.master)
        value = value[group.layout.rows(group.layout.leaves[name])]
    else:
        key, target = ("frozen", name), local_memory(storage.frozen.tree[name])
        if flat := storage.frozen.flat_shards.get(name):
            value = value[flat.layout.rows(flat.layout.leaves[name])]
    if not is_same_view(target, value):
        new = live.merged(target, value.detach())
        if key[0] == "frozen" and same_bits(target, new):
            return
        target.data.copy_(new.clone())
    storage.touch(key)


def _write_moment(storage: Storage, key: str, value: Tensor) -> None:
    name, _, entry = key.rpartition("/")
    group = storage.group_of[name]
    target = group.shard(name, group.moments[entry])
    target.copy_(live.merged(target, value[group.layout.rows(group.layout.leaves[name])]))


def _edited_leaves(storage: Storage) -> bool:
    return any(leaves and leaves.edits for leaves in (storage.leaves, storage.moments))


def _form(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.dtype


def _leaf(storage: Storage, key: Key) -> Tensor:
    field, *path = key
    name = {"trainable": "masters", "frozen": "frozen.tree"}.get(field, field)
    return reduce(getitem, path, attrgetter(name)(storage))
