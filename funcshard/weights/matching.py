"""Finding a model's tensors in a file that was saved from a related model."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from funcshard.functional.messages import listing
from funcshard.functional.slots import Slots, Tree
from funcshard.weights.files import Stored

# What peft and torch.compile add to the names of the model that they wrap.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod)\."
)
# peft leaves an adapter's name out of its file.
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.[^.]+(?=(\.weight|\.bias)?$)|\.modules_to_save\.[^.]+")
_IN_BLOCK = re.compile(r"(?<![^.])\d+\.")

CONFIG = "adapter_config.json"

# The settings that change an adapter's output and leave no trace in its tensors.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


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


def current_names(slots: Slots, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The stored tensors that `from_pretrained` would rename, under their new names.

    This is the only use of transformers' table of old names, which is not public.
    """
    model: Any = next((m for m in slots.modules if hasattr(type(m), "can_generate")), None)
    if model is None:
        return {}
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import (
            WeightConverter,
            WeightRenaming,
            rename_source_key,
        )
    except ImportError:  # Before version 5, files have the names of the model.
        return {}

    table = get_model_conversion_mapping(model)
    renamings = [rule for rule in table if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in table if isinstance(rule, WeightConverter)]
    renamed, converted = {}, []
    for key, entry in stored.items():
        name, converter = rename_source_key(key, renamings, converters)
        if name != key and converter is None:
            renamed[name] = entry
        elif name != key:
            converted.append(key)
    if converted:
        raise ValueError(
            f"transformers merges, splits or reorders {listing(converted, 3)} as it loads them, so "
            "they cannot be read by slices. Load the model once with from_pretrained, and write "
            "it with save_pretrained(folder, save_original_format=False)."
        )
    return renamed


def check_adapter(model: nn.Module, used: Sequence[Stored], unused: Sequence[Stored]) -> None:
    """A stored peft adapter must mean in this model what it meant in its own."""
    if dropped := [entry.key for entry in unused if ".lora_" in entry.key]:
        raise ValueError(
            f"The model has no place for these parts of the adapter: {listing(dropped, 3)}. "
            "Give it the adapter's own settings, with LoraConfig.from_pretrained(folder)."
        )
    configs = [c for m in model.modules() for c in vars(m).get("peft_config", {}).values()]
    for file in {entry.file.with_name(CONFIG) for entry in used if ".lora_" in entry.key}:
        stored = _read(file) if file.is_file() else {}
        for key in stored.keys() & _SCALING:
            ours = [getattr(config, key) for config in configs if hasattr(config, key)]
            if ours and stored[key] not in ours:
                raise ValueError(
                    f"{file} has {key}={stored[key]!r}, but the model has {ours[0]!r}. Give it "
                    "the adapter's own settings, with LoraConfig.from_pretrained(folder)."
                )


def _read(file: Path) -> dict[str, object]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is not an adapter's config: {error}") from error
