"""Random draws that do not depend on what was drawn before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from funcshard.runtime import capturing


def seed_of(key: tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Random draws that depend on `key` alone. The caller's generators are put back after."""
    seed, watcher = seed_of(key), capturing.watcher
    gpus = [device.index] if device.type == "cuda" and not capturing.is_recording() else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        with watcher.seeded(key) if watcher else nullcontext():
            yield
