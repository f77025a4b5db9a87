"""A pack: the flat buffers of the trainable leaves that one kernel launch can update."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard import ops
from funcshard.functional.precision import templates
from funcshard.functional.slots import Tree, alias
from funcshard.optim.groups import assign
from funcshard.optim.rule import LeafState, Rule
from funcshard.parallel.layout import Layout
from funcshard.parallel.shard_group import ShardGroup, full_copy, is_distributed
from funcshard.parallel.transport import Transport
from funcshard.state.config import Config
from funcshard.weights.files import Rows

_STAGES = 8
"""Backward allocates a pack's gradient when it gets there, by when activations have been freed.
So the leaves are spread over about this many packs. No bucket is larger than its pack, so this
also keeps the transport's boxes small when little is trainable."""


class GroupKey(NamedTuple):
    """What the leaves of a pack have in common."""

    rule: Rule | None
    """`None` for AdamW, whose kernel takes hyperparameters leaf by leaf."""
    master: torch.dtype
    compute: torch.dtype
    moments: tuple[tuple[str, torch.dtype], ...]
    """The entries of the rule's state that have the leaf's shape, and so are sharded like it."""
    scalar: bool


class Member(NamedTuple):
    rule: Rule
    template: LeafState
    """The rule's state for this leaf, as meta tensors."""


def group_leaves(names: list[str], config: Config) -> list[tuple[GroupKey, dict[str, Member]]]:
    """Sort trainable leaves into packs."""
    specs = {name: config.specs[name] for name in names}
    rules = assign(config.optimizer, templates(specs), config.slots.aliases)
    full = max(sum(spec.shape.numel() for spec in specs.values()), config.bucket_size) // _STAGES
    template_of = cache(_state_template)
    groups: dict[GroupKey, list[dict[str, Member]]] = {}
    filled: dict[GroupKey, int] = {}
    for name, rule in rules.items():
        shape, master, compute, _ = specs[name]
        if compute.is_complex:
            raise ValueError(
                f"{name} is complex, and only real leaves can train. Store it as "
                "torch.view_as_real(...), or leave it frozen."
            )
        try:
            template = template_of(rule, shape, master)
        except ValueError as error:
            raise ValueError(f"Cannot train {name}: {error}") from error
        moments = tuple((key, t.dtype) for key, t in template.items() if t.shape == shape)
        kind = GroupKey(None if rule._fused else rule, master, compute, moments, not shape)
        # A rule for whole leaves deals those of a pack out to the ranks, and needs many for that.
        if kind not in groups or (filled[kind] >= full and rule.elementwise):
            groups.setdefault(kind, []).append({})
            filled[kind] = 0
        groups[kind][-1][name] = Member(rule, template)
        filled[kind] += shape.numel()
    return [(kind, members) for kind, groups in groups.items() for members in groups]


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
        self,
        config: Config,
        kind: GroupKey,
        members: Mapping[str, Member],
        layout: Layout,
        transport: Transport,
    ) -> None:
        self.kind, self.layout = kind, layout
        self.buckets = layout.buckets(config.bucket_size)
        self.numbers = {name: number for number, name in enumerate(members)}
        self.rules = list(dict.fromkeys(member.rule for member in members.values()))
        self.rule_numbers = np.array([self.rules.index(m.rule) for m in members.values()])
        self.counts = np.zeros(len(members), dtype=np.int64)

        shard_group = config.shard_group
        self.device = shard_group.device
        self.offload = config.offload
        self.master_group = shard_group.on_host if self.offload else shard_group
        """The team on whose device the masters, moments and EMA are."""

        def zeros(dtype: torch.dtype, travels: bool = False) -> Tensor:
            pinned = travels and self.offload and shard_group.device.type == "cuda"
            return torch.zeros(
                layout.shard_size, dtype=dtype, device=self.master_group.device, pin_memory=pinned
            )

        self.is_full = layout.replicated or not config.shards_weights
        """Whether `weights` is a whole buffer, and not a shard buffer."""
        size = layout.full_size if self.is_full else layout.shard_size
        self.weights = transport.allocate(size, kind.compute)
        self.own_master = kind.master == kind.compute and not self.offload
        """Whether the weights are their own master."""
        self.master = self.weights.mine if self.own_master else zeros(kind.master, travels=True)
        full_master = self.own_master and self.is_full
        self.segments = layout.segments(full_master=full_master, full_target=self.is_full)
        self.destinations = [] if self.own_master else [self.weights.mine]
        if self.is_full and not layout.replicated:  # Each rank updates its own copy of a scalar.
            self.destinations += self.weights.peers

        self.host_grad = zeros(kind.master, travels=True) if self.offload else None
        self.ema = None if config.ema is None else zeros(kind.master)
        self.moments = {key: zeros(dtype) for key, dtype in kind.moments}
        self.extras = {
            name: {
                key: torch.zeros_like(tensor, device=self.master_group.device)
                for key, tensor in member.template.items()
                if key not in self.moments
            }
            for name, member in members.items()
        }
        """The other entries of each leaf's optimizer state, which are replicated."""

    @cached_property
    def full_weights(self) -> Tree:
        leaves = self.layout.leaves if self.is_full else {}
        return {name: alias(self.layout.full(leaves[name], self.weights.mine)) for name in leaves}

    def rule_of(self, name: str) -> Rule:
        return self.rules[self.rule_numbers[self.numbers[name]]]

    def shard(self, name: str, buffer: Tensor) -> Tensor:
        """This rank's shard of a leaf, in `master` or any shard buffer."""
        leaf = self.layout.leaves[name]
        if buffer is self.master and self.own_master and self.is_full:
            return self.layout.full(leaf, buffer)[self.layout.rows(leaf)]
        return self.layout.shard(leaf, buffer)

    def view(self, name: str, buffer: Tensor) -> Tensor:
        """The same as users see it."""
        return self.master_group.expose(
            alias(self.shard(name, buffer)), self.layout.leaves[name].shape
        )

    def opt_state(self, name: str) -> LeafState:
        count = torch.from_numpy(self.counts)[self.numbers[name]]
        moments = {key: self.view(name, buffer) for key, buffer in self.moments.items()}
        return {"step": count, **moments, **self.extras[name]}

    def place(
        self,
        name: str,
        master: Rows,
        state: Mapping[str, Rows] | None = None,
        ema: Rows | None = None,
    ) -> None:
        """Set a leaf. Without `state` or `ema`, they start fresh from `master`."""

        def write(buffer: Tensor, value: Rows) -> Tensor:
            return self.shard(name, buffer).copy_(
                take_shard(self.master_group, self.layout, name, value)
            )

        shard = write(self.master, master)
        if self.ema is not None and ema is not None:
            write(self.ema, ema)
        elif self.ema is not None:
            self.shard(name, self.ema).copy_(shard)
        rule = self.rule_of(name)
        if state is None and rule.elementwise:
            for key, value in rule.init(shard.view(-1)).items():
                self.shard(name, self.moments[key]).view(-1).copy_(value)
            return
        if state is None:
            state = rule.init(
                take_full(self.master_group, master).to(self.master_group.device, self.kind.master)
            )
        self.counts[self.numbers[name]] = int(state["step"][...]) if "step" in state else 0
        for key, buffer in self.moments.items():
            write(buffer, state[key])
        for key, tensor in self.extras[name].items():
            tensor.copy_(state[key][...])

    def to_master_device(self, grad: Tensor) -> Tensor:
        """A gradient's shard buffer, on the device of the masters."""
        return grad if self.host_grad is None else self.host_grad.copy_(grad)

    def store(self, adamw: ops.AdamW | None = None, ema_decay: float | None = None) -> None:
        """Run the update kernel. With no arguments it only turns masters into weights."""
        if not self.layout.shard_size:
            return
        ema, decay = (None, 1.0) if ema_decay is None else (self.ema, ema_decay)
        destinations = [] if self.offload else self.destinations
        ops.update(self.segments, self.master, destinations, adamw=adamw, ema=ema, ema_decay=decay)
        if self.offload:
            # The copy takes the place of the spent gradient. It blocks, since the host may change
            # the masters again at once.
            ops.update(self.segments, self.master.to(self.device), self.destinations)


def take_shard(shard_group: ShardGroup, layout: Layout, name: str, value: Rows) -> Tensor:
    """This rank's shard of a leaf that is whole, a `DTensor` or in a file."""
    shard = shard_group.shard_of(value)
    return value[layout.rows(layout.leaves[name])].detach() if shard is None else shard


def take_full(shard_group: ShardGroup, value: Rows) -> Tensor:
    if not is_distributed(value):
        return value[...].detach()
    with shard_group.world.coordinator.lockstep():
        return full_copy(value)
