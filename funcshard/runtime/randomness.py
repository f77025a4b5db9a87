"""The global generators: keeping their state, and draws that do not depend on earlier ones."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from funcshard.runtime import capturing
from funcshard.runtime.device import as_array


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


class RandomState:
    """The global generators, as a part of a checkpoint. Each rank has its own."""

    def __init__(self, device: torch.device) -> None:
        self._gpus = [device] if device.type == "cuda" else []

    def state_dict(self) -> dict[str, Any]:
        gpus = [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        on_host = {"python": random.getstate(), "numpy": np.random.get_state()}
        return on_host | {"torch": torch.get_rng_state(), "gpus": gpus}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        torch.set_rng_state(saved["torch"])
        for gpu, generator in zip(self._gpus, saved["gpus"], strict=False):
            torch.cuda.set_rng_state(generator, gpu)

    def of_torch(self) -> bytes:
        states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]
        return b"".join(as_array(state).tobytes() for state in states)
