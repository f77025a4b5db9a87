"""Facts about a data loader that its `state_dict` lacks, such as whether ranks split its data."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

_MAX_NESTING = 8


def reads_data(part: Any) -> bool:
    return isinstance(part, DataLoader | Dataset | Sampler)


def splits_by_rank(part: Any, depth: int = _MAX_NESTING) -> bool:
    """Whether `part` is or uses a `DistributedSampler`, or another with `num_replicas`."""
    if part is None or not depth:
        return False
    replicas = getattr(part, "num_replicas", 1)
    inner = (getattr(part, name, None) for name in ("batch_sampler", "sampler"))
    return (isinstance(replicas, int) and replicas > 1) or any(
        splits_by_rank(sampler, depth - 1) for sampler in inner
    )


def examples(part: Any) -> int | None:
    """The length of a loader's dataset. It changes with the world size if ranks hold slices."""
    dataset = part.dataset if isinstance(part, DataLoader) else None
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    return len(dataset) if indexed else None  # type: ignore[arg-type]


def why_reshuffled(part: Any) -> str | None:
    """Why torchdata's loader will not go on in the order of an unbroken run, if that is known."""
    if not loads_lazily(part):
        return None
    sampler = getattr(part.batch_sampler, "sampler", part.sampler)
    if type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        return f"torch's {type(sampler).__name__} does not save its order"
    shared = part.generator is not None and getattr(sampler, "generator", None) is part.generator
    if shared and not part.num_workers:  # A load rewinds the seed that each epoch draws from it.
        return "without workers, torchdata misplaces a generator that loader and sampler share"
    return None


def loads_lazily(part: Any) -> bool:
    """Whether it is torchdata's loader, whose `load_state_dict` only notes where to begin.

    Its `state_dict` has side effects: before the first epoch, it starts the workers and draws
    from the sampler's generator.
    """
    return isinstance(part, DataLoader) and hasattr(part, "next_iter_state")
