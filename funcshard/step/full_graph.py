"""Forward and backward as one compiled graph: `torch.compile` of `torch.func.grad_and_value`."""

from typing import Any

import torch
from torch import Tensor

from funcshard.data.batch import to_device
from funcshard.module.awaited import note_dynamo
from funcshard.module.compiler import Compiler
from funcshard.module.graph import leaves_behind
from funcshard.module.kept import release_cached_tensors
from funcshard.module.precision import autocast
from funcshard.module.slots import Tree
from funcshard.module.tracked import InModule, class_for
from funcshard.runtime import capturing
from funcshard.runtime.interrupts import interruptible
from funcshard.step.accumulate import Sink
from funcshard.step.call import Call
from funcshard.step.grad import Forward
from funcshard.step.inputs import LossFn
from funcshard.step.loss import as_output, bare_numbers, unpack, widened
from funcshard.weighing import compiled


class FullGraph:
    def __init__(self, compiler: Compiler) -> None:
        note_dynamo()  # Or the second step's stand-ins would have it compiled again.
        self._compiled = compiler.compile(_grad_and_value, fullgraph=True)

    def __call__(self, call: Call, loss_fn: LossFn, batch: Any, examples: int) -> Forward:
        storage, slots, binding = call.storage, call.storage.model.slots, call.weights[0].binding
        device, scale = storage.shard_group.device, storage.loss_scale
        storage.full_weights.wait()  # It reads all the weights at once.
        weights = {name: binding.leaves[name] for name in binding.trainable}
        batch, paused = to_device(batch, device), frozenset(slots.paused)
        classes = {own: class_for(InModule, own) for own in set(slots.classes.values())}
        sizes = None if call.inputs.is_whole else compiled.Sizes(*call.described(batch, examples))
        try:
            with torch.enable_grad():
                arguments = call, loss_fn, weights, classes, paused, batch, scale, sizes
                with compiled.tracing():
                    grads, used, scalars, buffers, replaced = interruptible(
                        self._compiled, *arguments
                    )
        finally:
            slots.assign({name: binding.tensors[name] for name in weights})
            release_cached_tensors([each.model.slots for each in call.arguments.storages])
        storage.model.buffers.put(buffers)
        slots.assign({name: buffers[name].detach() for name in replaced})
        with capturing.reading():
            flags = used.tolist()
        grads = {name: grads[name] for name, flag in zip(grads, flags, strict=True) if flag}

        def pull_back(cotangent: Tensor, sink: Sink) -> None:
            while grads:
                sink(*grads.popitem())

        weighing = sizes and compiled.weighing_of(scalars, list(bare_numbers(scalars)))
        return scalars["loss"], as_output(scalars, weighing, examples, device), pull_back


def _grad_and_value(
    call: Call,
    loss_fn: LossFn,
    weights: Tree,
    classes: dict[type, type],
    paused: frozenset[str],
    batch: Any,
    scale: Tensor | None,
    sizes: compiled.Sizes | None,
) -> tuple:
    """Dynamo traces this. Whatever is bound inside the transform is unbound there too."""
    args, kwargs, storages = call.arguments
    own, precision = storages[0].model.slots, storages[0].config.precision
    device = storages[0].shard_group.device
    everyone = [storage.model.slots for storage in storages]
    tagged = call.weights[0].binding.tagged
    numbers, replaced = {}, []

    def forward(tracers: Tree) -> tuple[Tensor, tuple]:
        before = [slots.buffers() for slots in everyone]
        for slots, buffers in zip(everyone, before, strict=True):
            slots.assign({name: buffer.clone() for name, buffer in buffers.items()})
        # Dynamo thinks that the tracers themselves need no gradient, and would skip the backward
        # of a custom `autograd.Function` that is given one. It knows better of their views.
        for name, tracer in tracers.items():
            view = tracer.detach() if name in paused else tracer.view_as(tracer)
            # The model may test a weight's class, or read its attributes.
            weight: Tensor = view.as_subclass(classes[own.classes[name]])
            for key, value in tagged.get(name, {}).items():
                setattr(weight, key, value)
            own.assign({name: weight})
        copies = own.buffers()
        begun = None if sizes is None else compiled.begin(sizes.tensors, *sizes.size)
        with autocast(precision, device):
            scalars = unpack(loss_fn(own.model, batch, *args, **kwargs))
        if sizes is not None:
            is_bare, aux = "weight" not in scalars, list(bare_numbers(scalars).values())
            found = compiled.end(begun, is_bare, scalars["loss"], aux)
            scalars["loss"], scalars["form"], scalars["counts"] = found
        scalars["loss"] = widened(scalars["loss"])
        after = own.buffers()
        replaced.extend([name for name in after if after[name] is not copies[name]])
        own.assign(weights)
        for slots, buffers in zip(everyone, before, strict=True):
            slots.assign(buffers)

        # Only tensors may leave a transform as its results.
        numbers.update({key: v for key, v in scalars.items() if not isinstance(v, Tensor)})
        tensors = {key: v for key, v in scalars.items() if isinstance(v, Tensor)}
        used = _reached(scalars["loss"], list(tracers.values()))
        loss = scalars["loss"]
        return loss if scale is None else loss * scale.to(loss.dtype), (used, tensors, after)

    grads, (_, (used, tensors, after)) = torch.func.grad_and_value(forward, has_aux=True)(weights)
    return grads, used, {**numbers, **tensors}, after, replaced


@torch.compiler.allow_in_graph
def _reached(loss: Tensor, leaves: list[Tensor]) -> Tensor:
    """`torch.func` gives an unused leaf zeros. This runs while the graph is traced, and leaves a
    constant in it that tells them apart."""
    found = set(map(id, leaves_behind(loss)))
    return torch.tensor([id(leaf) in found for leaf in leaves], device="cpu")
