"""Completing whole buffers through `torch.distributed`, after each member has updated its shards.

A large leaf that divides evenly is gathered in place. The rest are copied through a box, a bucket
at a time. All views are made once, since a step would spend more on them than on the copies.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from funcshard.distributed.layout import Layout, travels_alone
from funcshard.distributed.team import Team
from funcshard.ops import ALIGN
from funcshard.ops.update import copy_each


class _Trip(NamedTuple):
    """One all-gather of `rows`. Each pair of views is a destination and its source."""

    rows: Tensor
    before: list[tuple[Tensor, Tensor]]
    after: list[tuple[Tensor, Tensor]]


class Publisher:
    def __init__(
        self, team: Team, wholes: Sequence[tuple[Layout, Tensor]], bucket_size: int, box: Tensor
    ) -> None:
        self._team = team
        self._large: list[Tensor] = []
        self._trips: list[_Trip] = []
        for layout, buffer in wholes:
            small = {}
            for name, leaf in layout.leaves.items():
                whole = layout.whole(leaf, buffer)
                if travels_alone(leaf, bucket_size) and len(whole) % team.size == 0:
                    self._large.append(whole.view(team.size, -1))
                else:
                    small[name] = whole
            self._trips += self._plan(small, box.view(buffer.dtype))

    def _plan(self, wholes: dict[str, Tensor], box: Tensor) -> Iterator[_Trip]:
        team = self._team
        layout = team.layout({name: whole.shape for name, whole in wholes.items()})
        for bucket in layout.buckets(len(box) - len(box) % (team.size * ALIGN)):
            trip = _Trip(box[: team.size * bucket.width].view(team.size, -1), [], [])
            for name, piece in bucket.pieces.items():
                part = wholes[name].view(-1)[layout.span(piece.leaf)][piece.low : piece.high]
                trip.before.append((trip.rows[team.index, piece.at :][: len(part)], part))
                trip.after.extend(layout.pairs(piece, wholes[name], trip.rows))
            yield trip

    def __call__(self) -> None:
        team = self._team
        team.drain()  # The box may be that of a bucket in flight.
        with team.world.session.lockstep():
            started = [team.start_all_gather(rows, rows[team.index]) for rows in self._large]
            team.wait(*(work for works in started for work in works))
            for rows, before, after in self._trips:
                _copy(before)
                team.wait(*team.start_all_gather(rows, rows[team.index]))
                _copy(after)


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    copy_each([place for place, _ in pairs], [source for _, source in pairs])
