"""The two forms of a `.ckpt`: a folder of parts, or Lightning's own file.

A folder has the state, Lightning's dict without weights, and the generators.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

import funcshard as fs
from funcshard.checkpoint.folder import Access, delete, is_checkpoint
from funcshard.formats.manifest import NAME
from funcshard.formats.values import encode
from funcshard.integrations.lightning._packages import in_use
from funcshard.integrations.lightning._settings import Refused
from funcshard.runtime.randomness import RandomState

AVERAGES = "funcshard_averages"
"""The key of the strategy's EMA in a file."""


class Weights(MutableMapping):
    """Stands in for a folder's `state_dict`. An empty dict would let edits pass unheeded.

    It has the module's keys, since a folder with others would not load.
    """

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._keys = dict.fromkeys(keys)

    def refuse(self, *_: Any) -> NoReturn:
        raise Refused(
            "an on_load_checkpoint that uses checkpoint['state_dict'], with a sharded checkpoint",
            "Its weights are loaded beside that dict. Skip that code for this ckpt_path, and pass "
            "plugins=[TorchCheckpointIO()] to the Trainer to get Lightning's own files.",
        )

    __getitem__ = __setitem__ = __delitem__ = refuse

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Part:
    """Lightning's dict, as `fs.save` and `fs.load` take it."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self.checkpoint = checkpoint

    def state_dict(self) -> dict[str, Any]:
        return self.checkpoint

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        self.checkpoint = checkpoint


def without_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What is saved of Lightning's dict, with its tensors on the CPU."""
    checkpoint = {key: value for key, value in checkpoint.items() if key != "state_dict"}
    # No restore reads the hyperparameters, so an object among them is kept as text.
    package = in_use()[0]
    for kind in (package.LightningModule, package.LightningDataModule):
        checkpoint.pop(kind.CHECKPOINT_HYPER_PARAMS_TYPE, None)
        if (key := kind.CHECKPOINT_HYPER_PARAMS_KEY) in checkpoint:
            text = json.dumps(dict(checkpoint[key]), skipkeys=True, default=str)
            checkpoint[key] = json.loads(text)
    return on_host(checkpoint)


def on_host(tree: Any) -> Any:
    """Plain copies, since a weight may be sharded, or a view of much more memory."""

    def copy(value: Any) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value

    return optree.tree_map(copy, tree)


def fits_a_folder(checkpoint: dict[str, Any], weights: Mapping[str, Any], path: str | Path) -> bool:
    """`weights` is the module's `state_dict`, as it was before the hooks got it."""
    given = checkpoint.get("state_dict", {})
    if "lr_schedulers" not in checkpoint or "://" in str(path) or os.path.isfile(path):
        return False
    if given.keys() != weights.keys() or any(given[key] is not weights[key] for key in given):
        return False
    others = [value for value in given.values() if not isinstance(value, Tensor)]
    try:
        encode([without_weights(checkpoint), others], "checkpoint")
    except TypeError:
        return False
    return True


def unlink_if_link(path: str | Path) -> None:
    """Lightning replaces a link, such as `last.ckpt`, and leaves the checkpoint that it led to."""
    if os.path.islink(path):
        os.unlink(path)


@contextmanager
def replacing(path: Path) -> Iterator[None]:
    """For a file that is written over `path`. Lightning resets modes, and writes into folders."""
    access, aside = None, None
    if path.is_dir():
        if not is_checkpoint(path):
            raise IsADirectoryError(f"{path} is a folder and no checkpoint. Choose another path.")
        access = Access.of(path / NAME)
        aside = path.rename(path.with_name(f"{path.name}.replaced"))
    elif path.exists():
        access = Access.of(path)
    try:
        yield
    except BaseException:
        if aside and not path.exists():
            aside.rename(path)
        raise
    if access and path.exists():
        access.grant(path)
    if aside:
        delete(aside)


def read(path: str | Path, keys: Iterable[str]) -> dict[str, Any]:
    checkpoint = fs.load(path, like={"trainer": Part({})})["trainer"].checkpoint
    return checkpoint | {"state_dict": Weights(keys)}


def load_random_state(path: str | Path, device: torch.device) -> None:
    """Each rank has its own, so another number of ranks goes on from its seed."""
    if fs.read_metadata(path).get("ranks") == fs.world_size():
        fs.load(path, like={"random": RandomState(device)})
