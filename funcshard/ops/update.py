"""Update: clip, AdamW, EMA, cast, and store to N destinations, in one pass over a shard."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.ops.backend import chunk_size, uses_triton
from funcshard.ops.segments import Segments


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
    for run in segments.runs(settings, chunk_size(master)):
        weights = master[run.master]
        if adamw and settings[run.leaf, 0]:
            _adamw(weights, adamw, run.state, settings[run.leaf].tolist())
        if ema is not None:
            ema[run.state].lerp_(weights, 1 - ema_decay)
        for destination in destinations:
            destination[run.target].copy_(weights)


def _adamw(weights: Tensor, adamw: AdamW, at: slice, settings: list[float]) -> None:
    count, factor, lr, beta1, beta2, eps, weight_decay = settings
    # The private operator behind `torch.optim.AdamW(fused=True)`. The public entry regroups its
    # arguments on every call, which costs as much as a chunk does.
    torch._fused_adamw_(
        [weights],
        [adamw.grad[at] * factor],
        [adamw.exp_avg[at]],
        [adamw.exp_avg_sq[at]],
        [],
        [torch.scalar_tensor(count, dtype=torch.float32, device=weights.device)],
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )
