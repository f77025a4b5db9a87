"""Tensors in safetensors files, read a slice at a time."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from funcshard.functional.messages import listing

PathLike = str | os.PathLike[str]

# What transformers and diffusers call their weights, in order of preference.
_USUAL = ("model.safetensors", "diffusion_pytorch_model.safetensors")
_INDEX = ".index.json"


class Rows(Protocol):
    """A leaf from which a rank takes just its rows, or everything with `[...]`. A tensor is one."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor: ...


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: torch.Size
    is_float: bool
    dtype: torch.dtype | None = None
    """What to convert to on reading."""

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor:
        # Opened for each read, because pages that were read stay resident while a file is mapped.
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.key)[rows].to(dtype=self.dtype, copy=True)


def open_weights(path: PathLike) -> dict[str, Stored]:
    """The tensors of a safetensors file, an index of such files, or a folder with either."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = _main_file(path)
    if not path.is_file():
        raise FileNotFoundError(
            f"There are no weights at {path}. For a model on the Hugging Face Hub, pass the folder "
            "that huggingface_hub.snapshot_download returns."
        )
    files = _indexed_files(path) if path.name.endswith(_INDEX) else [path]
    return {key: stored for file in files for key, stored in _contents(file).items()}


def _main_file(folder: Path) -> Path:
    for name in _USUAL:
        for file in (folder / name, folder / (name + _INDEX)):
            if file.is_file():
                return file
    for pattern in (f"[!.]*.safetensors{_INDEX}", "[!.]*.safetensors"):
        if len(found := sorted(folder.glob(pattern))) > 1:
            names = listing(file.name for file in found)
            raise ValueError(f"{folder} holds several sets of weights: {names}. Name one of them.")
        if found:
            return found[0]
    raise FileNotFoundError(
        f"{folder} holds no safetensors file. Pickled weights (.bin, .pt, .ckpt) are never read. "
        "For a diffusers pipeline, name the folder of one model in it, such as `unet`."
    )


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).name != name]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index with a `weight_map`: {error!r}") from error
    if outside:
        raise ValueError(f"{index} names files outside its folder: {listing(outside)}.")
    if absent := [name for name in names if not (index.parent / name).is_file()]:
        raise FileNotFoundError(f"{index} names files that are missing: {listing(absent)}.")
    return [index.parent / name for name in names]


def _contents(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: Stored(path, key, torch.Size(s.get_shape()), "F" in s.get_dtype())
                for key, s in slices.items()
            }
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). If it was cut short or is a Git "
            "LFS pointer, download it again. Pickled weights (.bin, .pt, .ckpt) are never read."
        ) from error
