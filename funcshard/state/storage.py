"""The one owner of the memory behind a `State`, which each step reuses."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.functional.slots import Attributes, Tree, writes_to
from funcshard.optim.rule import LeafState
from funcshard.parallel.coordinator import Coordinator
from funcshard.parallel.shard_group import ShardGroup
from funcshard.parallel.transport import TRANSPORTS
from funcshard.parallel.unshard import FlatShard, Units
from funcshard.state.config import Config, ModelSpec
from funcshard.state.frozen import FrozenLeaves
from funcshard.state.param_group import ParamGroup, group_leaves
from funcshard.state.progress import Progress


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
        self.in_bind = False
        self._serial = self.coordinator.serial
        self._altered = set(altered)
        self._edits_seen = 0
        self._evaluations: dict[str, tuple[int, int]] = {}
        self._set(Outcome(progress, np.zeros(len(names), dtype=np.int64), ()), {}, None)

        layouts = group_leaves(names, config, model, shard_group)
        rows = (b.width * each.key.master.itemsize for each in layouts for b in each.buckets)
        self.transport = TRANSPORTS[config.transport](shard_group, max(rows, default=0))
        self.groups = [ParamGroup(layout, config, self.transport) for layout in layouts]
        self.group_of = {name: group for group in self.groups for name in group.rules}
        self.number_of = {name: number for number, name in enumerate(self.group_of)}
        """A leaf's place in the arrays that have an item for each, such as the counts."""
        bounds = pairwise(accumulate((len(group.rules) for group in self.groups), initial=0))
        self.numbers_of = {g: slice(*span) for g, span in zip(self.groups, bounds, strict=True)}
        self.buckets = [(group, bucket) for group in self.groups for bucket in group.buckets]
        self.buckets_of: dict[str, list[int]] = {name: [] for name in names}
        for index, (_, bucket) in enumerate(self.buckets):
            for name in bucket.pieces:
                self.buckets_of[name].append(index)

        specs = {name: spec for name, spec in model.leaves.items() if name not in self.group_of}
        sharded = config.shard == "params" and shard_group.size > 1
        self.frozen = frozen or FrozenLeaves(specs, self.transport, sharded)
        self.flat_shards: dict[str, FlatShard] = {}
        """Where each fully sharded leaf is, frozen or not."""
        for group in self.groups:
            if not group.is_full:
                flat_shard = FlatShard(group.layout, group.weights)
                self.flat_shards |= dict.fromkeys(group.rules, flat_shard)
        self.flat_shards |= self.frozen.flat_shards

    def start(self, buffers: Tree, counts: Mapping[str, int]) -> None:
        """Take the buffers, and the leaves' step counts, once all masters are in place."""
        self.buffers = {name: buffers[name] for name in self.model.slots.buffer_names}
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
        self.latest_attributes = progress.attributes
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
        return self._altered.union(compress(self.number_of, self.resolve().counts))

    @property
    def coordinator(self) -> Coordinator:
        return self.shard_group.world.coordinator

    def collective_call(self, name: str) -> AbstractContextManager[Coordinator]:
        """A call that all ranks make, which also checks that they passed the same state."""
        name = f"{name} on step {self.step} of state {self._serial}"
        return self.shard_group.world.collective_call(name, self.config.timeout)

    @contextmanager
    def binding(self) -> Iterator[None]:
        """Marks the body of `fs.bind`."""
        outer, self.in_bind = self.in_bind, True
        try:
            yield
        finally:
            self.in_bind = outer

    def keep_attributes(self, attributes: Attributes) -> None:
        """Keep those that go with the buffers that `value_and_grad` returns."""
        self.latest_attributes = attributes

    def count_evaluation(self, weights: str) -> int:
        """How many evaluations of `weights` there have been since the last step, with this one."""
        step, count = self._evaluations.get(weights, (0, 0))
        count = count + 1 if step == self.step else 1
        self._evaluations[weights] = self.step, count
        return count

    @cached_property
    def masters(self) -> Tree:
        return self._views(lambda group: group.master)

    @cached_property
    def ema(self) -> Tree | None:
        return self._views(lambda group: group.averages["ema"]) if self.config.ema else None

    @property
    def opt_state(self) -> dict[str, LeafState]:
        counts = torch.from_numpy(self.resolve().counts).unbind()
        return {n: {"step": counts[self.number_of[n]], **s} for n, s in self._moments.items()}

    @cached_property
    def _moments(self) -> dict[str, LeafState]:
        return {name: self.group_of[name].opt_state(name) for name in self.names}

    def _views(self, buffer_of: Callable[[ParamGroup], Tensor]) -> Tree:
        groups = ((name, self.group_of[name]) for name in self.names)
        return {name: group.view(name, buffer_of(group)) for name, group in groups}

    @cached_property
    def units(self) -> Units:
        return Units(self.model.unit_of, self.flat_shards)

    def edited(self) -> bool:
        """Whether the user changed a leaf of `state.trainable` in place, say with `clamp_`."""
        return self._edits() != self._edits_seen

    def _edits(self) -> int:
        return sum(map(writes_to, vars(self).get("masters", {}).values()))

    def refresh(self) -> None:
        """Make every rank's weights follow the masters."""
        with self.coordinator.lockstep():
            self.transport.fence()  # A peer's GPU may still be reading its weights.
            for group in self.groups:
                group.write_weights()
            self.all_gather_weights()
            self._edits_seen = self._edits()

    @cached_property
    def all_gather_weights(self) -> Callable[[], None]:
        """Completes the weights on all ranks, after each has written its shards."""
        groups = (group for group in self.groups if group.is_full and group.is_split)
        return self.transport.plan_all_gather([(g.layout, g.weights.mine) for g in groups])
