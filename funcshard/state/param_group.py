"""A parameter group: the flat buffers of the trainable leaves that one kernel launch updates."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.layout import Bucket, Layout
from funcshard.distributed.shard_group import ShardGroup, full_copy, is_distributed
from funcshard.distributed.transport import Buffer, Transport
from funcshard.memory.placement import Home
from funcshard.module.overlaps import check_apart
from funcshard.module.precision import templates
from funcshard.module.slots import Tree, alias
from funcshard.optim.rule import LeafState, Rule, assign
from funcshard.runtime.device import host_empty
from funcshard.state.config import Config, ModelSpec
from funcshard.weights.files import Rows

_GROUPS = 8
"""Backward allocates a group's gradient when it gets there, by when activations have been freed.
So the leaves are spread over about this many groups. No bucket is larger than its group, so this
also keeps the transport's buffers small when little is trainable."""


class GroupKey(NamedTuple):
    """What the leaves of a group have in common."""

    rule: Rule | None
    """`None` for AdamW, whose kernel takes hyperparameters leaf by leaf."""
    master: torch.dtype
    compute: torch.dtype
    moments: tuple[tuple[str, torch.dtype], ...]
    """The entries of the rule's state that have the leaf's shape, and so are sharded like it."""
    scalar: bool


class GroupLayout(NamedTuple):
    """A group, before it has memory."""

    key: GroupKey
    rules: dict[str, Rule]
    states: dict[str, LeafState]
    """Each leaf's optimizer state, as meta tensors."""
    layout: Layout
    buckets: list[Bucket]

    def is_own_master(self, home: Home, offload: bool) -> bool:
        """Whether the weights need no master beside them."""
        is_split = self.layout.ranks > 1 and not self.layout.replicated
        # A rank's shards lie apart in a full buffer, which only the fused update takes at once.
        scattered = home is Home.WHOLE and is_split and self.key.rule is not None
        apart = offload and home is not Home.HOST
        return self.key.master == self.key.compute and not (apart or scattered)


def row_bytes(groups: Iterable[GroupLayout]) -> int:
    """Of one rank's row in the largest bucket."""
    rows = (b.width * group.key.master.itemsize for group in groups for b in group.buckets)
    return max(rows, default=0)


def group_leaves(
    names: list[str], config: Config, model: ModelSpec, shard_group: ShardGroup
) -> list[GroupLayout]:
    specs = {name: model.leaves[name] for name in names}
    check_apart(model.overlapping, specs)
    rules = assign(config.optimizer, templates(specs), model.slots.aliases)
    limit = max(sum(spec.shape.numel() for spec in specs.values()), config.bucket_size) // _GROUPS
    template_of = cache(_state_template)
    groups: dict[GroupKey, list[dict[str, LeafState]]] = {}
    filled: dict[GroupKey, int] = {}
    for name, rule in rules.items():
        shape, master, compute, *_ = specs[name]
        if compute.is_complex:
            raise ValueError(
                f"{name} is complex, and only real leaves can train. Store it as "
                "torch.view_as_real(...), or leave it frozen."
            )
        try:
            state = template_of(rule, shape, master)
        except ValueError as error:
            raise ValueError(f"Cannot train {name}: {error}") from error
        moments = tuple((entry, t.dtype) for entry, t in state.items() if t.shape == shape)
        key = GroupKey(None if rule._fused else rule, master, compute, moments, not shape)
        # A rule for full leaves spreads those of a group over the ranks, and needs many for that.
        if key not in groups or (filled[key] >= limit and rule.elementwise):
            groups.setdefault(key, []).append({})
            filled[key] = 0
        groups[key][-1][name] = state
        filled[key] += shape.numel()

    def lay_out(key: GroupKey, states: dict[str, LeafState]) -> GroupLayout:
        layout = shard_group.layout({name: specs[name].shape for name in states})
        buckets = layout.buckets(config.bucket_size)
        return GroupLayout(key, {name: rules[name] for name in states}, states, layout, buckets)

    return [lay_out(key, states) for key, members in groups.items() for states in members]


def _state_template(rule: Rule, shape: torch.Size, dtype: torch.dtype) -> LeafState:
    state = rule.init(torch.empty(shape, dtype=dtype, device="meta"))
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        raise ValueError(f"`init` of the {rule.name} rule must return a dict of tensors.")
    if "step" in state:
        raise ValueError("'step' is kept for every rule already. Read it as `step.count`.")
    if rule.elementwise and any(tensor.shape != shape for tensor in state.values()):
        raise ValueError(
            "the state of an element-wise rule must have the shape of the leaf. "
            "Read the step number from `step.count`, or drop `elementwise=True`."
        )
    return state


