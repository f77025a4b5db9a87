"""One pass over a rank's microbatches, forward and backward, with one engine."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from funcshard.functional import autodiff
from funcshard.functional.messages import listing
from funcshard.functional.slots import Tree
from funcshard.runtime.device import on_this_stream
from funcshard.state.storage import Storage
from funcshard.step.bind import Binding
from funcshard.step.call import Call
from funcshard.step.loss import LossOutput
from funcshard.step.reduce import GradientSum
from funcshard.step.writes import forbidding_writes

logger = logging.getLogger("funcshard")

FullGraph = Callable[[Call, Any, int, Tree], tuple[LossOutput, Tree]]


class Attempt:
    """With `whole`, that takes the place of the `torch.func` engine."""

    def __init__(
        self,
        call: Call,
        binding: Binding,
        sums: GradientSum,
        engine: str,
        modules: Sequence[nn.Module],
        whole: FullGraph | None,
    ) -> None:
        self.call, self.binding, self.sums, self.modules = call, binding, sums, modules
        self.may_refuse = engine == "auto"
        self.engine = "func" if self.may_refuse else engine
        self.whole = whole if self.engine == "func" else None
        self.buffers, self.attributes = call.storage.buffers, call.storage.progress.attributes
        self.outputs: list[LossOutput] = []
        device = call.storage.config.shard_group.device
        self._begin, self._add = (on_this_stream(device, f) for f in (sums.begin, sums.add))

    def run(self, microbatches: list[tuple[Any, int]], check: bool) -> str | None:
        """Returns why `torch.func` refused on some rank, or `None`."""
        coordinator, refusal = self.sums.coordinator, None
        with coordinator.serving("reduce", self.sums.reduce):
            try:
                for number, (batch, examples) in enumerate(microbatches):
                    guard = forbidding_writes(self.binding) if check else nullcontext()
                    with self.call.microbatch(number, self.attributes) as attributes, guard:
                        loss = self._differentiate(batch, examples)
                        self.outputs[-1].loss = loss.detach()
                        self.buffers = self.call.buffers()
                    self.attributes = attributes
                    if check:
                        _check_no_bypass(self.call.storage, loss)
                    del loss
                    self.sums.flush()
            except RuntimeError as error:
                if not (self.may_refuse and coordinator.intact) or _out_of_memory(error):
                    raise
                refusal = f"{type(error).__name__}: {error}"[:1000]
            return next(filter(None, coordinator.exchange(refusal)), None)

    def _differentiate(self, batch: Any, examples: int) -> Tensor:
        if self.whole:
            output, grads = self.whole(self.call, batch, examples, self.buffers)
            autodiff.release_cached_tensors(self.modules)
            self.outputs.append(output)
            while grads and not output.weightless:
                self._sink(*grads.popitem())
            return output.loss

        def forward(weights: Tree) -> tuple[Tensor, float | None]:
            output = self.call.run(batch, examples, self.buffers, weights)
            self.outputs.append(output)
            scale = self.call.storage.progress.loss_scale or 1.0
            return output.loss, None if output.weightless else scale

        engine = autodiff.ENGINES[self.engine]
        return engine(forward, self.binding.trainable, self._sink, self.modules, self.sums.small)

    def _sink(self, name: str, grad: Tensor) -> None:
        output = self.outputs[-1]
        if not output.used:
            self._begin(output.weight)
        output.used.add(name)
        self._add(name, grad.detach().to_dense())


def _check_no_bypass(storage: Storage, loss: Tensor) -> None:
    """A reference to a parameter that was taken before the step still has the initial weights."""
    reached = {id(leaf): leaf for leaf in autodiff.leaves_behind(loss)}
    originals = storage.config.slots.originals()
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


def _out_of_memory(error: RuntimeError) -> bool:
    """The CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
