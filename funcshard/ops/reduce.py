"""Reduce: a weighted sum of N sources, with the sum of squares of the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from funcshard.ops.backend import chunk_size, uses_triton


def reduce(
    out: Tensor,
    sources: Sequence[Tensor] = (),
    weights: Sequence[Tensor] = (),
    *,
    accumulate: bool = True,
) -> Tensor:
    """Add `weight * source` to `out` for each source in order, in the dtype of `out`.

    All tensors are flat. Each weight is one float64 element on the device, so that reading it
    never stalls the host. A source of weight 0 is ignored, whatever it holds. With
    `accumulate=False`, `out` starts from zero. Returns the float64 sum of squares of `out`, so
    `reduce(out)` just measures it.
    """
    if uses_triton(out):
        from funcshard.ops.reduce_kernel import launch

        with torch.cuda.device_of(out):
            return launch(out, sources, weights, accumulate)
    return twin(out, sources, weights, accumulate)


def twin(
    out: Tensor, sources: Sequence[Tensor], weights: Sequence[Tensor], accumulate: bool
) -> Tensor:
    terms = [
        (source, weight)
        for source, weight in zip(sources, map(float, weights), strict=True)
        if weight
    ]
    size = chunk_size(out)
    squares = 0.0  # Summed in double: one fp32 norm over 16M elements is off by 1e-3.
    for start in range(0, len(out), size):
        chunk, rest = out[start : start + size], terms
        if not accumulate and terms and terms[0][0].dtype == out.dtype:
            (source, weight), *rest = terms
            torch.mul(source[start : start + size], weight, out=chunk)
        elif not accumulate:
            chunk.zero_()
        for source, weight in rest:
            chunk.add_(source[start : start + size], alpha=weight)
        squares += chunk.dot(chunk).item()
    return torch.tensor(squares, dtype=torch.float64, device=out.device)
