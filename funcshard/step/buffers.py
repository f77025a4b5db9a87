"""The buffers that a step leaves: the first rank's that had data, unless the step is skipped."""

import torch

from funcshard.functional.slots import Attributes, Tree
from funcshard.ops import foreach
from funcshard.state.storage import Storage
from funcshard.step.totals import Totals

Buffers = tuple[Tree, Attributes]


def next_buffers(storage: Storage, totals: Totals, own: Buffers) -> Buffers:
    buffers, attributes = own
    old, source, shard_group = storage.buffers, totals.first_rank_with_data, storage.shard_group
    if source is None or not old:
        return old, storage.attributes
    changed = {
        name: [list(new.shape), str(new.dtype).removeprefix("torch.")]
        for name, before in old.items()
        if ((new := buffers[name]).shape, new.dtype) != (before.shape, before.dtype)
    }
    changed, attributes = storage.coordinator.exchange([changed, attributes])[source]
    # The device can choose between two values, but not between two shapes or Python numbers.
    differ = any(values != storage.attributes.get(path, {}) for path, values in attributes.items())
    host_chooses = changed or differ
    if host_chooses and not totals.download.result().applied:
        return old, storage.attributes

    result = {name: torch.empty(b.shape, dtype=b.dtype, device=b.device) for name, b in old.items()}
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
        if not like.is_contiguous() and like.shape == result[name].shape:
            result[name] = torch.empty_like(like).to(result[name]).copy_(result[name])
    return result, attributes
