"""A store: the memory behind a `State`, which each step reuses."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.distributed.gatherer import Sheet, Units
from funcshard.distributed.session import Session
from funcshard.distributed.team import is_distributed
from funcshard.functional.messages import listing
from funcshard.functional.slots import Tree, alias, writes_to
from funcshard.optim.groups import all_rules
from funcshard.optim.rule import LeafState
from funcshard.optim.schedules import value_at
from funcshard.training.pack import Pack, group_leaves, take_shard, take_whole
from funcshard.training.recipe import Progress, Recipe
from funcshard.weights.files import Rows


class Trees(NamedTuple):
    trainable: Tree
    frozen: Tree
    buffers: Tree
    opt_state: dict[str, LeafState]
    ema: Tree | None


class Store:
    """Make one in a session, `place` or `freeze` each leaf, set the buffers, and `refresh`.

    A store that is made with a `frozen_from` has that store's frozen leaves already.
    """

    def __init__(
        self,
        recipe: Recipe,
        trainable: list[str],
        progress: Progress,
        frozen_from: "Store | None" = None,
    ) -> None:
        self.recipe, self.names, self.progress = recipe, trainable, progress
        self.buffers: Tree = {}
        self.latest_notes = progress.notes
        """Those that go with the buffers that `value_and_grad` last returned."""
        self.version = 0
        """Counts donations. A `State` is valid while it has the same number."""
        self.successor: Store | None = None
        self.bound = False
        self.inherited: set[str] = set()
        """The leaves that had changed since `fs.init` when this store was filled."""
        self.unused: tuple[str, ...] = ()
        """The leaves that the last update had no gradient for. Only displays read it."""
        self._serial = recipe.team.world.session.serial
        self._edits_seen = 0
        self._evaluations: dict[str, tuple[int, int]] = {}

        groups = [
            (kind, members, recipe.team.layout({n: recipe.specs[n].shape for n in members}))
            for kind, members in group_leaves(trainable, recipe)
        ]
        widest = [
            bucket.width * kind.master.itemsize
            for kind, _, layout in groups
            for bucket in layout.buckets(recipe.bucket_size)
        ]
        self.transport = recipe.transport(recipe.team, max(widest, default=0))
        self.packs = [Pack(recipe, *group, self.transport) for group in groups]
        self.pack_of = {name: pack for pack in self.packs for name in pack.numbers}
        self.buckets = [(pack, bucket) for pack in self.packs for bucket in pack.buckets]
        self.buckets_of: dict[str, list[int]] = {name: [] for name in trainable}
        for index, (_, bucket) in enumerate(self.buckets):
            for name in bucket.pieces:
                self.buckets_of[name].append(index)

        self.sheets: dict[str, Sheet] = {}
        """Where each fully sharded leaf is, frozen or not."""
        for pack in self.packs:
            if not pack.is_whole:
                self.sheets |= dict.fromkeys(pack.numbers, Sheet(pack.layout, pack.weights))
        frozen = [name for name in recipe.specs if name not in self.pack_of]
        self.frozen: Tree = dict.fromkeys(frozen, torch.empty(0))
        if frozen_from:
            self.frozen |= frozen_from.frozen
            self.sheets |= {n: frozen_from.sheets[n] for n in frozen if n in frozen_from.sheets}
        elif recipe.shards_weights:
            self._allocate_sheets([name for name in frozen if recipe.specs[name].shape])
        self.units = Units(recipe.unit_of, self.sheets, recipe.bucket_size)

    def _allocate_sheets(self, names: list[str]) -> None:
        specs = self.recipe.specs
        for dtype in dict.fromkeys(specs[name].frozen for name in names):
            shapes = {name: specs[name].shape for name in names if specs[name].frozen == dtype}
            layout = self.recipe.team.layout(shapes)
            sheet = Sheet(layout, self.transport.allocate(layout.shard_size, dtype))
            self.sheets |= dict.fromkeys(shapes, sheet)

    def freeze(self, name: str, value: Rows, *, borrow: bool) -> None:
        """Set a frozen leaf. With `borrow`, a whole tensor is kept and not copied if it can be."""
        team, spec = self.recipe.team, self.recipe.specs[name]
        if name in self.sheets:
            layout, shards = self.sheets[name].layout, self.sheets[name].shards
            shard = layout.shard(layout.leaves[name], shards.mine)
            shard.copy_(take_shard(team, layout, name, value))
            self.frozen[name] = team.expose(alias(shard), spec.shape)
        else:
            copy = isinstance(value, Tensor) and not is_distributed(value) and not borrow
            self.frozen[name] = take_whole(team, value).to(team.device, spec.frozen, copy=copy)
            if isinstance(value, Tensor) and not is_distributed(value):
                vars(self.frozen[name]).update(vars(value))

    @classmethod
    def from_trees(
        cls, recipe: Recipe, trees: Trees, progress: Progress, origin: "Store | None" = None
    ) -> "Store":
        """Pack `trees`. A leaf that `opt_state` or `ema` lacks starts fresh there.

        Frozen leaves that are those of `origin` are shared with it.
        """
        with recipe.together("repacking a state") as session:
            _check_leaves(recipe, trees)
            names = [name for name in recipe.specs if name in trees.trainable]
            old = getattr(origin, "frozen", {})
            shared = {name for name, leaf in trees.frozen.items() if old.get(name) is leaf}
            same = all(session.share(len(shared) == len(old) == len(trees.frozen) > 0))
            store = cls(recipe, names, progress, origin if same else None)
            if origin is not None and origin.successor is None:
                store.inherited = origin.altered() | (old.keys() & trees.frozen.keys()) - shared
            else:
                store.inherited = set(recipe.specs)
            for name in () if same else store.frozen:
                store.freeze(name, trees.frozen[name], borrow=name in shared)
            for name in names:
                pack, state = store.pack_of[name], trees.opt_state.get(name)
                if state is not None:
                    _check_opt_state(name, state, pack)
                pack.place(name, trees.trainable[name], state, (trees.ema or {}).get(name))
            for name in recipe.slots.buffer_names:
                store.buffers[name] = (
                    trees.buffers[name][...].detach().to(recipe.team.device, copy=True)
                )
            store.refresh()
        return store

    def together(self, call: str) -> AbstractContextManager[Session]:
        """A session that also checks that all ranks passed the same state."""
        return self.recipe.together(f"{call} on step {self.progress.step} of state {self._serial}")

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

    def altered(self) -> set[str]:
        """The leaves that another `fs.init` would not bring back."""
        updated = (name for name, pack in self.pack_of.items() if pack.counts[pack.numbers[name]])
        return self.inherited.union(updated)

    def count_evaluation(self, weights: str) -> int:
        """How many evaluations of `weights` there have been since the last step, with this one."""
        step, count = self._evaluations.get(weights, (0, 0))
        count = count + 1 if step == self.progress.step else 1
        self._evaluations[weights] = self.progress.step, count
        return count

    def first_lr(self) -> float:
        """The coming update's learning rate, for the first rule that has leaves."""
        active = {rule for pack in self.packs for rule in pack.rules}
        first = next(rule for rule in all_rules(self.recipe.optimizer) if rule in active)
        return value_at("lr", first.lr, self.progress.updates)

    def edited(self) -> bool:
        """Whether the user changed a leaf of `state.trainable` in place, say with `clamp_`."""
        return self._edits() != self._edits_seen

    def _edits(self) -> int:
        return sum(map(writes_to, vars(self).get("masters", {}).values()))

    def refresh(self) -> None:
        """Make every rank's weights follow the masters."""
        with self.recipe.team.world.session.lockstep():
            self.transport.fence()  # A peer's card may still be reading its weights.
            for pack in self.packs:
                pack.store()
            self.publish()
            self._edits_seen = self._edits()

    @cached_property
    def publish(self) -> Callable[[], None]:
        """Completes the weights on all ranks, after each has stored its shards."""
        wholes = [
            (pack.layout, pack.weights.mine)
            for pack in self.packs
            if pack.is_whole and pack.layout.ranks > 1 and not pack.layout.replicated
        ]
        return self.transport.publisher(wholes, self.recipe.bucket_size)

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
    if getattr(leaf, "shape", None) != shape:
        found = f"shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else repr(leaf)
        raise ValueError(f"{what} must be a tensor of shape {tuple(shape)}, not {found}.")
