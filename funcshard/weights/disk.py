"""Paths as users type them, and writes that survive a power cut."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from funcshard.weights.files import PathLike


def as_path(path: PathLike) -> Path:
    """Absolute, so that a later change of the working directory does not move it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not a {type(path).__name__}.")
    if not (text := os.fspath(path)) or "://" in text:
        raise ValueError(f"path must name a place in the file system, not {text!r}.")
    return Path(path).expanduser().absolute()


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
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
