"""A checkpoint's weights, for a program that has no model to load them into."""

from pathlib import Path

from funcshard.formats.manifest import ENCODED, Manifest, SavedState, average_tree, read
from funcshard.formats.shards import Reader
from funcshard.runtime.messages import listing


def open_state(folder: Path, part: str | None, advice: str) -> Reader:
    """The only state in a checkpoint, or the `part`. `advice` says how to choose among several."""
    saved = _state(folder, read(folder), part, advice)
    reader = Reader(folder, saved)
    reader.check_files(range(saved.shards))
    return reader


def _state(folder: Path, manifest: Manifest, part: str | None, advice: str) -> SavedState:
    states = manifest.states
    if part is None and len(states) == 1:
        return next(iter(states.values()))
    if part in states:
        return states[part]
    if not states:
        raise ValueError(f"{folder} has no weights. Its parts are {listing(manifest.parts)}.")
    if not manifest.named:
        raise ValueError(f"{folder} holds one state, and no part {part!r}. Name none.")
    raise ValueError(f"The states in {folder} are {listing(map(repr, states))}. {advice}")


def state_dict_keys(saved: SavedState, weights: str = "params") -> dict[str, str]:
    """For each key of the model's `state_dict`, that of its tensor in the checkpoint."""
    if weights != "params" and weights not in saved.averages():
        choices = listing(map(repr, ["params", *saved.averages()]))
        raise ValueError(f"This checkpoint has no weights {weights!r}. It has {choices}.")
    trees = "trainable" if weights == "params" else average_tree(weights), "frozen", "buffers"
    return {
        key: f"{tree}/{name}"
        for tree in trees
        for name in saved.tree(tree)
        for key in saved.keys.get(name, [name])
        if not name.endswith(ENCODED)
    }


def extra_state_keys(saved: SavedState) -> dict[str, str]:
    """The same, for what modules' `get_extra_state` gave. Those tensors are encoded bytes."""
    names = (name for name in saved.tree("buffers") if name.endswith(f"_extra_state{ENCODED}"))
    return {name.removesuffix(ENCODED): f"buffers/{name}" for name in names}


def quantised(saved: SavedState) -> set[str]:
    """The checkpoint's keys of quantised weights' parts, whose names go on from their weight's."""
    keys = [key for key in saved.tensors if key.startswith("frozen/")]
    owners = {key.rpartition(".")[0] for key in keys}.intersection(keys)
    return {key for key in keys if key in owners or key.rpartition(".")[0] in owners}
