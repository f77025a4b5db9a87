"""`fs.save`."""

import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from funcshard.checkpoint.background import Saving, wait_for_save
from funcshard.checkpoint.folder import Draft
from funcshard.checkpoint.local import fingerprints, replicated, trained_shards, weight_shard
from funcshard.checkpoint.manifest import Manifest, Omitted, Trained
from funcshard.checkpoint.modules import encoded_extra_state, warn_of_custom_code
from funcshard.functional.messages import check_flag
from funcshard.functional.precision import templates
from funcshard.functional.select import Selector, select
from funcshard.parallel.world import check_not_rehearsing
from funcshard.runtime.tracebacks import filtered
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage
from funcshard.weights.custom_io import SAVING
from funcshard.weights.files import PathLike, as_path


@filtered
def save(
    state: State,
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
        metadata: Anything of your own that is JSON. Rank 0's is kept, for `fs.read_metadata`.
        frozen: Which frozen leaves to store: all, none or a selector. Those that have changed since
            `fs.init` always are. The others leave a checksum, and `fs.load` takes them from `like`.
        background: Copy this rank's part to host memory, and return while a thread writes it.
            A failure is raised by the result's `wait()` or the next save or load, or else at exit.
    """
    return save_to(state, lambda: as_path(path), metadata, frozen, background)


def save_to(
    state: State,
    choose_folder: Callable[[], Path],
    metadata: Mapping[str, Any] | None,
    frozen: bool | Selector,
    background: bool,
    afterwards: Callable[[Path], None] = lambda folder: None,
) -> Saving:
    """`choose_folder` runs on all ranks, and `afterwards` on rank 0 on success."""
    check_not_rehearsing("save")
    begun = None
    try:
        with opened(state, "save") as storage:
            coordinator = storage.coordinator
            check_flag("background", background)
            wait_for_save()
            shard_group = storage.shard_group
            folder = choose_folder()
            manifest, tensors = _plan(storage, metadata, frozen, background)
            draft = Draft(folder, manifest)
            saving = Saving(shard_group.world, storage.config.timeout, draft)
            shard = shard_group.index if 0 in shard_group.ranks else None  # Replicas hold the same.

            def write() -> None:
                try:
                    if shard is not None:
                        draft.write(shard, tensors)
                finally:
                    tensors.clear()

            def commit() -> None:
                draft.commit()
                afterwards(folder)

            if shard_group.world.rank == 0:
                begun = draft
                draft.begin()
            coordinator.exchange()
            draft.join(shard)
            if background:
                tensors = {} if shard is None else _snapshot(tensors)
                with coordinator.lockstep():
                    saving._start(write, commit)
                    begun = None
            else:
                write()
                coordinator.exchange()
                if shard_group.world.rank == 0:
                    commit()
    except BaseException:
        if begun:  # The collective call is over, so no rank is still writing.
            begun.discard()
        raise
    return saving


def _snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}


def _plan(
    storage: Storage, metadata: object, frozen: bool | Selector, background: bool
) -> tuple[Manifest, dict[str, Tensor]]:
    """What the checkpoint holds, and the views that make up this rank's shard."""
    specs, shard_group, coordinator = storage.model.leaves, storage.shard_group, storage.coordinator
    metadata = _as_json(metadata)
    kept = chosen_frozen(storage, frozen) | storage.altered()
    local = trained_shards(storage)
    local |= {
        f"frozen/{name}": weight_shard(storage, name)
        for name in storage.frozen.tree
        if name in kept
    }
    local |= {f"buffers/{name}": replicated(buffer) for name, buffer in storage.buffers.items()}
    entries = {key: shard.entry for key, shard in local.items()}

    coordinator.agree(
        (entries, background),
        "The ranks would save different things. Give all the same `frozen` and `background`, "
        "and buffers of the same shapes.",
    )
    warn_of_custom_code(storage, SAVING)
    extra = {key: replicated(data) for key, data in encoded_extra_state(storage).items()}
    if shard_group.world.rank == 0:  # Its manifest is the one that counts, and its shard is first.
        local |= extra
        entries |= {key: shard.entry for key, shard in extra.items()}
    omitted = {
        name: Omitted(specs[name].frozen, specs[name].shape, crc)
        for name, crc in fingerprints(
            storage, [n for n in storage.frozen.tree if n not in kept]
        ).items()
    }
    manifest = Manifest(
        id=coordinator.exchange(secrets.token_hex(8))[0],
        shards=shard_group.size,
        progress=storage.resolve().progress,
        metadata=metadata,
        trained={name: _trained(storage, name) for name in storage.names},
        omitted=omitted,
        tensors=entries,
        late=tuple(sorted(storage.buffers.keys() - storage.model.slots.buffer_names)),
    )
    mine = (key for key, entry in entries.items() if entry.piece(shard_group.index)[1].numel())
    return manifest, {key: local[key].tensor for key in mine}


def chosen_frozen(storage: Storage, frozen: bool | Selector) -> set[str]:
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
