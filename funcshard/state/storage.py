"""A store: the memory behind a `State`, which each step reuses."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.functional.messages import listing
from funcshard.functional.slots import Tree, alias, writes_to
from funcshard.optim.groups import all_rules
from funcshard.optim.rule import LeafState
from funcshard.optim.schedules import value_at
from funcshard.parallel.coordinator import Coordinator
from funcshard.parallel.shard_group import is_distributed
from funcshard.parallel.unshard import FlatShard, Units
from funcshard.state.config import Config, Progress
from funcshard.state.param_group import ParamGroup, group_leaves, take_full, take_shard
from funcshard.weights.files import Rows


class Trees(NamedTuple):
    trainable: Tree
    frozen: Tree
    buffers: Tree
    opt_state: dict[str, LeafState]
    ema: Tree | None


class Storage:
    """Make one in a session, `place` or `freeze` each leaf, set the buffers, and `refresh`.

    A store that is made with a `frozen_from` has that store's frozen leaves already.
    """

    def __init__(
        self,
        config: Config,
        trainable: list[str],
        progress: Progress,
        frozen_from: "Storage | None" = None,
    ) -> None:
        self.config, self.names, self.progress = config, trainable, progress
        self.buffers: Tree = {}
        self.latest_attributes = progress.attributes
        """Those that go with the buffers that `value_and_grad` last returned."""
        self.version = 0
        """Counts donations. A `State` is valid while it has the same number."""
        self.successor: Storage | None = None
        self.bound = False
        self.inherited: set[str] = set()
        """The leaves that had changed since `fs.init` when this store was filled."""
        self.unused: tuple[str, ...] = ()
        """The leaves that the last update had no gradient for. Only displays read it."""
        self._serial = config.shard_group.world.coordinator.serial
        self._edits_seen = 0
        self._evaluations: dict[str, tuple[int, int]] = {}

        groups = [
            (kind, members, config.shard_group.layout({n: config.specs[n].shape for n in members}))
            for kind, members in group_leaves(trainable, config)
        ]
        widest = [
            bucket.width * kind.master.itemsize
            for kind, _, layout in groups
            for bucket in layout.buckets(config.bucket_size)
        ]
        self.transport = config.transport(config.shard_group, max(widest, default=0))
        self.groups = [ParamGroup(config, *group, self.transport) for group in groups]
        self.group_of = {name: group for group in self.groups for name in group.numbers}
        self.buckets = [(group, bucket) for group in self.groups for bucket in group.buckets]
        self.buckets_of: dict[str, list[int]] = {name: [] for name in trainable}
        for index, (_, bucket) in enumerate(self.buckets):
            for name in bucket.pieces:
                self.buckets_of[name].append(index)

        self.flat_shards: dict[str, FlatShard] = {}
        """Where each fully sharded leaf is, frozen or not."""
        for group in self.groups:
            if not group.is_full:
                self.flat_shards |= dict.fromkeys(
                    group.numbers, FlatShard(group.layout, group.weights)
                )
        frozen = [name for name in config.specs if name not in self.group_of]
        self.frozen: Tree = dict.fromkeys(frozen, torch.empty(0))
        if frozen_from:
            self.frozen |= frozen_from.frozen
            self.flat_shards |= {
                n: frozen_from.flat_shards[n] for n in frozen if n in frozen_from.flat_shards
            }
        elif config.shards_weights:
            self._allocate_frozen([name for name in frozen if config.specs[name].shape])
        self.units = Units(config.unit_of, self.flat_shards, config.bucket_size)

    def _allocate_frozen(self, names: list[str]) -> None:
        specs = self.config.specs
        for dtype in dict.fromkeys(specs[name].frozen for name in names):
            shapes = {name: specs[name].shape for name in names if specs[name].frozen == dtype}
            layout = self.config.shard_group.layout(shapes)
            flat_shard = FlatShard(layout, self.transport.allocate(layout.shard_size, dtype))
            self.flat_shards |= dict.fromkeys(shapes, flat_shard)

    def freeze(self, name: str, value: Rows, *, borrow: bool) -> None:
        """Set a frozen leaf. With `borrow`, a whole tensor is kept and not copied if it can be."""
        shard_group, spec = self.config.shard_group, self.config.specs[name]
        if name in self.flat_shards:
            layout, shards = self.flat_shards[name].layout, self.flat_shards[name].shards
            shard = layout.shard(layout.leaves[name], shards.mine)
            shard.copy_(take_shard(shard_group, layout, name, value))
            self.frozen[name] = shard_group.expose(alias(shard), spec.shape)
        else:
            copy = isinstance(value, Tensor) and not is_distributed(value) and not borrow
            self.frozen[name] = take_full(shard_group, value).to(
                shard_group.device, spec.frozen, copy=copy
            )
            if isinstance(value, Tensor) and not is_distributed(value):
                vars(self.frozen[name]).update(vars(value))

    @classmethod
    def from_trees(
        cls, config: Config, trees: Trees, progress: Progress, origin: "Storage | None" = None
    ) -> "Storage":
        """Pack `trees`. A leaf that `opt_state` or `ema` lacks starts fresh there.

        Frozen leaves that are those of `origin` are shared with it.
        """
        with config.collective_call("repacking a state") as coordinator:
            _check_leaves(config, trees)
            names = [name for name in config.specs if name in trees.trainable]
            old = getattr(origin, "frozen", {})
            shared = {name for name, leaf in trees.frozen.items() if old.get(name) is leaf}
            same = all(coordinator.exchange(len(shared) == len(old) == len(trees.frozen) > 0))
            storage = cls(config, names, progress, origin if same else None)
            if origin is not None and origin.successor is None:
                storage.inherited = origin.altered() | (old.keys() & trees.frozen.keys()) - shared
            else:
                storage.inherited = set(config.specs)
            for name in () if same else storage.frozen:
                storage.freeze(name, trees.frozen[name], borrow=name in shared)
            for name in names:
                group, state = storage.group_of[name], trees.opt_state.get(name)
                if state is not None:
                    _check_opt_state(name, state, group)
                group.place(name, trees.trainable[name], state, (trees.ema or {}).get(name))
            for name in config.slots.buffer_names:
                storage.buffers[name] = (
                    trees.buffers[name][...].detach().to(config.shard_group.device, copy=True)
                )
            storage.refresh()
        return storage

    def collective_call(self, call: str) -> AbstractContextManager[Coordinator]:
        """A session that also checks that all ranks passed the same state."""
        return self.config.collective_call(
            f"{call} on step {self.progress.step} of state {self._serial}"
        )

    @cached_property
    def masters(self) -> Tree:
        return {
            name: (group := self.group_of[name]).view(name, group.master) for name in self.names
        }

    @cached_property
    def opt_state(self) -> dict[str, LeafState]:
        return {name: self.group_of[name].opt_state(name) for name in self.names}

    @cached_property
    def ema(self) -> Tree | None:
        if self.config.ema is None:
            return None
        groups = ((name, self.group_of[name]) for name in self.names)
        return {
            name: group.view(name, group.ema) for name, group in groups if group.ema is not None
        }

    def trees(self) -> Trees:
        return Trees(self.masters, self.frozen, self.buffers, self.opt_state, self.ema)

    def altered(self) -> set[str]:
        """The leaves that another `fs.init` would not bring back."""
        updated = (
            name for name, group in self.group_of.items() if group.counts[group.numbers[name]]
        )
        return self.inherited.union(updated)

    def count_evaluation(self, weights: str) -> int:
        """How many evaluations of `weights` there have been since the last step, with this one."""
        step, count = self._evaluations.get(weights, (0, 0))
        count = count + 1 if step == self.progress.step else 1
        self._evaluations[weights] = self.progress.step, count
        return count

    def first_lr(self) -> float:
        """The coming update's learning rate, for the first rule that has leaves."""
        active = {rule for group in self.groups for rule in group.rules}
        first = next(rule for rule in all_rules(self.config.optimizer) if rule in active)
        return value_at("lr", first.lr, self.progress.updates)

    def edited(self) -> bool:
        """Whether the user changed a leaf of `state.trainable` in place, say with `clamp_`."""
        return self._edits() != self._edits_seen

    def _edits(self) -> int:
        return sum(map(writes_to, vars(self).get("masters", {}).values()))

    def refresh(self) -> None:
        """Make every rank's weights follow the masters."""
        with self.config.shard_group.world.coordinator.lockstep():
            self.transport.fence()  # A peer's card may still be reading its weights.
            for group in self.groups:
                group.store()
            self.all_gather_weights()
            self._edits_seen = self._edits()

    @cached_property
    def all_gather_weights(self) -> Callable[[], None]:
        """Completes the weights on all ranks, after each has stored its shards."""
        full_buffers = [
            (group.layout, group.weights.mine)
            for group in self.groups
            if group.is_full and group.layout.ranks > 1 and not group.layout.replicated
        ]
        return self.transport.weight_all_gather(full_buffers, self.config.bucket_size)

    def retire(self, successor: "Storage") -> None:
        """Donate this store to a differently packed one, and let its memory go."""
        version = self.version
        vars(self).clear()
        self.version, self.successor = version + 1, successor


