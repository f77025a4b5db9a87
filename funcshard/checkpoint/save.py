"""`fs.save`."""

import dataclasses
import json
import logging
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from funcshard.checkpoint.background import Saving, wait_for_save
from funcshard.checkpoint.folder import Draft, Shard
from funcshard.checkpoint.lineage import lineage_of
from funcshard.checkpoint.local import fingerprints, replicated, trained_shards, weight_shard
from funcshard.checkpoint.modules import encoded_extra_state, other_keys
from funcshard.checkpoint.objects import plan_object
from funcshard.checkpoint.param_groups import saved_groups
from funcshard.checkpoint.parts import Parts, blaming, opened_parts
from funcshard.distributed.world import check_not_rehearsing
from funcshard.formats.manifest import Manifest, Omitted, SavedObject, SavedState, Trained
from funcshard.module.precision import templates
from funcshard.module.select import Selector, as_predicate, select, unmatched
from funcshard.optim.ema import exponents_of
from funcshard.runtime.interrupts import being_handled
from funcshard.runtime.messages import check_flag, listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state.state import State
from funcshard.state.storage import Storage
from funcshard.weights.files import PathLike, as_path

logger = logging.getLogger("funcshard")

_DIFFERENT = (
    "The ranks would save different things. Give all the same `frozen` and `background`, and "
    "buffers of the same shapes."
)
_MID_LOOP = (
    "A signal led to this save, so %s may be a step ahead of the states or behind them, and will "
    "not load in one call with them. Have the handler set a flag, and save at the end of the "
    "loop's body."
)


@filtered
def save(
    state: State | Mapping[str, Any],
    path: PathLike,
    *,
    metadata: Mapping[str, Any] | None = None,
    frozen: bool | Selector = True,
    background: bool = False,
) -> Saving:
    """Write `state` to the folder `path`, on a file system that the ranks share.

    All ranks must call this. A checkpoint that is there stays whole until the new one is, and
    other files in the folder are left alone. What modules return from `get_extra_state` is saved
    too, as rank 0 has it.

    Args:
        state: A `State`, or a dict of parts that are committed as one: states, and objects with
            `state_dict` and `load_state_dict`. An object that differs by rank is kept by rank.
        metadata: Anything of your own that is JSON. Rank 0's is kept, for `fs.read_metadata`.
        frozen: Which frozen leaves to store: all, none or a selector. Those that have changed since
            `fs.init` always are. The others leave a checksum, and `fs.load` takes them from `like`.
        background: Copy this rank's part to host memory, and return while a thread writes it.
            A failure is raised by the result's `wait()` or the next save or load, or else at exit.
    """
    return save_to(state, lambda *_: as_path(path), metadata, frozen, background)


def save_to(
    state: State | Mapping[str, Any],
    choose_folder: Callable[[Parts, bool], Path],
    metadata: Mapping[str, Any] | None,
    frozen: bool | Selector,
    background: bool,
    afterwards: Callable[[Path, Manifest], None] = lambda *_: None,
) -> Saving:
    """`choose_folder` runs on all ranks, and is told whether the checkpoint is an interrupted one.

    `afterwards` runs on rank 0, on success.
    """
    check_not_rehearsing("save")
    begun, in_handler = None, being_handled() is not None
    try:
        with opened_parts(state, "save") as parts:
            world, coordinator = parts.world, parts.world.coordinator
            check_flag("background", background)
            wait_for_save()
            mixed = bool(parts.objects and parts.storages)
            interrupted = mixed and any(coordinator.exchange(in_handler))
            folder = choose_folder(parts, interrupted)
            frozen = checked_frozen(parts, frozen)
            if interrupted and world.rank == 0:
                logger.warning(_MID_LOOP, listing(map(repr, parts.objects), 3))
            manifest, shards = _plan_all(parts, metadata, frozen, background)
            manifest = dataclasses.replace(manifest, interrupted=interrupted)
            for storage in parts.storages.values():
                lineage_of(storage).checkpoints.add(manifest.id)
            draft = Draft(folder, manifest)
            saving = Saving(world, parts.timeout, draft)

            def commit() -> None:
                draft.commit()
                afterwards(folder, manifest)

            if world.rank == 0:
                begun = draft
                draft.begin()
            coordinator.exchange()
            draft.join(shards)
            if background:
                shards = [_snapshot(shard) for shard in shards]
                with coordinator.lockstep():
                    saving._start(shards, commit)
                    begun = None
            else:
                draft.write(shards)
                coordinator.exchange()
                if world.rank == 0:
                    commit()
    except BaseException:
        if begun:  # The collective call is over, so no rank is still writing.
            begun.discard()
        raise
    return saving


