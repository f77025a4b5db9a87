"""What a pass takes beside its state, measured with all blocks recomputed.

A block that is not recomputed holds what it saves from its forward to its backward. So one
measurement gives the peak for any choice of blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Usage(NamedTuple):
    """It holds only numbers, so that ranks can exchange it."""

    points: Sequence[Sequence[int]] = ((0, 0, 0),)
    """At each local peak in turn, the bytes of activations, gradients' shards, and whole ones."""
    calls: Sequence[Sequence[int]] = ()
    """Each has a block's number, the bytes that it saves, and the points that those would span."""
    costs: Sequence[Sequence[float]] = ((0, 0),)
    """The work for an element of the batch, and the operators of a microbatch: first without
    recomputation, and then what each block adds."""
    elements: int = 1
    """In the largest microbatch."""

    @property
    def peak(self) -> int:
        return max(map(sum, self.points))

    @property
    def order(self) -> list[int]:
        """The blocks that may be kept, with those first that save the most work for a byte. Of
        equals the last goes first, since it holds its activations for the shortest time."""
        saved: dict[int, int] = {}
        for block, size, *_ in self.calls:
            saved[block] = max(saved.get(block, 0), size, 1)
        gain = {block: float(f"{self.costs[1 + block][0] / saved[block]:.1g}") for block in saved}
        return sorted(saved, key=lambda block: (gain[block], block), reverse=True)

    def peaks(self, elements: int, shards: int | None) -> np.ndarray:
        """For a microbatch of that size, as more and more blocks are kept. `shards` are given if
        they are there throughout, as from the second microbatch on."""
        activations, measured, rest = np.array(self.points, dtype=float).T
        scale = elements / self.elements
        total = scale * activations + rest + (measured if shards is None else shards)
        spans: dict[int, list[Sequence[int]]] = {}
        for block, *span in self.calls:
            spans.setdefault(block, []).append(span)
        peaks = [total.max()]
        for block in self.order:
            for size, first, last in spans[block]:
                total[first:last] += scale * size
            peaks.append(total.max())
        return np.array(peaks)

    def efforts(self) -> np.ndarray:
        """The two rows of `costs`, as more and more blocks are kept."""
        costs = np.array(self.costs, dtype=float)
        costs[1:, 1] *= 3  # Checkpointing also calls into Python for each tensor that is saved.
        spared = np.vstack([[0, 0], costs[1:][self.order]]).cumsum(axis=0)
        return (costs.sum(axis=0) - spared).T
