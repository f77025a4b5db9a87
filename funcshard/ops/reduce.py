"""Reduce: a weighted sum of N sources, with the sum of squares of the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcshard.ops.backend import chunk_size, uses_triton

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def reduce(
    out: Tensor,
    sources: Sequence[Tensor] = (),
    weights: Sequence[Tensor] = (),
    *,
    accumulate: bool = True,
) -> Tensor:
    """Add `weight * source` to `out` for each source in order, in the dtype of `out`.

    All tensors are flat. Each weight is a float64 scalar on the device. A source of weight 0 is
    ignored, whatever it holds. With `accumulate=False`, `out` starts from zero. Returns the float64
    sum of squares of `out`, so `reduce(out)` just measures it, and then `out` may be 16-bit.
    """
    if uses_triton(out):
        from funcshard.ops.kernels import launch_reduce

        with torch.cuda.device_of(out):
            return launch_reduce(out, sources, weights, accumulate)
    return twin(out, sources, weights, accumulate)


def twin(
    out: Tensor, sources: Sequence[Tensor], weights: Sequence[Tensor], accumulate: bool
) -> Tensor:
    size, wide = chunk_size(out) // 2, torch.promote_types(out.dtype, torch.float32)
    squares = []
    for chunk, *parts in zip(*(tensor.split(size) for tensor in (out, *sources)), strict=True):
        if not accumulate:
            chunk.zero_()
        for part, weight in zip(parts, weights, strict=True):
            # 0 times NaN is NaN, so it is the bits that are multiplied. `where` is slow on a CPU.
            bits = part.view(_BITS[part.itemsize]) * weight.bool()
            chunk.addcmul_(bits.view(part.dtype), weight)
            del bits  # This is at a step's peak of memory.
        chunk = chunk.to(wide)
        squares.append(chunk.dot(chunk))
    # Summed in double: one fp32 norm over 16M elements is off by 1e-3.
    return torch.stack(squares).sum(dtype=torch.float64)
