"""The one owner of the memory behind a `State`, which each step reuses."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.distributed.coordinator import Coordinator
from funcshard.distributed.shard_group import ShardGroup
from funcshard.distributed.transport import TRANSPORTS
from funcshard.distributed.units import FlatShard, Units
from funcshard.formats.progress import Progress
from funcshard.memory.placement import Footprint, Home, Placement
from funcshard.module.slots import Attributes, Tree, alias
from funcshard.optim.ema import EMA
from funcshard.optim.rule import LeafState, all_rules
from funcshard.state.config import Config, ModelSpec
from funcshard.state.edits import Edits, Key, PlainViews, local_memory
from funcshard.state.footprint import footprint_of
from funcshard.state.frozen import FrozenLeaves, frozen_parts
from funcshard.state.full_weights import FullWeights
from funcshard.state.leaves import Leaves
from funcshard.state.param_group import ParamGroup, group_leaves, row_bytes
from funcshard.state.progress import Ledger, Outcome, Pending

logger = logging.getLogger("funcshard")


class Storage:
    """Make one on all ranks, `place` each leaf in its group or in `frozen`, and then `start`.

    Args:
        names: The trainable leaves.
        frozen: Those of another storage, to share in place of new ones.
        altered: The leaves whose values building the model again would not bring back.
        like: A storage whose placement to take over, if it trains the same leaves.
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
        like: "Storage | None" = None,
    ) -> None:
        self.config, self.model, self.shard_group, self.names = config, model, shard_group, names
        self.version = 0
        """Counts donations. A `State` is valid while it has the same number."""
        self.successor: Storage | None = None
        self.bound_weights: str | None = None
        self.is_continued = False
        """Whether it has the weights that another state trained, and has not said so yet."""
        self.leaves: Leaves | None = None
        """As the module shows them, once it has. `moments` is the same for a torch optimizer."""
        self.moments: Leaves | None = None
        self.bindings: dict[str, Any] = {}
        """Those that calls use again, by their role."""
        self.static: Any = None
        """The memory of captured steps, with their graphs."""
        self.has_new_buffers = self.has_new_optimizer_state = self.has_imported = False
        """What this rank has taken from the module or optimizer, and not yet told the others."""
        self._serial = self.coordinator.serial
        self.edits, self.plain_views = Edits(config.timeout, self._serial), PlainViews()
        self._buffer_edits: Edits | None = None
        self.attributes: Attributes = {}
        self._trees: dict[str, Any] = {}
        self._evaluations: dict[str, tuple[int, int]] = {}

        self.buckets_of: dict[str, list[int]] = {name: [] for name in names}
        self._layouts = layouts = group_leaves(names, config, model, shard_group)
        specs = {name: spec for name, spec in model.leaves.items() if name not in self.buckets_of}
        parts = frozen_parts(specs, config, model)
        homes, self.offload = self._first_placement(len(parts), like)
        self.transport = TRANSPORTS[config.transport](shard_group, row_bytes(layouts))
        self.groups = [
            ParamGroup(layout, config, self.transport, home, self.offload)
            for layout, home in zip(layouts, homes, strict=False)
        ]
        self.group_of = {name: group for group in self.groups for name in group.rules}
        self.number_of = {name: number for number, name in enumerate(self.group_of)}
        """A leaf's place in the arrays that have an item for each, such as the counts."""
        self.ledger = Ledger(progress, list(self.group_of), altered)
        self._set({}, None)
        rules = [rule for group in self.groups for rule in group.rules.values()]
        active = filter(set(rules).__contains__, dict.fromkeys(all_rules(config.optimizer)))
        numbers = {rule: number for number, rule in enumerate(active)}
        self.rules = list(numbers)
        """Those that have leaves, in the order in which the user wrote them."""
        self.rule_numbers = np.array([numbers[rule] for rule in rules], dtype=np.int64)
        bounds = pairwise(accumulate((len(group.rules) for group in self.groups), initial=0))
        self.numbers_of = {g: slice(*span) for g, span in zip(self.groups, bounds, strict=True)}
        self.buckets = [(group, bucket) for group in self.groups for bucket in group.buckets]
        for index, (_, bucket) in enumerate(self.buckets):
            for name in bucket.pieces:
                self.buckets_of[name].append(index)

        shard_size = sum(group.layout.shard_size for group in self.groups)
        self.overlaps = shard_size > 2 * (2 * config.bucket_size // shard_group.size)
        """Whether buckets are reduced during backward. If not, the whole gradient takes no more
        memory than those in transit would, and it goes in one round when backward ends."""
        self.full_weights = FullWeights(self.transport, self.groups, self.buckets_of)

        rest = homes[len(layouts) :]
        self.frozen = frozen or FrozenLeaves(specs, parts, rest, self.transport, config.timeout)
        self.frozen.users.add(self)
        self.find_weights()

    def _first_placement(self, frozen_parts: int, like: "Storage | None") -> Placement:
        config = self.config
        if (budget := config.budget) is None:
            [home] = config.homes
            groups = [Home.WHOLE if each.key.scalar else home for each in self._layouts]
            return Placement((*groups, *[home] * frozen_parts), bool(config.offload))
        if like is not None and like.successor is None and like.names == self.names:
            return like.placement
        return self.footprint.first(budget)

    @cached_property
    def footprint(self) -> Footprint:
        key, known = (*self.names, len(self.config.averages)), self.model.footprints
        if key not in known:
            known[key] = footprint_of(self.config, self.model, self.shard_group, self._layouts)
        return known[key]

    @property
    def placement(self) -> Placement:
        return Placement((*(group.home for group in self.groups), *self.frozen.homes), self.offload)

    def find_weights(self) -> None:
        """At the start, and whenever some have moved."""
        self.flat_shards: dict[str, FlatShard] = {}
        """Where each leaf is that is not whole on the device, frozen or not."""
        for group in self.groups:
            if not group.is_full:
                flat_shard = FlatShard(group.layout, group.weights)
                self.flat_shards |= dict.fromkeys(group.rules, flat_shard)
        self.flat_shards |= self.frozen.flat_shards
        self.bindings.clear()
        vars(self).pop("units", None)

    def forget_groups(self) -> None:
        """Let go of the memory that the groups had before they moved."""
        self.full_weights = FullWeights(self.transport, self.groups, self.buckets_of)
        self.plain_views, self.moments = PlainViews(), None
        self._trees.clear()
        self.edits.forget()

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
        self.ledger.record(progress, pending)
        self.ledger.edited.update(altered)
        self._set(buffers, pending)
        self.shard_group.world.reads.forget()
        self.version += 1
        self.is_continued = False

    def say_if_continued(self) -> None:
        if self.is_continued and self.shard_group.world.rank == 0:
            logger.warning(
                "This state goes on from the weights that an earlier one trained in the same "
                "model. To start over, build the model again, or copy it before training."
            )
        self.is_continued = False

    def set_buffers(self, buffers: Tree, attributes: Attributes) -> None:
        """Between steps. The `State`s of this storage stay valid."""
        if attributes != self.attributes:
            self.ledger.record(replace(self.resolve().progress, attributes=attributes))
        self.buffers, self.attributes, self._buffer_edits = buffers, attributes, None

    @property
    def plans(self) -> Mapping[str, int]:
        return self.ledger.queued.plans

    def set_plans(self, plans: Mapping[str, int]) -> None:
        """Between steps, on all ranks."""
        self.ledger.record(replace(self.resolve().progress, plans=plans))

    def write(self, values: Tree, weights: str = "params") -> None:
        """Give full leaves the `values` that the model wrote. All ranks do this in lockstep."""
        for name, value in values.items():
            if (group := self.group_of.get(name)) is None:
                continue
            rows = value[group.layout.rows(group.layout.leaves[name])]
            if weights != "params":
                group.shard(name, group.averages[weights]).copy_(rows)
                continue
            if group.is_full:
                group.full_weights[name].copy_(value)
            else:
                self.flat_shards[name].shard(name).copy_(rows)
            if not group.own_master:
                group.shard(name, group.master).copy_(rows)
        frozen = {name: value for name, value in values.items() if name not in self.group_of}
        for name in frozen.keys() & self.flat_shards.keys():
            layout = self.flat_shards[name].layout
            rows = frozen.pop(name)[layout.rows(layout.leaves[name])]
            local_memory(self.frozen.tree[name]).data.copy_(rows)
        if frozen:
            self.frozen.users.discard(self)
            self.frozen = self.frozen.replaced(frozen)
            self.frozen.users.add(self)
        self.model.writes += 1
        self.ledger.edited.update(values)
        self.shard_group.world.reads.forget()
        self.transport.fence()  # Or a peer's update could land before these copies.

    def retire(self, successor: "Storage") -> None:
        """Donate this storage to one with another layout, and let its memory go."""
        self.advance(self.resolve().progress, {})
        self.frozen.users.discard(self)
        for name in vars(self).keys() - {"config", "model", "shard_group", "version"}:
            delattr(self, name)
        self.successor = successor

    def _set(self, buffers: Tree, pending: Pending | None) -> None:
        self.buffers, progress = buffers, self.ledger.queued
        self.seed, self.step, self.attributes = progress.seed, progress.step, progress.attributes
        self.schedules = progress.schedules
        self.learned: dict[str, str] = {}
        """The schedules of the calls since then. The next update makes them the state's."""
        self._buffer_edits = None
        self.loss_scale = pending.loss_scale if pending else None
        if pending is None and progress.loss_scale is not None:
            scale = torch.tensor(progress.loss_scale, dtype=torch.float64, device="cpu")
            self.loss_scale = scale.to(self.shard_group.device)

    def resolve(self) -> Outcome:
        """The outcome of the last step. This waits for the device if that step still runs."""
        return self.ledger.resolve()

    def altered(self) -> set[str]:
        """The leaves that building the model again would not bring back."""
        return self.ledger.altered() | self.frozen.edited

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

    def count_evaluation(self, weights: str) -> int:
        """How many evaluations of `weights` there have been since the last step, with this one."""
        step, count = self._evaluations.get(weights, (0, 0))
        count = count + 1 if step == self.step else 1
        self._evaluations[weights] = self.step, count
        return count

    @cached_property
    def units(self) -> Units:
        return Units(self.model.unit_of, self.flat_shards, self.shard_group.device)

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
            return self.plain_views.expose(key, shard)
        return self.edits.expose(key, group.master_group, shard, shape)

    @torch.inference_mode(False)
    def _leaf_state(self, name: str) -> LeafState:
        def replicated(entry: str, tensor: Tensor) -> Tensor:
            key = "opt_state", name, entry
            if self.shard_group.mesh is None:
                return self.plain_views.expose(key, tensor)
            self.edits.watch({key: (view := alias(tensor))})
            return view

        group, count = self.group_of[name], self.resolve().counts[self.number_of[name], ...]
        state = {"step": replicated("step", torch.from_numpy(count))}
        for entry, flat in group.moments.items():
            state[entry] = self._view(("opt_state", name, entry), name, flat)
        return state | {entry: replicated(entry, t) for entry, t in group.extras[name].items()}

    def touch(self, key: Key) -> None:
        """A leaf has changed on this rank, and the next call must make all ranks follow."""
        self.edits.touch(key)

    def _trackers(self) -> list[Edits]:
        return [each for each in (self.edits, self.frozen.edits, self._buffer_edits) if each]

    def found_edits(self) -> dict[Key, int]:
        return {key: count for each in self._trackers() for key, count in each.found().items()}

    def write_back_plain_views(self) -> list[Key]:
        self._trees.clear()
        return self.plain_views.write_back()

    def note_altered(self, names: Iterable[str]) -> None:
        for name in names:
            self.ledger.edited.add(name)
            if name in self.frozen.tree:
                self.frozen.edited.add(name)
                self.bindings.clear()  # One may hold a cast of it.

    def clear_edits(self) -> None:
        for tracker in self._trackers():
            tracker.clear()
        self.plain_views.release()
        self.shard_group.world.reads.forget()
        self.shard_group.world.reads.writes = 0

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
