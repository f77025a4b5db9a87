"""What all trainers share: forward, backward and the optimizer's step, each where theirs has it.

A microbatch is a collective call, in which the module has the weights that a step computes with.
It begins where the trainer says so, or else at the first forward, and ends after backward.
"""

import atexit
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from funcshard.checkpoint.to_module import to_module
from funcshard.context.sites import Arguments, catch_up, tensors_in
from funcshard.data.batch import Split
from funcshard.distributed.world import is_in_backward
from funcshard.integrations.entries import Entries
from funcshard.integrations.gradient import Gradient, Shards
from funcshard.module.compiler import Compiler, RegionalCompiler
from funcshard.module.live import grad_listeners, link_of
from funcshard.module.precision import autocast
from funcshard.runtime.interrupts import deliver
from funcshard.runtime.randomness import RandomState
from funcshard.runtime.tracebacks import filtered, filtered_context
from funcshard.state import live
from funcshard.state.state import State, opened, storage_behind, storage_of, thawed_leaves
from funcshard.state.take_up import absorb, take_weights_of_module
from funcshard.step.accumulate import Accumulator
from funcshard.step.call import Call
from funcshard.step.evaluate import bound_for_the_user
from funcshard.step.grad import take_gradients
from funcshard.step.inputs import Opener, check_can_step
from funcshard.step.loss import LossOutput
from funcshard.step.metrics import Metrics
from funcshard.step.repeat import Fitter, has_budget

T = TypeVar("T")


def training_step() -> None:
    """Its name is that of the schedule."""


def _as_one_part(batch: Any) -> Split:
    return Split([(batch, 1)], 1)


