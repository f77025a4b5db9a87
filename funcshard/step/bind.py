"""Lending a store's leaves to its module, whole or as lazy stand-ins for sharded ones."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from funcshard.functional.lazy import Lazy, addressed
from funcshard.functional.slots import Tree, alias, as_parameters
from funcshard.parallel.transport import Buffer
from funcshard.parallel.unshard import FlatShard, Unsharder
from funcshard.runtime.device import on_this_stream
from funcshard.state.storage import Storage


class Binding(NamedTuple):
    storage: Storage
    trainable: Tree
    frozen: Tree

    def bind(self, buffers: Tree, trainable: Tree | None = None) -> None:
        """Bind aliases of the leaves and copies of `buffers`, with other `trainable` if given.

        Under `torch.func`, making the aliases and copies here also brings them into the transform.
        """
        own = self.frozen if trainable is not None else self.frozen | self.trainable
        aliases = {name: t if isinstance(t, Lazy) else alias(t) for name, t in own.items()}
        slots = self.storage.config.slots
        slots.put(as_parameters(aliases | (trainable or {})))
        slots.put({name: buffer.clone() for name, buffer in buffers.items()})


@contextmanager
def unsharded(storage: Storage, weights: str = "params") -> Iterator[Binding]:
    """All ranks must do this in a session, unless the live weights are whole on every rank."""
    config, flat_shards = storage.config, dict(storage.flat_shards)
    shard_group = config.shard_group
    full: Tree = {}
    for group in storage.groups:
        if weights == "params":
            full |= group.full_weights
        elif group.ema is not None and group.is_full:
            full |= shard_group.gather(group.layout, group.ema, group.kind.compute)
        elif group.ema is not None:
            shards = Buffer(group.ema.to(shard_group.device, group.kind.compute), [])
            flat_shards |= dict.fromkeys(group.numbers, FlatShard(group.layout, shards))

    unsharder = Unsharder(shard_group, flat_shards, storage.units, config.keep_gathered)
    fetch = on_this_stream(shard_group.device, unsharder.leaf)
    lazy: Tree = {
        name: Lazy.of(name, flat_shard.blanks[name], shard_group.device, partial(fetch, name))
        for name, flat_shard in flat_shards.items()
    }
    leaves = storage.frozen | full | lazy
    with unsharder.open() if flat_shards else nullcontext():
        trainable = {name: leaves[name] for name in storage.names}
        try:
            yield Binding(storage, trainable, {name: leaves[name] for name in storage.frozen})
        finally:
            addressed.clear()
    if flat_shards and shard_group.device.type == "cuda":
        storage.transport.fence()  # A peer may still be reading shards that the user may edit.
