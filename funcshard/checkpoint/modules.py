"""What a model's modules hold beside parameters, in a checkpoint: buffers and extra state.

Extra state stays in the module, as in plain PyTorch. Both of its methods run with a state's
tensors bound, since the module may be showing another state.
"""

import copy
import dataclasses
import logging
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from funcshard.checkpoint import custom
from funcshard.formats.bounded import parsing
from funcshard.formats.manifest import ENCODED, Omitted, SavedState, renamed
from funcshard.formats.shards import Reader
from funcshard.formats.values import decode, encode
from funcshard.formats.writing import as_bytes
from funcshard.module.slots import Slots, Tree
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage
from funcshard.step.weights import bound
from funcshard.weights import extra_state
from funcshard.weights.matching import loadable
from funcshard.weights.names import join, own_names, stored_names, unfilled_buffers

logger = logging.getLogger("funcshard")


def encoded_extra_state(storage: Storage) -> Tree:
    """As bytes, by key. All ranks must call this."""
    slots = storage.model.slots
    holders, values = extra_state.holders(slots.model), {}
    if holders:
        with bound(storage) as weights, weights.microbatch():
            values = {key: encode(module.get_extra_state(), key) for key, module in holders.items()}
    if entries := custom.entries_of(storage):
        values[custom.KEY] = encode(entries, "The module's state_dict()")
    sums = storage.coordinator.exchange([zlib.crc32(data) for data in values.values()])
    odd = [key for key, *each in zip(values, *sums, strict=False) if len(set(each)) > 1]
    if odd and storage.shard_group.world.rank == 0:
        message = "The ranks differ in %s. Rank 0's is saved, and a load gives it to all."
        logger.warning(message, listing(odd, 3))
    return {
        f"buffers/{key}{ENCODED}": torch.frombuffer(data, dtype=torch.uint8)
        for key, data in values.items()
    }


def other_keys(slots: Slots) -> dict[str, list[str]]:
    """Of tied and wrapped tensors, and of buffers that are not persistent, which have none."""
    own_name, kept = own_names(slots.model), loadable(slots)
    keys = {n: [*map(own_name, names)] * (n in kept) for n, names in slots.aliases.items()}
    return {name: each for name, each in keys.items() if each != [name]}


def with_own_scales(slots: Slots, saved: SavedState) -> SavedState:
    """Older checkpoints lack a quantised weight's scales. Treat the module's own as omitted."""
    names, omitted = {*saved.omitted, *saved.tree("frozen")}, dict(saved.omitted)
    owners = set(map(_owner, names))
    for name, weight in slots.quantised.items():
        if name in names and name not in owners and not (own := slots.read(name)).is_meta:
            for suffix, part in weight.take_apart(own).items():
                if suffix:
                    crc = zlib.crc32(as_bytes(part).cpu().numpy().data)
                    omitted[name + suffix] = Omitted(part.dtype, part.shape, crc)
    return dataclasses.replace(saved, omitted=omitted) if slots.quantised else saved


def rewrapped(slots: Slots, saved: SavedState) -> SavedState:
    """`saved` with the wrappers in its names, such as torch.compile's, that this model has."""
    names = {*saved.trained, *saved.omitted}
    names.update(saved.tree("frozen"), saved.tree("buffers"))
    wanted = [*slots.aliases, *(key + ENCODED for key in extra_state.holders(slots.model))]
    wanted += names & {custom.KEY + ENCODED}
    if names == set(wanted):
        return saved
    own_name = own_names(slots.model)
    # A wrapper and its module have the same own name. The module comes later, and so wins.
    paths = {own_name(path): path for path, _ in slots.model.named_modules(remove_duplicate=False)}
    paths |= {own_name(_owner(name)): _owner(name) for name in slots.aliases}
    known = {own_name(name): name for name in wanted}
    plain_name = stored_names(names, [*paths, *known])

    def move(path: str) -> str:
        return paths.get(plain_name(path), path)

    def rename(name: str) -> str:
        return known.get(plain_name(name)) or join(move(_owner(name)), name.rpartition(".")[2])

    if len(set(map(rename, names))) < len(names):
        return saved
    attributes = {move(path): row for path, row in saved.progress.attributes.items()}
    progress = dataclasses.replace(saved.progress, attributes=attributes)
    return dataclasses.replace(renamed(saved, rename), progress=progress)


def buffer_misfits(slots: Slots, saved: SavedState) -> tuple[list[str], list[str]]:
    """The buffers that the checkpoint lacks, and what it has that the model has no place for.

    A buffer may have any shape, and need not exist yet, since forward can replace or register it.
    """
    stored = saved.tree("buffers")
    modules = dict(slots.model.named_modules(remove_duplicate=False))
    known = {*slots.buffer_names, *unfilled_buffers(slots.model)}
    known |= {key + ENCODED for key in extra_state.holders(slots.model)}
    known |= {custom.KEY + ENCODED} if any(custom.owners(slots.model)) else set()
    known |= {name for name in saved.late if _owner(name) in modules} - slots.parameter_set
    unknown = [name.removesuffix(ENCODED) for name in stored if name not in known]
    unknown += [path for path in saved.progress.attributes if path not in modules]
    return sorted(set(slots.buffer_names) - set(stored)), unknown


def read_modules(reader: Reader, storage: Storage) -> tuple[Tree, dict[str, Any]]:
    """The buffers, and the extra state. That includes the entries of `custom`."""
    device, holders = storage.shard_group.device, extra_state.holders(storage.model.slots.model)
    buffers, extra = {}, {}
    for stored in reader.part.tree("buffers"):
        key, name = f"buffers/{stored}", stored.removesuffix(ENCODED)
        if name == stored:
            buffers[name] = reader.full(key, device)
            continue
        data = reader.full(key, torch.device("cpu")).numpy().tobytes()
        with parsing(f"{name} in {reader.folder} is damaged"):
            extra[name] = decode(data, device)
    absent = [key for key in holders if key not in extra]
    if absent and storage.shard_group.world.rank == 0:
        logger.warning("%s lacks %s, which stays as it is.", reader.folder, listing(absent, 3))
    return buffers, extra


def set_extra_state(storage: Storage, buffers: Tree, extra: Mapping[str, Any]) -> None:
    """All ranks must call this."""
    if extra:
        with bound(storage) as weights, weights.microbatch((buffers, storage.attributes)):
            extra_state.put(storage.model.slots.model, copy.deepcopy(extra))
        storage.coordinator.exchange()


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
