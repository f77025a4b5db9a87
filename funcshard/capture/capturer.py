"""`capture=True`: choosing a graph for a call, or running the call eagerly and then recording one.

The first call with a new kind of input is an ordinary step. That compiles what has to be compiled,
fills the model's caches and learns the schedule, none of which a graph can do. A second call, which
changes nothing, then records the same code.

The ranks record together, and NCCL requires that they replay graphs from the same recording. So
ranks whose shapes vary have a graph for each combination of shapes.
"""

import gc
import logging
import pickle
import random
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from funcshard.capture import static
from funcshard.capture.guard import Guard
from funcshard.capture.kinds import Kind, Kinds, watch_arguments
from funcshard.capture.numbers import Numbers
from funcshard.capture.replay import Replay
from funcshard.capture.static import Static
from funcshard.data.batch import Split
from funcshard.module.operators import is_dense
from funcshard.module.overlaps import sharing_pairs
from funcshard.module.quantised import Int8
from funcshard.module.remat import HOST_GENERATORS, accessors
from funcshard.module.slots import writes_to_each
from funcshard.runtime.capturing import refuse
from funcshard.runtime.device import upload
from funcshard.runtime.interrupts import guarded
from funcshard.runtime.messages import listing, shortened
from funcshard.runtime.tracebacks import format_error
from funcshard.state.state import State, opened
from funcshard.step.inputs import Arguments, Inputs, Opener

logger = logging.getLogger("funcshard")

T = TypeVar("T")
R = TypeVar("R", bound=Replay)

MAX_GRAPHS = 16
"""For one step function and one state, on a rank. Further kinds of input run eagerly."""
_MISSES_TO_WARN = 5
"""How many calls in a row may be of a new kind before that gets a warning."""


class Program(NamedTuple, Generic[T, R]):
    """The three ways to make a call: eagerly, into a graph, and from a graph."""

    run: Callable[[Inputs], T]
    record: Callable[[Inputs], R]
    replay: Callable[[Inputs, R], T]
    consumes: bool
    """Whether `run` donates the state. If so, its result must be returned, and an error in
    recording is raised by the next call."""


@dataclass
class _Entry:
    """The graphs for one kind of input, and the tensors that they take it from."""

    tensors: list[Tensor]
    others: Sequence[Callable[[], Static | None]]
    """Weak references to the memory of the further states that the graphs read."""
    kept: list[object] = field(default_factory=list)
    """The objects whose ids are in the key."""
    replays: dict[int, Any] = field(default_factory=dict)
    """By the number of the call that recorded them, which is the same on all ranks."""
    written: list[int] = field(default_factory=list)
    """The positions of the tensors that the loss function changes in place."""
    error: str | None = None
    is_refused: bool = False
    """Whether `error` is permanent. After one such as running out of memory, it is tried again."""
    has_failed: bool = False

    def fill(self, tensors: list[Tensor]) -> None:
        with torch.no_grad():
            for mine, given in zip(self.tensors, tensors, strict=True):
                mine.copy_(upload(given, mine.device))

    def check(self, kind: Kind) -> None:
        if error := self.error:
            if not self.is_refused:
                self.error = None
            raise ValueError(error)
        written = {kind.paths[number] for number in self.written}
        pairs = sharing_pairs(dict(zip(kind.paths, kind.tensors, strict=True))) if written else ()
        if pair := next((pair for pair in pairs if written.intersection(pair)), None):
            refuse(
                f"writes to one of {pair[0]} and {pair[1]}, which share memory, but a graph has a "
                "copy of each. Pass a .clone(), or do not write in place"
            )

    def write_back(self, tensors: list[Tensor]) -> None:
        with torch.no_grad():
            for mine, given in ((self.tensors[i], tensors[i]) for i in self.written):
                if given.device == mine.device:  # Otherwise an eager step changes only its copy.
                    given.copy_(mine)


