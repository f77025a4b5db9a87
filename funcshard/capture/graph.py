"""A recorded piece of a step. Its tensors keep their addresses, and a replay rewrites them."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from funcshard.capture.guard import Guard
from funcshard.capture.operators import aten, storages_in

Key = tuple[int, ...]
"""What the random draws of a block depend on."""


class Graph(ABC):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.keys: list[Key] = []
        """Of the blocks that draw, as they were when it was recorded."""
        self.reads: set[UntypedStorage] = set()
        """The memory from before the recording that it uses, and so keeps from being freed."""

    @contextmanager
    def recording(self, seeds: int = 0) -> Iterator[None]:
        """The block changes no tensor that was there before it, unless a `kernel` does.

        It may have up to `seeds` blocks of seeded draws.
        """
        was_enabled = gc.isenabled()
        gc.disable()  # CUDA refuses to free an old graph in the midst of a capture.
        try:
            with self._recording(seeds) as recorder, recorder.watching():
                yield
            self.reads = set(recorder.reads)
        finally:
            if was_enabled:
                gc.enable()

    @abstractmethod
    def _recording(self, seeds: int) -> AbstractContextManager["Recorder"]: ...

    @abstractmethod
    def replay(self, rekey: Callable[[Key], Key] = tuple) -> None:
        """`rekey` gives each of the `keys` as it is now."""

    def lend(self, result: Tensor) -> Tensor:
        """`result`, for use until any other graph is replayed."""
        return result


class Recorder(Guard):
    records = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.made: WeakSet[UntypedStorage] = WeakSet()
        self.reads: WeakSet[UntypedStorage] = WeakSet()
        """Weak, since what compiled code allocates is seen here too, and must be freed."""

    def run(self, op: Any, args: tuple, kwargs: dict) -> Any:
        given = set() if op is aten.lift_fresh.default else storages_in((args, kwargs))
        self.reads.update(storage for storage in given if storage not in self.made)
        result = self.record(op, args, kwargs)
        self.made.update(storages_in(result) - given)
        return result

    def record(self, op: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError
