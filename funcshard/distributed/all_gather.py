"""Completing full weights through `torch.distributed`, after each rank has written its shards."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcshard.distributed.buckets import copy_out
from funcshard.distributed.layout import Layout, is_large
from funcshard.distributed.shard_group import ShardGroup
from funcshard.ops import ALIGN, foreach
from funcshard.runtime.device import Event, Streams

FullBuffers = Sequence[tuple[Layout, Tensor]]


class _Transfer(NamedTuple):
    names: Collection[str]
    rows: Tensor
    copy_in: Callable[[], None] | None = None
    """Fills this rank's row."""
    copy_out: Callable[[], None] | None = None
    """Both are `None` if the rows are the leaf itself."""


class Arrivals:
    """When each leaf of an all-gather on the side stream is ready."""

    def __init__(self, streams: Streams) -> None:
        self.number_of: dict[str, int] = {}
        """For each leaf, which of the transfers completes it."""
        self._streams = streams
        self._events: list[Event] = []
        self._awaited: dict[object, int] = {}

    def record(self, names: Collection[str]) -> None:
        self.number_of |= dict.fromkeys(names, len(self._events))
        self._events.append(self._streams.record())

    def wait(self, number: int | None = None) -> None:
        """Have the current stream wait for that transfer, or for all. The host goes on."""
        stream, number = (
            self._streams.current(),
            len(self._events) - 1 if number is None else number,
        )
        if self._awaited.get(stream, -1) < number:
            self._streams.wait(self._events[number])
            self._awaited[stream] = number


class AllGather:
    """A large leaf that divides evenly is gathered in place, and the rest a bucket at a time.

    `staging` has two rows, whose size is that of a bucket.
    """

    def __init__(self, shard_group: ShardGroup, buffers: FullBuffers, staging: Tensor) -> None:
        self._shard_group, self._most_bytes = shard_group, 2 * staging.nbytes
        self._transfers: list[_Transfer] = []
        for layout, buffer in buffers:
            small = {}
            for name, leaf in layout.leaves.items():
                full = layout.full(leaf, buffer)
                large = is_large(leaf, buffer.device) or full.nbytes > staging[0].nbytes
                if large and len(full) % shard_group.size == 0:
                    self._transfers.append(_Transfer([name], full.view(layout.ranks, -1)))
                else:
                    small[name] = full
            self._transfers += self._plan(small, *staging.view(buffer.dtype))
        self._planned = self._transfers
        shard_group.streams.share(staging, *(buffer for _, buffer in buffers))

    def _plan(self, leaves: dict[str, Tensor], space: Tensor, spare: Tensor) -> Iterator[_Transfer]:
        layout = self._shard_group.layout({name: full.shape for name, full in leaves.items()})
        for bucket in layout.buckets(len(space) - len(space) % (layout.ranks * ALIGN)):
            rows, own = space[: layout.ranks * bucket.width].view(layout.ranks, -1), []
            for name, piece in bucket.pieces.items():
                shard = leaves[name].view(-1)[layout.span(piece.leaf)][piece.low : piece.high]
                own.append((rows[layout.index, piece.at :][: len(shard)], shard))
            out = copy_out(layout, bucket, leaves, rows, spare)
            yield _Transfer(bucket.pieces, rows, foreach.planned_copy(own), out)

    def reorder(self, first_use: Mapping[str, Any]) -> None:
        """From now on, gather in this order. It must be the same on all ranks."""

        def place(transfer: _Transfer) -> Any:
            return min(map(first_use.__getitem__, transfer.names))

        self._transfers = sorted(self._planned, key=place)  # Ties go by no earlier order.

    def __call__(self) -> Arrivals:
        """Queue it all on the side stream. All ranks must call this in lockstep."""
        group, streams = self._shard_group, self._shard_group.streams
        arrivals = Arrivals(streams)
        in_flight: list[tuple[list[_Transfer], list]] = []

        def land(keep: int) -> None:
            while len(in_flight) > keep:
                batch, works = in_flight.pop(0)
                group.wait(*works)
                for copy in filter(None, (transfer.copy_out for transfer in batch)):
                    copy()
                arrivals.record([name for transfer in batch for name in transfer.names])

        with streams.beside():
            for batch in self._batches():
                shares_staging = in_flight and _is_staged(batch) and _is_staged(in_flight[-1][0])
                land(keep=0 if shares_staging else 1)
                for copy in filter(None, (transfer.copy_in for transfer in batch)):
                    copy()
                pairs = [(transfer.rows, transfer.rows[group.index]) for transfer in batch]
                in_flight.append((batch, group.start_all_gathers(pairs)))
            land(keep=0)
        return arrivals

    def _batches(self) -> Iterator[list[_Transfer]]:
        """Neighbours share a call up to a few buckets' size, but not the staging rows."""
        batch: list[_Transfer] = []
        for transfer in self._transfers:
            size = sum(each.rows.nbytes for each in (*batch, transfer))
            if batch and (size > self._most_bytes or (transfer.copy_out and _is_staged(batch))):
                yield batch
                batch = []
            batch.append(transfer)
        yield from filter(None, [batch])


def _is_staged(batch: list[_Transfer]) -> bool:
    return any(transfer.copy_out for transfer in batch)
