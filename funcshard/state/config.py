"""What `fs.init` fixes for good. Every state that descends from that call shares it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from funcshard.distributed.world import TIMEOUT, rank
from funcshard.module.attributes import LiveAttributes
from funcshard.module.blocks import ModuleSelector, assign_units
from funcshard.module.buffers import LiveBuffers
from funcshard.module.changes import Changes
from funcshard.module.compiler import blocks_to_compile
from funcshard.module.live import LiveParameters
from funcshard.module.overlaps import overlapping
from funcshard.module.precision import Precision, leaf_specs
from funcshard.module.remat import blocks_to_recompute, dequantising_layers
from funcshard.module.slots import Slots
from funcshard.optim.ema import EMA, Averages, checked_averages
from funcshard.optim.rule import Optimizer, checked
from funcshard.optim.torch_optimizer import TorchOptimizer
from funcshard.runtime.messages import check_choice, check_count, check_flag
from funcshard.weighing.spared import Spared

logger = logging.getLogger("funcshard")

SHARD_LEVELS = ("optimizer", "grads", "params")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of `fs.init`, with no tensor and no process group among them."""

    optimizer: Optimizer
    torch_optimizer: TorchOptimizer | None
    """What `optimizer` was made from, if the user gave one."""
    ema: Averages | None
    shard: str
    precision: Precision
    transport: str
    bucket_size: int
    offload: bool
    keep_gathered: bool
    units: ModuleSelector | None = None
    remat: bool | ModuleSelector = False
    timeout: float = TIMEOUT

    def __post_init__(self) -> None:
        checked(self.optimizer)
        object.__setattr__(self, "ema", checked_averages(self.ema))
        check_choice("shard", self.shard, SHARD_LEVELS)
        check_count("bucket_size", self.bucket_size)
        check_flag("offload", self.offload)
        check_flag("keep_gathered", self.keep_gathered)

    @cached_property
    def averages(self) -> Mapping[str, EMA]:
        """By the name that `weights=` takes."""
        return {"ema": self.ema} if isinstance(self.ema, EMA) else self.ema or {}


class ModelSpec:
    """The user's module as `config` sees it: its leaves' dtypes, and its blocks."""

    def __init__(self, slots: Slots, config: Config) -> None:
        self.slots, self._config = slots, config
        self.leaves = leaf_specs(config.precision, slots, slots.leaves())
        self.recomputed = blocks_to_recompute(slots.model, config.remat)
        self.dequantising = dequantising_layers(slots) if config.shard == "params" else []
        self.overlapping = overlapping(slots)
        self.parameters, self.buffers = LiveParameters(slots), LiveBuffers(slots)
        self.attributes = LiveAttributes(slots)
        self.follows = True
        """Whether the module shows each state that is updated or loaded."""
        self.changes = Changes(slots)
        self._warnings: set[str] = set()

    def warn_once(self, message: str, *args: object) -> None:
        if message not in self._warnings and rank() == 0:
            logger.warning(message, *args)
        self._warnings.add(message)

    @cached_property
    def unit_of(self) -> dict[str, int]:
        config = self._config
        if config.shard != "params" and config.units is None:
            return {}
        sizes = {name: spec.shape.numel() for name, spec in self.leaves.items()}
        # Neighbours by name may run far apart, as in a UNet, so only quite small ones are joined.
        return assign_units(self.slots, sizes, config.units, config.bucket_size // 4)

    @cached_property
    def compiled(self) -> list[nn.Module]:
        """What is compiled when a step cannot be one graph."""
        config = self._config
        return blocks_to_compile(self.slots.model, config.units, sharded=config.shard == "params")

    @cached_property
    def compiled_apart(self) -> list[nn.Module]:
        """The same, for a loss function that has to run eagerly to be weighed."""
        return self.compiled or blocks_to_compile(self.slots.model, None, sharded=True)

    @cached_property
    def spared(self) -> Spared:
        return Spared(self.slots.model)
