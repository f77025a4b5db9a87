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
from funcshard.capture.numbers import Numbers
from funcshard.module.operators import aten, storages_in

Key = tuple[int, ...]
"""The numbers that seed a block's random draws, such as the step and the microbatch."""


class Graph(ABC):
    is_freed = False
    """Graphs are freed before the process groups that they may use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.keys: list[Key] = []
        """The key of each seeded block, at the time of recording."""
        self.reads: set[UntypedStorage] = set()
        """The storages from before the recording that the graph uses. This keeps them alive."""
        self.numbers = Numbers()

    @contextmanager
    def recording(self, seeds: int = 0) -> Iterator[None]:
        """Record the block, which may contain up to `seeds` seeded blocks.

        Tensors that existed before it keep their values, except those that a `kernel` writes to.
        """
        was_enabled = gc.isenabled()
        gc.disable()  # CUDA refuses to free an old graph in the midst of a capture.
        try:
            with self._recording(seeds) as recorder, recorder.watching():
                yield
            self.reads, self.numbers = set(recorder.reads), recorder.numbers
        finally:
            if was_enabled:
                gc.enable()

    @abstractmethod
    def _recording(self, seeds: int) -> AbstractContextManager["Recorder"]: ...

    @abstractmethod
    def replay(self, rekey: Callable[[Key], Key] = tuple) -> None:
        """`rekey` maps each of the recorded `keys` to the one for this replay."""

    def lend(self, result: Tensor) -> Tensor:
        """An alias of the graph's output `result`, valid until any other graph is replayed."""
        return result


class Recorder(Guard):
    """A guard that also passes each operator to `record`, and notes which storages it reads."""

    records = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.made: WeakSet[UntypedStorage] = WeakSet()
        self.reads: WeakSet[UntypedStorage] = WeakSet()
        """Weak, since compiled code's temporaries look like inputs here, and must be freed."""

    def run(self, op: Any, args: tuple, kwargs: dict) -> Any:
        given = set() if op is aten.lift_fresh.default else storages_in((args, kwargs))
        self.reads.update(storage for storage in given if storage not in self.made)
        result = self.record(op, args, kwargs)
        self.made.update(storages_in(result) - given)
        return result

    def record(self, op: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError
