"""One call that runs the user's code: its modules, with the tensors of their states bound in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from funcshard.context.sites import Site, splitting
from funcshard.data.batch import NoExamples, tensors_of, to_device
from funcshard.module.compiler import RegionalCompiler
from funcshard.module.lean import leaning
from funcshard.module.precision import autocast
from funcshard.module.remat import ending_checkpoints, recomputing
from funcshard.module.slots import Tree, patched_forward
from funcshard.runtime import stages
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.randomness import seeded
from funcshard.state.storage import Storage
from funcshard.step.inputs import Arguments, Inputs, LossFn
from funcshard.step.loss import LossOutput, as_output, bare_numbers, unpack, widened
from funcshard.step.weights import Buffers, Role, Weights, bound
from funcshard.weighing.tracer import Tracer
from funcshard.weighing.weigh import Size, weigh


@dataclass(frozen=True)
class Call:
    inputs: Inputs
    weights: list[Weights]
    """Those of the call's own state, and then of the states among its arguments."""
    compiler: RegionalCompiler | None
    """If there is one, it compiles the blocks, or the loss function if there are none."""
    sites: list[Site]
    """Where the models split their sequences, and join them."""

    @property
    def arguments(self) -> Arguments:
        return self.inputs.arguments

    @property
    def storage(self) -> Storage:
        return self.arguments.storages[0]

    @contextmanager
    def microbatch(self, draws: tuple[int, int] | None, buffers: Buffers | None) -> Iterator[None]:
        """The scope of one forward and backward.

        Its random `draws` are told by its number and a salt, or else are torch's own.
        """
        stages.begin("forward")
        storage, (own, *others) = self.storage, self.weights
        with ExitStack() as stack:
            if draws is not None:
                group = storage.shard_group.world.rank // storage.config.context_parallel
                key = storage.seed, storage.step, group, *draws
                stack.enter_context(seeded(storage.shard_group.device, *key))
            for other in others:
                stack.enter_context(other.microbatch())
            stack.enter_context(own.microbatch(buffers))
            stack.enter_context(own.arriving(one_by_one=self.compiler is None))
            stack.enter_context(ending_checkpoints())
            yield

    def loss(
        self, loss_fn: LossFn, batch: Any, examples: int, trainable: Tree | None = None
    ) -> tuple[Tensor, LossOutput]:
        """The loss to differentiate, and all that the loss function returned.

        It is a pure function of `trainable`, if that is given.
        """
        (args, kwargs, storages), storage = self.arguments, self.storage
        model, device = storage.model, storage.shard_group.device
        if trainable is not None:
            self.weights[0].binding.trace(trainable)
        batch, before = to_device(batch, device), self.count_collectives()
        tracer = None
        if not self.inputs.is_whole:
            tensors, size = self.described(batch, examples)
            tracer = Tracer(tensors, size.rows, is_guess=bool(size.doubt))
        if self.compiler and not (tracer or model.compiled or any(s.flat_shards for s in storages)):
            loss_fn = partial(self.compiler.call, self, loss_fn)
        with autocast(storage.config.precision, device), self._watched(tracer):
            result = interruptible(loss_fn, model.slots.model, batch, *args, **kwargs)
        if group := model.context:
            group.meet("the end of its loss function")  # Another may still wait to split a model.
        scalars, weighing = unpack(result), None
        if tracer and "weight" not in scalars:
            communicated = self.count_collectives() != before
            loss, aux = scalars["loss"], bare_numbers(scalars)
            scalars["loss"], weighing = weigh(tracer, loss, aux, size, communicated)
        loss = widened(scalars["loss"])
        output = as_output(scalars, weighing, examples, device)
        return loss, output.shared(group.index, group.size) if group else output

    def described(self, batch: Any, examples: int) -> tuple[list[Tensor] | None, Size]:
        """A microbatch's tensors, unless it has no examples, and what is known of their number."""
        size = Size(int(examples), self.inputs.examples, getattr(examples, "doubt", ""))
        return None if isinstance(examples, NoExamples) else tensors_of(batch), size

    def count_collectives(self) -> object:
        """Those of the user's own."""
        channel = self.storage.shard_group.world.channel
        return channel and channel.collectives()

    @contextmanager
    def _watched(self, tracer: Tracer | None) -> Iterator[None]:
        if tracer is None:
            yield
            return
        with ExitStack() as stack:
            for model in dict.fromkeys(each.model for each in self.arguments.storages):
                modules = model.compiled_apart if self.compiler else model.spared.modules()
                wrap = partial(model.spared.forward, is_compiled=bool(self.compiler))
                stack.enter_context(patched_forward(modules, wrap))
            stack.enter_context(tracer)
            yield


@contextmanager
def calling(
    inputs: Inputs,
    weights: str = "params",
    *,
    role: Role = "reads",
    compiler: RegionalCompiler | None = None,
) -> Iterator[Call]:
    """The other states always give their live weights. The block must end with a meeting."""
    storage, *others = storages = inputs.arguments.storages
    with ExitStack() as stack:
        theirs = [stack.enter_context(bound(other, meet=False)) for other in others]
        own = stack.enter_context(bound(storage, weights, role=role, meet=False))
        for each in storages:
            if compiler:
                _check_can_compile(each)
                blocks = each.model.compiled if inputs.is_whole else each.model.compiled_apart
                stack.enter_context(compiler.compiling(blocks, bool(each.flat_shards)))
            chosen = inputs.recomputed if each is storage else ()
            if recomputed := [*each.model.recomputed, *each.model.dequantising, *chosen]:
                stack.enter_context(recomputing(recomputed))
            if inputs.is_lean and each is storage:
                stack.enter_context(
                    leaning([*each.model.recomputed, *chosen], each.config.has_host)
                )
        sites: list[Site] = []
        if group := storage.model.context:
            group.is_lean = inputs.is_lean
            alike = (each for each in storages if each.config.context_parallel == group.size)
            plans = [plan for each in alike for plan in each.model.plans]
            sites = stack.enter_context(splitting(plans, group))
        yield Call(inputs, [own, *theirs], compiler, sites)


def _check_can_compile(storage: Storage) -> None:
    if storage.model.slots.quantised and storage.config.shards_weights:
        raise ValueError(
            "compile=True would keep quantised weights gathered until backward, which undoes "
            "shard='params'. Use compile=False, or shard='grads' with offload=False."
        )
