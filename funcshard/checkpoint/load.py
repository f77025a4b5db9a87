"""`fs.load`, with its checks that a checkpoint is one of this model and optimizer."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import EllipsisType
from typing import Any, overload

import torch
from torch import Tensor

from funcshard.checkpoint import custom
from funcshard.checkpoint.background import wait_for_save
from funcshard.checkpoint.folder import revalidate
from funcshard.checkpoint.lineage import lineage_of
from funcshard.checkpoint.local import fingerprints, trained_shards, weight_shard
from funcshard.checkpoint.modules import (
    buffer_misfits,
    read_modules,
    rewrapped,
    set_extra_state,
    with_own_scales,
)
from funcshard.checkpoint.objects import read_objects
from funcshard.checkpoint.param_groups import load_groups
from funcshard.checkpoint.parts import Parts, blaming, check_stored, opened_parts
from funcshard.checkpoint.undo import snapshot_extra_state, snapshot_object
from funcshard.formats.manifest import Entry, Omitted, SavedState, moment_key, read
from funcshard.formats.progress import Progress
from funcshard.formats.shards import Reader
from funcshard.module import bind
from funcshard.module.precision import first_loss_scale
from funcshard.module.slots import Tree
from funcshard.optim.ema import exponents_of
from funcshard.runtime.messages import check_flag, listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state import live
from funcshard.state.config import Config
from funcshard.state.param_group import group_leaves
from funcshard.state.state import State
from funcshard.state.storage import Storage
from funcshard.weights.files import PathLike, as_path

logger = logging.getLogger("funcshard")


@filtered
def read_metadata(path: PathLike) -> dict[str, Any]:
    """The `metadata` that a checkpoint was saved with. One rank alone may call this."""
    revalidate(folder := as_path(path))
    return read(folder).metadata


@overload
def load(path: PathLike, *, like: State, donate: bool = False, optimizer: bool = True) -> State: ...
@overload
def load(
    path: PathLike, *, like: Mapping[str, Any], donate: bool = False, optimizer: bool = True
) -> dict[str, Any]: ...
@filtered
def load(
    path: PathLike, *, like: State | Mapping[str, Any], donate: bool = False, optimizer: bool = True
) -> State | dict[str, Any]:
    """The state that was saved in the folder `path`, with its split, step and seed.

    The module shows it from then on.
    All ranks must call this. A checkpoint that is damaged or does not fit raises, and leaves
    `like` as it was. Saved extra state goes into the module, through `set_extra_state`.

    Args:
        like: A state of the same model and kind of rule. It gives the world size, shard level,
            device, precision and hyperparameters, and the frozen leaves that were left out.
            For a checkpoint of parts, a dict of some or all of them. The result then has the same
            keys, with new states, and the same objects after their `load_state_dict`.
        donate: Reuse the memory of `like`, which is then stale, so that two states need not fit
            at once. The files are then read twice: to check them, and to load them.
        optimizer: With `False`, the optimizer's state starts afresh, and `like` may have any rule.
    """
    with opened_parts(like, "load") as parts, ExitStack() as on_failure:
        coordinator = parts.world.coordinator
        check_flag("donate", donate)
        check_flag("optimizer", optimizer)
        if donate:
            _check_donation(parts)
        wait_for_save()
        revalidate(folder := as_path(path))
        manifest = read(folder)
        coordinator.agree(
            (manifest.id, donate, optimizer),
            f"The ranks found different checkpoints at {folder}, or differ in `donate` or "
            "`optimizer`. All must pass the same folder, on a file system that they share.",
        )
        check_stored(folder, manifest, parts)
        states, readers, commits, entries = manifest.states, {}, {}, {}
        for name, old in parts.storages.items():
            with blaming(name, parts.named):
                readers[name] = _open(folder, states[name], old, optimizer)
        state_dicts = read_objects(folder, manifest, parts)
        for number, (name, old) in enumerate(parts.storages.items()):
            # Ranks tell storages apart by the number of the call that made them.
            coordinator.serial += bool(number)
            snapshot_extra_state(old, on_failure)
            with blaming(name, parts.named):
                buffers, extra = read_modules(readers[name], old)
                entries[name] = extra.pop(custom.KEY, {})
                commits[name] = _prepare(readers[name], old, buffers, extra, donate, optimizer)
                # Inspecting an old checkpoint must not reset a running job's learning rates.
                resumes = donate or bool(parts.objects) or not old.step
                if optimizer:
                    load_groups(folder, readers[name].part, old, on_failure, resumes)
        for name, part in parts.objects.items():
            snapshot_object(name, part, on_failure)
            with blaming(name):
                part.load_state_dict(state_dicts[name])
        with coordinator.lockstep():  # Nothing is donated until every part has loaded on all ranks.
            on_failure.pop_all()
            storages = {name: commit() for name, commit in commits.items()}
            for storage in storages.values():
                live.show(storage)
                lineage_of(storage).checkpoints.add(manifest.id)
                lineage_of(storage).start = storage.step
            loaded = parts.objects | {name: State(storage) for name, storage in storages.items()}
    for name, each in entries.items():
        custom.run_loading_code(loaded[name], each)
    return {name: loaded[name] for name in like} if isinstance(like, Mapping) else loaded[""]


def _check_donation(parts: Parts) -> None:
    names: dict[Storage, str] = {}
    for name, storage in parts.storages.items():
        if storage.bound_weights:
            raise RuntimeError("A state cannot be donated inside fs.bind. Leave that block first.")
        if names.setdefault(storage, name) != name:
            raise ValueError(
                f"The parts {names[storage]!r} and {name!r} are one State, which cannot be donated "
                "twice. Pass `state.clone()` for one of them."
            )


def _prepare(
    reader: Reader,
    old: Storage,
    buffers: Tree,
    extra: dict[str, Any],
    donate: bool,
    optimizer: bool,
) -> Callable[[], Storage]:
    """Do the part of a load that leaves `old` intact. Returns the commit, to run in lockstep."""
    saved, model = reader.part, old.model
    progress = _progress(saved.progress, old.config, optimizer)
    names = [name for name in model.leaves if name in saved.trained]
    reused = _reusable_frozen(reader, old)
    same_frozen = names == old.names and len(reused) == len(old.frozen.tree)
    altered = old.altered() | model.leaves.keys() - reused

    def overwrite() -> Storage:
        old.advance(progress, buffers, altered=altered)
        old.transport.fence()  # A peer's GPU may still be reading its weights.
        try:
            _fill(old, reader, buffers)
        except Exception as error:
            error.add_note("The donated state is partly overwritten. Make a new one with fs.init.")
            raise
        set_extra_state(old, buffers, extra)  # Again, since it may depend on the weights.
        return old

    def replace() -> Storage:
        if donate:
            old.retire(new)
        return new

    if donate and same_frozen and optimizer:
        _verify(old, reader)
        set_extra_state(old, buffers, extra)  # A module must reject it before `old` is overwritten.
        return overwrite
    frozen = old.frozen if same_frozen else None
    new = Storage(old.config, model, old.shard_group, names, progress, frozen, altered, old)
    for name in () if same_frozen else new.frozen.tree:
        if name not in reused:
            new.frozen.place(name, _Saved(reader, f"frozen/{name}"), borrow=False)
        elif name in old.frozen.tree:
            new.frozen.place(name, old.frozen.tree[name], borrow=True)
        else:
            new.frozen.place(name, old.masters[name], borrow=False)
    _fill(new, reader, buffers, optimizer)
    set_extra_state(new, buffers, extra)
    return replace


def _open(folder: Path, stored: SavedState, old: Storage, optimizer: bool) -> Reader:
    """Make every check that needs no memory and none of the tensors in the files."""
    slots, world = old.model.slots, old.shard_group.world
    saved = with_own_scales(slots, rewrapped(slots, stored))
    _check_model(folder, saved, old)
    _check_lengths(folder, saved, old.config)
    if optimizer:
        _check_rules(folder, saved, old)
    reader = Reader(folder, saved, stored)
    reader.check_files(range(world.rank, saved.shards, world.size))
    old.coordinator.exchange()
    _check_base(folder, saved, old)
    if bind.is_bound(slots) and any(custom.owners(slots.model)):
        raise RuntimeError("This model loads in its own way, which fs.bind would undo. Leave it.")
    if world.rank == 0:
        _report_ema(folder, saved, old.config)
        if odd := sorted(saved.trained.keys() ^ set(old.names)):
            message = "%s decides what trains, and differs in %s. fs.set_trainable changes that."
            logger.warning(message, folder, listing(odd, 3))
    return reader


def _report_ema(folder: Path, saved: SavedState, config: Config) -> None:
    stored = saved.averages()
    for name in dict.fromkeys([*stored, *config.averages]) if saved.trained else ():
        label = "EMA" if name == "ema" else f"EMA {name!r}"
        if name not in config.averages:
            lack = "none of that name" if config.averages else "none"
            logger.warning(
                "The %s in %s is not loaded, since `like` keeps %s.", label, folder, lack
            )
        elif name not in stored:
            logger.warning("%s has no %s, so the average starts from its weights.", folder, label)


def _check_lengths(folder: Path, saved: SavedState, config: Config) -> None:
    """An average that changed its length on the way would be misread by `fs.posthoc_ema`."""
    stored = saved.averages()
    for name, exponent in exponents_of(config.averages).items():
        if name in stored and not math.isclose(exponent, saved.exponents.get(name, -1)):
            raise ValueError(
                f"The average {name!r} in {folder} has another length. Give fs.init the length "
                "that it had, or give the new one another name, so that it starts from the weights."
            )


def _progress(saved: Progress, config: Config, optimizer: bool) -> Progress:
    first_scale = first_loss_scale(config.precision)
    if (first_scale is None) != (saved.loss_scale is None):  # `like` decides if there is a scale.
        saved = dataclasses.replace(saved, loss_scale=first_scale, streak=0)
    if not optimizer:
        saved = dataclasses.replace(saved, group_state=config.torch_optimizers.first_group_state())
    return saved


def _reusable_frozen(reader: Reader, old: Storage) -> set[str]:
    """The frozen leaves that `old` has already. A base model need not be held twice."""
    stored = reader.part.tree("frozen")
    candidates = [name for name in old.frozen.tree if name in stored]
    shards = ((f"frozen/{name}", weight_shard(old, name)) for name in candidates)
    equal = [reader.equals(key, shard.first_row, shard.tensor) for key, shard in shards]
    verdicts = zip(candidates, *old.coordinator.exchange(list(map(int, equal))), strict=True)
    return {name for name, *flags in verdicts if all(flags)} | reader.part.omitted.keys()


class _Saved:
    """A leaf in a checkpoint, as `Rows`."""

    def __init__(self, reader: Reader, key: str) -> None:
        self._reader, self._key = reader, key
        self.shape = reader.part.tensors[key].shape

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor:
        return self._reader.rows(self._key, rows)


def _fill(storage: Storage, reader: Reader, buffers: Tree, optimizer: bool = True) -> None:
    """Read straight into the flat buffers."""
    for name in () if optimizer else storage.names:  # A rule's first state depends on the weight.
        storage.group_of[name].place(name, _Saved(reader, f"trainable/{name}"))
    shards = trained_shards(storage)
    for key, shard in shards.items():
        if key.startswith("opt_state/") and not optimizer:
            continue
        if key in reader.part.tensors:
            reader.read(key, shard.first_row, shard.tensor)
        else:  # An average that the checkpoint lacks starts from the weights.
            shard.tensor.copy_(shards["trainable/" + key.partition("/")[2]].tensor)
    trained = reader.part.trained if optimizer else {}
    storage.start(buffers, {name: leaf.step for name, leaf in trained.items()})


def _verify(storage: Storage, reader: Reader) -> None:
    for key, shard in trained_shards(storage).items():
        if key in reader.part.tensors:
            reader.verify(key, shard.first_row, shard.tensor.numel())
    storage.coordinator.exchange()


def _check_model(folder: Path, saved: SavedState, storage: Storage) -> None:
    specs, slots = storage.model.leaves, storage.model.slots
    leaves: dict[str, Entry | Omitted] = {**saved.tree("trainable"), **saved.tree("frozen")}
    leaves |= saved.omitted
    absent, spare = buffer_misfits(slots, saved)
    lacking = [name for name in specs if name not in leaves] + absent
    unknown = [name for name in leaves if name not in specs] + spare
    misfits = [
        f"{name} as {_text(dtype, shape)} and not {_text(spec.frozen, spec.shape)}"
        for name, (dtype, shape, _) in leaves.items()
        if (spec := specs.get(name))
        and (shape != spec.shape or not _convertible(dtype, spec.frozen, name in saved.trained))
    ]
    findings = {"It lacks": lacking, "`like` lacks": unknown, "It has": misfits}
    if text := " ".join(f"{words} {listing(names)}." for words, names in findings.items() if names):
        raise ValueError(f"{folder} is a checkpoint of another model. {text}")


def _check_rules(folder: Path, saved: SavedState, storage: Storage) -> None:
    names = [name for name in storage.model.leaves if name in saved.trained]
    misfits: dict[tuple[str, str], list[str]] = {}
    for group in group_leaves(names, storage.config, storage.model, storage.shard_group):
        for name, rule in group.rules.items():
            template = group.states[name]
            kind, keys, _ = saved.trained[name]
            shapes = {key: saved.tensors[moment_key(name, key)].shape for key in keys}
            if (kind, shapes) != (rule.name, {key: t.shape for key, t in template.items()}):
                rules = f"{kind}({listing(keys)})", f"{rule.name}({listing(template)})"
                misfits.setdefault(rules, []).append(name)
    if misfits:
        cases = (
            f"{old} for {listing(leaves, 3)}, where `like` has {new}"
            + (" in other shapes" if old == new else "")
            for (old, new), leaves in misfits.items()
        )
        raise ValueError(
            f"{folder} was saved with another optimizer: {'; '.join(cases)}. Give fs.init the same "
            "kind of rule. Its hyperparameters may differ."
        )


def _check_base(folder: Path, saved: SavedState, storage: Storage) -> None:
    """The frozen leaves that were left out must be those of `storage`. All ranks must call this."""
    specs = storage.model.leaves
    wrong = [
        f"{name} (then {dtype}, now {specs[name].frozen})"
        for name, (dtype, _, _) in saved.omitted.items()
        if dtype != specs[name].frozen
    ]
    if not wrong:
        found = fingerprints(storage, [name for name in specs if name in saved.omitted])
        wrong = [name for name, crc in found.items() if crc != saved.omitted[name].crc32]
    if wrong:
        raise ValueError(
            f"{folder} was saved without its frozen leaves, and those of `like` are not the same: "
            f"{listing(wrong)}. Build `like` from the base weights that the run had."
        )


def _convertible(stored: torch.dtype, wanted: torch.dtype, trains: bool) -> bool:
    """Floats of 16 bits or more can be cast. A quantised leaf must keep its dtype."""
    plain = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (stored, wanted))
    return wanted.is_floating_point if trains else plain or stored == wanted


def _text(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
