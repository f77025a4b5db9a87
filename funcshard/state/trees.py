"""A state as plain trees, and the way back from those to a storage."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from funcshard.formats.progress import Progress
from funcshard.module.slots import Tree
from funcshard.ops import foreach
from funcshard.optim.ema import EMA
from funcshard.optim.rule import LeafState
from funcshard.runtime.messages import listing
from funcshard.state.config import Config, ModelSpec
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage
from funcshard.state.take_up import edits_of, take_up


class Trees(NamedTuple):
    trainable: Tree
    frozen: Tree
    buffers: Tree
    opt_state: dict[str, LeafState]
    ema: dict[str, Any] | None


def from_trees(origin: Storage, trees: Trees, progress: Progress) -> Storage:
    """A new storage for the model of `origin`, whose frozen leaves it shares where it can.

    A leaf that `opt_state` or `ema` lacks starts fresh there.
    """
    config, model, shard_group = origin.config, origin.model, origin.shard_group
    if trees.ema is None:
        config = replace(config, ema=None)
    with shard_group.world.collective_call("copying a state", config.timeout) as coordinator:
        averages = _averages(config, trees.ema)
        _check_leaves(model, trees, averages)
        names = [name for name in model.leaves if name in trees.trainable]
        retired = origin.successor is not None
        if not retired:
            take_up(origin, coordinator.exchange(edits_of(origin)))
        old = {} if retired else origin.frozen.tree
        shared = {name for name, leaf in trees.frozen.items() if old.get(name) is leaf}
        same = all(coordinator.exchange(len(shared) == len(old) == len(trees.frozen) > 0))
        replaced = (old.keys() & trees.frozen.keys()) - shared
        altered = model.leaves.keys() if retired else origin.altered() | replaced
        frozen = origin.frozen if same else None
        storage = Storage(config, model, shard_group, names, progress, frozen, altered, origin)
        for name in () if same else storage.frozen.tree:
            storage.frozen.place(name, trees.frozen[name], borrow=name in shared)
        for name in names:
            if (state := trees.opt_state.get(name)) is not None:
                _check_opt_state(name, state, storage.group_of[name])
            own = {key: tree[name] for key, tree in averages.items() if name in tree}
            storage.group_of[name].place(name, trees.trainable[name], state, own)
        counts = {name: _count(name, state) for name, state in trees.opt_state.items()}
        buffers = {name: b.detach().to(shard_group.device) for name, b in trees.buffers.items()}
        storage.start(foreach.clone(buffers), counts)
    return storage


def _count(name: str, state: LeafState) -> int:
    """A leaf's number of updates, which torch's optimizers keep as a float."""
    count = float(state.get("step", 0))
    if count < 0 or not count.is_integer():
        raise ValueError(f"opt_state[{name!r}]['step'] must be a count of updates, not {count}.")
    return int(count)


def _averages(config: Config, ema: dict[str, Any] | None) -> dict[str, Tree]:
    if ema is None:
        return {}
    if config.ema is None:
        raise ValueError("This state keeps no EMA. Pass ema=fs.EMA(decay) to fs.init.")
    if isinstance(config.ema, EMA):
        return {"ema": ema}
    if not all(name in config.averages and isinstance(ema[name], Mapping) for name in ema):
        raise ValueError(
            f"`ema` must be a dict of trees under this state's names, {listing(config.averages)}. "
            f"It has {listing(ema, 3)}."
        )
    return ema


def _check_leaves(model: ModelSpec, trees: Trees, averages: dict[str, Tree]) -> None:
    def check_names(what: str, found: Iterable[str], expected: Iterable[str]) -> None:
        if odd := sorted(set(found) ^ set(expected)):
            raise ValueError(f"{what} do not fit this state. Missing or unknown: {listing(odd)}.")

    if both := trees.trainable.keys() & trees.frozen.keys():
        raise ValueError(f"These leaves are both trainable and frozen: {listing(sorted(both))}.")
    check_names("`trainable` and `frozen`", [*trees.trainable, *trees.frozen], model.leaves)
    late = [name for name in trees.buffers if model.slots.may_be_late(name)]
    check_names("The `buffers`", trees.buffers, [*model.slots.buffer_names, *late])
    emas = [("ema", tree) for tree in averages.values()]
    keyed: list[tuple[str, Iterable[str]]] = [("opt_state", trees.opt_state), *emas]
    for field, keys in keyed:
        if odd := set(keys) - trees.trainable.keys():
            raise ValueError(
                f"`{field}` has leaves that are not trainable: {listing(sorted(odd))}."
            )
    for field, tree in [("trainable", trees.trainable), ("frozen", trees.frozen), *emas]:
        for name, leaf in tree.items():
            _check_shape(f"{field}[{name!r}]", leaf, model.leaves[name].shape)


def _check_opt_state(name: str, state: LeafState, group: ParamGroup) -> None:
    shapes = dict.fromkeys(group.moments, group.layout.leaves[name].shape)
    shapes |= {key: tensor.shape for key, tensor in group.extras[name].items()}
    for key, shape in shapes.items():
        _check_shape(f"opt_state[{name!r}][{key!r}]", state.get(key), shape)


def _check_shape(what: str, leaf: object, shape: tuple[int, ...]) -> None:
    if getattr(leaf, "shape", None) != shape:
        found = f"shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else repr(leaf)
        raise ValueError(f"{what} must be a tensor of shape {tuple(shape)}, not {found}.")
