"""Unsharding fully sharded leaves, just in time.

Peer memory is simply read, a leaf at a time, with no help from its owner. Otherwise a rank asks
all ranks to gather the leaf's unit, and with it the unit that it expects to need next.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from funcshard.ops import foreach
from funcshard.parallel.layout import Layout, is_large
from funcshard.parallel.shard_group import ShardGroup
from funcshard.parallel.transport import Buffer
from funcshard.runtime.scratch import Scratch

_CACHED_UNITS = 2  # The one in use, and the one that is prefetched or else the one before.


class FlatShard:
    """A shard buffer of weights in their compute dtype."""

    def __init__(self, layout: Layout, shards: Buffer) -> None:
        self.layout, self.shards = layout, shards
        self._peer_shards: dict[str, list[Tensor]] = {}
        self._bytes: dict[str, Tensor] = {}
        self.templates = {
            name: shards.mine.new_empty(leaf.shape, device="meta")
            for name, leaf in layout.leaves.items()
        }
        """Each full leaf's shape and dtype."""

    def peer_shards(self, name: str) -> list[Tensor]:
        """Every rank's rows of a leaf, in peer memory."""
        if name not in self._peer_shards:
            layout, leaf, buffers = self.layout, self.layout.leaves[name], list(self.shards.peers)
            buffers.insert(layout.index, self.shards.mine)
            spans = (layout.span(leaf, index) for index in range(layout.ranks))
            self._peer_shards[name] = [
                buffer[leaf.shard_at :][: span.stop - span.start].view(-1, *leaf.shape[1:])
                for buffer, span in zip(buffers, spans, strict=True)
            ]
        return self._peer_shards[name]

    def own_bytes(self, name: str) -> Tensor:
        """This rank's shard of a leaf, padded to the size that all ranks' have."""
        if name not in self._bytes:
            leaf = self.layout.leaves[name]
            self._bytes[name] = self.shards.mine[leaf.shard_at :][: leaf.width].view(torch.uint8)
        return self._bytes[name]


class Units:
    """Which leaves are gathered together, and the order in which this rank has used them."""

    def __init__(self, unit_of: Mapping[str, int], flat_shards: Mapping[str, FlatShard]) -> None:
        self.unit_of = unit_of
        self.successors: dict[tuple[int, int], int] = {}
        """What followed each pair of units. One alone could not tell forward from backward."""
        self.transfers: dict[int, list[list[str]]] = {}
        """For each unit, the leaves of each all-gather. The small ones share the first."""
        for name, flat_shard in flat_shards.items():
            transfers = self.transfers.setdefault(unit_of[name], [[]])
            leaf = flat_shard.layout.leaves[name]
            if is_large(leaf, flat_shard.shards.mine.device):
                transfers.append([name])
            elif leaf.width:
                transfers[0].append(name)


class _Gathered(NamedTuple):
    transfers: list[tuple[Tensor, dict[str, Tensor]]]
    """The bytes that each all-gather fills, in a row for each rank, and this rank's shards."""
    works: list[dist.Work]
    leaves: dict[str, Tensor]
    """Empty until the first of them is used."""


