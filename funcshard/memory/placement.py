"""Where a state's weights and optimizer state live, and what each choice costs a rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from funcshard.memory.budget import Budget


class Home(IntEnum):
    """From the most frugal to the fastest."""

    HOST = 0
    SHARDED = 1
    WHOLE = 2


class Placement(NamedTuple):
    homes: tuple[Home, ...]
    """Of each parameter group, and then of each unit's frozen leaves."""
    offload: bool
    """Whether masters, moments, averages and gradients are on the host."""

    def moved(self, part: int, home: Home) -> "Placement":
        return self._replace(homes=(*self.homes[:part], home, *self.homes[part + 1 :]))


class Part(NamedTuple):
    """Leaves that move together. Sizes are a rank's bytes."""

    names: list[str]
    homes: Sequence[Home]
    """Those that it may have."""
    trains: bool
    full: int
    shard: int
    """Those two are of its weights, in the dtype that forward uses."""
    by_unit: dict[int, tuple[int, int]]
    """What it adds to each gathered unit, and how much of that is then copied out."""
    masters: dict[Home, int] = {}  # noqa: RUF012 (never written)
    """Where the weights are not their own."""
    optimizer: int = 0
    gradient: int = 0
    """In the masters' dtype."""

    def weights(self, home: Home) -> int:
        return (0, self.shard, self.full)[home]


class Option(NamedTuple):
    """A placement with its costs."""

    placement: Placement
    held: int
    """On the device, between steps."""
    gathered: int
    """The most that gathered units add to that."""
    uploaded: int
    received: int
    """From the host and from other ranks, in a forward and backward."""
    leaves: int
    """How many are gathered."""