def _snapshot(shard: Shard) -> Shard:
    return shard._replace(tensors={k: t.to("cpu", copy=True) for k, t in shard.tensors.items()})


def _plan_all(
    parts: Parts, metadata: object, frozen: bool | Selector, background: bool
) -> tuple[Manifest, list[Shard]]:
    """What the checkpoint holds, and the files that this rank writes."""
    world, metadata = parts.world, _as_json(metadata)
    world.coordinator.agree(background, _DIFFERENT)
    identity, first = world.coordinator.exchange(secrets.token_hex(8))[0], 0
    saved: dict[str, SavedState | SavedObject] = {}
    shards: list[Shard] = []
    for name, storage in parts.storages.items():
        with blaming(name, parts.named):
            saved[name], tensors = _plan(storage, frozen, identity, first)
        if 0 in storage.shard_group.ranks:  # Replicas hold the same.
            shards.append(Shard(saved[name], storage.shard_group.index, tensors))
        first += saved[name].shards
    for name, part in parts.objects.items():
        with blaming(name):
            saved[name], mine = plan_object(name, part, world, identity, first)
        shards += mine
        first += saved[name].shards
    return Manifest(identity, world.size, metadata, saved, parts.named), shards


def _plan(
    storage: Storage, frozen: bool | Selector, identity: str, first: int
) -> tuple[SavedState, dict[str, Tensor]]:
    """What the checkpoint holds of a state, and the views that make up this rank's shard."""
    specs, shard_group, coordinator = storage.model.leaves, storage.shard_group, storage.coordinator
    kept = _chosen_frozen(storage, frozen) | storage.altered()
    local = trained_shards(storage)
    local |= {
        f"frozen/{name}": weight_shard(storage, name)
        for name in storage.frozen.tree
        if name in kept
    }
    local |= {f"buffers/{name}": replicated(buffer) for name, buffer in storage.buffers.items()}
    coordinator.agree({key: shard.entry for key, shard in local.items()}, _DIFFERENT)
    # Extra state may differ by rank. Rank 0 writes both the manifest and shard 0, so its is kept.
    local |= {key: replicated(data) for key, data in encoded_extra_state(storage).items()}
    entries = {key: shard.entry for key, shard in local.items()}
    crcs = fingerprints(storage, [name for name in storage.frozen.tree if name not in kept])
    saved = SavedState(
        id=identity,
        first=first,
        shards=shard_group.size,
        progress=storage.resolve().progress,
        trained={name: _trained(storage, name) for name in storage.names},
        omitted={n: Omitted(specs[n].frozen, specs[n].shape, crc) for n, crc in crcs.items()},
        tensors=entries,
        param_groups=saved_groups(storage),
        exponents=exponents_of(storage.config.averages),
        keys=other_keys(storage.model.slots),
        late=tuple(sorted(storage.buffers.keys() - storage.model.slots.buffer_names)),
    )
    mine = (key for key, entry in entries.items() if entry.piece(shard_group.index)[1].numel())
    return saved, {key: local[key].tensor for key in mine}


def checked_frozen(parts: Parts, frozen: bool | Selector) -> bool | Selector:
    """`frozen` for each of the states. A glob must match in one of them, and need not in all."""
    if isinstance(frozen, bool):
        return frozen
    models, matches = [storage.model for storage in parts.storages.values()], as_predicate(frozen)
    names = [alias for m in models for name in m.leaves for alias in m.slots.aliases[name]]
    if complaints := unmatched(frozen, names):
        raise ValueError(complaints[0])
    return matches


def _chosen_frozen(storage: Storage, frozen: bool | Selector) -> set[str]:
    if isinstance(frozen, bool):
        return set(storage.frozen.tree if frozen else ())
    return set(select(frozen, templates(storage.model.leaves), storage.model.slots.aliases))


def _trained(storage: Storage, name: str) -> Trained:
    group = storage.group_of[name]
    count = int(storage.resolve().counts[storage.number_of[name]])
    return Trained(group.rules[name].name, [*group.moments, *group.extras[name]], count)


def _as_json(metadata: object) -> dict[str, Any]:
    """A copy as `read_metadata` will return it."""
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    try:
        return json.loads(json.dumps(dict(metadata or {})))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(
            f"metadata must be JSON ({error}). Turn tensors and numpy values into numbers with "
            "`.tolist()`, and paths into `str`."
        ) from error
