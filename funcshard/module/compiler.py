"""`torch.compile`, set up so that compiled code gives what eager code gives.

A step that cannot be one graph is compiled block by block, so backward still hands over each
block's gradients as it finishes with it. A fully sharded block is unsharded for its call, and again
for its backward.

This is the only use of Inductor's private entry point and of the metadata on Dynamo's graphs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from funcshard.module import gathered
from funcshard.module.blocks import ModuleSelector, find_blocks, select_modules
from funcshard.module.graph import Edge, upstream
from funcshard.module.lazy import Lazy
from funcshard.module.slots import Slots, as_parameters, patched_forward, writes_to
from funcshard.runtime import overrides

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
        for node in graph.graph.find_nodes(op="call_function", target=nn.functional.l1_loss):
            node.target = overrides.l1_loss
            graph.recompile()
        reach = _reach(graph, inputs)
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


def _reach(graph: fx.GraphModule, given: list[Any]) -> dict[int | None, set[int]]:
    """For each differentiable output, the inputs that its gradient reaches. `None` stands for
    the inputs that are changed in place, which backward takes for further outputs."""

    def differentiable(nodes: Sequence[Any]) -> dict[int, Tensor]:
        values = (getattr(node, "meta", {}).get("example_value") for node in nodes)
        return {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and v.requires_grad}

    inputs = differentiable(graph.graph.find_nodes(op="placeholder"))
    outputs = differentiable(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    # The example values show neither a changed input as it was, nor what happens in a subgraph.
    changed = {i for i, value in inputs.items() if writes_to(value) and not value.is_leaf}
    # The example of a tensor that shares its memory looks changed, as a unit's weights do.
    changed = {i for i in changed if not isinstance(given[i], nn.Parameter)}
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


def blocks_to_compile(
    model: nn.Module, units: ModuleSelector | None, sharded: bool
) -> list[nn.Module]:
    """Sharded weights are gathered for a module's call, so a model without blocks needs others."""
    blocks = find_blocks(model) if units is None else select_modules("units", units, model)
    if sharded and not blocks:
        return [child for child in model.children() if list(child.parameters())] or [model]
    return list(dict.fromkeys(blocks.values()))


class RegionalCompiler:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._compiled: dict[tuple[type, bool], Callable[..., Any]] = {}
        self._convolves: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()

    def call(
        self, owner: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call `function` compiled. Owners of one type share their compilations."""
        static = isinstance(owner, nn.Module) and self._has_convolutions(owner)
        if (key := (type(owner), static)) not in self._compiled:
            self._compiled[key] = self._compiler.compile(_call, dynamic=False if static else None)
        return self._compiled[key](function, args, kwargs)

    def _has_convolutions(self, block: nn.Module) -> bool:
        """A UNet's blocks meet several resolutions, and Inductor fails on symbolic ones."""
        if block not in self._convolves:
            layers = block.modules()
            self._convolves[block] = any(isinstance(m, nn.Conv2d | nn.Conv3d) for m in layers)
        return self._convolves[block]

    @contextmanager
    def compiling(self, blocks: list[nn.Module], sharded: bool) -> Iterator[None]:
        def compiled(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
            run = partial(self.call, block, forward)
            return partial(_with_full_weights, Slots(block, whole=True), run) if sharded else run

        with patched_forward(blocks, compiled):
            yield


def _call(function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    return function(*args, **kwargs)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lazy: Lazy) -> Tensor:
        context.set_materialize_grads(False)
        return lazy.fetch().detach()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Tensor:
        return grads[0]


def _with_full_weights(slots: Slots, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    lazy = {name: leaf for name, leaf in slots.parameters().items() if isinstance(leaf, Lazy)}
    full = as_parameters({name: _Gather.apply(leaf) for name, leaf in lazy.items()})
    sources = {full[name].data_ptr(): leaf for name, leaf in lazy.items() if leaf.numel()}
    pack = partial(gathered.pack, sources, lambda tensor: tensor.untyped_storage().data_ptr())
    # Under activation checkpointing nothing is saved anyway.
    hooks = nullcontext() if gathered.has_hooks() else saved_tensors_hooks(pack, gathered.unpack)
    try:
        slots.assign(full)
        with hooks:
            return run(*args, **kwargs)
    finally:
        slots.assign(lazy)
