"""Each kernel against its twin, and each twin against plain PyTorch.

Run these where `funcshard.ops` picks Triton: on a GPU, or in the interpreter.
"""

import importlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch.testing import assert_close

import funcshard as fs
from funcshard import ops
from funcshard.distributed.layout import padded
from funcshard.ops.backend import uses_triton
from funcshard.optim.rule import FusedAdamW, Step
from tests.support.plain import assert_identical

# In `funcshard.ops`, the functions hide the modules of the same names.
REDUCE = importlib.import_module("funcshard.ops.reduce")
UPDATE = importlib.import_module("funcshard.ops.update")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FACTOR = 0.37
MARGIN = 2 * ops.ALIGN


class Leaf(NamedTuple):
    length: int
    gap: int = 0
    """The elements left out before it, in the master and the destinations."""
    count: int = 1
    """0 if it has no gradient."""
    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-3
    weight_decay: float = 0.1
    maximize: bool = False
    coupled: bool = False


def wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def tolerance(dtype):
    rtol = 1e-12 if dtype == torch.float64 else 1e-5
    # On a GPU, torch's fused AdamW rounds its betas to fp32 before it takes them from 1.
    return {"rtol": rtol, "atol": rtol if torch.version.cuda else rtol / 5}


def check_reduce(dtype, size, weights, accumulate, device="cpu"):
    torch.manual_seed(size)
    before = torch.randn(size + 2 * MARGIN, dtype=wide(dtype), device=device)
    assert uses_triton(before)
    inside = slice(MARGIN, MARGIN + size)
    sources = [torch.randn(size, dtype=dtype, device=device) for _ in weights]
    expected = before[inside].double() * accumulate
    for source, weight in zip(sources, weights, strict=True):
        if weight:
            expected += weight * source.double()
        else:
            source.fill_(math.nan)
    if not accumulate:
        before[inside] = math.nan
    on_device = [torch.tensor(weight, dtype=torch.float64, device=device) for weight in weights]

    kernel, twin = before.clone(), before.clone()
    kernel_squares = ops.reduce(kernel[inside], sources, on_device, accumulate=accumulate)
    twin_squares = REDUCE.twin(twin[inside], sources, on_device, accumulate)

    close = tolerance(dtype)
    assert_close(kernel_squares, twin_squares, **close)
    assert_close(twin_squares, expected.square().sum(), **close)
    close["atol"] *= 1 + sum(weights)
    assert_close(kernel, twin, **close)
    assert_close(twin[inside].double(), expected, **close)
    for result in (kernel, twin):
        assert_identical(result[:MARGIN], before[:MARGIN])
        assert_identical(result[-MARGIN:], before[-MARGIN:])


def check_rows(dtype, size, weights, device="cpu"):
    """Sources that are the rows of one strided tensor, as a collective leaves them."""
    torch.manual_seed(size)
    rows = torch.randn(len(weights), size + 2 * MARGIN, dtype=dtype, device=device)[
        :, MARGIN:-MARGIN
    ]
    column = torch.tensor(weights, dtype=torch.float64, device=device)[:, None].repeat(1, 3)[:, 0]
    expected = column @ rows.double()
    rows[column == 0] = math.nan
    sums, means = rows.new_empty(size, dtype=wide(dtype)), rows.new_empty(size + MARGIN).fill_(5)
    assert uses_triton(sums)
    ops.reduce(sums, [rows], [column], accumulate=False)
    total = ops.average(means[:size], [rows], [column])
    assert_close(sums.double(), expected, rtol=1e-5, atol=1e-5 * sum(weights))
    assert_close(means[:size], (expected / sum(weights)).to(dtype))
    assert_close(total, column.sum())
    assert (means[size:] == 5).all()


def adamw_step(leaves, grad, exp_avg, exp_avg_sq, ema, decay, applied=True):
    kinds = list(dict.fromkeys(leaf[2:] for leaf in leaves))
    steps = [(FusedAdamW(*options), Step(lr, max(count, 1))) for count, lr, *options in kinds]
    scalars = ops.StepScalars(
        torch.tensor(applied, device=grad.device),
        torch.tensor([applied and leaf.count > 0 for leaf in leaves], device=grad.device),
        torch.tensor(FACTOR, dtype=torch.float64, device=grad.device),
    )
    averages, decays = ([], []) if decay is None else ([ema], [decay])
    labels = np.array([kinds.index(leaf[2:]) for leaf in leaves])
    settings = ops.Settings.of(ops.settings_table(steps, labels, decays), grad.device)
    return ops.AdamW(grad, exp_avg, exp_avg_sq, averages, scalars, settings)


