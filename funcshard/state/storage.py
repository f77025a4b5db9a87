"""The one owner of the memory behind a `State`, which each step reuses."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, reduce
from itertools import accumulate, compress, pairwise
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.distributed.coordinator import Coordinator
from funcshard.distributed.shard_group import ShardGroup
from funcshard.distributed.transport import TRANSPORTS
from funcshard.distributed.units import FlatShard, Units
from funcshard.module.slots import Tree, alias
from funcshard.ops import foreach
from funcshard.optim.ema import EMA
from funcshard.optim.rule import LeafState, all_rules
from funcshard.runtime.interrupts import held
from funcshard.runtime.messages import digest, listing
from funcshard.state.config import Config, ModelSpec
from funcshard.state.edits import Edits, Key, PlainViews, describe, spread
from funcshard.state.frozen import FrozenLeaves
from funcshard.state.full_weights import FullWeights
from funcshard.state.param_group import ParamGroup, group_leaves
from funcshard.state.progress import Progress
from funcshard.state.static import Static


class Outcome(NamedTuple):
    """What the host learns once the device has finished a step."""

    progress: Progress
    counts: np.ndarray
    """How often each leaf has been updated."""
    unused: tuple[str, ...]
    """The leaves that the last update had no gradient for."""


class Pending(NamedTuple):
    """A step that is queued on the device."""

    loss_scale: Tensor | None
    """The next step's, which that needs before the host knows it."""
    outcome: Callable[[], Outcome]
    """Waits for the device."""