def _check_leaves(config: Config, trees: Trees) -> None:
    def check_names(what: str, found: Iterable[str], expected: Iterable[str]) -> None:
        if odd := sorted(set(found) ^ set(expected)):
            raise ValueError(f"{what} do not fit this state. Missing or unknown: {listing(odd)}.")

    if both := trees.trainable.keys() & trees.frozen.keys():
        raise ValueError(f"These leaves are both trainable and frozen: {listing(sorted(both))}.")
    check_names("`trainable` and `frozen`", [*trees.trainable, *trees.frozen], config.specs)
    check_names("The `buffers`", trees.buffers, config.slots.buffer_names)
    if trees.ema is not None and config.ema is None:
        raise ValueError("This state keeps no EMA. Pass ema=fs.EMA(decay) to fs.init.")
    for field in ("opt_state", "ema"):
        if odd := (getattr(trees, field) or {}).keys() - trees.trainable.keys():
            raise ValueError(
                f"`{field}` has leaves that are not trainable: {listing(sorted(odd))}."
            )
    for field in ("trainable", "frozen", "ema"):
        for name, leaf in (getattr(trees, field) or {}).items():
            _check_shape(f"{field}[{name!r}]", leaf, config.specs[name].shape)


def _check_opt_state(name: str, state: LeafState, group: ParamGroup) -> None:
    shapes = dict.fromkeys(group.moments, group.layout.leaves[name].shape)
    shapes |= {key: tensor.shape for key, tensor in group.extras[name].items()}
    for key, shape in shapes.items():
        _check_shape(f"opt_state[{name!r}][{key!r}]", state.get(key), shape)


def _check_shape(what: str, leaf: object, shape: tuple[int, ...]) -> None:
    if getattr(leaf, "shape", None) != shape:
        found = f"shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else repr(leaf)
        raise ValueError(f"{what} must be a tensor of shape {tuple(shape)}, not {found}.")
