"""Running a call within its state's budget, and repeating it if any rank runs out of memory.

A call changes no state before its commit point, and a failure is raised on all ranks. So all can
give way together, and start again.
"""

import gc
import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from funcshard.data.batch import Microbatches, Split, Splitter, tensors_of
from funcshard.memory.budget import REFUSED, is_out_of_memory
from funcshard.memory.choose import Cut, Problem
from funcshard.memory.load import Load, Size, size_of
from funcshard.memory.speeds import Speeds
from funcshard.module.remat import accessors, generators_in, refused_block
from funcshard.module.slots import writes_to
from funcshard.runtime.tracebacks import format_error
from funcshard.state.state import State, opened, storage_behind
from funcshard.state.storage import Storage
from funcshard.step.fit import Fit
from funcshard.step.inputs import Arguments, Inputs, LossFn, Opener

logger = logging.getLogger("funcshard")

T = TypeVar("T")


class _Again(BaseException):
    """All ranks raise this after the same call. No `except Exception` of a trainer catches it."""

    def __init__(self, error: Exception | None) -> None:
        self.error = error


class Fitter:
    """Opens the calls of one step function. Without a budget, it is only `open_call`.

    Args:
        trial: What runs in place of a compiled call that would commit, to be measured.
    """

    def __init__(
        self,
        open_call: Opener,
        loss_fn: LossFn | None,
        compiles: bool = False,
        trial: Callable[[Inputs], Any] | None = None,
    ) -> None:
        self._trial = trial
        self._open, self._loss_fn, self._compiles = open_call, loss_fn, compiles
        self._refused: set[str] = set()
        self._batch: list[tuple[Tensor, int]] = []
        """The tensors of the call in hand, with their versions."""
        self._writes, self._has_written, self._has_spare_try = 0, False, True
        self._largest: tuple[Any, int, Arguments] | None = None

    def _fit(self, storage: Storage) -> Fit:
        fits = storage.model.fits.setdefault(self, {})
        if (footprint := storage.footprint) not in fits:
            name, trains = self._open.name, self._open.trains
            name += " evaluated" * (not trains)
            fits[footprint] = Fit(name, storage, trains, self._compiles)
        return fits[footprint]

    def __call__(
        self,
        run: Callable[[Inputs], T],
        state: State,
        call: str,
        splitter: Splitter,
        batch: Any,
        args: tuple,
        kwargs: dict,
    ) -> T:
        if not has_budget(state):
            if splitter.is_auto:
                raise ValueError(
                    "microbatches='auto' needs a budget. Pass memory='auto' to fs.init."
                )
            with self._open(state, call, partial(splitter, batch), args, kwargs) as inputs:
                return run(inputs)
        drawn: list[Split] = []
        may_split = splitter.is_auto and not isinstance(batch, Microbatches)

        def split() -> Split:
            if not drawn:  # A loader gives its items only once.
                parts = list(splitter(batch).parts)
                drawn.append(Split(parts, len(parts)))
            [whole], storage = drawn, storage_behind(state)
            if may_split and whole.size and (capacity := self._fit(storage).capacity(storage)):
                [(_, rows)] = whole.parts
                in_a_row = -(-size_of(tensors_of(batch))["elements"] // rows)
                return splitter(batch, -(-rows // max(capacity // in_a_row, 1)))
            return whole

        closure = [cell.cell_contents for cell in _filled_cells(self._loss_fn)]
        generators = [random, np.random, *generators_in([*args, *kwargs.values(), *closure])]
        draws = [(set_state, get()) for get, set_state in map(accessors, generators)]

        def attempt(is_repeat: bool) -> T:
            for set_state, before in draws if is_repeat else ():
                set_state(before)
            with self.opened(state, call, split, args, kwargs, may_split=may_split) as inputs:
                return ((inputs.is_trial and self._trial) or run)(inputs)

        return self.repeating(state, attempt)

    @contextmanager
    def opened(
        self,
        state: State,
        call: str,
        split_batch: Callable[[], Split],
        args: tuple,
        kwargs: dict,
        *,
        tell: Any = None,
        may_split: bool = False,
        window: tuple[bool, bool] = (True, True),
        repeats: bool = True,
    ) -> Iterator[Inputs]:
        """One attempt, inside `repeating` if it `repeats`, and otherwise inside `once`.

        `window` says whether it is its update's first, and its last.
        """
        if not has_budget(state):
            with self._open(state, call, split_batch, args, kwargs, lambda *_: tell) as inputs:
                yield inputs
            return
        sizes: list[Size] = []

        def offer(arguments: Arguments, split: Split) -> list[Any]:
            parts = [(tensors_of(batch), int(rows), batch) for batch, rows in split.parts]
            accumulates = self._open.trains and (len(parts) > 1 or not all(window))
            sizes[:] = [size_of(tensors, accumulates) for tensors, *_ in parts]
            counts = [size["elements"] for size in sizes]
            self._batch += [
                (t, writes_to(t)) for ts, *_ in parts for t in ts if not t.is_inference()
            ]
            if counts:
                self._largest = parts[counts.index(max(counts))][2], max(counts), arguments
            is_new = not self._fit(arguments.storages[0]).has_measured(sizes)
            rows = sum(rows for _, rows, _ in parts)
            load = Load(is_new, may_split, len(parts), rows, sum(counts), max(counts, default=0))
            return [tell, load]

        began: tuple[Storage, int] | None = None
        try:
            with self._open(state, call, split_batch, args, kwargs, offer) as inputs:
                storage, storages = inputs.storage, inputs.arguments.storages
                began, fit = (storage, storage.version), self._fit(storage)
                told, loads = zip(*inputs.offers, strict=True)
                running = fit.running(storages, Load.of_all(loads), sizes, window[0], repeats)
                with self._as_shortage(fit), running as how:
                    yield inputs._replace(
                        name=inputs.name and f"{inputs.name} {how.tag}",
                        offers=told,
                        guard=how.guard,
                        recomputed=how.recomputed,
                        is_trial=how.is_trial,
                        is_lean=fit.is_lean(storage),
                    )
        except torch.OutOfMemoryError as error:
            world = storage_behind(state).shard_group.world
            is_committed = began is not None and began[0].version != began[1]
            if is_committed or world.is_in_call or (world.channel and world.channel.lost):
                raise
            raise _Again(error) from None
        if how.is_trial:
            raise _Again(None)

    @contextmanager
    def _as_shortage(self, fit: Fit) -> Iterator[None]:
        """Other ranks hear only the type of an error, so all that another attempt cures has one."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if fit.blocks and (kind := refused_block(error)) is not None:
                self._refused.add(kind)
            elif isinstance(error, torch.OutOfMemoryError) or not is_out_of_memory(error):
                raise
            raise torch.OutOfMemoryError(str(error)) from error

    def repeating(self, state: State, attempt: Callable[[bool], T], is_first: bool = True) -> T:
        """Call `attempt(is_repeat)` until its `opened` calls fit.

        Unless it `is_first`, a repeat also runs what the calls since the first one ran.
        """
        storage, shortages, is_repeat = storage_behind(state), 0, False
        step, plans = storage.step, storage.plans
        if is_first:
            self._writes, self._has_written = storage.model.writes, False
        self._has_spare_try = True
        try:
            while True:
                try:
                    result = attempt(is_repeat)
                    break
                except _Again as again:
                    error = again.error
                _free_frames(error)
                with opened(state, "repeating a step") as storage:
                    shortages, is_repeat = shortages + self._give_way(storage, error, plans), True
        finally:
            self._note_writes()
            self._largest = None
        if shortages and storage.shard_group.world.rank == 0:
            what = "Step" if self._open.trains else "An evaluation at step"
            message = "%s %d ran out of memory, and was repeated with %s."
            logger.warning(message, what, step, self._fit(storage).described(storage))
        return result

    @contextmanager
    def once(self, state: State) -> Iterator[None]:
        """For a pass of the user's own loop, which cannot run again. A trial counts as it is."""
        try:
            yield
        except _Again as again:
            if (error := again.error) is None:
                return
            with opened(state, "giving way") as storage:
                kinds = storage.coordinator.exchange(list(self._refused))
                self._refused.clear()
                if any(kinds):
                    self._fit(storage).leave_out({kind for each in kinds for kind in each})
                else:
                    self._fit(storage).give_way(storage, was_foreseen=False)
            error.add_note(_NOT_REPEATED)
            raise error from None
        finally:
            self._batch, self._largest = [], None

    def _note_writes(self) -> None:
        batch, self._batch = self._batch, []
        self._has_written |= any(writes_to(tensor) != version for tensor, version in batch)

    def _give_way(
        self, storage: Storage, error: Exception | None, plans: Mapping[str, int]
    ) -> bool:
        """Prepare the next attempt, or raise. Returns whether memory was short."""
        fit = self._fit(storage)
        self._note_writes()
        has_written = self._has_written or storage.model.writes != self._writes
        mine = [has_written, list(self._refused), REFUSED in str(error), fit.wanted]
        self._refused.clear()
        written, refused, foreseen, wanted = zip(*storage.coordinator.exchange(mine), strict=True)
        if any(written):
            raise RuntimeError(_WROTE) from error
        if kinds := {kind for each in refused for kind in each}:
            fit.leave_out(kinds)
        if kinds or error is None:
            return False
        if not fit.give_way(storage, all(foreseen)):
            if any(foreseen) or not self._has_spare_try:
                storage.set_plans(plans)
                self._give_up(storage, error, max(wanted))
            self._has_spare_try = (
                False  # Only garbage, or the allocator's blocks, may be in the way.
            )
        return True

    def _give_up(self, storage: Storage, error: Exception, wanted: int) -> NoReturn:
        fit, budget = self._fit(storage), storage.config.budget
        assert budget is not None
        fit.start_over()
        need = max(storage.coordinator.exchange(self._least(storage, fit)))
        advice = "shorter rows" if fit.may_split else "a shorter batch, or microbatches='auto'"
        if not wanted and need <= budget.usable - fit.others:
            message = f"This step ran out of memory on the most frugal plan too. Try {advice}."
        elif need > wanted:
            message = budget.too_small(need + fit.others, f"or else {advice}")
        else:
            message = budget.too_small(wanted + fit.others, "and this step may need more")
        raise torch.OutOfMemoryError(message) from (None if REFUSED in str(error) else error)

    def _least(self, storage: Storage, fit: Fit) -> int:
        """A pass that failed has not shown what it needs, so this asks one without weights."""
        from funcshard.step.dry_run import dry_run  # It imports modules that nothing else needs.

        if self._loss_fn is None or self._largest is None or storage.model.context:
            return 0
        (batch, elements, (args, kwargs, storages)), trains = self._largest, self._open.trains
        footprint, count = storage.footprint, fit.microbatches
        single = footprint.is_alone and count == 1
        with suppress(Exception):  # It may need a GPU, or other ranks.
            if len(storages) == 1:
                run = partial(dry_run, storage, self._loss_fn, (batch, args, kwargs), elements)
                usage = run(list(fit.blocks), trains=trains, single=single, is_lean=trains)
                problem = Problem(footprint, usage, Speeds(), 1, trains)
                options = footprint.options(storage.offload)
                return int(1.03 * problem.choose([Cut(count, elements)], options, 0, None).peak)
        return 0


_NOT_REPEATED = (
    "This loop is your own, so funcshard cannot repeat it. The gradient so far is dropped, and the "
    "next forward is more frugal. Take fewer rows at a time, or pass offload=True."
)
_WROTE = (
    "memory= has to run this step again, but it has written in place to its batch or to a weight, "
    "and would do so twice. Write to a copy, or to a buffer."
)


def has_budget(state: State) -> bool:
    storage = storage_behind(state) if isinstance(state, State) else None
    return storage is not None and storage.config.budget is not None


def _filled_cells(function: Any) -> Sequence[Any]:
    cells = getattr(function, "__closure__", None) or ()
    return [cell for cell in cells if cell != type(cell)()]


def _free_frames(error: BaseException | None) -> None:
    """They hold the failed attempt's activations and weights, even once they are cleared."""
    if error is not None:
        error.add_note(f"It was raised here:\n{format_error(error)}")
    while error is not None:
        error.__traceback__, error = None, error.__cause__ or error.__context__
    gc.collect()
