"""`State`: a handle on a storage. It behaves like an immutable tree, and knows if it is stale."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import optree
import torch
import torch.distributed as dist
from torch import Tensor

from funcshard.display.report import Displayed, Report
from funcshard.display.tables import format_ranks, memory_table, module_table
from funcshard.distributed.world import connect, rank
from funcshard.formats.progress import Progress
from funcshard.memory.budget import as_option
from funcshard.memory.choice import Choice
from funcshard.module import bind
from funcshard.module.functionalize import trainable_names
from funcshard.module.precision import templates
from funcshard.module.select import Selector
from funcshard.module.slots import Tree
from funcshard.ops import foreach
from funcshard.optim.rule import LeafState, all_rules
from funcshard.runtime.interrupts import held
from funcshard.runtime.messages import check_count, listing
from funcshard.runtime.tracebacks import filtered
from funcshard.state import live
from funcshard.state.config import Config
from funcshard.state.cost import cost_of
from funcshard.state.edits import local_memory
from funcshard.state.storage import Storage
from funcshard.state.take_up import absorb, edits_of, take_up
from funcshard.state.trees import Trees, from_trees

logger = logging.getLogger("funcshard")

_DONATED = """This State was donated: a step, apply_gradients, set_trainable or resume reused its
memory. Go on with the State that the call returned:

    _, metrics = step(state, batch)       # wrong: `state` is stale from here on
    state, metrics = step(state, batch)   # right

If that result was lost, say to Ctrl-C, `state = state.latest()` recovers it.
To keep an old State, use `state.clone()` or `fs.train_step(..., donate=False)`."""

_OVERWRITTEN = """This State was built from the leaves of another, which has been stepped since, so
those leaves were overwritten. Copy it before that step, as in `state.replace(...).clone()`."""


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What a state is besides its leaves. All compare equal, so `tree_map` can take any two."""

    progress: Progress = dataclasses.field(compare=False)
    storage: Storage = dataclasses.field(compare=False, repr=False)
    version: int = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class _Loose:
    """A state that was rebuilt from leaves. It gets a storage when it is first used."""

    origin: _Origin
    trees: Trees
    has_views: bool


