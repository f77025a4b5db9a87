"""Reading sharded leaves in full between calls, on any rank and in any order.

A rank that lacks a leaf asks for it when the ranks next meet, and all gather it then, whatever
call they came for. So ranks that read the same leaves serve each other. A rank that is busy
elsewhere, as in `torch.distributed.barrier`, sends its watchdog thread to the meeting. The shards
then travel through host memory, since that rank's GPU may be waiting in a collective.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from funcshard.distributed.coordinator import NotBegun
from funcshard.distributed.layout import Layout
from funcshard.ops import foreach

CACHE_BYTES = 1 << 30
"""How much of what was gathered stays on the device until the next step."""
_CHUNKS = 1 << 16
"""A request's number is that of a `Readable` times this, plus that of its chunk."""


class _Group(Protocol):
    device: Any
    size: int
    ranks: tuple[int, ...]

    def start_all_gather(self, rows: Tensor, mine: Tensor) -> list[Any]: ...
    def wait(self, *works: Any) -> None: ...


class Readable:
    """The leaves in a flat buffer. Neighbours are gathered together, as a chunk."""

    def __init__(
        self,
        group: _Group,
        layout: Layout,
        buffer: Tensor,
        is_full: bool,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self._group, self._layout, self._buffer, self._is_full = group, layout, buffer, is_full
        self.device, self.cache_bytes = group.device, cache_bytes

    @cached_property
    def chunks(self) -> list[list[str]]:
        blank, leaves = self._buffer.new_empty((), device="meta"), self._layout.leaves
        batches = foreach.batches({name: blank.expand(leaf.shape) for name, leaf in leaves.items()})
        return list(map(list, batches))

    @cached_property
    def chunk_of(self) -> dict[str, int]:
        return {name: number for number, names in enumerate(self.chunks) for name in names}

    def gather(self, chunk: int, everyone: _Group | None) -> dict[str, Tensor]:
        """All ranks call this in lockstep. It goes through the group of `everyone`, if given."""
        group, layout, size = everyone or self._group, self._layout, self._group.size
        leaves = [layout.leaves[name] for name in self.chunks[chunk]]
        widths = [leaf.width for leaf in leaves]
        try:
            mine = self._buffer.new_empty(sum(widths), device=group.device)
            rows = mine.new_empty(group.size, len(mine))
            full = {leaf.name: mine.new_empty(size, leaf.width) for leaf in leaves}
        except RuntimeError as error:  # Out of memory.
            raise NotBegun(error) from error
        for leaf, place in zip(leaves, mine.split(widths), strict=True):
            if self._is_full:
                shard = layout.full(leaf, self._buffer)[layout.rows(leaf)]
            else:
                shard = layout.shard(leaf, self._buffer)
            place[: shard.numel()] = shard.view(-1)
        if len(mine):
            group.wait(*group.start_all_gather(rows, mine))
            rows = rows[list(self._group.ranks)] if everyone else rows
            foreach.split_columns(rows, list(full.values()))
        return {x.name: full[x.name].view(-1)[: x.shape.numel()].view(x.shape) for x in leaves}


class Reads:
    """All that this rank may be asked for, and what it has gathered of that."""

    size = 0
    """No schedule lists a read."""

    def __init__(self) -> None:
        self.shared: dict[int, list[Readable]] = {}
        """By their first number. They stay until all ranks have `released` them, since one rank
        may still be saving a model when the others have returned from `main`."""
        self.released: set[int] = set()
        self.wanted: int | None = None
        """The request that this rank is waiting for."""
        self.through: _Group | None = None
        """The group that the requests of this call go through, if not their own."""
        self.writes = 0
        """How often this rank has changed its shards since all ranks last took up their edits."""
        self.settled: Any = None
        """An event after the last change that a call made to the shards."""
        self.pinned = WeakTensorKeyDictionary()
        """The values of the lazy tensors whose address was taken."""
        self.addresses: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        """The same values, by leaf."""
        self._known: weakref.WeakValueDictionary[int, Readable] = weakref.WeakValueDictionary()
        self._cache: OrderedDict[int, dict[str, Tensor]] = OrderedDict()
        self._call, self._next = 0, 0

    def share(self, owner: object, readables: Iterable[Readable], call: int) -> dict[Readable, int]:
        """Number `readables`, and serve them while any rank has its `owner`. All ranks do this."""
        if call != self._call:  # Numbers start from the call's, so a failure leaves no offset.
            self._call, self._next = call, call * _CHUNKS
        numbers = {readable: self._next + index for index, readable in enumerate(readables)}
        if numbers:
            self._known.update({number: readable for readable, number in numbers.items()})
            self.shared[self._next] = list(numbers)
            weakref.finalize(owner, self.released.add, self._next).atexit = False
            self._next += len(numbers)
        return numbers

    def drop(self, released: Iterable[Iterable[int]]) -> None:
        """Given what each rank has released."""
        for number in set.intersection(*map(set, released)):
            self.released.discard(number)
            self.shared.pop(number, None)

    @staticmethod
    def request_for(number: int, chunk: int) -> int:
        return number * _CHUNKS + chunk

    def cached(self, request: int) -> dict[str, Tensor] | None:
        if request in self._cache:
            self._cache.move_to_end(request)
        return self._cache.get(request)

    def note_write(self) -> None:
        self.writes += 1
        self.forget()

    def forget(self) -> None:
        """Some leaves have changed, or a step needs the memory."""
        self._cache.clear()
        if self.addresses:
            self.addresses.clear()
            self.pinned = WeakTensorKeyDictionary()

    def serve(self, index: int, later: Iterator[int] | None) -> bool:
        number, chunk = divmod(index, _CHUNKS)
        leaves = self._known[number].gather(chunk, self.through)
        if index == self.wanted:
            device = self._known[number].device
            self._cache[index] = {name: leaf.to(device) for name, leaf in leaves.items()}
            sizes = [sum(t.nbytes for t in each.values()) for each in self._cache.values()]
            while len(sizes) > 2 and sum(sizes) > self._known[number].cache_bytes:
                self._cache.popitem(last=False)
                del sizes[0]
        return False

    def settle(self) -> None:
        """A read is complete once it is served."""

    def abandon(self) -> None:
        """It holds nothing for the rank that has failed."""
