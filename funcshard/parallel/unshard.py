"""Making fully sharded leaves whole, just in time.

Peer memory is simply read, a leaf at a time, with no help from its owner. Otherwise a rank asks
all ranks to gather the leaf's unit, and with it the unit that it expects to need next.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from funcshard.parallel.layout import Layout, padded, travels_alone
from funcshard.parallel.shard_group import ShardGroup
from funcshard.parallel.transport import Buffer
from funcshard.runtime.scratch import Scratch

_CACHED_UNITS = 2  # The one in use, and the one that is prefetched or else the one before.


class FlatShard:
    """A shard buffer of weights in their compute dtype."""

    def __init__(self, layout: Layout, shards: Buffer) -> None:
        self.layout, self.shards = layout, shards
        self._parts: dict[str, list[Tensor]] = {}
        self._bytes: dict[str, Tensor] = {}
        self.blanks = {
            name: shards.mine.new_empty(leaf.shape, device="meta")
            for name, leaf in layout.leaves.items()
        }
        """Each whole leaf's shape and dtype."""

    def parts(self, name: str) -> list[Tensor]:
        """Every member's rows of a leaf, in peer memory."""
        if name not in self._parts:
            layout, leaf, members = self.layout, self.layout.leaves[name], list(self.shards.peers)
            members.insert(layout.index, self.shards.mine)
            spans = (layout.span(leaf, index) for index in range(layout.ranks))
            self._parts[name] = [
                member[leaf.shard_at :][: span.stop - span.start].view(-1, *leaf.shape[1:])
                for member, span in zip(members, spans, strict=True)
            ]
        return self._parts[name]

    def own_bytes(self, name: str) -> Tensor:
        """This rank's shard of a leaf, with its padding."""
        if name not in self._bytes:
            leaf = self.layout.leaves[name]
            shard = self.shards.mine[leaf.shard_at :][: padded(leaf.width)]
            self._bytes[name] = shard.view(torch.uint8)
        return self._bytes[name]


class Units:
    """Which leaves are gathered together, and the order in which this rank has used them."""

    def __init__(
        self, unit_of: Mapping[str, int], flat_shards: Mapping[str, FlatShard], bucket_size: int
    ) -> None:
        self.unit_of = unit_of
        self.forecast: dict[tuple[int, int], int] = {}
        """What followed each pair of units. One alone could not tell forward from backward."""
        self.parcels: dict[int, list[list[str]]] = {}
        """For each unit, the leaves of each transfer. The small ones share the first. A large one
        travels alone, and so arrives whole, with no need for a copy."""
        for name, flat_shard in flat_shards.items():
            parcels = self.parcels.setdefault(unit_of[name], [[]])
            if travels_alone(flat_shard.layout.leaves[name], bucket_size):
                parcels.append([name])
            else:
                parcels[0].append(name)


class _Gathered(NamedTuple):
    parcels: list[tuple[Tensor, list[Tensor]]]
    """The bytes that each transfer fills, in a row for each member, and this rank's shards."""
    places: dict[str, tuple[Tensor, int]]
    """The rows that hold each leaf, and the byte at which it starts in them."""
    works: list[dist.Work]