class Capturer:
    """Makes the calls of one step function."""

    def __init__(self, open_call: Opener) -> None:
        self._open_call, self._kinds = open_call, Kinds()
        self._misses, self._last_facts = 0, dict[str, Hashable]()
        self._warned: set[str] = set()
        self._changed_arguments = False
        self._is_eager = False
        """Whether its Python has turned out to do something else each time that it runs."""

    def __reduce__(self) -> tuple:
        """A step that `fs.launch` sends to the ranks records its own graphs there."""
        return Capturer, (self._open_call,)

    def __call__(
        self,
        program: Program[T, Any],
        state: State,
        call: str,
        split: Callable[[], Split],
        args: tuple,
        kwargs: dict,
    ) -> T:
        split = cache(partial(_listed, split))
        if self._is_eager:
            with self._open_call(
                state, call, split, args, kwargs, lambda *_: [[], False]
            ) as inputs:
                self._entries(inputs.arguments).clear()
                return program.run(inputs)
        found: list[tuple[Kind, _Entry | None]] = []

        def offer(arguments: Arguments, split: Split) -> list[Any]:
            _check_backend(arguments)
            kind, entries = self._kinds(arguments, split), self._entries(arguments)
            found[:] = [(kind, entry := entries.get(kind.key))]
            if entry is not None:
                entry.replays = {n: each for n, each in entry.replays.items() if each.is_current}
                entry.check(kind)
                entry.fill(kind.tensors)
            has_room = sum(max(len(each.replays), 1) for each in entries.values()) < MAX_GRAPHS
            return [list(entry.replays) if entry else [], has_room]

        # A signal's handler that raised between the eager run and the recording would lose the
        # eager run's result.
        with guarded():
            with self._open_call(state, call, split, args, kwargs, offer) as inputs:
                [(kind, entry)], (offered, has_room) = found, zip(*inputs.offers, strict=True)
                if entry is not None and (common := set(offered[0]).intersection(*offered)):
                    self._misses = 0
                    for storage in inputs.arguments.storages:
                        static.fill(storage)
                    result = program.replay(inputs, entry.replays[min(common)])
                    entry.write_back(kind.tensors)
                    return result
                if not inputs.has_data:
                    return program.run(inputs)
                if entry is None or not all(has_room):
                    self._note_miss(kind, all(has_room))
                if not all(has_room):
                    return program.run(inputs)
                changes = watch_arguments(inputs.arguments)
                result, numbers = self._warm_up(program, inputs, kind)
            self._capture(program, inputs, call, changes, numbers)
        return result

    def _entries(self, arguments: Arguments) -> dict[Hashable, _Entry]:
        """This step's graphs for the state. Those that read a freed further state are dropped."""
        entries = static.memory_of(arguments.storages[0]).graphs.setdefault(self, {})
        for key in [key for key, e in entries.items() if not all(ref() for ref in e.others)]:
            del entries[key]
        return entries

    def _warm_up(self, program: Program[T, Any], inputs: Inputs, kind: Kind) -> tuple[T, Numbers]:
        """The result, and the numbers that the next run must repeat."""
        _check_no_outliers(inputs.arguments)
        _, split = kind.with_tensors(kind.tensors)
        guard = Guard(inputs.storage.shard_group.device)
        try:
            with self._kinds.watching(inputs.arguments) as changes:
                result = program.run(inputs._replace(split=split, guard=guard.watching))
        except torch.OutOfMemoryError as error:
            if entries := self._entries(inputs.arguments):
                entries.clear()
                error.add_note(
                    "A new kind of input runs eagerly once, beside the memory of the graphs. Those "
                    "of this step are freed now, so the same call may succeed."
                )
            raise
        return result, Numbers() if changes else guard.numbers  # It may have set the model up.

    def _capture(
        self,
        program: Program[Any, Any],
        inputs: Inputs,
        call: str,
        changes: Callable[[], list],
        numbers: Numbers,
    ) -> None:
        entry = _Entry([], [])
        try:
            with opened(State(inputs.storage), f"the capture of {call}"):
                coordinator = inputs.storage.coordinator
                if any(coordinator.exchange(self._note_changes(changes()))):
                    return
                kind = self._kinds(inputs.arguments, inputs.split)
                entries = self._entries(inputs.arguments)
                entry = entries.get(kind.key) or _new_entry(kind, inputs.arguments)
                entries.pop(kind.key, None)
                try:
                    replay = self._record(program, inputs, kind, entry, numbers)
                finally:  # The key leaves out attributes that forward sets, so it may have changed.
                    kind = self._kinds(inputs.arguments, inputs.split)
                    entries[kind.key], entry.kept = entry, kind.kept
                self._is_eager = any(coordinator.exchange(replay is None))
        except Exception as error:
            if not program.consumes:
                raise
            entry.is_refused = isinstance(error, ValueError)
            if entry.is_refused or entry.has_failed:
                entry.error = (
                    "An earlier call with this kind of input ran eagerly, and then could not be "
                    f"captured. This call has changed nothing.\n{format_error(error)}"
                )
            else:
                logger.warning(
                    "The next call tries the capture again, after %s.", shortened(repr(error), 300)
                )
            entry.has_failed = True
            return
        if replay is None or self._is_eager:
            return
        entry.replays[coordinator.serial] = replay
        if replay.note:
            self._warn_once("update", "%s", replay.note)

    def _note_changes(self, paths: list[str]) -> bool:
        """Whether the loss function changed its arguments, which a replay could not repeat.

        One such call may be lazy initialisation, so only the second in a row gets a warning.
        """
        if paths and self._changed_arguments:
            self._warn_once(
                "arguments",
                "The loss function changes %s each time, which a replay cannot do, so this step "
                "runs eagerly. Return what you want to keep in `aux`, or use a buffer.",
                listing(paths, 3),
            )
        if paths:  # Such a call is no sign that the input keeps changing.
            self._misses = 0
        self._changed_arguments = bool(paths)
        return bool(paths)

    def _record(
        self, program: Program[Any, R], inputs: Inputs, kind: Kind, entry: _Entry, numbers: Numbers
    ) -> R | None:
        """`None` if only an eager step gives the right result."""
        entry.fill(kind.tensors)
        arguments, split = kind.with_tensors(entry.tensors)
        versions = list(writes_to_each(entry.tensors))
        with ExitStack() as stack:
            changes = stack.enter_context(self._kinds.watching(inputs.arguments, undo=True))
            drawn = stack.enter_context(_undoing_draws())
            for storage in arguments.storages:
                stack.enter_context(static.recording_on(storage))
            replay = program.record(inputs._replace(arguments=arguments, split=split))
        pairs = enumerate(zip(versions, writes_to_each(entry.tensors), strict=True))
        entry.written = [number for number, (before, now) in pairs if before != now]
        _check_not_carried(changes, replay)
        if drawn:
            logger.warning(
                "The loss function draws from Python's or NumPy's generator, which a replay cannot "
                "do, so this step runs eagerly. Draw with torch on the device, or draw before the "
                "step and pass the result as an argument."
            )
        elif changes:  # A cache would have been set in the first run alone.
            logger.warning(
                "Forward sets %s each time, which a replay cannot do, so this step runs eagerly. "
                "Keep what must advance in a buffer, and return what you want to see in `aux`.",
                listing(changes, 3),
            )
        elif difference := numbers.difference(replay.graph.numbers):
            refuse(
                f"gave torch other numbers when it ran again on the same input: {difference}. A "
                "replay would keep them for ever. Pass what changes to the step, as a tensor"
            )
        return None if drawn or changes else replay

    def _note_miss(self, kind: Kind, has_room: bool) -> None:
        last, self._last_facts, self._misses = self._last_facts, kind.facts, self._misses + 1
        facts = kind.facts.items()
        changed = next((n for n, fact in facts if last.get(n, fact) != fact), "its structure")
        if self._misses >= _MISSES_TO_WARN or not has_room:
            self._warn_once(
                "kinds",
                "This step's input keeps changing, lately in %s: %s after %s. Each kind is "
                "run eagerly and then captured, up to %d kinds, and the rest always run eagerly. "
                "Pad to a few shapes, pass a number that changes as a tensor, and leave out what "
                "the loss does not use.",
                changed,
                shortened(str(kind.facts.get(changed)), 80),
                shortened(str(last.get(changed)), 80),
                MAX_GRAPHS,
            )

    def _warn_once(self, topic: str, message: str, *args: object) -> None:
        """Any rank may warn, since the cause may be on that rank alone."""
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning(message, *args)


