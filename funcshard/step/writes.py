"""Whether a state can keep what a call wrote to its weights. If it cannot, the call is refused.

A model that writes to no weight never gets here. One that does makes the host wait for the
device, unless it writes to one process's own masters in a single microbatch.
"""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from funcshard.capture import guard
from funcshard.module.slots import Tree
from funcshard.module.writes import Write
from funcshard.runtime.capturing import is_recording
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage
from funcshard.step.bind import Weights

Writes = dict[Storage, Tree]
"""New values for full leaves, which are the same on all ranks."""

_CHUNK = 1 << 21
"""How many words a checksum takes at a time, since it widens each to 8 bytes."""


def agree_on_writes(bound: Sequence[Weights]) -> Writes:
    """All ranks call this together, once any of them has written to a weight."""
    writes = {}
    for weights in bound:
        storage = weights.storage
        if is_recording() and (written := weights.log.written()):
            guard.refuse(f"writes to the weights {listing(written, 3)}. Edit them between steps")
        values, checksums = changed_values(weights)
        everyone = storage.coordinator.exchange(checksums)
        names = dict.fromkeys(name for theirs in everyone for name in theirs)
        if odd := [name for name in names if len({theirs.get(name) for theirs in everyone}) > 1]:
            refuse(odd, "the ranks wrote different values, or not all of them wrote")
        if values:
            writes[storage] = values
    return writes


def changed_values(weights: Weights) -> tuple[Tree, dict[str, int]]:
    """What this rank wrote, and the checksums of that if there are other ranks to compare with."""
    storage, log = weights.storage, weights.log
    for name, problem in log.problems.items():
        refuse([name], problem)
    writes = log.writes
    if not writes:
        return {}, {}
    if storage.shard_group.world.size == 1 and all(
        write.repeated is None and name in storage.group_of and not _is_rounded(storage, name)
        for name, write in writes.items()
    ):
        return {name: write.after for name, write in writes.items()}, {}

    facts = dict(zip(writes, torch.stack(list(map(_facts, writes.values()))).tolist(), strict=True))
    changed = [name for name, (differs, _, _) in facts.items() if differs]
    if names := [name for name in changed if name in storage.flat_shards]:
        refuse(names, "at shard='params' no rank holds all of a weight")
    if names := [name for name in changed if _is_rounded(storage, name)]:
        refuse(
            names, "forward has only a 16-bit copy of it, unless fs.Precision's keep_fp32 names it"
        )
    if names := [name for name in changed if facts[name][1]]:
        refuse(names, "each microbatch changed it again, which one pass over the batch would not")
    return {name: writes[name].after for name in changed}, {n: facts[n][2] for n in changed}


def refuse(names: list[str], reason: str) -> NoReturn:
    raise ValueError(
        f"The model wrote to {listing(names)}, and the state cannot keep that: {reason}. Make what "
        "`forward` updates a buffer, or edit weights between steps, as in "
        "`state.trainable[name].clamp_(0, 1)`."
    )


def _is_rounded(storage: Storage, name: str) -> bool:
    group = storage.group_of.get(name)
    return group is not None and group.key.compute != group.key.master


def _facts(write: Write) -> Tensor:
    """Whether the leaf changed, whether it did so again and again, and its checksum."""
    before, after, repeated = write
    differs = ((after != before) & ((after == after) | (before == before))).any()
    again = differs & (repeated if repeated is not None else False)
    return torch.stack([differs, again, _checksum(after)])


def _checksum(leaf: Tensor) -> Tensor:
    words = leaf.reshape(-1).contiguous().view(torch.int16 if leaf.itemsize > 1 else torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=leaf.device)
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK]
        # The factors differ by position, or two ranks that fill different rows alike would agree.
        odd = torch.arange(2 * start + 1, 2 * (start + len(chunk)), 2, device=leaf.device)
        total += odd.square_().mul_(chunk).sum()
    return total
