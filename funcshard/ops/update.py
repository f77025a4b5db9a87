"""Update: clip, AdamW, EMA, cast, and store to N destinations, in one pass over a shard."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from funcshard.ops import foreach
from funcshard.ops.arguments import ALIGN, AdamW, Chunk, Segments
from funcshard.ops.backend import chunk_size, uses_triton
from funcshard.runtime.capturing import kernel


@kernel
def update(
    segments: Segments, master: Tensor, destinations: Sequence[Tensor], adamw: AdamW | None = None
) -> None:
    """Step `master` in place, if there is an `adamw`, and store it in each destination's dtype."""
    if uses_triton(master):
        from funcshard.ops.kernels import launch_update

        with torch.cuda.device_of(master):
            launch_update(segments, master, destinations, adamw)
    else:
        twin(segments, master, destinations, adamw)


def twin(
    segments: Segments, master: Tensor, destinations: Sequence[Tensor], adamw: AdamW | None
) -> None:
    labels = adamw.settings.labels if adamw else np.zeros(len(segments.table))
    for chunk in segments.chunks(labels, chunk_size(master)):
        masters = [master[span] for span in chunk.masters]
        start, size = chunk.state.start, chunk.state.stop - chunk.state.start
        # A CPU rounds what follows its last whole vector otherwise, so a layout would show.
        pieces = [*masters, master.new_zeros(-size % ALIGN)] if size % ALIGN else masters
        padded = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        weights = padded[:size]
        if adamw:
            _step(padded, adamw, chunk._replace(state=slice(start, start + len(padded))))
            if len(pieces) > 1:
                foreach.split_columns(weights, masters)
        for destination in destinations:
            targets = [destination[span] for span in chunk.targets]
            foreach.split_columns(weights.to(destination.dtype), targets)


def _step(weights: Tensor, adamw: AdamW, chunk: Chunk) -> None:
    settings, scalars = adamw.settings, adamw.scalars
    rule, step = settings.adamw(chunk.leaf), settings.step(chunk.leaf)
    # The private operators behind `torch.optim.AdamW(fused=True)`. The public entry regroups its
    # arguments on every call, which costs as much as a chunk does.
    options = rule._asdict()
    (torch._fused_adam_ if options.pop("coupled") else torch._fused_adamw_)(
        [weights],
        [adamw.grad[chunk.state].to(weights.dtype) * scalars.factor],
        [adamw.exp_avg[chunk.state]],
        [adamw.exp_avg_sq[chunk.state]],
        [],
        [weights.new_full((), step.count, dtype=torch.float32)],
        lr=step.lr,
        amsgrad=False,
        found_inf=(~scalars.updated[chunk.leaf]).float(),
        **options,
    )
    decays = settings.decays(scalars.applied) if adamw.averages else ()
    for average, decay in zip(adamw.averages, decays, strict=True):
        average[chunk.state].lerp_(weights, 1 - decay)
