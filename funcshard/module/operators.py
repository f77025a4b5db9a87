"""What a dispatch mode needs to know of an operator's call."""

from typing import Any

import optree
import torch
from torch import Tag, Tensor

from funcshard.module.tracked import is_plain
from funcshard.module.wrappers import written_arguments

aten = torch.ops.aten

COPIES = aten._to_copy.default, aten.copy_.default
PUTS = aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default
_EMPTY = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided


def pass_on(op: Any, types: Any, args: tuple, kwargs: dict) -> tuple[Any] | None:
    """If a dispatch mode should ignore this call, a tuple of what it returns. Otherwise `None`."""
    if any(hasattr(each, "_mode_key") for each in types):  # Fake tensors, as in compiling.
        return (op(*args, **kwargs),)
    # Any other subclass goes on to call operators on plain tensors, which the mode then sees.
    if not all(map(is_plain, types)):
        return (NotImplemented,)
    # `.data` calls `detach` on the wrappers of `torch.func`, which have no storage to look at.
    return (op(*args),) if op is aten.detach.default and is_dense(args[0]) else None


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a view of one storage."""
    return tensor.layout is torch.strided and not tensor.is_nested and is_plain(type(tensor))


def storages_in(tree: Any) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors_in(tree) if is_dense(tensor)}


def is_random(op: Any) -> bool:
    return Tag.nondeterministic_seeded in op.tags


def leaves_unwritten(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in _EMPTY


def values_read(op: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    """The arguments whose values the host needs, for a Python number or for a result's shape."""
    if op is aten.index.Tensor or op in PUTS:
        indices = [index for index in args[1] if index is not None]
        # With one mask and one number, torch fills in place of indexing.
        fills = op in PUTS and len(indices) == args[2].numel() == 1 and not any(args[3:4])
        return [] if fills else [i for i in indices if i.dtype in (torch.bool, torch.uint8)]
    shaped = Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return tensors_in(args) if shaped or Tag.data_dependent_output in op.tags else []


def written(op: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    """The arguments that the call may write to. The schemas of collectives do not say."""
    if op.namespace == "c10d":
        return tensors_in(args)
    return written_arguments(op, args, kwargs)
