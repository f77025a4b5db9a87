"""The Triton kernel of `ops.update`. Given other ranks' memory, it is an all-gather."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from funcshard.ops.backend import block_size
from funcshard.ops.casts import store_rounded
from funcshard.ops.segments import Segments
from funcshard.ops.update import AdamW

BLOCK = block_size()
WARPS = 8


def coefficients(leaves: int, adamw: AdamW | None, ema_decay: float) -> np.ndarray:
    """The ten numbers that the kernel reads for each leaf, worked out in double."""
    rows = np.zeros((leaves, 10))
    rows[:, 0] = 1 - ema_decay
    if adamw:
        count, factor, lr, beta1, beta2, eps, weight_decay = adamw.settings.T
        steps = np.maximum(count, 1)
        rows[:, 1] = count > 0
        rows[:, 2] = factor
        rows[:, 3] = 1 - beta1
        rows[:, 4] = beta2
        rows[:, 5] = 1 - beta2
        rows[:, 6] = (1 - beta2**steps) ** -0.5
        rows[:, 7] = eps
        rows[:, 8] = 1 - lr * weight_decay
        rows[:, 9] = lr / (1 - beta1**steps)
    return rows


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """As `torch.lerp`, which is exact at both ends: EMA with decay 0 copies the weights."""
    gap = end - start
    return tl.where(weight < 0.5, start + weight * gap, end - gap * (1 - weight))


@triton.jit
def update_block(
    row: tl.tensor,
    state: tl.tuple,
    master: tl.tensor,
    destinations: tl.tuple,
    state_at: tl.tensor,
    master_at: tl.tensor,
    target_at: tl.tensor,
    length: tl.tensor,
    ADAMW: tl.constexpr,
    EMA: tl.constexpr,
    DESTINATIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    grad, exp_avg, exp_avg_sq, ema = state
    lanes = tl.arange(0, BLOCK)
    inside = lanes < length
    at = state_at + lanes
    weights = tl.load(master + master_at + lanes, mask=inside, other=0.0)
    if ADAMW:  # noqa: SIM102 (the first condition is resolved at compile time)
        if tl.load(row + 1) != 0:
            g = tl.load(grad + at, mask=inside, other=0.0) * tl.load(row + 2)
            m = lerp(tl.load(exp_avg + at, mask=inside, other=0.0), g, tl.load(row + 3))
            v = tl.load(exp_avg_sq + at, mask=inside, other=1.0)
            v = v * tl.load(row + 4) + tl.load(row + 5) * g * g
            denominator = tl.sqrt(v) * tl.load(row + 6) + tl.load(row + 7)
            weights = weights * tl.load(row + 8) - tl.load(row + 9) * m / denominator
            tl.store(exp_avg + at, m, mask=inside)
            tl.store(exp_avg_sq + at, v, mask=inside)
            tl.store(master + master_at + lanes, weights, mask=inside)
    if EMA:
        average = tl.load(ema + at, mask=inside, other=0.0)
        tl.store(ema + at, lerp(average, weights, tl.load(row)), mask=inside)
    for i in tl.static_range(DESTINATIONS):
        store_rounded(destinations[i] + target_at + lanes, weights, inside)


@triton.jit
def update_kernel(
    blocks: tl.tensor,
    rows: tl.tensor,
    state: tl.tuple,
    master: tl.tensor,
    destinations: tl.tuple,
    ADAMW: tl.constexpr,
    EMA: tl.constexpr,
    DESTINATIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = blocks + tl.program_id(0).to(tl.int64) * 5
    row = rows + tl.load(block) * 10
    # `x // 16 * 16` changes nothing here, but proves the alignment that 128-bit accesses need.
    state_at = tl.load(block + 1) // 16 * 16
    master_at, target_at = tl.load(block + 2), tl.load(block + 3)
    length = tl.load(block + 4).to(tl.int32)
    # fmt: off
    if (master_at | target_at | length) % 16 == 0:
        update_block(row, state, master, destinations,
                     state_at, master_at // 16 * 16, target_at // 16 * 16, length // 16 * 16,
                     ADAMW, EMA, DESTINATIONS, BLOCK)
    else:
        update_block(row, state, master, destinations,
                     state_at, master_at, target_at, length,
                     ADAMW, EMA, DESTINATIONS, BLOCK)
    # fmt: on


def launch(
    segments: Segments,
    master: Tensor,
    destinations: Sequence[Tensor],
    adamw: AdamW | None,
    ema: Tensor | None,
    ema_decay: float,
) -> None:
    blocks = segments.blocks(BLOCK, master.device)
    rows = torch.from_numpy(coefficients(len(segments.table), adamw, ema_decay)).to(master.dtype)
    if master.is_cuda:
        rows = rows.pin_memory().to(master.device, non_blocking=True)
    # `master` stands in for the buffers that are absent, which the kernel does not touch.
    moments = adamw[:3] if adamw else (master, master, master)
    update_kernel[(len(blocks),)](
        blocks,
        rows,
        (*moments, master if ema is None else ema),
        master,
        tuple(destinations) or (master,),
        ADAMW=adamw is not None,
        EMA=ema is not None,
        DESTINATIONS=len(destinations),
        BLOCK=BLOCK,
        num_warps=WARPS,
    )
