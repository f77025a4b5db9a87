"""A checkpoint's parts: the state, Lightning's dict without weights, and the generators."""

import json
import logging
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any, NoReturn

import optree
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor

import funcshard as fs
from funcshard.integrations.adapter import RandomState
from funcshard.integrations.lightning import _private
from funcshard.integrations.lightning._settings import Refused


class Weights(MutableMapping):
    """Stands in for `checkpoint["state_dict"]`. An empty dict would let edits pass unheeded."""

    def refuse(self, *_: Any) -> NoReturn:
        raise Refused(
            "an on_save_checkpoint or on_load_checkpoint that uses checkpoint['state_dict']",
            "The weights are saved beside that dict. Remove that code, and write other weights "
            "with fs.export(trainer.strategy.state, path, only=...).",
        )

    __getitem__ = __setitem__ = __delitem__ = __len__ = refuse

    def __iter__(self) -> Iterator[str]:
        self.refuse()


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
    checkpoint = dict(checkpoint)
    if not isinstance(checkpoint.pop("state_dict", Weights()), Weights):
        Weights().refuse()
    # No restore reads the hyperparameters, so an object among them is kept as text.
    for kind in (LightningModule, LightningDataModule):
        checkpoint.pop(kind.CHECKPOINT_HYPER_PARAMS_TYPE, None)
        if (key := kind.CHECKPOINT_HYPER_PARAMS_KEY) in checkpoint:
            text = json.dumps(dict(checkpoint[key]), skipkeys=True, default=str)
            checkpoint[key] = json.loads(text)

    def to_cpu(value: Any) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value

    return optree.tree_map(to_cpu, checkpoint)  # type: ignore[arg-type, return-value]


def rehearse_save(trainer: Trainer) -> None:
    """Find a hook that needs the weights now, and not when the first epoch has ended."""
    try:
        without_weights(_private.dump_checkpoint(trainer))
    except Refused:
        raise
    except Exception:  # A hook may rely on what training has yet to compute.
        return


def read(path: str | Path) -> dict[str, Any]:
    if Path(path).is_file():
        raise Refused(
            f"ckpt_path={str(path)!r}, which is a file and so a pickle",
            "Load its weights into the module yourself, and leave ckpt_path out.",
        )
    return fs.load(path, like={"trainer": Part({})})["trainer"].checkpoint | {
        "state_dict": Weights()
    }


def load_random_state(path: str | Path, device: torch.device) -> None:
    """Each rank has its own, so another number of ranks goes on from its seed."""
    if fs.read_metadata(path).get("ranks") == fs.world_size():
        fs.load(path, like={"random": RandomState(device)})


def load(path: str | Path, like: fs.State, optimizer: bool) -> fs.State:
    def applies(record: logging.LogRecord) -> bool:
        """Here the module decides, so that warning would mislead."""
        return "decides what trains" not in record.getMessage()

    (logger := logging.getLogger("funcshard")).addFilter(applies)
    try:
        return fs.load(path, like={"model": like}, donate=True, optimizer=optimizer)["model"]
    finally:
        logger.removeFilter(applies)
