"""`fs.save`."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from funcshard.checkpoint.background import Saving, wait_for_save
from funcshard.checkpoint.folder import Draft
from funcshard.checkpoint.manifest import Manifest, Omitted, Trained
from funcshard.checkpoint.parts import fingerprints, replicated, trained_parts, weight_part
from funcshard.distributed.session import Session
from funcshard.functional.messages import check_flag
from funcshard.functional.precision import templates
from funcshard.functional.select import Selector, select
from funcshard.training.state import State, opened
from funcshard.training.store import Store
from funcshard.weights.disk import as_path
from funcshard.weights.files import PathLike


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
    other files in the folder are left alone.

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
    """`choose_folder` runs on all ranks in the session, and `afterwards` on rank 0 on success."""
    begun = None
    try:
        with opened(state, "save") as (store, session):
            check_flag("background", background)
            wait_for_save()
            team = store.recipe.team
            folder = choose_folder()
            manifest, tensors = _plan(store, session, metadata, frozen, background)
            draft = Draft(folder, manifest)
            saving = Saving(store.recipe, draft)
            shard = team.index if 0 in team.members else None  # Replicas hold the same.

            def write() -> None:
                try:
                    if shard is not None:
                        draft.write(shard, tensors)
                finally:
                    tensors.clear()

            def commit() -> None:
                draft.commit()
                afterwards(folder)

            if team.world.rank == 0:
                begun = draft
                draft.begin()
            session.share()
            draft.join(shard)
            if background:
                tensors = {} if shard is None else _snapshot(tensors)
                with session.lockstep():
                    saving._start(write, commit)
                    begun = None
            else:
                write()
                session.share()
                if team.world.rank == 0:
                    commit()
    except BaseException:
        if begun:  # The session is over, so no rank is still writing.
            begun.discard()
        raise
    return saving


def _snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}


def _plan(
    store: Store, session: Session, metadata: object, frozen: bool | Selector, background: bool
) -> tuple[Manifest, dict[str, Tensor]]:
    """What the checkpoint holds, and the views that make up this rank's shard."""
    recipe = store.recipe
    metadata = _as_json(metadata)
    kept = chosen_frozen(store, frozen) | store.altered()
    parts = trained_parts(store)
    parts |= {f"frozen/{name}": weight_part(store, name) for name in store.frozen if name in kept}
    parts |= {f"buffers/{name}": replicated(buffer) for name, buffer in store.buffers.items()}
    entries = {key: part.entry for key, part in parts.items()}

    digest = hashlib.sha256(repr((entries, background)).encode()).hexdigest()
    identities, digests = zip(*session.share([secrets.token_hex(8), digest]), strict=True)
    if len(set(digests)) > 1:
        raise ValueError(
            "The ranks would save different things. Give all the same `frozen` and `background`, "
            "and buffers of the same shapes."
        )
    omitted = {
        name: Omitted(recipe.specs[name].frozen, recipe.specs[name].shape, crc)
        for name, crc in fingerprints(store, [n for n in store.frozen if n not in kept]).items()
    }
    manifest = Manifest(
        id=identities[0],
        shards=recipe.team.size,
        seed=recipe.seed,
        progress=store.progress,
        metadata=metadata,
        trained={name: _trained(store, name) for name in store.names},
        omitted=omitted,
        tensors=entries,
    )
    mine = (key for key, entry in entries.items() if entry.piece(recipe.team.index)[1].numel())
    return manifest, {key: parts[key].local for key in mine}


def chosen_frozen(store: Store, frozen: bool | Selector) -> set[str]:
    if isinstance(frozen, bool):
        return set(store.frozen if frozen else ())
    return set(select(frozen, templates(store.recipe.specs), store.recipe.slots.aliases))


def _trained(store: Store, name: str) -> Trained:
    pack = store.pack_of[name]
    count = int(pack.counts[pack.numbers[name]])
    return Trained(pack.rule_of(name).name, [*pack.moments, *pack.extras[name]], count)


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