class Storage:
    """Make one on all ranks, `place` each leaf in its group or in `frozen`, and then `start`.

    Args:
        names: The trainable leaves.
        frozen: Those of another storage, to share in place of new ones.
        altered: The leaves whose values another `fs.init` would not bring back.
    """

    def __init__(
        self,
        config: Config,
        model: ModelSpec,
        shard_group: ShardGroup,
        names: list[str],
        progress: Progress,
        frozen: FrozenLeaves | None = None,
        altered: Collection[str] = (),
    ) -> None:
        self.config, self.model, self.shard_group, self.names = config, model, shard_group, names
        self.version = 0
        """Counts donations. A `State` is valid while it has the same number."""
        self.successor: Storage | None = None
        self._switched = False
        self.bound_weights: str | None = None
        self._serial = self.coordinator.serial
        self._altered = set(altered)
        self._edits, self._plain_views = Edits(config.timeout, self._serial), PlainViews()
        self._trees: dict[str, Any] = {}
        self._static: Static | None = None
        self._evaluations: dict[str, tuple[int, int]] = {}
        self._set(Outcome(progress, np.zeros(len(names), dtype=np.int64), ()), {}, None)

        layouts = group_leaves(names, config, model, shard_group)
        rows = (b.width * each.key.master.itemsize for each in layouts for b in each.buckets)
        self.transport = TRANSPORTS[config.transport](shard_group, max(rows, default=0))
        self.groups = [ParamGroup(layout, config, self.transport) for layout in layouts]
        self.group_of = {name: group for group in self.groups for name in group.rules}
        self.number_of = {name: number for number, name in enumerate(self.group_of)}
        """A leaf's place in the arrays that have an item for each, such as the counts."""
        rules = [rule for group in self.groups for rule in group.rules.values()]
        active = filter(set(rules).__contains__, dict.fromkeys(all_rules(config.optimizer)))
        numbers = {rule: number for number, rule in enumerate(active)}
        self.rules = list(numbers)
        """Those that have leaves, in the order in which the user wrote them."""
        self.rule_numbers = np.array([numbers[rule] for rule in rules], dtype=np.int64)
        bounds = pairwise(accumulate((len(group.rules) for group in self.groups), initial=0))
        self.numbers_of = {g: slice(*span) for g, span in zip(self.groups, bounds, strict=True)}
        self.buckets = [(group, bucket) for group in self.groups for bucket in group.buckets]
        self.buckets_of: dict[str, list[int]] = {name: [] for name in names}
        for index, (_, bucket) in enumerate(self.buckets):
            for name in bucket.pieces:
                self.buckets_of[name].append(index)

        self.full_weights = FullWeights(self.transport, self.groups, self.buckets_of)

        specs = {name: spec for name, spec in model.leaves.items() if name not in self.group_of}
        sharded = config.shard == "params" and shard_group.size > 1
        self.frozen = frozen or FrozenLeaves(specs, self.transport, sharded, config.timeout)
        self.flat_shards: dict[str, FlatShard] = {}
        """Where each fully sharded leaf is, frozen or not."""
        for group in self.groups:
            if not group.is_full:
                flat_shard = FlatShard(group.layout, group.weights)
                self.flat_shards |= dict.fromkeys(group.rules, flat_shard)
        self.flat_shards |= self.frozen.flat_shards

    def start(self, buffers: Tree, counts: Mapping[str, int]) -> None:
        """Take the buffers, and the leaves' step counts, once all masters are in place."""
        self.buffers = {name: buffers[name] for name in self.model.slots.buffer_names} | buffers
        self.resolve().counts[:] = [counts.get(name, 0) for name in self.number_of]
        self.refresh()

    def advance(
        self,
        progress: Progress,
        buffers: Tree,
        pending: Pending | None = None,
        altered: Collection[str] = (),
    ) -> None:
        """The commit point, after which the `State`s of this storage are stale.

        All ranks call this in lockstep. Up to here, an error has consumed nothing.
        """
        self._set(self.resolve()._replace(progress=progress), buffers, pending)
        self._altered.update(altered)
        self.version += 1

    def write(self, values: Tree, weights: str = "params") -> None:
        """Give full leaves the `values` that the model wrote. All ranks do this in lockstep."""
        for name, value in values.items():
            if (group := self.group_of.get(name)) is None:
                continue
            rows = value[group.layout.rows(group.layout.leaves[name])]
            if weights != "params":
                group.shard(name, group.averages[weights]).copy_(rows)
                continue
            group.full_weights[name].copy_(value)
            if not group.own_master:
                group.shard(name, group.master).copy_(rows)
        if frozen := {name: value for name, value in values.items() if name not in self.group_of}:
            self.frozen = self.frozen.replaced(frozen)
        self._altered.update(values)
        self.transport.fence()  # Or a peer's update could land before these copies.

    def retire(self, successor: "Storage") -> None:
        """Donate this storage to one with another layout, and let its memory go."""
        self.advance(self.resolve().progress, {})
        for name in vars(self).keys() - {"config", "model", "shard_group", "version"}:
            delattr(self, name)
        self.successor = successor

    def _set(self, outcome: Outcome, buffers: Tree, pending: Pending | None) -> None:
        self._outcome, self.buffers, self._pending = outcome, buffers, pending
        progress = outcome.progress
        self.seed, self.step, self.attributes = progress.seed, progress.step, progress.attributes
        self.schedules = progress.schedules
        self.learned: dict[str, str] = {}
        """The schedules of the calls since then. The next update makes them the state's."""
        self.unapplied: list[dict[Storage, Tree]] = []
        """What the model wrote to weights in the first and the last `value_and_grad`."""
        self._buffer_edits: Edits | None = None
        self.loss_scale = pending.loss_scale if pending else None
        if pending is None and progress.loss_scale is not None:
            scale = torch.tensor(progress.loss_scale, dtype=torch.float64, device="cpu")
            self.loss_scale = scale.to(self.shard_group.device)

    def resolve(self) -> Outcome:
        """The outcome of the last step. This waits for the device if that step still runs."""
        if self._pending is not None:  # Cut short by Ctrl-C, this can simply run again.
            progress, self._outcome.counts[:], unused = self._pending.outcome()
            self._outcome = Outcome(progress, self._outcome.counts, unused)
            self._pending = None
        return self._outcome

    def altered(self) -> set[str]:
        """The leaves that another `fs.init` would not bring back."""
        updated = compress(self.number_of, self.resolve().counts)
        return self._altered.union(updated, self.frozen.edited)

    @property
    def coordinator(self) -> Coordinator:
        return self.shard_group.world.coordinator

    def collective_call(
        self, name: str, opening: Callable[[], Any] | None = None
    ) -> AbstractContextManager[Coordinator]:
        """A call that all ranks make, which also checks that they passed the same state."""
        name = f"{name} on step {self.step} of state {self._serial}"
        return self.shard_group.world.collective_call(name, self.config.timeout, opening)

    @contextmanager
    def binding(self, weights: str) -> Iterator[None]:
        """Marks the body of `fs.bind`."""
        outer, self.bound_weights = self.bound_weights, weights
        try:
            yield
        finally:
            self.bound_weights = outer

    def static_memory(self) -> Static:
        if self._static is None or not self._static.fits(self.buffers, self.frozen):
            self._static = Static(self.buffers, self.loss_scale, self.frozen)
        return self._static

    def fill_static_memory(self) -> Static:
        """Call this before a replay."""
        self.full_weights.wait()
        (static := self.static_memory()).fill(self.buffers, self.loss_scale)
        if self._buffer_edits is None:  # Nobody holds the buffers, so the next call need not copy.
            self.buffers = static.buffers
        return static

    @contextmanager
    def on_static_memory(self) -> Iterator[None]:
        """For the block that records a graph."""
        static = self.fill_static_memory()
        own = self.buffers, self.loss_scale
        self.buffers, self.loss_scale = static.buffers, static.loss_scale
        try:
            yield
        finally:
            self.buffers, self.loss_scale = own

    def count_evaluation(self, weights: str) -> int:
        """How many evaluations of `weights` there have been since the last step, with this one."""
        step, count = self._evaluations.get(weights, (0, 0))
        count = count + 1 if step == self.step else 1
        self._evaluations[weights] = self.step, count
        return count

    @cached_property
    def units(self) -> Units:
        return Units(self.model.unit_of, self.flat_shards)

    @property
    def masters(self) -> Tree:
        return self._views(("trainable",), lambda group: group.master)

    @property
    def ema(self) -> dict[str, Any] | None:
        """As `State.ema`."""
        trees = {name: self.average(name) for name in self.config.averages}
        return trees["ema"] if isinstance(self.config.ema, EMA) else trees or None

    def average(self, name: str) -> Tree:
        path = ("ema",) if isinstance(self.config.ema, EMA) else ("ema", name)
        return self._views(path, lambda group: group.averages[name])

    @property
    def opt_state(self) -> dict[str, LeafState]:
        self.resolve()
        if "opt_state" not in self._trees:
            self._trees["opt_state"] = {name: self._leaf_state(name) for name in self.names}
        return self._trees["opt_state"]

    def hand_out_frozen(self) -> Tree:
        self.frozen.edits.watch({("frozen", name): t for name, t in self.frozen.tree.items()})
        return self.frozen.tree

    def hand_out_buffers(self) -> Tree:
        if self._static and self.buffers is self._static.buffers:  # A replay writes over those.
            self.buffers = foreach.clone(self.buffers)
        edits = self._buffer_edits = self._buffer_edits or Edits(self.config.timeout)
        edits.watch({("buffers", name): buffer for name, buffer in self.buffers.items()})
        return self.buffers

    def _views(self, path: Key, buffer_of: Callable[[ParamGroup], Tensor]) -> Tree:
        if (field := "/".join(path)) not in self._trees:
            self.full_weights.wait()
            buffers = ((name, buffer_of(self.group_of[name])) for name in self.names)
            self._trees[field] = {n: self._view((*path, n), n, flat) for n, flat in buffers}
        return self._trees[field]

    @torch.inference_mode(False)
    def _view(self, key: Key, name: str, buffer: Tensor) -> Tensor:
        group = self.group_of[name]
        shard, shape = group.shard(name, buffer), group.layout.leaves[name].shape
        if self.shard_group.mesh is None:
            return self._plain_views.expose(key, shard)
        return self._edits.expose(key, group.master_group, shard, shape)

    @torch.inference_mode(False)
    def _leaf_state(self, name: str) -> LeafState:
        def replicated(entry: str, tensor: Tensor) -> Tensor:
            key = "opt_state", name, entry
            if self.shard_group.mesh is None:
                return self._plain_views.expose(key, tensor)
            self._edits.watch({key: (view := alias(tensor))})
            return view

        group, count = self.group_of[name], self._outcome.counts[self.number_of[name], ...]
        state = {"step": replicated("step", torch.from_numpy(count))}
        for entry, flat in group.moments.items():
            state[entry] = self._view(("opt_state", name, entry), name, flat)
        return state | {entry: replicated(entry, t) for entry, t in group.extras[name].items()}

    def mode_differs(self) -> bool:
        source = self.config.torch_optimizer
        return source is not None and source.mode_differs(self._outcome.progress.group_state)

    def follow_mode(self) -> None:
        """Do to this rank's masters what a schedule-free optimizer's `eval` or `train` asks for.

        Like an edit, it reaches the weights and the other ranks at the next call.
        """
        source = self.config.torch_optimizer
        if source is None or self.bound_weights or not self.mode_differs():
            return
        progress, counts, _ = self.resolve()
        self.full_weights.wait()
        leaves = (
            (g.rules[n], g.shard(n, g.master), {k: g.shard(n, t) for k, t in g.moments.items()})
            for n, g in compress(self.group_of.items(), counts)
        )
        with held():
            progress = replace(
                progress, group_state=source.switch_mode(progress.group_state, leaves)
            )
            self._outcome, self._switched = self._outcome._replace(progress=progress), True

    def edited(self) -> bool:
        """Whether this rank may have changed a leaf of `state.trainable` in place."""
        keys = self._plain_views.handed_out or self._edits.found()
        return self._switched or any(key[0] == "trainable" for key in keys)

    def edits(self) -> str:
        """What this rank tells the others of its edits. It is empty if there are none."""
        found = self._found()
        return (
            digest(sorted(found.items()))
            if found or self._switched or self._plain_views.handed_out
            else ""
        )

    def _trackers(self) -> list[Edits]:
        return [each for each in (self._edits, self.frozen.edits, self._buffer_edits) if each]

    def _found(self) -> dict[Key, int]:
        return {key: count for each in self._trackers() for key, count in each.found().items()}

    def take_up(self, edits: Sequence[str]) -> None:
        """Make all ranks' copies and weights follow the leaves. `edits` has each rank's."""
        if not any(edits):
            return
        self.full_weights.wait()
        found, alone = [self._found()], self.shard_group.mesh is None
        if group_state := self._outcome.progress.group_state:
            message = "Call the optimizer's `eval` and `train` on all ranks, or on none."
            self.coordinator.agree(group_state[0].get("train_mode"), message)
        if len(set(edits)) > 1:
            everyone = self.coordinator.exchange(list(found[0].items()))
            found = [{tuple(key): count for key, count in items} for items in everyone]
        keys, uneven = sorted({key for each in found for key in each}), []
        with self.coordinator.lockstep():
            if alone:
                self._trees.clear()
                keys += self._plain_views.write_back()
            else:
                uneven = spread(self.shard_group, {key: self._leaf(key) for key in keys}, found)
            self._altered.update(key[1] for key in keys if key[0] == "trainable")
            self.frozen.edited.update(key[1] for key in keys if key[0] == "frozen")
            changed = self.edited() or any(key[0] in ("trainable", "frozen") for key in keys)
            if changed or group_state:  # Only some ranks may have switched modes, and back.
                self.refresh()
            self._switched = False
            for tracker in self._trackers():
                tracker.clear()
            self._plain_views.release()
        if uneven:
            raise ValueError(
                f"Some ranks edited {listing(map(describe, uneven), 3)} in place, and others did "
                "not, or less often. An edit changes only its rank's rows, so the state now holds "
                "a part of it. Make the same edits on every rank, none under `if fs.rank() == 0`."
            )

    def _leaf(self, key: Key) -> Tensor:
        field, *path = key
        name = {"trainable": "masters", "frozen": "frozen.tree"}.get(field, field)
        return reduce(getitem, path, attrgetter(name)(self))

    def refresh(self) -> None:
        """Make every rank's weights follow the masters."""
        with self.coordinator.lockstep():
            self.full_weights.wait()
            self.transport.fence()  # A peer's GPU may still be reading its weights.
            for group in self.groups:
                group.write_weights()
            self.all_gather_weights()
            self.full_weights.wait()

    def all_gather_weights(self, schedule: str = "") -> None:
        """Start to complete the weights on all ranks, after each has written its shards."""
        self.full_weights.gather(schedule, masters_may_be_edited="trainable" in self._trees)
