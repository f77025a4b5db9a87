"""What `fs.init` fixes for good. Every state that descends from that call shares it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from funcshard.context.group import ContextGroup
from funcshard.context.plans import with_plans
from funcshard.context.sites import Plan
from funcshard.distributed.world import TIMEOUT, rank
from funcshard.memory.budget import Budget
from funcshard.memory.choice import Choice
from funcshard.memory.placement import Footprint, Home
from funcshard.memory.speeds import Speeds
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
from funcshard.optim.torch_optimizer import TorchOptimizers
from funcshard.runtime.messages import check_choice, check_count, check_flag
from funcshard.weighing.spared import Spared

logger = logging.getLogger("funcshard")

SHARD_LEVELS = ("optimizer", "grads", "params")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of `fs.init`, with no tensor and no process group among them."""

    optimizer: Optimizer
    torch_optimizers: TorchOptimizers
    """What `optimizer` was made from, if the user gave any."""
    ema: Averages | None
    shard: str | None
    """This, `offload` and `remat` are `None` where the budget decides."""
    precision: Precision
    transport: str
    bucket_size: int
    offload: bool | str | None
    keep_gathered: bool
    units: ModuleSelector | None = None
    remat: bool | ModuleSelector | None = False
    budget: Budget | None = None
    ranks: int = 1
    """Those that hold one copy of a state."""
    has_host: bool = False
    """Whether the host's memory counts apart from the device's."""
    timeout: float = TIMEOUT
    context_parallel: int = 1

    def __post_init__(self) -> None:
        checked(self.optimizer)
        object.__setattr__(self, "ema", checked_averages(self.ema))
        if self.budget is None:
            level = "params" if self.offload == "weights" else "grads"
            for option, default in {"shard": level, "offload": False, "remat": False}.items():
                if getattr(self, option) is None:
                    object.__setattr__(self, option, default)
        if self.shard is not None:
            check_choice("shard", self.shard, SHARD_LEVELS)
        if not (
            self.offload is None or isinstance(self.offload, bool) or self.offload == "weights"
        ):
            raise TypeError(f"offload must be True, False or 'weights', not {self.offload!r}.")
        check_count("bucket_size", self.bucket_size)
        check_flag("keep_gathered", self.keep_gathered)

    @cached_property
    def homes(self) -> list[Home]:
        """Those that the options leave open to a weight."""
        if self.offload == "weights":
            return [Home.HOST]
        homes = [Home.SHARDED] if self.ranks > 1 and self.shard in ("params", None) else []
        if self.offload is None and self.has_host and (homes or self.ranks == 1):
            homes.insert(0, Home.HOST)
        return homes + [Home.WHOLE] * (self.ranks == 1 or self.shard != "params")

    @cached_property
    def offloads(self) -> list[bool]:
        """The same, for whether the optimizer's state is on the host."""
        return [False, True] if self.offload is None and self.has_host else [bool(self.offload)]

    @property
    def is_tight(self) -> bool:
        """Whether the device's memory is worth more than a little time."""
        return self.budget is not None or self.offload == "weights"

    @property
    def shards_weights(self) -> bool:
        """Whether some may be lazy. At `"params"` one process follows the rules of several."""
        return self.shard == "params" or self.homes != [Home.WHOLE]

    @cached_property
    def averages(self) -> Mapping[str, EMA]:
        """By the name that `weights=` takes."""
        return {"ema": self.ema} if isinstance(self.ema, EMA) else self.ema or {}


class ModelSpec:
    """The user's module as `config` sees it: its leaves' dtypes, and its blocks."""

    def __init__(self, slots: Slots, config: Config) -> None:
        self.slots, self._config = slots, config
        self.leaves = leaf_specs(config.precision, slots, slots.leaves())
        self.recomputed = blocks_to_recompute(
            slots.model, False if config.remat is None else config.remat
        )
        self.dequantising = dequantising_layers(slots) if config.shards_weights else []
        self.overlapping = overlapping(slots)
        self.parameters, self.buffers = LiveParameters(slots), LiveBuffers(slots)
        self.attributes = LiveAttributes(slots)
        self.follows = True
        """Whether the module shows each state that is updated or loaded."""
        self.changes = Changes(slots)
        self.with_plans = with_plans(slots.model)
        self.plans: list[Plan] = []
        self.context: ContextGroup | None = None
        """With `context_parallel`, the ranks that split a sequence by those `plans`."""
        self.footprints: dict[object, Footprint] = {}
        """States that train the same leaves share one, and so what has been measured on it."""
        self.fits: WeakKeyDictionary[Any, dict[Footprint, Any]] = WeakKeyDictionary()
        """What each step function has found out about running within the budget."""
        self.writes = 0
        """Counts the calls in which the module wrote to its weights."""
        self.speeds: Speeds | None = None
        self.choice: Choice | None = None
        """The latest that a budget has made for training."""
        self.spare = 0
        """Bytes on the device that do not count against the budget for now."""
        self.sink: list[Callable[[str, Tensor], None]] = []
        """Takes a trainer's gradients, whichever binding their forward ran on."""
        self._warnings: set[str] = set()

    def warn_once(self, message: str, *args: object) -> None:
        if message not in self._warnings and rank() == 0:
            logger.warning(message, *args)
        self._warnings.add(message)

    @property
    def recomputed_names(self) -> list[str]:
        return [name for name, each in self.slots.model.named_modules() if each in self.recomputed]

    @property
    def buffer_bytes(self) -> int:
        wanted, buffers = self._config.precision.buffers, self.slots.buffers().values()
        return sum(
            b.numel() * ((b.is_floating_point() and wanted) or b.dtype).itemsize for b in buffers
        )

    @cached_property
    def unit_of(self) -> dict[str, int]:
        config = self._config
        if not (config.shards_weights or config.budget) and config.units is None:
            return {}
        sizes = {name: spec.shape.numel() for name, spec in self.leaves.items()}
        # Neighbours by name may run far apart, as in a UNet, so only quite small ones are joined.
        limit = min(config.bucket_size // 4, config.budget.bytes // 256 if config.budget else inf)
        return assign_units(self.slots, sizes, config.units, int(limit))

    @cached_property
    def compiled(self) -> list[nn.Module]:
        """What is compiled when a step cannot be one graph."""
        config = self._config
        return blocks_to_compile(self.slots.model, config.units, sharded=config.shards_weights)

    @cached_property
    def compiled_apart(self) -> list[nn.Module]:
        """The same, for a loss function that has to run eagerly to be weighed."""
        return self.compiled or blocks_to_compile(self.slots.model, None, sharded=True)

    @cached_property
    def spared(self) -> Spared:
        return Spared(self.slots.model)
