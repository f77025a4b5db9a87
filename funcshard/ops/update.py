"""Update: clip, AdamW, EMA, cast, and store to N destinations, in one pass over a shard."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.ops.backend import chunk_size, uses_triton
from funcshard.ops.segments import Run, Segments


class AdamW(NamedTuple):
    """The flat buffers of AdamW, and a float64 row of `settings` for each leaf.

    A row holds the leaf's step count (1 on its first update, and 0 to leave it untouched), a
    factor for its gradient (clipping, unscaling and averaging in one), lr, beta1, beta2, eps and
    weight decay.
    """

    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    settings: np.ndarray


def update(
    segments: Segments,
    master: Tensor,
    destinations: Sequence[Tensor] = (),
    *,
    adamw: AdamW | None = None,
    ema: Tensor | None = None,
    ema_decay: float = 1.0,
) -> None:
    """Step `master` in place, move `ema` towards it, and store it in each destination's dtype.

    Without `adamw`, another rule has stepped `master` already and only the rest is done.
    """
    if uses_triton(master):
        from funcshard.ops.update_kernel import launch

        with torch.cuda.device_of(master):
            launch(segments, master, destinations, adamw, ema, ema_decay)
    else:
        twin(segments, master, destinations, adamw, ema, ema_decay)


def twin(
    segments: Segments,
    master: Tensor,
    destinations: Sequence[Tensor],
    adamw: AdamW | None,
    ema: Tensor | None,
    ema_decay: float,
) -> None:
    settings = adamw.settings if adamw else np.zeros((len(segments.table), 1))
    for row, runs in _chunks(segments, settings, chunk_size(master)):
        weights = [master[run.master] for run in runs]
        if adamw and row[0]:
            _adamw(weights, adamw, runs, row)
        if ema is not None:
            torch._foreach_lerp_([ema[run.state] for run in runs], weights, 1 - ema_decay)
        for destination in destinations:
            copy_each([destination[run.target] for run in runs], weights)


def copy_each(places: list[Tensor], sources: list[Tensor]) -> None:
    """One call for many small tensors. The operator has no public name in torch 2.11."""
    torch._foreach_copy_(places, sources)


def _chunks(
    segments: Segments, settings: np.ndarray, size: int
) -> Iterator[tuple[list[float], list[Run]]]:
    """Runs that share a row of settings, and have at most `size` elements between them."""
    rows = settings.tolist()
    for row, runs in groupby(segments.runs(settings, size), lambda run: rows[run.leaf]):
        chunk: list[Run] = []
        for run in runs:
            if chunk and run.state.stop - chunk[0].state.start > size:
                yield row, chunk
                chunk = []
            chunk.append(run)
        yield row, chunk


def _adamw(weights: list[Tensor], adamw: AdamW, runs: list[Run], settings: list[float]) -> None:
    count, factor, lr, beta1, beta2, eps, weight_decay = settings
    grads, means, squares = ([buffer[run.state] for run in runs] for buffer in adamw[:3])
    # The private operator behind `torch.optim.AdamW(fused=True)`. The public entry regroups its
    # arguments on every call, which costs as much as a chunk does.
    torch._fused_adamw_(
        weights,
        torch._foreach_mul(grads, factor),
        means,
        squares,
        [],
        [torch.scalar_tensor(count, dtype=torch.float32, device=weights[0].device)] * len(runs),
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )
