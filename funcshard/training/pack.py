"""A pack: the flat buffers of the trainable leaves that one kernel launch can update."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.layout import Layout
from funcshard.distributed.transport import Transport
from funcshard.functional.slots import Tree, alias
from funcshard.optim.groups import assign
from funcshard.optim.rule import LeafState, Rule
from funcshard.training.recipe import Recipe


class Kind(NamedTuple):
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


def group_leaves(recipe: Recipe, names: list[str]) -> dict[Kind, dict[str, Member]]:
    """Sort trainable leaves into packs. The result depends on the recipe and `names` alone."""
    templates = recipe.templates()
    rules = assign(
        recipe.optimizer, {name: templates[name] for name in names}, recipe.slots.aliases
    )
    template_of = cache(_state_template)
    groups: dict[Kind, dict[str, Member]] = {}
    for name, rule in rules.items():
        shape, master, compute, _ = recipe.specs[name]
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
        kind = Kind(None if rule._fused else rule, master, compute, moments, not shape)
        groups.setdefault(kind, {})[name] = Member(rule, template)
    return groups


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


class Pack:
    def __init__(
        self,
        recipe: Recipe,
        kind: Kind,
        members: Mapping[str, Member],
        layout: Layout,
        transport: Transport,
    ) -> None:
        self.kind, self.layout, self.team = kind, layout, recipe.team
        self.buckets = layout.buckets(recipe.bucket_size)
        self.numbers = {name: number for number, name in enumerate(members)}
        self.rules = list(dict.fromkeys(member.rule for member in members.values()))
        self.rule_numbers = np.array([self.rules.index(m.rule) for m in members.values()])
        self.counts = np.zeros(len(members), dtype=np.int64)

        def zeros(dtype: torch.dtype, *rows: int) -> Tensor:
            return torch.zeros(*rows, layout.shard_size, dtype=dtype, device=self.team.device)

        self.weights = transport.allocate(layout.whole_size, kind.compute)
        self.own_master = kind.master == kind.compute
        """Whether the weights are their own master, so that `master` is a whole buffer."""
        self.master = self.weights.mine if self.own_master else zeros(kind.master)
        self.segments = layout.segments(whole_master=self.own_master, whole_target=True)
        self.destinations = [] if self.own_master else [self.weights.mine]
        if not layout.replicated:  # Each rank updates its own copy of a scalar.
            self.destinations += self.weights.peers

        whole_gradient = recipe.shard == "optimizer"
        self.grad_rows = zeros(kind.master, layout.ranks if whole_gradient else 1)
        """One row for each rank whose share of the gradient is summed here."""
        self.grad = self.grad_rows[layout.index if whole_gradient else 0]
        self.ema = None if recipe.ema is None else zeros(kind.master)
        self.moments = {key: zeros(dtype) for key, dtype in kind.moments}
        self.extras = {
            name: {
                key: torch.zeros_like(tensor, device=self.team.device)
                for key, tensor in member.template.items()
                if key not in self.moments
            }
            for name, member in members.items()
        }
        """The other entries of each leaf's optimizer state, which are replicated."""

    @cached_property
    def whole_weights(self) -> Tree:
        leaves = self.layout.leaves
        return {name: alias(self.layout.whole(leaves[name], self.weights.mine)) for name in leaves}

    @cached_property
    def grads(self) -> Tree:
        """This rank's shard of each gradient."""
        return {name: self.shard(name, self.grad) for name in self.numbers}

    def shard(self, name: str, buffer: Tensor) -> Tensor:
        """This rank's shard of a leaf, in `master` or any shard buffer."""
        leaf = self.layout.leaves[name]
        if buffer is self.master and self.own_master:
            return self.layout.cut(leaf, self.layout.whole(leaf, buffer))
        return self.layout.shard(leaf, buffer)

    def view(self, name: str, buffer: Tensor) -> Tensor:
        """The same as users see it."""
        return self.team.expose(alias(self.shard(name, buffer)), self.layout.leaves[name].shape)

    def opt_state(self, name: str) -> LeafState:
        count = torch.from_numpy(self.counts)[self.numbers[name]]
        moments = {key: self.view(name, buffer) for key, buffer in self.moments.items()}
        return {"step": count, **moments, **self.extras[name]}

    def write(self, name: str, buffer: Tensor, value: Tensor) -> None:
        """Copy this rank's shard of `value`, which is a whole leaf or a `DTensor`."""
        shard = self.team.shard_of(value)
        if shard is None:
            shard = self.layout.cut(self.layout.leaves[name], value.detach())
        self.shard(name, buffer).copy_(shard)

    def place(self, name: str, master: Tensor, state: LeafState | None, ema: Tensor | None) -> None:
        """Set a leaf. Without `state` or `ema`, they start fresh from `master`."""
        self.write(name, self.master, master)
        if self.ema is not None:
            self.write(name, self.ema, master if ema is None else ema)
        rule = self.rules[self.rule_numbers[self.numbers[name]]]
        if state is None and rule.elementwise:
            for key, value in rule.init(self.shard(name, self.master).view(-1)).items():
                self.shard(name, self.moments[key]).view(-1).copy_(value)
            return
        if state is None:
            state = rule.init(master.detach().to(self.team.device, self.kind.master))
        self.counts[self.numbers[name]] = int(state.get("step", 0))
        for key, buffer in self.moments.items():
            self.write(name, buffer, state[key])
        for key, tensor in self.extras[name].items():
            tensor.copy_(state[key])

    def store(self, adamw: ops.AdamW | None = None, ema_decay: float | None = None) -> None:
        """Run the update kernel. With no arguments it only turns masters into weights."""
        if self.layout.shard_size:
            ema, decay = (None, 1.0) if ema_decay is None else (self.ema, ema_decay)
            ops.update(
                self.segments, self.master, self.destinations, adamw=adamw, ema=ema, ema_decay=decay
            )
