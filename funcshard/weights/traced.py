"""Following code that converts weights, so that each result can be computed later and alone.

Libraries convert a whole `state_dict` at once, and no rank holds one. So their code runs on meta
tensors, and its calls are recorded.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcshard.module.slots import Tree
from funcshard.module.tracked import is_plain


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute a tensor: it is result number `index` of `call`, or else a source itself."""

    sources: tuple[str, ...]
    call: "_Call | None" = None
    index: int = 0

    def compute(self, sources: Mapping[str, Tensor], done: dict[Any, Any]) -> Tensor:
        """`done` keeps the results of calls, for recipes that share them."""
        if (call := self.call) is None:
            return sources[self.sources[0]]
        if call not in done:
            args, kwargs = _map(call.arguments, Recipe, lambda each: each.compute(sources, done))
            done[call] = _tensors(call.function(*args, **kwargs))
        return done[call][self.index]


@dataclass(frozen=True, eq=False)
class _Call:
    function: Callable[..., Any]
    arguments: tuple[tuple, dict]
    """With a `Recipe` for each tensor that has one."""


class Trace(TorchFunctionMode):
    """Records what is computed from the named `sources` while it is entered."""

    def __init__(self, sources: Tree) -> None:
        super().__init__()
        self._recipes = {_identity(tensor): Recipe((name,)) for name, tensor in sources.items()}
        self._overwritten: set[object] = set()

    def recipe(self, tensor: Tensor) -> Recipe | None:
        """`None` if it comes from no source, or from one in a way that cannot be repeated."""
        memory, _ = identity = _identity(tensor)
        return None if memory in self._overwritten else self._recipes.get(identity)

    def __torch_function__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if _writes(function.__name__) or "out" in kwargs:
            written = _tensors(kwargs.get("out", args[:1] or kwargs))
            self._overwritten.update(_identity(each)[0] for each in written)
        elif results := _tensors(result):
            given = [(each, self.recipe(each)) for each in _tensors((args, kwargs))]
            inputs = [recipe for each, recipe in given if recipe or each.is_meta]
            if inputs and all(inputs):
                sources = tuple(dict.fromkeys(n for each in inputs if each for n in each.sources))
                call = _Call(function, _map((args, kwargs), Tensor, lambda t: self.recipe(t) or t))
                for index, each in enumerate(results):
                    self._recipes.setdefault(_identity(each), Recipe(sources, call, index))
        return result


def _writes(name: str) -> bool:
    if name.endswith("__"):
        return name.startswith(("__i", "__set")) and not name.startswith(("__in", "__iter"))
    return name.endswith("_") and name != "requires_grad_"


def _identity(tensor: Tensor) -> tuple[object, object]:
    """The same for a tensor and its `detach()`."""
    if tensor.layout != torch.strided or not is_plain(type(tensor)):
        return id(tensor), None
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return tensor.untyped_storage(), layout


def _map(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _map(each, kind, function) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(v, kind, function) for v in value)
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(value, Tensor, found.append)
    return found
