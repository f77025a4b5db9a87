"""`fs.RunFolder`: the checkpoints of one run, by step."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, overload

from funcshard.checkpoint.background import Saving, wait_for_save
from funcshard.checkpoint.folder import damage, delete, is_checkpoint, revalidate
from funcshard.checkpoint.lineage import has_same_model, leader, lineage_of
from funcshard.checkpoint.load import load
from funcshard.checkpoint.parts import Parts, opened_parts
from funcshard.checkpoint.save import checked_frozen, save_to
from funcshard.distributed.world import rank
from funcshard.formats.manifest import Manifest, read
from funcshard.formats.writing import check_links
from funcshard.module.select import Selector
from funcshard.runtime.messages import check_count, check_flag, listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state.state import State
from funcshard.state.storage import Storage
from funcshard.weights.files import PathLike, as_path

logger = logging.getLogger("funcshard")

_STEP = re.compile(r"step-([0-9]+)")


class RunFolder:
    """A folder of checkpoints named `step-00000100` and so on, of which the newest are kept.

    It holds one run. If it has checkpoints already, `resume` before you `save`.

    Args:
        keep: How many to keep, or `None` for all. One is deleted only after a newer one is whole.
        frozen: As in `fs.save`.
        background: As in `fs.save`.

    >>> import tempfile, torch, funcshard as fs
    >>> with tempfile.TemporaryDirectory() as path:
    ...     run = fs.RunFolder(path, keep=2)
    ...     _ = run.save(fs.init(torch.nn.Linear(2, 1)).replace(step=100))
    ...     run.resume(fs.init(torch.nn.Linear(2, 1))).step
    100
    """

    def __init__(
        self,
        path: PathLike,
        *,
        keep: int | None = 3,
        frozen: bool | Selector = True,
        background: bool = False,
    ) -> None:
        if keep is not None:
            check_count("keep", keep)
        check_flag("background", background)
        self._path, self._keep = as_path(path), keep
        self._frozen, self._background = frozen, background
        self._known: set[str] = set()
        """The ids of the checkpoints that this object has saved or resumed from."""

    def latest(self) -> Path | None:
        """The finished checkpoint with the highest step. One rank alone may call this.

        It raises if a later one is out of reach or has lost its manifest.
        """
        return _first_checkpoint(self._folders())

    @overload
    def resume(self, state: State) -> State: ...
    @overload
    def resume(self, state: Mapping[str, Any]) -> dict[str, Any]: ...
    @filtered
    def resume(self, state: State | Mapping[str, Any]) -> State | dict[str, Any]:
        """The latest checkpoint, loaded like `state`, which is donated. With none, `state`.

        It may be a dict of parts, as in `fs.load`.
        """
        with opened_parts(state, "resume") as parts:
            checked_frozen(parts, self._frozen)  # A mistake shows now, and not at the first save.
            wait_for_save()
            self._check_is_no_checkpoint()
            latest = self._resume_from() if rank() == 0 else None
            manifest = latest and read(latest)
            if latest and manifest and parts.named:
                _report_left_out(latest, manifest, parts)
            for storage in parts.storages.values():
                lineage_of(storage).start = storage.step
            name = parts.world.coordinator.exchange(latest and latest.name)[0]
        if name is None:
            return state if isinstance(state, State) else dict(state)
        resumed = load(self._path / name, like=state, donate=True)
        self._known.update([manifest.id] if manifest else [])
        return resumed

    @filtered
    def save(
        self, state: State | Mapping[str, Any], *, metadata: Mapping[str, Any] | None = None
    ) -> Saving:
        """`fs.save` under the state's step, and then delete the oldest checkpoints.

        A dict of parts goes under the highest step of the states that are being trained.
        """
        return save_to(state, self._choose, metadata, self._frozen, self._background, self._prune)

    def _choose(self, parts: Parts, interrupted: bool) -> Path:
        if not parts.storages:
            raise ValueError(
                "A run's checkpoints are named by step, and none of these parts is a State. "
                "Add one, or use fs.save."
            )
        step = self._next_step(parts, interrupted) if rank() == 0 else None
        return self._path / f"step-{parts.world.coordinator.exchange(step)[0]:08}"

    def _next_step(self, parts: Parts, interrupted: bool) -> int:
        """It raises if that save would hide, replace or prune what is not its to touch."""
        folders = self._folders()
        self._check_is_no_checkpoint()
        latest = next((folder for folder in folders if is_checkpoint(folder)), None)
        manifest, last = (_readable(latest), _step(latest)) if latest else (None, -1)
        name, step = leader(parts.storages, manifest, last)
        if later := _first_checkpoint([folder for folder in folders if _step(folder) > step]):
            raise FileExistsError(
                f"{later} is later than this state's step, {parts.storages[name].step}, so a "
                "restart would resume from there. Call `resume` first, move the later checkpoints "
                "away, or use another folder."
            )
        if latest and not self._continues(parts.storages[name], manifest, replaces=step == last):
            raise FileExistsError(
                f"{self._path} holds another run, whose checkpoints this save would replace: the "
                f"state was not loaded from any of them. To go on from {latest.name}, call "
                "`resume` before training. For a new run, use another folder or remove this one."
            )
        if interrupted and step == last and manifest and not manifest.interrupted:
            raise FileExistsError(
                f"{latest} has this step already, and a save from a signal's handler may be "
                "less exact. Nothing is lost: resume from there."
            )
        return step

    def _continues(self, storage: Storage, latest: Manifest | None, replaces: bool) -> bool:
        own = lineage_of(storage).checkpoints
        if latest.id in own if latest else own & self._known:  # It may be damaged.
            return True
        # A program may build its state anew in mid-run, as for another shard level.
        if latest and latest.id in self._known and not replaces and has_same_model(storage, latest):
            return True
        # It may have gone back to an earlier checkpoint, or to one that was renamed.
        manifests = map(_readable, self._path.glob("step-*"))
        return any(each and each.id in own for each in manifests)

    def _check_is_no_checkpoint(self) -> None:
        if is_checkpoint(self._path):
            raise ValueError(
                f"{self._path} is one checkpoint. Give it to fs.load, or give fs.RunFolder the "
                "folder that holds a run's checkpoints."
            )

    def _resume_from(self) -> Path | None:
        folders = self._folders()
        latest = _first_checkpoint(folders)
        later = folders[: folders.index(latest)] if latest else folders
        # A killed first save leaves at most one empty folder, so several mean a disk was purged.
        if not latest and len(empty := [f.name for f in later if not os.listdir(f)]) > 1:
            raise FileNotFoundError(
                f"{self._path} held a run, but {listing(empty, 3)} are empty. Restore their "
                "files, or remove them to start afresh."
            )
        if later:
            logger.warning(
                "No save finished in %s of %s, so the run %s.",
                listing((folder.name for folder in later), 3),
                self._path,
                f"resumes from {latest.name}" if latest else "starts afresh",
            )
        return latest

    def _folders(self) -> list[Path]:
        """Whatever is named like a checkpoint, newest first."""
        revalidate(self._path)
        check_links(self._path)
        try:
            names = os.listdir(self._path)
        except FileNotFoundError:
            return []
        except NotADirectoryError as error:
            message = f"{self._path} is a file or lies below one, where a folder is needed."
            raise FileExistsError(message) from error
        folders = [self._path / name for name in names if _STEP.fullmatch(name)]
        return sorted(folders, key=lambda path: (_step(path), len(path.name)), reverse=True)

    def _prune(self, saved: Path, manifest: Manifest) -> None:
        """Delete old checkpoints and what killed saves left. Symlinks are not ours to follow."""
        self._known.add(manifest.id)
        if manifest.interrupted:  # The run may have to resume from the one before.
            return
        try:
            own = (f for f in self._folders() if f.is_dir() and not f.is_symlink())
            older = [folder for folder in own if _step(folder) < _step(saved)]
            kept = set([f for f in older if is_checkpoint(f)][: self._keep and self._keep - 1])
            newer = [manifest]
            for folder in (folder for folder in older if folder not in kept):
                if (old := _readable(folder)) and old.named == manifest.named:
                    others = chain(newer, filter(None, map(_readable, kept)))
                    # The last copy of a state or an average that the run has dropped stays.
                    if not any(_contents(old) <= _contents(other) for other in others):
                        newer.append(old)
                        continue
                delete(folder)
        except OSError as error:  # The save itself is done, so training should go on.
            logger.warning("Could not delete an old checkpoint: %s", error)


def _contents(manifest: Manifest) -> set[tuple[str, str | None]]:
    """Its states and their averages."""
    states = manifest.states.items()
    return {(name, each) for name, saved in states for each in (None, *saved.averages())}


def _readable(folder: Path) -> Manifest | None:
    with suppress(OSError, ValueError):
        return read(folder)
    return None


def _report_left_out(folder: Path, manifest: Manifest, parts: Parts) -> None:
    """Warn, since a part that was left out by mistake would restart in the middle of a run."""
    names = [n for n in manifest.parts if n not in parts.storages and n not in parts.objects]
    if names and manifest.named:
        logger.warning("The run resumes without %s of %s.", listing(map(repr, names)), folder)


def _first_checkpoint(folders: list[Path]) -> Path | None:
    for folder in folders:
        if cause := damage(folder):
            raise FileNotFoundError(
                f"{folder} should be the run's latest checkpoint, but {cause}. Restore it, or "
                "move it away to go on without it."
            )
        if is_checkpoint(folder):
            return folder
    return None


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))
