"""`fs.posthoc_ema`: an average of any length, from the power-function averages in checkpoints.

Each saved average is a known weighting of the run's updates. The mix of those weightings that is
closest to the wanted one, by least squares, also mixes the tensors (Karras et al., arXiv
2312.02696, section 3).
"""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.checkpoint.background import wait_for_save
from funcshard.checkpoint.folder import is_checkpoint
from funcshard.checkpoint.run import RunFolder
from funcshard.distributed.world import rank
from funcshard.formats.manifest import average_tree, read
from funcshard.formats.shards import Reader
from funcshard.optim.ema import exponent_of
from funcshard.runtime.messages import listing
from funcshard.runtime.tracebacks import filtered
from funcshard.weights.files import PathLike, as_path

logger = logging.getLogger("funcshard")

Checkpoints = RunFolder | PathLike | Iterable[PathLike]

_POOR_FIT = 0.1
"""The error of the weighting, relative to its norm, past which users are warned."""


class _Snapshot(NamedTuple):
    reader: Reader
    tree: str
    updates: int
    exponent: float


@filtered
def posthoc_ema(
    checkpoints: Checkpoints, length: float, *, part: str | None = None
) -> Mapping[str, Tensor]:
    """The average that `fs.EMA.power(length)` would have held at the latest of `checkpoints`.

    The result is like `state.trainable`. Each leaf is read when you ask for it, as a full tensor on
    the CPU, and none is kept. It waits for a background save, which needs all ranks. Otherwise one
    rank alone may call this.

    Args:
        checkpoints: An `fs.RunFolder` or its path, or a list of one run's checkpoints.
        length: As in `fs.EMA.power`.
        part: The state's name, if the checkpoints have several with power-function averages.
    """
    wait_for_save()
    exponent, folders = exponent_of(length), _folders(checkpoints)
    snapshots = [snapshot for folder in folders for snapshot in _snapshots(folder, part)]
    if not snapshots:
        raise ValueError(
            "These checkpoints hold no power-function average. Train with, say, "
            "ema={'short': fs.EMA.power(0.05), 'long': fs.EMA.power(0.1)}, and keep them all."
        )
    _check_one_run(snapshots)
    known = np.array([(each.updates, each.exponent) for each in snapshots])
    wanted = np.array([(known[:, 0].max(), exponent)])
    gram, overlap = _inner(known, known), _inner(known, wanted)[:, 0]
    mix = np.linalg.lstsq(gram, overlap)[0]
    mix /= mix.sum()  # So that a weight that never changed comes out unscaled.
    error = (1 + (mix @ gram @ mix - 2 * mix @ overlap) / _inner(wanted, wanted).item()).clip(0)
    if error**0.5 > _POOR_FIT and rank() == 0:
        logger.warning(
            "These %d saved averages give the weighting of length %g only to within %.0f%%. Save "
            "more often, or track a length closer to it.",
            *(len(snapshots), length, 100 * error**0.5),
        )
    return _Mix(snapshots, mix.tolist())


def _inner(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The inner products of weightings `(g + 1) * x**g / t**(g + 1)`, given as rows `(t, g)`."""
    (t1, g1), (t2, g2) = first.T[:, :, None], second.T[:, None, :]
    overlap = (np.minimum(t1, t2) / t1) ** g1 * (np.minimum(t1, t2) / t2) ** g2
    return (g1 + 1) * (g2 + 1) * overlap / ((g1 + g2 + 1) * np.maximum(t1, t2))


class _Mix(Mapping[str, Tensor]):
    def __init__(self, snapshots: list[_Snapshot], mix: list[float]) -> None:
        self._terms = list(zip(snapshots, mix, strict=True))
        self._entries = snapshots[0].reader.part.tree("trainable")

    def __getitem__(self, name: str) -> Tensor:
        entry, cpu = self._entries[name], torch.device("cpu")
        # The terms have both signs and nearly cancel.
        total = torch.zeros(entry.shape, dtype=torch.float64, device=cpu)
        for snapshot, weight in self._terms:
            total.add_(snapshot.reader.full(f"{snapshot.tree}/{name}", cpu), alpha=weight)
        return total.to(entry.dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _folders(checkpoints: Checkpoints) -> list[Path]:
    if isinstance(checkpoints, RunFolder):
        checkpoints = checkpoints._path
    if not isinstance(checkpoints, str | os.PathLike):
        return list(map(as_path, checkpoints))
    path = as_path(checkpoints)
    return list(filter(is_checkpoint, RunFolder(path)._folders())) or [path]


def _snapshots(folder: Path, part: str | None) -> list[_Snapshot]:
    manifest = read(folder)
    states = {name: saved for name, saved in manifest.states.items() if saved.exponents}
    if not states:
        return []
    if not manifest.named or (part is None and len(states) == 1):
        [part] = states
    if part not in states:
        raise ValueError(
            f"In {folder}, the parts with power-function averages are "
            f"{listing(map(repr, states))}. Pass one of them as `part`."
        )
    reader, updates = Reader(folder, states[part]), states[part].progress.updates
    exponents = states[part].exponents.items() if updates else ()
    return [_Snapshot(reader, average_tree(name), updates, value) for name, value in exponents]


def _check_one_run(snapshots: list[_Snapshot]) -> None:
    def form(reader: Reader) -> tuple:
        shapes = {name: entry.shape for name, entry in reader.part.tree("trainable").items()}
        return reader.part.progress.seed, shapes

    first, *others = dict.fromkeys(snapshot.reader for snapshot in snapshots)
    wanted = form(first)
    if other := next((reader for reader in others if form(reader) != wanted), None):
        raise ValueError(
            f"{first.folder} and {other.folder} differ in their seed or in what trains. Pass a "
            "list of checkpoints from one run, in which the same leaves train."
        )
