"""Forward and backward over a rank's microbatches, with one engine."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from funcshard.functional import autodiff
from funcshard.functional.messages import listing
from funcshard.functional.slots import Tree
from funcshard.runtime.device import on_this_stream
from funcshard.state.storage import Storage
from funcshard.step.bind import forbidding_writes
from funcshard.step.call import Call
from funcshard.step.loss import LossOutput
from funcshard.step.reduce import Reducer

logger = logging.getLogger("funcshard")

FullGraph = Callable[[Call, Any, int, Tree], tuple[LossOutput, Tree]]


class Backward:
    """Hands each gradient to the `reducer` as it is produced, and keeps the other results.

    A `full_graph` takes the place of the engine.
    """

    def __init__(
        self,
        storage: Storage,
        reducer: Reducer,
        engine: str,
        modules: Sequence[nn.Module],
        full_graph: FullGraph | None,
    ) -> None:
        self.reducer, self.engine = reducer, engine
        self.outputs: list[LossOutput] = []
        self.buffers, self.attributes = storage.buffers, storage.attributes
        self._modules, self._full_graph = modules, full_graph
        self._add = on_this_stream(storage.shard_group.device, reducer.add)

    def run(self, call: Call, microbatches: list[tuple[Any, int]], check: bool) -> None:
        for number, (batch, examples) in enumerate(microbatches):
            guard = forbidding_writes(call.weights[0]) if check else nullcontext()
            with call.microbatch(number, self.attributes) as attributes, guard:
                loss = self._differentiate(call, batch, examples)
                self.buffers = call.buffers()
            self.attributes = attributes
            if check and loss is not None:
                _check_no_bypass(call.storage, loss)
            del loss
            self.reducer.flush()

    def _differentiate(self, call: Call, batch: Any, examples: int) -> Tensor | None:
        if self._full_graph:
            output, grads = self._full_graph(call, batch, examples, self.buffers)
            autodiff.release_cached_tensors(self._modules)
            self._begin(output)
            while grads and not output.weightless:
                self._sink(*grads.popitem())
            return None

        def forward(weights: Tree) -> tuple[Tensor, bool]:
            loss, output = call.run(batch, examples, self.buffers, weights)
            self._begin(output)
            return loss, not output.weightless

        engine, leaves = autodiff.ENGINES[self.engine], call.weights[0].trainable
        options = autodiff.Options(call.storage.loss_scale, self._modules, self.reducer.streams)
        return engine(forward, leaves, self._sink, options)

    def _begin(self, output: LossOutput) -> None:
        self.outputs.append(output)
        self.reducer.begin(output.weight)

    def _sink(self, name: str, grad: Tensor) -> None:
        self.outputs[-1].used.add(name)
        self._add(name, grad)


def _check_no_bypass(storage: Storage, loss: Tensor) -> None:
    """A reference to a parameter that was taken before the step still has the initial weights."""
    reached = {id(leaf): leaf for leaf in autodiff.leaves_behind(loss)}
    originals = storage.model.slots.originals()
    own = [name for name, param in originals.items() if reached.pop(id(param), None) is param]
    if foreign := [tuple(p.shape) for p in reached.values() if type(p) is nn.Parameter]:
        logger.warning(
            "The loss uses parameters that are in no State and will not train, of the shapes %s. "
            "Add them to the model before fs.init, or call requires_grad_(False) on them.",
            listing(foreign, 3),
        )
    if stale := [name for name in own if name in storage.group_of]:
        raise ValueError(
            f"The loss uses the module's own copy of {listing(stale)}, which does not train. "
            "Something holds the parameter from before the step, such as a list or a closure. "
            "Read it from the `model` that the loss function is given, as in `model.layer.weight`."
        )
