"""The start of a call that runs a loss function: its inputs, and the round that opens it.

All that can go wrong with the inputs does so before that round. After it, a rank that fails must
be able to issue the schedule.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import optree
from torch import Tensor, nn

from funcshard.context.group import share_draws
from funcshard.context.plans import check_not_split
from funcshard.data import fingerprints
from funcshard.data.batch import Split, to_device
from funcshard.distributed.world import rank
from funcshard.memory.budget import name_the_cure
from funcshard.module import bind
from funcshard.module.changes import ADVICE
from funcshard.runtime import stages
from funcshard.runtime.messages import digest
from funcshard.state.state import State, opened, storage_of, thaw, thawed_leaves
from funcshard.state.storage import Storage
from funcshard.state.take_up import edits_of, take_up

logger = logging.getLogger("funcshard")

LossFn = Callable[..., Any]


class Arguments(NamedTuple):
    """A step's further arguments, with each `State` among them turned into its module."""

    args: list[Any]
    kwargs: dict[str, Any]
    storages: list[Storage]
    """That of the step's own state, and then those of the others."""


class Inputs(NamedTuple):
    storage: Storage
    arguments: Arguments
    split: Split
    name: str | None
    """What all ranks know this call's schedule by, unless their schedules differ."""
    most_examples: int
    """In the first microbatch of any rank, where that is known, and at least 1."""
    examples: int | None
    """On all ranks, unless one draws its microbatches from a loader."""
    has_data: bool
    """False if no rank has a microbatch, where that is known."""
    offers: Sequence[Any]
    """What each rank's `offer` returned."""
    guard: Callable[[], AbstractContextManager[None]] = nullcontext
    """What the user's code runs in."""
    recomputed: Sequence[nn.Module] = ()
    """The blocks that a budget adds to those of `remat`."""
    is_trial: bool = False
    """Whether this pass is only measured, eagerly, and must change nothing."""
    is_lean: bool = False
    """Whether recomputed blocks keep their inputs on the host, and take tokens in tiles."""

    @property
    def is_whole(self) -> bool:
        """Whether one microbatch is the whole batch, so that its loss needs no weight."""
        return self.split.size == self.storage.shard_group.world.size == 1


class Opener:
    """Opens the calls of one loss function. `check` may refuse their states."""

    def __init__(
        self, loss_fn: LossFn, check: Callable[[list[Storage]], object], *, trains: bool = True
    ) -> None:
        self._check, self.trains = check, trains
        # A resumed run finds its schedule again by this name. A clash costs only time.
        function = getattr(loss_fn, "func", loss_fn)
        self.name = getattr(function, "__name__", type(function).__name__)[:40]

    @contextmanager
    def __call__(
        self,
        state: State,
        call: str,
        split_batch: Callable[[], Split],
        args: tuple,
        kwargs: dict,
        offer: Callable[[Arguments, Split], Any] = lambda *_: None,
    ) -> Iterator[Inputs]:
        stages.begin("start")
        prepared: list[tuple[Arguments, Split]] = []
        latest = fingerprints.latest()

        def opening(storage: Storage) -> list[Any]:
            arguments = _resolve_arguments(storage, args, kwargs)
            if not (thawed := thawed_leaves(storage) if self.trains else []):
                self._check(arguments.storages)
            split = split_batch()
            prepared[:] = [(arguments, split)]
            parts = split.parts if isinstance(split.parts, list) else [(None, 1)]
            examples = int(parts[0][1]) if parts else 0
            edits = [edits_of(each) for each in arguments.storages]
            schedules = digest((storage.schedules, storage.learned))
            offered = None if thawed else offer(arguments, split)
            total = None if split.size is None else sum(int(rows) for _, rows in parts)
            return [edits, self.name, schedules, examples, total, latest, offered, thawed]

        with opened(state, call, opening) as storage:
            [(arguments, split)] = prepared
            openings = storage.coordinator.openings
            edits, names, digests, sizes, totals, cut, offers, thawed = zip(*openings, strict=True)
            fingerprints.check(cut, storage.coordinator.exchange)
            if len(set(map(len, edits))) > 1:
                raise ValueError("Every rank must pass the same States as extra arguments.")
            for each, *flags in zip(arguments.storages, *edits, strict=True):
                take_up(each, flags)
            if any(thawed):
                arguments.storages[0] = storage = thaw(state, thawed)
                self._check(arguments.storages)
                offers = tuple(storage.coordinator.exchange(offer(arguments, split)))
            if (shared := storage.config.context_parallel) > 1:
                share_draws(storage.coordinator, rank(), shared, storage.shard_group.device)
            name = names[0] if len(set(digests)) == 1 else None
            most, total = max(*sizes, 1), None if None in totals else sum(totals) // shared
            try:
                yield Inputs(storage, arguments, split, name, most, total, any(sizes), offers)
            except RuntimeError as error:
                if storage.config.budget is None:
                    name_the_cure(error, has_budget=False)
                raise


