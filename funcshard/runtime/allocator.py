"""Holding a GPU's allocator to a number of bytes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CAN_CAP = hasattr(torch._C, "_cuda_setMemoryFraction")
_LEAST_CAP = 1 << 30
"""It reserves 20 MiB at a time for each stream, so a lower cap would refuse what fits."""

_outside: list[tuple[torch.device, float]] = []
"""For each cap that is in force, the share of the device that was allowed before."""


def allowed_share(device: torch.device) -> float:
    return torch.cuda.get_per_process_memory_fraction(device) if _CAN_CAP else 1


@contextmanager
def capped(device: torch.device, size: int) -> Iterator[None]:
    """In this block, it raises before it reserves more than `size` bytes."""
    if device.type != "cuda" or not _CAN_CAP or size < _LEAST_CAP:
        yield
        return
    before, total = allowed_share(device), torch.cuda.get_device_properties(device).total_memory
    if torch.cuda.memory_reserved(device) > size:  # It would use these blocks without a check.
        torch.cuda.empty_cache()
    _outside.append((device, before))
    try:
        with _allowing(device, min(size / total, before)):
            yield
    finally:
        _outside.pop()


@contextmanager
def uncapped() -> Iterator[None]:
    """For a transfer, in which an error ends the job. The plan has left room for its tensors, but
    not always for the new segment that one of them takes on the side stream."""
    if not _outside:
        yield
        return
    with _allowing(*_outside[0]):
        yield


@contextmanager
def _allowing(device: torch.device, share: float) -> Iterator[None]:
    before = allowed_share(device)
    torch.cuda.set_per_process_memory_fraction(share, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
