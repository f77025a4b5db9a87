"""Finding a model's tensors in a file that was saved from a related model."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from funcshard.module.slots import Slots, Tree, is_persistent
from funcshard.runtime.messages import listing
from funcshard.weights.adapters import check_adapter
from funcshard.weights.extra_state import holders
from funcshard.weights.files import Stored
from funcshard.weights.grown import grown, has_more_rows
from funcshard.weights.names import own_names, stored_names, unfilled_buffers, unwrap
from funcshard.weights.packed import stored_parts

# What peft adds to the names of the model that it wraps.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\."
)
# peft leaves an adapter's name out of its file.
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.[^.]+(?=(\.weight|\.bias)?$)|\.modules_to_save\.[^.]+")
_IN_BLOCK = re.compile(r"(?<![^.])\d+\.")


class Match(NamedTuple):
    found: dict[str, Stored]
    """What is stored for each parameter, buffer and extra state, in the model's dtype."""
    unused: list[Stored]

    def dropped_blocks(self) -> list[str]:
        """The numbered blocks in the files of which nothing was used."""
        used, unused = (
            {e.key[: at.end() - 1]: None for e in entries if (at := _IN_BLOCK.search(e.key))}
            for entries in (self.found.values(), self.unused)
        )
        return [block for block in unused if block not in used]


def loadable(slots: Slots) -> Tree:
    """Parameters and persistent buffers. Old files hold others too, which may be out of date."""
    buffers = slots.buffers()
    persistent = {
        id(buffer)
        for module in slots.modules
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if is_persistent(module, key)
    }
    return slots.leaves() | {n: b for n, b in buffers.items() if id(b) in persistent}


def match(slots: Slots, stored: Mapping[str, Stored], grow: Collection[str] = ()) -> Match:
    """The leaves in `grow` may have more rows than are stored."""
    model, tensors = slots.model, loadable(slots)
    prefix, own_name = getattr(unwrap(model), "base_model_prefix", ""), own_names(model)
    unfilled = [name for name, persistent in unfilled_buffers(model).items() if persistent]
    spellings = {
        name: list(_spellings(list(map(own_name, slots.aliases.get(name, [name]))), prefix))
        for name in (*tensors, *slots.quantised, *unfilled, *holders(model))
    }
    plain_name = stored_names(stored, [key for keys in spellings.values() for key in keys])
    # If two keys are equal without their wrappers, the shorter one wins.
    plain = {plain_name(key): stored[key] for key in sorted(stored, key=len, reverse=True)}
    known = plain | _current_names(slots, plain)

    def find(name: str, spell: Callable[[str], str] = str) -> Stored | None:
        return next((known[key] for key in map(spell, spellings[name]) if key in known), None)

    found = {n: entry for n in spellings if n not in slots.parts and (entry := find(n))}
    for name, weight in slots.quantised.items():
        found.pop(name, None)
        found |= stored_parts(weight, partial(find, name))
    found = _fitted(slots, tensors, found, grow)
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


def _fitted(
    slots: Slots, tensors: Tree, found: dict[str, Stored], grow: Collection[str]
) -> dict[str, Stored]:
    """Each entry in its tensor's shape and dtype. Raises if any cannot be."""
    fitted, misfits, longer = dict(found), [], []
    for name, entry in found.items():
        if (tensor := tensors.get(name)) is None:
            continue
        fitted[name] = replace(entry, dtype=tensor.dtype)
        is_plain = name in slots.parameter_set and name not in slots.parts
        can_grow = is_plain and _is_float(tensor) and has_more_rows(tensor, entry)
        if can_grow and name in grow:
            fitted[name] = grown(fitted[name], tensor.shape)
        elif entry.shape != tensor.shape:
            misfits.append(f"{name} is {tuple(tensor.shape)} but stored as {tuple(entry.shape)}")
            longer += [name] * can_grow
        elif (is_plain or name in slots.parts) and entry.is_float != _is_float(tensor):
            misfits.append(f"{name} is {tensor.dtype}, and only one of the two is quantised")
    if misfits:
        advice = f" If you added rows for new tokens, pass grow={[*grow, *longer]} to fs.init."
        raise ValueError(
            f"The weights are those of another model: {listing(misfits)}."
            f"{advice if len(longer) == len(misfits) else ''}"
        )
    return fitted


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _spellings(aliases: list[str], prefix: str) -> Iterator[str]:
    """The keys that a file may have for a tensor, best first.

    peft drops its adapter's name and wraps the base's layers. transformers saves a model with or
    without its head, so a key may have or lack the base model's `prefix`.
    """
    yield from aliases
    for name in aliases:
        yield (name := _ADAPTER_NAME.sub(r"\1", name))
        yield name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
    bare = [_WRAPPERS.sub("", name) for name in aliases]
    yield from bare
    for name in bare if prefix else ():
        yield name.removeprefix(f"{prefix}.")
        yield f"{prefix}.{name}"


def _check_not_renamed(absent: Tree, unused: list[Stored]) -> None:
    """If blocks lack exactly as many elements as are unused, the file has other names for them."""
    lacking = {name: t.numel() for name, t in absent.items() if _IN_BLOCK.search(name)}
    spare = {entry.key: entry.shape.numel() for entry in unused if _IN_BLOCK.search(entry.key)}
    if lacking and sum(lacking.values()) == sum(spare.values()):
        raise ValueError(
            f"The file lacks {listing(lacking, 3)}, and seems to hold them under other names: "
            f"{listing(spare, 3)}. Load it with the library that wrote it, and save it again."
        )


def _current_names(slots: Slots, stored: Mapping[str, Stored]) -> dict[str, Stored]:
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
