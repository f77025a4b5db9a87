"""`funcshard inspect` and `funcshard export`, which need no model and hold one chunk at a time."""

import base64
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from funcshard.checkpoint.folder import damage, is_checkpoint
from funcshard.checkpoint.run import RunFolder
from funcshard.display.report import Report, Row, Table
from funcshard.display.tables import format_bytes, format_count
from funcshard.formats import offline, writing
from funcshard.formats.manifest import Entry, SavedState, read
from funcshard.formats.shards import PartReader, Reader
from funcshard.formats.writing import CODES, SUFFIX, Form
from funcshard.runtime.messages import listing
from funcshard.weights.files import as_path

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TREES = {"opt_state": "optimizer"}


def locate(path: str) -> Path:
    """The checkpoint that `path` means: itself, a run folder's latest, or a trainer's."""
    folder = as_path(path)
    for candidate in (folder, folder / "funcshard"):
        if is_checkpoint(candidate):
            return candidate
    if (folder / "funcshard.state").is_file():
        raise ValueError(
            f"{folder} is from Accelerate's save_state, so its weights are in model.safetensors "
            "already. For an average, call load_state and fs.export(accelerator.sharded_state)."
        )
    if trainers := sorted(each.parent.name for each in folder.glob("*/funcshard")):
        raise ValueError(f"{folder} is a trainer's output. Name one of {listing(trainers)} in it.")
    if folder.is_dir() and (cause := damage(folder)):
        raise ValueError(f"{folder} is damaged: {cause}. Copy it again.")
    return (RunFolder(folder).latest() if folder.is_dir() else None) or folder


def inspect(path: str, verify: bool) -> str:
    manifest = read(folder := locate(path))
    reports = []
    for name, part in manifest.parts.items():
        reader = PartReader(folder, part)
        reader.check_files(range(part.shards))
        for key, entry in part.tensors.items() if verify else ():
            reader.verify(key, 0, entry.shape.numel())
        if isinstance(part, SavedState):
            reports.append(_state_report(f"State {name!r}" if manifest.named else "State", part))
        else:
            each = ["one for each rank"] * (part.shards > 1)
            reports.append(Report(f"Object {name!r}", [part.kind, *each]))
    size = sum(_bytes(entry) for part in manifest.parts.values() for entry in part.tensors.values())
    facts = [format_bytes(size), f"saved by {manifest.ranks} rank{'s' * (manifest.ranks > 1)}"]
    notes = [f"metadata: {json.dumps(manifest.metadata)}"] * bool(manifest.metadata)
    notes += ["All checksums match." if verify else "Pass --verify to read every byte."]
    return "\n\n".join(each.text() for each in (Report(str(folder), facts, (), notes), *reports))


def _state_report(title: str, saved: SavedState) -> Report:
    trees: dict[str, list[Entry]] = {}
    for key, entry in saved.tensors.items():
        trees.setdefault(key.partition("/")[0], []).append(entry)
    rows = [
        Row(
            [
                _TREES.get(tree, tree),
                f"{len(entries):,}",
                format_count(sum(entry.shape.numel() for entry in entries)),
                " ".join(sorted({str(entry.dtype).removeprefix("torch.") for entry in entries})),
                format_bytes(sum(map(_bytes, entries))),
            ]
        )
        for tree, entries in trees.items()
    ]
    progress, rules = saved.progress, dict.fromkeys(row.rule for row in saved.trained.values())
    facts = [f"step {progress.step:,}", f"{progress.updates:,} updates", *rules]
    notes = [f"It was saved without {len(saved.omitted):,} frozen leaves."] * bool(saved.omitted)
    return Report(
        title, facts, [Table(["tree", "tensors", "elements", "dtype", "size"], rows)], notes
    )


def _bytes(entry: Entry) -> int:
    return writing.size_of(entry[:2])


def export(
    path: str,
    out: str,
    *,
    part: str | None,
    weights: str,
    module: str,
    trainable: bool,
    dtype: torch.dtype | None,
) -> str:
    """Returns what to tell the user."""
    reader = offline.open_state(locate(path), part, "Choose one with --part.")
    saved, prefix = reader.part, f"{module}." if module else ""
    keys = _below(prefix, offline.state_dict_keys(saved, weights))
    extra = {} if trainable else _below(prefix, offline.extra_state_keys(saved))
    if trainable:
        keys = {key: at for key, at in keys.items() if at.partition("/")[2] in saved.trained}
    if not keys:
        raise ValueError(f"There is nothing to export. It has {listing(saved.trained, 3)}.")
    packed = offline.quantised(saved)
    if odd := [k for k, at in keys.items() if at in packed or saved.tensors[at].dtype not in CODES]:
        raise ValueError(
            f"Only their library can write {listing(odd, 3)}. Pass --trainable for the leaves that "
            "trained, or load the checkpoint into its model and call fs.export."
        )
    target = _target(as_path(out), reader.folder)
    forms = {key: _form(saved.tensors[at], dtype) for key, at in keys.items()}
    notes = {
        k: base64.b64encode(reader.rows(at, ...).numpy().data).decode() for k, at in extra.items()
    }
    stem = target.name.removesuffix(SUFFIX)
    [forms] = writing.divide(forms, stem, math.inf).values()
    with writing.staged(target.parent, stem) as stage, writing.synced(stage / target.name) as file:
        file.write(writing.header(forms, {"format": "pt"} | notes))
        for key, (kind, _) in forms.items():
            file.writelines(_chunks(reader, keys[key], kind))
    size = format_bytes(sum(map(writing.size_of, forms.values())))
    message = f"Wrote {len(forms):,} tensors of step {saved.progress.step:,} to {target}: {size}."
    if saved.omitted and not trainable:
        message += f" The checkpoint was saved without {len(saved.omitted):,} frozen leaves."
    return message


def _below(prefix: str, keys: dict[str, str]) -> dict[str, str]:
    return {key.removeprefix(prefix): at for key, at in keys.items() if key.startswith(prefix)}


def _target(out: Path, checkpoint: Path) -> Path:
    if out.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise ValueError(f"An export is not a pickle. Name it {out.with_suffix(SUFFIX)}.")
    target = out if out.suffix == SUFFIX else out / f"model{SUFFIX}"
    if target.is_dir() or target.parent.resolve() == checkpoint.resolve():
        raise ValueError(f"{target} is a folder, or lies in the checkpoint. Choose another path.")
    if old := writing.old_weights(target.parent, target.stem):
        raise FileExistsError(f"{old[0]} exists. Delete it first, or choose another path.")
    return target


def _form(entry: Entry, dtype: torch.dtype | None) -> Form:
    return dtype if dtype and entry.dtype in _FLOATS else entry.dtype, entry.shape


def _chunks(reader: Reader, key: str, dtype: torch.dtype) -> Iterator[memoryview]:
    return (writing.as_bytes(chunk.to(dtype)).numpy().data for chunk in reader.stream(key))
