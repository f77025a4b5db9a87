"""The parts of a state that are not tensors: its settings, and how far it has come."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import nn

from funcshard.functional.attributes import Attributes
from funcshard.functional.blocks import ModuleSelector, assign_units
from funcshard.functional.precision import LeafSpec, Precision
from funcshard.functional.regional import blocks_to_compile
from funcshard.functional.slots import Slots
from funcshard.optim.ema import EMA
from funcshard.optim.groups import Optimizer
from funcshard.parallel.coordinator import Coordinator
from funcshard.parallel.shard_group import ShardGroup
from funcshard.parallel.transport import Transport


@dataclass(frozen=True, eq=False)
class Config:
    """What `fs.init` settled. Every state that descends from that call shares it."""

    slots: Slots
    specs: dict[str, LeafSpec]
    optimizer: Optimizer
    ema: EMA | None
    shard: str
    precision: Precision
    seed: int
    shard_group: ShardGroup
    transport: type[Transport]
    bucket_size: int
    timeout: float
    offload: bool
    units: ModuleSelector | None
    keep_gathered: bool
    remat: list[nn.Module]

    @cached_property
    def unit_of(self) -> dict[str, int]:
        if self.shard != "params" and self.units is None:
            return {}
        sizes = {name: spec.shape.numel() for name, spec in self.specs.items()}
        # Neighbours by name may run far apart, as in a UNet, so only quite small ones are joined.
        return assign_units(self.slots, sizes, self.units, self.bucket_size // 4)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """What is compiled when a step cannot be compiled whole."""
        return blocks_to_compile(self.slots.model, self.units, sharded=self.shard == "params")

    @property
    def shards_weights(self) -> bool:
        return self.shard == "params" and self.shard_group.size > 1

    def collective_call(self, name: str) -> AbstractContextManager[Coordinator]:
        return self.shard_group.world.collective_call(name, self.timeout)


@dataclass(frozen=True)
class Progress:
    step: int = 0
    """Calls so far, skipped ones included."""
    updates: int = 0
    """Updates applied so far. Schedules read this."""
    loss_scale: float | None = None
    streak: int = 0
    """Updates since the loss scale last changed."""
    failures: int = 0
    """Non-finite steps in a row that a smaller loss scale is unlikely to cure."""
    attributes: Attributes = field(default_factory=dict)

    def after_update(self, growth_interval: int, attributes: Attributes) -> "Progress":
        scale, streak = self.loss_scale, 0
        if scale is not None:
            streak = (self.streak + 1) % growth_interval
            scale = scale if streak else min(scale * 2, 2.0**127)
        return Progress(self.step + 1, self.updates + 1, scale, streak, 0, attributes)

    def after_overflow(self) -> "Progress":
        scale = self.loss_scale
        failures = self.failures + (scale is None or scale <= 1)
        return Progress(
            self.step + 1, self.updates, scale and scale / 2, 0, failures, self.attributes
        )

    def after_idle_step(self) -> "Progress":
        return replace(self, step=self.step + 1)
