"""Where a rank's shard of each leaf lies in the flat buffers that an update touches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ALIGN = 16
"""Flat buffers are padded to this many elements, which lets kernels use 128-bit accesses."""


class Run(NamedTuple):
    """A stretch of elements that share the settings of leaf number `leaf`."""

    leaf: int
    state: slice
    master: slice
    target: slice


@dataclass
class Segments:
    """An int64 table with one row per leaf: three offsets and a length.

    The offsets are into the state buffers (gradient, moments, EMA), the master weights and the
    destinations. State offsets are multiples of `ALIGN`; the others need not be.
    """

    table: np.ndarray
    _blocks: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict, repr=False)

    def runs(self, settings: np.ndarray, limit: int) -> Iterator[Run]:
        """Cover the leaves in runs of at most `limit`, joining neighbours with equal settings."""
        offsets, lengths = self.table[:, :3], self.table[:, 3]
        adjacent = (offsets[:-1] + lengths[:-1, None] == offsets[1:]).all(axis=1)
        alike = (settings[:-1] == settings[1:]).all(axis=1)
        firsts = np.flatnonzero(np.concatenate([[True], ~(adjacent & alike)]))
        totals = np.add.reduceat(lengths, firsts)
        for leaf, starts, total in zip(
            firsts.tolist(), offsets[firsts].tolist(), totals.tolist(), strict=True
        ):
            for low in range(0, total, limit):
                high = min(low + limit, total)
                yield Run(leaf, *(slice(start + low, start + high) for start in starts))

    def blocks(self, size: int, device: torch.device) -> Tensor:
        """One row per kernel program: the leaf's number, three offsets and a length."""
        if (size, device) not in self._blocks:
            counts = -(-self.table[:, 3] // size)
            leaves = np.repeat(np.arange(len(counts)), counts)
            skipped = (np.arange(len(leaves)) - (np.cumsum(counts) - counts)[leaves]) * size
            offsets = self.table[leaves, :3] + skipped[:, None]
            lengths = np.minimum(self.table[leaves, 3] - skipped, size)
            rows = np.ascontiguousarray(np.column_stack([leaves, offsets, lengths]))
            self._blocks[size, device] = torch.from_numpy(rows).to(device)
        return self._blocks[size, device]
