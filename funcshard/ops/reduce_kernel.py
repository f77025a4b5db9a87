"""The Triton kernel of `ops.reduce`. Given other ranks' memory, it is a reduce-scatter."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcshard.ops.backend import block_size
from funcshard.ops.casts import load_as

BLOCK = block_size()
WARPS = 8

# Sources are arguments, since pointers read from a table lose vectorised loads. More than this
# many take several launches.
MAX_SOURCES = 8


@triton.jit
def reduce_kernel(
    out: tl.tensor,
    sources: tl.tuple,
    weights: tl.tuple,
    squares: tl.tensor,
    size: tl.tensor,  # Triton reads `int` as 32 bits, which a large buffer overflows.
    SOURCES: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    at = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    if ACCUMULATE:
        total = load_as(out + at, inside, squares.dtype.element_ty)
    else:
        total = tl.zeros([BLOCK], out.dtype.element_ty)
    for i in tl.static_range(SOURCES):
        weight = tl.load(weights[i]).to(total.dtype)
        # Not `inside & (weight != 0)`, on which Triton's interpreter fails.
        wanted = at < tl.where(weight != 0, size, 0)
        total += weight * load_as(sources[i] + at, wanted, total.dtype)
    if SOURCES > 0 or not ACCUMULATE:
        tl.store(out + at, total, mask=inside)
    # One partial sum per program, where an atomic add would make the norm vary from run to run.
    tl.store(squares + program, tl.sum(total * total))


def launch(
    out: Tensor, sources: Sequence[Tensor], weights: Sequence[Tensor], accumulate: bool
) -> Tensor:
    programs = triton.cdiv(len(out), BLOCK)
    squares = out.new_empty(programs, dtype=torch.promote_types(out.dtype, torch.float32))
    for first in range(0, max(len(sources), 1), MAX_SOURCES):
        batch = slice(first, first + MAX_SOURCES)
        reduce_kernel[(programs,)](
            out,
            tuple(sources[batch]) or (out,),  # A stand-in that the kernel does not read.
            tuple(weights[batch]) or (out,),
            squares,
            len(out),
            SOURCES=len(sources[batch]),
            ACCUMULATE=accumulate or first > 0,
            BLOCK=BLOCK,
            num_warps=WARPS,
        )
    return squares.sum(dtype=torch.float64)
