"""What `Lazy` and `Sharded` share, as tensors that have a shape but not the memory for it.

A view of one is taken of a meta tensor now, and replayed on the values when they are needed. An
operator's schema tells which of its arguments it writes to.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self, TypeVar

import optree
import torch
from torch import Tensor

T = TypeVar("T")

_STATISTICS = "running_mean", "running_var"


class ViewChain:
    """The view operators that lead from a base to a view of it."""

    def __init__(self, like: Tensor, steps: tuple[Callable[[Tensor], Tensor], ...] = ()) -> None:
        self.like, self.steps = like, steps
        """`like` is a meta tensor with the view's shape, strides and dtype."""

    def then(self, step: Callable[[Tensor], Any], wrap: "Callable[[ViewChain], T]") -> T | list[T]:
        """Wraps a longer chain for each view that `step` returns. `split` returns several."""
        like = step(self.like)
        if isinstance(like, Tensor):
            return wrap(ViewChain(like, (*self.steps, step)))
        return [
            wrap(ViewChain(part, (*self.steps, partial(_item_of, step, index))))
            for index, part in enumerate(like)
        ]

    def replay(self, base: Tensor) -> Tensor:
        for step in self.steps:
            base = step(base)
        return base

    @property
    def geometry(self) -> tuple:
        """Two views of one base are the same if this is."""
        like, flags = self.like, (self.like.is_conj(), self.like.is_neg())
        return like.shape, like.stride(), like.storage_offset(), like.dtype, *flags


def _item_of(step: Callable[[Tensor], Any], index: int, tensor: Tensor) -> Tensor:
    return step(tensor)[index]


class Wrapper(Tensor):
    """Has the methods in which torch would read a tensor's memory without dispatching."""

    @classmethod
    def _blank(cls, like: Tensor, device: torch.device, view_of: Tensor | None = None) -> Self:
        if view_of is not None and view_of.is_inference() != torch.is_inference_mode_enabled():
            # A view is an inference tensor if its base is one, whatever mode it is taken in.
            with torch.inference_mode(view_of.is_inference()):
                return cls._blank(like, device)
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        # `conj` and its `imag` only set these flags, which torch resolves before it dispatches.
        if like.is_conj():
            torch._C._set_conj(self, True)
        if like.is_neg():
            torch._C._set_neg(self, True)
        return self

    def _full(self, what: str) -> Tensor:
        """The values as a plain tensor. `what` names the read in an error."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self._full("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._full("numpy").numpy(force=force)
        array.flags.writeable = False  # A write would go to a temporary copy.
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self._full("dlpack").clone().__dlpack__(**options)

    # `torch.tensor([weight[0], ...])` calls these with `__torch_dispatch__` turned off.
    def __float__(self) -> float:
        return float(self._full("float"))

    def __complex__(self) -> complex:
        return complex(self._full("complex"))

    def __index__(self) -> int:
        return self._full("index").__index__()

    def __bool__(self) -> bool:
        return bool(self._full("bool"))

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), spec)


def written_arguments(op: Any, args: tuple, kwargs: dict) -> list[Any]:
    """The tensor arguments that this call of an operator may write to."""
    if not (names := _written_names(op)):
        return []
    formals = (formal.name for formal in op._schema.arguments)
    actual = dict(zip(formals, args, strict=False)) | kwargs
    updates_statistics = actual.get("training", actual.get("use_input_stats", True))
    written: Any = [actual.get(n) for n in names if updates_statistics or n not in _STATISTICS]
    return optree.tree_leaves(written)


@cache
def _written_names(op: Any) -> list[str]:
    formals = [formal for formal in op._schema.arguments if "Tensor" in str(formal.type)]
    names = [f.name for f in formals if f.alias_info is not None and f.alias_info.is_write]
    if op.namespace == "c10d" and op._schema.name.endswith("_"):  # Collectives are not annotated.
        names.append(formals[0].name)
    # Batch norm's older operators update their statistics, though their schemas do not say so.
    is_norm = any(formal.name == "running_mean" for formal in formals)
    if is_norm and not any(w in op._schema.name for w in ("backward", "_no_", "functional")):
        names += _STATISTICS
    return names