class Unsharder:
    """Serves one loan of the weights: it is opened once, and refuses to gather afterwards."""

    def __init__(
        self,
        shard_group: ShardGroup,
        flat_shards: Mapping[str, FlatShard],
        units: Units,
        keep: bool,
    ) -> None:
        self._shard_group, self._flat_shards, self._units, self._keep = (
            shard_group,
            flat_shards,
            units,
            keep,
        )
        self._kind: str | None = None
        self._kept: dict[str, Tensor] = {}
        self._cache: OrderedDict[int, _Gathered] = OrderedDict()
        self._awaited: dict[int, _Gathered] = {}
        self._recent = (-1, -1)
        self._scratch = Scratch(shard_group.device)

    @contextmanager
    def open(self) -> Iterator[None]:
        """`leaf` works inside. All ranks enter, and they serve each other until all have left."""
        coordinator = self._shard_group.world.coordinator
        self._kind = f"gather {coordinator.servers}"
        try:
            with coordinator.serving(self._kind, self._gather):
                yield
                coordinator.exchange()
        finally:
            self._kind, self._flat_shards, self._kept, self._awaited = None, {}, {}, {}
            del self._scratch  # A lazy weight that the user kept still holds `self`.
            with suppress(RuntimeError):  # If a rank was lost, the next round says which.
                while self._cache:
                    self._shard_group.wait(*self._cache.popitem()[1].works)

    def leaf(self, name: str) -> Tensor:
        if self._kind is None:
            raise RuntimeError(
                f"The sharded weight {name} was used after the step or `fs.bind` block that lent "
                "it. Call .clone() on it there to keep its values."
            )
        full = self._kept[name] if name in self._kept else self._assemble(name, self._kind)
        if self._keep:
            self._kept[name] = full
        return full

    def _assemble(self, name: str, kind: str) -> Tensor:
        flat_shard = self._flat_shards[name]
        leaf, mine = flat_shard.layout.leaves[name], flat_shard.shards.mine
        if not leaf.width:
            return mine.new_empty(leaf.shape)
        if flat_shard.shards.peers:
            return torch.cat(
                flat_shard.parts(name), out=self._scratch.empty(leaf.shape, mine.dtype)
            )
        rows, at = self._use(self._units.unit_of[name], kind).places[name]
        shards = rows[:, at : at + leaf.width * mine.itemsize].view(mine.dtype)
        if not shards.is_contiguous():
            shards = self._scratch.empty(shards.shape, mine.dtype).copy_(shards)
        return shards.as_strided(leaf.shape, leaf.strides)

    def _use(self, unit: int, kind: str) -> _Gathered:
        if unit != self._recent[1] or unit not in self._cache:
            self._units.forecast[self._recent] = unit
            self._recent = (self._recent[1], unit)
            wanted = dict.fromkeys([self._units.forecast.get(self._recent, unit), unit])
            missing = [index for index in wanted if index not in self._cache]
            for index in wanted.keys() & self._cache.keys():
                self._cache.move_to_end(index)
            while len(self._cache) + len(missing) > _CACHED_UNITS:
                self._shard_group.wait(*self._cache.popitem(last=False)[1].works)
            # Memory that runs out here fails cleanly, since no rank has begun a transfer yet.
            self._awaited = {index: self._allocate(index) for index in missing}
            if missing:
                self._shard_group.world.coordinator.request([(kind, index) for index in missing])
        gathered = self._cache[unit]
        while gathered.works:  # With gloo, a second wait for the same transfer never ends.
            self._shard_group.wait(gathered.works.pop())
        return gathered

    def _allocate(self, unit: int) -> _Gathered:
        gathered = _Gathered([], {}, [])
        for names in self._units.parcels[unit]:
            flat_shards = {name: self._flat_shards[name] for name in names}
            shards = {n: s.own_bytes(n) for n, s in flat_shards.items() if not s.shards.peers}
            *starts, size = accumulate((shard.numel() for shard in shards.values()), initial=0)
            if size:
                rows = self._scratch.empty([self._shard_group.size, size], torch.uint8)
                gathered.parcels.append((rows, list(shards.values())))
                gathered.places.update(zip(shards, ((rows, at) for at in starts), strict=True))
        return gathered

    def _gather(self, unit: int) -> None:
        awaited = self._awaited.pop(unit, None)
        gathered = awaited or self._allocate(unit)
        for rows, shards in gathered.parcels:
            mine = (
                shards[0]
                if len(shards) == 1
                else torch.cat(shards, out=rows[self._shard_group.index])
            )
            gathered.works.extend(self._shard_group.start_all_gather(rows, mine))
        if awaited:
            self._cache[unit] = gathered
        else:
            self._shard_group.wait(*gathered.works)
