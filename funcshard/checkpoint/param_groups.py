"""The settings of a torch optimizer, which most schedulers keep nowhere else but in its groups."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.checkpoint.manifest import Manifest
from funcshard.optim.classes import IMPLEMENTATION, Group
from funcshard.optim.torch_optimizer import options
from funcshard.state.storage import Storage


def saved_groups(storage: Storage) -> list[dict[str, Any]]:
    """Their numbers and flags. Anything else, such as a function, comes from the user's code."""
    source = storage.config.torch_optimizer
    return [
        {
            key: plain
            for key, value in options(group).items()
            if key not in IMPLEMENTATION and (plain := _plain(value)) is not None
        }
        for group in (source.groups if source else ())
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return None if None in items else items
    if isinstance(value, Tensor | np.generic) and value.shape in [(), (1,)]:
        return value.item()
    return value if isinstance(value, int | float) else None


def load_groups(
    folder: Path, manifest: Manifest, storage: Storage, on_failure: ExitStack, resumes: bool
) -> None:
    """If the run `resumes`, the saved settings win, as with `Optimizer.load_state_dict`."""
    source, saved = storage.config.torch_optimizer, manifest.param_groups
    if source is None or not saved:
        return
    if len(saved) != len(source.groups):
        raise ValueError(
            f"{folder} was saved with an optimizer of {len(saved)} groups, and this one has "
            f"{len(source.groups)}. Build it as that run did."
        )
    if resumes:
        on_failure.callback(_put, source.groups, saved_groups(storage))
        _put(source.groups, saved)
        source.show(manifest.progress.group_state)


def _put(groups: list[Group], saved: list[dict[str, Any]]) -> None:
    for group, settings in zip(groups, saved, strict=True):
        group.update({key: _like(group.get(key), value) for key, value in settings.items()})


def _like(old: Any, value: Any) -> Any:
    if isinstance(value, list):
        olds = old if isinstance(old, list | tuple) else [None] * len(value)
        return (list if isinstance(old, list) else tuple)(map(_like, olds, value))
    return torch.full_like(old, value) if isinstance(old, Tensor) else value
