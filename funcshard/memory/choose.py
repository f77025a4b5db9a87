"""Choosing the fastest way to run a pass within a number of bytes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from funcshard.memory.placement import Footprint, Option, Placement
from funcshard.memory.speeds import GATHER, LAUNCH, Speeds
from funcshard.memory.usage import Usage


class Cut(NamedTuple):
    """A way to run a batch."""

    microbatches: int
    elements: int
    """In the largest."""


def cuts(rows: int, elements: int) -> Iterator[Cut]:
    """Each number of microbatches that makes the largest smaller, for a batch of `elements`."""
    for count in sorted({-(-rows // size) for size in range(1, rows + 1)}):
        yield Cut(count, -(-rows // count) * -(-elements // rows))


class Decision(NamedTuple):
    option: Option
    cut: Cut
    kept: list[int]
    """The blocks that are not recomputed."""
    peak: int
    seconds: float


class Problem(NamedTuple):
    footprint: Footprint
    usage: Usage
    speeds: Speeds
    work_of_a_byte: int
    trains: bool

    def choose(
        self, cuts: Sequence[Cut], options: Sequence[Option], room: float, now: Placement | None
    ) -> Decision:
        """The fastest decision within `room`, or else the smallest, for a state placed `now`."""
        decisions = [self._choose(cut, options, room, now) for cut in cuts]
        fitting = [decision for decision in decisions if decision.peak <= room]
        smallest = min(decisions, key=lambda decision: decision.peak)
        return min(fitting, key=lambda decision: decision.seconds, default=smallest)

    def _choose(
        self, cut: Cut, options: Sequence[Option], room: float, now: Placement | None
    ) -> Decision:
        peaks, seconds = self.peaks(cut, options, now), self._seconds(cut, options)
        fits = peaks <= room
        scores = np.where(fits, seconds, np.inf) if fits.any() else peaks
        # Of equals, the last keeps the most.
        last = scores.size - 1 - scores.ravel()[::-1].argmin()
        at = kept, option = divmod(int(last), len(options))
        return Decision(options[option], cut, self.usage.order[:kept], int(peaks[at]), seconds[at])

    def peaks(self, cut: Cut, options: Sequence[Option], now: Placement | None) -> np.ndarray:
        """A row for each number of blocks that are kept, and a column for each option."""
        footprint, offload = self.footprint, options[0].placement.offload
        accumulates = self.trains and cut.microbatches > 1
        shards = footprint.gradients(offload, single=False) if accumulates else None
        passing = self.usage.peaks(cut.elements, shards) + footprint.row * self.trains
        single = footprint.is_alone and not accumulates
        updating = footprint.updating(offload, single) * self.trains
        moving = [footprint.moving * (now not in (None, o.placement)) for o in options]
        held, gathered = np.array([(o.held, o.gathered) for o in options]).T
        return held + np.maximum(gathered + passing[:, None], np.maximum(moving, updating))

    def _seconds(self, cut: Cut, options: Sequence[Option]) -> np.ndarray:
        """The host, the device and the transfers run side by side, though not perfectly. So a
        microbatch takes the root of their squares: more than the longest, less than their sum."""
        parts, speeds = self.footprint.parts, self.speeds
        work, operators = self.usage.efforts()[:, :, None]
        # Each microbatch reads the weights twice, and adds to the gradient.
        traffic = sum(2 * part.full + 3 * part.gradient for part in parts)
        device = (work * cut.elements + traffic * self.work_of_a_byte) / speeds.flops
        costs = [(o.uploaded, o.received, o.leaves) for o in options]
        uploaded, received, leaves = np.array(costs, dtype=float).T
        reduced = sum(part.full - part.shard for part in parts if part.trains) * self.trains
        times = (
            device,
            operators * LAUNCH + leaves * GATHER,
            uploaded / speeds.upload,
            (received + reduced) / speeds.link,
        )
        power = 2 if speeds.overlaps else 1
        return cut.microbatches * sum(each**power for each in times) ** (1 / power)

    def capacity(self, decision: Decision, room: float) -> int:
        """The largest microbatch that `decision` has room for."""

        def fits(elements: int) -> bool:
            peaks = self.peaks(decision.cut._replace(elements=elements), [decision.option], None)
            return bool(peaks[len(decision.kept), 0] <= room)

        size = decision.cut.elements
        for bit in reversed(range(40)):
            size += fits(size + (1 << bit)) << bit
        return size
