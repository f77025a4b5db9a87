"""A batch sampler whose global batch depends on the seed and the step alone."""

import logging
from collections.abc import Callable, Iterator, Sized
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import Sampler, default_collate

from funcshard.data import fingerprints
from funcshard.data.batch import place_among_groups, share_of
from funcshard.distributed.world import rank
from funcshard.runtime.messages import check_count

logger = logging.getLogger("funcshard")


class BatchSampler(Sampler[list[int]]):
    """Yields this rank's indices for each step from `start` up to `stop`.

    Each epoch holds every example once, in an order that is the same at any world size. Its last
    batch is short, not padded, so a rank's share may be empty. Pass `collate_fn=sampler.collate()`
    to the `DataLoader`, which turns an empty share into the `None` that a step accepts.

    Args:
        dataset: Anything with a length, or that length.
        batch_size: The size of the global batch.
        start: The first step. Pass `state.step` to resume.
        stop: The step to end before. By default, the end of the epoch that `start` is in.
        examples_seen: How many examples came before `start`, over all epochs and ranks. Pass it
            if the batch size has changed. By default, as many as this `batch_size` gives.
        like: A state. The ranks of each of its `context_parallel` groups get the same indices.

    >>> list(BatchSampler(5, 2, shuffle=False, start=1, stop=4))
    [[2, 3], [4], [0, 1]]
    >>> seen = BatchSampler(5, 2).examples_seen(1)
    >>> list(BatchSampler(5, 4, shuffle=False, start=1, examples_seen=seen))
    [[2, 3, 4]]
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int,
        *,
        seed: int = 0,
        start: int = 0,
        stop: int | None = None,
        shuffle: bool = True,
        examples_seen: int | None = None,
        like: Any = None,
    ) -> None:
        place_among_groups(like)
        self._like = like and SimpleNamespace(context_parallel=like.context_parallel)
        """A loader may be pickled, and a state may not."""
        self._examples = int(dataset) if isinstance(dataset, int | np.integer) else len(dataset)
        check_count("The length of the dataset", self._examples)
        check_count("batch_size", batch_size)
        check_count("seed", seed, least=0)
        check_count("start", start, least=0)
        self._batch_size, self._seed, self._shuffle = batch_size, seed, shuffle
        self.steps_per_epoch = -(-self._examples // batch_size)
        self._is_one_epoch, self._passes = stop is None, 0
        self._origin = 0, 0
        """The step from which batches have this size, and the examples before it."""
        if examples_seen is not None:
            check_count("examples_seen", examples_seen, least=0)
            self._origin = int(start), int(examples_seen)
        if stop is None:
            stop = start + self._rest_of_epoch(self.examples_seen(start))
        check_count("stop", stop, least=0)
        self._steps = range(start, stop)

    def examples_seen(self, step: int) -> int:
        """How many examples come before `step`, over all epochs and ranks. Save it with a state."""
        first, seen = self._origin
        check_count("step", step, least=first)
        steps, rest = int(step) - first, self._rest_of_epoch(seen)
        if steps < rest:
            return int(seen + steps * self._batch_size)
        epochs, steps = divmod(steps - rest, self.steps_per_epoch)
        epochs += seen // self._examples + 1
        return int(epochs * self._examples + steps * self._batch_size)

    def _rest_of_epoch(self, seen: int) -> int:
        """How many steps finish the epoch."""
        return -((seen % self._examples - self._examples) // self._batch_size)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[list[int]]:
        self._passes += 1
        if self._passes == 2 and self._shuffle and self._is_one_epoch and rank() == 0:
            logger.warning(
                "A BatchSampler gives the same order on every pass. For several epochs, make one "
                "pass with `stop=`, or a new sampler with `start=state.step` for each."
            )
        fingerprints.note(
            (self._examples, self._batch_size, self._shuffle and self._seed, self._steps)
        )
        order = np.arange(self._examples)
        for step in self._steps:
            epoch, offset = divmod(self.examples_seen(step), self._examples)
            if self._shuffle and (offset == 0 or step == self._steps.start):
                # numpy keeps the stream of `RandomState` fixed across releases, unlike `Generator`.
                seed = [*divmod(self._seed, 2**32), epoch]
                order = np.random.RandomState(seed).permutation(self._examples)
            batch = order[offset:][: self._batch_size]
            yield batch[share_of(len(batch), *place_among_groups(self._like))].tolist()

    @staticmethod
    def collate(collate_fn: Callable[[list], Any] = default_collate) -> Callable[[list], Any]:
        """`collate_fn`, except that no examples give `None`."""
        return partial(_collate_or_none, collate_fn)


def _collate_or_none(collate_fn: Callable[[list], Any], examples: list) -> Any:
    return collate_fn(examples) if len(examples) else None
