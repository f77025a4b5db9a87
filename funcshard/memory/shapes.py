"""What an operator would return, told by its meta kernel before anything is allocated."""

from functools import lru_cache
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from funcshard.module.operators import is_dense, storages_in, tensors_in


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Outputs(NamedTuple):
    leaves: list[Any]
    """Meta tensors for those that are new."""
    structure: optree.PyTreeSpec
    arguments: dict[int, int]
    """For each that is an argument, its place among the arguments' tensors."""
    are_views: bool
    nbytes: int


def outputs_of(op: Any, args: tuple, kwargs: dict) -> Outputs | None:
    """`None` if that depends on values, or if the operator has no meta kernel."""
    leaves, structure = optree.tree_flatten((args, kwargs))  # type: ignore[arg-type, var-annotated]
    if not all(map(is_dense, tensors_in(leaves))):
        return None
    forms = (_Form(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves)
    try:
        return _outputs(op, structure, *forms)
    except TypeError:  # An argument has no hash.
        return None


@lru_cache(maxsize=4096, typed=True)
def _outputs(op: Any, structure: optree.PyTreeSpec, *forms: Any) -> Outputs | None:
    def on_meta(form: Any) -> Any:
        if isinstance(form, _Form):
            return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta")
        return torch.device("meta") if isinstance(form, torch.device) else form

    args, kwargs = arguments = structure.unflatten(map(on_meta, forms))
    inputs = tensors_in(arguments)
    if not inputs and "device" not in kwargs:  # It would run for real.
        return None
    try:
        leaves, shape = optree.tree_flatten(op(*args, **kwargs))
    except Exception:
        return None
    places = {id(tensor): place for place, tensor in enumerate(inputs)}
    same = {at: places[id(leaf)] for at, leaf in enumerate(leaves) if id(leaf) in places}
    given, made = storages_in(inputs), storages_in([x for x in leaves if id(x) not in places])
    return Outputs(leaves, shape, same, bool(made & given), sum(s.nbytes() for s in made - given))
