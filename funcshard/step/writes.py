"""Giving a state what a call wrote to its weights, as DDP would keep it, or refusing the call.

A model that writes to no weight never gets here. One that does makes the host wait for the
device, unless it writes to one process's own masters.
"""

from collections.abc import Collection
from typing import NoReturn

import torch
from torch import Tensor

from funcshard.module.slots import Tree
from funcshard.runtime import capturing
from funcshard.runtime.interrupts import held
from funcshard.runtime.messages import listing
from funcshard.state import live
from funcshard.state.storage import Storage
from funcshard.step.weights import Weights

_ROUNDED = "forward has only a 16-bit copy of it, unless fs.Precision's keep_fp32 names it"
_CHUNK = 1 << 21
"""How many words a checksum takes at a time, since it widens each to 8 bytes."""


def has_written(weights: Weights) -> bool:
    return bool(weights.binding.written or weights.binding.problems)


def keep_writes(weights: Weights) -> None:
    """All ranks call this together while the weights are bound, once any `has_written`."""
    storage, binding = weights.storage, weights.binding
    coordinator = storage.coordinator
    if capturing.is_recording() and binding.written:
        names = listing(sorted(binding.written), 3)
        capturing.refuse(f"writes to the weights {names}. Edit them between steps")
    everyone = coordinator.exchange(list(changed_values(weights)))
    values = {name: binding.value(name) for names in everyone for name in names}
    if values and storage.shard_group.world.size > 1:
        checksums = coordinator.exchange(torch.stack([*map(_checksum, values.values())]).tolist())
        if odd := [n for n, *each in zip(values, *checksums, strict=True) if len(set(each)) > 1]:
            refuse(odd, "the ranks wrote different values, or not all of them wrote")
    if values:
        with coordinator.lockstep():
            write(storage, values)


def write(storage: Storage, values: Tree, weights: str = "params") -> None:
    frozen = storage.frozen
    with held():
        storage.write(values, weights)
        if storage.frozen is not frozen:
            live.show_again(storage)


def changed_values(weights: Weights) -> Tree:
    """What this rank wrote, without what is as it was."""
    storage, binding = weights.storage, weights.binding
    for name, problem in binding.problems.items():
        refuse([name], problem)
    values = {name: binding.value(name) for name in sorted(binding.written)}
    alone = storage.shard_group.world.size == 1
    doubtful = {
        name: differs
        for name, value in values.items()
        if not (alone and name in storage.group_of and not _is_rounded(storage, name))
        and (differs := _differs(weights, name, value)) is not None
    }
    flags = torch.stack(list(doubtful.values())).tolist() if doubtful else []
    for name, flag in zip(doubtful, flags, strict=True):
        if not flag:
            del values[name]
    if rounded := [name for name in values if _is_rounded(storage, name)]:
        refuse(rounded, _ROUNDED)
    return values


def refuse(names: Collection[str], reason: str) -> NoReturn:
    raise ValueError(
        f"The model wrote to {listing(names)}, and the state cannot keep that: {reason}. Make what "
        "`forward` updates a buffer, or write to weights between steps."
    )


def _is_rounded(storage: Storage, name: str) -> bool:
    group = storage.group_of.get(name)
    return group is not None and group.key.compute != group.key.master


def _differs(weights: Weights, name: str, after: Tensor) -> Tensor | None:
    """`None` if the old values are gone."""
    storage, binding = weights.storage, weights.binding
    if (before := binding.before(name)) is None:
        if not _is_rounded(storage, name):
            return None
        group = storage.group_of[name]
        before = group.shard(name, group.master).to(after)
        after = after[group.layout.rows(group.layout.leaves[name])]
    elif not binding.trainable and binding.count(name) > 1 and before.is_floating_point():
        # An adapter that is merged for an evaluation and unmerged again leaves only rounding.
        rounding = 4 * torch.finfo(before.dtype).eps * before.abs().max()
        return ((after - before).abs() > rounding).any()
    if before.itemsize == 1:  # fp8 has no comparison.
        before, after = before.view(torch.uint8), after.view(torch.uint8)
    return ((after != before) & ((after == after) | (before == before))).any()


def _checksum(leaf: Tensor) -> Tensor:
    words = leaf.reshape(-1).contiguous().view(torch.int16 if leaf.itemsize > 1 else torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=leaf.device)
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK]
        # The factors differ by position, or two ranks that fill different rows alike would agree.
        odd = torch.arange(2 * start + 1, 2 * (start + len(chunk)), 2, device=leaf.device)
        total += odd.square_().mul_(chunk).sum()
    return total
