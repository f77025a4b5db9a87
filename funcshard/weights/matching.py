"""Finding a model's tensors in a file that was saved from a related model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from funcshard.functional.messages import listing
from funcshard.functional.slots import Slots
from funcshard.weights.files import Stored

# What peft and torch.compile add to the names of the model that they wrap.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod)\."
)


def match(slots: Slots, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The stored tensor for each parameter and buffer that has one, in the model's dtype."""
    prefix = getattr(slots.model, "base_model_prefix", "")
    found, misfits = {}, []
    for name, tensor in (slots.parameters() | slots.buffers()).items():
        key = next((key for key in _spellings(slots.aliases[name], prefix) if key in stored), None)
        if key is None:
            continue
        entry = stored[key]
        if entry.shape != tensor.shape:
            misfits.append(f"{name} is {tuple(tensor.shape)} but stored as {tuple(entry.shape)}")
        elif name in slots.parameter_set and entry.is_float != tensor.is_floating_point():
            misfits.append(f"{name} is {tensor.dtype}, and only one of the two is quantised")
        found[name] = replace(entry, dtype=tensor.dtype)
    if misfits:
        raise ValueError(f"The weights are those of another model: {listing(misfits)}.")
    if not found:
        raise ValueError(
            f"No stored tensor has a name of this model. The file has {listing(stored, 3)}, and "
            f"the model has {listing(slots.aliases, 3)}."
        )
    return found


def _spellings(aliases: list[str], prefix: str) -> Iterator[str]:
    """transformers saves a model with or without its head, so the base's prefix comes and goes."""
    yield from aliases
    bare = [_WRAPPERS.sub("", name) for name in aliases]
    yield from bare
    for name in bare if prefix else ():
        yield name.removeprefix(f"{prefix}.")
        yield f"{prefix}.{name}"
