"""The two autodiff engines, behind one signature.

An engine calls `forward(leaves)` on differentiable aliases of the trainable leaves. `forward`
returns the loss, and whether it is worth a backward pass. Each gradient
goes to `sink(name, grad)` as soon as backward produces it and is not kept. A leaf that the loss
does not reach never goes to `sink`, and with reentrant checkpointing a leaf may go twice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from funcshard.module.kept import (
    let_kept_tensors_be_copied,
    release_cached_tensors,
    tensor_attributes_wrapped,
)
from funcshard.module.lazy import Lazy
from funcshard.module.remat import is_switched_on
from funcshard.module.slots import Slots, Tree
from funcshard.module.watched import unwatched

Forward = Callable[[Tree], tuple[Tensor, bool]]
Sink = Callable[[str, Tensor], None]
Edge = tuple[Any, int]
"""A node of an autograd graph, and the number of one of its inputs."""


class Options(NamedTuple):
    loss_scale: Tensor | None
    models: Sequence[Slots]
    """All that forward may leave a tensor in."""
    overlaps: bool
    """If not, gradients may wait until backward ends, which saves a hook for each."""

    def cotangent(self, loss: Tensor) -> Tensor:
        return torch.ones_like(loss) if self.loss_scale is None else self.loss_scale.to(loss)


def with_func(forward: Forward, leaves: Tree, sink: Sink, options: Options) -> Tensor:
    """Differentiate with `torch.func`. Returns the loss."""
    let_kept_tensors_be_copied()
    tracers: Tree = {}
    counts = False

    def traced(*tensors: Tensor) -> Tensor:
        nonlocal counts
        tracers.update(zip(leaves, tensors, strict=True))
        with tensor_attributes_wrapped(options.models):
            loss, counts = forward(tracers)
        return loss

    def divert(name: str, stand_in: Tensor, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        sink(name, grad)
        # A hook must keep the layout, and a sparse gradient is small.
        return stand_in if grad.layout == torch.strided else grad

    try:
        # `torch.func.grad` would keep the graph of backward too, which doubles the peak memory.
        loss, pull_back = torch.func.vjp(traced, *leaves.values())[:2]
        if counts:
            # Hooks go on after forward, so that a gradient penalty inside it does not fire them.
            with unwatched():
                switched_off = [tracer for tracer in tracers.values() if not tracer.requires_grad]
                for name, tracer in tracers.items():
                    # `vjp` collects what the hooks return, so they return a tensor without memory.
                    # Made during backward, it would split the holes that freed gradients leave.
                    stand_in = leaves[name].new_empty(()).expand(tracer.shape)
                    if tracer.requires_grad:
                        tracer.register_hook(partial(divert, name, stand_in))
                for tracer in switched_off:  # `vjp` wants them all, and then finds them unused.
                    tracer.requires_grad = True
                pull_back(options.cotangent(loss), retain_graph=False, create_graph=False)
                for tracer in switched_off:
                    tracer.requires_grad = False
        return loss
    except RuntimeError as error:
        if not str(error).startswith(("Cannot access storage", "Cannot access data pointer")):
            raise
        raise RuntimeError(
            f"{error}. `.numpy()`, `torch.save` and the like need a tensor's memory, which "
            'torch.func hides inside a step, and autodiff="autograd" does not.'
        ) from error
    finally:
        release_cached_tensors(options.models)


def with_autograd(forward: Forward, leaves: Tree, sink: Sink, options: Options) -> Tensor:
    """Differentiate with `.backward()`, which accepts code that `torch.func` refuses."""

    def divert(name: str, leaf: Tensor) -> None:
        with unwatched():
            grad, leaf.grad = leaf.grad, None
        if grad is not None:
            sink(name, grad)

    aliases = {
        name: (leaf.alias() if isinstance(leaf, Lazy) else leaf.detach()).requires_grad_()
        for name, leaf in leaves.items()
    }
    try:
        with torch.enable_grad():
            loss, counts = forward(aliases)
        if counts and loss.requires_grad:
            with unwatched():
                for name, leaf in aliases.items() if options.overlaps else ():
                    if leaf.requires_grad:  # Forward may have turned it off.
                        leaf.register_post_accumulate_grad_hook(partial(divert, name))
            loss.backward(options.cotangent(loss))
            for name, leaf in () if options.overlaps else aliases.items():
                divert(name, leaf)
        return loss
    finally:
        release_cached_tensors(options.models)


ENGINES = {"func": with_func, "autograd": with_autograd}


def func_must_refuse(modules: Sequence[nn.Module]) -> bool:
    """Even in eval mode, transformers' switch leaves a hook that `torch.func` refuses."""
    return any(map(is_switched_on, modules))


def upstream(node: Any) -> set[Edge]:
    """The edges of an autograd graph that lie behind `node`."""
    seen: set[Edge] = set()
    stack = [node]
    while stack:
        for edge in getattr(stack.pop(), "next_functions", ()):
            if edge not in seen:
                seen.add(edge)
                stack.append(edge[0])
    return seen


def may_communicate(loss: Tensor) -> bool:
    """Whether backward runs any code but the formulas of torch's own local operators."""
    nodes = filter(None, {loss.grad_fn, *(node for node, _ in upstream(loss.grad_fn))})
    return any(isinstance(node, BackwardCFunction) or "CppNode" in node.name() for node in nodes)


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The tensors that backward from `loss` would give a gradient."""
    return [node.variable for node, _ in upstream(loss.grad_fn) if hasattr(node, "variable")]
