"""`fs.export`: unsharded weights in files, for use outside funcshard."""

import base64
import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor, nn

from funcshard.checkpoint.libraries import Plain, conventions
from funcshard.distributed.world import check_not_rehearsing
from funcshard.module.attributes import Snapshot
from funcshard.module.select import Selector, select
from funcshard.module.slots import Slots, Tree, as_parameters
from funcshard.module.tracked import is_plain, tags_of
from funcshard.runtime.messages import check_count, listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state.param_group import take_full
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage
from funcshard.step.evaluate import check_weights
from funcshard.weights import extra_state, writing
from funcshard.weights.files import PathLike, as_path
from funcshard.weights.names import own_names, unwrap, without_wrappers
from funcshard.weights.values import encode
from funcshard.weights.writing import CODES, SUFFIX, Form, chunks, header, synced

logger = logging.getLogger("funcshard")

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_NOTES = 64 << 20  # safetensors reads no header of more than 100 MB.


@filtered
def export(
    state: State,
    path: PathLike,
    *,
    weights: str = "params",
    only: Selector | None = None,
    module: str = "",
    dtype: torch.dtype | None = None,
    max_file_size: int = 5_000_000_000,
) -> None:
    """Write ordinary safetensors under the model's `state_dict` names. All ranks must call this.

    Wrappers, such as torch.compile's, leave no trace in the names. Rank 0 writes, and holds one
    full leaf at a time.

    Args:
        path: A file that ends in `.safetensors`, or else a folder. For a model of transformers,
            diffusers or peft, the folder is one that its `from_pretrained` reads.
        weights: As in `fs.bind`. Frozen leaves and buffers are the same for any.
        only: A selector of the parameters and buffers to write, by their names in the state.
        module: The name of a submodule, such as `"unet"`, to export as if it were the model.
        dtype: What to convert floating-point tensors to. By default each keeps the dtype that the
            state holds it in, which for a trainable leaf is fp32.
        max_file_size: In a folder, weights of more bytes than this are split, with an index.
    """
    check_not_rehearsing("export")
    with opened(state, f"an export of {weights}") as storage:
        target, leaves = as_path(path), leaves_of(storage, weights)
        check_count("max_file_size", max_file_size)
        if dtype is not None and dtype not in _FLOATS:
            raise ValueError(f"dtype must be one of {listing(_FLOATS)} or None, not {dtype!r}.")
        model = _submodule(storage.model.slots.model, module)
        one_file = target.name.endswith(SUFFIX)
        if one_file and target.is_dir():
            raise FileExistsError(f"{target} is a folder, where a file is needed.")
        if target.suffix in (".pt", ".pth", ".bin", ".ckpt"):
            raise ValueError(f"An export is not a pickle. Name it {target.with_suffix(SUFFIX)}.")
        library = Plain(model) if one_file else conventions(model)
        folder = target.parent if one_file else target
        stem = target.name.removesuffix(SUFFIX) if one_file else library.stem
        limit = max_file_size if library.splits and not one_file else math.inf

        writes = storage.shard_group.world.rank == 0
        if writes and not one_file:
            library.check_folder(folder)
        names, extras, notes = _choose(storage, leaves, library, only) if writes else ({}, {}, {})
        sources = {key: leaves[name] for key, name in names.items()} | extras
        packed = _packed(storage.model.slots, names, extras)
        forms = {k: _form(k, t, None if k in packed else dtype) for k, t in sources.items()}
        files = writing.divide(forms, stem, limit)
        order = [names.get(key) for keys in files.values() for key in keys]
        order = storage.coordinator.exchange(order)[0]
        if not writes:
            for leaf in order:
                full_leaf(storage, leaves[leaf] if leaf else torch.empty(0))
            return
        with writing.staged(folder, stem) as stage:
            unpacked = ((key, name) for key, name in names.items() if key not in packed)
            parameters = (forms[key] for key, name in unpacked if name in storage.model.leaves)
            library.write_config(stage, _widest_float(parameters))
            for name, contents in files.items():
                _write(stage / name, contents, notes, sources, storage)
                notes = {}
            if len(files) > 1:
                writing.write_index(stage, stem, files)


def _submodule(model: nn.Module, path: str) -> nn.Module:
    """`path` may have the wrappers in it or not."""
    path, model = own_names(model)(path), unwrap(model)
    with without_wrappers(model):
        return model.get_submodule(path)


def leaves_of(storage: Storage, weights: str) -> Tree:
    check_weights(storage, weights)
    trained = storage.masters if weights == "params" else storage.average(weights)
    return storage.frozen.tree | trained | storage.buffers


def full_leaf(storage: Storage, leaf: Tensor) -> Tensor:
    """Gather a leaf after a barrier, so that no rank times out while rank 0 writes a file."""
    storage.coordinator.exchange()
    return take_full(storage.shard_group, leaf)


