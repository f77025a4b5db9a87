"""The two autodiff engines, behind one signature.

An engine calls `forward(leaves)` on differentiable aliases of the trainable leaves. `forward`
returns the loss, and whether it is worth a backward pass. Each gradient
goes to `sink(name, grad)` as soon as backward produces it and is not kept. A leaf that the loss
does not reach never goes to `sink`, and with reentrant checkpointing a leaf may go twice.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funcshard.functional.slots import INERT, MODULE_INTERNALS, Tree, buffer_dicts

Forward = Callable[[Tree], tuple[Tensor, bool]]
Sink = Callable[[str, Tensor], None]
Edge = tuple[Any, int]
"""A node of an autograd graph, and the number of one of its inputs."""


class Options(NamedTuple):
    loss_scale: Tensor | None
    modules: Sequence[nn.Module]
    """All that forward may leave a tensor in."""
    overlaps: bool
    """If not, gradients may wait until backward ends, which saves a hook for each."""

    def cotangent(self, loss: Tensor) -> Tensor:
        return torch.ones_like(loss) if self.loss_scale is None else self.loss_scale.to(loss)


def with_func(forward: Forward, leaves: Tree, sink: Sink, options: Options) -> Tensor:
    """Differentiate with `torch.func`. Returns the loss."""
    tracers: Tree = {}
    counts = False

    def traced(*tensors: Tensor) -> Tensor:
        nonlocal counts
        tracers.update(zip(leaves, tensors, strict=True))
        with _tensor_attributes_wrapped(options.modules):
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
            for name, tracer in tracers.items():
                # `vjp` collects what the hooks return, so they return a tensor without memory.
                # Made during backward, it would split the holes that freed gradients leave.
                stand_in = leaves[name].new_empty(()).expand(tracer.shape)
                tracer.register_hook(partial(divert, name, stand_in))
            pull_back(options.cotangent(loss), retain_graph=False, create_graph=False)
        return loss
    finally:
        release_cached_tensors(options.modules)


def with_autograd(forward: Forward, leaves: Tree, sink: Sink, options: Options) -> Tensor:
    """Differentiate with `.backward()`, which accepts code that `torch.func` refuses."""

    def divert(name: str, leaf: Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        if grad is not None:
            sink(name, grad)

    aliases = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    try:
        with torch.enable_grad():
            loss, counts = forward(aliases)
        if counts and loss.requires_grad:
            for name, leaf in aliases.items() if options.overlaps else ():
                leaf.register_post_accumulate_grad_hook(partial(divert, name))
            loss.backward(options.cotangent(loss))
            for name, leaf in () if options.overlaps else aliases.items():
                divert(name, leaf)
        return loss
    finally:
        release_cached_tensors(options.modules)


ENGINES = {"func": with_func, "autograd": with_autograd}


def func_must_refuse(modules: Sequence[nn.Module]) -> bool:
    """Whether the activation checkpointing switch of transformers or diffusers is on."""
    return any(vars(module).get("gradient_checkpointing") is True for module in modules)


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


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The tensors that backward from `loss` would give a gradient."""
    return [node.variable for node, _ in upstream(loss.grad_fn) if hasattr(node, "variable")]


def _attributes(modules: Sequence[nn.Module]) -> Iterator[tuple[dict[str, Any], str]]:
    for attributes in map(vars, modules):
        for key in attributes.keys() - MODULE_INTERNALS:
            if type(attributes[key]) not in INERT:
                yield attributes, key


@contextmanager
def _tensor_attributes_wrapped(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Bring plain tensor attributes into the running transform.

    Assigning to the `.data` of a tensor from outside the transform ends in a segfault. On a
    tensor from inside it raises, and the step can change engine.
    """
    swaps = [
        (attributes, key, tensor, tensor.detach())
        for attributes, key in _attributes(modules)
        if type(tensor := attributes[key]) is Tensor and not tensor.requires_grad
    ]
    for attributes, key, _, wrapped in swaps:
        attributes[key] = wrapped
    try:
        yield
    finally:
        for attributes, key, tensor, wrapped in swaps:
            if attributes.get(key) is wrapped:
                attributes[key] = tensor


def release_cached_tensors(modules: Sequence[nn.Module]) -> None:
    """Make the tensors that modules kept from forward plain again.

    `torch.save` fails on a wrapper of `torch.func`, and `copy.deepcopy` on a tensor with a graph.
    """
    for attributes, key in _attributes(modules):
        attributes[key] = _released(attributes[key])
    # Forward may also have filled a buffer that was `None`, and so belongs to no state.
    _released(buffer_dicts(modules))


def _released(value: Any, depth: int = 3) -> Any:
    if type(value) is Tensor:
        value = torch.func.debug_unwrap(value)
        return value if value.grad_fn is None else value.detach()
    if not depth or not isinstance(value, dict | list | deque | tuple):
        return value
    if INERT.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changes = {key: new for key, old in items if (new := _released(old, depth - 1)) is not old}
    if isinstance(value, tuple):
        rebuild = getattr(value, "_make", type(value))
        return rebuild([changes.get(i, old) for i, old in enumerate(value)]) if changes else value
    for key, new in changes.items():  # In place: others may hold a feature bank.
        value[key] = new
    return value
