"""What a storage holds and sends, by its parts."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from funcshard.memory.placement import Home
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage


@dataclass(frozen=True, kw_only=True)
class Cost:
    """One rank's bytes at one shard level."""

    parts: dict[str, int]
    """`weights`, `frozen`, `gradients`, `masters`, `moments`, `ema`, `buffers` and `transport`,
    wherever they are. `masters` is 0 where the weights are their own masters. With a step,
    `activations` is the rest of its peak."""
    device: int
    """How much of the parts is on the rank's device."""
    host: int
    """How much of them `offload` keeps in host memory."""
    traffic: int
    """What the rank sends to others in a step. It receives as much."""


def cost_of(storage: Storage, replicas: int, microbatches: int) -> Cost:
    config, groups, frozen = storage.config, storage.groups, storage.frozen
    full = (storage.model.leaves[name] for name in frozen.tree.keys() - frozen.flat_shards.keys())
    gradients = sum(map(_gradient_bytes, groups))
    downloaded = gradients * storage.offload
    if microbatches > 1 and config.shard == "optimizer":
        gradients *= storage.shard_group.size
    if microbatches == replicas == storage.shard_group.size == 1:
        gradients = sum(group.layout.shard_size * group.key.compute.itemsize for group in groups)
    if storage.offload and replicas == 1:  # No shard of them stays on the device.
        gradients = max(gradients - downloaded, 0)
    parts = {
        "weights": _bytes(group.weights.mine for group in groups),
        "frozen": _bytes(flat_shard.shards.mine for flat_shard in {*frozen.flat_shards.values()})
        + sum(spec.shape.numel() * spec.frozen.itemsize for spec in full),
        "gradients": gradients + downloaded,
        "masters": _bytes(group.master for group in groups if not group.own_master),
        "moments": _bytes(
            tensor
            for group in groups
            for tensors in (group.moments, *group.extras.values())
            for tensor in tensors.values()
        ),
        "ema": _bytes(average for group in groups for average in group.averages.values()),
        "buffers": storage.model.buffer_bytes,
        "transport": storage.transport.nbytes,
    }
    host = (downloaded + parts["masters"] + parts["moments"] + parts["ema"]) * storage.offload
    homes = zip(storage.footprint.parts, storage.placement.homes, strict=True)
    host += sum(part.shard for part, home in homes if home is Home.HOST)
    traffic = _traffic(storage, replicas, microbatches)
    return Cost(parts=parts, device=sum(parts.values()) - host, host=host, traffic=traffic)


def bytes_between_steps(storage: Storage) -> int:
    """What a state holds on its device, which is all but the gradients."""
    return storage.footprint.held(storage.placement)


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
