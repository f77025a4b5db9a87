"""Checks that a stored peft adapter computes the same in this model as where it was trained."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from funcshard.formats.bounded import parsing, read_json
from funcshard.formats.writing import same_bits
from funcshard.module.slots import Slots
from funcshard.runtime.messages import listing
from funcshard.weights.files import ADAPTER, Stored
from funcshard.weights.names import join, unwrap, without_wrappers

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."

# The settings that change an adapter's output and leave no trace in its tensors.
_SETTINGS = (
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "alora_invocation_tokens",
    "layer_replication",
)
# The values of `init_lora_weights` that are known to leave the base's weights as they are.
_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


def active_adapters(model: Any) -> list[str]:
    """Its layers know, however the adapter was added. A learned prompt has none."""
    layers = (each for each in model.modules() if hasattr(type(each), "adapter_layer_names"))
    active = getattr(next(layers, model), "active_adapters", None)
    return active if isinstance(active, list) else list(model.peft_config)


def adapter_keys(root: nn.Module) -> dict[str, list[str]]:
    """By own name, the keys that peft saves the tensors of the active adapters under."""
    keys: dict[str, list[str]] = {}
    root, seen = unwrap(root), set()
    with without_wrappers(root):
        for path, model in root.named_modules():
            if model in seen or not (configs := getattr(model, "peft_config", None)):
                continue
            from peft import get_peft_model_state_dict

            seen.update(model.modules())
            named: list = [*model.named_parameters(remove_duplicate=False)]
            named += model.named_buffers(remove_duplicate=False)
            blanks = {name: torch.empty(t.shape, device="meta") for name, t in named}
            names = {id(blank): name for name, blank in blanks.items()}
            for adapter in active_adapters(model):
                if configs[adapter].is_prompt_learning:
                    continue
                saved = get_peft_model_state_dict(
                    model, blanks, adapter, save_embedding_layers=False
                )
                for key, blank in saved.items():
                    # A folder has `PeftModel`'s prefix, also if the adapter was added in place.
                    short = key.removeprefix(PREFIX)
                    spelt = [join(path, each) for each in (key, PREFIX + short, short)]
                    keys[join(path, names.get(id(blank), key))] = spelt
    return keys


def adapter_of(model: nn.Module) -> dict[str, str]:
    """By name, the adapter that each of peft's own parameters and buffers belongs to."""
    found = {}
    for path, layer in model.named_modules():
        kinds = (
            *getattr(layer, "adapter_layer_names", ()),
            *getattr(layer, "other_param_names", ()),
        )
        for kind in kinds if hasattr(layer, "base_layer") else ():
            if isinstance(holder := getattr(layer, kind, None), nn.Module):
                for key, _ in (*holder.named_parameters(), *holder.named_buffers()):
                    found[join(path, f"{kind}.{key}")] = key.partition(".")[0]
        for key, _ in layer.named_parameters() if path.endswith("prompt_encoder") else ():
            found[join(path, key)] = key.partition(".")[0]
    return found


def check_adapter(model: nn.Module, used: Sequence[Stored], unused: Sequence[Stored]) -> None:
    """The model must have a place for all of a stored adapter, and the same settings."""
    layers = {key for m in model.modules() for key in getattr(m, "adapter_layer_names", ())}
    dropped = [
        entry.key
        for entry in unused
        if entry.file.name == ADAPTER or ".lora_" in entry.key or layers & {*entry.key.split(".")}
    ]
    if dropped:
        raise ValueError(
            f"The model has no place for these parts of the adapter: {listing(dropped, 3)}. "
            "Give it the adapter's own settings, with LoraConfig.from_pretrained(folder), or "
            "load it with peft before fs.init."
        )
    configs = [config for _, config in _configs(model)]
    for file in {entry.file for entry in used if ".lora_" in entry.key}:
        stored = _settings(file)
        for key in stored.keys() & _SETTINGS:
            ours = [json.loads(json.dumps(getattr(c, key))) for c in configs if hasattr(c, key)]
            if ours and stored[key] not in ours:
                raise ValueError(
                    f"{file} was saved with {key}={stored[key]!r}, but the model has {ours[0]!r}. "
                    "Give it the adapter's own settings, with LoraConfig.from_pretrained(folder)."
                )


def check_base(slots: Slots, found: Mapping[str, Stored]) -> None:
    """PiSSA and its like rewrite the base when the adapter is made, and DoRA measures it.

    peft does that again on loading, with the whole base at hand. Here the base must be the one
    that came out of that: the module's own, or one that was saved together with the adapter.
    """
    configs = _configs(slots.model)
    leaf_of = {alias: name for name, aliases in slots.aliases.items() for alias in aliases}
    adapters = (entry for entry in found.values() if ".lora_" in entry.key)
    files = {file: _read(file) for file in {e.file.with_name(CONFIG) for e in adapters}}

    def is_own(name: str) -> bool:
        """Whether the files leave this weight as the module has it."""
        own, weight = slots.read(name), slots.quantised.get(name)
        parts = weight.take_apart(own) if weight else {"": own}
        stored = ((part, found.get(name + suffix)) for suffix, part in parts.items())
        return all(not part.is_meta and same_bits(part, e[...]) for part, e in stored if e)

    for name in slots.parameter_names if configs else ():
        layer, _, rest = name.rpartition(".lora_")
        kind, adapter, *_ = [*rest.split("."), ""]
        base = leaf_of.get(f"{layer}.base_layer.weight")
        config = next((vars(c) for key, c in configs if key == adapter), None)
        if base is None or config is None:
            continue
        file = found[name].file.with_name(CONFIG) if name in found else None
        ours = _rewrite(config)
        theirs = _rewrite(files[file]) if file and files.get(file) else ours
        saved_together = name in found and base in found and "base_layer." in found[base].key
        if theirs and not saved_together and not (theirs == ours and is_own(base)):
            raise ValueError(
                f"The adapter was made with {theirs}, which rewrites the weights of its base, and "
                f"{base} would lack that change. Load the real base and the adapter with peft, "
                "and give fs.init that model without `weights`. Or have peft convert the adapter "
                "to plain LoRA, with save_pretrained's `path_initial_model_for_weight_conversion`."
            )
        measured = kind == "magnitude_vector" or config.get("init_lora_weights") == "mica"
        if measured and not file and not slots.read(name).is_meta and not is_own(base):
            raise ValueError(
                f"peft computed {name} from a base that `weights` would replace. Load the real "
                "base first, add the adapter, and give fs.init that model without `weights`."
            )


def _rewrite(config: Mapping[str, Any]) -> str | None:
    """The setting by which an adapter rewrites its base, if it does."""
    method = str(config.get("init_lora_weights")).lower()
    if method not in _KEEP_THE_BASE:
        return f"init_lora_weights={method!r}"
    return None if config.get("kasa_config") is None else "kasa_config"


def _configs(model: nn.Module) -> list[tuple[str, Any]]:
    """Each adapter's name and config."""
    return [pair for m in model.modules() for pair in vars(m).get("peft_config", {}).items()]


def _settings(file: Path) -> dict[str, Any]:
    """From the config beside an adapter's file, or from its header, where diffusers puts them."""
    with safe_open(file, "pt") as opened, parsing(f"The header of {file} is damaged"):
        noted = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
        settings = {key.rpartition(".")[2]: value for key, value in noted.items()}
    return settings or _read(file.with_name(CONFIG))


def _read(file: Path) -> dict[str, Any]:
    with parsing(f"{file} is not an adapter's config"):
        return dict(read_json(file)) if file.is_file() else {}
