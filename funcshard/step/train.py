"""`fs.train_step`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Protocol, TypedDict, Unpack, overload

from funcshard.capture.capturer import Capturer, Program
from funcshard.capture.replay import TrainReplay
from funcshard.data.batch import Splitter
from funcshard.runtime.messages import check_flag
from funcshard.runtime.tracebacks import filtered
from funcshard.state.state import State
from funcshard.step.accumulate import Accumulator
from funcshard.step.engine import Engine
from funcshard.step.inputs import Inputs, LossFn, Opener
from funcshard.step.metrics import Metrics, deferred_metrics
from funcshard.step.optimizers import GroupOptimizer
from funcshard.step.refusal import Refusal
from funcshard.step.repeat import Fitter
from funcshard.step.totals import check_reaches_leaves
from funcshard.step.update import Reduced, check_clip_norm, clip


def _step(
    engine: Engine, optimizer: GroupOptimizer, clip_norm: float | None, inputs: Inputs
) -> tuple[State, Metrics]:
    """One step. The host only queues it, and the device decides whether it is skipped."""
    accumulator, reduced = gradient(engine, inputs, clip_norm)
    reduced = clip(reduced, clip_norm)
    metrics = accumulator.update(reduced, optimizer)  # The rule and the EMA, in one pass.
    return State(inputs.storage), metrics


def gradient(
    engine: Engine, inputs: Inputs, clip_norm: Any = ..., refusal: str | None = None
) -> tuple[Accumulator, Reduced]:
    """The gradient of the trainable tree on the whole batch, in shards. It changes no state."""
    accumulator = Accumulator(
        inputs.storage, inputs.split.size, clip_norm, on_device=engine.captures
    )
    accumulator.engine, vjp, compiler = engine.choose(inputs, refusal)  # Mostly torch.func.vjp.
    if (accumulator.engine, engine.autodiff) == ("func", "auto"):
        accumulator.refusal = Refusal()

    with accumulator.bound(inputs, compiler) as call:
        for batch, examples in accumulator.split(inputs.split.parts):
            with accumulator.microbatch():
                loss, output, pull_back = vjp(call, engine.loss_fn, batch, examples)
                engine.check_first_loss(inputs, loss)
                accumulator.backward(loss, output, pull_back)  # Reduces each bucket as it fills.

    if accumulator.refusal and (reason := accumulator.refusal.reason):
        del accumulator
        return gradient(engine, inputs, clip_norm, reason)
    if refusal:  # Autograd has accepted the step, so the error was not the user's own.
        engine.give_up_func(refusal)
    reduced = accumulator.reduce()
    check_reaches_leaves(inputs.storage, reduced.totals)
    return accumulator, reduced


class TrainStep(Protocol):
    def __call__(
        self, state: State, batch: Any, *args: Any, **kwargs: Any
    ) -> tuple[State, Metrics]: ...


class _Options(TypedDict, total=False):
    microbatches: int | str
    clip_norm: float | None
    donate: bool
    autodiff: str
    compile: bool
    capture: bool


@overload
def train_step(loss_fn: LossFn, **options: Unpack[_Options]) -> TrainStep: ...
@overload
def train_step(**options: Unpack[_Options]) -> Callable[[LossFn], TrainStep]: ...
def train_step(
    loss_fn: LossFn | None = None,
    *,
    microbatches: int | str = 1,
    clip_norm: float | None = None,
    donate: bool = True,
    autodiff: str = "auto",
    compile: bool = False,
    capture: bool = False,
) -> Any:
    """Turn `loss_fn(model, batch, ...)` into `step(state, batch, ...) -> (state, metrics)`.

    `loss_fn` returns `loss` or `(loss, aux)`. A bare loss means what it would on the whole batch,
    be it a mean over examples or tokens, or a sum. `fs.Weighted(mean, count)` sets the weight.

    Args:
        microbatches: How many parts this rank's batch is run in, one after another. A batch that
            is an `fs.Microbatches` brings its own parts. With `fs.init(..., memory=)`, `"auto"`
            chooses the number, which changes random draws and batch statistics.
        clip_norm: The largest global gradient norm.
        donate: Reuse the memory of `state`, which is then stale. Otherwise step a clone.
        autodiff: `"func"` for `torch.func`, or `"autograd"` for `.backward()`. `"auto"` tries the
            first, and if that refuses, repeats the step with the second and stays with it.
        compile: Compile forward and backward as one `torch.func` graph, or, on the autograd
            engine, block by block. An element-wise rule becomes one loop.
        capture: Replay the step as CUDA graphs. As under `jax.jit`, the Python of `loss_fn` then
            runs only for a new kind of input. A CPU replays its operators, to try it out.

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
    check_flag("capture", capture)
    if capture and not donate:
        raise ValueError(
            "capture=True needs donate=True, since a graph updates the memory that it was recorded "
            "on. To keep a state, take `state.clone()` before the step."
        )
    if capture and microbatches == "auto":
        raise ValueError("capture=True does not go with microbatches='auto'. Give it a number.")
    if loss_fn is None:
        options = {"microbatches": microbatches, "autodiff": autodiff, "compile": compile}
        return partial(train_step, clip_norm=clip_norm, donate=donate, capture=capture, **options)
    splitter, engine = Splitter(microbatches), Engine(loss_fn, autodiff, compile, capture)
    open_call, optimizer = Opener(loss_fn, engine.check), GroupOptimizer(compile)
    run = partial(_step, engine, optimizer, clip_norm)
    fitted = Fitter(open_call, loss_fn, compile, trial=partial(gradient, engine))

    def reduce(inputs: Inputs) -> Reduced:
        return clip(gradient(engine, inputs)[1], clip_norm)

    def replay(inputs: Inputs, graphs: TrainReplay) -> tuple[State, Metrics]:
        totals, rates = graphs.step(inputs.storage, clip_norm)
        return State(inputs.storage), deferred_metrics(totals, rates, graphs.reduced.engine)

    record = partial(TrainReplay, reduce=reduce, optimizer=optimizer)
    captured = partial(Capturer(open_call), Program(run, record, replay, consumes=True))

    @wraps(loss_fn, updated=())
    def step(state: State, batch: Any, *args: Any, **kwargs: Any) -> tuple[State, Metrics]:
        if not donate:
            state = state.clone()
        if capture:
            return captured(state, "a captured step", partial(splitter, batch), args, kwargs)
        return fitted(run, state, "a training step", splitter, batch, args, kwargs)

    del step.__wrapped__  # Or `help` would show the signature of `loss_fn`.
    vars(step)["_recipe"] = loss_fn, microbatches
    return filtered(step)


def recipe_of(step: object) -> tuple[LossFn, int | str]:
    """The loss function and the `microbatches` that `step` was made from."""
    if (recipe := getattr(step, "_recipe", None)) is None:
        raise TypeError("`step` must be what fs.train_step returns, as in fs.train_step(loss_fn).")
    return recipe
