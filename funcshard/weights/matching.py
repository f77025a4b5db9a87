"""Finding a model's tensors in a file that was saved from a related model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from funcshard.functional.messages import listing
from funcshard.functional.slots import Slots, Tree
from funcshard.weights.adapters import check_adapter
from funcshard.weights.files import Stored
from funcshard.weights.renaming import current_names

# What peft and torch.compile add to the names of the model that they wrap.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod)\."
)
# peft leaves an adapter's name out of its file.
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.[^.]+(?=(\.weight|\.bias)?$)|\.modules_to_save\.[^.]+")
_IN_BLOCK = re.compile(r"(?<![^.])\d+\.")


class Match(NamedTuple):
    found: dict[str, Stored]
    """The stored tensor for each parameter and buffer that has one, in the model's dtype."""
    unused: list[Stored]

    def dropped_blocks(self) -> list[str]:
        """The numbered blocks in the files of which nothing was used."""
        used, unused = (
            {e.key[: at.end() - 1]: None for e in entries if (at := _IN_BLOCK.search(e.key))}
            for entries in (self.found.values(), self.unused)
        )
        return [block for block in unused if block not in used]


def loadable(slots: Slots) -> Tree:
    """Old files hold buffers that are no longer saved, and may not fit today's settings."""
    saved = slots.model.state_dict(keep_vars=True) if slots.buffer_names else {}
    persistent = set(map(id, saved.values()))
    return slots.parameters() | {n: b for n, b in slots.buffers().items() if id(b) in persistent}


def match(slots: Slots, stored: Mapping[str, Stored]) -> Match:
    prefix = getattr(slots.model, "base_model_prefix", "")
    known = {**stored, **current_names(slots, stored)}
    tensors = loadable(slots)
    found, misfits = {}, []
    for name, tensor in tensors.items():
        key = next((key for key in _spellings(slots.aliases[name], prefix) if key in known), None)
        if key is None:
            continue
        entry = known[key]
        if entry.shape != tensor.shape:
            misfits.append(f"{name} is {tuple(tensor.shape)} but stored as {tuple(entry.shape)}")
        elif name in slots.parameter_set and entry.is_float != _is_float(tensor):
            misfits.append(f"{name} is {tensor.dtype}, and only one of the two is quantised")
        found[name] = replace(entry, dtype=tensor.dtype)
    if misfits:
        raise ValueError(f"The weights are those of another model: {listing(misfits)}.")
    if not found:
        raise ValueError(
            f"No stored tensor has a name of this model. The file has {listing(stored, 3)}, and "
            f"the model has {listing(slots.aliases, 3)}."
        )
    used = {entry.key for entry in found.values()}
    unused = [entry for entry in stored.values() if entry.key not in used]
    check_adapter(slots.model, list(found.values()), unused)
    _check_not_renamed({n: t for n, t in tensors.items() if n not in found}, unused)
    return Match(found, unused)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _spellings(aliases: list[str], prefix: str) -> Iterator[str]:
    """transformers saves a model with or without its head, so the base's prefix comes and goes."""
    yield from aliases
    yield from (_ADAPTER_NAME.sub(r"\1", name) for name in aliases)
    bare = [_WRAPPERS.sub("", name) for name in aliases]
    yield from bare
    for name in bare if prefix else ():
        yield name.removeprefix(f"{prefix}.")
        yield f"{prefix}.{name}"


def _check_not_renamed(absent: Tree, unused: list[Stored]) -> None:
    """A new head or adapter may start fresh. Blocks that lack just what is left over may not."""
    lacking = {name: t.numel() for name, t in absent.items() if _IN_BLOCK.search(name)}
    spare = {entry.key: entry.shape.numel() for entry in unused if _IN_BLOCK.search(entry.key)}
    if lacking and sum(lacking.values()) == sum(spare.values()):
        raise ValueError(
            f"The file lacks {listing(lacking, 3)}, and seems to hold them under other names: "
            f"{listing(spare, 3)}. Load it with the library that wrote it, and save it again."
        )
