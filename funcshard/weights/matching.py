"""Finding a model's tensors in a file that was saved from a related model."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from funcshard.module.slots import Slots, Tree, is_persistent
from funcshard.runtime.messages import listing
from funcshard.weights.adapters import adapter_keys
from funcshard.weights.extra_state import holders
from funcshard.weights.files import Stored
from funcshard.weights.grown import grown, has_more_rows
from funcshard.weights.names import bare_name, own_names, stored_names, unfilled_buffers, unwrap
from funcshard.weights.packed import stored_parts
from funcshard.weights.pretrained import converted

_IN_BLOCK = re.compile(r"(?<![^.])\d+\.")
_COPY = re.compile(r"(?<![^.])modules_to_save\.[^.]+\.")


class Match(NamedTuple):
    found: dict[str, dict[str, Stored]]
    """For each parameter, buffer and extra state, what is stored under each of its names."""
    unused: dict[str, Stored]
    """By their keys without torch's wrappers."""


def dropped_blocks(used: Iterable[Stored], unused: Iterable[Stored]) -> list[str]:
    """The numbered blocks in the files of which nothing was used."""
    kept, left = (
        {e.key[: at.end() - 1]: None for e in entries if (at := _IN_BLOCK.search(e.key))}
        for entries in (used, unused)
    )
    return [block for block in left if block not in kept]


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


def match(slots: Slots, stored: Mapping[str, Stored], has_config: bool) -> Match:
    model = slots.model
    prefix, own_name = getattr(unwrap(model), "base_model_prefix", ""), own_names(model)
    unfilled = [name for name, persistent in unfilled_buffers(model).items() if persistent]
    aliases = {
        name: slots.aliases.get(name, [name])
        for name in (*loadable(slots), *slots.quantised, *unfilled, *holders(model))
    }
    by_peft = adapter_keys(model)
    spellings = {
        alias: list(_spellings(own_name(alias), by_peft, prefix))
        for names in aliases.values()
        for alias in names
    }
    plain_name = stored_names(stored, [key for keys in spellings.values() for key in keys])
    # If two keys are equal without their wrappers, the shorter one wins.
    plain = {plain_name(key): stored[key] for key in sorted(stored, key=len, reverse=True)}
    known, used = converted(model, plain, has_config), set[str]()

    def find(names: Iterable[str], spell: Callable[[str], str] = str) -> Stored | None:
        keys = (spell(key) for name in names for key in spellings[name])
        entry = next((known[key] for key in keys if key in known), None)
        used.update(origin.key for origin in (entry.origins() if entry else ()))
        return entry

    found = {
        name: entries
        for name, names in aliases.items()
        if name not in slots.parts and name not in slots.quantised
        if (entries := {alias: entry for alias in names if (entry := find([alias]))})
    }
    for name, weight in slots.quantised.items():
        parts = stored_parts(weight, partial(find, aliases[name]))
        found |= {part: {part: entry} for part, entry in parts.items()}
    # peft's copy of a tied head starts from the head, which a file has under its other name.
    leaf_of = {alias: name for name, names in aliases.items() for alias in names}
    for name in aliases.keys() - found.keys():
        if original := found.get(leaf_of.get(_COPY.sub("original_module.", name), name)):
            found[name] = {name: next(iter(original.values()))}
    found = {name: found[name] for name in aliases if name in found}
    return Match(found, {key: entry for key, entry in plain.items() if entry.key not in used})


def fitted(
    slots: Slots, found: dict[str, Stored], grow: Collection[str], fresh: Collection[str]
) -> dict[str, Stored]:
    """Each entry in its tensor's shape and dtype.

    The leaves in `grow` may have more rows than are stored, and those in `fresh` any other shape.
    """
    tensors, result, misfits, longer, other = loadable(slots), dict(found), [], [], []
    for name, entry in found.items():
        if (tensor := tensors.get(name)) is None:
            continue
        result[name] = replace(entry, dtype=tensor.dtype)
        is_plain = name in slots.parameter_set and name not in slots.parts
        can_grow = is_plain and _is_float(tensor) and has_more_rows(tensor, entry)
        if can_grow and name in grow:
            result[name] = grown(result[name], tensor.shape)
        elif entry.shape != tensor.shape and name in fresh:
            del result[name]
        elif entry.shape != tensor.shape:
            misfits.append(f"{name} is {tuple(tensor.shape)} but stored as {tuple(entry.shape)}")
            longer += [name] * can_grow
            other += [name] * (name not in grow and not _IN_BLOCK.search(name))
        elif (is_plain or name in slots.parts) and entry.is_float != _is_float(tensor):
            misfits.append(f"{name} is {tensor.dtype}, and only one of the two is quantised")
    advice = ""
    if len(longer) == len(misfits):
        advice += f" If you added rows for new tokens, pass grow={[*grow, *longer]} to fs.init."
    if len(other) == len(misfits):
        advice += f" For a new head, pass fresh={[*fresh, *other]}."
    if misfits:
        raise ValueError(f"The weights are those of another model: {listing(misfits)}.{advice}")
    return result


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _spellings(name: str, by_peft: Mapping[str, list[str]], prefix: str) -> Iterator[str]:
    """The keys that a file may have for a tensor, best first.

    transformers saves a model with or without its head, so a key may have or lack the base
    model's `prefix`.
    """
    yield name
    yield from by_peft.get(name, ())
    yield (bare := bare_name(name))
    yield name.removeprefix("base_model.")  # As under a learned prompt.
    if prefix:
        yield bare.removeprefix(f"{prefix}.")
        yield f"{prefix}.{bare}"
