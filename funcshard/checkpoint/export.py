"""`fs.export`: unsharded weights in files, for use outside funcshard."""

import base64
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funcshard.checkpoint.libraries import MAIN_STEMS, Plain, conventions
from funcshard.distributed.world import check_not_rehearsing
from funcshard.formats import writing
from funcshard.formats.values import encode
from funcshard.formats.writing import CODES, SUFFIX, Form, chunks, header, synced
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
from funcshard.weights import extra_state, pretrained
from funcshard.weights.files import PathLike, as_path, open_weights
from funcshard.weights.names import own_names, unwrap, without_wrappers
from funcshard.weights.traced import Recipe, Trace

logger = logging.getLogger("funcshard")

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_NOTES = 64 << 20  # safetensors reads no header of more than 100 MB.
_IN_ITS_OWN_WAY = "Use `fs.to_module(state)`, and save that module in its own way."


class _Entry(NamedTuple):
    tensor: Tensor
    """Its values, or a meta tensor of its form."""
    recipe: Recipe | None = None

    @property
    def leaves(self) -> tuple[str, ...]:
        return self.recipe.sources if self.recipe else ()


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
    """Write ordinary safetensors as the model's library does. All ranks must call this.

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
        library = conventions(model, module, target)
        folder = target.parent if one_file else target
        stem = target.name.removesuffix(SUFFIX) if one_file else library.stem
        limit = max_file_size if library.splits and not one_file else math.inf

        if storage.shard_group.world.rank != 0:
            for needed in storage.coordinator.exchange(None)[0]:
                _gather(storage, leaves, needed)
            return
        if not one_file or library.partial:
            library.check_folder(folder)
        entries, notes = _choose(storage, leaves, library, only)
        # A config that this export does not replace describes the weights that are there.
        is_foreign = type(library) is Plain and (folder / pretrained.CONFIG).exists()
        if stem in MAIN_STEMS and (only is not None or module or is_foreign):
            _check_nothing_replaced(folder, stem, entries)
        packed = _packed(storage.model.slots, entries)
        forms = {k: _form(k, e.tensor, None if k in packed else dtype) for k, e in entries.items()}
        files = writing.divide(forms, stem, limit)
        order = [entries[key] for keys in files.values() for key in keys]
        with writing.staged(folder, stem) as stage:
            weights_of = storage.model.leaves.keys()
            keys = (k for k, e in entries.items() if k not in packed and weights_of & {*e.leaves})
            library.write_config(stage, _widest_float(map(forms.__getitem__, keys)))
            values = _values(storage, leaves, order)
            for name, contents in files.items():
                _write(stage / name, contents, notes, values)
                notes = {}
            if len(files) > 1:
                writing.write_index(stage, stem, files)
            library.finish(stage)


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


def _gather(storage: Storage, leaves: Tree, names: Iterable[str]) -> Tree:
    storage.coordinator.exchange()  # So that no rank times out while rank 0 writes.
    return {name: take_full(storage.shard_group, leaves[name]) for name in names}


def _values(storage: Storage, leaves: Tree, entries: list[_Entry]) -> Iterator[Tensor]:
    """Neighbours that come from the same leaves, as a layer's experts do, gather them once."""
    sources = [entry.leaves for entry in entries]
    needs = [() if now == last else now for last, now in pairwise([(), *sources])]
    storage.coordinator.exchange(needs)
    full: Tree = {}
    done: dict[Any, Any] = {}
    for (tensor, recipe), needed in zip(entries, needs, strict=True):
        if needed:
            full, done = {}, {}
        full |= _gather(storage, leaves, needed)
        if not (recipe and tensor.is_meta):
            yield tensor
        elif recipe.call is None:
            yield full[recipe.sources[0]]
        else:  # The code may mix the leaves with tensors that it made on the CPU.
            full = {name: leaf.cpu() for name, leaf in full.items()}
            yield recipe.compute(full, done)


