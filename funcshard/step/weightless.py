"""Keeping the NaNs of a microbatch of weight 0, such as padding, out of the buffers."""

import torch
from torch import Tensor

from funcshard.module.slots import Tree
from funcshard.ops import foreach
from funcshard.step.loss import Scalar

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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