def _resolve_arguments(storage: Storage, args: tuple, kwargs: dict) -> Arguments:
    others: list[Storage] = []

    def is_state(node: Any) -> bool:
        return isinstance(node, State)

    def module_of(leaf: Any) -> Any:
        if not is_state(leaf):
            return leaf
        if (other := storage_of(leaf)) not in others:
            others.append(other)
        return other.model.slots.model

    def resolve(argument: Any) -> Any:
        if type(argument) is Tensor:
            return to_device(argument, storage.shard_group.device)
        # Other arguments arrive as the very objects that were passed, such as a list to log into.
        if not any(map(is_state, optree.tree_leaves(argument, is_state))):
            return argument
        return optree.tree_map(module_of, argument, is_leaf=is_state)

    resolved = list(map(resolve, args)), {key: resolve(arg) for key, arg in kwargs.items()}
    for each in (storage, *others):
        check_unchanged(each)
    _check_apart([storage, *others])
    return Arguments(*resolved, [storage, *others])


def check_can_step(storage: Storage) -> None:
    if not storage.names:
        raise ValueError(
            "This state has nothing trainable, so it cannot be stepped. Choose leaves with "
            "fs.init(..., trainable=...) or fs.set_trainable."
        )
    if storage.bound_weights:
        raise RuntimeError(
            "This state is inside fs.bind, which holds its module in eval mode. "
            "Step it after the `with` block."
        )


def check_can_capture(storages: list[Storage]) -> None:
    if storages[0].model.context:
        raise ValueError(
            "capture=True does not go with context_parallel, whose ranks meet on the CPU before "
            "each all-to-all. A long sequence keeps the device busy without a graph."
        )
    if any(each.config.budget or each.config.offload == "weights" for each in storages):
        raise ValueError(
            "capture=True does not go with memory= or offload='weights'. A graph keeps its "
            "memory and its weights' addresses for good, so it could neither give way nor stream. "
            "Drop one of them. `state.plan` shows the `shard` and `remat` to give in its place."
        )


def check_unchanged(storage: Storage) -> None:
    """While some call has weights bound, the module cannot be compared with what it was."""
    check_not_split(storage.model.with_plans)
    is_bound = bind.is_bound(storage.model.slots)
    if not is_bound and (changes := storage.model.changes.check()) and rank() == 0:
        logger.warning("Since fs.init, %s. %s", "; ".join(changes), ADVICE)


def _check_apart(storages: list[Storage]) -> None:
    """A module holds one tensor at a time, so states may share only what is frozen in both."""
    if len(storages) == 1:
        return
    trains: dict[tuple[int, str], bool] = {}
    for storage in storages:
        slots = storage.model.slots
        names = {(id(h), key): n for n in slots.parameter_names for h, key in slots.places[n]}
        for place, name in names.items():
            if place in trains and (trains[place] or name in storage.group_of):
                raise ValueError(
                    f"Two States in this call were made from the same module, and {name} cannot "
                    "hold the weights of both. Make one of them from copy.deepcopy(model)."
                )
            trains[place] = name in storage.group_of
