"""Which checkpoints a state goes on from, and the step that names its next one in a run folder.

The states that come from one `fs.init`, by steps, loads or `replace`, share a `ModelSpec`. Neither
a seed nor a model's shapes would tell two runs apart, but the ids of their checkpoints do.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from funcshard.formats.manifest import Manifest
from funcshard.state.config import ModelSpec
from funcshard.state.storage import Storage


@dataclass
class Lineage:
    checkpoints: set[str] = field(default_factory=set)
    """The ids of those that it was saved to or loaded from."""
    start: int | None = None
    """Its step after the last load or resume."""


_lineages: WeakKeyDictionary[ModelSpec, Lineage] = WeakKeyDictionary()


def lineage_of(storage: Storage) -> Lineage:
    return _lineages.setdefault(storage.model, Lineage())


def leader(storages: Mapping[str, Storage], latest: Manifest | None, last: int) -> tuple[str, int]:
    """The state that the run trains, and the step of its checkpoint.

    A teacher may have any step, and even trainable leaves, so only a step that moves counts.
    `last` is the step of the `latest` checkpoint.
    """
    training = {name: storage for name, storage in storages.items() if storage.names} or storages
    steps = {name: storage.step for name, storage in training.items()}
    saved = latest.states if latest else {}
    moves = {name: steps[name] - saved[name].progress.step for name in steps if name in saved}
    if list(storages) == [""]:
        name = ""
    elif ahead := [name for name, move in moves.items() if move > 0]:
        name = max(ahead, key=steps.__getitem__)
        return name, steps[name] if steps[name] > last else last + moves[name]
    elif moves:
        name = min(moves, key=lambda name: (moves[name], abs(steps[name] - last)))
        return name, last + moves[name]
    elif stepped := [name for name, storage in training.items() if _has_stepped(storage)]:
        name = max(stepped, key=steps.__getitem__)
    else:  # The lowest leaves room for whichever moves.
        name = min(steps, key=lambda n: (steps[n] <= last, steps[n]))
    return name, steps[name]


def _has_stepped(storage: Storage) -> bool:
    return storage.version > 0 and storage.step not in (0, lineage_of(storage).start)


def has_same_model(storage: Storage, manifest: Manifest) -> bool:
    """Whether one of the checkpoint's states has these leaves."""
    shapes = {name: spec.shape for name, spec in storage.model.leaves.items()}
    trees = (s.tree("trainable") | s.tree("frozen") | s.omitted for s in manifest.states.values())
    return any({name: leaf.shape for name, leaf in tree.items()} == shapes for tree in trees)
