"""Fitting one step function to a budget: measuring it, placing its state, and giving way.

A pass over microbatches that are larger than any before is *measured*: all blocks are recomputed,
and a meter refuses what would not fit. The next pass follows the plan that this gives.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from funcshard.memory import budget as budgets
from funcshard.memory import speeds
from funcshard.memory.choice import Choice, described
from funcshard.memory.choose import Cut, Decision, Problem, cuts
from funcshard.memory.load import Load, Size, covers
from funcshard.memory.placement import Placement
from funcshard.memory.usage import Usage
from funcshard.module.lean import can_lean
from funcshard.module.remat import recomputable_blocks
from funcshard.runtime.allocator import capped
from funcshard.runtime.messages import digest
from funcshard.state.cost import bytes_between_steps
from funcshard.state.move import move
from funcshard.state.storage import Storage

_TIGHT = 0.8
"""A plan that fills more of its room than this is metered once, in case the estimate is low."""


class Pass(NamedTuple):
    """How one attempt runs."""

    recomputed: Sequence[nn.Module]
    guard: Callable[[], AbstractContextManager[None]]
    """For each microbatch."""
    is_trial: bool
    """A meter cannot see into compiled code. So that is measured eagerly, and then runs again."""
    tag: str
    """Each placement has a schedule of its own."""


class Fit:
    """What is known of one step function on one state. It is the same on all ranks."""

    def __init__(self, name: str, storage: Storage, trains: bool, compiles: bool) -> None:
        budget = storage.config.budget
        assert budget is not None
        self._budget, self._trains, self._compiles = budget, trains, compiles
        self._key, self._offload_key = f"{name} in {budget.name}", f"offload in {budget.name}"
        self._lean_key = f"lean in {budget.name}"
        chooses = trains and storage.config.remat is None
        self.blocks = recomputable_blocks(storage.model.slots) if chooses else {}
        self._usage: Usage | None = None
        self._measured: list[Size] = []
        self._decision: Decision | None = None
        self._is_settled = self._is_checked = False
        """Whether a decision has been made from this usage, and whether a pass has borne it out."""
        self._next: Placement | None = None
        self._ceiling = self._most = math.inf
        """Limits on the peak and on a microbatch, once more has run out against expectation."""
        self._tried: int | None = None
        """A capacity that no pass has borne out yet."""
        self._load, self._was_measuring = Load(), True
        """Those of the last attempt."""
        self.wanted = self.others = 0
        """What that needed at least, if the meter refused it, and how much is not the state's."""

    def capacity(self, storage: Storage) -> int | None:
        """The most elements in a microbatch, if funcshard chooses that and has done so."""
        return self._tried or storage.plans.get(self._key)

    def is_lean(self, storage: Storage) -> bool:
        return self._trains and self._lean_key in storage.plans

    @property
    def may_split(self) -> bool:
        return self._load.may_split

    @property
    def microbatches(self) -> int:
        """In the last attempt."""
        return self._load.microbatches

    def has_measured(self, sizes: Sequence[Size]) -> bool:
        return all(covers(self._measured, size) for size in sizes)

    @contextmanager
    def running(
        self,
        storages: Sequence[Storage],
        load: Load,
        sizes: Sequence[Size],
        is_first: bool,
        repeats: bool,
    ) -> Iterator[Pass]:
        """All ranks enter with one `load`. The state moves only before an update's first pass.

        Unless the pass `repeats` after a shortage, it is measured with the most room that can be.
        """
        storage = storages[0]
        self._load, self._was_measuring, self.wanted = load, load.is_new, 0
        if load.is_new and is_first and not repeats:
            self._next = storage.footprint.within(0, storage.offload)
        with capped(storage.shard_group.device, self._budget.bytes + storage.model.spare):
            if is_first:
                self._place(storages)
            decision = None if self._was_measuring else self._decision
            if decision and decision.option.placement != storage.placement:
                decision = None
            kept = set(decision.kept) if decision else ()
            blocks = [block for at, block in enumerate(self.blocks.values()) if at not in kept]
            tag = digest(storage.placement)[:6]
            if not self._was_measuring and (decision is None or self._is_checked):
                yield Pass(blocks, nullcontext, False, tag)
                return
            with self._metering(storages, blocks, sizes, is_first) as (meter, guard):
                yield Pass(blocks, guard, self._was_measuring and self._compiles, tag)
            if self._was_measuring:
                self._learn(storages, meter.usage(), sizes)
            else:
                self._is_checked = True

    @contextmanager
    def _metering(
        self,
        storages: Sequence[Storage],
        blocks: list[nn.Module],
        sizes: Sequence[Size],
        is_first: bool,
    ) -> Iterator[tuple[Any, Callable[[], AbstractContextManager[None]]]]:
        from funcshard.memory.meter import Meter  # It imports modules that nothing else needs.

        storage, device = storages[0], storages[0].shard_group.device
        footprint = storage.footprint
        option = footprint.option(storage.placement)
        taken = option.held + option.gathered + footprint.row * self._trains
        if not is_first and device.type == "cpu":  # A GPU's allocator has counted these.
            taken += footprint.gradients(storage.offload, single=False) * self._trains
        meter, seen = Meter(device, self._room(storages) - taken), list[Size]()

        def guard() -> AbstractContextManager[None]:
            """The second microbatch has the gradient beside it. Then only a larger one is news."""
            if len(seen) == len(sizes):  # Gradient hooks run after the last.
                return nullcontext()
            size = sizes[len(seen)]
            is_news = len(seen) < 2 or not covers(seen, size)
            seen.append(size)
            return meter.microbatch(size["elements"]) if is_news else nullcontext()

        with ExitStack() as stack:
            stack.callback(lambda: setattr(self, "wanted", meter.refused and meter.refused + taken))
            stack.enter_context(meter.following(blocks))
            yield meter, guard

    def _room(self, storages: Sequence[Storage]) -> int:
        """For the state and its pass, on the rank that has the least."""
        (storage, *rest), limit = storages, self._budget.bytes
        if (device := storage.shard_group.device).type == "cpu":
            others = sum(map(bytes_between_steps, rest))
        else:
            gc.collect()
            held = storage.footprint.held(storage.placement) + storage.model.spare
            others = max(torch.cuda.memory_allocated(device) - held, 0)
            limit = min(limit, budgets.available(device) - storage.model.spare)
        mine = [int(limit * self._budget.share) - others, others]
        room, self.others = min(storage.coordinator.exchange(mine))
        return room

    def _place(self, storages: Sequence[Storage]) -> None:
        storage, footprint = storages[0], storages[0].footprint
        offload = self._offload_key in storage.plans
        if self._trains and (offload or storage.offload) and not self._next:
            first = footprint.first(self._budget, offload)  # A load may have brought another.
            if first.offload != storage.offload:
                self._forget(first)
        if placement := self._next:
            self._next, self._was_measuring = None, True
            move(storage, placement, self._room(storages))
        is_current = self._decision and self._decision.option.placement == storage.placement
        if self._was_measuring or is_current:
            return
        room, problem = self._room(storages), self._problem(storages)
        cut, now = [self._cut()], storage.placement
        limit = min(room, self._ceiling)
        decision = problem.choose(cut, [footprint.option(now)], limit, now)
        # Only new knowledge brings weights back, so two steps on one state never undo each other.
        if decision.peak > limit or not (self._is_settled or (storage.names and not self._trains)):
            options = [*footprint.options(storage.offload), decision.option]
            decision = problem.choose(cut, options, limit, now)
        self._decision, self._is_settled = decision, True
        self._is_checked = self._compiles or decision.peak < _TIGHT * room
        self._show(storage, decision)
        move(storage, decision.option.placement, room)

    def _cut(self) -> Cut:
        assert self._usage is not None
        accumulates = any(size["accumulates"] for size in self._measured)
        return Cut(max(self._load.microbatches, 1 + accumulates), self._usage.elements)

    def _problem(self, storages: Sequence[Storage]) -> Problem:
        storage = storages[0]
        model, group, config = storage.model, storage.shard_group, storage.config
        if model.speeds is None:
            spare = self._room(storages) - storage.footprint.held(storage.placement)
            through_peers = config.transport == "peer"
            model.speeds = speeds.measure(
                group, config.precision.compute, spare // 2, through_peers
            )
        assert self._usage is not None
        work = speeds.work_of_a_byte(group.device)
        return Problem(storage.footprint, self._usage, model.speeds, work, self._trains)

    def _show(self, storage: Storage, decision: Decision) -> None:
        if self._trains:
            model, memory = storage.model, self._budget.bytes
            blocks = list(self.blocks), model.recomputed_names
            model.choice = Choice.of(decision, storage.footprint, *blocks, memory, self.others)

    def _learn(self, storages: Sequence[Storage], usage: Usage, sizes: Sequence[Size]) -> None:
        """All ranks plan for the one that needed the most."""
        storage, load = storages[0], self._load
        exchange = storage.coordinator.exchange
        peaks = exchange(usage.peak)
        is_largest = peaks.index(max(peaks)) == storage.shard_group.world.rank
        usages, everyones = zip(*exchange([usage if is_largest else None, sizes]), strict=True)
        if self._usage is None or max(peaks) > self._usage.peak:
            self._usage = Usage(*next(filter(None, usages)))
            self._decision, self._is_settled = None, False
        for size in (size for each in everyones for size in each):
            self._measured += [] if covers(self._measured, size) else [size]
        capacity, self._tried = self._tried, None
        if load.may_split and self._key not in storage.plans:
            capacity = self._choose_capacity(storages)
        if capacity:
            storage.set_plans({**storage.plans, self._key: capacity})

    def _choose_capacity(self, storages: Sequence[Storage]) -> int:
        """This changes results, so it is chosen once, and checkpoints keep it."""
        storage, load = storages[0], self._load
        room, problem = min(self._room(storages), self._ceiling), self._problem(storages)
        ways = [cut for cut in cuts(load.rows, load.elements) if cut.elements <= self._most]
        now = storage.placement
        options = [storage.footprint.option(now)]
        options += storage.footprint.options(storage.offload) * self._trains
        decision = problem.choose(ways or [self._cut()], options, room, now)
        if decision.cut.microbatches != load.microbatches:
            self._show(storage, decision)
            self._forget(decision.option.placement)
        return int(min(problem.capacity(decision, room), self._most))

    def _forget(self, placement: Placement | None = None) -> None:
        """The next pass is measured, with this `placement`."""
        self._usage, self._decision, self._measured, self._next = None, None, [], placement

    def give_way(self, storage: Storage, was_foreseen: bool) -> bool:
        """After a shortage, make the next attempt more frugal, or return that none can be."""
        decision = None if self._was_measuring else self._decision
        self._forget()
        if decision:
            activations = decision.peak - decision.option.held
            lower = max(activations / (16 if was_foreseen else 4), decision.peak / 50)
            self._ceiling = min(self._ceiling, decision.peak) - lower
            return True
        if not self._was_measuring:
            return True
        # What changes a result comes last, unless it has not been chosen yet.
        ways = [self._move_weights, self._halve]
        if self._key not in storage.plans:
            ways.reverse()
        return any(way(storage, was_foreseen) for way in (*ways, self._lean, self._offload))

    def _move_weights(self, storage: Storage, was_foreseen: bool) -> bool:
        footprint, offload = storage.footprint, storage.offload
        now, least = map(footprint.option, (storage.placement, footprint.within(0, offload)))
        movable = now.held + now.gathered - least.held - least.gathered
        if movable > 0:
            stays = movable / 2 if movable > self._budget.bytes / 4 else 0
            self._next = footprint.within(least.held + least.gathered + stays, offload)
        return movable > 0

    def _halve(self, storage: Storage, was_foreseen: bool) -> bool:
        load = self._load
        if not load.may_split or load.microbatches >= load.rows:
            return False
        self._tried = max(load.largest // 2, 1)
        if not was_foreseen:
            self._most = self._tried
        return True

    def _lean(self, storage: Storage, was_foreseen: bool) -> bool:
        """Tiles round differently, so checkpoints keep this choice."""
        blocks = [*self.blocks.values(), *storage.model.recomputed]
        if (
            not self._trains
            or self.is_lean(storage)
            or not can_lean(blocks, storage.config.has_host)
        ):
            return False
        storage.set_plans({**storage.plans, self._lean_key: 1})
        return True

    def _offload(self, storage: Storage, was_foreseen: bool) -> bool:
        if not (self._trains and storage.offload < storage.footprint.offloads[-1]):
            return False
        storage.set_plans({**storage.plans, self._offload_key: 1})
        self._next = storage.footprint.within(0, offload=True)
        return True

    def leave_out(self, kinds: set[str]) -> None:
        """Blocks of these classes, or all of them for `""`, cannot be recomputed."""
        blocks = self.blocks.items() if "" not in kinds else ()
        self.blocks = {name: block for name, block in blocks if type(block).__name__ not in kinds}
        self._forget()

    def start_over(self) -> None:
        """Nothing has fitted, so what was tried says nothing of another batch."""
        self._tried, self._ceiling, self._most = None, math.inf, math.inf
        self._forget()

    def described(self, storage: Storage) -> str:
        """The last attempt."""
        count = self._load.microbatches
        phrases = [f"{count} microbatches"] * (self._load.may_split and count > 1)
        phrases += [f"all {len(self.blocks)} blocks recomputed"] * bool(self.blocks)
        if self.is_lean(storage):
            phrases += ["their inputs on the host"] * storage.config.has_host + ["tokens in tiles"]
        phrases += described(storage.footprint, storage.placement)
        return ", ".join(phrases) or "an empty cache"
