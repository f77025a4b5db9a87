"""Compiling a model block by block, for steps that cannot be one graph.

Backward still hands over each block's gradients as it finishes with it. A block whose weights are
fully sharded gets them unsharded for its call, and gathers them again for its backward.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from funcshard.functional.blocks import ModuleSelector, find_blocks, select_modules
from funcshard.functional.compiler import Compiler
from funcshard.functional.lazy import Lazy
from funcshard.functional.slots import Slots, as_parameters, patched_forward, writes_to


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
            return partial(_with_full_weights, Slots(block), run) if sharded else run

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
    # Under activation checkpointing nothing is saved anyway, and these hooks would override its.
    checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    hooks = torch.autograd.graph.saved_tensors_hooks(partial(_pack, sources), lambda get: get())
    try:
        slots.assign(full)
        with nullcontext() if checkpointed else hooks:
            return run(*args, **kwargs)
    finally:
        slots.assign(lazy)


def _pack(sources: dict[int, Lazy], tensor: Tensor) -> Callable[[], Tensor]:
    """Save any view of a gathered weight as the way to get it again."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided
    lazy = sources.get(tensor.untyped_storage().data_ptr()) if plain else None
    if lazy is not None and lazy.dtype == tensor.dtype:
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: lazy.fetch().as_strided(*view)
    return partial(_unchanged, tensor.detach(), writes_to(tensor))


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd makes this check itself only where there are no hooks."""
    if writes_to(tensor) != version:
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs was changed in place."
        )
    return tensor