def _choose(
    storage: Storage, leaves: Tree, library: Plain, only: Selector | None
) -> tuple[dict[str, str], Tree, dict[str, str]]:
    """The leaf to write under each key, the tensors that modules add, and notes for the header.

    The keys come from the model's own `state_dict`, with a meta tensor standing in for each
    parameter and a copy for each buffer.
    """
    slots = storage.model.slots
    if only is None and library.model is unwrap(slots.model):
        _check_nothing_removed(slots)
    blanks = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in leaves.items()}
    blanks |= {name: buffer.clone() for name, buffer in storage.buffers.items()}
    # bitsandbytes reads its small tables as it saves them. Every rank has those whole.
    tables = (name for name, (weight, suffix) in slots.parts.items() if suffix in weight.tables)
    blanks |= {name: leaves[name].clone() for name in tables}
    entries, notes = _state_dict(storage, blanks, library, whole=only is None)
    owners = {_identity(blank): name for name, blank in blanks.items()}
    names, extras, wrapped = {}, {}, []
    for key, tensor in entries.items():
        if not is_plain(type(tensor)):
            wrapped.append(key)
        elif name := owners.get(_identity(tensor)):
            names[key] = name
        elif not tensor.is_meta:
            extras[key] = tensor
        else:
            raise ValueError(
                f"The model computes {key} when it is saved, which fs.export cannot follow. "
                "Use `fs.to_module(state)`, and save that module in its own way."
            )
    chosen = set(blanks if only is None else select(only, blanks, slots.aliases))
    if wrapped and (only is None or not chosen.isdisjoint(slots.parts)):
        raise ValueError(
            f"{listing(wrapped, 3)} are tensor subclasses, which only their library can write. "
            "Export the adapter, leave them out with `only`, or save `fs.to_module(state)`."
        )
    if only is not None:
        names, extras = {key: name for key, name in names.items() if name in chosen}, {}
    elif library.partial:
        _check_nothing_lost(storage, library.model, set(names.values()))
    if not names:
        raise ValueError("There is nothing to export. Check `only` and `module`.")
    return names, extras, notes


def _packed(slots: Slots, names: dict[str, str], extras: Tree) -> set[str]:
    """The keys of quantised weights' parts, which mean nothing in another dtype."""
    keys = {key for key, name in names.items() if name in slots.parts}
    return keys | {key for key in extras if key.rpartition(".")[0] in keys}


def _identity(tensor: Tensor) -> object:
    """The same for a tensor and its `detach()`."""
    if tensor.layout != torch.strided:
        return id(tensor)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), layout


def _state_dict(
    storage: Storage, blanks: Tree, library: Plain, whole: bool
) -> tuple[Tree, dict[str, str]]:
    slots = storage.model.slots
    unpacked = {name: blanks[name] for name in slots.parameter_names if name not in slots.quantised}
    for name, blank in as_parameters(unpacked).items():  # A module may save their attributes too.
        vars(blank).update(tags_of(slots.read(name)))
    with slots.borrowed(), storage.model.attributes.borrowed(Snapshot(slots)):
        storage.model.attributes.put(storage.attributes)
        slots.put_buffers(slots.assembled(blanks))
        with without_wrappers(library.model):
            everything = library.model.state_dict(keep_vars=True)
            tensors = {key: t for key, t in everything.items() if isinstance(t, Tensor)}
            others = {key: value for key, value in everything.items() if key not in tensors}
            return library.entries(tensors), _notes(others, whole and not library.partial)


def _notes(others: Mapping[str, object], wanted: bool) -> dict[str, str]:
    """Extra state that is no tensor goes into the header, where other loaders ignore it."""
    notes = {}
    for key, value in others.items():
        if wanted and extra_state.is_key(key):
            with suppress(TypeError):
                notes[key] = base64.b64encode(encode(value, key)).decode()
    if sum(map(len, notes.values())) > _MAX_NOTES:
        notes = {}
    if notes:
        message = "These are not tensors, so only fs.init(weights=...) will read them: %s"
        logger.warning(message, listing(notes))
    if lost := [key for key in others if key not in notes]:
        logger.warning("These are not tensors, so they are not exported: %s", listing(lost))
    return notes


def _check_nothing_removed(slots: Slots) -> None:
    held = {id(tensor): tensor for tensor in slots.model.parameters()}
    if gone := [name for name in slots.parameter_names if id(slots.read(name)) not in held]:
        raise ValueError(
            f"The module no longer has {listing(gone, 3)}, as after peft's merge_and_unload. Save "
            "the changed module in its own way, or pass only='*' for the state's other leaves."
        )


def _check_nothing_lost(storage: Storage, model: nn.Module, exported: set[str]) -> None:
    inside = {id(tensor) for tensor in model.parameters()}
    slots = storage.model.slots
    changed = storage.altered().union(storage.names) - exported
    changed |= {slots.parts[name][0].name for name in changed if name in slots.parts}
    if lost := [n for n in slots.parameter_names if n in changed and id(slots.read(n)) in inside]:
        raise ValueError(
            f"These leaves train or have changed, but are no part of the adapter: {listing(lost)}. "
            "Export to a `.safetensors` file to keep everything, or pass only='*' to drop them."
        )


def _form(key: str, tensor: Tensor, dtype: torch.dtype | None) -> Form:
    kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
    if kind not in CODES:
        raise ValueError(f"{key} is {kind}, which fs.export cannot write. Use `only`.")
    return dtype if dtype and tensor.dtype in _FLOATS else tensor.dtype, tensor.shape


def _widest_float(forms: Iterable[Form]) -> torch.dtype | None:
    floats = {dtype for dtype, _ in forms if dtype in _FLOATS}
    return reduce(torch.promote_types, floats) if floats else None


def _write(
    path: Path, forms: Mapping[str, Form], notes: dict[str, str], sources: Tree, storage: Storage
) -> None:
    with synced(path) as file:
        file.write(header(forms, {"format": "pt"} | notes))
        for key, (dtype, _) in forms.items():
            file.writelines(
                chunk.data for chunk in chunks(full_leaf(storage, sources[key]).to(dtype))
            )
