"""Tensors in safetensors files, read a slice at a time."""

import base64
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from funcshard.formats import manifest, offline
from funcshard.formats.bounded import parsing, read_json
from funcshard.formats.shards import Reader
from funcshard.formats.values import decode
from funcshard.formats.writing import CODES
from funcshard.runtime.messages import listing
from funcshard.runtime.scratch import Scratch
from funcshard.weights.extra_state import is_key

PathLike = str | os.PathLike[str]

# What transformers and diffusers call their weights, in order of preference.
_USUAL = ("model.safetensors", "diffusion_pytorch_model.safetensors")
ADAPTER = "adapter_model.safetensors"
PIPELINE_ADAPTER = "pytorch_lora_weights.safetensors"
_INDEX = ".index.json"
# With a variant: `.index.fp16.json`, or `.fp16.index.json` from older diffusers.
_ANY_INDEX = re.compile(r".*\.index(\.[^.]+)?\.json")
_SHARD = re.compile(r"(.*)-\d{5,}-of-(\d{5,})((?:\.[^.]+)?\.safetensors)")
_MAX_FILES = 100_000
_FLOATS = ("BF16", "F16", "F32", "F64")
_MAPPED_BYTES = 32 << 20


def as_path(path: PathLike) -> Path:
    """Absolute, so that a later change of the working directory does not move it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not a {type(path).__name__}.")
    if not (text := os.fspath(path)) or "://" in text:
        raise ValueError(f"path must name a place in the file system, not {text!r}.")
    return Path(path).expanduser().absolute()


class Rows(Protocol):
    """A leaf from which a rank takes just its rows, or everything with `[...]`. A tensor is one."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor: ...


class OpenFiles:
    """Keeps files open between reads, since each opening parses a whole header again.

    Pages that were read stay resident while their file is mapped, so all files are closed after
    every `_MAPPED_BYTES`.
    """

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._bytes = 0
        self.scratch = Scratch(torch.device("cpu"))

    def read(self, path: Path, key: str, rows: slice | EllipsisType) -> Tensor:
        """A view of the mapped file. Only the pages that are touched are read from disk."""
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        view = self._open[path].get_tensor(key)[rows]
        self._bytes += view.nbytes
        if self._bytes > _MAPPED_BYTES:
            self._open, self._bytes = {}, 0
        return view


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: torch.Size
    is_float: bool
    """False for floats of one byte, which mean little without their scales."""
    reader: OpenFiles
    dtype: torch.dtype | None = None
    """What to convert to on reading."""
    encoded: str | None = None
    """In place of a tensor, the extra state that `fs.export` put in the header."""

    def origins(self) -> list["Stored"]:
        """The tensors in the files that its values come from."""
        return [self]

    def view(self, rows: slice | EllipsisType) -> Tensor:
        """In the stored dtype, and not copied."""
        return self.reader.read(self.file, self.key, rows)

    def value(self, device: torch.device) -> Any:
        if self.encoded is None:
            return self[...]
        with parsing(f"{self.key} in {self.file} is damaged"):
            return decode(base64.b64decode(self.encoded), device)

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor:
        view = self.view(rows)
        if rows is ...:  # The caller may keep a full leaf, so only slices use scratch memory.
            return view.to(dtype=self.dtype, copy=True)
        return self.reader.scratch.empty(view.shape, self.dtype or view.dtype).copy_(view)


@dataclass(frozen=True, kw_only=True)
class _Computed(Stored):
    sources: Sequence[Stored]
    compute: Callable[[], Tensor]

    def origins(self) -> list[Stored]:
        return [origin for source in self.sources for origin in source.origins()]

    def view(self, rows: slice | EllipsisType) -> Tensor:
        return self.compute()[rows]


def computed(sources: Sequence[Stored], shape: torch.Size, compute: Callable[[], Tensor]) -> Stored:
    """A tensor that is made whole from stored ones whenever a part of it is read."""
    first = sources[0]
    known = first.file, first.key, shape, first.is_float, first.reader
    return _Computed(*known, sources=sources, compute=compute)


def weights_files(paths: Iterable[PathLike]) -> list[list[Path]]:
    """The safetensors files or indexes that `paths` mean, with the shards of one set together."""
    sets: dict[object, list[Path]] = {}
    for path in (Path(path).expanduser() for path in paths):
        files = [_main_file(path) if path.is_dir() else path]
        if (path / ADAPTER).is_file():  # `from_pretrained` loads an adapter beside a model too.
            files.append(path / ADAPTER)
        for file in files:
            if not file.is_file():
                raise FileNotFoundError(
                    f"There are no weights at {file}. For a model on the Hugging Face Hub, pass "
                    "the folder that huggingface_hub.snapshot_download returns."
                )
            shard = _SHARD.fullmatch(file.name)
            key = (file.parent.resolve(), *shard.groups()) if shard else file
            sets[key] = list(dict.fromkeys([*sets.pop(key, ()), file]))
    return list(sets.values())


