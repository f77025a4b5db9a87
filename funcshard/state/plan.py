"""`fs.plan`: what a state would cost, found by building its storage on the meta device."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from funcshard.display.report import Displayed, Report
from funcshard.display.tables import format_count, format_ranks, memory_table
from funcshard.distributed.shard_group import ShardGroup
from funcshard.distributed.transport import gpu_bucket_size
from funcshard.module.functionalize import trainable_names
from funcshard.module.precision import Precision, as_precision
from funcshard.module.select import Selector
from funcshard.module.slots import Slots
from funcshard.optim import adamw
from funcshard.optim.ema import Averages
from funcshard.optim.rule import Optimizer
from funcshard.runtime.messages import check_count
from funcshard.runtime.tracebacks import filtered
from funcshard.state.config import SHARD_LEVELS, Config, ModelSpec
from funcshard.state.param_group import ParamGroup
from funcshard.state.progress import Progress
from funcshard.state.storage import Storage
from funcshard.state.torch_state import as_rules, held_by


@dataclass(frozen=True, kw_only=True)
class Cost:
    """One rank's bytes at one shard level. Activations and gathered weights come on top."""

    parts: dict[str, int]
    """`weights`, `frozen`, `gradients`, `masters`, `moments`, `ema`, `buffers` and `transport`,
    wherever they are. `masters` is 0 where the weights are their own masters."""
    device: int
    """How much of the parts is on the rank's device."""
    host: int
    """How much of them `offload` keeps in host memory."""
    traffic: int
    """What the rank sends to others in a step. It receives as much."""


def cost_of(storage: Storage, replicas: int, microbatches: int) -> Cost:
    config, groups, frozen = storage.config, storage.groups, storage.frozen
    full = (storage.model.leaves[name] for name in frozen.tree.keys() - frozen.flat_shards.keys())
    staged = _bytes(group.host_grad for group in groups if group.host_grad is not None)
    gradients = sum(map(_gradient_bytes, groups))
    if microbatches > 1 and config.shard == "optimizer":
        gradients *= storage.shard_group.size
    if microbatches == replicas == storage.shard_group.size == 1:
        gradients = sum(group.layout.shard_size * group.key.compute.itemsize for group in groups)
    parts = {
        "weights": _bytes(group.weights.mine for group in groups),
        "frozen": _bytes(flat_shard.shards.mine for flat_shard in {*frozen.flat_shards.values()})
        + sum(spec.shape.numel() * spec.frozen.itemsize for spec in full),
        "gradients": gradients + staged,
        "masters": _bytes(group.master for group in groups if not group.own_master),
        "moments": _bytes(
            tensor
            for group in groups
            for tensors in (group.moments, *group.extras.values())
            for tensor in tensors.values()
        ),
        "ema": _bytes(average for group in groups for average in group.averages.values()),
        "buffers": sum(
            b.numel() * ((b.is_floating_point() and config.precision.buffers) or b.dtype).itemsize
            for b in storage.model.slots.buffers().values()
        ),
        "transport": storage.transport.nbytes,
    }
    host = staged + parts["masters"] + parts["moments"] + parts["ema"] if config.offload else 0
    traffic = _traffic(storage, replicas, microbatches)
    return Cost(parts=parts, device=sum(parts.values()) - host, host=host, traffic=traffic)


def bytes_between_steps(storage: Storage) -> int:
    """What a state holds on its device, which is all but the gradients."""
    cost = cost_of(storage, replicas=1, microbatches=1)
    staged = _bytes(group.host_grad for group in storage.groups if group.host_grad is not None)
    return cost.device - (cost.parts["gradients"] - staged)


def _traffic(storage: Storage, replicas: int, microbatches: int) -> int:
    """Assumes that each microbatch reads every weight once in forward and once in backward."""
    config, ranks = storage.config, storage.shard_group.size
    reductions = 1 if config.shard == "optimizer" else microbatches
    gathers = 1 if config.keep_gathered else 2 * microbatches
    to_each = gathers * _bytes(flat.shards.mine for flat in set(storage.flat_shards.values()))
    for group in storage.groups:
        shard = group.layout.shard_size * group.key.compute.itemsize
        to_each += shard * (reductions + (group.is_full and group.is_split))
        if group.key.rule is not None and not group.key.rule.elementwise:
            # Masters and moments visit the rank that updates the full leaf. Gradients stay there.
            to_each += (2 * _bytes(group.moments.values()) + 3 * _gradient_bytes(group)) // ranks
    all_reduce = 2 * (replicas - 1) * sum(map(_gradient_bytes, storage.groups)) // replicas
    return (ranks - 1) * to_each + all_reduce


def _gradient_bytes(group: ParamGroup) -> int:
    return group.layout.shard_size * group.key.master.itemsize


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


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
        facts = [format_ranks(self.world_size)]
        facts += [f"{self.replicas} replicas"] * (self.replicas > 1)
        facts += [f"{format_count(getattr(self, role))} {role}" for role in ("trainable", "frozen")]
        notes = ["Per rank. Activations and gathered weights come on top."]
        notes += ["Traffic is what a rank sends in a step."] * (self.world_size > 1)
        return Report("Plan", facts, [memory_table("shard", self.levels, traffic=True)], notes)


@filtered
def plan(
    model: nn.Module,
    optimizer: Optimizer | torch.optim.Optimizer = adamw(),  # noqa: B008 (a rule is immutable)
    *,
    world_size: int,
    trainable: Selector | None = None,
    ema: Averages | None = None,
    precision: str | Precision = "fp32",
    offload: bool = False,
    replicas: int = 1,
    microbatches: int = 1,
    keep_gathered: bool = False,
    bucket_size: int | None = None,
) -> Plan:
    """Predict a rank's memory and traffic at each shard level, without allocating either.

    `model` may be on the meta device, and no other rank is needed. Options mean what they mean to
    `fs.init` and `fs.train_step`.

    Args:
        replicas: Plans for a mesh of shape `(replicas, world_size // replicas)`.
        bucket_size: By default, that of a GPU, which is larger for a large model.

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
    slots = Slots(model)
    rules, source = as_rules(optimizer, slots)
    leaves = slots.leaves()
    names = held_by(source, trainable_names(slots, leaves, trainable), trainable)
    trained = sum(leaves[name].numel() for name in names)
    config = Config(
        optimizer=rules,
        torch_optimizer=source,
        ema=ema,
        shard="grads",
        precision=as_precision(precision),
        transport="collective",
        bucket_size=gpu_bucket_size(trained) if bucket_size is None else bucket_size,
        offload=offload,
        keep_gathered=keep_gathered,
    )
    spec = ModelSpec(slots, config)

    def cost(shard: str) -> Cost:
        shard_group = _PlannedGroup(world_size // replicas)
        storage = Storage(replace(config, shard=shard), spec, shard_group, names, Progress())
        return cost_of(storage, replicas, microbatches)

    return Plan(
        world_size=world_size,
        replicas=replicas,
        trainable=trained,
        frozen=sum(leaf.elements for leaf in spec.leaves.values()) - trained,
        levels={shard: cost(shard) for shard in SHARD_LEVELS},
    )


class _PlannedGroup(ShardGroup):
    """The first of `size` ranks that do not exist. No shard is larger than the first."""

    def __init__(self, size: int) -> None:
        self.index, self.size, self.device = 0, size, torch.device("meta")
        self.world = cast(Any, SimpleNamespace(coordinator=SimpleNamespace(serial=0)))
        self.on_host, self.hosts = self, None
