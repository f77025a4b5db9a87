"""`fs.train_step`."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Protocol, TypedDict, Unpack, overload

from funcshard.data.batch import Splitter
from funcshard.runtime.tracebacks import filtered
from funcshard.state.state import State, opened
from funcshard.step.buffers import next_buffers
from funcshard.step.gradients import Differentiator
from funcshard.step.hooks import run_hooks
from funcshard.step.inputs import LossFn, Opener
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.optimizers import GroupOptimizer
from funcshard.step.totals import check_reaches_leaves, sum_over_ranks
from funcshard.step.update import check_clip_norm, clip, update_and_average, wait_for_rates


class TrainStep(Protocol):
    def __call__(
        self, state: State, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[State, Metrics]: ...


class _Options(TypedDict, total=False):
    microbatches: int
    clip_norm: float | None
    donate: bool
    autodiff: str
    compile: bool


@overload
def train_step(loss_fn: LossFn, **options: Unpack[_Options]) -> TrainStep: ...
@overload
def train_step(**options: Unpack[_Options]) -> Callable[[LossFn], TrainStep]: ...
def train_step(
    loss_fn: LossFn | None = None,
    *,
    microbatches: int = 1,
    clip_norm: float | None = None,
    donate: bool = True,
    autodiff: str = "auto",
    compile: bool = False,
) -> Any:
    """Turn `loss_fn(model, batch, ...)` into `step(state, batch, ...) -> (state, metrics)`.

    `loss_fn` returns `loss` or `(loss, aux)`. A bare loss is a mean over the examples of its
    microbatch. Return `fs.Weighted(mean, count)` for a mean over anything else, such as tokens.

    Args:
        microbatches: How many parts this rank's batch is run in, one after another. A batch that
            is an `fs.Microbatches` brings its own parts.
        clip_norm: The largest global gradient norm.
        donate: Reuse the memory of `state`, which is then stale. Otherwise step a clone.
        autodiff: `"func"` for `torch.func`, or `"autograd"` for `.backward()`. `"auto"` tries the
            first, and if that refuses, repeats the microbatch with the second and stays with it.
        compile: Compile forward and backward as one `torch.func` graph, or, on the autograd
            engine, block by block. An element-wise rule becomes one loop.

    >>> import torch, funcshard as fs
    >>> state = fs.init(torch.nn.Linear(2, 1), fs.optim.sgd(0.1))
    >>> @fs.train_step(clip_norm=1.0)
    ... def step(model, batch):
    ...     return model(batch).square().mean()
    >>> state, metrics = step(state, torch.ones(4, 2))
    >>> state.step, metrics.skipped
    (1, False)
    """
    check_clip_norm(clip_norm)
    if loss_fn is None:
        options = {"microbatches": microbatches, "autodiff": autodiff, "compile": compile}
        return partial(train_step, clip_norm=clip_norm, donate=donate, **options)
    splitter, differentiate = Splitter(microbatches), Differentiator(loss_fn, autodiff, compile)
    open_call, optimizer = Opener(loss_fn, splitter, differentiate.check), GroupOptimizer(compile)

    @wraps(loss_fn, updated=())
    def step(state: State, batch: Any, *args: Any, **kwargs: Any) -> tuple[State, Metrics]:
        if not donate:
            with opened(state, "a training step"):
                state = state.clone()
        with open_call(state, "a training step", batch, args, kwargs) as inputs:
            # Schedules count updates, so the host has to learn whether the step before was skipped.
            # It waits for that only once backward is queued.
            storage, rates = inputs.storage, cache(partial(wait_for_rates, inputs.storage))

            # Forward and backward. Each bucket is reduced as soon as it has its gradients.
            backward = differentiate(inputs, lambda: rates().settings(clip_norm))
            gradients, (writes, hooks) = backward.reducer.finish(), backward.effects

            # The norm, the clip factor and whether to skip are worked out on the device.
            totals = sum_over_ranks(storage, backward.outputs, gradients, backward.columns)
            if hooks:
                gradients, totals = run_hooks(storage, hooks, backward.outputs, gradients, totals)
            totals = clip(totals, clip_norm)
            check_reaches_leaves(storage, totals)
            buffers = next_buffers(storage, totals, backward.buffers[0], backward.all_buffers)

            # The commit point. From here on, `state` is stale.
            update_and_average(
                storage, optimizer, gradients, totals, rates(), buffers, writes, backward.schedule
            )
            return State(storage), deferred_metrics(totals, rates(), backward.engine)

    del step.__wrapped__  # Or `help` would show the signature of `loss_fn`.
    return filtered(step)