class ParamGroup:
    def __init__(
        self, plan: GroupLayout, config: Config, transport: Transport, home: Home, offload: bool
    ) -> None:
        self._plan, self.device = plan, transport.shard_group.device
        self.key, self.rules, self.states, self.layout, self.buckets = plan
        key, layout = self.key, self.layout
        self.is_split = layout.ranks > 1 and not layout.replicated
        """Whether each rank updates only its part of a leaf."""
        self._allocate(home, offload, transport)

        def zeros(dtype: torch.dtype) -> Tensor:
            return torch.zeros(layout.shard_size, dtype=dtype, device=self.master_group.device)

        self.moments = {entry: zeros(dtype) for entry, dtype in key.moments}
        self.averages = {name: zeros(key.master) for name in config.averages}
        self.extras = {
            name: {
                entry: tensor.new_zeros(tensor.shape, device=self.master_group.device)
                for entry, tensor in state.items()
                if entry not in self.moments
            }
            for name, state in self.states.items()
        }
        """The other entries of each leaf's optimizer state, which are replicated."""

    def _allocate(
        self, home: Home, offload: bool, transport: Transport, old: "ParamGroup | None" = None
    ) -> None:
        """The weights and masters. Those of `old` are used again if they stay where they are."""
        key, layout, shard_group = self.key, self.layout, transport.shard_group
        self.home, self.offload = home, offload
        self.master_group = shard_group.on_host if offload else shard_group
        """The ranks, with the device that the masters, moments and EMA are on."""
        self.is_full = home is Home.WHOLE
        """Whether `weights` is a full buffer, and not a shard buffer."""
        self.own_master = self._plan.is_own_master(home, offload)

        def shards(dtype: torch.dtype) -> Tensor:
            if offload and self.device.type != "meta":
                return host_empty((layout.shard_size,), dtype, self.device).zero_()
            return torch.zeros(layout.shard_size, dtype=dtype, device=self.device)

        size = layout.full_size if self.is_full else layout.shard_size
        if old is None or old.home != home:
            on_host = home is Home.HOST
            self.weights = (
                Buffer(shards(key.compute), [])
                if on_host
                else transport.allocate(size, key.compute)
            )
        if self.own_master:
            self.master = self.weights.mine
        elif old is None or old.own_master or old.offload != offload:
            self.master = shards(key.master)
        full_master = self.own_master and self.is_full
        self.segments = layout.segments(full_master=full_master, full_target=self.is_full)
        self._destinations = [] if self.own_master else [self.weights.mine]
        if self.is_full and self.is_split:
            self._destinations += self.weights.peers

    def prepare_move(self, home: Home, offload: bool, transport: Transport) -> Callable[[], None]:
        """Copy all but the weights to new memory. The result makes that the group's."""
        new = copy.copy(self)
        new._allocate(home, offload, transport, self)
        for name in self.rules if new.master is not self.master else ():
            new.shard(name, new.master).copy_(self.shard(name, self.master))

        def moved(tensors: Tree) -> Tree:
            return {key: tensor.to(new.master_group.device) for key, tensor in tensors.items()}

        new.moments, new.averages = moved(self.moments), moved(self.averages)
        new.extras = {name: moved(tensors) for name, tensors in self.extras.items()}

        def commit() -> None:
            vars(self).update(vars(new))
            vars(self).pop("full_weights", None)

        return commit

    @cached_property
    def full_weights(self) -> Tree:
        leaves = self.layout.leaves if self.is_full else {}
        return {name: alias(self.layout.full(leaves[name], self.weights.mine)) for name in leaves}

    def template(self, name: str) -> Tensor:
        """A leaf's master, on the meta device."""
        return torch.empty(self.layout.leaves[name].shape, dtype=self.key.master, device="meta")

    def shard(self, name: str, buffer: Tensor) -> Tensor:
        """This rank's shard of a leaf, in `master` or any shard buffer."""
        leaf = self.layout.leaves[name]
        if buffer is self.master and self.own_master and self.is_full:
            return self.layout.full(leaf, buffer)[self.layout.rows(leaf)]
        return self.layout.shard(leaf, buffer)

    def place(
        self, name: str, master: Rows, state: Tree | None = None, averages: Mapping[str, Rows] = {}
    ) -> None:
        """Set a leaf. Its `state` and `averages`, where not given, start fresh from `master`."""
        group, rule = self.master_group, self.rules[name]

        def write(buffer: Tensor, value: Rows) -> Tensor:
            return self.shard(name, buffer).copy_(take_shard(group, self.layout, name, value))

        shard = write(self.master, master)
        for key, buffer in self.averages.items():
            if key in averages:
                write(buffer, averages[key])
            else:
                self.shard(name, buffer).copy_(shard)
        if state is None and rule._eager:  # A torch.optim class makes its own at the first update.
            return
        if state is None and rule.elementwise:
            for entry, value in rule.init(shard.view(-1)).items():
                self.shard(name, self.moments[entry]).view(-1).copy_(value)
            return
        if state is None:
            state = rule.init(take_full(group, master).to(group.device, self.key.master))
        for entry, buffer in self.moments.items():
            write(buffer, state[entry])
        for entry, tensor in self.extras[name].items():
            tensor.copy_(state[entry][...])

    def write_weights(self, adamw: ops.AdamW | None = None) -> None:
        """Cast the masters into the weights of this rank and its peers, after `adamw` if given."""
        if not self.layout.shard_size:
            return
        uploads = self.offload and self.home is not Home.HOST
        destinations = [] if uploads else self._destinations
        if adamw or destinations:
            ops.update(self.segments, self.master, destinations, adamw)
        if uploads:  # The copy blocks, since the host may change the masters again at once.
            ops.update(self.segments, self.master.to(self.device), self._destinations)


def take_shard(shard_group: ShardGroup, layout: Layout, name: str, value: Rows) -> Tensor:
    """This rank's shard of a leaf that is full, a `DTensor` or in a file."""
    shard = shard_group.shard_of(value)
    return value[layout.rows(layout.leaves[name])].detach() if shard is None else shard


def take_full(shard_group: ShardGroup, value: Rows) -> Tensor:
    if not is_distributed(value):
        return value[...].detach()
    with shard_group.world.coordinator.lockstep():
        return full_copy(value)
