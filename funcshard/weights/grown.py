"""Stored leaves that the model has more rows of, as an embedding has after tokens were added."""

from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType

import numpy as np
import torch
from torch import Tensor

from funcshard.weights.files import Stored

_CHUNK = 1 << 21
"""How many elements are summed at a time."""


def has_more_rows(tensor: Tensor, entry: Stored) -> bool:
    alike = tensor.ndim == len(entry.shape) > 0 and tensor.shape[1:] == entry.shape[1:]
    return alike and entry.is_float and 0 < entry.shape[0] < len(tensor)


def grown(entry: Stored, shape: torch.Size) -> Stored:
    return _Grown(entry.file, entry.key, shape, True, entry.reader, entry.dtype, old=entry)


@dataclass(frozen=True, kw_only=True)
class _Grown(Stored):
    """Each new row is the mean of the stored ones.

    A new token's logit is then the mean of the old logits, so it takes at most an average token's
    share of the probability. Random rows can take nearly all of it.
    """

    old: Stored

    def __getitem__(self, rows: slice | EllipsisType, /) -> Tensor:
        start, stop, _ = (slice(None) if rows is ... else rows).indices(self.shape[0])
        old = self.old.view(slice(start, stop))
        values = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype, device="cpu")
        values[: len(old)] = old
        if len(old) < len(values):  # Only the ranks that hold new rows read all the old ones.
            values[len(old) :] = self._mean
        return values

    @cached_property
    def _mean(self) -> Tensor:
        """NumPy sums in one order, however many threads a rank has."""
        total, step = np.zeros(self.shape[1:]), max(_CHUNK // max(self.shape[1:].numel(), 1), 1)
        for start in range(0, self.old.shape[0], step):
            chunk = self.old.view(slice(start, start + step))
            total += chunk.double().numpy().sum(0)
        return torch.tensor(total / self.old.shape[0], device="cpu")
