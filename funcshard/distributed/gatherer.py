"""Making fully sharded leaves whole, just in time.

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

from funcshard.distributed.layout import Bucket, Layout, Piece, padded
from funcshard.distributed.scratch import Scratch
from funcshard.distributed.team import Team
from funcshard.distributed.transport import Buffer

_CACHED_UNITS = 3  # The one in use, the one before it, and the one being prefetched.


class Sheet:
    """A shard buffer of weights in their compute dtype."""

    def __init__(self, layout: Layout, shards: Buffer) -> None:
        self.layout, self.shards = layout, shards
        self._parts: dict[str, list[Tensor]] = {}

    def parts(self, name: str) -> list[Tensor]:
        """Every member's shard of a leaf, flat, in peer memory."""
        if name not in self._parts:
            layout, leaf, members = self.layout, self.layout.leaves[name], list(self.shards.peers)
            members.insert(layout.index, self.shards.mine)
            spans = (layout.span(leaf, index) for index in range(layout.ranks))
            self._parts[name] = [
                member[leaf.shard_at :][: span.stop - span.start]
                for member, span in zip(members, spans, strict=True)
            ]
        return self._parts[name]


class Units:
    """Which leaves are gathered together, and the order in which this rank has used them."""

    def __init__(self, unit_of: Mapping[str, int], layouts: Mapping[str, Layout]) -> None:
        self.unit_of = unit_of
        self.forecast: dict[tuple[int, int], int] = {}
        """What followed each pair of units. One alone could not tell forward from backward."""
        self.runs: dict[int, list[Bucket]] = {}
        """For each unit, its stretches of neighbouring leaves."""
        for layout in dict.fromkeys(layouts.values()):
            last = None
            for leaf in layout.leaves.values():
                runs = self.runs.setdefault(unit_of[leaf.name], [])
                if unit_of[leaf.name] != last:
                    runs.append(Bucket(slice(leaf.shard_at, leaf.shard_at), {}))
                last, (span, pieces) = unit_of[leaf.name], runs[-1]
                pieces[leaf.name] = Piece(leaf, 0, leaf.width, leaf.shard_at - span.start)
                runs[-1] = Bucket(slice(span.start, leaf.shard_at + padded(leaf.width)), pieces)


class _Gathered(NamedTuple):
    places: dict[str, tuple[Piece, Tensor]]
    works: list[dist.Work]


class Gatherer:
    def __init__(self, team: Team, sheets: Mapping[str, Sheet], units: Units, keep: bool) -> None:
        self._team, self._sheets, self._units, self._keep = team, sheets, units, keep
        self._kind: str | None = None
        self._kept: dict[str, Tensor] = {}
        self._cache: OrderedDict[int, _Gathered] = OrderedDict()
        self._wanted: list[int] = []
        self._recent = (-1, -1)
        self._leaves, self._rows = Scratch(team.device), Scratch(team.device)

    @contextmanager
    def open(self) -> Iterator[None]:
        """`leaf` works inside. All ranks enter, and they serve each other until all have left."""
        session = self._team.world.session
        self._kind = f"gather {session.servers}"
        try:
            with session.serving(self._kind, self._gather):
                yield
                session.share()
        finally:
            self._kind, self._sheets, self._kept = None, {}, {}
            del self._leaves, self._rows  # A lazy weight that the user kept still holds `self`.
            with suppress(RuntimeError):  # If a rank was lost, the next round says which.
                while self._cache:
                    self._team.wait(*self._cache.popitem()[1].works)

    def leaf(self, name: str) -> Tensor:
        if self._kind is None:
            raise RuntimeError(
                f"The sharded weight {name} was used after the step or `fs.bind` block that lent "
                "it. Call .clone() on it there to keep its values."
            )
        whole = self._kept[name] if name in self._kept else self._assemble(name, self._kind)
        if self._keep:
            self._kept[name] = whole
        return whole

    def _assemble(self, name: str, kind: str) -> Tensor:
        sheet = self._sheets[name]
        leaf, mine = sheet.layout.leaves[name], sheet.shards.mine
        if not leaf.width:
            return mine.new_empty(leaf.shape)
        if sheet.shards.peers:
            flat = self._leaves.empty([leaf.shape.numel()], mine.dtype)
            return torch.cat(sheet.parts(name), out=flat).view(leaf.shape)
        piece, rows = self._use(self._units.unit_of[name], kind).places[name]
        if rows.shape[1] == leaf.width:  # It travelled alone, as embeddings do, and so is in order.
            return rows.view(-1)[: leaf.shape.numel()].view(leaf.shape)
        whole = self._leaves.empty(leaf.shape, mine.dtype)
        for place, part in sheet.layout.pairs(piece, whole, rows):
            place.copy_(part)
        return whole

    def _use(self, unit: int, kind: str) -> _Gathered:
        if unit != self._recent[1] or unit not in self._cache:
            self._units.forecast[self._recent] = unit
            self._recent = (self._recent[1], unit)
            wanted = dict.fromkeys([self._units.forecast.get(self._recent, unit), unit])
            self._wanted = [index for index in wanted if index not in self._cache]
            for index in wanted.keys() & self._cache.keys():
                self._cache.move_to_end(index)
            while len(self._cache) + len(self._wanted) > _CACHED_UNITS:
                self._team.wait(*self._cache.popitem(last=False)[1].works)
            if self._wanted:
                self._team.world.session.request([(kind, index) for index in self._wanted])
            self._wanted = []
        gathered = self._cache[unit]
        while gathered.works:
            self._team.wait(gathered.works.pop())
        return gathered

    def _gather(self, unit: int) -> None:
        gathered = _Gathered({}, [])
        for span, pieces in self._units.runs[unit]:
            shards = self._sheets[next(iter(pieces))].shards
            if not shards.peers and span.stop > span.start:
                rows = self._rows.empty(
                    [self._team.size, span.stop - span.start], shards.mine.dtype
                )
                gathered.works.extend(self._team.start_all_gather(rows, shards.mine[span]))
                gathered.places.update({name: (piece, rows) for name, piece in pieces.items()})
        if unit in self._wanted:
            self._cache[unit] = gathered
        else:
            self._team.wait(*gathered.works)
