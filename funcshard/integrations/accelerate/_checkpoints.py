"""What `save_state` adds to accelerate's own files, so that a resumed run equals an unbroken one.

A stock accelerator reads the folder too, and ignores this file.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import RNG_STATE_NAME
from safetensors import safe_open
from torch import Tensor

import funcshard as fs
from funcshard.formats import writing
from funcshard.integrations.resuming import EveryonesDraws, averages_of, take_over
from funcshard.weights.files import open_weights

_FILE, _UNFINISHED = "funcshard.state", "funcshard.unfinished"
"""The first is in the safetensors format. With that suffix, loaders would take it for weights."""


def begin(folder: Path) -> None:
    with writing.synced(folder / _UNFINISHED):
        pass


def finish(folder: Path, state: fs.State, draws: EveryonesDraws) -> None:
    """The main process calls this, whether or not the others are saving."""
    saved = averages_of(state)
    tensors = saved["tensors"] | {f"draws/{rank}": row for rank, row in draws.read().items()}
    forms = writing.aligned({key: (each.dtype, each.shape) for key, each in tensors.items()})
    counts = {"step": state.step, "updates": saved["updates"], "ranks": fs.world_size()}
    with writing.synced(folder / _FILE) as file:
        file.write(writing.header(forms, {key: str(count) for key, count in counts.items()}))
        file.writelines(chunk.data for key in forms for chunk in writing.chunks(tensors[key]))
    (folder / _UNFINISHED).unlink()


def check_finished(folder: Path) -> None:
    if (folder / _UNFINISHED).exists():
        raise FileNotFoundError(
            f"The save of {folder} never finished, so its files may be from different steps. "
            "Remove it, and resume from the checkpoint before."
        )


def resume(folder: Path, state: fs.State, draws: EveryonesDraws, scaler: Mapping[str, Any]) -> None:
    """All ranks call this once accelerate has loaded its own files."""
    if not (path := folder / _FILE).is_file():  # A stock accelerator has saved it.
        steps = [int(entry["step"]) for entry in state.opt_state.values()]
        return take_over(state, max(steps, default=0), scaler)
    tensors = _Tensors(path)
    with safe_open(path, "pt") as file:
        counts = {key: int(text) for key, text in file.metadata().items()}
    take_over(state, counts["step"], scaler, {"updates": counts["updates"], "tensors": tensors})
    has_own = (folder / f"{RNG_STATE_NAME}_{fs.rank()}.pkl").is_file()
    if not has_own and counts["ranks"] == fs.world_size():
        draws.restore(tensors[f"draws/{fs.rank()}"])


class _Tensors(Mapping[str, Tensor]):
    """Views of a mapped file, so that a rank reads only the rows that it takes."""

    def __init__(self, path: Path) -> None:
        self._stored = open_weights(path)

    def __getitem__(self, key: str) -> Tensor:
        return self._stored[key].view(...)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
