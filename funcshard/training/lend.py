"""Lending a store's leaves to its module, whole or as lazy stand-ins for sharded ones."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from funcshard.distributed.gatherer import Gatherer, Sheet
from funcshard.distributed.streams import on_this_stream
from funcshard.distributed.transport import Buffer
from funcshard.functional.lazy import Lazy, addressed
from funcshard.functional.slots import Tree, alias, as_parameters
from funcshard.training.store import Store


class Loan(NamedTuple):
    store: Store
    trainable: Tree
    frozen: Tree

    def bind(self, buffers: Tree, trainable: Tree | None = None) -> None:
        """Bind aliases of the leaves and copies of `buffers`, with other `trainable` if given.

        Under `torch.func`, making the aliases and copies here also brings them into the transform.
        """
        own = self.frozen if trainable is not None else self.frozen | self.trainable
        aliases = {name: t if isinstance(t, Lazy) else alias(t) for name, t in own.items()}
        slots = self.store.recipe.slots
        slots.put(as_parameters(aliases | (trainable or {})))
        slots.put({name: buffer.clone() for name, buffer in buffers.items()})


@contextmanager
def lend(store: Store, weights: str = "params") -> Iterator[Loan]:
    """All ranks must do this in a session, unless the live weights are whole on every rank."""
    recipe, sheets = store.recipe, dict(store.sheets)
    team = recipe.team
    whole: Tree = {}
    for pack in store.packs:
        if weights == "params":
            whole |= pack.whole_weights
        elif pack.ema is not None and pack.is_whole:
            whole |= team.gather(pack.layout, pack.ema, pack.kind.compute)
        elif pack.ema is not None:
            shards = Buffer(pack.ema.to(team.device, pack.kind.compute), [])
            sheets |= dict.fromkeys(pack.numbers, Sheet(pack.layout, shards))

    gatherer = Gatherer(team, sheets, store.units, recipe.keep_gathered)
    fetch = on_this_stream(team.device, gatherer.leaf)
    lazy: Tree = {
        name: Lazy.of(name, sheet.blanks[name], team.device, partial(fetch, name))
        for name, sheet in sheets.items()
    }
    leaves = store.frozen | whole | lazy
    with gatherer.open() if sheets else nullcontext():
        trainable = {name: leaves[name] for name in store.names}
        try:
            yield Loan(store, trainable, {name: leaves[name] for name in store.frozen})
        finally:
            addressed.clear()
    if sheets and team.device.type == "cuda":
        store.transport.fence()  # A peer's card may still be reading shards that the user may edit.
