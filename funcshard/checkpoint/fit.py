"""Whether a checkpoint is one of this model and optimizer, judged from its manifest."""

from pathlib import Path

import torch

from funcshard.checkpoint.local import fingerprints
from funcshard.checkpoint.manifest import Entry, Manifest, Omitted, moment_key
from funcshard.functional.messages import listing
from funcshard.state.param_group import group_leaves
from funcshard.state.storage import Storage


def check_model(folder: Path, manifest: Manifest, storage: Storage) -> None:
    """Buffers may have any shape, since a forward can replace them."""
    specs, slots = storage.model.leaves, storage.model.slots
    leaves: dict[str, Entry | Omitted] = {**manifest.tree("trainable"), **manifest.tree("frozen")}
    leaves |= manifest.omitted
    buffers = manifest.tree("buffers")
    wanted = dict.fromkeys(slots.buffer_names)
    lacking = [n for n in specs if n not in leaves] + [n for n in wanted if n not in buffers]
    unknown = [n for n in leaves if n not in specs] + [n for n in buffers if n not in wanted]
    unknown += [path for path in manifest.progress.attributes if path not in slots.buffer_owners]
    misfits = [
        f"{name} as {_text(dtype, shape)} and not {_text(spec.frozen, spec.shape)}"
        for name, (dtype, shape, _) in leaves.items()
        if (spec := specs.get(name))
        and (shape != spec.shape or not _convertible(dtype, spec.frozen, name in manifest.trained))
    ]
    findings = {"It lacks": lacking, "`like` lacks": unknown, "It has": misfits}
    if text := " ".join(f"{words} {listing(names)}." for words, names in findings.items() if names):
        raise ValueError(f"{folder} is a checkpoint of another model. {text}")


def check_rules(folder: Path, manifest: Manifest, storage: Storage) -> None:
    names = [name for name in storage.model.leaves if name in manifest.trained]
    misfits: dict[tuple[str, str], list[str]] = {}
    for group in group_leaves(names, storage.config, storage.model, storage.shard_group):
        for name, rule in group.rules.items():
            template = group.states[name]
            kind, keys, _ = manifest.trained[name]
            shapes = {key: manifest.tensors[moment_key(name, key)].shape for key in keys}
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


def check_base(folder: Path, manifest: Manifest, storage: Storage) -> None:
    """The frozen leaves that were left out must be those of `storage`. All ranks must call this."""
    specs = storage.model.leaves
    wrong = [
        f"{name} (then {dtype}, now {specs[name].frozen})"
        for name, (dtype, _, _) in manifest.omitted.items()
        if dtype != specs[name].frozen
    ]
    if not wrong:
        found = fingerprints(storage, [name for name in specs if name in manifest.omitted])
        wrong = [name for name, crc in found.items() if crc != manifest.omitted[name].crc32]
    if wrong:
        raise ValueError(
            f"{folder} was saved without its frozen leaves, and those of `like` are not the same: "
            f"{listing(wrong)}. Build `like` from the base weights that the run had."
        )


def _convertible(stored: torch.dtype, wanted: torch.dtype, trains: bool) -> bool:
    """Floats change width. A quantised leaf means nothing in another dtype."""
    plain = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (stored, wanted))
    return wanted.is_floating_point if trains else plain or stored == wanted


def _text(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
