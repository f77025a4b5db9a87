"""Running a module's own `_load_from_state_dict`, `load_state_dict` and hooks on stored tensors.

They get views of the mapped files, with `assign=True`. So what they pass on, rename or transpose
is still read by slices, and only what they compute takes memory.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from funcshard.formats.writing import same_bits
from funcshard.module.initialise import blank_like, is_blank
from funcshard.module.slots import Slots, Tree, is_persistent
from funcshard.runtime.messages import listing
from funcshard.weights.custom_io import LOADING, custom_code, has_load_hooks, users_code
from funcshard.weights.files import Stored, computed
from funcshard.weights.matching import Match
from funcshard.weights.names import bare_name, join, own_names, unwrap, without_wrappers


def run_own_code(slots: Slots, match: Match) -> None:
    """Update `match` with what the modules that have such code make of it."""
    root, own_name = unwrap(slots.model), own_names(slots.model)
    parents = {key.rpartition(".")[0] for key in match.unused}

    def scopes(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        renames = has_load_hooks(module) and bare_name(join(path, ""))[:-1] in parents
        if renames or users_code(module, LOADING):
            yield path, module
        else:
            for key, child in module.named_children():
                yield from scopes(join(path, key), child)

    names = {own_name(a): (name, a) for name, aliases in slots.aliases.items() for a in aliases}
    with without_wrappers(root):
        for path, module in list(scopes("", root)):
            prefix = join(path, "")
            inside = {k.removeprefix(prefix): v for k, v in names.items() if k.startswith(prefix)}
            with slots.borrowed():
                _load(slots, match, module, prefix, inside)


def _load(
    slots: Slots, match: Match, module: nn.Module, prefix: str, inside: dict[str, tuple[str, str]]
) -> None:
    """`inside` has the leaf and the alias for each key of the module's `state_dict`."""
    code = listing(custom_code(module, LOADING), 3) or "torch's hook"
    advice = "Build the model on the CPU, and call model.load_state_dict before fs.init."
    if any(name in slots.parts for name, _ in inside.values()):
        if not custom_code(module, LOADING):  # bitsandbytes' hook, for a form that it has dropped.
            return
        raise ValueError(f"`weights` cannot run {code} on quantised weights. {advice}")
    spare = {
        key.removeprefix(start): key
        for start in (bare_name(prefix), prefix)
        for key, entry in match.unused.items()
        if key.startswith(start) and entry.encoded is None
    }
    given = {short: match.unused[key] for short, key in spare.items()}
    for key, (name, alias) in inside.items():
        if entries := match.found.get(name):
            given[key] = entries.get(alias) or next(iter(entries.values()))
    if not given:
        return

    # torch calls an override of `load_state_dict` only on the outermost module.
    load = partial(nn.Module.load_state_dict, module) if prefix else module.load_state_dict
    takes = inspect.signature(load).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    options = {k: v for k, v in (("strict", False), ("assign", True)) if k in takes or passes_on}
    own = {name: slots.read(name) for name, _ in inside.values()}
    unsaved = {
        name
        for key, (name, _) in inside.items()
        if not is_persistent(module.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2])
    }
    coded = {path for path, each in module.named_modules() if users_code(each, LOADING)}
    # The code may write to its own module's tensors. The others are only replaced.
    written = {n for k, (n, _) in inside.items() if k.rpartition(".")[0] in coded}
    before = {
        name: _stand_in(tensor, "assign" not in options or name in written)
        for name, tensor in own.items()
    }
    slots.put(before)
    views: Tree = {key: entry.view(...) for key, entry in given.items()}
    mapped = {view.untyped_storage().data_ptr() for view in views.values()}
    late = slots.late_buffers()
    try:
        with torch.device("cpu"):
            report = load(views, **options)
    except RuntimeError as error:
        raise ValueError(f"{code} failed on `weights`: {error}\n{advice}") from error

    missing = {inside[key][0] for key in getattr(report, "missing_keys", ()) if key in inside}
    values = {name: value for name, value in slots.late_buffers().items() if name not in late}
    for name, tensor in own.items():
        match.found.pop(name, None)
        held = [holder[key] for holder, key in slots.places[name]]
        value = next((each for each in held if each is not before[name]), before[name])
        if value is None:
            continue
        is_given = value.untyped_storage().data_ptr() in mapped
        is_kept = (
            (name in missing or name in unsaved) and not tensor.is_meta and same_bits(value, tensor)
        )
        if is_given or not (is_kept or is_blank(value)):
            values[name] = value
    sources = {inside[key][0]: entry for key, entry in given.items() if key in inside}
    for name, value in values.items():
        match.found[name] = {name: _held(sources.get(name) or given[min(given)], value.detach())}
    for short in spare.keys() - set(getattr(report, "unexpected_keys", ())):
        del match.unused[spare[short]]


def _stand_in(own: Tensor, writable: bool) -> Tensor:
    """A tensor that is not `writable` takes no memory, and raises if it is copied into."""
    if not own.is_meta:
        value = own.detach().to("cpu", copy=True)
    elif writable:
        value = blank_like(own)
    else:
        value = blank_like(own.new_empty(())).expand(own.shape)
    return nn.Parameter(value, own.requires_grad) if isinstance(own, nn.Parameter) else value


def _held(source: Stored, value: Tensor) -> Stored:
    is_float = value.is_floating_point() and value.itemsize > 1
    return replace(computed([source], value.shape, lambda: value), is_float=is_float)
