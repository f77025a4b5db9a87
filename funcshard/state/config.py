"""What `fs.init` fixes for good. Every state that descends from that call shares it."""

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from funcshard.functional.blocks import ModuleSelector, assign_units
from funcshard.functional.compiler import blocks_to_compile
from funcshard.functional.messages import check_choice, check_count, check_flag
from funcshard.functional.precision import Precision, leaf_specs
from funcshard.functional.remat import blocks_to_recompute
from funcshard.functional.slots import Slots
from funcshard.optim.ema import EMA
from funcshard.optim.rule import Optimizer, checked
from funcshard.parallel.world import TIMEOUT

SHARD_LEVELS = ("optimizer", "grads", "params")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of `fs.init`, with no tensor and no process group among them."""

    optimizer: Optimizer
    ema: EMA | None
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
        if self.ema is not None and not isinstance(self.ema, EMA):
            raise TypeError(f"ema must be an fs.EMA, as in ema=fs.EMA(0.999), not {self.ema!r}.")
        check_choice("shard", self.shard, SHARD_LEVELS)
        check_count("bucket_size", self.bucket_size)
        check_flag("offload", self.offload)
        check_flag("keep_gathered", self.keep_gathered)


class ModelSpec:
    """The user's module as `config` sees it: its leaves' dtypes, and its blocks."""

    def __init__(self, slots: Slots, config: Config) -> None:
        self.slots, self._config = slots, config
        self.leaves = leaf_specs(config.precision, slots, slots.parameters())
        self.recomputed = blocks_to_recompute(slots.model, config.remat)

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
