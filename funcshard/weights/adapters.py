"""Checking that a stored peft adapter means in this model what it meant in its own."""

import json
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from funcshard.functional.messages import listing
from funcshard.weights.files import Stored

CONFIG = "adapter_config.json"

# The settings that change an adapter's output and leave no trace in its tensors.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


def check_adapter(model: nn.Module, used: Sequence[Stored], unused: Sequence[Stored]) -> None:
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
