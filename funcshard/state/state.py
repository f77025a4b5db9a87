"""`State`: a handle on a store that behaves like an immutable tree, and knows when it is stale."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import optree
import torch.distributed as dist
from torch import Tensor

from funcshard.display.shown import Shown
from funcshard.functional.messages import check_count, listing
from funcshard.functional.precision import templates
from funcshard.functional.select import Selector
from funcshard.functional.slots import Tree
from funcshard.functional.split import trainable_names
from funcshard.optim.rule import LeafState
from funcshard.parallel.coordinator import Coordinator
from funcshard.parallel.shard_group import is_distributed
from funcshard.parallel.world import connect
from funcshard.runtime.interrupts import guarded, uninterrupted
from funcshard.state.config import Config, Progress
from funcshard.state.storage import Storage, Trees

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

    config: Config = dataclasses.field(compare=False, repr=False)
    progress: Progress = dataclasses.field(compare=False)
    storage: Storage = dataclasses.field(compare=False, repr=False)
    version: int = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class _Loose:
    """A state that was rebuilt from leaves. It is packed into a store when it is first used."""

    origin: _Origin
    trees: Trees
    has_views: bool


class State(Shown):
    """Weights, buffers, optimizer state and EMA. Get one from `fs.init`.

    It is an optree node. With several ranks, sharded leaves are `DTensor` views and replicated
    ones are plain tensors. Leaves are views that the next step overwrites; `fs.gather` copies.
    """

    __slots__ = ("__weakref__", "_content", "_version")

    def __init__(self, content: Storage | _Loose) -> None:
        self._content = content
        self._version = content.version if isinstance(content, Storage) else 0

    @property
    def trainable(self) -> Tree:
        """The master weights, in fp32 or wider."""
        return self._tree("trainable")

    @property
    def frozen(self) -> Tree:
        return self._tree("frozen")

    @property
    def buffers(self) -> Tree:
        return self._tree("buffers")

    @property
    def opt_state(self) -> dict[str, LeafState]:
        """For each trainable leaf, its rule's tensors and its `"step"` count."""
        return {name: dict(state) for name, state in self._tree("opt_state").items()}

    @property
    def ema(self) -> Tree | None:
        """The averaged weights, like `trainable`. `None` unless `fs.init` was given `ema`."""
        return self._tree("ema")

    @property
    def step(self) -> int:
        """The number of steps so far, skipped ones included."""
        return self._origin().progress.step

    def replace(self, **changes: Any) -> "State":
        """A state with other trees or another `step`. This one stays valid."""
        if unknown := changes.keys() - {*Trees._fields, "step"}:
            raise TypeError(
                f"A State has no {listing(sorted(unknown))}. It has {listing(Trees._fields)}, step."
            )
        origin = self._origin()
        step = changes.pop("step", origin.progress.step)
        check_count("step", step, least=0)
        origin = dataclasses.replace(
            origin, progress=dataclasses.replace(origin.progress, step=int(step))
        )
        return _rebuild(origin, self._trees()._replace(**changes))

    def clone(self) -> "State":
        """An independent copy, which shares only the frozen leaves. All ranks must call this."""
        origin, trees = self._origin(), self._trees()
        config = (
            dataclasses.replace(origin.config, ema=None) if trees.ema is None else origin.config
        )
        return State(Storage.from_trees(config, trees, origin.progress, origin.storage))

    def latest(self) -> "State":
        """The newest state that this one was donated to, or itself if it is still valid."""
        storage = self._content
        if isinstance(storage, _Loose) or storage.version == self._version:
            return self
        while storage.successor is not None:
            storage = storage.successor
        return State(storage)

    def __repr__(self) -> str:
        if self.latest() is not self:
            return "State(donated; use .latest())"
        origin, content = self._origin(stale_ok=True), self._content
        trainable = content.names if isinstance(content, Storage) else content.trees.trainable
        sizes = {name: spec.shape.numel() for name, spec in origin.config.specs.items()}
        trained = sum(sizes.get(name, 0) for name in trainable)
        return (
            f"State(step={origin.progress.step}, trainable={trained:,}, "
            f"frozen={sum(sizes.values()) - trained:,}, shard={origin.config.shard!r}, "
            f"ranks={origin.config.shard_group.world.size}, "
            f"transport={origin.config.transport.name!r}, "
            f"device='{origin.config.shard_group.device}')"
        )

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

    def _origin(self, stale_ok: bool = False) -> _Origin:
        content = self._content if stale_ok else self._valid()
        if isinstance(content, _Loose):
            return content.origin
        return _Origin(content.config, content.progress, content, content.version)

    def _tree(self, field: str) -> Any:
        content = self._valid()
        if isinstance(content, _Loose):
            tree = getattr(content.trees, field)
        else:
            tree = getattr(content, "masters" if field == "trainable" else field)
        return None if tree is None else dict(tree)

    def _trees(self) -> Trees:
        return Trees(self.trainable, self.frozen, self.buffers, self.opt_state, self.ema)


def _check_valid(state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(f"Expected the State that fs.init returns, not a {type(state).__name__}.")
    state._valid()


def storage_of(state: State) -> Storage:
    """The store behind a valid `state`. All ranks must call this if the state was rebuilt."""
    _check_valid(state)
    if isinstance(state._content, _Loose):
        with guarded():  # Or Ctrl-C could leave it packed on some ranks only.
            state._content = state.clone()._content
    assert isinstance(state._content, Storage)
    return state._content


@contextmanager
def opened(state: State, call: str) -> Iterator[tuple[Storage, Coordinator]]:
    """The store behind `state`, in a session that all ranks open for the same `call` on it."""
    try:
        _check_valid(state)
    except Exception:
        if not dist.is_initialized():
            raise
        with connect().collective_call(call):  # The state may be stale on this rank alone.
            raise
    storage = storage_of(state)
    with storage.collective_call(call) as coordinator:
        yield storage, coordinator


def set_trainable(state: State, selector: Selector) -> State:
    """A state in which the leaves that `selector` matches train. This donates `state`.

    Leaves that stay keep their moments, step counts and EMA. New ones start fresh, and leaves
    that are frozen now drop theirs.
    """
    with opened(state, "set_trainable") as (storage, coordinator):
        config = storage.config
        if selector is None:
            raise TypeError("set_trainable needs a selector, such as '*' for every leaf.")
        names = trainable_names(config.slots, templates(config.specs), selector)
        if any(other != names for other in coordinator.exchange(names)):
            raise ValueError("The ranks chose different leaves. Give all the same selector.")
        if names == storage.names:
            with uninterrupted():
                storage.version += 1
                return State(storage)
        old, chosen = storage.trees(), set(names)
        leaves = old.frozen | old.trainable
        trees = Trees(
            {name: leaves[name] for name in names},
            {name: leaf for name, leaf in leaves.items() if name not in chosen},
            old.buffers,
            {name: moments for name, moments in old.opt_state.items() if name in chosen},
            old.ema and {name: leaf for name, leaf in old.ema.items() if name in chosen},
        )
        successor = Storage.from_trees(config, trees, storage.progress, storage)
        with coordinator.lockstep():
            storage.retire(successor)
    return State(successor)


def _rebuild(origin: _Origin, children: Any) -> State:
    trees = Trees(*children)

    def storages(trees: Any) -> set[int]:
        tensors = (leaf for leaf in optree.tree_leaves(trees) if isinstance(leaf, Tensor))
        local = (leaf.to_local() if is_distributed(leaf) else leaf for leaf in tensors)  # type: ignore[attr-defined]
        return {leaf.untyped_storage().data_ptr() for leaf in local} - {0}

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
