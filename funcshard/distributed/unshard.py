"""Unsharding fully sharded leaves, just in time.

A rank asks all ranks to gather the leaf's unit, which also prefetches the next unit. Peer memory is
simply read, a leaf at a time, with no help from its owner. Shards on the host are uploaded first.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from funcshard.distributed.coordinator import NotBegun
from funcshard.distributed.shard_group import ShardGroup
from funcshard.distributed.units import Transfer, Units
from funcshard.module.lazy import explaining_addresses
from funcshard.runtime.device import Event
from funcshard.runtime.interrupts import deliver
from funcshard.runtime.scratch import Scratch

_CACHED_UNITS = 2  # The one in use, and the one that is prefetched or else the one before.


def after_its_call(name: str) -> NoReturn:
    raise RuntimeError(
        f"The sharded weight {name} was used after the step or `fs.bind` block that bound it. Call "
        ".clone() on it there to keep its values."
    )


class _Gathered(NamedTuple):
    transfers: list[tuple[Transfer, Tensor]]
    """Each with the rows that it fills."""
    works: list[dist.Work]
    uploads: list[Event]
    leaves: dict[str, Tensor]
    """Empty until the first of them is used."""


class Unsharder:
    """Serves one binding of the weights: it is opened once, and refuses to gather afterwards.

    Every rank keeps the last units that were served, whether it needed them or not. So all know
    which units they have, and which takes no transfer when it is asked for again.

    Args:
        keep_after: How often a unit is gathered and dropped, before all are kept from then on.
        is_tight: A unit is copied out before the next is prefetched, which saves a third of the
            memory. The link is idle during that copy.
    """

    def __init__(
        self, shard_group: ShardGroup, units: Units, keep_after: float, is_tight: bool
    ) -> None:
        self._is_tight, self._keep_after, self._keep = is_tight, keep_after, False
        self._shard_group, self._units = shard_group, units
        self._times = Counter[int | str]()
        self.size = units.size
        self._kind: str | None = None
        self._kept: dict[str, Tensor] = {}
        self._cache: OrderedDict[int, _Gathered] = OrderedDict()
        self._recent = (-1, -1)
        """The unit that this rank uses, after the one that it used before."""
        self._current: _Gathered | None = None
        """That unit, once it is on its way. Other ranks' needs may push it out of the cache."""
        self._abandoned = False
        self._last_upload: Event | None = None
        self._scratch = Scratch(shard_group.device, is_tight)

    @contextmanager
    def open(self) -> Iterator[None]:
        """`leaf` works inside. All ranks enter, and must meet before they leave."""
        coordinator = self._shard_group.world.coordinator
        self._kind = f"gather{len(coordinator.sizes)}"
        try:
            with coordinator.serving(self._kind, self), explaining_addresses():
                yield
        finally:
            self._kind = None
            self.abandon()
            if self._last_upload is not None:  # From here on, the host may write to the shards.
                self._last_upload.synchronize()
            del self._scratch, self._units  # A lazy weight that the user kept still holds `self`.

    def leaf(self, name: str) -> Tensor:
        if self._kind is None:
            after_its_call(name)
        if self._current is not None and (full := self._current.leaves.get(name)) is not None:
            return full
        deliver()  # Ctrl-C may have come in this code, and the user's may go on for long.
        # What is made now may later be written to or saved for backward, outside inference mode.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return self._unshard(name, self._kind)

    def _unshard(self, name: str, kind: str) -> Tensor:
        flat_shard, unit = self._units.flat_shards[name], self._units.unit_of[name]
        leaf, (mine, peers, _) = flat_shard.layout.leaves[name], flat_shard.shards
        if not leaf.width:
            return mine.new_empty(leaf.shape, device=self._shard_group.device)
        if not peers:
            self._need(unit, kind)
            assert self._current is not None
            self._copy_out(self._current)
            return self._current.leaves[name]
        if (full := self._kept.get(name)) is None:
            self._count(name)
            out = self._scratch.empty(leaf.shape, mine.dtype)
            full = torch.cat(flat_shard.peer_shards(name), out=out)
            self._shard_group.count_to_each(leaf.width * mine.itemsize)  # The peers read as much.
        if self._keep:
            self._kept[name] = full
        return full

    def _count(self, gathered: int | str) -> None:
        self._times[gathered] += 1
        self._keep |= self._times[gathered] > self._keep_after

    def _need(self, unit: int, kind: str) -> None:
        if unit == self._recent[1] and self._current is not None:
            return
        coordinator, before = self._shard_group.world.coordinator, self._recent
        self._recent, self._current = (before[1], unit), None
        wanted = [unit]
        if not coordinator.is_scheduled:  # Then it goes by what followed the last time.
            self._units.successors[before] = unit
            wanted.append(self._units.successors.get(self._recent, unit))
        if unit in self._cache:
            coordinator.pass_by((kind, unit))
            self._current = self._current or self._cache[unit]
        if missing := {(kind, each) for each in wanted if each not in self._cache}:
            coordinator.request(missing)

    def serve(self, index: int, later: Iterator[int] | None) -> bool:
        self._scratch.keep_blocks(True)
        gathered, needed = self._hold(index), index == self._recent[1] and self._current is None
        is_scheduled = self._shard_group.world.coordinator.is_scheduled
        if self._is_tight and is_scheduled and index not in self._units.small:
            self._evict(keep=1)
            with suppress(torch.OutOfMemoryError):  # `leaf` tries again, where it may raise.
                if needed:
                    self._copy_out(gathered)
        if later is not None and index not in self._units.small:
            self._prefetch(later)
        if needed:
            self._current = gathered
        return needed

    def _prefetch(self, later: Iterator[int]) -> None:
        for unit in later:
            self._hold(unit)
            if unit not in self._units.small:
                return
        # Backward is about to end, with the gradients at their largest.
        self._scratch.keep_blocks(False)
        self._evict(keep=1)

    def settle(self) -> None:
        """A gather that has begun needs nothing more from any rank."""

    def abandon(self) -> None:
        self._abandoned, self._current, self._recent, self._kept = True, None, (-1, -1), {}
        with suppress(RuntimeError):  # If a rank was lost, the next round says which.
            for gathered in self._cache.values():
                self._drop(gathered)

    def _hold(self, unit: int) -> _Gathered:
        cache = self._cache
        if unit not in cache:
            self._count(unit)
            self._evict(keep=_CACHED_UNITS - (unit not in self._units.small))
            try:
                cache[unit] = gathered = self._allocate(unit)
            except RuntimeError as error:  # Out of memory.
                raise NotBegun(error) from error
            self._gather(unit, gathered)
            if self._abandoned:
                self._drop(gathered)
        cache.move_to_end(unit)
        return cache[unit]

    def _evict(self, keep: int) -> None:
        large = [] if self._keep else [u for u in self._cache if u not in self._units.small]
        for unit in large[: max(len(large) - keep, 0)]:
            self._wait(self._cache.pop(unit))

    def _drop(self, gathered: _Gathered) -> None:
        self._wait(gathered)
        gathered.transfers.clear()
        gathered.leaves.clear()

    def _wait(self, gathered: _Gathered) -> None:
        while gathered.uploads:
            self._shard_group.streams.wait(gathered.uploads.pop())
        if works := gathered.works.copy():
            gathered.works.clear()  # With gloo, a second wait for a transfer never ends.
            self._shard_group.wait(*works)

    def _allocate(self, unit: int) -> _Gathered:
        transfers = self._units.transfers[unit]
        return _Gathered(
            [(t, self._scratch.empty(t.shape, torch.uint8)) for t in transfers], [], [], {}
        )

    def _gather(self, unit: int, gathered: _Gathered) -> None:
        group = self._shard_group
        uploads = any(each.device != group.device for each, _ in gathered.transfers)
        with group.streams.uploading() if uploads else nullcontext():
            pairs = [(rows, each.own_row(rows, group.index)) for each, rows in gathered.transfers]
            gathered.works.extend(group.start_all_gathers(pairs))
            if uploads:
                self._last_upload = group.streams.record()
                gathered.uploads.append(self._last_upload)

    def _copy_out(self, gathered: _Gathered) -> None:
        self._wait(gathered)
        for transfer, rows in gathered.transfers:
            gathered.leaves.update(transfer.leaves(rows, self._scratch))
        gathered.transfers.clear()
