"""The buffers that a step leaves: the first rank's that had data, unless the step is skipped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcshard.module.slots import Tree
from funcshard.ops import foreach
from funcshard.runtime.capturing import is_recording, refuse
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage
from funcshard.step.loss import Scalar
from funcshard.step.totals import Totals
from funcshard.step.weights import Buffers

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def announce_buffers(old: Tree, own: Buffers) -> list[Any]:
    """How this rank's buffers differ in form from the `old` ones, and its attributes."""
    buffers, attributes = own
    changed = {
        name: [list(new.shape), str(new.dtype).removeprefix("torch.")]
        for name, new in buffers.items()
        if name not in old or (new.shape, new.dtype) != (old[name].shape, old[name].dtype)
    }
    return [changed, [name for name in old if name not in buffers], attributes]


def next_buffers(
    storage: Storage, totals: Totals, first: Buffers, buffers: Tree, announced: Sequence[list[Any]]
) -> Buffers:
    """All ranks call this in lockstep, with their `buffers` and those that the step had `first`."""
    (old, old_attributes), source = first, totals.first_rank_with_data
    shard_group = storage.shard_group
    if source is None or not (old or any(changed for changed, _, _ in announced)):
        return first
    changed, emptied, attributes = announced[source]
    # The device can choose between two values, but not between two shapes or Python numbers.
    differ = any(values != old_attributes.get(path, {}) for path, values in attributes.items())
    host_chooses = changed or emptied or differ
    if host_chooses and is_recording():
        names = listing([*changed, *emptied] or attributes, 3)
        refuse(f"changes the shape, dtype or attributes of {names} in each step. Keep them fixed")
    if host_chooses and not totals.download.result().applied:
        return first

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


def unspoiled(old: Tree, new: Tree, weight: Scalar) -> Tree:
    """`new`, or `old` if `weight` is 0 and a buffer is no longer finite. The device chooses.

    Its gradient is dropped, so the step is not skipped for it, and nothing else would notice.
    """
    if not isinstance(weight, Tensor) and weight:
        return new
    alike = {name: buffer for name, buffer in new.items() if _are_alike(old.get(name), buffer)}
    batches = [(batch, _flat(old, batch), _flat(new, batch)) for batch in foreach.batches(alike)]
    flags = [(a.isfinite() > b.isfinite()).any() for _, a, b in batches if a.dtype in _FLOATS]
    if not flags:
        return new
    spoiled = torch.stack(flags).any() & (weight == 0)
    result = {name: torch.empty_like(buffer) for name, buffer in alike.items()}
    for batch, before, after in batches:
        bits = torch.where(spoiled, before.view(torch.uint8), after.view(torch.uint8))
        parts = bits.view(after.dtype).split([buffer.numel() for buffer in batch.values()])
        pairs = zip(batch.items(), parts, strict=True)
        foreach.copy_((result[name], part.view(like.shape)) for (name, like), part in pairs)
    return new | result


def _flat(buffers: Tree, names: Tree) -> Tensor:
    return torch.cat([buffers[name].reshape(-1) for name in names])


def _are_alike(old: Tensor | None, new: Tensor | None) -> bool:
    if old is None or new is None or not new.layout == old.layout == torch.strided:
        return False
    same = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    return same and new.numel() > 0
