"""Batches: counting their examples, moving them, and cutting them into rows."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from funcshard.functional.messages import listing
from funcshard.parallel.world import rank, world_size
from funcshard.runtime.device import upload


def shard_batch(batch: Any) -> Any:
    """This rank's rows of a global batch. The last ranks may get one row fewer, or none."""
    if batch is None or world_size() == 1:
        return batch
    return _take(batch, share_of(_rows_to_split(batch), rank(), world_size()))


def share_of(rows: int, index: int, parts: int) -> slice:
    size, extra = divmod(rows, parts)
    start = index * size + min(index, extra)
    return slice(start, start + size + (index < extra))


def split(batch: Any, parts: int) -> list[tuple[Any, int]]:
    """The microbatches that are not empty, each with its number of examples."""
    if batch is None:
        return []
    if parts == 1:
        columns = list(_columns(batch).values())
        first = next((c for c in columns if isinstance(c, Tensor)), columns[0] if columns else [0])
        return [(batch, len(first))] if len(first) else []
    rows = _rows_to_split(batch)
    shares = [share_of(rows, index, parts) for index in range(min(parts, rows))]
    return [(_take(batch, share), share.stop - share.start) for share in shares]


def to_device(batch: Any, device: torch.device) -> Any:
    """Also rebuilds the containers, so a loss function that pops a key spoils nothing."""

    return _map(lambda _, leaf: upload(leaf, device) if isinstance(leaf, Tensor) else leaf, batch)


def _is_strings(node: object) -> bool:
    return type(node) in (list, tuple) and all(isinstance(item, str) for item in node)  # type: ignore[attr-defined]


def _has_rows(leaf: Any) -> bool:
    return leaf.ndim > 0 if isinstance(leaf, Tensor | np.ndarray) else _is_strings(leaf)


def _is_opaque_list(node: object) -> bool:
    """A list of numbers, images or the like, which may or may not have one item an example."""
    return type(node) is list and all(
        (_is_opaque_list(item) and not (item and _is_strings(item)))
        or (optree.tree_is_leaf(item) and not _is_visited(item))
        for item in node
    )


def _is_visited(node: object) -> bool:
    return isinstance(node, Tensor | np.ndarray | Mapping) or dataclasses.is_dataclass(node)


def _map(function: Callable[[str, Any], Any], node: Any, path: str = "batch") -> Any:
    """Like `tree_map`, in insertion order, and into any `Mapping` or dataclass too."""
    if isinstance(node, Mapping):
        result = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, value in node.items():
            result[key] = _map(function, value, f"{path}[{key!r}]")
        return result
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        clone = copy.copy(node)
        for field in dataclasses.fields(node):
            value = _map(function, getattr(node, field.name), f"{path}.{field.name}")
            object.__setattr__(clone, field.name, value)
        return clone
    if optree.tree_is_leaf(node) or _is_strings(node) or _is_opaque_list(node):
        return function(path, node)
    return optree.tree_map_with_path(
        lambda keys, child: _map(function, child, f"{path}[{keys[0]!r}]"),
        node,
        is_leaf=lambda child: child is not node,
    )


def _leaves(batch: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    _map(leaves.setdefault, batch)
    return leaves


def _columns(batch: Any) -> dict[str, Any]:
    return {path: leaf for path, leaf in _leaves(batch).items() if _has_rows(leaf)}


def _rows_to_split(batch: Any) -> int:
    sizes = {path: len(column) for path, column in _columns(batch).items()}
    if not sizes:
        raise ValueError(
            f"The batch (a {type(batch).__name__}) cannot be split, since it holds no tensor or "
            "list of strings. Put the examples along dim 0 of a tensor."
        )
    rows = next(iter(sizes.values()))
    if any(size != rows for size in sizes.values()):
        examples = {size: f"{path} has {size}" for path, size in reversed(sizes.items())}
        raise ValueError(
            "The batch cannot be split, since its leading sizes disagree: "
            f"{listing(reversed(examples.values()))}. Pass what all examples share as an extra "
            "argument of the step."
        )
    for path, leaf in _leaves(batch).items():
        if isinstance(leaf, list) and not _is_strings(leaf) and len(leaf) == rows > 1:
            raise ValueError(
                f"The batch cannot be split: {path} is a list with as many items as there are "
                "examples. If it has one for each, make it a tensor or a numpy array. If all "
                "examples share it, pass it as an extra argument of the step."
            )
    return rows


def _take(batch: Any, rows: slice) -> Any:
    return _map(lambda _, leaf: leaf[rows] if _has_rows(leaf) else leaf, batch)
