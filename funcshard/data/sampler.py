"""A batch sampler whose global batch depends on the seed and the step alone."""

import logging
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Sampler, default_collate

from funcshard.data.batch import share_of
from funcshard.functional.messages import check_count
from funcshard.parallel.world import rank, world_size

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

    >>> list(BatchSampler(5, 2, shuffle=False, start=1, stop=4))
    [[2, 3], [4], [0, 1]]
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
    ) -> None:
        self._examples = int(dataset) if isinstance(dataset, int | np.integer) else len(dataset)
        check_count("The length of the dataset", self._examples)
        check_count("batch_size", batch_size)
        check_count("seed", seed, least=0)
        check_count("start", start, least=0)
        self._batch_size, self._seed, self._shuffle = batch_size, seed, shuffle
        self.steps_per_epoch = -(-self._examples // batch_size)
        self._is_one_epoch, self._passes = stop is None, 0
        if stop is None:
            stop = (start // self.steps_per_epoch + 1) * self.steps_per_epoch
        check_count("stop", stop, least=0)
        self._steps = range(start, stop)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[list[int]]:
        self._passes += 1
        if self._passes == 2 and self._shuffle and self._is_one_epoch and rank() == 0:
            logger.warning(
                "A BatchSampler gives the same order on every pass. For several epochs, make one "
                "pass with `stop=`, or a new sampler with `start=state.step` for each."
            )
        order = np.arange(self._examples)
        for step in self._steps:
            epoch, number = divmod(step, self.steps_per_epoch)
            if self._shuffle and (number == 0 or step == self._steps.start):
                # numpy keeps the stream of `RandomState` fixed across releases, unlike `Generator`.
                seed = [*divmod(self._seed, 2**32), epoch]
                order = np.random.RandomState(seed).permutation(self._examples)
            batch = order[number * self._batch_size :][: self._batch_size]
            yield batch[share_of(len(batch), rank(), world_size())].tolist()

    @staticmethod
    def collate(collate_fn: Callable[[list], Any] = default_collate) -> Callable[[list], Any]:
        """`collate_fn`, except that no examples give `None`."""
        return partial(_collate_or_none, collate_fn)


def _collate_or_none(collate_fn: Callable[[list], Any], examples: list) -> Any:
    return collate_fn(examples) if len(examples) else None
