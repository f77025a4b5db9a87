"""Memory for short-lived copies of weights.

On the CPU, small allocations settle in the hole that a freed weight leaves, so the next weight no
longer fits there. A rank that copied one weight after another would grow by most of the model.
"""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

# Smaller holes do little harm, and glibc hands larger blocks straight back to the system.
_REUSED_BYTES = range(128 << 10, (32 << 20) + 1)


class Scratch:
    """Uses a block again once no tensor is left on it. On CUDA, torch's allocator does that."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._device.type != "cpu" or size not in _REUSED_BYTES:
            return torch.empty(shape, dtype=dtype, device=self._device)
        block = self._free.pop() if self._free else None
        if block is None or len(block) < size:
            block = torch.empty(size, dtype=torch.uint8, device="cpu")
        lease = block.numpy()[:size]  # The new storage owns it, and so it outlives every view.
        weakref.finalize(lease, self._free.append, block)
        return torch.from_numpy(lease).view(dtype).view(shape)
