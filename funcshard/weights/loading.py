"""`weights=`: what the files hold for each of a model's tensors, and what they may lack."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from funcshard.distributed.world import rank
from funcshard.module.select import Selector, select
from funcshard.module.slots import Slots
from funcshard.runtime.messages import listing
from funcshard.weights import extra_state, pretrained
from funcshard.weights.adapters import adapter_keys, adapter_of, check_adapter, check_base
from funcshard.weights.files import (
    ADAPTER,
    PIPELINE_ADAPTER,
    PathLike,
    Stored,
    is_incomplete,
    open_weights,
    weights_files,
)
from funcshard.weights.matching import Match, dropped_blocks, fitted, loadable, match
from funcshard.weights.names import bare_name, own_names
from funcshard.weights.own_code import run_own_code
from funcshard.weights.ties import untie

logger = logging.getLogger("funcshard")

Weights = PathLike | Sequence[PathLike]


class Loaded(NamedTuple):
    found: dict[str, Stored]
    """What is stored for each parameter, buffer and extra state, in the model's dtype."""
    unused: list[Stored]
    fresh: list[str]
    folders: list[Path]
    """Those that are in transformers' layout."""
    is_adapter: bool
    """Whether all the files are."""


def look_up(
    slots: Slots,
    optimizer: object,
    weights: Weights | None,
    grow: Selector | None,
    fresh: Selector | None,
) -> tuple[Slots, Loaded | None]:
    """Also returns the model's slots, which are new if the files made it untie or widen a leaf."""
    if weights is None:
        if grow is not None:
            raise ValueError("grow adds rows to what `weights` holds, so it needs `weights` too.")
        return slots, None
    paths: Sequence[Any] = weights if isinstance(weights, list | tuple) else [weights]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            "weights takes the path of a safetensors file or folder, or a list of paths. Load "
            "tensors that are in memory with model.load_state_dict(tensors, assign=True)."
        )
    sets = weights_files(paths)
    contents = [open_weights(*files) for files in sets]
    matched = _match_all(slots, sets, contents)
    if untie(slots, matched.found, optimizer) | pretrained.keep_in_fp32(slots):
        slots = Slots(slots.model)
        matched = _match_all(slots, sets, contents)
    run_own_code(slots, matched)

    unused = list(matched.unused.values())
    left = {(entry.file, entry.key) for entry in unused}
    for stored in contents:
        if all((entry.file, entry.key) in left for entry in stored.values()):
            raise ValueError(
                f"No stored tensor has a name of this model. The file has {listing(stored, 3)}, "
                f"and the model has {listing(slots.aliases, 3)}."
            )
    growing = [] if grow is None else select(grow, slots.leaves(), slots.aliases)
    new = [] if fresh is None else _select_fresh(slots, fresh)
    found = {name: next(iter(entries.values())) for name, entries in matched.found.items()}
    used = [origin for entry in found.values() for origin in entry.origins()]
    found = fitted(slots, found, growing, new)
    check_adapter(slots.model, used, unused)
    check_base(slots, found)
    _check_no_bias_dropped(slots, matched)
    if (dropped := dropped_blocks(used, unused)) and rank() == 0:
        logger.warning("The model has no place for these blocks of `weights`: %s", listing(dropped))
    folders = [files[0].parent for files in sets if pretrained.has_config(files[0])]
    is_adapter = all(files[0].name in (ADAPTER, PIPELINE_ADAPTER) for files in sets)
    return slots, Loaded(found, unused, new, folders, is_adapter)


def _match_all(slots: Slots, sets: list[list[Path]], contents: list[dict[str, Stored]]) -> Match:
    """Where several files hold a tensor, the last one wins."""
    merged = Match({}, {})
    for files, stored in zip(sets, contents, strict=True):
        found, unused = match(slots, stored, pretrained.has_config(files[0]))
        absent = [name for name in loadable(slots) if name not in found and ".lora_" not in name]
        if absent and is_incomplete(files):
            raise ValueError(
                f"{min(files)} is one shard of several, and {listing(absent, 3)} must be in the "
                "others. Give `weights` the folder that has all of them and their index."
            )
        merged.found.update(found)
        merged.unused.update(unused)
    return merged


def _select_fresh(slots: Slots, fresh: Selector) -> list[str]:
    keys = extra_state.holders(slots.model)
    tensors = loadable(slots) | dict.fromkeys(keys, torch.empty(0))
    return select(fresh, tensors, slots.aliases | {key: [key] for key in keys})


def _check_no_bias_dropped(slots: Slots, matched: Match) -> None:
    """A layer that was built without its bias or gain would compute something else."""
    own_name = own_names(slots.model)
    lacking = {
        bare_name(own_name(f"{path}.{key}".lstrip(".")))
        for path, layer in slots.named_modules.items()
        for key in ("weight", "bias")
        if type(layer).__module__.startswith("torch.nn.modules") and getattr(layer, key, 0) is None
    }
    if dropped := [entry.key for key, entry in matched.unused.items() if key in lacking]:
        raise ValueError(
            f"`weights` holds {listing(dropped, 3)}, and the model's layers were built without "
            "them. Build the model with the settings that it was saved with."
        )


def check_absent(slots: Slots, loaded: Loaded, frozen: set[str], blank: set[str]) -> None:
    """Refuse to leave a tensor without its stored value, unless there is a reason to."""
    found, model = loaded.found, slots.model
    # Only an export can hold extra state that is no tensor.
    holders = extra_state.holders(model).items()
    extra = [k for k, m in holders if k not in found and torch.is_tensor(m.get_extra_state())]
    absent = [name for name in loadable(slots) if name not in found] + extra
    absent = [n for n in absent if n not in loaded.fresh and not n.endswith("num_batches_tracked")]
    if not absent:
        return
    adapters, own_name, ties = adapter_of(model), own_names(model), pretrained.declared_ties(model)
    # A tie that was lost on `meta` gets an error of its own.
    absent = [n for n in absent if not (n in ties and n in blank and len(slots.aliases[n]) == 1)]
    stored_adapters = {adapters[name] for name in found if name in adapters}
    saved = adapter_keys(model) if stored_adapters else {}
    expected = pretrained.expected_absent(model, loaded.folders)
    # Such files hold only what was trained, and the module has the base that it was trained on.
    is_addition = loaded.is_adapter or (not loaded.unused and frozen.isdisjoint(found))

    def may_lack(name: str) -> bool:
        if name in adapters:
            return adapters[name] not in stored_adapters or own_name(name) not in saved
        # peft keeps a frozen original beside the copy of a new head that it trains.
        stays = name in frozen and ".original_module." not in name
        if bare_name(own_name(name)) in expected:
            return not (stays and name in blank and name in slots.parameter_set)
        is_base = loaded.is_adapter or name in frozen or (frozen and name not in slots.own)
        return bool(is_addition and is_base) and name not in blank

    if lost := [name for name in absent if not may_lack(name)]:
        spare = listing(entry.key for entry in loaded.unused)
        is_random = frozen.issuperset(lost) and blank.issuperset(lost)
        raise ValueError(
            f"`weights` lacks {'these frozen leaves, which would stay random: ' * is_random}"
            f"{listing(lost)}.{spare and f' It holds tensors under other names: {spare}.'} Check "
            "that it is this model's. If those are meant to start anew, as a new head is, pass "
            f"fresh={[*loaded.fresh, *lost] if len(lost) <= 8 else '[their names]'} to fs.init."
        )
    if (heads := [n for n in absent if bare_name(own_name(n)) in expected]) and rank() == 0:
        logger.warning("As in from_pretrained, these start fresh: %s", listing(heads))
