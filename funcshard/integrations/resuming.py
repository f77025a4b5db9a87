"""What trainers' checkpoints share: the generators, and what a stock trainer's files lack."""

import dataclasses
import logging
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from funcshard.checkpoint.load import load
from funcshard.checkpoint.local import trained_shards
from funcshard.formats.manifest import average_tree
from funcshard.formats.values import decode, encode
from funcshard.runtime.randomness import RandomState
from funcshard.state import live
from funcshard.state.state import State, opened, set_trainable, storage_of
from funcshard.state.torch_state import AVERAGE, MASTER

_DRAWS_BYTES = 1 << 15
"""Room for one rank's generators, which take about half of it."""


def scaler_of(state: State) -> dict[str, Any]:
    """The loss scale, under the keys of `GradScaler.state_dict`."""
    progress = storage_of(state).resolve().progress
    scale = {"scale": progress.loss_scale, "_growth_tracker": progress.streak}
    return {} if progress.loss_scale is None else scale


def averages_of(state: State) -> dict[str, Any]:
    """For a stock trainer's file, with the masters that the module shows rounded.

    One rank alone calls this, and gets them on the host.
    """
    storage = storage_of(state)
    dtypes, entries = storage.model.parameters.dtypes, dict[str, str]()
    for name, group in storage.group_of.items():
        if dtypes[name] != group.key.master:
            entries[f"trainable/{name}"] = f"{name}/{MASTER}"
        for average in storage.config.averages:
            entries[f"{average_tree(average)}/{name}"] = f"{name}/{AVERAGE}{average}"
    read = storage.moments.read if storage.moments else None
    tensors = {key: read(entry).to("cpu", copy=True) for key, entry in entries.items() if read}
    return {"updates": storage.resolve().progress.updates, "tensors": tensors}


def take_over(
    state: State, step: int, scaler: Mapping[str, Any], averages: Mapping[str, Any] | None = None
) -> None:
    """Call this on all ranks once stock code has loaded the module and the optimizer.

    The other arguments are what `scaler_of` and `averages_of` gave. An average that is not among
    them starts from the loaded weights.
    """
    saved = averages or {"updates": step, "tensors": {}}
    with opened(state, "taking over a run") as storage:
        shards, trees = trained_shards(storage), map(average_tree, storage.config.averages)
        for tree, name in product(("trainable", *trees), storage.names):
            entry, first, rows = shards[f"{tree}/{name}"]
            if (full := saved["tensors"].get(f"{tree}/{name}")) is None:
                rows.copy_(shards[f"trainable/{name}"].tensor)
                continue
            full = full.view(entry.shape)
            mine = (full[first : first + len(rows)] if full.ndim else full).to(rows.device)
            if tree == "trainable":  # The module's file wins where it has been edited since.
                mine = live.merged(mine, rows.to(storage.model.parameters.dtypes[name]))
            rows.copy_(mine)
        storage.refresh()
        progress = storage.resolve().progress
        progress = dataclasses.replace(progress, step=step, updates=saved["updates"])
        if "scale" in scaler and progress.loss_scale is not None:
            scale, streak = scaler["scale"], scaler["_growth_tracker"]
            progress = dataclasses.replace(progress, loss_scale=scale, streak=streak)
        with storage.coordinator.lockstep():
            storage.advance(progress, storage.buffers)
            live.show(storage)


def load_parts(path: str | Path, like: Mapping[str, Any], optimizer: bool = True) -> State:
    """The state among `like`, which comes first. As in stock trainers, the module's flags say what
    trains, and not the checkpoint."""

    def applies(record: logging.LogRecord) -> bool:
        return "decides what trains" not in record.getMessage()

    name, state = next(iter(like.items()))
    trainable = set(state.trainable)
    (logger := logging.getLogger("funcshard")).addFilter(applies)
    try:
        state = load(path, like=like, donate=True, optimizer=optimizer)[name]
    finally:
        logger.removeFilter(applies)
    if optimizer and state.trainable.keys() != trainable:
        state = set_trainable(state, lambda leaf, _: leaf in trainable)
    return state


class EveryonesDraws:
    """Each rank's generators as of its last `note`, for a rank that saves a run alone.

    All ranks make one together. They serve it as they serve a read of a sharded weight.
    """

    def __init__(self, state: State) -> None:
        with opened(state, "sharing the generators") as storage:
            self._world, self._timeout = storage.shard_group.world, storage.config.timeout
            self.generators = RandomState(storage.shard_group.device)
            self._noted = _Noted(self._world.on_host, self.generators.state_dict())
            served: Any = [self._noted]
            [self._number] = self._world.reads.share(
                self, served, storage.coordinator.serial
            ).values()

    def note(self) -> None:
        if self._world.size > 1:
            self._noted.saved = self.generators.state_dict()

    def read(self) -> dict[str, Tensor]:
        """By rank, encoded."""
        if self._world.size == 1:
            return {}
        return self._world.read(self._world.reads.request_for(self._number, 0), self._timeout)

    def restore(self, encoded: Tensor) -> None:
        self.generators.load_state_dict(decode(encoded.numpy().tobytes(), torch.device("cpu")))


class _Noted:
    device, cache_bytes = torch.device("cpu"), 0

    def __init__(self, everyone: Any, saved: dict[str, Any]) -> None:
        self._everyone, self.saved = everyone, saved

    def gather(self, *_: object) -> dict[str, Tensor]:
        group, encoded = self._everyone, encode(self.saved, "the generators")
        mine = torch.frombuffer(encoded.ljust(_DRAWS_BYTES, b"\0"), dtype=torch.uint8)
        rows = mine.new_empty(group.size, _DRAWS_BYTES)
        group.wait(*group.start_all_gather(rows, mine))
        return {str(rank): row.clone() for rank, row in enumerate(rows)}
