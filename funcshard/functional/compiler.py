"""`torch.compile`, set up so that compiled code gives what eager code gives.

This is the only use of Inductor's private entry point and of the metadata on Dynamo's graphs.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from funcshard.functional.autodiff import Edge, upstream
from funcshard.functional.slots import writes_to

_OPTIONS = {
    "fallback_random": True,  # Inductor's own generator would draw other numbers.
    # In torch 2.13 this moves the scatter in an upsampling's backward behind the kernels that read
    # its result, and the layers before it get a gradient of zero.
    "reorder_for_peak_memory": False,
}
_RECOMPILES = 64  # Blocks of one class share code, and each shape of weights is a compilation.
_serials = itertools.count()


def compile_graph(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    from torch import _inductor

    return _inductor.compile(graph, inputs, _OPTIONS)


class Compiler:
    def __init__(self) -> None:
        self.graphs = 0
        """How many have been compiled."""

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Dynamo keeps its cache and limits on the code object, so this compiles a copy."""
        code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serials)}")
        copy = FunctionType(code, function.__globals__, closure=function.__closure__)
        compiled = torch.compile(copy, backend=self._backend, **options)
        return torch._dynamo.config.patch(recompile_limit=_RECOMPILES)(compiled)

    def _backend(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        reach = _reach(graph)
        compiled = compile_graph(graph, inputs)
        self.graphs += 1

        def run(*inputs: Any) -> Any:
            edges = {i: _edge(inputs[i]) for i in set[int]().union(*reach.values())}
            outputs = compiled(*inputs)
            _keep_unused_apart(reach, edges, outputs)
            return outputs

        return run if reach else compiled


def _edge(tensor: Tensor) -> Edge:
    return get_gradient_edge(tensor)[:2]


def _reach(graph: fx.GraphModule) -> dict[int | None, set[int]]:
    """For each differentiable output, the inputs that its gradient reaches. `None` stands for
    the inputs that are changed in place, which backward takes for further outputs."""

    def differentiable(nodes: Sequence[Any]) -> dict[int, Tensor]:
        values = (getattr(node, "meta", {}).get("example_value") for node in nodes)
        return {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and v.requires_grad}

    inputs = differentiable(graph.graph.find_nodes(op="placeholder"))
    outputs = differentiable(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    # The example values show neither a changed input as it was, nor what happens in a subgraph.
    changed = {i for i, value in inputs.items() if writes_to(value) and not value.is_leaf}
    hidden = (
        set(inputs) if any(isinstance(m, fx.GraphModule) for m in graph.children()) else changed
    )

    def behind(*values: Tensor) -> set[int]:
        edges = {edge for value in values for edge in (_edge(value), *upstream(value.grad_fn))}
        return hidden | {i for i, value in inputs.items() if _edge(value) in edges}

    reach: dict[int | None, set[int]] = {i: behind(value) for i, value in outputs.items()}
    return reach | {None: behind(*(inputs[i] for i in changed))} if changed else reach


def _keep_unused_apart(
    reach: dict[int | None, set[int]], edges: dict[int, Edge], outputs: Sequence[Any]
) -> None:
    """Compiled backward takes a missing gradient for zeros, and passes zeros on. The leaves behind
    an output that the loss ignores would then count as used, and decay."""
    inputs = set(edges.values())
    backward, by_slot = None, dict[int | None, set[int]]()
    for number, reached in reach.items():
        if number is None:
            by_slot[None] = reached
            continue
        node, slot = outputs[number].grad_fn, outputs[number].output_nr
        while node is not None and (node, slot) not in inputs:
            if node.name() == "CompiledFunctionBackward":
                backward, by_slot[slot] = node, by_slot.get(slot, set()) | reached
                break
            node, slot = next(iter(node.next_functions), (None, 0))  # The output is a view.
    if backward is not None:
        places = {}
        for key, reached in by_slot.items():
            wanted = {edges[number] for number in reached}
            places[key] = {i for i, edge in enumerate(backward.next_functions) if edge in wanted}
        backward.register_hook(partial(_drop_zeros, places))


def _drop_zeros(places: dict[int | None, set[int]], results: tuple, received: tuple) -> tuple:
    """`places` has the positions in `results` that each of the `received` gradients feeds."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "Compiled code cannot be differentiated twice, as a gradient penalty needs. "
            "Use compile=False for this step."
        )
    zeros = set[int]().union(*places.values())
    for slot, grad in enumerate(received):
        if grad is not None:
            zeros = zeros - places.get(slot, places.get(None, zeros))
    return tuple(None if i in zeros else grad for i, grad in enumerate(results))
