"""Tensors that modules keep in attributes, on their way into `torch.func` and out of it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from funcshard.module.slots import INERT, Slots, buffer_dicts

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


def release_cached_tensors(models: Sequence[Slots]) -> None:
    """Make the tensors that modules kept from forward plain again.

    `torch.save` and `copy.deepcopy` fail on a wrapper of `torch.func`.
    """
    for slots in models:
        reading = slots.attributes.read()
        kinds = set(map(type, reading.values))
        wanted = kinds & {Tensor}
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
        if Tensor in kinds:
            return True
    return False


def _released(value: Any, depth: int = _DEPTH) -> Any:
    if type(value) is Tensor:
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
