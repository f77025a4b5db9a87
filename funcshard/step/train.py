"""`fs.train_step`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Protocol, overload

from funcshard.state.state import State, opened, storage_of
from funcshard.step.call import LossFn
from funcshard.step.gradients import Differentiator
from funcshard.step.metrics import Metrics
from funcshard.step.update import check_clip_norm, commit


class TrainStep(Protocol):
    def __call__(
        self, state: State, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[State, Metrics]: ...


@overload
def train_step(
    loss_fn: LossFn,
    *,
    microbatches: int = 1,
    clip_norm: float | None = None,
    donate: bool = True,
    autodiff: str = "auto",
    compile: bool = False,
) -> TrainStep: ...


@overload
def train_step(
    *,
    microbatches: int = 1,
    clip_norm: float | None = None,
    donate: bool = True,
    autodiff: str = "auto",
    compile: bool = False,
) -> Callable[[LossFn], TrainStep]: ...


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
        microbatches: How many parts this rank's batch is run in, one after another.
        clip_norm: The largest global gradient norm.
        donate: Reuse the memory of `state`, which is then stale. Otherwise step a clone.
        autodiff: `"func"` for `torch.func`, or `"autograd"` for `.backward()`. `"auto"` tries the
            first, and if that refuses, repeats the step with the second and stays with it.
        compile: Compile forward and backward as one `torch.func` graph, or, on the autograd
            engine, block by block. Element-wise rules become one loop.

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
    differentiate = Differentiator(loss_fn, microbatches, autodiff, compile)

    @wraps(loss_fn, updated=())
    def step(state: State, batch: Any, *args: Any, **kwargs: Any) -> tuple[State, Metrics]:
        with opened(state, "a training step") as (storage, coordinator):
            if not donate:
                storage = storage_of(state.clone())
            gradients = differentiate(storage, coordinator, batch, args, kwargs)
            return commit(storage, coordinator, gradients, clip_norm, compile), gradients.metrics

    del step.__wrapped__  # Or `help` would show the signature of `loss_fn`.
    return step
