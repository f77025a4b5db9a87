"""Forward and backward of one microbatch after another, and what they leave behind."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from funcshard.module import autodiff
from funcshard.module.kept import release_cached_tensors
from funcshard.module.slots import Tree
from funcshard.module.stale import stale_error
from funcshard.runtime import capturing, stages
from funcshard.runtime.device import on_this_stream
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage
from funcshard.step.call import Call
from funcshard.step.effects import Effects
from funcshard.step.inputs import Inputs
from funcshard.step.loss import LossOutput, Scalar
from funcshard.step.reduce import Reducer
from funcshard.step.weightless import unspoiled

logger = logging.getLogger("funcshard")

FullGraph = Callable[[Call, Any, int, Tree], tuple[LossOutput, Tree]]


class Backward:
    """Hands each gradient to the `reducer` as it is produced, and keeps the other results.

    A `full_graph` takes the place of the engine.
    """

    def __init__(
        self, inputs: Inputs, reducer: Reducer, engine: str, full_graph: FullGraph | None
    ) -> None:
        storage, models = inputs.storage, [each.model.slots for each in inputs.arguments.storages]
        self.reducer, self.engine = reducer, engine
        self.outputs: list[LossOutput] = []
        self.effects, self.schedule = Effects({}, {}), ""
        self.columns: Sequence[list[Any]] = ()
        self.all_buffers: Sequence[list[Any]] = ()
        """What each rank has announced of its buffers."""
        self._channel, self._usual_weight = storage.shard_group.world.channel, inputs.most_examples
        self.buffers = self._new_buffers = storage.buffers, storage.attributes
        self._refused: tuple[LossOutput, str] | None = None
        """The first try at this microbatch and why it ended, if some of its gradients count."""
        self._models, self._full_graph = models, full_graph
        self._add = on_this_stream(storage.shard_group.device, reducer.add)

    def run(self, call: Call, batch: Any, examples: int, check: bool) -> None:
        """Forward and backward of the next microbatch. Then `accept` it, or repeat it."""
        if self._full_graph:  # It reads all the weights at once.
            call.storage.full_weights.wait()
        if self.engine == "func" and call.compiler:
            call = replace(call, compiler=None)
        with call.microbatch(len(self.outputs), self.buffers[1]) as attributes:
            loss = self._differentiate(call, batch, examples, self.buffers[0])
            self._new_buffers = call.buffers(), attributes
        if check and loss is not None:
            _check_no_bypass(call.storage, loss)

    def accept(self) -> None:
        stages.begin("reduce")
        self.reducer.flush()
        buffers, attributes = self._new_buffers
        if buffers and not self.reducer.single:  # Alone, a weight of 0 skips the whole step.
            buffers = unspoiled(self.buffers[0], buffers, self.outputs[-1].weight)
        self.buffers, self._refused = (buffers, attributes), None

    def repeat_with_autograd(self, number: int, refusal: str) -> None:
        """Undo what microbatch `number` did, but for gradients that have been reduced already."""
        self.engine, self._full_graph = "autograd", None
        if len(self.outputs) > number:
            output = self.outputs.pop()
            if not self.reducer.retract():
                self._refused = output, refusal

    def _differentiate(self, call: Call, batch: Any, examples: int, buffers: Tree) -> Tensor | None:
        if self._full_graph:
            output, grads = self._full_graph(call, batch, examples, buffers)
            release_cached_tensors(self._models)
            self._begin(output, output.weight)
            while grads and not output.weightless:
                self._sink(*grads.popitem())
            return None

        def forward(weights: Tree) -> tuple[Tensor, bool]:
            before = self._channel and self._channel.collectives()
            loss, output = call.run(batch, examples, buffers, weights)
            communicated = before and self._channel and self._channel.collectives() != before
            if not (communicated and autodiff.may_communicate(loss)):
                self._begin(output, output.weight)
                return loss, not output.weightless
            # Gradient that crosses to another rank must take this rank's weight with it. Divided
            # by the usual weight, it stays within the range of fp16.
            call.storage.coordinator.note(self._usual_weight)
            self._begin(output, float(self._usual_weight))
            return loss * (output.weight / self._usual_weight), True

        engine, leaves = autodiff.ENGINES[self.engine], call.weights[0].trainable
        options = autodiff.Options(call.storage.loss_scale, self._models, self.reducer.overlaps)
        return engine(forward, leaves, self._sink, options)

    def _begin(self, output: LossOutput, weight: Scalar) -> None:
        stages.begin("backward")
        self.outputs.append(output)
        if self._refused is None:
            self.reducer.begin(weight)
        else:
            _check_same_loss(output, *self._refused)

    def _sink(self, name: str, grad: Tensor) -> None:
        self.outputs[-1].used.add(name)
        if self._refused is None or name not in self._refused[0].used:
            self._add(name, grad)


def _check_same_loss(second: LossOutput, first: LossOutput, refusal: str) -> None:
    """Some leaves have the gradient of the first try, and the rest get that of the second."""
    pairs = (first.loss, second.loss), (first.weight, second.weight)
    with capturing.reading():
        same = all(np.isclose(float(a), float(b), rtol=1e-3, equal_nan=True) for a, b in pairs)
    if not same:
        raise RuntimeError(
            "torch.func refused this step half-way through backward, and the loss function gave "
            f'another loss when it was repeated. Pass autodiff="autograd". The refusal: {refusal}'
        )


def _check_no_bypass(storage: Storage, loss: Tensor) -> None:
    """Finds what `OwnCopies` cannot: a tensor computed from a parameter before the step."""
    reached = {id(leaf): leaf for leaf in autodiff.leaves_behind(loss)}
    originals = storage.model.slots.originals.items()
    own = [name for name, param in originals if reached.pop(id(param()), None) is not None]
    if foreign := [tuple(p.shape) for p in reached.values() if type(p) is nn.Parameter]:
        logger.warning(
            "The loss uses parameters that are in no State and will not train, of the shapes %s. "
            "Add them to the model before fs.init, or call requires_grad_(False) on them.",
            listing(foreign, 3),
        )
    if stale := [name for name in own if name in storage.group_of]:
        raise stale_error(listing(stale))
