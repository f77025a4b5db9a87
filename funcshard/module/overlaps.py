"""Finding tensors that share memory with a parameter or buffer without being tied to it."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from funcshard.module.slots import Slots, Tree, span_of
from funcshard.module.tracked import is_plain

_DEPTH = 3
"""How many containers deep an attribute is searched. They may refer to each other."""


def overlapping(slots: Slots) -> list[tuple[str, str]]:
    """The pairs of parameters and buffers that have an element in common."""
    pairs = sharing_pairs(slots.parameters() | slots.buffers())
    return [(min(pair), max(pair)) for pair in pairs]


def views_in_attributes(slots: Slots, tensors: Tree) -> list[tuple[str, Tensor]]:
    """What modules keep on the memory of `tensors`, alone or in lists, tuples and dicts."""
    found = _tensors_in(slots.attributes.read().values, _DEPTH) if tensors else ()
    kept = {f".{id(tensor)}": tensor for tensor in found}  # No name starts with a dot.
    pairs = map(sorted, sharing_pairs(tensors | kept)) if kept else ()
    return [(name, kept[key]) for key, name in pairs if key in kept and name not in kept]


def _tensors_in(items: Iterable[object], depth: int) -> Iterator[Tensor]:
    for item in items:
        if type(item) is Tensor and item.layout is torch.strided:
            yield item
        elif depth and isinstance(item, list | tuple | dict):
            yield from _tensors_in(item.values() if isinstance(item, dict) else item, depth - 1)


def check_apart(pairs: list[tuple[str, str]], trainable: Collection[str]) -> None:
    for first, second in pairs:
        if first in trainable or second in trainable:
            raise ValueError(
                f"{first} and {second} are two tensors on the same memory, and would drift apart "
                "in training. Tie them as one parameter, as in `second.weight = first.weight`, and "
                "call .detach() on it in forward where it must get no gradient. If they are not "
                "meant to be tied, give one a .clone()."
            )


def sharing_pairs(tensors: Tree) -> Iterator[tuple[str, str]]:
    """The names of those that have an element in common."""
    plain = {n: t for n, t in tensors.items() if _has_memory(t)}
    open_spans: list[tuple[int, str]] = []
    for start, stop, name in sorted((*span_of(t), name) for name, t in plain.items()):
        open_spans = [(end, other) for end, other in open_spans if end > start]
        for _, other in open_spans:
            if _share_elements(plain[other], plain[name]):
                yield other, name
        open_spans.append((stop, name))


def _has_memory(tensor: Tensor) -> bool:
    return is_plain(type(tensor)) and not tensor.is_meta and tensor.numel() > 0


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Their spans overlap, and `first` begins no later. Columns of one matrix only interleave."""
    if first.device != second.device:
        return False
    if first.is_contiguous() or first.itemsize != second.itemsize:
        return True
    (start, stop), (other_start, other_stop) = span_of(first), span_of(second)
    marks = torch.zeros((max(stop, other_stop) - start) // first.itemsize, dtype=torch.bool)
    marks.as_strided(first.shape, first.stride()).fill_(True)
    offset = (other_start - start) // first.itemsize
    return bool(marks.as_strided(second.shape, second.stride(), offset).any())
