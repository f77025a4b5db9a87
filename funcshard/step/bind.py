"""Putting a storage's leaves into its module, read-only: full ones as they are, others lazily."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard import ops
from funcshard.functional.lazy import Lazy, addressed
from funcshard.functional.messages import listing
from funcshard.functional.slots import Tree, alias, as_parameters, writes_to
from funcshard.ops import foreach
from funcshard.parallel.buckets import AllGather
from funcshard.parallel.transport import Buffer
from funcshard.parallel.unshard import FlatShard, Unsharder
from funcshard.runtime.device import on_this_stream
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage
from funcshard.weights.writing import same_bits

_SAMPLE = 256


class Weights(NamedTuple):
    """A storage's leaves as forward needs them."""

    storage: Storage
    trainable: Tree
    frozen: Tree

    def bind(self, buffers: Tree, trainable: Tree | None = None) -> None:
        """Bind aliases of the leaves and copies of `buffers`, with other `trainable` if given.

        Under `torch.func`, making the aliases and copies here also brings them into the transform.
        """
        own = self.frozen if trainable is not None else self.frozen | self.trainable
        aliases = {name: t if type(t) is Lazy else alias(t) for name, t in own.items()}
        slots = self.storage.model.slots
        slots.put(as_parameters(aliases | (trainable or {})))
        slots.put(foreach.clone(buffers))


@contextmanager
def unsharded(storage: Storage, weights: str = "params") -> Iterator[Weights]:
    """All ranks must do this together, unless the live weights are full on every rank."""
    shard_group, flat_shards = storage.shard_group, dict(storage.flat_shards)
    full: Tree = {}
    for group in storage.groups:
        if weights == "params":
            full |= group.full_weights
        elif group.is_full:
            full |= _full_average(storage, group, group.averages[weights])
        else:
            shards = Buffer(group.averages[weights].to(group.device, group.key.compute), [])
            flat_shards |= dict.fromkeys(group.rules, FlatShard(group.layout, shards))

    unsharder = Unsharder(shard_group, flat_shards, storage.units, storage.config.keep_gathered)
    fetch = on_this_stream(shard_group.device, unsharder.leaf)
    lazy: Tree = {
        name: Lazy.of(name, flat_shard.templates[name], shard_group.device, partial(fetch, name))
        for name, flat_shard in flat_shards.items()
    }
    leaves = storage.frozen.tree | full | lazy
    with unsharder.open() if flat_shards else nullcontext():
        trainable = {name: leaves[name] for name in storage.names}
        try:
            yield Weights(storage, trainable, {name: leaves[name] for name in storage.frozen.tree})
        finally:
            addressed.clear()
    if flat_shards:
        storage.transport.fence()  # A peer may still be reading shards that the user may edit.


def _full_average(storage: Storage, group: ParamGroup, average: Tensor) -> Tree:
    layout, shards = group.layout, average.to(group.device, group.key.compute)
    if not group.is_split:
        return {name: layout.shard(leaf, shards) for name, leaf in layout.leaves.items()}
    buffer = shards.new_empty(layout.full_size)
    if layout.shard_size:
        ops.update(layout.segments(full_master=False, full_target=True), shards, [buffer])
        width = layout.ranks * max(bucket.width for bucket in group.buckets)
        all_gather = AllGather(storage.shard_group, [(layout, buffer)], buffer.new_empty(2, width))
        with storage.coordinator.lockstep():
            all_gather()
    return {name: layout.full(leaf, buffer) for name, leaf in layout.leaves.items()}


@contextmanager
def forbidding_writes(weights: Weights) -> Iterator[None]:
    """A write would reach one rank's copy in the compute dtype, and not the master or other ranks.

    The `weights` must be bound when the block ends. Lazy ones refuse writes themselves.
    """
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
        if counted or (bound.dtype == sample.dtype and not same_bits(_sample(bound), sample)):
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