class State(Displayed):
    """Weights, buffers, optimizer state and EMA. Get one from `fs.init`.

    It is an optree node. With several ranks, sharded leaves are `DTensor`s that act as the full
    tensor would. Leaves are views that the next step overwrites; `fs.gather` copies.
    """

    __slots__ = ("__weakref__", "_content", "_version")

    def __init__(self, content: Storage | _Loose) -> None:
        self._content = content
        self._version = content.version if isinstance(content, Storage) else 0

    @property
    def trainable(self) -> Tree:
        """The master weights, in fp32 or wider."""
        return self._tree("trainable", lambda storage: storage.masters)

    @property
    def frozen(self) -> Tree:
        return self._tree("frozen", lambda storage: storage.hand_out_frozen())

    @property
    def buffers(self) -> Tree:
        return self._tree("buffers", _hand_out_buffers)

    @property
    def opt_state(self) -> dict[str, LeafState]:
        """For each trainable leaf, its rule's tensors and its `"step"` count."""
        tree = self._tree("opt_state", lambda storage: storage.opt_state)
        return {name: dict(state) for name, state in tree.items()}

    @property
    def ema(self) -> dict[str, Any] | None:
        """The averaged weights, like `trainable`, or a dict of such trees if they have names.

        `None` unless `fs.init` was given `ema`.
        """
        tree = self._tree("ema", lambda storage: storage.ema)
        return tree and {k: dict(v) if isinstance(v, dict) else v for k, v in tree.items()}

    @property
    def step(self) -> int:
        """The number of steps so far, skipped ones included."""
        content = self._valid()
        return content.step if isinstance(content, Storage) else content.origin.progress.step

    @property
    def updates(self) -> int:
        """The number of steps that were not skipped. Schedules are functions of this."""
        return self._origin().progress.updates

    @property
    def bound_weights(self) -> str | None:
        """The `weights` of the innermost `fs.bind` of this state, or `None` outside one."""
        content = self._valid()
        return content.bound_weights if isinstance(content, Storage) else None

    @property
    def plan(self) -> Choice | None:
        """What `memory=` has chosen for training, once a step has been measured."""
        return storage_behind(self).model.choice

    @property
    def context_parallel(self) -> int:
        """How many ranks share each batch, and split its sequence."""
        return storage_behind(self).config.context_parallel

    def replace(self, **changes: Any) -> "State":
        """A state with other trees, or another `step` or `updates`. This one stays valid.

        To take over a run, give both numbers. `updates` is then also the count of each leaf
        whose given `opt_state` has no `"step"`.
        """
        fields = [*Trees._fields, "step", "updates"]
        if unknown := changes.keys() - fields:
            raise TypeError(f"A State has no {listing(sorted(unknown))}. It has {listing(fields)}.")
        origin, counts = self._origin(), {}
        for name in changes.keys() & {"step", "updates"}:
            check_count(name, changes[name], least=0)
            counts[name] = int(changes.pop(name))
        if counts.keys() == {"step"}:
            _warn_of_schedules(origin, counts["step"])
        if "updates" in counts and "opt_state" in changes:
            count, given = torch.tensor(counts["updates"], device="cpu"), changes["opt_state"]
            changes["opt_state"] = {n: {"step": count.clone(), **s} for n, s in given.items()}
        progress = dataclasses.replace(origin.progress, **counts)  # type: ignore[arg-type]
        origin = dataclasses.replace(origin, progress=progress)
        return _rebuild(origin, self._trees()._replace(**changes))

    def clone(self) -> "State":
        """An independent copy, which shares only the frozen leaves. All ranks must call this."""
        is_stored = isinstance(self._content, Storage)
        with opened(self, "copying a state") if is_stored else nullcontext():
            origin = self._origin()
            return State(from_trees(origin.storage, self._trees(), origin.progress))

    def latest(self) -> "State":
        """The newest state that this one was donated to, or itself if it is still valid."""
        storage = self._content
        if isinstance(storage, _Loose) or storage.version == self._version:
            return self
        return State(storage_behind(self))

    def __repr__(self) -> str:
        if self.latest() is not self:
            return "State(donated; use .latest())"
        storage, step, trainable = self._summary()
        config, shard_group = storage.config, storage.shard_group
        sizes = {name: spec.elements for name, spec in storage.model.leaves.items()}
        trained = sum(sizes.get(name, 0) for name in trainable)
        return (
            f"State(step={step}, trainable={trained:,}, frozen={sum(sizes.values()) - trained:,}, "
            f"{_placed(config)}, ranks={shard_group.world.size}, "
            f"transport={config.transport!r}, device='{shard_group.device}')"
        )

    def _report(self) -> Report:
        """All of it is known on this rank, so nothing communicates."""
        if (latest := self.latest()) is not self:
            advice = "`state = state.latest()` gives its successor, which is at step {}."
            return Report("State", ["donated"], notes=[advice.format(latest.step)])
        storage, step, trainable = self._summary()
        ranks, device = storage.shard_group.world.size, storage.shard_group.device
        place = f"{format_ranks(ranks)} on {device if ranks == 1 else device.type}"
        facts = [f"step {step:,}", place, _placed(storage.config)]
        title, specs = type(storage.model.slots.model).__name__, storage.model.leaves
        if isinstance(self._content, _Loose):
            note = "It was rebuilt from leaves, and takes its own memory when it is first used."
            return Report("State", facts, [module_table(title, specs, trainable, ())], [note])
        modules = module_table(title, specs, trainable, set(storage.resolve().unused))
        cost = cost_of(storage, replicas=1, microbatches=2)  # One microbatch may need less.
        memory = memory_table("memory", {"per rank": cost}, traffic=False)
        if (choice := storage.model.choice) is None:
            return Report("State", facts, [modules, memory])
        return Report("State", facts + choice.facts(), [modules, memory, *choice.tables()])

    def _summary(self) -> tuple[Storage, int, list[str]]:
        """The storage that this has or came from, its step, and its trainable leaves."""
        if isinstance(content := self._content, Storage):
            return content, content.step, content.names
        origin = content.origin
        return origin.storage, origin.progress.step, list(content.trees.trainable or ())

    def __deepcopy__(self, memo: object) -> "State":
        return self.clone()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A State belongs to its ranks and cannot be pickled. Write it with "
            "fs.save(state, path), or take its tensors with fs.gather(state.trainable)."
        )

    def _valid(self) -> Storage | _Loose:
        content = self._content
        if isinstance(content, Storage):
            if content.version != self._version:
                raise RuntimeError(_DONATED)
        elif content.has_views and content.origin.storage.version != content.origin.version:
            raise RuntimeError(_OVERWRITTEN)
        return content

    def _origin(self) -> _Origin:
        if isinstance(content := self._valid(), _Loose):
            return content.origin
        absorb(content)
        return _Origin(content.resolve().progress, content, content.version)

    def _tree(self, field: str, stored: Callable[[Storage], Any]) -> Any:
        if isinstance(content := self._valid(), Storage):
            absorb(content)
        tree = getattr(content.trees, field) if isinstance(content, _Loose) else stored(content)
        return None if tree is None else dict(tree)

    def _trees(self) -> Trees:
        return Trees(self.trainable, self.frozen, self.buffers, self.opt_state, self.ema)


