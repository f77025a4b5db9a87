"""The fast path of sharded weights: the operators that models mostly use get plain tensors.

`Lazy` pays a call into Python for each view and each kernel, in forward and again in backward.
Here a layer's call pays once. It runs on the gathered weights, and what autograd would save of them
is replaced by the way to gather them again. Every other use of a weight is left to `Lazy`.

This is the only code that asks about autograd's saved-tensor hooks, through private calls.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import optree
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from funcshard.module.lazy import Lazy
from funcshard.module.slots import writes_to
from funcshard.module.tracked import InModule, is_in_transform, unsafe_view, unwatched
from funcshard.runtime.overrides import keywords_of

Sources = dict[int, Lazy]
"""Gathered weights by their addresses."""

# These write to no argument, return no view of one, and save none from beyond its first element.
_LAYERS = frozenset(
    [F.linear, F.conv1d, F.conv2d, F.conv3d, F.layer_norm, F.group_norm, F.rms_norm, torch.addmm]
    + [getattr(owner, name) for owner in (torch, Tensor) for name in ("add", "mul", "matmul")]
)
_RECURRENT = frozenset([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu])
"""On a GPU these ask for their weights' addresses before any operator runs."""
_LARGE = 1 << 22
_call_unwatched: Any = torch._C._disabled_torch_function_impl


class LazyWeight(InModule, Lazy):
    """A sharded weight in its module. Its views are plain `Lazy`."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, classes: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_the_graph(_call_as_lazy, func, args, kwargs or {})
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit cannot trace a sharded weight. Trace the module that "
                "fs.to_module(state) returns."
            )
        # Functions that are written in Python also list the class of plain tensors.
        if not all(each is Tensor or issubclass(each, LazyWeight) for each in classes):
            return _call_as_lazy(func, args, keywords_of(func, kwargs))
        if func in _RECURRENT:
            return func(*optree.tree_map(_copied, args))  # type: ignore[arg-type]
        if func not in _LAYERS:
            return _call_unwatched(func, classes, args, keywords_of(func, kwargs))
        with unwatched():
            return _run_on_gathered(func, args, kwargs or {})

    def _values(self) -> Tensor:
        return self.fetch().detach()


@torch._disable_dynamo
def outside_the_graph(function: Callable[..., Any], *args: object) -> Any:
    return function(*args)


def _call_as_lazy(func: Any, args: tuple, kwargs: dict) -> Any:
    """The classes of the other arguments then have their say, as if the weights had none."""
    leaves = optree.tree_leaves((args, kwargs))  # type: ignore[arg-type, var-annotated]
    weights: list[Any] = [(leaf, type(leaf)) for leaf in leaves if _has_fast_path(leaf)]
    try:
        for weight, _ in weights:
            weight.__class__ = Lazy
        with nullcontext() if weights else unwatched():
            return func(*args, **kwargs)
    finally:
        for weight, cls in weights:
            weight.__class__ = cls


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Lazy) else value


def _has_fast_path(value: object) -> bool:
    function = getattr(getattr(type(value), "__torch_function__", None), "__func__", None)
    return function is vars(LazyWeight)["__torch_function__"].__func__


def _run_on_gathered(func: Any, args: tuple, kwargs: dict) -> Any:
    if "out" in kwargs or not _may_hook():
        return func(*args, **kwargs)
    sources: Sources = {}

    def gathered(value: Any) -> Any:
        if not isinstance(value, Lazy) or not _stays_as_it_is(value):
            return value
        # To autograd this operator is a copy, which leads the gradient back to the lazy weight.
        plain = unsafe_view(value, value.shape) if value.requires_grad else value.fetch()
        if plain.grad_fn is not None and plain.numel() >= _LARGE:
            plain.grad_fn.register_hook(_without_base)
        sources[plain.data_ptr()] = value
        return plain

    args, kwargs = tuple(map(gathered, args)), {k: gathered(v) for k, v in kwargs.items()}
    with saved_tensors_hooks(partial(pack, sources, Tensor.data_ptr), unpack):
        return func(*args, **kwargs)


def _without_base(grads: tuple, _: tuple) -> tuple | None:
    """Autograd adds the second gradient of a tied weight in place, unless the first is a view."""
    return None if torch.is_grad_enabled() or grads[0] is None else (grads[0].data,)


def has_hooks() -> bool:
    """Activation checkpointing sets some, which ours would override."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _may_hook() -> bool:
    forbidden = not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return not (forbidden or has_hooks() or is_in_transform())


def _stays_as_it_is(weight: Lazy) -> bool:
    """Autograd would save the cast that autocast makes, which is not known for the weight."""
    like, kind = weight._like, weight.device.type
    if like.ndim > 1 and torch.is_autocast_enabled(kind):
        return like.dtype == torch.get_autocast_dtype(kind) and like.numel() > 0
    return like.numel() > 0


def pack(sources: Sources, address: Callable[[Tensor], int], tensor: Tensor) -> tuple:
    """Save a view of a gathered weight as the way to get it again."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    lazy = sources.get(address(tensor)) if plain else None
    if lazy is not None and lazy._like.dtype == tensor.dtype:
        return lazy.as_it_is(), (tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor.detach(), writes_to(tensor)


def unpack(saved: tuple) -> Tensor:
    tensor, detail = saved
    if not isinstance(detail, int):
        return tensor().as_strided(*detail)
    if writes_to(tensor) != detail:  # Autograd makes this check only where there are no hooks.
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs was changed in place: it "
            "has been modified by an inplace operation since forward used it."
        )
    return tensor
