"""Writing safetensors files that survive a power cut, singly or in Hugging Face's layout.

`safetensors.save_file` wants every tensor of a file in host memory at once, and reports a full
disk as an error of its own. Here a file is a header followed by chunks, through ordinary writes.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

CHUNK = 4 << 20
"""How many bytes pass through the host at a time."""

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}

DTYPES = {str(d).removeprefix("torch."): d for d in vars(torch).values() if type(d) is torch.dtype}

Form = tuple[torch.dtype, torch.Size]

SUFFIX = ".safetensors"
_INDEX = f"{SUFFIX}.index.json"


def size_of(form: Form) -> int:
    return form[0].itemsize * form[1].numel()


def aligned(forms: Mapping[str, Form]) -> dict[str, Form]:
    """The widest dtypes first. The format allows no gaps, and readers need aligned tensors."""
    return dict(sorted(forms.items(), key=lambda item: -item[1][0].itemsize))


def header(forms: Mapping[str, Form], metadata: Mapping[str, str]) -> bytes:
    """What precedes the bytes of tensors of these forms, in this order."""
    table: dict[str, object] = {"__metadata__": metadata}
    at = 0
    for key, (dtype, shape) in forms.items():
        end = at + size_of((dtype, shape))
        table[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [at, end]}
        at = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order. It is a view if `tensor` is contiguous."""
    dense = tensor.detach().resolve_conj().contiguous()
    # A lone element counts as contiguous at any stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, true for NaN."""
    return torch.equal(as_bytes(first), as_bytes(second).to(first.device))


def chunks(tensor: Tensor) -> Iterator[np.ndarray]:
    """The bytes of `tensor` on the host."""
    flat = as_bytes(tensor)
    for start in range(0, len(flat), CHUNK):
        yield flat[start : start + CHUNK].cpu().numpy()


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
    shutil.rmtree(stage, ignore_errors=True)  # Left by an export that was killed.
    stage.mkdir(0o700)  # The files get their modes only when they are complete.
    try:
        yield stage
        _swap(stage, folder, stem)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def old_weights(folder: Path, stem: str) -> list[Path]:
    """The safetensors files of the set named `stem`."""
    pattern = re.compile(re.escape(stem) + r"(-\d{5}-of-\d{5})?" + re.escape(SUFFIX))
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return [file for file in files if pattern.fullmatch(file.name) and file.is_file()]


def _swap(stage: Path, folder: Path, stem: str) -> None:
    """Delete the entry point first and move it in last: that is the single file or the index.

    After a kill at any moment, a loader then finds the old weights, the new ones, or none.
    """
    new = {str(file.relative_to(stage)) for file in stage.rglob("*") if file.is_file()}
    old = old_weights(folder, stem)
    strictest = min(old, key=lambda file: file.stat().st_mode & 0o77, default=None)
    for name in new:
        sync(stage / name)
        if like := folder / name if (folder / name).is_file() else strictest:
            keep_access(like, stage / name)
    single, index = stem + SUFFIX, stem + _INDEX
    (folder / index).unlink(missing_ok=True)
    if new != {single}:  # Or old weights could be loaded with the new config.
        (folder / single).unlink(missing_ok=True)
    sync(folder)
    for name in sorted(new, key=lambda name: name in (single, index)):
        make_folder((folder / name).parent)
        (stage / name).replace(folder / name)
    sync(folder)
    for file in old:
        if file.name not in new:
            file.unlink(missing_ok=True)


def keep_access(old: Path, new: Path) -> None:
    """Let only those use `new` who can use `old`: copy its owner, group, mode and access list."""
    status = old.stat()
    with suppress(OSError):  # Only root can give a file away.
        os.chown(new, status.st_uid, -1)
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
    with suppress(PermissionError):  # Some file systems have no modes.
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(status.st_mode & 0o707)


@contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    """Write a file that is on the disk when the block ends."""
    try:
        with open(path, "wb", buffering=1 << 18) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno and not error.filename:  # A failed write does not say where.
            error.filename = str(path)
        raise


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, where a folder is needed. Choose another path.")
    if not folder.exists():
        check_links(folder)
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def check_links(path: Path) -> None:
    """Refuse a dangling link, which may lead to files on a disk that is not mounted."""
    for link in (path, *path.parents):
        if link.is_symlink() and not link.exists():
            raise FileNotFoundError(
                f"{link} links to {link.readlink()}, which is not there. Mount or make that "
                "folder, or remove the link."
            )