def _placed(config: Config) -> str:
    if config.budget is None:
        return f"shard={config.shard!r}"
    return f"memory={as_option(config.budget.bytes)!r}"


def storage_behind(state: State) -> Storage:
    """The latest that `state` has or came from, even if it is stale. Nothing communicates."""
    content = state._content
    storage = content if isinstance(content, Storage) else content.origin.storage
    while storage.successor is not None:
        storage = storage.successor
    return storage


def _hand_out_buffers(storage: Storage) -> Tree:
    if storage.static and storage.buffers is storage.static.buffers:  # A replay writes over those.
        live.set_buffers(storage, foreach.clone(storage.buffers), storage.attributes)
    return storage.hand_out_buffers()


def _warn_of_schedules(origin: _Origin, step: int) -> None:
    config, updates = origin.storage.config, origin.progress.updates
    settings = [ema.decay for ema in config.averages.values()]
    for rule in () if config.torch_optimizers else all_rules(config.optimizer):
        settings += [rule.lr, *rule._schedules.values()]
    if step > origin.progress.step and any(map(callable, settings)) and rank() == 0:
        message = (
            "replace(step=%d) leaves the schedules at %d updates. To take over a run at that "
            "step, pass updates=%d too. To keep them where they are, pass updates=%d."
        )
        logger.warning(message, step, updates, step, updates)


