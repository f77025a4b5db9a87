"""A torch optimizer's `param_groups`, the only place where most schedulers keep the rate."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.distributed.world import rank
from funcshard.formats.manifest import SavedState
from funcshard.optim.classes import IMPLEMENTATION, Group
from funcshard.optim.torch_optimizer import options
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage

logger = logging.getLogger("funcshard")


def saved_groups(storage: Storage) -> list[dict[str, Any]]:
    """Their numbers and flags. Anything else, such as a function, comes from the user's code."""
    return [
        {"params": _size(group)}
        | {
            key: plain
            for key, value in options(group).items()
            if key not in IMPLEMENTATION and (plain := _plain(value)) is not None
        }
        for group in storage.config.torch_optimizers.groups
    ]


def _size(group: Group) -> list[int]:
    return [len(group["params"]), sum(param.numel() for param in group["params"])]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return None if None in items else items
    if isinstance(value, Tensor | np.generic) and value.shape in [(), (1,)]:
        return value.item()
    return value if isinstance(value, int | float) else None


def load_groups(
    folder: Path, state: SavedState, storage: Storage, on_failure: ExitStack, resumes: bool
) -> None:
    """If the run `resumes`, the saved settings win, as with `Optimizer.load_state_dict`."""
    sources, saved = storage.config.torch_optimizers, state.param_groups
    if not sources or not saved:
        return
    own = saved_groups(storage)
    for key in ("params", *(key for source in sources for key in source.fixed_options())):
        then, now = ([group.get(key) for group in groups] for groups in (saved, own))
        if then != now and (key == "params" or None not in then + now):
            what = "[parameters, elements]" if key == "params" else key
            raise ValueError(
                f"In {folder}, the optimizer's groups have the {what} {listing(then, 4)}, and "
                f"these have {listing(now, 4)}. Build the optimizer as that run did."
            )
    if resumes:
        on_failure.callback(_put, sources.groups, own)
        _put(sources.groups, saved)
        sources[0].show(state.progress.group_state)
    elif [g.get("lr") for g in saved] != [g.get("lr") for g in own] and rank() == 0:
        message = (
            "The optimizer keeps its current rates, and not those in %s. To go back to them, load "
            "the scheduler in the same call, or pass donate=True."
        )
        logger.warning(message, folder)


def _put(groups: list[Group], saved: list[dict[str, Any]]) -> None:
    for group, settings in zip(groups, saved, strict=True):
        group.update({k: _like(group.get(k), value) for k, value in options(settings).items()})


def _like(old: Any, value: Any) -> Any:
    """A value from JSON, as the list, tuple or tensor that `old` is."""
    if isinstance(value, list):
        olds = old if isinstance(old, list | tuple) else [None] * len(value)
        return (list if isinstance(old, list) else tuple)(map(_like, olds, value))
    return torch.full_like(old, value) if isinstance(old, Tensor) else value
