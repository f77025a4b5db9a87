"""A torch optimizer's `state`: showing a storage's in it, and importing the user's changes."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcshard.distributed.reads import Readable
from funcshard.module.lazy import Lazy
from funcshard.module.live import Window
from funcshard.module.select import Selector
from funcshard.module.slots import Slots, Tree
from funcshard.optim.classes import as_tensors, flatten, unflatten
from funcshard.optim.rule import Optimizer, checked
from funcshard.optim.torch_optimizer import TorchOptimizer, TorchOptimizers
from funcshard.runtime.messages import listing
from funcshard.state.leaves import Leaves, Place
from funcshard.state.progress import Ledger
from funcshard.state.storage import Storage

UNEQUAL = "The ranks' optimizers hold different states. Load or reset the same on all."
MASTER, AVERAGE = "the master", "the average "
"""The entries of `Storage.moments` that are no optimizer's."""

_Entries = dict[Tensor, dict[str, Any]]


AnyOptimizer = Optimizer | torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


def as_rules(optimizer: AnyOptimizer, slots: Slots) -> tuple[Optimizer, TorchOptimizers]:
    sources = TorchOptimizers.of(optimizer, slots.parameters())
    return sources.partition if sources else checked(optimizer), sources


def held_by(sources: TorchOptimizers, names: list[str], selector: Selector | None) -> list[str]:
    """As in plain PyTorch, a parameter that no optimizer has stays as it is."""
    if not sources:
        return names
    if selector is not None and (absent := [name for name in names if not sources.hold(name)]):
        raise ValueError(
            f"These leaves cannot train, since the optimizer does not have them: {listing(absent)}."
        )
    return list(filter(sources.hold, names))


