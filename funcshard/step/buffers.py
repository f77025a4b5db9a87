"""The buffers that a step leaves: the first rank's that had data, unless the step is skipped."""

from collections.abc import Sequence
from typing import Any

import torch

from funcshard.capture.guard import refuse
from funcshard.module.slots import Attributes, Tree
from funcshard.ops import foreach
from funcshard.runtime.capturing import is_recording
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage
from funcshard.step.totals import Totals

Buffers = tuple[Tree, Attributes]


def announce_buffers(storage: Storage, own: Buffers) -> list[Any]:
    """How this rank's buffers differ in form from the state's, and its attributes."""
    (buffers, attributes), old = own, storage.buffers
    changed = {
        name: [list(new.shape), str(new.dtype).removeprefix("torch.")]
        for name, new in buffers.items()
        if name not in old or (new.shape, new.dtype) != (old[name].shape, old[name].dtype)
    }
    return [changed, [name for name in old if name not in buffers], attributes]


def next_buffers(
    storage: Storage, totals: Totals, buffers: Tree, announced: Sequence[list[Any]]
) -> Buffers:
    """All ranks call this in lockstep, with their own `buffers`."""
    old, source, shard_group = storage.buffers, totals.first_rank_with_data, storage.shard_group
    if source is None or not (old or any(changed for changed, _, _ in announced)):
        return old, storage.attributes
    changed, emptied, attributes = announced[source]
    # The device can choose between two values, but not between two shapes or Python numbers.
    differ = any(values != storage.attributes.get(path, {}) for path, values in attributes.items())
    host_chooses = changed or emptied or differ
    if host_chooses and is_recording():
        names = listing([*changed, *emptied] or attributes, 3)
        refuse(f"changes the shape, dtype or attributes of {names} in each step. Keep them fixed")
    if host_chooses and not totals.download.result().applied:
        return old, storage.attributes

    result = {name: torch.empty(b.shape, dtype=b.dtype, device=b.device) for name, b in old.items()}
    result = {name: buffer for name, buffer in result.items() if name not in emptied}
    for name, (shape, dtype) in changed.items():
        result[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=shard_group.device)
    sent = buffers if shard_group.world.rank == source else result
    # torch's CUDA kernel for splitting divides by zero if it is given no elements at all.
    for batch in foreach.batches({name: b for name, b in result.items() if b.numel()}):
        flat = shard_group.broadcast([sent[name] for name in batch], source)
        if not host_chooses:
            kept = torch.cat([old[name].reshape(-1) for name in batch], out=torch.empty_like(flat))
            new, kept = flat.view(torch.uint8), kept.view(torch.uint8)
            torch.where(totals.scalars.applied, new, kept, out=new)
        foreach.split_columns(flat, [buffer.view(-1) for buffer in batch.values()])
    for name, like in buffers.items():  # Such as a transposed or a channels-last one.
        if not like.is_contiguous() and name in result and like.shape == result[name].shape:
            result[name] = torch.empty_like(like).to(result[name]).copy_(result[name])
    return result, attributes
