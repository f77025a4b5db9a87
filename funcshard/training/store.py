"""A store: the memory behind a `State`, which each step reuses."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from funcshard.distributed.session import Session
from funcshard.functional.messages import listing
from funcshard.functional.slots import Tree, alias
from funcshard.optim.groups import all_rules
from funcshard.optim.rule import LeafState
from funcshard.optim.schedules import value_at
from funcshard.training.pack import Pack, group_leaves
from funcshard.training.recipe import Progress, Recipe


class Trees(NamedTuple):
    trainable: Tree
    frozen: Tree
    buffers: Tree
    opt_state: dict[str, LeafState]
    ema: Tree | None


class Store:
    """Make one inside a session, `place` each trainable leaf in its pack, and then `refresh`."""

    def __init__(
        self, recipe: Recipe, trainable: list[str], frozen: Tree, buffers: Tree, progress: Progress
    ) -> None:
        self.recipe, self.names, self.progress = recipe, trainable, progress
        self.frozen, self.buffers = frozen, buffers
        self.version = 0
        """Counts donations. A `State` is valid while it has the same number."""
        self.successor: Store | None = None
        self.bound = False
        self._serial = recipe.team.world.session.serial
        self._edits_seen = 0

        groups = group_leaves(recipe, trainable)
        layouts = {
            kind: recipe.team.layout({name: recipe.specs[name].shape for name in members})
            for kind, members in groups.items()
        }
        widest = [
            bucket.width * kind.master.itemsize
            for kind, layout in layouts.items()
            for bucket in layout.buckets(recipe.bucket_size)
        ]
        self.transport = recipe.transport(recipe.team, max(widest, default=0))
        self.packs = [
            Pack(recipe, kind, groups[kind], layouts[kind], self.transport) for kind in groups
        ]
        self.pack_of = {name: pack for pack in self.packs for name in pack.numbers}
        self.buckets = [(pack, bucket) for pack in self.packs for bucket in pack.buckets]
        self.buckets_of: dict[str, list[int]] = {name: [] for name in trainable}
        for index, (_, bucket) in enumerate(self.buckets):
            for name in bucket.pieces:
                self.buckets_of[name].append(index)

    @classmethod
    def from_trees(cls, recipe: Recipe, trees: Trees, progress: Progress) -> "Store":
        """Pack `trees`. A leaf that `opt_state` or `ema` lacks starts fresh there."""
        device = recipe.team.device
        with recipe.together("repacking a state"):
            _check_leaves(recipe, trees)
            names = [name for name in recipe.specs if name in trees.trainable]
            frozen = {
                name: alias(trees.frozen[name]).to(device)
                for name in recipe.specs
                if name in trees.frozen
            }
            buffers = {name: b.detach().to(device, copy=True) for name, b in trees.buffers.items()}
            store = cls(recipe, names, frozen, buffers, progress)
            for name in names:
                pack, state = store.pack_of[name], trees.opt_state.get(name)
                if state is not None:
                    _check_opt_state(name, state, pack)
                pack.place(name, trees.trainable[name], state, (trees.ema or {}).get(name))
            store.refresh()
        return store

    def together(self, call: str) -> AbstractContextManager[Session]:
        """A session that also checks that all ranks passed the same state."""
        return self.recipe.together(f"{call} on step {self.progress.step} of state {self._serial}")

    def weights(self) -> Tree:
        """The trainable leaves as the model computes with them."""
        return {name: leaf for pack in self.packs for name, leaf in pack.whole_weights.items()}

    @cached_property
    def masters(self) -> Tree:
        return {name: (pack := self.pack_of[name]).view(name, pack.master) for name in self.names}

    @cached_property
    def opt_state(self) -> dict[str, LeafState]:
        return {name: self.pack_of[name].opt_state(name) for name in self.names}

    @cached_property
    def ema(self) -> Tree | None:
        if self.recipe.ema is None:
            return None
        packs = ((name, self.pack_of[name]) for name in self.names)
        return {name: pack.view(name, pack.ema) for name, pack in packs if pack.ema is not None}

    def trees(self) -> Trees:
        return Trees(self.masters, self.frozen, self.buffers, self.opt_state, self.ema)

    def first_lr(self) -> float:
        """The coming update's learning rate, for the first rule that has leaves."""
        active = {rule for pack in self.packs for rule in pack.rules}
        first = next(rule for rule in all_rules(self.recipe.optimizer) if rule in active)
        return value_at("lr", first.lr, self.progress.updates)

    def edited(self) -> bool:
        """Whether the user changed a leaf of `state.trainable` in place, say with `clamp_`."""
        return self._edits() != self._edits_seen

    def _edits(self) -> int:
        return sum(leaf._version for leaf in vars(self).get("masters", {}).values())

    def refresh(self) -> None:
        """Make every rank's weights follow the masters."""
        with self.recipe.team.world.session.lockstep():
            for pack in self.packs:
                pack.store()
            self.publish()
            self._edits_seen = self._edits()

    def publish(self) -> None:
        """Complete the weights on all ranks, after each has stored its shards."""
        for pack in self.packs:
            if pack.layout.ranks > 1 and not pack.layout.replicated:
                self.transport.publish(pack.layout, pack.buckets, pack.weights)

    def retire(self, successor: "Store") -> None:
        """Donate this store to a differently packed one, and let its memory go."""
        version = self.version
        vars(self).clear()
        self.version, self.successor = version + 1, successor


def _check_leaves(recipe: Recipe, trees: Trees) -> None:
    def check_names(what: str, found: Iterable[str], expected: Iterable[str]) -> None:
        if odd := sorted(set(found) ^ set(expected)):
            raise ValueError(f"{what} do not fit this state. Missing or unknown: {listing(odd)}.")

    if both := trees.trainable.keys() & trees.frozen.keys():
        raise ValueError(f"These leaves are both trainable and frozen: {listing(sorted(both))}.")
    check_names("`trainable` and `frozen`", [*trees.trainable, *trees.frozen], recipe.specs)
    check_names("The `buffers`", trees.buffers, recipe.slots.buffer_names)
    if trees.ema is not None and recipe.ema is None:
        raise ValueError("This state keeps no EMA. Pass ema=fs.EMA(decay) to fs.init.")
    for field in ("opt_state", "ema"):
        if odd := (getattr(trees, field) or {}).keys() - trees.trainable.keys():
            raise ValueError(
                f"`{field}` has leaves that are not trainable: {listing(sorted(odd))}."
            )
    for field in ("trainable", "frozen", "ema"):
        for name, leaf in (getattr(trees, field) or {}).items():
            _check_shape(f"{field}[{name!r}]", leaf, recipe.specs[name].shape)


def _check_opt_state(name: str, state: LeafState, pack: Pack) -> None:
    shapes = dict.fromkeys(pack.moments, pack.layout.leaves[name].shape)
    shapes |= {key: tensor.shape for key, tensor in pack.extras[name].items()}
    for key, shape in shapes.items():
        _check_shape(f"opt_state[{name!r}][{key!r}]", state.get(key), shape)


def _check_shape(what: str, leaf: object, shape: tuple[int, ...]) -> None:
    if not isinstance(leaf, Tensor) or leaf.shape != shape:
        found = f"shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)
        raise ValueError(f"{what} must be a tensor of shape {tuple(shape)}, not {found}.")
