"""Putting a set of weight files in the place of an earlier one, in the Hugging Face layout."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from funcshard.weights.disk import make_folder, sync
from funcshard.weights.stream import Form, aligned, size_of

SUFFIX = ".safetensors"
_INDEX = f"{SUFFIX}.index.json"


def divide(forms: Mapping[str, Form], stem: str, limit: float) -> dict[str, dict[str, Form]]:
    """Each file's name and tensors. Only a lone tensor may be larger than `limit` bytes."""
    groups: list[dict[str, Form]] = [{}]
    size = 0
    for key, form in forms.items():
        if groups[-1] and size + size_of(form) > limit:
            groups.append({})
            size = 0
        groups[-1][key] = form
        size += size_of(form)
    if len(groups) == 1:
        return {stem + SUFFIX: aligned(groups[0])}
    return {
        f"{stem}-{number:05}-of-{len(groups):05}{SUFFIX}": aligned(group)
        for number, group in enumerate(groups, start=1)
    }


def write_index(folder: Path, stem: str, files: Mapping[str, Mapping[str, Form]]) -> None:
    total = sum(size_of(form) for forms in files.values() for form in forms.values())
    places = {key: name for name, forms in files.items() for key in forms}
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / (stem + _INDEX)).write_text(json.dumps(index, indent=2) + "\n")


@contextmanager
def staged(folder: Path, stem: str) -> Iterator[Path]:
    """A folder to write in. If the block succeeds, its files replace the set named `stem`."""
    make_folder(folder)
    stage = folder / f".funcshard-{stem}.partial"
    shutil.rmtree(stage, ignore_errors=True)  # An export was killed.
    stage.mkdir()
    try:
        yield stage
        _swap(stage, folder, stem)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _swap(stage: Path, folder: Path, stem: str) -> None:
    """A loader starts from the single file or the index. So those go first and come last, and
    whenever this is killed, it finds the old weights, the new ones, or none."""
    new = {file.name for file in stage.iterdir()}
    for name in new:
        sync(stage / name)
    single, index = stem + SUFFIX, stem + _INDEX
    (folder / index).unlink(missing_ok=True)
    if new != {single}:  # Old weights must not meet a new config either.
        (folder / single).unlink(missing_ok=True)
    sync(folder)
    for name in sorted(new, key=lambda name: name in (single, index)):
        (stage / name).replace(folder / name)
    sync(folder)
    numbered = re.compile(re.escape(stem) + r"-\d{5}-of-\d{5}" + re.escape(SUFFIX))
    for file in folder.iterdir():
        if numbered.fullmatch(file.name) and file.name not in new:
            file.unlink()
