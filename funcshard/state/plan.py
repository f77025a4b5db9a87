"""`fs.plan`: what a state would cost, found by building its storage on the meta device."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from funcshard.display.report import Displayed, Report
from funcshard.display.tables import format_count, format_ranks, memory_table
from funcshard.functional.messages import check_count
from funcshard.functional.precision import Precision, as_precision
from funcshard.functional.select import Selector
from funcshard.functional.slots import Slots
from funcshard.functional.split import trainable_names
from funcshard.optim import adamw
from funcshard.optim.ema import EMA
from funcshard.optim.groups import Optimizer
from funcshard.parallel.shard_group import ShardGroup
from funcshard.parallel.transport import GPU_BUCKET_SIZE
from funcshard.state.config import SHARD_LEVELS, Config, ModelSpec
from funcshard.state.cost import Cost, cost_of
from funcshard.state.progress import Progress
from funcshard.state.storage import Storage


@dataclass(frozen=True, kw_only=True)
class Plan(Displayed):
    world_size: int
    replicas: int
    trainable: int
    """The number of trainable elements."""
    frozen: int
    """The number of frozen elements."""
    levels: dict[str, Cost]
    """By the value of `shard=`."""

    def _report(self) -> Report:
        facts = [
            format_ranks(self.world_size),
            *[f"{self.replicas} replicas"] * (self.replicas > 1),
        ]
        facts += [
            f"{format_count(self.trainable)} trainable",
            f"{format_count(self.frozen)} frozen",
        ]
        notes = ["Per rank. Activations and gathered weights come on top."]
        notes += ["Traffic is what a rank sends in a step."] * (self.world_size > 1)
        return Report("Plan", facts, [memory_table("shard", self.levels, traffic=True)], notes)


def plan(
    model: nn.Module,
    optimizer: Optimizer = adamw(),  # noqa: B008 (a rule is immutable)
    *,
    world_size: int,
    trainable: Selector | None = None,
    ema: EMA | None = None,
    precision: str | Precision = "fp32",
    offload: bool = False,
    replicas: int = 1,
    microbatches: int = 1,
    keep_gathered: bool = False,
    bucket_size: int = GPU_BUCKET_SIZE,
) -> Plan:
    """Predict a rank's memory and traffic at each shard level, without allocating either.

    `model` may be on the meta device, and no other rank is needed. Options mean what they mean to
    `fs.init` and `fs.train_step`.

    Args:
        replicas: Plans for a mesh of shape `(replicas, world_size // replicas)`.
        bucket_size: By default, that of a GPU.

    >>> with torch.device("meta"):
    ...     model = nn.Linear(1 << 16, 1 << 16, bias=False)
    >>> costs = plan(model, world_size=8, precision="bf16", microbatches=4).levels
    >>> {level: round(cost.device / 2**30) for level, cost in costs.items()}
    {'optimizer': 30, 'grads': 16, 'params': 9}
    """
    counts = {"world_size": world_size, "replicas": replicas, "microbatches": microbatches}
    for option, count in counts.items():
        check_count(option, count)
    if world_size % replicas:
        raise ValueError(f"replicas={replicas} must divide world_size={world_size}.")
    config = Config(
        optimizer=optimizer,
        ema=ema,
        shard="grads",
        precision=as_precision(precision),
        transport="collective",
        bucket_size=bucket_size,
        offload=offload,
        keep_gathered=keep_gathered,
    )
    spec = ModelSpec(Slots(model), config)
    leaves = spec.slots.parameters()
    names = trainable_names(spec.slots, leaves, trainable)

    def cost(shard: str) -> Cost:
        shard_group = _PlannedGroup(world_size // replicas)
        storage = Storage(replace(config, shard=shard), spec, shard_group, names, Progress())
        return cost_of(storage, replicas, microbatches)

    trained = sum(leaves[name].numel() for name in names)
    return Plan(
        world_size=world_size,
        replicas=replicas,
        trainable=trained,
        frozen=sum(leaf.numel() for leaf in leaves.values()) - trained,
        levels={shard: cost(shard) for shard in SHARD_LEVELS},
    )


class _PlannedGroup(ShardGroup):
    """The first of `size` ranks that do not exist. No shard is larger than the first."""

    def __init__(self, size: int) -> None:
        self.index, self.size, self.device = 0, size, torch.device("meta")
        self.world = cast(Any, SimpleNamespace(coordinator=SimpleNamespace(serial=0)))
        self.on_host = self
