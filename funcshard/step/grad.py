"""The two ways to differentiate a microbatch, behind the signature of `torch.func.vjp`.

Each runs forward, and returns the loss, all that the loss function gave, and what runs backward.
That hands each gradient to a sink as soon as it is produced, and keeps none. A leaf that the loss
does not reach never gets there, and with reentrant checkpointing a leaf may get there twice.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from funcshard.module.bind import Binding, is_redirected
from funcshard.module.graph import leaves_behind
from funcshard.module.kept import release_cached_tensors, tensor_attributes_wrapped
from funcshard.module.slots import Tree
from funcshard.module.tracked import GRAD, unwatched
from funcshard.step.accumulate import PullBack, Sink
from funcshard.step.call import Call
from funcshard.step.inputs import LossFn
from funcshard.step.loss import LossOutput

Forward = tuple[Tensor, LossOutput, PullBack]
Vjp = Callable[[Call, LossFn, Any, int], Forward]
"""Takes a microbatch and its number of examples."""


def with_func(call: Call, loss_fn: LossFn, batch: Any, examples: int) -> Forward:
    """`torch.func` differentiates the loss as a function of the trainable tree."""
    binding, models = call.weights[0].binding, [s.model.slots for s in call.arguments.storages]
    trainable = {name: binding.leaves[name] for name in binding.trainable}
    tracers: Tree = {}
    outputs: list[LossOutput] = []

    def loss_of(*leaves: Tensor) -> Tensor:
        tracers.update(zip(trainable, leaves, strict=True))
        with tensor_attributes_wrapped(models), ExitStack() as stack:
            for storage in call.arguments.storages:
                stack.enter_context(storage.model.buffers.traced())
            loss, output = call.loss(loss_fn, batch, examples, tracers)
        outputs.append(output)
        return loss

    try:
        # `torch.func.grad` would keep the graph of backward too, which doubles the peak memory.
        loss, vjp = torch.func.vjp(loss_of, *trainable.values())[:2]
    except RuntimeError as error:
        if not str(error).startswith(("Cannot access storage", "Cannot access data pointer")):
            raise
        raise RuntimeError(
            f"{error}. `.numpy()`, `torch.save` and the like need a tensor's memory, which "
            'torch.func hides inside a step, and autodiff="autograd" does not.'
        ) from error
    finally:
        release_cached_tensors(models)
    if loss.requires_grad and any(map(is_redirected, leaves_behind(loss))):
        raise RuntimeError(
            "torch.func cannot follow a parameter that was kept from before the step."
        )
    return loss, outputs[0], partial(_pull_back_with_func, vjp, binding, tracers)


def _pull_back_with_func(
    vjp: Callable[..., Any], binding: Binding, tracers: Tree, cotangent: Tensor, sink: Sink
) -> None:
    def divert(name: str, stand_in: Tensor, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        sink(name, grad)
        # A hook must keep the layout, and a sparse gradient is small.
        return stand_in if grad.layout == torch.strided else grad

    # Hooks go on after forward, so that a gradient penalty inside it does not fire them.
    binding.settle()
    for name, tracer in tracers.items():
        if tracer.requires_grad:
            # `vjp` collects what the hooks return, so they return a tensor without memory. Made
            # during backward, it would split the holes that freed gradients leave.
            stand_in = binding.leaves[name].new_empty(()).expand(tracer.shape)
            tracer.register_hook(partial(divert, name, stand_in))
        else:  # `vjp` wants them all, and then finds these unused.
            tracer.requires_grad = True
    vjp(cotangent, retain_graph=False, create_graph=False)


def with_autograd(call: Call, loss_fn: LossFn, batch: Any, examples: int) -> Forward:
    """`.backward()` accepts code that `torch.func` refuses."""
    with torch.enable_grad():
        loss, output = call.loss(loss_fn, batch, examples)
    return loss, output, partial(pull_back_with_autograd, call, loss)


def pull_back_with_autograd(call: Call, loss: Tensor, cotangent: Tensor, sink: Sink) -> None:
    if not loss.requires_grad:
        return
    binding, own = call.weights[0].binding, call.storage.model.slots.own
    bound, kept = (
        list(map(each.__getitem__, binding.trainable)) for each in (binding.tensors, own)
    )
    earlier = take_gradients(kept)
    try:
        binding.sink[:] = [sink]
        torch.autograd.backward(loss, cotangent)
    finally:
        binding.sink.clear()
        # An `autograd.Function` takes a kept parameter as it is, and not what it stands for.
        grads = [*take_gradients(bound).items(), *take_gradients(kept, earlier).items()]
    while grads:
        at, grad = grads.pop()
        name = binding.trainable[at]
        sink(name, grad.to(binding.leaves[name].dtype))


def take_gradients(leaves: list[Tensor], instead: Mapping[int, Tensor] = {}) -> dict[int, Tensor]:
    """By their places among `leaves`, which get those `instead`, or none."""
    with unwatched():
        grads = {at: grad for at, grad in enumerate(map(GRAD.__get__, leaves)) if grad is not None}
        for at in {*grads, *instead}:
            GRAD.__set__(leaves[at], instead.get(at))
    return grads
