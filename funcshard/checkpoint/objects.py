"""The parts that are not states, such as schedulers and data loaders.

An object's `state_dict` is one row of bytes. It is stored once if all ranks have the same, and
otherwise each rank writes its own row, padded to the longest.
"""

import hashlib
import logging
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from funcshard.checkpoint import loaders
from funcshard.checkpoint.folder import Shard
from funcshard.checkpoint.parts import Parts
from funcshard.distributed.world import World
from funcshard.formats.bounded import parsing
from funcshard.formats.manifest import STATE_DICT, Manifest, SavedObject
from funcshard.formats.shards import PartReader
from funcshard.formats.values import decode, encode_all

logger = logging.getLogger("funcshard")


def plan_object(
    name: str, part: Any, world: World, identity: str, first: int
) -> tuple[SavedObject, list[Shard]]:
    """What the manifest says of `part`, and the file that this rank writes, if any."""
    data = _encoded(name, part.state_dict())
    mine = [len(data), hashlib.sha256(data).hexdigest(), loaders.splits_by_rank(part)]
    sizes, digests, splits = zip(*world.coordinator.exchange(mine), strict=True)
    shards = world.size if len(set(digests)) > 1 or any(splits) else 1
    kind, examples = type(part).__name__, loaders.examples(part)
    saved = SavedObject.of(kind, shards, max(sizes), examples, identity, first)
    if world.rank >= shards:
        return saved, []
    data += bytes(max(sizes) - len(data))
    row = torch.frombuffer(data, dtype=torch.uint8).view(1, -1)
    return saved, [Shard(saved, world.rank, {STATE_DICT: row})]


def _encoded(name: str, state_dict: Any) -> bytearray:
    # A module's `state_dict` has the versions of its layers in an attribute, and loads by them.
    where, versions = f"parts[{name!r}].state_dict()", getattr(state_dict, "_metadata", None)
    return encode_all({where: state_dict, f"{where}._metadata": versions})


def read_objects(folder: Path, manifest: Manifest, parts: Parts) -> dict[str, Any]:
    """Each object's `state_dict`. All ranks must call this."""
    if not parts.objects:
        return {}
    devices = (storage.shard_group.device for storage in parts.storages.values())
    device = next(devices, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    state_dicts = {}
    for name, part in parts.objects.items():
        saved = manifest.parts[name]
        assert isinstance(saved, SavedObject)
        data = _read(folder, name, saved, manifest.ranks, part, parts.world)
        with parsing(f"The part {name!r} of {folder} is damaged"):
            state_dicts[name], versions = decode(data, device)
        if versions is not None and type(state_dicts[name]) is OrderedDict:
            state_dicts[name]._metadata = versions
    parts.world.coordinator.exchange()  # No rank changes anything before all have read theirs.
    return state_dicts


def _read(
    folder: Path, name: str, saved: SavedObject, ranks: int, part: Any, world: World
) -> bytes:
    """This rank's row. `ranks` is the world size of the save."""
    if ranks != world.size:
        _check_portable(folder, name, saved, ranks, part, world)
    if saved.kind != type(part).__name__ and world.rank == 0:
        message = "The part %r of %s was saved from a %s, and is loaded into a %s."
        logger.warning(message, name, folder, saved.kind, type(part).__name__)
    if world.rank == 0 and (cause := loaders.why_reshuffled(part)):
        message = (
            "The part %r will shuffle otherwise than in an unbroken run, since %s. Give it "
            "torchdata.stateful_dataloader.sampler.RandomSampler, with a generator of its own."
        )
        logger.warning(message, name, cause)
    reader, row = PartReader(folder, saved), world.rank if saved.shards > 1 else 0
    reader.check_files(range(row, row + 1))
    data = torch.empty(saved.tensors[STATE_DICT].row_bytes, dtype=torch.uint8, device="cpu")
    return reader.read(STATE_DICT, row, data).numpy().tobytes()


def _check_portable(
    folder: Path, name: str, saved: SavedObject, ranks: int, part: Any, world: World
) -> None:
    """Refuse an object that depends on the world size, and warn of a loader that may.

    Having been equal on all ranks proves little. Ranks that each read their own data often have
    equal positions in it, and a save on one rank has nothing to compare.
    """
    cause = None
    if saved.shards > 1:
        cause = "each rank has its own"
    elif loaders.splits_by_rank(part):
        cause = "its sampler divides the data among the ranks"
    elif saved.examples not in (None, examples := loaders.examples(part)):
        cause = f"its dataset had {saved.examples} examples, and now has {examples}"
    elif _differs_by_rank(name, part, world):
        cause = "it differs by rank now, and only one was saved"
    if cause:
        raise ValueError(
            f"The part {name!r} of {folder} was saved at world size {ranks}, and cannot be loaded "
            f"at {world.size}: {cause}. Leave {name!r} out of the dict to load the rest, or run "
            f"at world size {ranks}."
        )
    if loaders.reads_data(part) and world.rank == 0:
        message = (
            "The part %r of %s was saved at world size %d, and is loaded at %d. Its position is "
            "right only if every rank reads the same global batches, as then."
        )
        logger.warning(message, name, folder, ranks, world.size)


def _differs_by_rank(name: str, part: Any, world: World) -> bool:
    """A new module differs only by its random weights, and asking a loader would start it."""
    exempt = isinstance(part, nn.Module) or loaders.reads_data(part)
    return len(set(world.coordinator.exchange(None if exempt else _digest(name, part)))) > 1


def _digest(name: str, part: Any) -> str | None:
    with suppress(Exception):  # An object that has never run may have no state to give.
        return hashlib.sha256(_encoded(name, part.state_dict())).hexdigest()
    return None
