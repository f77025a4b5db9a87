"""The Triton kernels. Given other ranks' memory, they are a reduce-scatter and an all-gather.

bf16 goes through integer operations, because Triton's interpreter gets its casts wrong. That way
the code that the interpreter checks is the code that a GPU runs.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from funcshard.ops.arguments import AdamW, Segments
from funcshard.ops.backend import BLOCK

# Sources are arguments, since pointers read from a table lose vectorised loads. More than this
# many take several launches.
MAX_SOURCES = 8

WARPS = 8


@triton.jit
def load_as(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask=mask, other=0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask=mask, other=0.0)
    return values.to(dtype)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = tl.where(values != values, 0x7FC0, nearest_even).to(tl.uint16)
        tl.store(pointers.to(tl.pointer_type(tl.uint16)), rounded, mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def add_rows(
    total: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Unrolled a few rows at a time, so that their loads are in flight together."""
    for _ in range(ROWS // UNROLL):
        for _ in tl.static_range(UNROLL):
            weight = tl.load(weights).to(total.dtype)
            # Not `inside & (weight != 0)`, on which Triton's interpreter fails.
            wanted = at < tl.where(weight != 0, size, 0)
            total += weight * load_as(source + at, wanted, total.dtype)
            source, weights = source + strides[0], weights + strides[1]
    return total


@triton.jit
def reduce_kernel(
    out: tl.tensor,
    sources: tl.tuple,
    weights: tl.tuple,
    squares: tl.tensor,
    size: tl.tensor,  # Triton reads `int` as 32 bits, which a large buffer overflows.
    strides: tl.tuple,
    SOURCES: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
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
        total = add_rows(total, sources[i], weights[i], at, size, strides, ROWS, UNROLL)
    if SOURCES > 0 or not ACCUMULATE:
        tl.store(out + at, total, mask=inside)
    # One partial sum per program, where an atomic add would make the norm vary from run to run.
    tl.store(squares + program, tl.sum(total * total))


def launch_reduce(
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
            **_rows(sources[0], weights[0]) if sources else _rows(out, out),
            SOURCES=len(sources[batch]),
            ACCUMULATE=accumulate or first > 0,
            BLOCK=BLOCK,
            num_warps=WARPS,
        )
    return squares.sum(dtype=torch.float64)


def _rows(source: Tensor, weights: Tensor) -> dict[str, Any]:
    if source.ndim == 1:
        return {"strides": (0, 0), "ROWS": 1, "UNROLL": 1}
    strides, rows = (source.stride(0), weights.stride(0)), len(source)
    return {"strides": strides, "ROWS": rows, "UNROLL": math.gcd(rows, MAX_SOURCES)}


@triton.jit
def average_kernel(
    out: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    total_weight: tl.tensor,
    size: tl.tensor,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    at = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = add_rows(tl.zeros([BLOCK], WIDE), source, weights, at, size, strides, ROWS, UNROLL)
    weight = tl.load(weights)
    for row in tl.static_range(1, ROWS):
        weight += tl.load(weights + row * strides[1])
    store_rounded(out + at, total / weight.to(WIDE), at < size)
    tl.store(total_weight, weight, mask=program == 0)


def launch_average(out: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    total_weight = weights.new_empty(())
    average_kernel[(triton.cdiv(len(out), BLOCK),)](
        out,
        rows,
        weights,
        total_weight,
        len(out),
        **_rows(rows, weights),
        WIDE=tl.float64 if out.dtype == torch.float64 else tl.float32,
        BLOCK=BLOCK,
        num_warps=WARPS,
    )
    return total_weight


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """As `torch.lerp`, which is exact at both ends: EMA with decay 0 copies the weights."""
    gap = end - start
    return tl.where(weight < 0.5, start + weight * gap, end - gap * (1 - weight))


@triton.jit
def adamw_block(
    weights: tl.tensor, row: tl.tensor, state: tl.tuple, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    grad, exp_avg, exp_avg_sq, factor = state
    sign, mean_weight, beta2 = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    square_weight, correction, eps = tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)
    shrink, rate, l2 = tl.load(row + 6), tl.load(row + 7), tl.load(row + 8)
    g = load_as(grad + at, inside, weights.dtype) * (sign * tl.load(factor).to(weights.dtype))
    g = tl.where(l2 == 0, g, g + l2 * weights)  # A weight may be infinite, as a mask's is.
    m = lerp(tl.load(exp_avg + at, mask=inside, other=0.0), g, mean_weight)
    v = tl.load(exp_avg_sq + at, mask=inside, other=1.0) * beta2 + square_weight * g * g
    tl.store(exp_avg + at, m, mask=inside)
    tl.store(exp_avg_sq + at, v, mask=inside)
    return weights * shrink - rate * m / (tl.sqrt(v) * correction + eps)


@triton.jit
def update_block(
    row: tl.tensor,
    updated: tl.tensor,
    buffers: tl.tuple,
    place: tl.tuple,
    ADAMW: tl.constexpr,
    AVERAGES: tl.constexpr,
    DESTINATIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    master, state, averages, destinations = buffers
    state_at, master_at, target_at, length = place
    lanes = tl.arange(0, BLOCK)
    inside = lanes < length
    at = state_at + lanes
    weights = tl.load(master + master_at + lanes, mask=inside, other=0.0)
    if ADAMW:  # noqa: SIM102 (the first condition is resolved at compile time)
        if tl.load(updated) != 0:
            weights = adamw_block(weights, row, state, at, inside)
            tl.store(master + master_at + lanes, weights, mask=inside)
    for i in tl.static_range(AVERAGES):
        average = tl.load(averages[i] + at, mask=inside, other=0.0)
        tl.store(averages[i] + at, lerp(average, weights, tl.load(row + 9 + i)), mask=inside)
    for i in tl.static_range(DESTINATIONS):
        store_rounded(destinations[i] + target_at + lanes, weights, inside)


@triton.jit(do_not_specialize_on_alignment=["updated"])
def update_kernel(
    blocks: tl.tensor,
    rows: tl.tensor,
    applied: tl.tensor,
    updated: tl.tensor,
    master: tl.tensor,
    state: tl.tuple,
    averages: tl.tuple,
    destinations: tl.tuple,
    ADAMW: tl.constexpr,
    AVERAGES: tl.constexpr,
    DESTINATIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if ADAMW:  # noqa: SIM102
        if tl.load(applied) == 0:
            return
    block = blocks + tl.program_id(0).to(tl.int64) * 5
    leaf = tl.load(block)
    row, buffers = rows + leaf * (9 + AVERAGES), (master, state, averages, destinations)
    # `x // 16 * 16` changes nothing here, but proves the alignment that 128-bit accesses need.
    state_at = tl.load(block + 1) // 16 * 16
    master_at, target_at = tl.load(block + 2), tl.load(block + 3)
    length = tl.load(block + 4).to(tl.int32)
    if (master_at | target_at | length) % 16 == 0:
        place = state_at, master_at // 16 * 16, target_at // 16 * 16, length // 16 * 16
        update_block(row, updated + leaf, buffers, place, ADAMW, AVERAGES, DESTINATIONS, BLOCK)
    else:
        place = state_at, master_at, target_at, length
        update_block(row, updated + leaf, buffers, place, ADAMW, AVERAGES, DESTINATIONS, BLOCK)


def launch_update(
    segments: Segments, master: Tensor, destinations: Sequence[Tensor], adamw: AdamW | None
) -> None:
    blocks = segments.blocks(BLOCK, master.device)
    # `master` stands in for the arguments that are absent, which the kernel does not touch.
    rows = applied = updated = master
    state, averages = (master,) * 4, adamw.averages if adamw else []
    if adamw:
        rows = adamw.settings.for_kernel(master.dtype)
        applied, updated = (flag.view(torch.uint8) for flag in adamw.scalars[:2])
        state = adamw.grad, adamw.exp_avg, adamw.exp_avg_sq, adamw.scalars.factor
    update_kernel[(len(blocks),)](
        blocks,
        rows,
        applied,
        updated,
        master,
        state,
        tuple(averages) or (master,),
        tuple(destinations) or (master,),
        ADAMW=adamw is not None,
        AVERAGES=len(averages),
        DESTINATIONS=len(destinations),
        BLOCK=BLOCK,
        num_warps=WARPS,
        # Each branch would fuse other products with sums, so a leaf's place would change its bits.
        enable_fp_fusion=False,
    )
