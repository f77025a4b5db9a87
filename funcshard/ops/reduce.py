"""Reduce: a weighted sum of N sources, with the sum of squares of the result."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from funcshard.ops.backend import chunk_size, uses_triton
from funcshard.runtime.capturing import kernel

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@kernel
def reduce(
    out: Tensor,
    sources: Sequence[Tensor] = (),
    weights: Sequence[Tensor] = (),
    *,
    accumulate: bool = True,
) -> Tensor:
    """Add `weight * source` to `out` for each source in order, in the dtype of `out`.

    `out` is flat. So is each source, and its weight is a float64 scalar on the device. Or each has
    rows that are such sources, and a vector of weights. A source of weight 0 is ignored, whatever
    it holds. With `accumulate=False`, `out` starts from zero. Returns the float64 sum of squares of
    `out`, so `reduce(out)` just measures it, and then `out` may be 16-bit.
    """
    if uses_triton(out):
        from funcshard.ops.kernels import launch_reduce

        with torch.cuda.device_of(out):
            return launch_reduce(out, sources, weights, accumulate)
    return twin(out, sources, weights, accumulate)


@kernel
def average(out: Tensor, sources: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Store the weighted mean of the sources in `out`, rounded once. Returns the total weight."""
    if uses_triton(out) and len(sources) == 1:
        from funcshard.ops.kernels import launch_average

        with torch.cuda.device_of(out):
            return launch_average(out, sources[0], weights[0])
    sums = torch.empty_like(out, dtype=torch.promote_types(out.dtype, torch.float32))
    reduce(sums, sources, weights, accumulate=False)
    total = torch.cat([weight.reshape(-1) for weight in weights]).sum()
    torch.div(sums, total, out=out)
    return total


def twin(
    out: Tensor, sources: Sequence[Tensor], weights: Sequence[Tensor], accumulate: bool
) -> Tensor:
    if sources and sources[0].ndim == 2:
        sources, weights = [*chain.from_iterable(sources)], [*chain.from_iterable(weights)]
    size, wide = chunk_size(out) // 2, torch.promote_types(out.dtype, torch.float32)
    squares = []
    chunks = [[t] if out.numel() <= size else t.split(size) for t in (out, *sources)]
    for chunk, *parts in zip(*chunks, strict=True):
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
    return (squares[0] if len(squares) == 1 else torch.stack(squares)).sum(dtype=torch.float64)
