"""A step up to its commit point: from a batch to the gradient's shards and the totals."""

from collections.abc import Callable
from typing import Any, NamedTuple

from funcshard.step.buffers import Buffers, next_buffers
from funcshard.step.gradients import Differentiator
from funcshard.step.hooks import run_hooks
from funcshard.step.inputs import Inputs
from funcshard.step.reduce import Gradients
from funcshard.step.totals import Totals, check_reaches_leaves, sum_over_ranks
from funcshard.step.update import clip
from funcshard.step.writes import Writes


class Reduced(NamedTuple):
    gradients: Gradients
    totals: Totals
    buffers: Buffers
    writes: Writes
    schedule: str
    engine: str


def differentiate_and_reduce(
    differentiate: Differentiator,
    clip_norm: float | None,
    inputs: Inputs,
    settings: Callable[[], dict[str, Any]] = dict,
) -> Reduced:
    """It changes no state. The ranks also compare their `settings`."""
    # Forward and backward. Each bucket is reduced as soon as it has its gradients.
    storage, backward = inputs.storage, differentiate(inputs, settings)
    gradients, (writes, hooks) = backward.reducer.finish(), backward.effects

    # The norm, the clip factor and whether to skip are worked out on the device.
    totals = sum_over_ranks(storage, backward.outputs, gradients, backward.columns)
    if hooks:
        with inputs.guard():
            gradients, totals = run_hooks(storage, hooks, backward.outputs, gradients, totals)
    totals = clip(totals, clip_norm)
    check_reaches_leaves(storage, totals)
    buffers = next_buffers(storage, totals, backward.buffers[0], backward.all_buffers)
    return Reduced(gradients, totals, buffers, writes, backward.schedule, backward.engine)
