"""One call of a loss function: the user's modules with the tensors of their states bound in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from funcshard.data.batch import to_device
from funcshard.module.attributes import bound
from funcshard.module.compiler import RegionalCompiler
from funcshard.module.lazy import Lazy
from funcshard.module.modes import with_fused_attention
from funcshard.module.precision import autocast
from funcshard.module.remat import ending_checkpoints, recomputing
from funcshard.module.slots import Attributes, Tree
from funcshard.runtime import stages
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.messages import listing
from funcshard.runtime.randomness import seeded
from funcshard.state.storage import Storage
from funcshard.step.bind import Weights, unsharded
from funcshard.step.inputs import Arguments, LossFn
from funcshard.step.loss import LossOutput, as_output, unpack


@dataclass(frozen=True)
class Call:
    """`loss_fn` with its further arguments, and the weights of all its states."""

    loss_fn: LossFn
    arguments: Arguments
    weights: list[Weights]
    compiler: RegionalCompiler | None
    """If there is one, it compiles the blocks, or the loss function if there are none."""

    @property
    def storage(self) -> Storage:
        return self.arguments.storages[0]

    @contextmanager
    def microbatch(
        self, number: int, attributes: Attributes, salt: int = 0
    ) -> Iterator[Attributes]:
        """The scope of one forward and backward. What `run` binds stays bound until it ends.

        `salt` sets the random draws of an evaluation apart from those of the step.
        """
        stages.begin("forward")
        storage, (own, *others) = self.storage, self.weights
        key = storage.seed, storage.step, storage.shard_group.world.rank, number, salt
        with ExitStack() as stack:
            stack.enter_context(seeded(storage.shard_group.device, *key))
            for each in self.arguments.storages:
                if self.compiler:
                    _check_can_compile(each)
                    sharded = bool(each.flat_shards)
                    stack.enter_context(self.compiler.compiling(each.model.compiled, sharded))
                stack.enter_context(each.model.own_copies.unreadable(each.group_of))
                stack.enter_context(recomputing(each.model.recomputed + each.model.dequantising))
                if each.model.fused_attention and not own.in_eval_mode:
                    stack.enter_context(with_fused_attention(each.model.fused_attention))
            stack.enter_context(own.arriving(one_by_one=self.compiler is None))
            for other in others:
                slots = other.storage.model.slots
                stack.enter_context(bound(slots, other.storage.attributes, other.attributes))
            trains = not own.in_eval_mode
            with bound(storage.model.slots, attributes, own.attributes, trains) as new_attributes:
                yield new_attributes
                for weights in self.weights:
                    weights.settle(trains and weights is own)

    def prepare(self, batch: Any, buffers: Tree, trainable: Tree | None = None) -> Any:
        """Bind all the states. Returns the batch on their device."""
        own, *others = self.weights
        for other in others:
            other.bind(other.buffers)
        own.bind(buffers, trainable)
        return to_device(batch, self.storage.shard_group.device)

    def run(
        self, batch: Any, examples: int, buffers: Tree, trainable: Tree | None = None
    ) -> tuple[Tensor, LossOutput]:
        """Returns the loss to differentiate, and all that the loss function returned."""
        (args, kwargs, storages), storage = self.arguments, self.storage
        model, device = storage.model, storage.shard_group.device
        batch, function = self.prepare(batch, buffers, trainable), self.loss_fn
        if self.compiler and not model.compiled and not any(s.flat_shards for s in storages):
            function = partial(self.compiler.call, self, function)
        with autocast(storage.config.precision, device), ending_checkpoints():
            result = interruptible(function, model.slots.model, batch, *args, **kwargs)
        if trainable:
            self.weights[0].check_no_new_hooks(trainable)
        scalars = unpack(result)
        return scalars["loss"], as_output(scalars, examples, device)

    def rewind(self, number: int) -> None:
        """Undo what a failed try at microbatch `number` wrote, before it is repeated."""
        for weights in self.weights:
            weights.log.roll_back()
            if number == 0:  # The attributes are known only as the call found them.
                weights.attributes.undo(weights.attributes.changes())

    def buffers(self) -> Tree:
        """The buffers as the microbatch left them. Call this before it ends."""
        slots = self.storage.model.slots
        buffers = {name: slots.read(name) for name in slots.buffer_names} | slots.late_buffers()
        if gone := [name for name, buffer in buffers.items() if buffer is None]:
            raise ValueError(
                f"The model set the buffers {listing(gone)} to None, but a state's buffers must "
                "stay tensors. Keep such a cache in a plain attribute."
            )
        plain = {name: b.fetch() if isinstance(b, Lazy) else b for name, b in buffers.items()}
        return {name: torch.func.debug_unwrap(buffer).detach() for name, buffer in plain.items()}


def _check_can_compile(storage: Storage) -> None:
    if storage.model.slots.quantised and storage.config.shard == "params":
        raise ValueError(
            "compile=True would keep quantised weights gathered until backward, which undoes "
            "shard='params'. Use compile=False, or shard='grads'."
        )


@contextmanager
def calling(
    loss_fn: LossFn,
    arguments: Arguments,
    weights: str = "params",
    compiler: RegionalCompiler | None = None,
) -> Iterator[Call]:
    """The other states always give their live weights. The block must end with a meeting."""
    storage, *others = arguments.storages
    with ExitStack() as stack:
        theirs = [stack.enter_context(unsharded(other, meet=False)) for other in others]
        own = stack.enter_context(unsharded(storage, weights, meet=False))
        for each in (own, *theirs):
            stack.enter_context(each.watching())
        yield Call(loss_fn, arguments, [own, *theirs], compiler)