def is_incomplete(files: Sequence[Path]) -> bool:
    """Whether these are numbered shards without the rest of their set."""
    shard = _SHARD.fullmatch(files[0].name)
    return shard is not None and len(files) < int(shard[2])


def open_weights(*paths: Path) -> dict[str, Stored]:
    """The tensors of some safetensors files, of one index of such files, or of a manifest."""
    if paths[0].name == manifest.NAME:
        return _checkpoint_contents(paths[0])
    files = _indexed_files(paths[0]) if _ANY_INDEX.fullmatch(paths[0].name) else paths
    reader = OpenFiles()
    tensors: dict[str, Stored] = {}
    for file in files:
        contents = _contents(file, reader)
        if twice := sorted(contents.keys() & tensors.keys()):
            raise ValueError(
                f"{file} and {tensors[twice[0]].file} both hold {listing(twice, 3)}, so they are "
                "from different saves. Save or download the model again, into an empty folder."
            )
        tensors |= contents
    return tensors


def _main_file(folder: Path) -> Path:
    if (folder / manifest.NAME).is_file():
        return folder / manifest.NAME
    if newest := max(folder.glob(f"step-*/{manifest.NAME}"), key=_by_step, default=None):
        raise ValueError(f"{folder} is a run folder. Name a checkpoint, such as {newest.parent}.")
    for name in (*_USUAL, ADAPTER):
        for file in (folder / name, folder / (name + _INDEX)):
            if file.is_file():
                return file
    indexes = sorted(folder.glob("[!.]*.safetensors*.index*.json"))
    files = sorted(folder.glob("[!.]*.safetensors"))
    whole = [file for file in files if not _SHARD.fullmatch(file.name)]
    plain = [index for index in indexes if index.name.endswith(f".safetensors{_INDEX}")]
    found = plain or (indexes + whole if indexes else files)
    if len(found) == 1:
        return found[0]
    if names := listing(file.name for file in found):
        if not indexes and not whole:
            raise FileNotFoundError(
                f"{folder} holds shards without their index: {names}. Download that too, or give "
                "`weights` a list of all the shards."
            )
        raise ValueError(f"{folder} holds several sets of weights: {names}. Name one of them.")
    raise FileNotFoundError(
        f"{folder} holds no safetensors file. Pickled weights (.bin, .pt, .ckpt) are never read. "
        "For a diffusers pipeline, name the folder of one model in it, such as `unet`."
    )


def _by_step(file: Path) -> tuple[int, str]:
    return len(file.parent.name), file.parent.name


class _Checkpoint(OpenFiles):
    def __init__(self, reader: Reader, keys: Mapping[str, str]) -> None:
        super().__init__()
        self._reader, self._keys = reader, keys

    def read(self, path: Path, key: str, rows: slice | EllipsisType) -> Tensor:
        return self._reader.rows(self._keys[key], rows)


def _checkpoint_contents(path: Path) -> dict[str, Stored]:
    """Without quantised weights, which do not train, and so are those of the base."""
    reader = offline.open_state(path.parent, None, "Write one with `funcshard export --part`.")
    saved, packed = reader.part, offline.quantised(reader.part)
    keys = {key: at for key, at in offline.state_dict_keys(saved).items() if at not in packed}
    files, contents = _Checkpoint(reader, keys), {}
    for key, at in keys.items():
        dtype, shape, _ = saved.tensors[at]
        contents[key] = Stored(path, key, shape, CODES.get(dtype) in _FLOATS, files)
    for key, at in offline.extra_state_keys(saved).items():
        text = base64.b64encode(reader.rows(at, ...).numpy().data).decode()
        contents[key] = Stored(path, key, torch.Size([0]), False, files, encoded=text)
    return contents


def _indexed_files(index: Path) -> list[Path]:
    with parsing(f"{index} is not an index with a `weight_map`"):
        names = sorted(set(read_json(index)["weight_map"].values()))
        if len(names) > _MAX_FILES:
            raise ValueError(f"it is past the limit of {_MAX_FILES:,} files")
        outside = [name for name in names if Path(name).name != name]
    if not names:
        raise ValueError(f"The `weight_map` of {index} is empty.")
    if outside:
        raise ValueError(f"{index} names files outside its folder: {listing(outside)}.")
    if absent := [name for name in names if not (index.parent / name).is_file()]:
        raise FileNotFoundError(f"{index} names files that are missing: {listing(absent)}.")
    return [index.parent / name for name in names]


def _contents(path: Path, reader: OpenFiles) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt") as file:
            contents = {
                key: Stored(path, key, torch.Size([0]), False, reader, encoded=text)
                for key, text in (file.metadata() or {}).items()
                if is_key(key)
            }
            for key in file.keys():  # noqa: SIM118
                view = file.get_slice(key)
                is_float = view.get_dtype() in _FLOATS
                contents[key] = Stored(path, key, torch.Size(view.get_shape()), is_float, reader)
            return contents
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). If it was cut short or is a Git "
            "LFS pointer, download it again. Pickled weights (.bin, .pt, .ckpt) are never read."
        ) from error
