"""transformers keeps old names in its files, and has a table that turns them into today's.

This is the only use of that table, which is not part of its public interface.
"""

from collections.abc import Mapping
from typing import Any

from funcshard.functional.messages import listing
from funcshard.functional.slots import Slots
from funcshard.weights.files import Stored


def current_names(slots: Slots, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The stored tensors that `from_pretrained` would rename, under their new names."""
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
