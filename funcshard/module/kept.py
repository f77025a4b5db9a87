"""Tensors that modules and hooks keep outside the state, from before a step or from its forward."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from funcshard.module.slots import INERT, Slots, buffer_dicts
from funcshard.module.watched import Watched

_TENSORS: set[type] = {Tensor, Watched}
_SEQUENCES = list, deque, tuple
_DEPTH = 3
"""How many containers deep a tensor is looked for."""


@contextmanager
def tensor_attributes_wrapped(models: Sequence[Slots]) -> Iterator[None]:
    """Bring plain tensor attributes into the running transform.

    Assigning to the `.data` of a tensor from outside the transform ends in a segfault. On a
    tensor from inside it raises, and the step can change engine.
    """
    swaps = [
        (attributes, key, tensor, tensor.detach())
        for slots in models
        for attributes, key in slots.attributes.read().places({Tensor})
        if not (tensor := attributes[key]).requires_grad
    ]
    for attributes, key, _, wrapped in swaps:
        attributes[key] = wrapped
    try:
        yield
    finally:
        for attributes, key, tensor, wrapped in swaps:
            if attributes.get(key) is wrapped:
                attributes[key] = tensor


@cache
def let_kept_tensors_be_copied() -> None:
    """Make `torch.save`, `pickle` and `deepcopy` accept a tensor that has outlived `torch.func`.

    A hook or a loss function can keep one anywhere, and finding those would take a search of the
    heap in every step. Operators see through the wrapper that is left on it, but these two methods
    ask it for its storage and raise. For every other tensor they stay as they are.
    """
    reduce, deepcopy = Tensor.__reduce_ex__, Tensor.__deepcopy__
    unwrapped = torch._C._functorch.unwrap_if_dead

    @wraps(reduce)
    def reduce_unwrapped(self: Tensor, proto: Any) -> Any:
        plain = unwrapped(self)
        return reduce(self, proto) if plain is self else plain.__reduce_ex__(proto)

    @wraps(deepcopy)
    def deepcopy_unwrapped(self: Tensor, memo: dict) -> Tensor:
        plain = unwrapped(self)
        return deepcopy(self, memo) if plain is self else copy.deepcopy(plain, memo)

    Tensor.__reduce_ex__ = reduce_unwrapped  # type: ignore[method-assign]
    Tensor.__deepcopy__ = deepcopy_unwrapped  # type: ignore[method-assign]


def release_cached_tensors(models: Sequence[Slots]) -> None:
    """Make the tensors that modules kept from forward plain again.

    `torch.save` fails on a wrapper of `torch.func`, and `copy.deepcopy` on a tensor with a graph.
    """
    for slots in models:
        reading = slots.attributes.read()
        kinds = set(map(type, reading.values))
        wanted = kinds & _TENSORS
        if _hold_tensors(reading.values, kinds):
            wanted |= {kind for kind in kinds if issubclass(kind, (dict, *_SEQUENCES))}
        for attributes, key in reading.places(wanted) if wanted else ():
            attributes[key] = _released(attributes[key])
        _released(buffer_dicts(slots.modules))  # Forward may have filled one that was `None`.


def _hold_tensors(values: list[Any], kinds: set[type]) -> bool:
    """Whether a container among `values` does. Most hold only settings, and this is quick."""

    def of_kind(bases: Any) -> Iterable[Any]:
        chosen = {kind for kind in kinds if issubclass(kind, bases)}
        return compress(values, map(chosen.__contains__, map(type, values))) if chosen else ()

    for _ in range(_DEPTH):
        values = list(
            chain.from_iterable(chain(map(dict.values, of_kind(dict)), of_kind(_SEQUENCES)))
        )
        kinds = set(map(type, values))
        if kinds & _TENSORS:
            return True
    return False


def _released(value: Any, depth: int = _DEPTH) -> Any:
    if type(value) in _TENSORS:
        value = torch.func.debug_unwrap(value)
        return value if value.grad_fn is None else value.detach()
    if not depth or not isinstance(value, (dict, *_SEQUENCES)):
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
