"""`fs.plan`: what a state would cost, found by building its store on the meta device."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from funcshard.display.shown import Shown
from funcshard.functional.messages import check_count
from funcshard.functional.precision import Precision, as_precision, leaf_specs
from funcshard.functional.select import Selector
from funcshard.functional.slots import Slots
from funcshard.functional.split import trainable_names
from funcshard.optim import adamw
from funcshard.optim.ema import EMA
from funcshard.optim.groups import Optimizer, checked
from funcshard.parallel.shard_group import ShardGroup
from funcshard.parallel.transport import GPU_BUCKET_SIZE, Collective
from funcshard.state.config import Config, Progress
from funcshard.state.init import SHARD_LEVELS, check_options
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage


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


@dataclass(frozen=True, kw_only=True)
class Plan(Shown):
    world_size: int
    replicas: int
    trainable: int
    """The number of trainable elements."""
    frozen: int
    """The number of frozen elements."""
    levels: dict[str, Cost]
    """By the value of `shard=`."""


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
    >>> costs = plan(model, world_size=8, precision="bf16").levels
    >>> {level: round(cost.device / 2**30) for level, cost in costs.items()}
    {'optimizer': 30, 'grads': 16, 'params': 9}
    """
    counts = {"world_size": world_size, "replicas": replicas, "microbatches": microbatches}
    for option, count in (counts | {"bucket_size": bucket_size}).items():
        check_count(option, count)
    if world_size % replicas:
        raise ValueError(f"replicas={replicas} must divide world_size={world_size}.")
    check_options(ema, offload, keep_gathered)
    slots, precision = Slots(model), as_precision(precision)
    leaves = slots.parameters()
    names = trainable_names(slots, leaves, trainable)
    config = Config(
        slots=slots,
        specs=leaf_specs(precision, slots, leaves),
        optimizer=checked(optimizer),
        ema=ema,
        shard=SHARD_LEVELS[0],
        precision=precision,
        seed=0,
        shard_group=_PlannedGroup(world_size // replicas),
        transport=Collective,
        bucket_size=bucket_size,
        timeout=0,
        offload=offload,
        units=None,
        keep_gathered=keep_gathered,
        remat=[],
    )
    storages = {s: Storage(replace(config, shard=s), names, Progress()) for s in SHARD_LEVELS}
    trained = sum(leaves[name].numel() for name in names)
    return Plan(
        world_size=world_size,
        replicas=replicas,
        trainable=trained,
        frozen=sum(leaf.numel() for leaf in leaves.values()) - trained,
        levels={
            shard: cost_of(storage, replicas, microbatches) for shard, storage in storages.items()
        },
    )


class _PlannedGroup(ShardGroup):
    """The first of `size` ranks that do not exist. No shard is larger than the first."""

    def __init__(self, size: int) -> None:
        self.index, self.size, self.device = 0, size, torch.device("meta")
        self.world = cast(Any, SimpleNamespace(coordinator=SimpleNamespace(serial=0)))
        self.on_host = self


def cost_of(storage: Storage, replicas: int, microbatches: int) -> Cost:
    config, groups = storage.config, storage.groups
    full = (config.specs[name] for name in storage.frozen if name not in storage.flat_shards)
    flat_shards = {
        storage.flat_shards[name] for name in storage.frozen if name in storage.flat_shards
    }
    staged = _bytes(group.host_grad for group in groups if group.host_grad is not None)
    rows = config.shard_group.size if config.shard == "optimizer" else 1
    parts = {
        "weights": _bytes(group.weights.mine for group in groups),
        "frozen": _bytes(flat_shard.shards.mine for flat_shard in flat_shards)
        + sum(spec.shape.numel() * spec.frozen.itemsize for spec in full),
        "gradients": rows * sum(map(_gradient_bytes, groups)) + staged,
        "masters": _bytes(group.master for group in groups if not group.own_master),
        "moments": _bytes(
            tensor
            for group in groups
            for tensors in (group.moments, *group.extras.values())
            for tensor in tensors.values()
        ),
        "ema": _bytes(group.ema for group in groups if group.ema is not None),
        "buffers": sum(
            b.numel() * ((b.is_floating_point() and config.precision.buffers) or b.dtype).itemsize
            for b in config.slots.buffers().values()
        ),
        "transport": storage.transport.nbytes,
    }
    host = staged + parts["masters"] + parts["moments"] + parts["ema"] if config.offload else 0
    traffic = _traffic(storage, replicas, microbatches)
    return Cost(parts=parts, device=sum(parts.values()) - host, host=host, traffic=traffic)


def _traffic(storage: Storage, replicas: int, microbatches: int) -> int:
    """Assumes that each microbatch reads every weight once in forward and once in backward."""
    config = storage.config
    reductions = 1 if config.shard == "optimizer" else microbatches
    gathers = 1 if config.keep_gathered else 2 * microbatches
    to_each = gathers * _bytes(
        flat_shard.shards.mine for flat_shard in set(storage.flat_shards.values())
    )
    for group in storage.groups:
        shard = group.layout.shard_size * group.kind.compute.itemsize
        to_each += shard * (reductions + (group.is_full and not group.layout.replicated))
        if group.kind.rule is not None and not group.kind.rule.elementwise:
            # Masters and moments visit the rank that updates the whole leaf. Gradients stay there.
            visiting = 2 * _bytes(group.moments.values()) + 3 * _gradient_bytes(group)
            to_each += visiting // config.shard_group.size
    all_reduce = 2 * (replicas - 1) * sum(map(_gradient_bytes, storage.groups)) // replicas
    return (config.shard_group.size - 1) * to_each + all_reduce


def _gradient_bytes(group: ParamGroup) -> int:
    return group.layout.shard_size * group.kind.master.itemsize


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