def _check_not_carried(changes: dict[str, Any], replay: Replay) -> None:
    tensors = {name: old for name, old in changes.items() if isinstance(old, Tensor)}
    dense = ((name, torch.func.debug_unwrap(old)) for name, old in tensors.items() if is_dense(old))
    if carried := [name for name, old in dense if old.untyped_storage() in replay.graph.reads]:
        refuse(
            f"reads and then replaces the attribute {listing(carried, 3)}, and a replay would "
            "read the old tensor for ever. Register it as a buffer"
        )


@contextmanager
def _undoing_draws() -> Iterator[list[object]]:
    """Afterwards, what it yields has the host's generators that the block drew from.

    A generator may be anywhere, so all objects are searched.
    """
    own = [each for each in gc.get_objects() if issubclass(type(each), HOST_GENERATORS)]
    generators = [random, np.random, *(g for g in own if not isinstance(g, random.SystemRandom))]
    states, drawn = [accessors(each)[0]() for each in generators], list[object]()
    try:
        yield drawn
    finally:
        for generator, state in zip(generators, states, strict=True):
            get, put = accessors(generator)
            if pickle.dumps(get()) != pickle.dumps(state):
                put(state)
                drawn.append(generator)


def _new_entry(kind: Kind, arguments: Arguments) -> _Entry:
    device = arguments.storages[0].shard_group.device
    with torch.inference_mode(False):
        tensors = [torch.empty_like(tensor, device=device) for tensor in kind.tensors]
    others = [weakref.ref(static.memory_of(each)) for each in arguments.storages[1:]]
    return _Entry(tensors, others)


def _listed(split: Callable[[], Split]) -> Split:
    parts, size = split()
    return Split(list(parts), size)


def _check_no_outliers(arguments: Arguments) -> None:
    """bitsandbytes reads the device inside a custom operator, where `Guard` cannot see it."""
    for weight in (w for each in arguments.storages for w in each.model.slots.quantised.values()):
        if isinstance(weight, Int8) and weight.finds_outliers():
            refuse(
                f"has int8 weights such as {weight.name}, whose layers ask the device for "
                "outliers. Load the model with llm_int8_threshold=0, or in 4 bits"
            )


def _check_backend(arguments: Arguments) -> None:
    group = arguments.storages[0].shard_group
    if group.device.type == "cuda" and group.world.size > 1 and group.backend == "gloo":
        raise ValueError(
            "capture=True needs NCCL, but these ranks use gloo, which goes through the host. Give "
            "each rank a GPU of its own, or use capture=False."
        )
