"""Finding a quantised weight's parts in the files of a model that was saved quantised."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

from funcshard.formats.bounded import parsing
from funcshard.formats.writing import DTYPES
from funcshard.module.quantised import FourBit, Quantised
from funcshard.runtime.messages import listing
from funcshard.weights.files import Stored

_MAX_SETTINGS = 1 << 12
"""In bytes. bitsandbytes writes about 200."""


@dataclass(frozen=True, kw_only=True)
class _Number(Stored):
    number: float

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor:
        return torch.tensor(self.number, dtype=self.dtype, device="cpu")


def stored_parts(
    weight: Quantised, find: Callable[[Callable[[str], str]], Stored | None]
) -> dict[str, Stored]:
    """All the parts by their leaves' names, or none, since scales only fit their own values.

    `find(spell)` is what the files hold under `spell(name)`, for any name of the weight.
    """

    def part(suffix: str) -> Stored | None:
        return find(lambda name: weight.stored_name(name, suffix))

    parts = {suffix: entry for suffix in weight.suffixes if (entry := part(suffix))}
    if not parts and find(str) is None:
        return {}
    missing = [suffix for suffix in weight.suffixes if suffix not in parts]
    if isinstance(weight, FourBit):
        suffix = f".quant_state.bitsandbytes__{weight.settings.quant_type}"
        if entry := part(suffix):
            parts |= _take_settings(weight, entry)
        missing = [each for each in weight.suffixes if each not in parts] + [suffix] * (not entry)
    if missing:
        raise ValueError(
            f"{weight.name} is quantised in the model, but in `weights` it is not, or in another "
            f"way: they lack {listing(weight.stored_name(weight.name, s) for s in missing)}. Load "
            "the model with its library, or give `weights` a folder that this model was saved to."
        )
    return {weight.name + suffix: entry for suffix, entry in parts.items()}


def _take_settings(weight: FourBit, entry: Stored) -> dict[str, Stored]:
    """Check the JSON that bitsandbytes stores as a tensor. Returns the nested offset from it."""
    ours = weight.settings
    with parsing(f"{entry.key} in {entry.file} is damaged"):
        if entry.shape.numel() > _MAX_SETTINGS:
            raise ValueError(f"it is past the limit of {_MAX_SETTINGS:,} bytes")
        stored = json.loads(entry[...].numpy().tobytes())
        dtype, offset = DTYPES[stored["dtype"]], float(stored.get("nested_offset", 0))
        theirs = tuple(stored["shape"]), stored["blocksize"], "nested_offset" in stored
    if theirs != (tuple(ours.shape), ours.blocksize, ours.nested):
        raise ValueError(
            f"The shape, block size and double quantisation of {weight.name} are {theirs} in "
            f"`weights`, but {tuple(ours.shape), ours.blocksize, ours.nested} in the model. Build "
            "it with the `quantization_config` that it was saved with."
        )
    ours.dtype = dtype  # That of the weight before it was quantised, which only the file knows.
    number = _Number(entry.file, entry.key, torch.Size(), True, entry.reader, number=offset)
    return {".nested_offset": number} if ours.nested else {}