class Adapter:
    """A trainer's module and optimizers, on a state.

    Args:
        others: The states of frozen models that forward also runs, such as a reference model.
    """

    def __init__(self, state: State, others: Sequence[State] = (), compile: bool = False) -> None:
        config = storage_behind(state).config
        if config.averages and len(config.torch_optimizers) > 1:
            raise ValueError(
                "ema= would advance at the step of each of several optimizers. Keep the average in "
                "the training loop, as diffusers' EMAModel does."
            )
        self.gradient, self.others = Gradient(state), tuple(others)
        opener = Opener(training_step, lambda storages: check_can_step(storages[0]))
        self._fitter = Fitter(opener, None, compile)
        self._evaluator = Fitter(Opener(training_step, lambda _: None, trains=False), None)
        self._window: list[tuple[Callable[[], Any], dict[str, Any]]] = []
        """With a budget, the microbatches in the accumulator, each with its random state."""
        self._compiler = RegionalCompiler(Compiler()) if compile else None
        self._open = ExitStack()
        """Closing it ends the microbatch."""
        self._running: tuple[Accumulator, Call] | None = None
        self._entries: Entries | None = None
        self._is_busy = self._repeats = self._expects_forward = self._has_backward = False
        self._is_last_known = True
        """Until a backward has followed the one that the trainer said was the last."""
        self.is_last: Callable[[], bool] = lambda: True
        """Whether the next microbatch is the last before a step."""
        self.tell: Callable[[], Any] = lambda: None
        self.told: Sequence[Any] = ()
        """What each rank had to `tell` as the latest microbatch began."""
        self.is_released = False
        storage_behind(state).model.sink[:] = [_refuse_gradient]
        grad_listeners.add(self)

    @property
    def state(self) -> State:
        return self.gradient.state

    @state.setter
    def state(self, state: State) -> None:
        self.gradient = Gradient(state)
        self.gradient.clear()

    @property
    def is_bound(self) -> bool:
        return self._running is not None or self.state.bound_weights is not None

    def autocast(self) -> AbstractContextManager[Any]:
        storage = storage_behind(self.state)
        return autocast(storage.config.precision, storage.shard_group.device)

    # Microbatches.

    def follow_forwards(self) -> None:
        """For a loop of the user's own, which does not say where a microbatch begins."""
        if self._entries is None:
            models = [storage_behind(s).model.slots.model for s in (self.state, *self.others)]
            self._entries = Entries(models, self._before_forward)

    def stop_following(self) -> None:
        if self._entries is not None:
            self._entries.remove()
            self._entries = None

    def _before_forward(self, module: nn.Module, arguments: Arguments) -> Arguments | None:
        if self._running or self._is_busy or self.is_bound or is_in_backward():
            return None
        trains = module.training and torch.is_grad_enabled()
        if self._expects_forward or (trains and any(p.requires_grad for p in module.parameters())):
            self.begin({str(at): each for at, each in enumerate(tensors_in(arguments))})
        return self._running and catch_up(self._running[1].sites, module, arguments)

    @filtered_context
    @contextmanager
    def training(self, any_forward: bool = True) -> Iterator[None]:
        """A microbatch ends with this block. Up to backward, `any_forward` in it begins one."""
        self._expects_forward = any_forward
        try:
            with self._open:
                yield
        finally:
            self._expects_forward = False

    @filtered_context
    @contextmanager
    def microbatch(self, batch: Any) -> Iterator[None]:
        """Run forward and then `backward` in this block. Only the size of `batch` matters."""
        self.end()
        with self._open:
            self.begin(batch)
            yield

    @filtered
    def begin(self, batch: Any) -> None:
        gradient = self.gradient
        is_single = gradient.accumulator and gradient.accumulator.reducer.single
        self._is_last_known &= not (gradient.is_unused or is_single)
        if is_single or (gradient.is_hidden and thawed_leaves(storage_behind(self.state))):
            gradient.show()  # The shards have no room for a sum, or are about to be laid out anew.
        self._open.enter_context(self._microbatch(batch))

    @filtered
    def end(self) -> None:
        self._open.close()

    @contextmanager
    def _microbatch(self, batch: Any) -> Iterator[None]:
        gradient, is_last = self.gradient, self._is_last_known and self.is_last()
        accumulator, gradient.accumulator, shards = gradient.accumulator, None, None
        state, window = self.state, (accumulator is None, is_last)
        was_torn = gradient.is_torn
        gradient.is_torn |= accumulator is not None
        call = self._fitter.opened(
            *(state, "a microbatch", partial(_as_one_part, batch), self.others, {}),
            tell=self.tell(),
            window=window,
            repeats=self._repeats,
        )
        once = nullcontext() if self._repeats else self._fitter.once(state)
        with self._busy(True), once, call as inputs:
            storage, self.told = inputs.storage, inputs.offers
            accumulator = accumulator or Accumulator(storage, 1 if is_last else None)
            accumulator.buffers = storage.buffers, storage.attributes
            if is_last:
                accumulator.reducer.expect_last()
            compiler = None if inputs.is_trial else self._compiler
            with accumulator.bound(inputs, compiler, "accumulates") as bound:
                for _ in accumulator.split(inputs.split.parts, closes=is_last):
                    with accumulator.microbatch(seeded=False), self._users_turn(accumulator, bound):
                        deliver()
                        yield
            live.set_buffers(storage, *accumulator.buffers)
            if is_last:
                shards = Shards.of(accumulator, times=len(accumulator.outputs))
        gradient.is_torn = was_torn
        if shards is None:
            gradient.accumulator = accumulator
        else:
            gradient.hold(shards)

    @contextmanager
    def _users_turn(self, accumulator: Accumulator, call: Call) -> Iterator[None]:
        model, output = call.storage.model, LossOutput.of(1.0)
        model.sink[:] = [accumulator.begin(output, 1.0)]
        self._running, self._has_backward = (accumulator, call), False
        atexit.register(self._at_exit)
        try:
            with self._busy(False):
                yield
        finally:
            atexit.unregister(self._at_exit)
            model.sink[:], self._running = [_refuse_gradient], None
        if output.used and not self._has_backward and call.storage.loss_scale is not None:
            _refuse_gradient()
        output.used.update(self.gradient.zeros)

    @contextmanager
    def _busy(self, is_busy: bool) -> Iterator[None]:
        """Gradient hooks and the like are the user's code, but run inside funcshard's."""
        before, self._is_busy = self._is_busy, is_busy
        try:
            yield
        finally:
            self._is_busy = before

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        self._open.__exit__(error and type(error), error, error and error.__traceback__)

    @filtered_context
    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        """Run the backward of what this yields. The microbatch ends with it."""
        if self._running is None:  # Forward ran on the module's own parameters, or earlier.
            self.begin({})
        assert self._running is not None
        storage = self._running[1].storage
        self._expects_forward, self._has_backward = False, True
        with torch.autocast(storage.shard_group.device.type, enabled=False), self._open:
            if group := storage.model.context:
                group.meet("its backward")
            self._open.enter_context(self._taking_own_gradients(self._running[1]))
            loss = loss.float() if loss.itemsize < 4 else loss  # The scale does not fit in fp16.
            yield loss if storage.loss_scale is None else loss * storage.loss_scale.to(loss)

    @contextmanager
    def _taking_own_gradients(self, call: Call) -> Iterator[None]:
        model, names = call.storage.model, call.storage.names
        own = list(map(model.slots.own.__getitem__, names))
        shown = take_gradients(own)
        try:
            yield
        finally:
            grads = take_gradients(own, shown)
        for at, grad in grads.items():
            model.sink[0](names[at], grad.to(model.leaves[names[at]].compute))

    def repeating(self, run: Callable[[], T]) -> T:
        """Call `run`, which opens a `microbatch`.

        If that runs out of memory, a part of its gradient is in the sum already. So all
        microbatches since the last update run again.
        """
        if not has_budget(self.state):
            return run()
        storage, is_last = storage_behind(self.state), self.is_last
        draws = RandomState(storage.shard_group.device)
        if is_first := self.gradient.accumulator is None:
            absorb(storage)
            self._window, self._first_buffers = [], (storage.buffers, storage.attributes)
        self._window.append((run, draws.state_dict()))

        def attempt(is_repeat: bool) -> T:
            if not is_repeat:
                return run()
            self.gradient.accumulator, self.gradient.is_torn = None, False
            live.set_buffers(storage_behind(self.state), *self._first_buffers)
            for earlier, before in self._window:
                draws.load_state_dict(before)
                self.is_last = is_last if earlier is run else lambda: False
                result = earlier()
            return result

        self._repeats = True
        try:
            return self._fitter.repeating(self.state, attempt, is_first)
        finally:
            self._repeats, self.is_last = False, is_last

    def meet(self) -> None:
        """Call this before a collective. Ranks that took other paths may need this one first."""
        storages = [storage_behind(each) for each in (self.state, *self.others)]
        world = storages[0].shard_group.world
        if world.size > 1 and world.is_in_call and any(each.flat_shards for each in storages):
            if self._running:
                self._running[0].meet()
            else:
                world.coordinator.exchange()

    @contextmanager
    def unbound(self) -> Iterator[None]:
        """Between forward and backward, the module has its own parameters in this block."""
        if self._running is None:
            yield
            return
        call = self._running[1]
        call.storage.full_weights.wait()
        kind = call.storage.shard_group.device.type
        with call.weights[0].binding.suspended(), torch.autocast(kind, enabled=False):
            yield

    # The gradient.

    def before_grad_access(self, param: Tensor, frame: FrameType) -> None:
        is_step = frame.f_code.co_name in ("step", "_init_group")
        if self._is_busy or not (is_step or self._running or self.gradient.is_hidden):
            return
        storage, link = storage_behind(self.state), link_of(param)
        if link is None or link.leaves is not storage.leaves:
            return
        if is_step and isinstance(frame.f_locals.get("self"), Optimizer):
            raise RuntimeError(
                f"An optimizer that the trainer does not know is about to update {link.name}. Step "
                "the one that `accelerator.prepare` or `self.optimizers()` returns."
            )
        if link.name not in storage.group_of:
            return
        # Moving a module, compiling it and copying it look at the gradient, and need none.
        reader = frame.f_globals.get("__name__", "")
        if reader.startswith(("funcshard.", "torch._")) or frame.f_code.co_name == "_apply":
            return
        if is_in_backward():
            return
        if self._running and (len(outputs := self._running[0].outputs) > 1 or outputs[0].used):
            self.end()
        with self._busy(True), torch.inference_mode(False):
            self.gradient.before_access(link.name, frame)

    def clip(self, params: Iterable[Tensor] | Tensor, limit: float, order: float = 2) -> Tensor:
        self.end()
        with self._busy(True):
            return self.gradient.clip(
                [params] if isinstance(params, Tensor) else params, limit, order
            )

    def show_gradient(self) -> None:
        self.end()
        with self._busy(True):
            self.gradient.show()

    def step(self, optimizer: Optimizer) -> Metrics:
        self.end()
        self._window = []
        with self._busy(True):
            return self.gradient.step(optimizer)

    # Evaluation.

    @filtered
    def predict(self, run: Callable[[], T], batch: Any) -> T:
        """Call `run` while `evaluating`, and again if it runs out of memory."""

        def attempt(is_repeat: bool) -> T:
            split, window = partial(_as_one_part, batch), (self.gradient.accumulator is None, True)
            call = self._evaluator.opened(self.state, "a prediction", split, (), {}, window=window)
            with call as inputs, self.evaluating(), inputs.guard():
                return run()

        if has_budget(self.state) and not self.is_bound:
            return self._evaluator.repeating(self.state, attempt)
        with self.evaluating():
            return run()

    @filtered_context
    @contextmanager
    def evaluating(self, keep_after: int = 1) -> Iterator[None]:
        """The weights as a step has them. Unlike `fs.bind`, it keeps modes and buffer writes."""
        is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        states = [each for each in (self.state, *self.others) if not each.bound_weights]
        # Writes are noticed by version counters, which inference tensors lack.
        with torch.inference_mode(False), ExitStack() as stack:
            bound = []
            for state in () if self._running else states:
                weights = stack.enter_context(
                    bound_for_the_user(state, "params", "looks trainable", keep_after)
                )
                stack.enter_context(weights.microbatch())
                bound.append(weights)
            storage_of(self.state)  # It waits for weights that are on their way.
            cast = self.autocast()
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad), cast:
                yield
            stack.close()
            for weights in bound:
                live.set_buffers(weights.storage, *weights.new_buffers, may_differ=True)

    @filtered_context
    @contextmanager
    def bind(self, weights: str) -> Iterator[Any]:
        """`fs.bind`, for a hook that may run in inference mode."""
        is_inference = torch.is_inference_mode_enabled()
        with (
            torch.inference_mode(False),
            bound_for_the_user(self.state, weights, "looks trainable") as bound,
            bound.evaluating(),
            self.autocast(),
            torch.inference_mode(is_inference),
            torch.no_grad(),
        ):
            yield bound.storage.model.slots.model

    # Giving the module back.

    def follow_module(self) -> None:
        """Give the state what the user has done to the module since its `release`."""
        if self.is_released:
            with opened(self.state, "following the module") as storage:
                take_weights_of_module(storage)

    def resume(self) -> None:
        """Have the module show the state again, with the user's edits. All ranks must call this."""
        self.follow_module()
        with opened(self.state, "showing the state") as storage, storage.coordinator.lockstep():
            live.show(storage)
            storage.is_continued = self.is_released = False

    def release(self) -> None:
        """Make the module a plain one with the trained weights. All ranks must call this."""
        self.end()
        self.stop_following()
        self.gradient.clear()
        to_module(self.state, share_frozen=True)
        self.is_released = True


def _refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "This backward would bypass the trainer, which scales and reduces the gradient. Call "
        "`accelerator.backward(loss)` or `self.manual_backward(loss)`, and not `loss.backward()`."
    )
