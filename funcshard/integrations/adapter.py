"""What all trainers share: forward, backward and the optimizer's step, each where theirs has it.

The gradient is DDP's: the sum over microbatches, and the mean over ranks.
"""

import dataclasses
import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from funcshard.checkpoint.export import full_leaf
from funcshard.checkpoint.load import load
from funcshard.checkpoint.local import trained_shards
from funcshard.checkpoint.manifest import average_tree
from funcshard.checkpoint.to_module import to_module
from funcshard.data.batch import Split
from funcshard.module.compiler import Compiler, RegionalCompiler
from funcshard.module.precision import autocast
from funcshard.module.tracked import unwatched
from funcshard.ops import foreach
from funcshard.runtime.interrupts import deliver
from funcshard.runtime.tracebacks import filtered, filtered_context
from funcshard.state import live
from funcshard.state.edits import local_memory
from funcshard.state.state import (
    State,
    opened,
    set_trainable,
    storage_behind,
    storage_of,
    thawed_leaves,
)
from funcshard.state.take_up import absorb, take_weights_of_module
from funcshard.step.accumulate import Accumulator
from funcshard.step.call import Call
from funcshard.step.evaluate import bound_for_the_user
from funcshard.step.grad import pull_back_with_autograd
from funcshard.step.halves import apply_gradients, gradient_tree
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
    """A trainer's module and optimizer, on a state.

    Args:
        others: The states of frozen models that forward also runs, such as a reference model.
    """

    def __init__(self, state: State, others: Sequence[State] = (), compile: bool = False) -> None:
        self._state, self.others = state, tuple(others)
        opener = Opener(training_step, lambda storages: check_can_step(storages[0]))
        self._fitter = Fitter(opener, None, compile)
        self._evaluator = Fitter(Opener(training_step, lambda _: None, trains=False), None)
        self._window: list[tuple[Callable[[], Any], dict[str, Any]]] = []
        """With a budget, the microbatches in the accumulator, each with its random state."""
        self._compiler = RegionalCompiler(Compiler()) if compile else None
        self._accumulator: Accumulator | None = None
        self._call: Call | None = None
        self.is_released = False
        self._norms: list[Tensor] = []
        """Of the gradients that have been put into `param.grad` since the last step."""

    @property
    def state(self) -> State:
        """The newest, also if Ctrl-C came between a step and the assignment of its result."""
        self._state = self._state.latest()
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state, self._accumulator = state, None

    @property
    def is_bound(self) -> bool:
        return self._call is not None or self.state.bound_weights is not None

    def repeating(self, run: Callable[[], T]) -> T:
        """Call `run`, which opens a `microbatch`.

        If that runs out of memory, a part of its gradient is in the sum already. So all
        microbatches since the last update run again.
        """
        if not has_budget(self.state):
            return run()
        storage = storage_behind(self.state)
        draws = RandomState(storage.shard_group.device)
        if is_first := self._accumulator is None:
            absorb(storage)
            self._window, self._first_buffers = [], (storage.buffers, storage.attributes)
        self._window.append((run, draws.state_dict()))

        def attempt(is_repeat: bool) -> T:
            if not is_repeat:
                return run()
            self._accumulator = None
            live.set_buffers(storage_behind(self.state), *self._first_buffers)
            for earlier, before in self._window:
                draws.load_state_dict(before)
                result = earlier()
            return result

        return self._fitter.repeating(self.state, attempt, is_first)

    @filtered
    def predict(self, run: Callable[[], T], batch: Any) -> T:
        """Call `run` while `evaluating`, and again if it runs out of memory."""

        def attempt(is_repeat: bool) -> T:
            split, window = partial(_as_one_part, batch), (self._accumulator is None, True)
            call = self._evaluator.opened(self.state, "a prediction", split, (), {}, window=window)
            with call as inputs, self.evaluating(), inputs.guard():
                return run()

        if has_budget(self.state) and not self.is_bound:
            return self._evaluator.repeating(self.state, attempt)
        with self.evaluating():
            return run()

    @filtered_context
    @contextmanager
    def microbatch(self, batch: Any, *, is_last: bool, tell: Any = None) -> Iterator[Sequence[Any]]:
        """Run forward and then `backward` in this block, inside `repeating`.

        It yields what each rank has to `tell`. Only the size of `batch` matters.
        """
        if self._accumulator is not None and thawed_leaves(self._accumulator.storage):
            self.expose_gradients()  # The shards are about to be laid out anew.
        accumulator, self._accumulator = self._accumulator, None
        arguments = (
            self.state,
            "a microbatch",
            partial(_as_one_part, batch),
            self.others,
            dict[str, Any](),
        )
        window = accumulator is None, is_last
        with self._fitter.opened(*arguments, tell=tell, window=window) as inputs:
            storage = inputs.storage
            accumulator = accumulator or Accumulator(storage, 1 if is_last else None)
            accumulator.buffers = storage.buffers, storage.attributes
            count = len(accumulator.outputs)
            if is_last:
                accumulator.reducer.expect_last()
            with accumulator.bound(inputs, None if inputs.is_trial else self._compiler) as call:
                for _ in accumulator.split(inputs.split.parts, closes=False):
                    with accumulator.microbatch(seeded=False), self._running(accumulator, call):
                        with autocast(storage.config.precision, storage.shard_group.device):
                            deliver()
                            yield inputs.offers
                        if len(accumulator.outputs) == count:  # The trainer has skipped this batch.
                            self.backward(torch.zeros(()))
            live.set_buffers(storage, *accumulator.buffers)
        self._accumulator = accumulator

    @contextmanager
    def _running(self, accumulator: Accumulator, call: Call) -> Iterator[None]:
        self._accumulator, self._call = accumulator, call
        try:
            yield
        finally:
            self._accumulator = self._call = None

    def backward(self, loss: Tensor) -> None:
        if self._accumulator is None or self._call is None:
            raise RuntimeError("A sharded trainer runs backward only in its training step.")
        loss = loss.float() if loss.itemsize < 4 else loss  # The loss scale does not fit in fp16.
        pull_back = partial(pull_back_with_autograd, self._call, loss)
        with torch.autocast(self._call.storage.shard_group.device.type, enabled=False):
            self._accumulator.backward(loss, LossOutput.of(1.0), pull_back)

    @contextmanager
    def unbound(self) -> Iterator[None]:
        """Between forward and backward, the module has its own parameters in this block."""
        assert self._call is not None
        device = self._call.storage.shard_group.device
        self._call.storage.full_weights.wait()
        with self._call.weights[0].binding.suspended(), torch.autocast(device.type, enabled=False):
            yield

    @filtered
    def expose_gradients(self) -> None:
        """Add the sum so far to `param.grad`, for hooks. `step` then takes it from there."""
        if (accumulator := self._accumulator) is None:
            return
        self._accumulator = None
        with opened(self.state, "showing the gradients") as storage:
            accumulator.buffers = storage.buffers, storage.attributes
            reduced = accumulator.reduce(times=len(accumulator.outputs))
            grads = gradient_tree(storage, reduced, on_device=True)
            live.set_buffers(storage, *reduced.buffers)
        self._norms.append(reduced.totals.grad_norm)
        own, sums = storage.model.slots.own, []
        with unwatched():
            for name, grad in grads.items():
                if (old := own[name].grad) is None:
                    dtype = own[name].dtype
                    own[name].grad = grad if grad.dtype == dtype else grad.to(dtype)
                elif type(old) is type(grad):
                    sums.append((local_memory(old), local_memory(grad)))
                else:
                    own[name].grad = (grad + old).to(old.dtype)
        foreach.add_(sums)

    @filtered
    def step(self, clip_norm: float | None) -> Metrics:
        self._window = []
        if self._accumulator is not None and not self._norms:
            accumulator, self._accumulator = self._accumulator, None
            with opened(self.state, "an optimizer's step") as storage:
                accumulator.buffers = storage.buffers, storage.attributes
                return accumulator.step(clip_norm, times=len(accumulator.outputs))
        self.expose_gradients()
        storage, norms, self._norms = storage_of(self.state), self._norms, []
        with unwatched():
            own = ((name, storage.model.slots.own[name].grad) for name in storage.names)
            grads = {name: grad for name, grad in own if grad is not None}
        if grads and norms and storage.loss_scale is not None:
            # A clamp may have hidden an overflow, so a norm that is not finite spoils them again.
            local_memory(next(iter(grads.values()))).add_(torch.stack(norms).sum() * 0)
        return apply_gradients(self.state, grads, clip_norm=clip_norm)[1]

    @filtered_context
    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The weights as a step has them. Unlike `fs.bind`, it keeps modes and buffer writes."""
        is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        states = [each for each in (self.state, *self.others) if not each.bound_weights]
        # Writes are noticed by version counters, which inference tensors lack.
        with torch.inference_mode(False), ExitStack() as stack:
            bound = []
            for state in () if self._call else states:
                weights = stack.enter_context(
                    bound_for_the_user(state, "params", "looks trainable")
                )
                stack.enter_context(weights.microbatch())
                bound.append(weights)
            storage = storage_of(self.state)
            cast = autocast(storage.config.precision, storage.shard_group.device)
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
            autocast(bound.storage.config.precision, bound.storage.shard_group.device),
            torch.inference_mode(is_inference),
            torch.no_grad(),
        ):
            yield bound.storage.model.slots.model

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
        self._accumulator = None
        with unwatched():
            for own in storage_of(self.state).model.slots.own.values() if self._norms else ():
                own.grad = None
        to_module(self.state, share_frozen=True)
        self.is_released = True

    def scaler(self) -> dict[str, Any]:
        """The loss scale, under the keys of `GradScaler.state_dict`."""
        progress = storage_of(self.state).resolve().progress
        scale = {"scale": progress.loss_scale, "_growth_tracker": progress.streak}
        return {} if progress.loss_scale is None else scale

    def averages(self) -> dict[str, Any]:
        """For a stock trainer's file. All ranks must call this, and rank 0 gets the tensors."""
        with opened(self.state, "gathering the averages") as storage:
            tensors = {}
            for average in storage.config.averages:
                for name, leaf in storage.average(average).items():
                    full = full_leaf(storage, leaf)
                    if storage.shard_group.world.rank == 0:
                        tensors[f"{average_tree(average)}/{name}"] = full.to("cpu", copy=True)
            return {"updates": storage.resolve().progress.updates, "tensors": tensors}

    def take_over(
        self, step: int, scaler: Mapping[str, Any], averages: Mapping[str, Any] | None = None
    ) -> None:
        """Call this on all ranks once stock code has loaded the module and the optimizer.

        The other arguments are what the methods of those names gave. An average that is not among
        them starts from the loaded weights.
        """
        saved = averages or {"updates": step, "tensors": {}}
        with opened(self.state, "taking over a run") as storage:
            shards, trees = trained_shards(storage), map(average_tree, storage.config.averages)
            for tree, name in product(trees, storage.names):
                entry, first, rows = shards[f"{tree}/{name}"]
                if (full := saved["tensors"].get(f"{tree}/{name}")) is None:
                    rows.copy_(shards[f"trainable/{name}"].tensor)
                else:
                    full = full.view(entry.shape)
                    rows.copy_(full[first : first + len(rows)] if full.ndim else full)
            progress = storage.resolve().progress
            progress = dataclasses.replace(progress, step=step, updates=saved["updates"])
            if "scale" in scaler and progress.loss_scale is not None:
                scale, streak = scaler["scale"], scaler["_growth_tracker"]
                progress = dataclasses.replace(progress, loss_scale=scale, streak=streak)
            with storage.coordinator.lockstep():
                storage.advance(progress, storage.buffers)
                live.show(storage)