def _check_valid(state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(f"Expected the State that fs.init returns, not a {type(state).__name__}.")
    state._valid()


def storage_of(state: State) -> Storage:
    """The storage behind a valid `state`. All ranks must call this if the state was rebuilt."""
    storage = _storage_of(state)
    storage.full_weights.wait()
    return storage


def _storage_of(state: State) -> Storage:
    _check_valid(state)
    if isinstance(state._content, _Loose):
        origin = state._content.origin.storage
        # The assignment is part of the call, or Ctrl-C could leave it out on some ranks.
        with origin.shard_group.world.collective_call("copying a state", origin.config.timeout):
            state._content = state.clone()._content
    assert isinstance(state._content, Storage)
    return state._content


@contextmanager
def opened(
    state: State, call: str, opening: Callable[[Storage], Any] | None = None
) -> Iterator[Storage]:
    """The storage behind `state`, while all ranks make the same `call` on it.

    A step has more to tell in its `opening`. It takes up the edits of its leaves itself, and waits
    for each weight only when it needs it.
    """
    try:
        _check_valid(state)
    except Exception:
        if not dist.is_initialized():
            raise
        with connect().collective_call(call):  # The state may be stale on this rank alone.
            raise
    storage = storage_of(state) if opening is None else _storage_of(state)
    with storage.collective_call(call, partial(opening or edits_of, storage)) as coordinator:
        if opening is None:
            take_up(storage, coordinator.openings)
        yield storage


@filtered
def set_trainable(state: State, selector: Selector) -> State:
    """A state in which the leaves that `selector` matches train. This donates `state`.

    Leaves that stay keep their moments, step counts and EMA. New ones start fresh, and leaves
    that are frozen now drop theirs.
    """
    with opened(state, "set_trainable") as storage:
        model, coordinator = storage.model, storage.coordinator
        if selector is None:
            raise TypeError("set_trainable needs a selector, such as '*' for every leaf.")
        names = trainable_names(model.slots, templates(model.leaves), selector)
        coordinator.agree(names, "The ranks chose different leaves. Give all the same selector.")
        group_state = storage.resolve().progress.group_state
        if group_state and group_state[0].get("train_mode") and set(storage.names) - set(names):
            raise ValueError(
                "A leaf that is frozen in train mode would miss its schedule-free average. Call "
                "the optimizer's `eval()` first, and its `train()` afterwards."
            )
        model.slots.note_flags()
        model.slots.paused.clear()
        model.slots.thawed.clear()
        if names == storage.names:
            with coordinator.lockstep():
                storage.advance(storage.resolve().progress, storage.buffers)
                live.show(storage)
            return State(storage)
        return State(_retrained(state, names))


def thawed_leaves(storage: Storage) -> list[str]:
    """The frozen leaves that would now train, after `requires_grad_` or `add_param_group`."""
    slots, sources = storage.model.slots, storage.config.torch_optimizers
    if bind.is_bound(slots):
        return []
    slots.note_flags()
    for source in sources:
        slots.thawed.update(
            n for n in source.take_new_groups(slots.own) if slots.own[n].requires_grad
        )
    frozen = slots.thawed & storage.frozen.tree.keys() - slots.parts.keys()
    return sorted(name for name in frozen if not sources or sources.hold(name))


def thaw(state: State, thawed: Sequence[list[str]]) -> Storage:
    """Make `state` one that also trains what the ranks have `thawed`. It stays valid."""
    if any(each != thawed[0] for each in thawed):
        raise ValueError("The ranks turned requires_grad on for different parameters.")
    storage = storage_of(state)
    chosen = {*storage.names, *thawed[0]}
    with held():
        successor = _retrained(state, [name for name in storage.model.leaves if name in chosen])
        state._content, state._version = successor, successor.version
    return successor


def _retrained(state: State, names: list[str]) -> Storage:
    storage, old, chosen = storage_of(state), state._trees(), set(names)
    leaves = old.frozen | old.trainable
    trees = Trees(
        {name: leaves[name] for name in names},
        {name: leaf for name, leaf in leaves.items() if name not in chosen},
        old.buffers,
        {name: moments for name, moments in old.opt_state.items() if name in chosen},
        old.ema and _only(old.ema, chosen),
    )
    successor = from_trees(storage, trees, storage.resolve().progress)
    with storage.coordinator.lockstep():
        live.show(successor)
        storage.retire(successor)
    return successor


def _only(tree: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """The leaves of a tree, or of each in a dict of trees, that have one of `names`."""
    return {
        key: _only(value, names) if isinstance(value, dict) else value
        for key, value in tree.items()
        if isinstance(value, dict) or key in names
    }


def _rebuild(origin: _Origin, children: Any) -> State:
    trees = Trees(*children)

    def storages(trees: Any) -> set[int]:
        tensors = (leaf for leaf in optree.tree_leaves(trees) if isinstance(leaf, Tensor))
        strided = (leaf for leaf in tensors if leaf.layout == torch.strided)
        return {local_memory(leaf).untyped_storage().data_ptr() for leaf in strided} - {0}

    storage = origin.storage
    has_views = storage.successor is None and not storages(trees).isdisjoint(
        storages([storage.masters, storage.opt_state, storage.ema])
    )
    return State(_Loose(dataclasses.replace(origin, version=storage.version), trees, has_views))


optree.register_pytree_node(
    State,  # type: ignore[arg-type]
    lambda state: (tuple(state._trees()), state._origin(), Trees._fields),  # type: ignore[attr-defined]
    _rebuild,  # type: ignore[arg-type]
    path_entry_type=optree.GetAttrEntry,
    # optree has no public name for the namespace that applies when a call names none.
    namespace=getattr(optree.registry, "__GLOBAL_NAMESPACE"),
)
