"""The numbers that Prodigy and schedule-free optimizers keep across leaves, for one update."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from funcshard.optim.prodigy import Piece
from funcshard.optim.rule import Rule
from funcshard.optim.torch_optimizer import GroupState, TorchOptimizer
from funcshard.state.storage import Storage
from funcshard.step.optimizers import slices
from funcshard.step.reduce import Gradients
from funcshard.step.totals import Totals


def advance(
    storage: Storage, source: TorchOptimizer, gradients: Gradients, totals: Totals
) -> tuple[dict[Rule, dict[str, float]], GroupState]:
    """It changes no state. All ranks call this in lockstep."""
    total = partial(_total, storage, source, gradients, totals)
    return source.advance(storage.resolve().progress.group_state, total)


def _total(
    storage: Storage,
    source: TorchOptimizer,
    gradients: Gradients,
    totals: Totals,
    function: Callable[[Piece], Tensor],
) -> list[float]:
    """The host waits for the sum, which is the step's only wait."""
    shard_group, scalars, counts = storage.shard_group, totals.scalars, storage.resolve().counts
    total = torch.zeros(2, dtype=torch.float64, device=shard_group.device)
    for group, leaves in storage.numbers_of.items():
        if group.layout.replicated and shard_group.index:
            continue
        index, layout = source.index_of[group.key.rule], [*group.layout.leaves.values()]  # type: ignore[index]
        # With a stride, it matters where each leaf starts, so neighbours are not joined.
        apart = np.arange(len(layout)) * (source.groups[index]["slice_p"] > 1)
        traits = np.vstack([apart, counts[leaves] == 0, totals.usage[:, leaves]])
        labels = np.unique(traits, axis=1, return_inverse=True)[1]
        for leaf, span in slices(group, labels, totals.usage[:, leaves].sum(axis=0) > 0):
            param, number = group.master[span], leaves.start + leaf
            grad = gradients.shards[group][span].to(group.key.master)
            grad = grad * scalars.factor.to(grad.device)
            state = {key: buffer[span] for key, buffer in group.moments.items()}
            start = group.layout.span(layout[leaf]).start + span.start - layout[leaf].shard_at
            part = function(Piece(index, param, grad.to(param), state, not counts[number], start))
            total += torch.where(scalars.updated[number], part.to(total), 0)
    with storage.coordinator.lockstep():
        rows = shard_group.gather_scalars(total)
    return rows.cpu()[list(shard_group.ranks)].sum(0).tolist()
