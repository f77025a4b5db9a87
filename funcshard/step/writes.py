"""Noticing a model that writes to its own weights.

Such a write reaches one rank's copy in the compute dtype, and not the master or the other ranks.
A step looks for it on its first call, and `fs.bind` on every exit.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from funcshard.functional.messages import listing
from funcshard.functional.slots import writes_to
from funcshard.step.bind import Weights

_SAMPLE = 256


@contextmanager
def forbidding_writes(weights: Weights) -> Iterator[None]:
    """The `weights` must be bound when the block ends. Lazy ones refuse writes themselves."""
    storage = weights.storage
    leaves = {n: t for n, t in (weights.frozen | weights.trainable).items() if type(t) is Tensor}
    before = {name: (writes_to(leaf), _sample(leaf)) for name, leaf in leaves.items()}
    yield
    alone, written = storage.shard_group.world.size == 1, []
    for name, (writes, sample) in before.items():
        bound = torch.func.debug_unwrap(storage.model.slots.read(name))
        in_place = bound.data_ptr() == leaves[name].data_ptr()
        if in_place and alone and name in storage.group_of and storage.group_of[name].own_master:
            continue  # There is no other copy.
        # A write through `.data` is not counted, so it shows in the values alone.
        counted = in_place and writes_to(bound) not in (0, writes)
        if counted or (bound.dtype == sample.dtype and not _same(_sample(bound), sample)):
            written.append(name)
    if written:
        raise ValueError(
            f"The model wrote to {listing(written)}, but weights are read-only in a step and in "
            "fs.bind. That write may have stayed on this rank. Make what `forward` updates a "
            "buffer, and edit weights between steps, as in `state.trainable[name].clamp_(0, 1)`."
        )


def _sample(leaf: Tensor) -> Tensor:
    flat = leaf.detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLE + 1].clone(memory_format=torch.contiguous_format)


def _same(first: Tensor, second: Tensor) -> bool:
    """By bits, since NaN differs from itself."""
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