@dataclass(frozen=True, eq=False)
class Footprint:
    """The sizes of one state's parts."""

    parts: list[Part]
    fixed: int
    """Buffers, the transport's memory, and frozen leaves that cannot be sharded."""
    offloads: Sequence[bool]
    """The values that `Placement.offload` may have."""
    is_alone: bool
    """Whether the job has one rank."""
    keeps_gathered: bool
    is_tight: bool
    downloads: bool
    """Whether `offload` sends gradients to the host during backward."""
    row: int
    """A rank's part of the largest bucket. Summing one takes as much again."""
    rule_scratch: int
    """What the update allocates, unless it is a kernel."""
    _options: dict[bool, list[Option]] = field(default_factory=dict)

    def least(self, offload: bool) -> Placement:
        """A trainable weight is on the host only with its master, which the update reads."""
        allowed = ([h for h in p.homes if h or offload or not p.trains] for p in self.parts)
        return Placement(tuple(map(min, allowed)), offload)

    def held(self, placement: Placement) -> int:
        pairs = list(zip(self.parts, placement.homes, strict=True))
        weights = sum(part.weights(home) for part, home in pairs)
        optimizer = sum(part.optimizer + part.masters.get(home, 0) for part, home in pairs)
        return self.fixed + weights + (0 if placement.offload else optimizer)

    def gradients(self, offload: bool, single: bool) -> int:
        """With a `single` microbatch on all ranks, they stay in the dtype of the weights."""
        if offload and self.downloads:
            return 0
        return sum(p.shard if single else p.gradient for p in self.parts if p.trains)

    def updating(self, offload: bool, single: bool) -> int:
        """What the update needs. From the host, a group's masters pass through the device."""
        passing = max((part.gradient for part in self.parts), default=0)
        return self.gradients(offload, single) + (passing if offload else self.rule_scratch)

    @cached_property
    def moving(self) -> int:
        """A part that is gathered for good keeps its shards until that is done."""
        return max((part.shard for part in self.parts if part.shard < part.full), default=0)

    def gathered(self, placement: Placement) -> int:
        """The unit in use, with its copy or the prefetched unit. Small ones stay."""
        sizes, copied = self._by_unit @ (np.array(placement.homes) < Home.WHOLE)
        if self.keeps_gathered:
            return int(sizes.sum() + copied.max())
        ordered = np.sort(sizes)
        totals = ordered.cumsum()
        small = totals[totals <= ordered[-1] / 16].max(initial=0)
        others = np.where(sizes == ordered[-1], ordered[-2], ordered[-1])
        both = np.maximum(copied, others) if self.is_tight else copied + others
        return int((sizes + both).max() + small)

    @cached_property
    def _by_unit(self) -> np.ndarray:
        units = max((unit for part in self.parts for unit in part.by_unit), default=0) + 2
        sizes = np.zeros((2, units, len(self.parts)))
        for number, part in enumerate(self.parts):
            for unit, pair in part.by_unit.items():
                sizes[:, unit, number] = pair
        return sizes

    def option(self, placement: Placement) -> Option:
        pairs = list(zip(self.parts, placement.homes, strict=True))
        uploaded = sum(part.shard for part, home in pairs if home is Home.HOST)
        received = sum(part.full - part.shard for part, home in pairs if home < Home.WHOLE)
        held, gathered = self.held(placement), self.gathered(placement)
        leaves = sum(len(part.names) for part, home in pairs if home < Home.WHOLE)
        return Option(placement, held, gathered, 2 * uploaded, 2 * received, leaves)

    def options(self, offload: bool) -> list[Option]:
        """The placements worth trying, from the most frugal up."""
        if offload not in self._options:
            # Which way is better depends on whether other ranks or the host are further away.
            ways = [Home.SHARDED, Home.WHOLE], [Home.WHOLE]
            placements = (p for homes in ways for p in self._promoting(self.least(offload), homes))
            self._options[offload] = list(map(self.option, dict.fromkeys(placements)))
        return self._options[offload]

    def _promoting(self, placement: Placement, homes: list[Home]) -> Iterator[Placement]:
        """Tiny parts go first, since each transfer has a fixed cost. Then the largest go, which
        shrinks the gathered units. Equals are spread out, so that transfers overlap compute."""
        largest = max((part.full for part in self.parts), default=0)

        def order(number: int) -> tuple:
            part = self.parts[number]
            is_tiny = part.full < largest / 64
            return not is_tiny, part.trains, -part.full.bit_length(), f"{number:020b}"[::-1]

        yield placement
        for home in homes:
            for number in sorted(range(len(self.parts)), key=order):
                if home in self.parts[number].homes and home > placement.homes[number]:
                    yield (placement := placement.moved(number, home))

    def within(self, size: float, offload: bool) -> Placement:
        """The placement that holds the most within `size` bytes, or else the most frugal."""
        options = self.options(offload)
        fitting = [option for option in options if option.held + option.gathered <= size]
        frugal = min(options, key=lambda option: option.held + option.gathered)
        return min(fitting, key=lambda o: (o.uploaded, o.received), default=frugal).placement

    def without_activations(self, offload: bool) -> int:
        """The least that a step needs."""
        option = self.option(self.within(0, offload))
        backward = option.gathered + self.gradients(offload, self.is_alone)
        return option.held + max(backward, self.updating(offload, self.is_alone))

    def first(self, budget: Budget, offload: bool = False) -> Placement:
        """For a step that has not been measured. It leaves half the room to that, if it can."""
        room = budget.usable - budget.taken
        for each in self.offloads[-1:] if offload else self.offloads:
            if (least := self.without_activations(each)) <= room:
                return self.within(room / 2 - self.gradients(each, self.is_alone), each)
        raise ValueError(budget.too_small(least + budget.taken, "and activations come on top"))

    def stages(self, start: Placement, end: Placement, room: int) -> Iterator[Placement]:
        """The way from `start` to `end`. Each stage holds its old and its new memory at once."""
        now = stage = start._replace(offload=start.offload or end.offload)
        if now != start:
            yield now
        changed = [number for number, home in enumerate(end.homes) if home != start.homes[number]]
        size = self.held(now)
        for number in sorted(changed, key=lambda n: end.homes[n] > start.homes[n]):
            part, home = self.parts[number], end.homes[number]
            extra = part.weights(home) + (0 if now.offload else part.masters.get(home, 0))
            if size + extra > room and stage != now:
                yield (now := stage)
                size = self.held(now)
            stage, size = stage.moved(number, home), size + extra
        yield from [each for each in dict.fromkeys([stage, end]) if each != now]