def _choose(
    storage: Storage, leaves: Tree, library: Plain, only: Selector | None
) -> tuple[dict[str, _Entry], dict[str, str]]:
    """What to write under each key, and notes for the header.

    The model's own `state_dict` and its library's conversions run with a meta tensor standing in
    for each parameter, and a copy for each buffer.
    """
    slots = storage.model.slots
    if only is None and library.model is unwrap(slots.model):
        _check_nothing_removed(slots)
    blanks = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in leaves.items()}
    blanks |= {name: buffer.clone() for name, buffer in storage.buffers.items()}
    # bitsandbytes reads its small tables as it saves them. Every rank has those whole.
    tables = (name for name, (weight, suffix) in slots.parts.items() if suffix in weight.tables)
    blanks |= {name: leaves[name].clone() for name in tables}
    trace = Trace(blanks)
    tensors, notes = _state_dict(storage, blanks, library, trace, whole=only is None)
    wrapped = [key for key, tensor in tensors.items() if not is_plain(type(tensor))]
    entries = {k: _Entry(t, trace.recipe(t)) for k, t in tensors.items() if is_plain(type(t))}
    if unknown := [
        key for key, entry in entries.items() if entry.tensor.is_meta and not entry.recipe
    ]:
        raise ValueError(
            f"The model computes {listing(unknown, 3)} when it is saved, in a way that fs.export "
            f"cannot follow. {_IN_ITS_OWN_WAY}"
        )
    chosen = set(blanks if only is None else select(only, blanks, slots.aliases))
    if wrapped and (only is None or not chosen.isdisjoint(slots.parts)):
        raise ValueError(
            f"{listing(wrapped, 3)} are tensor subclasses, which only their library can write. "
            "Export the adapter, leave them out with `only`, or save `fs.to_module(state)`."
        )
    if only is not None:
        entries = {key: entry for key, entry in entries.items() if chosen & {*entry.leaves}}
    exported = {name for entry in entries.values() for name in entry.leaves}
    if only is None and library.partial:
        _check_nothing_lost(storage, library.model, exported)
    if not exported:
        raise ValueError("There is nothing to export. Check `only` and `module`.")
    return entries, notes


def _packed(slots: Slots, entries: Mapping[str, _Entry]) -> set[str]:
    """The keys of quantised weights' parts, which mean nothing in another dtype."""
    keys = {key for key, entry in entries.items() if slots.parts.keys() & {*entry.leaves}}
    return keys | {k for k, e in entries.items() if not e.recipe and k.rpartition(".")[0] in keys}


def _state_dict(
    storage: Storage, blanks: Tree, library: Plain, trace: Trace, whole: bool
) -> tuple[Tree, dict[str, str]]:
    slots = storage.model.slots
    unpacked = {name: blanks[name] for name in slots.parameter_names if name not in slots.quantised}
    for name, blank in as_parameters(unpacked).items():  # A module may save their attributes too.
        vars(blank).update(tags_of(slots.read(name)))
    with slots.borrowed(), storage.model.attributes.borrowed(Snapshot(slots)):
        storage.model.attributes.put(storage.attributes)
        slots.put_buffers(slots.assembled(blanks))
        try:
            with without_wrappers(library.model), trace:
                everything = library.model.state_dict(keep_vars=True)
                tensors = {key: t for key, t in everything.items() if isinstance(t, Tensor)}
                entries = library.entries(tensors)
        except RuntimeError as error:
            if "meta" not in str(error).lower():
                raise
            message = f"The model reads its weights as it is saved ({error}). {_IN_ITS_OWN_WAY}"
            raise ValueError(message) from error
        others = {key: value for key, value in everything.items() if key not in tensors}
        return entries, _notes(others) if whole and not library.partial else {}


def _notes(others: Mapping[str, object]) -> dict[str, str]:
    """Extra state that is no tensor goes into the header, where other loaders ignore it."""
    notes = {}
    for key in filter(extra_state.is_key, others):
        with suppress(TypeError):
            notes[key] = base64.b64encode(encode(others[key], key)).decode()
    if sum(map(len, notes.values())) > _MAX_NOTES:
        notes = {}
    if lost := [key for key in others if key not in notes]:
        raise ValueError(
            f"A safetensors file cannot hold {listing(lost)}. Return tensors, or a little plain "
            "data from get_extra_state. To export without them, pass only='*'."
        )
    if notes:
        message = "These are not tensors, so only fs.init(weights=...) will read them: %s"
        logger.warning(message, listing(notes))
    return notes


def _check_nothing_replaced(folder: Path, stem: str, keys: Collection[str]) -> None:
    """A part of a model must not take the place of more than itself."""
    stored = (key for file in writing.old_weights(folder, stem) for key in open_weights(file))
    lost = [key for key in stored if key not in keys and not extra_state.is_key(key)]
    lost += [file.name for file in folder.glob(f"*{stem}*.bin")]  # Loaders would pass these over.
    if lost:
        raise FileExistsError(
            f"{folder} has weights that this export would replace and does not hold: "
            f"{listing(lost, 3)}. Export to another path, or delete the old files first."
        )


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
    path: Path, forms: Mapping[str, Form], notes: dict[str, str], values: Iterator[Tensor]
) -> None:
    with synced(path) as file:
        file.write(header(forms, {"format": "pt"} | notes))
        for dtype, _ in forms.values():
            file.writelines(chunk.data for chunk in chunks(next(values).to(dtype)))