def check_update(dtype, leaves, destinations, adamw, decay, device="cpu"):
    """`adamw` is true, false for a cast alone, or `"skipped"`. `decay` is `None` for no EMA."""
    applied, decay = adamw is True, decay if adamw else None
    table, state_at, at = [], MARGIN, MARGIN
    for leaf in leaves:
        at += leaf.gap
        table.append([state_at, at, at + ops.ALIGN + leaves[0].gap, leaf.length])
        state_at, at = state_at + padded(leaf.length), at + leaf.length
    size = max(state_at, table[-1][2] + leaves[-1].length) + MARGIN
    torch.manual_seed(size)
    names = ("master", "grad", "exp_avg", "exp_avg_sq", "ema")
    before = {name: torch.randn(size, dtype=wide(dtype), device=device) for name in names}
    before["grad"] = before["grad"].to(dtype)
    before["exp_avg_sq"].square_().add_(0.01)
    before |= {i: torch.randn(size, dtype=dtype, device=device) for i in range(destinations)}
    assert uses_triton(before["master"])
    for leaf, (start, *_) in zip(leaves, table, strict=True):
        if not (leaf.count and applied):
            before["grad"][start : start + leaf.length] = math.nan
        for name in names[1:]:
            before[name][start + leaf.length : start + padded(leaf.length)] = 0

    def result_of(update):
        buffers = {name: tensor.clone() for name, tensor in before.items()}
        segments = ops.Segments(np.array(table, dtype=np.int64))
        step = adamw_step(leaves, *(buffers[name] for name in names[1:]), decay, applied)
        targets = [buffers[i] for i in range(destinations)]
        update(segments, buffers["master"], targets, step if adamw else None)
        return buffers

    kernel, twin = result_of(ops.update), result_of(UPDATE.twin)
    plain = {name: before[name].clone() for name in names}
    may_change = {name: torch.zeros(size, dtype=torch.bool, device=device) for name in before}
    for leaf, (*starts, length) in zip(leaves, table, strict=True):
        state, master, target = (slice(start, start + length) for start in starts)
        if applied and leaf.count:
            _plain_adamw(leaf, plain["master"][master], *(plain[n][state] for n in names[1:4]))
            may_change["master"][master] = True
            may_change["exp_avg"][state] = may_change["exp_avg_sq"][state] = True
        if decay is not None and applied:
            plain["ema"][state] = fs.ema_update(plain["ema"][state], plain["master"][master], decay)
            may_change["ema"][state] = decay < 1
        for result in () if adamw == "skipped" else (kernel, twin):
            if decay == 0:
                assert_identical(result["ema"][state], result["master"][master])
            for i in range(destinations):
                assert_identical(result[i][target], result["master"][master].to(dtype))
                may_change[i][target] = True

    for name in ("master", "exp_avg", "exp_avg_sq", "ema"):
        assert_close({name: kernel[name]}, {name: twin[name]}, **tolerance(dtype))
        assert_close({name: twin[name]}, {name: plain[name]}, **tolerance(dtype))
    for name, mask in may_change.items():
        # On a skipped step, the twin casts the same masters again.
        for result in [kernel] if adamw == "skipped" and name not in names else [kernel, twin]:
            assert_identical({name: result[name][~mask]}, {name: before[name][~mask]})


def _plain_adamw(leaf, weights, grad, exp_avg, exp_avg_sq):
    weights.grad = grad.to(weights) * FACTOR
    optimizer = (torch.optim.Adam if leaf.coupled else torch.optim.AdamW)(
        [weights],
        leaf.lr,
        (leaf.beta1, leaf.beta2),
        leaf.eps,
        leaf.weight_decay,
        foreach=False,
        maximize=leaf.maximize,
    )
    step = torch.tensor(leaf.count - 1.0)
    optimizer.state[weights] = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    optimizer.step()


def check_casts(dtype, device="cpu"):
    """Every 16-bit value loads exactly. Each, and the ties between them, rounds as in torch."""
    every = torch.arange(-(1 << 15), 1 << 15, device=device).to(torch.int16).view(dtype)
    loaded = torch.empty(len(every), device=device)
    assert uses_triton(loaded)
    ops.reduce(loaded, [every], [loaded.new_ones((), dtype=torch.float64)], accumulate=False)
    assert_identical(loaded, every.float())
    small = every[every.abs() < 100]
    assert_close(ops.reduce(small), small.double().square().sum(), rtol=1e-5, atol=0)

    half = 1 << (15 if dtype == torch.bfloat16 else 12)
    bits = every.float().view(torch.int32)
    nudges = (0, 1, half - 1, half, half + 1, 2 * half - 1)
    master = torch.cat([bits | nudge for nudge in nudges]).view(torch.float32)
    stored, expected = torch.empty_like(master, dtype=dtype), master.to(dtype)
    ops.update(ops.Segments(np.array([[0, 0, 0, len(master)]])), master, [stored])
    assert_identical(stored, expected)
    assert_identical(stored.signbit() | stored.isnan(), expected.signbit() | expected.isnan())
