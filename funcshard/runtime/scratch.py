"""Memory for short-lived copies of weights.

On the CPU, small allocations settle in the hole that a freed weight leaves, so the next weight no
longer fits there. A rank that copied one weight after another would grow by most of the model.
"""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from funcshard.runtime import accounts
from funcshard.runtime.capturing import is_recording
from funcshard.runtime.device import as_array

# Smaller holes do little harm, and glibc hands larger blocks straight back to the system.
_REUSED_BYTES = range(128 << 10, (32 << 20) + 1)
_MAX_IDLE = 16
"""A free block that fits none of this many requests, such as an embedding's, is released."""


class Scratch:
    """Uses a block again once no tensor is left on it. On CUDA, torch's allocator does that.

    If it `is_tight`, it never holds more than has been in use at once.
    """

    def __init__(self, device: torch.device, is_tight: bool = False) -> None:
        self._device, self._is_tight = device, is_tight
        self._requests, self._keeps = 0, True
        self._free: list[tuple[np.ndarray, int]] = []
        """Each block, with the number of requests that there had been when it came back."""

    def keep_blocks(self, keeps: bool) -> None:
        """Turn the cache on or off. While it is off, freed blocks go back to the allocator."""
        self._keeps, self._free = keeps, self._free if keeps else []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._is_tight and all(block.size != size for block, _ in self._free):
            self._free.clear()
        if self._device.type != "cpu" or size not in _REUSED_BYTES or is_recording():
            return accounts.empty("gathered", shape, dtype, self._device)
        self._requests += 1
        free = self._free
        largest = size if self._is_tight else 2 * size
        fitting = [i for i, (block, _) in enumerate(free) if size <= block.size <= largest]
        block = free.pop(min(fitting, key=lambda i: free[i][0].size))[0] if fitting else None
        free[:] = [entry for entry in free if self._requests - entry[1] < _MAX_IDLE]
        if block is None:
            block = as_array(
                accounts.empty("gathered", [size], torch.uint8, self._device)
            )  # Aligned.
        lease = block[:size]  # The tensor's storage owns this, so it dies with the last view.
        weakref.finalize(lease, self._give_back, block)
        return torch.frombuffer(lease, dtype=dtype).view(shape)

    def _give_back(self, block: np.ndarray) -> None:
        if self._keeps:
            self._free.append((block, self._requests))
