"""How large a batch is, which tells whether what was measured on another holds for it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

Size = dict[str, int]
"""Of a microbatch."""


def size_of(tensors: Iterable[Tensor], accumulates: bool = False) -> Size:
    """Ids and pixels cost differently, so each kind of tensor counts apart. Attention may grow with
    the square of a row's length."""
    size = Counter({"accumulates": int(accumulates)})
    for tensor in tensors:
        kind, count = f"{tensor.dtype} {tensor.ndim}", tensor.numel()
        rows = max(tensor.shape[:1].numel(), 1)
        size.update({"elements": count, kind: count, f"{kind} squared": count**2 // rows})
    return {**size, "elements": size["elements"] or 1}


def covers(known: Iterable[Size], size: Size) -> bool:
    return any(all(count <= each.get(key, 0) for key, count in size.items()) for each in known)


class Load(NamedTuple):
    """A rank's batch, or the most that any rank has of each of these."""

    is_new: bool = False
    """Whether a microbatch is larger than those that were measured."""
    may_split: bool = False
    microbatches: int = 0
    rows: int = 0
    elements: int = 0
    largest: int = 0
    """The elements of a microbatch."""

    @classmethod
    def of_all(cls, loads: Iterable[Sequence[int]]) -> "Load":
        return cls(*map(max, zip(*loads, strict=True)))