class ShownState(MutableMapping):
    """An optimizer's `state`. It is filled on first use, since that has to wait for the step."""

    def __init__(self, moments: Leaves, fill: Callable[[], _Entries]) -> None:
        self.moments, self._fill = moments, fill
        self._entries: _Entries | None = None
        self._as_filled: Any = None

    @property
    def entries(self) -> _Entries:
        if self._entries is None:
            self._entries = defaultdict(dict, self._fill())
            self._as_filled = self._facts()
        return self._entries

    def _facts(self) -> list:
        """The values themselves are kept, so that no other can take their ids."""
        return [
            (id(param), key, float(value) if key == "step" else _place_of(value), [_Kept(value)])
            for param, entry in self.entries.items()
            for key, value in entry.items()
        ]

    def is_changed(self) -> bool:
        """Apart from writes to its tensors, which reach the moments by themselves."""
        return self._entries is not None and self._facts() != (self._as_filled or [])

    def reset(self) -> None:
        """After a step. An entry that the user holds, as in a `state_dict`, is filled at once."""
        entries, self._entries = self._entries or {}, None
        [unheld] = map(sys.getrefcount, {None: dict[str, Any]()}.values())
        counts = list(map(sys.getrefcount, entries.values()))
        for (param, held), count in zip(entries.items(), counts, strict=True):
            if count > unheld:
                held.update(self.entries.get(param, {}))
                self.entries[param] = held
        self._as_filled = self._entries and self._facts()

    def __getitem__(self, param: Tensor) -> dict[str, Any]:
        return self.entries[param]

    def __contains__(self, param: object) -> bool:
        return param in self.entries

    def get(self, param: Tensor, default: Any = None) -> Any:
        return self.entries.get(param, default)

    def __setitem__(self, param: Tensor, entry: dict[str, Any]) -> None:
        self.entries[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        del self.entries[param]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return repr(self.entries)

    def __reduce__(self) -> tuple:
        return defaultdict, (dict,), None, None, iter(self.entries.items())


def _place_of(value: object) -> tuple:
    """It changes when `value` is replaced, or its `.data` is assigned."""
    if isinstance(value, Lazy):
        return id(value), value._source
    return id(value), isinstance(value, Tensor) and value.data_ptr()


class _Kept:
    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return True


class _Entry(NamedTuple):
    param: Tensor
    number: int
    moments: list[str]
    extras: Tree
    template: Any
    """The state that the optimizer's own class would keep, on the meta device."""


def show_optimizer_state(storage: Storage) -> None:
    """All ranks call this in lockstep."""
    for source in storage.config.torch_optimizers:
        _show(storage, source)


def _show(storage: Storage, source: TorchOptimizer) -> None:
    if storage.moments is None:
        storage.moments = _moments_of(storage, source)
    shown = source.optimizer.state
    if isinstance(shown, ShownState) and shown.moments is storage.moments:
        shown.reset()
        return
    entries = {
        name: _Entry(
            source.named[name],
            storage.number_of[name],
            list(group.moments),
            group.extras[name],
            source.template(group.rules[name], group.states[name], group.template(name)),
        )
        for name, group in storage.group_of.items()
        if name in source.named
    }
    fill = partial(_entries, entries, storage.moments, storage.ledger, source.strides())
    source.take_over(ShownState(storage.moments, fill))
    if group_state := storage.ledger.queued.group_state:
        source.show(group_state)


def _moments_of(storage: Storage, source: TorchOptimizer) -> Leaves:
    """With the masters and averages, which one rank may have to save beside the moments."""
    places = {}
    for group in storage.groups:
        averages = {f"{AVERAGE}{name}": flat for name, flat in group.averages.items()}
        for entry, flat in (group.moments | {MASTER: group.master} | averages).items():
            in_full = entry == MASTER and group.own_master and group.is_full
            shards = Readable(storage.shard_group, group.layout, flat, in_full)
            # Schedule-free's `eval` mixes the weights with a moment of the same dtype.
            is_mixed = source.has_modes and entry in group.moments
            for name, leaf in group.layout.leaves.items():
                dtype = storage.model.parameters.dtypes[name] if is_mixed else flat.dtype
                template = torch.empty(leaf.shape, dtype=dtype, device="meta")
                local = None if group.is_split else group.shard(name, flat)
                places[f"{name}/{entry}"] = Place(
                    name, template, local, shards if group.is_split else None
                )
    return Leaves(places, storage.shard_group, storage.config.timeout)


def _entries(
    entries: dict[str, _Entry], moments: Leaves, ledger: Ledger, strides: dict[str, dict[str, int]]
) -> _Entries:
    counts, filled = ledger.resolve().counts, {}
    for name, (param, number, keys, extras, template) in entries.items():
        if counts[number] and template:
            flat = {key: Window(moments, f"{name}/{key}").tensor() for key in keys} | extras
            for key, stride in strides.get(name, {}).items():
                flat[key] = flat[key].view(-1)[::stride]
            filled[param] = unflatten(template, flat, int(counts[number]))
    return filled


def note_edits(storage: Storage) -> None:
    """Import a state that the user has loaded or changed. Each rank keeps its own rows of it."""
    for source in () if storage.moments is None else storage.config.torch_optimizers:
        _note_edits(storage, source)


def _note_edits(storage: Storage, source: TorchOptimizer) -> None:
    shown = source.optimizer.state
    is_ours = isinstance(shown, ShownState) and shown.moments is storage.moments
    if not isinstance(shown, ShownState) or (is_ours and shown.is_changed()):
        try:
            import_state(storage, source)
        finally:  # If it does not fit, the optimizer shows the state that it had before.
            _show(storage, source)
        storage.has_imported = storage.has_new_optimizer_state = True
    elif is_ours and source.mode_differs(storage.ledger.queued.group_state):
        progress = storage.resolve().progress
        mode = {"train_mode": source.groups[0]["train_mode"]}
        group_state = tuple(kept | mode for kept in progress.group_state)
        storage.ledger.record(replace(progress, group_state=group_state))
        storage.has_new_optimizer_state = True


def import_state(storage: Storage, source: TorchOptimizer) -> None:
    """Go on from what the optimizer holds. Nothing is changed unless all of it fits."""
    progress, counts, *_ = storage.resolve()
    copies, new_counts, strides = [], counts.copy(), source.strides()
    for name in filter(source.named.__contains__, storage.group_of):
        group = storage.group_of[name]
        state, number = source.optimizer.state.get(source.named[name], {}), storage.number_of[name]
        given = as_tensors(flatten(state))
        has_stepped = any(value is not None for value in state.values())
        new_counts[number] = int(state.get("step", counts[number] or 1)) if has_stepped else 0
        leaf, targets = group.layout.leaves[name], group.extras[name]
        rows = {key: group.shard(name, buffer) for key, buffer in group.moments.items()}
        # Adagrad's constructor makes what its first step would.
        if not new_counts[number] and (not given or type(source.optimizer) is torch.optim.Adagrad):
            copies += [(t, t.new_zeros(())) for t in (rows | targets).values() if counts[number]]
            continue
        _check_keys(name, given or state, [*rows, *targets])
        for key, target in rows.items():
            full = _shaped(name, key, given[key], leaf.shape, strides.get(name, {}).get(key, 1))
            copies.append((target, full[group.layout.rows(leaf)]))
        copies += [(t, _shaped(name, key, given[key], t.shape)) for key, t in targets.items()]
    with torch.no_grad():
        for target, value in copies:
            target.copy_(value)
    counts[:] = new_counts
    storage.ledger.record(replace(progress, group_state=source.first_group_state()))
    storage.shard_group.world.reads.note_write()


def _check_keys(name: str, given: Collection[str], wanted: Collection[str]) -> None:
    if set(given) != set(wanted):
        raise ValueError(
            f"For {name}, the optimizer holds {listing(given)}, where its step makes "
            f"{listing(wanted) or 'nothing'}. funcshard cannot take that over. Give it a new one."
        )


def _shaped(name: str, key: str, value: Tensor, shape: torch.Size, stride: int = 1) -> Tensor:
    """Prodigy keeps some state flat, for every `stride`-th element, and zeros as one number."""
    value = value.detach()
    if value.ndim and value.numel() != -(-shape.numel() // stride):
        raise ValueError(
            f"The optimizer's {key!r} of {name} has the shape {tuple(value.shape)}, where "
            f"funcshard keeps {tuple(shape)}. Give fs.init a new optimizer."
        )
    if value.ndim and stride > 1:
        return value.repeat_interleave(stride)[: shape.numel()].view(shape)
    return value.reshape(shape) if value.ndim else value.expand(shape)