class Unsharder:
    """Serves one binding of the weights: it is opened once, and refuses to gather afterwards."""

    def __init__(
        self,
        shard_group: ShardGroup,
        flat_shards: Mapping[str, FlatShard],
        units: Units,
        keep: bool,
    ) -> None:
        self._shard_group, self._flat_shards = shard_group, flat_shards
        self._units, self._keep = units, keep
        self._request: str | None = None
        self._kept: dict[str, Tensor] = {}
        self._cache: OrderedDict[int, _Gathered] = OrderedDict()
        self._awaited: dict[int, _Gathered] = {}
        self._recent = (-1, -1)
        self._scratch = Scratch(shard_group.device)

    @contextmanager
    def open(self) -> Iterator[None]:
        """`leaf` works inside. All ranks enter, and they serve each other until all have left."""
        coordinator = self._shard_group.world.coordinator
        self._request = f"gather {coordinator.servers}"
        try:
            with coordinator.serving(self._request, self._gather):
                yield
                coordinator.exchange()
        finally:
            self._request, self._flat_shards, self._kept, self._awaited = None, {}, {}, {}
            del self._scratch  # A lazy weight that the user kept still holds `self`.
            with suppress(RuntimeError):  # If a rank was lost, the next round says which.
                self._evict(0)

    def leaf(self, name: str) -> Tensor:
        if self._request is None:
            raise RuntimeError(
                f"The sharded weight {name} was used after the step or `fs.bind` block that bound "
                "it. Call .clone() on it there to keep its values."
            )
        full = self._kept[name] if name in self._kept else self._unshard(name, self._request)
        if self._keep:
            self._kept[name] = full
        return full

    def _unshard(self, name: str, request: str) -> Tensor:
        flat_shard = self._flat_shards[name]
        leaf, mine = flat_shard.layout.leaves[name], flat_shard.shards.mine
        if not leaf.width:
            return mine.new_empty(leaf.shape)
        if flat_shard.shards.peers:
            out = self._scratch.empty(leaf.shape, mine.dtype)
            return torch.cat(flat_shard.peer_shards(name), out=out)
        unit = self._units.unit_of[name]
        if unit != self._recent[1] or unit not in self._cache:
            self._fetch([self._predict(unit), unit], request)
        gathered = self._cache[unit]
        if not gathered.leaves:
            self._copy_out(gathered)
        return gathered.leaves[name]

    def _predict(self, unit: int) -> int:
        """Record that `unit` is in use, and guess which comes next."""
        self._units.successors[self._recent] = unit
        self._recent = (self._recent[1], unit)
        return self._units.successors.get(self._recent, unit)

    def _fetch(self, units: list[int], request: str) -> None:
        missing = [unit for unit in dict.fromkeys(units) if unit not in self._cache]
        for unit in self._cache.keys() & units:
            self._cache.move_to_end(unit)
        self._evict(_CACHED_UNITS - len(missing))
        # Memory that runs out here fails cleanly, since no rank has begun a transfer yet.
        self._awaited = {unit: self._allocate(unit) for unit in missing}
        if missing:
            self._shard_group.world.coordinator.request([(request, unit) for unit in missing])

    def _evict(self, keep: int) -> None:
        while len(self._cache) > keep:
            self._shard_group.wait(*self._cache.popitem(last=False)[1].works)

    def _allocate(self, unit: int) -> _Gathered:
        gathered = _Gathered([], [], {})
        for names in self._units.transfers[unit]:
            flat_shards = ((name, self._flat_shards[name]) for name in names)
            shards = {n: flat.own_bytes(n) for n, flat in flat_shards if not flat.shards.peers}
            if shards:
                shape = self._shard_group.size, sum(map(Tensor.numel, shards.values()))
                gathered.transfers.append((self._scratch.empty(shape, torch.uint8), shards))
        return gathered

    def _gather(self, unit: int) -> None:
        awaited = self._awaited.pop(unit, None)
        gathered = awaited or self._allocate(unit)
        for rows, shards in gathered.transfers:
            mine, *more = shards.values()
            mine = torch.cat([mine, *more], out=rows[self._shard_group.index]) if more else mine
            gathered.works.extend(self._shard_group.start_all_gather(rows, mine))
        if awaited:
            self._cache[unit] = gathered
        else:
            self._shard_group.wait(*gathered.works)

    def _copy_out(self, gathered: _Gathered) -> None:
        while gathered.works:  # With gloo, a second wait for the same transfer never ends.
            self._shard_group.wait(gathered.works.pop())
        leaves = {}
        for rows, shards in gathered.transfers:
            targets = [rows]
            if len(shards) > 1:
                shapes = ((len(rows), len(shard)) for shard in shards.values())
                targets = [self._scratch.empty(shape, torch.uint8) for shape in shapes]
                foreach.split_columns(rows, targets)
            for name, target in zip(shards, targets, strict=True):
                like = self._flat_shards[name].templates[name]
                leaves[name] = target.view(like.dtype).as_strided(like.shape, like.stride())
        gathered.leaves.update(leaves)
        gathered.transfers.clear()
