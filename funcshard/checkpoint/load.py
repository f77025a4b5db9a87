"""`fs.load` and `fs.read_metadata`."""

import dataclasses
import logging
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from funcshard.checkpoint.background import wait_for_save
from funcshard.checkpoint.fit import check_base, check_model, check_rules
from funcshard.checkpoint.local import trained_shards, weight_shard
from funcshard.checkpoint.manifest import Manifest, read
from funcshard.checkpoint.shards import Reader
from funcshard.functional.messages import check_flag, listing
from funcshard.functional.precision import first_loss_scale
from funcshard.functional.slots import Tree
from funcshard.parallel.coordinator import Coordinator
from funcshard.state.config import Config, Progress
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage
from funcshard.weights.disk import as_path
from funcshard.weights.files import PathLike

logger = logging.getLogger("funcshard")


def read_metadata(path: PathLike) -> dict[str, Any]:
    """The `metadata` that a checkpoint was saved with. One rank alone may call this."""
    return read(as_path(path)).metadata


def load(path: PathLike, *, like: State, donate: bool = False) -> State:
    """The state that was saved in the folder `path`, with its split, step and seed.

    All ranks must call this. A checkpoint that is damaged or does not fit raises, and leaves
    `like` as it was.

    Args:
        like: A state of the same model and kind of rule. It gives the world size, shard level,
            device, precision and hyperparameters, and the frozen leaves that were left out.
        donate: Reuse the memory of `like`, which is then stale, so that two states need not fit
            at once. The files are then read twice: to check them, and to load them.
    """
    with opened(like, "load") as (old, coordinator):
        check_flag("donate", donate)
        if donate and old.bound:
            raise RuntimeError("A state cannot be donated inside fs.bind. Leave that block first.")
        wait_for_save()
        reader = _open(as_path(path), old, coordinator, donate)
        manifest = reader.manifest
        config = dataclasses.replace(old.config, seed=manifest.seed)
        progress = _progress(manifest.progress, config)
        names = [name for name in config.specs if name in manifest.trained]
        reused = _reusable_frozen(reader, old, coordinator)
        buffers = {
            name: reader.full(f"buffers/{name}", config.shard_group.device)
            for name in config.slots.buffer_names
        }
        same_frozen = names == old.names and len(reused) == len(old.frozen)
        altered = old.altered() | config.specs.keys() - reused
        if donate and same_frozen:
            _overwrite(old, reader, coordinator, config, progress, buffers)
            old.inherited = altered
            return State(old)
        storage = Storage(config, names, progress, old if same_frozen else None)
        storage.inherited = altered
        for name in () if same_frozen else storage.frozen:
            _freeze(storage, name, reader, old, name in reused)
        _fill(storage, reader, buffers)
        if donate:
            with coordinator.lockstep():
                old.retire(storage)
    return State(storage)


def _open(folder: Path, old: Storage, coordinator: Coordinator, donate: bool) -> Reader:
    """Make every check that needs no memory and none of the tensors in the files."""
    config, world = old.config, old.config.shard_group.world
    manifest = read(folder)
    if any(other != [manifest.id, donate] for other in coordinator.exchange([manifest.id, donate])):
        raise ValueError(
            f"The ranks found different checkpoints at {folder}, or differ in `donate`. All must "
            "pass the same folder, on a file system that they share."
        )
    check_model(folder, manifest, config)
    check_rules(folder, manifest, config)
    reader = Reader(folder, manifest)
    reader.check_files(range(world.rank, manifest.shards, world.size))
    coordinator.exchange()
    check_base(folder, manifest, old)
    if world.rank == 0:
        _report_ema(folder, manifest, config)
        if odd := sorted(manifest.trained.keys() ^ set(old.names)):
            message = "%s decides what trains, and differs in %s. fs.set_trainable changes that."
            logger.warning(message, folder, listing(odd, 3))
    return reader


def _report_ema(folder: Path, manifest: Manifest, config: Config) -> None:
    if manifest.tree("ema") and config.ema is None:
        logger.warning("The EMA in %s is not loaded, since `like` keeps none.", folder)
    elif manifest.trained and not manifest.tree("ema") and config.ema is not None:
        logger.warning("%s has no EMA, so the average starts from its weights.", folder)


def _progress(saved: Progress, config: Config) -> Progress:
    """Whether the loss is scaled at all is for `like` to say."""
    first = first_loss_scale(config.precision)
    if (first is None) == (saved.loss_scale is None):
        return saved
    return dataclasses.replace(saved, loss_scale=first, streak=0)


def _reusable_frozen(reader: Reader, old: Storage, coordinator: Coordinator) -> set[str]:
    """The frozen leaves that `old` has already. A base model need not be held twice."""
    stored = reader.manifest.tree("frozen")
    candidates = [name for name in old.frozen if name in stored]
    parts = ((f"frozen/{name}", weight_shard(old, name)) for name in candidates)
    equal = [reader.equals(key, part.first_row, part.local) for key, part in parts]
    verdicts = zip(candidates, *coordinator.exchange(list(map(int, equal))), strict=True)
    return {name for name, *flags in verdicts if all(flags)} | reader.manifest.omitted.keys()


@dataclasses.dataclass(frozen=True)
class _Saved:
    """A leaf in a checkpoint, as `Rows`."""

    reader: Reader
    key: str
    shape: torch.Size

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor:
        if isinstance(rows, EllipsisType):
            return self.reader.full(self.key, torch.device("cpu"))
        shape = (rows.stop - rows.start, *self.shape[1:])
        dtype = self.reader.manifest.tensors[self.key].dtype
        return self.reader.read(self.key, rows.start, torch.empty(shape, dtype=dtype, device="cpu"))


def _freeze(storage: Storage, name: str, reader: Reader, old: Storage, reuse: bool) -> None:
    if reuse:
        was_frozen = name in old.frozen
        storage.freeze(name, (old.frozen if was_frozen else old.masters)[name], borrow=was_frozen)
        return
    saved = _Saved(reader, f"frozen/{name}", storage.config.specs[name].shape)
    storage.freeze(name, saved, borrow=False)
    if name in old.frozen and name not in storage.flat_shards:  # See `alias`.
        vars(storage.frozen[name]).update(vars(old.frozen[name]))


def _fill(storage: Storage, reader: Reader, buffers: Tree) -> None:
    """Read straight into the packs."""
    parts = trained_shards(storage)
    for key, part in parts.items():
        if key in reader.manifest.tensors:
            reader.read(key, part.first_row, part.local)
        else:
            part.local.copy_(parts[key.replace("ema/", "trainable/", 1)].local)
    for name, group in storage.group_of.items():
        group.counts[group.numbers[name]] = reader.manifest.trained[name].step
    storage.buffers = buffers
    storage.refresh()


def _overwrite(
    storage: Storage,
    reader: Reader,
    coordinator: Coordinator,
    config: Config,
    progress: Progress,
    buffers: Tree,
) -> None:
    for key, part in trained_shards(storage).items():
        if key in reader.manifest.tensors:
            reader.verify(key, part.first_row, part.local.numel())
    with coordinator.lockstep():
        storage.version += 1  # The commit point. Up to here, an error has consumed nothing.
        storage.config, storage.progress, storage.latest_attributes = (
            config,
            progress,
            progress.attributes,
        )
        storage.transport.fence()  # A peer's card may still be reading its weights.
        try:
            _fill(storage, reader, buffers)
        except Exception as error:
            error.add_note("The donated state is partly overwritten. Make a new one with fs.init.")
            raise
