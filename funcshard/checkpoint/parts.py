"""What users save and load: one `State`, or a dict of states and objects with a `state_dict`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from funcshard.data.sampler import BatchSampler
from funcshard.distributed.world import World, connect
from funcshard.formats.manifest import MAX_SHARDS, Manifest
from funcshard.runtime.messages import listing
from funcshard.state.state import State, opened
from funcshard.state.storage import Storage


class Parts(NamedTuple):
    """The parts of one call that all ranks make."""

    world: World
    timeout: float
    storages: dict[str, Storage]
    objects: dict[str, Any]
    named: bool = True
    """False for a lone `State`, whose name is empty."""


@contextmanager
def opened_parts(given: State | Mapping[str, Any], call: str) -> Iterator[Parts]:
    """Like `opened`, for all the states in `given`."""
    if not isinstance(given, Mapping):
        with opened(given, call) as storage:
            yield Parts(storage.shard_group.world, storage.config.timeout, {"": storage}, {}, False)
        return
    states = {name: part for name, part in given.items() if isinstance(part, State)}
    objects = {name: part for name, part in given.items() if name not in states}
    world = connect()
    timeouts = (state.latest()._summary()[0].config.timeout for state in states.values())
    timeout = max(timeouts, default=world.timeout)
    with world.collective_call(f"{call} of parts", timeout) as coordinator, ExitStack() as stack:
        _check(given)
        for name, state in states.items():
            with blaming(name):  # Name the part if a state was donated on only some ranks.
                state._valid()
        coordinator.agree(
            (list(given), list(states)),
            f"The ranks gave {call} different parts. This one has {listing(map(repr, given))}. "
            "Give all the same names in the same order, even if only one rank uses a part.",
        )
        storages = {}
        for name, state in states.items():
            with blaming(name):
                storages[name] = stack.enter_context(opened(state, call))
        _check_modules(storages, objects)
        yield Parts(world, timeout, storages, objects)


@contextmanager
def blaming(name: str, named: bool = True) -> Iterator[None]:
    """Add the part's name to any error in the block."""
    try:
        yield
    except Exception as error:
        if named:
            error.add_note(f"This is from the part {name!r}.")
        raise


def check_stored(folder: Path, manifest: Manifest, parts: Parts) -> None:
    """The checkpoint must have each of the `parts`, and of the same kind."""
    if parts.named and not manifest.named:
        raise ValueError(
            f"{folder} holds one State, and no named parts. Pass that State alone, and not in "
            "a dict. The next save may have parts."
        )
    states = manifest.states
    held = f"{folder} holds the parts {listing(map(repr, manifest.parts))}"
    if manifest.named and not parts.named:
        example = f", as in {{{next(iter(states))!r}: state}}" if states else ""
        raise ValueError(f"{held}. Pass a dict of those that you want{example}.")
    if absent := [n for n in (*parts.storages, *parts.objects) if n not in manifest.parts]:
        raise ValueError(
            f"{held}, and not {listing(map(repr, absent))}. Leave those out of the dict to load "
            "the rest."
        )
    for name in (*parts.storages, *parts.objects):
        if (name in states) != (name in parts.storages):
            then, now = ("a State", "an object") if name in states else ("an object", "a State")
            raise ValueError(f"The part {name!r} of {folder} is {then}, but {now} was passed.")
    if manifest.interrupted and parts.storages and parts.objects:
        raise ValueError(
            f"A signal led to the save of {folder}, so {listing(map(repr, parts.objects), 3)} may "
            "be a step ahead of the states or behind them. To accept that, load the objects and "
            "the states in a call each. For an exact resume, move this checkpoint away and take "
            "the one before. In future, have the handler set a flag, and save in the loop."
        )


def _check(given: Mapping[str, Any]) -> None:
    if not given:
        raise ValueError("The dict of parts is empty. Name them, as in {'model': state}.")
    if len(given) > MAX_SHARDS:
        raise ValueError(f"The limit is {MAX_SHARDS:,} parts. Gather small objects into one.")
    for name, part in given.items():
        if not isinstance(name, str):
            raise TypeError(f"The name of a part must be a str, not {name!r}.")
        methods = (getattr(part, method, None) for method in ("state_dict", "load_state_dict"))
        if isinstance(part, State) or all(map(callable, methods)):
            continue
        advice = "Pass the object itself, and put plain values in `metadata`."
        if isinstance(part, BatchSampler):
            advice = "An fs.BatchSampler needs no saving: make it with `start=state.step`."
        raise TypeError(
            f"The part {name!r} is a {type(part).__name__}, which is neither a State nor has "
            f"`state_dict` and `load_state_dict`. {advice}"
        )


def _check_modules(storages: Mapping[str, Storage], objects: Mapping[str, Any]) -> None:
    """The module that `fs.init` was given has a `state_dict` too, which would be stored twice."""
    modules = {name: part for name, part in objects.items() if isinstance(part, nn.Module)}
    for owner, storage in storages.items() if modules else ():
        leaves = storage.model.slots.model.named_parameters()
        trained = {id(leaf) for name, leaf in leaves if name in storage.group_of}
        for name, module in modules.items():
            if not trained.isdisjoint(map(id, module.parameters())):
                raise ValueError(
                    f"The part {name!r} is a module whose weights the State "
                    f"{owner!r} trains. Leave it out: the State holds all of it."
                )
