"""A tensor that has a shape but no memory, and fetches its values whenever an operator needs them.

Fully sharded weights are bound as these. Autograd saves the lazy tensor and not its values, so
backward fetches them again. That needs no module hooks, which is why a weight can be read from
anywhere, returned, checkpointed or differentiated twice.

This is the only use of `__torch_dispatch__`, and of the private calls that go with it.
"""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

aten = torch.ops.aten

addressed: dict[FrameType | None, list[Tensor]] = {}
"""The values whose raw address was taken, as for a Triton kernel, by the `forward` or `backward`
call that took it. They stay while it runs. Whoever binds lazy tensors clears this afterwards."""


class _Source:
    """The values behind a lazy tensor and all its views."""

    def __init__(self, name: str, fetch: Callable[[], Tensor], is_copy: bool = False) -> None:
        self.name, self.fetch, self.is_copy = name, fetch, is_copy

    def prepare_write(self) -> None:
        if not self.is_copy:
            raise ValueError(
                f"The model writes to {self.name} in place, but weights are read-only in forward. "
                "Make it a buffer, or edit `state.trainable` between steps."
            )
        values = self.fetch()
        self.fetch = lambda: values


class Lazy(Tensor):
    _like: Tensor
    _source: _Source
    _views: tuple[Callable[[Tensor], Tensor], ...]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(name: str, like: Tensor, device: torch.device, fetch: Callable[[], Tensor]) -> "Lazy":
        """`like` is a meta tensor with the shape, strides and dtype of what `fetch` returns."""
        return _wrap(like, device, _Source(name, fetch), ())

    def fetch(self) -> Tensor:
        values = self._source.fetch()
        for view in self._views:
            values = view(values)
        return values

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Lazy):
            # Views and casts stay lazy, or autograd would save their values: `linear` saves
            # `weight.t()`, and under autocast a cast of that.
            if op is aten.detach.default:
                return _wrap(first._like, first.device, first._source, first._views)
            if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
                raise ValueError(
                    f"The model reshapes {first._source.name} in place with {op}, which a sharded "
                    "weight cannot follow. Use the method without the trailing underscore."
                )
            if op.is_view and _is_pure_view(op):
                return first._view(lambda tensor: op(tensor, *args[1:], **kwargs))
            if op is aten._to_copy.default and first._can_cast_later(kwargs):
                like = torch.empty_like(first._like, dtype=kwargs.get("dtype"))
                cast = _Source(first._source.name, lambda: op(first.fetch(), **kwargs), True)
                return _wrap(like, first.device, cast, ())
        if op._schema.is_mutable:
            _prepare_writes(op, args, kwargs)
        return op(*map(_fetched, args), **{key: _fetched(value) for key, value in kwargs.items()})

    def _view(self, view: Callable[[Tensor], Any]) -> Any:
        def wrap(like: Tensor, step: Callable[[Tensor], Tensor]) -> Lazy:
            return _wrap(like, self.device, self._source, (*self._views, step))

        like = view(self._like)
        if isinstance(like, Tensor):
            return wrap(like, view)
        return [wrap(part, partial(_item, view, index)) for index, part in enumerate(like)]

    def _can_cast_later(self, options: dict[str, Any]) -> bool:
        return (
            not self._source.is_copy  # It could be written to before the cast is fetched.
            and options.get("device") in (None, self.device)
            and options.get("memory_format") in (None, torch.preserve_format)
        )

    def data_ptr(self) -> int:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        running = [frame for frame in frames if frame.f_code.co_name in ("forward", "backward")]
        for ended in addressed.keys() - {None, *running}:
            del addressed[ended]
        values = self.fetch()
        addressed.setdefault(running[0] if running else None, []).append(values)
        return values.data_ptr()

    def untyped_storage(self) -> NoReturn:
        raise RuntimeError(
            f"The sharded weight {self._source.name} has no storage. To save weights, use "
            "fs.export(state, path), or fs.to_module(state) outside fs.bind."
        )

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().numpy(force=force)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.fetch().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Prints no values, so that looking at a weight never communicates."""
        return f"Lazy({self._source.name}, shape={tuple(self.shape)}, dtype={self.dtype})"


def _wrap(like: Tensor, device: torch.device, source: _Source, views: tuple) -> Lazy:
    lazy = Tensor._make_wrapper_subclass(
        Lazy, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    lazy._like, lazy._source, lazy._views = like, source, views
    return lazy


def _is_pure_view(op: Any) -> bool:
    """In inference mode, operators that only sometimes return a view arrive here undecomposed."""
    return not torch.is_inference_mode_enabled() or op is aten.t.default


def _item(view: Callable[[Tensor], Any], index: int, tensor: Tensor) -> Tensor:
    return view(tensor)[index]


def _fetched(value: Any) -> Any:
    if type(value) is Lazy:
        return value.fetch()
    if isinstance(value, list | tuple) and Lazy in map(type, value):  # Operators' lists are flat.
        return list(map(_fetched, value))
    return value


def _prepare_writes(op: Any, args: tuple, kwargs: dict) -> None:
    for position, formal in enumerate(op._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            actual: Any = args[position] if position < len(args) else kwargs.get(formal.name)
            for tensor in optree.tree_leaves(actual):
                if isinstance(tensor, Lazy):
                    tensor._source.prepare_write()
