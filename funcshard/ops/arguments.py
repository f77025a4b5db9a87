"""What an update is given: its scalars, its buffers, and where each leaf lies in them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.ops.settings import Settings
from funcshard.runtime.device import upload

ALIGN = 16
"""Flat buffers are padded to this many elements, which lets kernels use 128-bit accesses."""


class StepScalars(NamedTuple):
    """What steers an update. These are tensors on the device, which the host does not read."""

    applied: Tensor
    """False to skip the step."""
    updated: Tensor
    """For each leaf, whether the step is applied and has a gradient for it."""
    factor: Tensor
    """What multiplies the gradient, in float64: averaging, unscaling and clipping in one."""


class AdamW(NamedTuple):
    """One step of AdamW on flat buffers, and of the averages that follow it."""

    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    averages: Sequence[Tensor]
    scalars: StepScalars
    settings: Settings


class Chunk(NamedTuple):
    """A stretch of the state buffers, all of which is updated as leaf number `leaf` is."""

    leaf: int
    state: slice
    masters: list[slice]
    """Where its elements are in the masters, in order."""
    targets: list[slice]
    """Where they are in the destinations."""


@dataclass
class Segments:
    """An int64 table with one row per leaf: three offsets and a length.

    The offsets are into the state buffers (gradient, moments, EMA), the master weights and the
    destinations. State offsets are multiples of `ALIGN`; the others need not be. In the state
    buffers, a leaf owns the padding after it.
    """

    table: np.ndarray
    _chunks: tuple[object, list[Chunk]] = field(default=(None, []), repr=False)
    _blocks: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict, repr=False)

    def chunks(self, labels: np.ndarray, limit: int) -> list[Chunk]:
        """Cover the leaves in chunks of at most `limit`, joining neighbours with equal labels."""
        if self._chunks[0] != (key := (labels.tobytes(), limit)):
            chunks: list[Chunk] = []
            for leaf, state, master, target, length in self._pieces(limit).tolist():
                last = chunks[-1] if chunks else None
                adjacent = last and last.state.stop == state and labels[last.leaf] == labels[leaf]
                if not (last and adjacent and state + length - last.state.start <= limit):
                    chunks.append(last := Chunk(leaf, slice(state, state), [], []))
                chunks[-1] = last._replace(state=slice(last.state.start, state + length))
                for spans, start in ((last.masters, master), (last.targets, target)):
                    first = spans.pop().start if spans and spans[-1].stop == start else start
                    spans.append(slice(first, start + length))
            self._chunks = key, chunks
        return self._chunks[1]

    def blocks(self, size: int, device: torch.device) -> Tensor:
        """A row of `_pieces` for each kernel program."""
        if (size, device) not in self._blocks:
            self._blocks[size, device] = upload(torch.from_numpy(self._pieces(size)), device)
        return self._blocks[size, device]

    def _pieces(self, size: int) -> np.ndarray:
        """A row for every `size` elements of each leaf: its number, three offsets and a length."""
        counts = -(-self.table[:, 3] // size)
        leaves = np.repeat(np.arange(len(counts)), counts)
        skipped = (np.arange(len(leaves)) - (np.cumsum(counts) - counts)[leaves]) * size
        offsets = self.table[leaves, :3] + skipped[:, None]
        lengths = np.minimum(self.table[leaves, 3] - skipped, size)
        return np.ascontiguousarray(np.column_stack([leaves, offsets, lengths]))