def may_shard_weights(options: Mapping[str, Any]) -> bool:
    """Given those of `fs.init`. Such a model may fit on no device, and forward needs all ranks."""
    is_open = options.get("memory") is not None and options.get("shard") is None
    return is_open or options.get("shard") == "params" or options.get("offload") == "weights"


def load_parts(path: str | Path, like: Mapping[str, Any], optimizer: bool = True) -> State:
    """The state among `like`, which comes first. As in stock trainers, the module's flags say what
    trains, and not the checkpoint."""

    def applies(record: logging.LogRecord) -> bool:
        return "decides what trains" not in record.getMessage()

    name, state = next(iter(like.items()))
    trainable = set(state.trainable)
    (logger := logging.getLogger("funcshard")).addFilter(applies)
    try:
        state = load(path, like=like, donate=True, optimizer=optimizer)[name]
    finally:
        logger.removeFilter(applies)
    if optimizer and state.trainable.keys() != trainable:
        state = set_trainable(state, lambda leaf, _: leaf in trainable)
    return state


class RandomState:
    """The global generators, as a part of a checkpoint. Each rank has its own."""

    def __init__(self, device: torch.device) -> None:
        self._gpus = [device] if device.type == "cuda" else []

    def state_dict(self) -> dict[str, Any]:
        gpus = [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        on_host = {"python": random.getstate(), "numpy": np.random.get_state()}
        return on_host | {"torch": torch.get_rng_state(), "gpus": gpus}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        torch.set_rng_state(saved["torch"])
        for gpu, generator in zip(self._gpus, saved["gpus"], strict=False):
            torch.cuda.set_rng_state(generator, gpu)
