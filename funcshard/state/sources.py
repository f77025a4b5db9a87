"""Where a new state's values come from: a file, rank 0's module, or the module's initialisers."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from funcshard.distributed.world import rank
from funcshard.module.initialise import check_nothing_left, initialise
from funcshard.module.live import link_of
from funcshard.module.quantised import FourBit
from funcshard.module.select import Selector, select
from funcshard.module.slots import Slots, Tree, alias
from funcshard.module.tracked import is_plain
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage
from funcshard.state.take_up import from_lowest_rank
from funcshard.weights import extra_state
from funcshard.weights.adapters import check_base
from funcshard.weights.custom_io import LOADING, custom_code
from funcshard.weights.files import (
    PathLike,
    Rows,
    Stored,
    incomplete_sets,
    open_weights,
    weights_file,
)
from funcshard.weights.matching import Match, loadable, match
from funcshard.weights.writing import DTYPES, same_bits

logger = logging.getLogger("funcshard")

Weights = PathLike | Sequence[PathLike]


def fill(storage: Storage, weights: Weights | None, grow: Selector | None) -> None:
    """Give every leaf and buffer of a new storage its first value."""
    slots, device = storage.model.slots, storage.shard_group.device
    own, buffers = slots.leaves(), {}
    if grow is not None and weights is None:
        raise ValueError("grow adds rows to what `weights` holds, so it needs `weights` too.")
    growing = [] if grow is None else select(grow, own, slots.aliases)
    stored = None if weights is None else _look_up(slots, weights, growing)
    found, keys = stored.found if stored else {}, extra_state.holders(slots.model)
    extra = {key: found[key].value(device) for key in keys if key in found}
    for name, value in _values(storage, own, stored):
        if name in extra:
            continue
        if name in storage.group_of:
            storage.group_of[name].place(name, value)
        elif name in own:
            mine = own[name]
            beside = isinstance(value, Tensor) and value.device == mine.device
            borrow = _may_borrow(mine) and (
                value is mine or (beside and same_bits(mine, value[...]))
            )
            storage.frozen.place(name, alias(mine) if borrow else value, borrow=borrow)
        else:
            buffer = value[...].detach()
            wanted = storage.config.precision.buffers if buffer.is_floating_point() else None
            buffers[name] = buffer.to(device, wanted, copy=True)
    if extra:
        with slots.borrowed():  # A module may keep some of its extra state in its buffers.
            slots.put(buffers)
            extra_state.put(slots.model, extra)
            buffers |= {name: b.to(device) for name, b in slots.buffers().items()}
    check_nothing_left(slots)
    storage.start(buffers, {})


def _may_borrow(own: Tensor) -> bool:
    """A frozen leaf may share a weight's memory, unless that is sharded or a state trains it."""
    link = link_of(own)
    return is_plain(type(own)) and not (link and link.name in link.leaves.trainable)  # type: ignore[attr-defined]


def _values(storage: Storage, own: Tree, weights: Match | None) -> Iterator[tuple[str, Rows]]:
    shard_group, slots = storage.shard_group, storage.model.slots
    tensors = own | slots.buffers()
    stored, unused = weights or ({}, [])
    rest = {name: tensor for name, tensor in tensors.items() if name not in stored}
    message = "The ranks found different tensors in `weights`. Give all the same files."
    storage.coordinator.agree(list(stored), message)
    # Rank 0 decides, so that the others may build their copy on the meta device.
    blank = storage.coordinator.exchange([name for name, t in rest.items() if t.is_meta])[0]
    _take_unpacked_dtypes(storage)
    if weights is not None:
        absent = [name for name in loadable(slots) if name in rest]
        absent += [key for key in extra_state.holders(slots.model) if key not in stored]
        _report_absent(storage, absent, set(blank), unused)

    yield from stored.items()
    yield from initialise(slots, blank, storage.seed)
    for name in blank:
        del rest[name]
    if shard_group.world.size == 1:
        yield from rest.items()
        return
    yield from from_lowest_rank(storage, rest if shard_group.world.rank == 0 else {})


def _take_unpacked_dtypes(storage: Storage) -> None:
    """Use rank 0's dtypes, since a layer on `meta` does not know what it was quantised from."""
    if weights := [w for w in storage.model.slots.quantised.values() if isinstance(w, FourBit)]:
        names = [str(weight.settings.dtype).removeprefix("torch.") for weight in weights]
        for weight, name in zip(weights, storage.coordinator.exchange(names)[0], strict=True):
            weight.settings.dtype = DTYPES[name]


def _look_up(slots: Slots, weights: Weights, grow: list[str]) -> Match:
    """Where several files hold a tensor, the last one wins."""
    paths: Sequence[Any] = weights if isinstance(weights, list | tuple) else [weights]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            "weights takes the path of a safetensors file or folder, or a list of paths. Load "
            "tensors that are in memory with model.load_state_dict(tensors, assign=True)."
        )
    if (skipped := custom_code(slots.model, LOADING)) and rank() == 0:
        logger.warning(
            "fs.init(weights=...) takes tensors as they are stored, and does not run %s. If that "
            "code converts or sets anything, call model.load_state_dict before fs.init instead.",
            listing(skipped, 3),
        )
    files = list(map(weights_file, paths))
    matches = [match(slots, open_weights(file), grow) for file in files]
    for shards in incomplete_sets(files):
        held = {n for each in matches for n, entry in each.found.items() if entry.file in shards}
        if absent := [n for n in loadable(slots) if n not in held and ".lora_" not in n]:
            raise ValueError(
                f"{min(shards)} is one shard of several, and {listing(absent, 3)} must be in the "
                "others. Give `weights` the folder that has all of them and their index."
            )
    dropped = [block for each in matches for block in each.dropped_blocks()]
    if dropped and rank() == 0:
        logger.warning("The model has no place for these blocks of `weights`: %s", listing(dropped))
    found = {name: entry for each in matches for name, entry in each.found.items()}
    check_base(slots, found)
    return Match(found, [entry for each in matches for entry in each.unused])


def _report_absent(
    storage: Storage, absent: list[str], blank: set[str], unused: list[Stored]
) -> None:
    spare = f" It holds these, unused: {listing(entry.key for entry in unused)}." if unused else ""
    # peft keeps a frozen original beside the copy of a new head that it trains.
    frozen = (name for name in storage.frozen.tree if ".original_module." not in name)
    if lost := sorted(blank.intersection(absent, frozen)):
        raise ValueError(
            f"`weights` lacks these frozen leaves, which would stay random for good: "
            f"{listing(lost)}.{spare} Check that it holds this model, or make them trainable."
        )
    # New adapters are expected. Their hundreds of names would hide one that is a mistake.
    odd = [name for name in absent if ".lora_" not in name]
    if odd and rank() == 0:
        logger.warning("`weights` lacks these, so they start fresh: %s.%s", listing(odd), spare)
