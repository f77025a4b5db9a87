"""A tensor that has a shape but no memory, and fetches its values whenever an operator needs them.

Sharded weights are these, in a step and between steps. Autograd saves the lazy tensor and not its
values, so backward fetches them again. That needs no module hooks, which is why a weight can be
read from anywhere, returned, checkpointed or differentiated twice.

This is the only use of `__torch_dispatch__`, and of the private calls that go with it.
"""

import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

import optree
import torch
from torch import DispatchKey, Tensor
from torch.overrides import enable_reentrant_dispatch

from funcshard.module.tracked import DATA

aten = torch.ops.aten

_FLAG_KEYS = DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor
_STATISTICS = "running_mean", "running_var"

addressed: dict[FrameType | None, dict[Callable[[], Tensor], Tensor]] = {}
"""The values whose raw address was taken, as for a Triton kernel, by the `forward` or `backward`
call that took it. They stay while it runs. Whoever binds lazy tensors clears this afterwards."""


class Source:
    """The values behind a lazy tensor and all its views: a weight's, or those of a cast of one."""

    casts_later = True
    """Whether a cast may be lazy too, since the values stay as they are while it is in use."""
    is_cast = False
    writes = 0

    def __init__(self, name: str, read: Callable[[], Tensor]) -> None:
        self.name, self._read = name, read

    def fetch(self) -> Tensor:
        return self._read()

    def prepare_write(self, overwrites: bool = False) -> None:
        """A write goes to a copy that this rank keeps."""
        if not self.writes:
            values = self.fetch() if self.is_cast else self.fetch().clone()
            self._read = lambda: values
        self.writes += 1

    def as_it_is(self) -> Callable[[], Tensor]:
        """Fetches the values that this has now, even if it is first written to later."""
        return self._read if self.casts_later else self.fetch

    def pin(self, holder: Tensor) -> Tensor:
        """The values, at an address that stays valid while the caller's `forward` runs."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        running = [frame for frame in frames if frame.f_code.co_name in ("forward", "backward")]
        for ended in addressed.keys() - {None, *running}:
            del addressed[ended]
        # Models compare addresses to find ties, so a weight keeps the one that it has.
        read = self._read
        known = next((held[read] for held in addressed.values() if read in held), None)
        values = read() if known is None else known
        addressed.setdefault(running[0] if running else None, {})[read] = values
        return values

    def storage(self, holder: Tensor) -> Tensor:
        raise RuntimeError(
            f"The sharded weight {self.name} has no storage in a step or in fs.bind. Save the "
            "model outside them, or use fs.export(state, path)."
        )


class Lazy(Tensor):
    _like: Tensor
    _source: Source
    _views: tuple[Callable[[Tensor], Tensor], ...]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(source: Source, like: Tensor, device: torch.device) -> "Lazy":
        """`like` is a meta tensor with the shape, strides and dtype of what `source` fetches."""
        return _wrap(like, device, source, ())

    def fetch(self) -> Tensor:
        values = self._source.fetch()
        return viewed(self._views, values) if self._views else values

    @property
    def data(self) -> Tensor:
        return DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.is_set_to(value):
            return
        is_lazy = isinstance(value, Lazy)
        read = value.as_it_is() if isinstance(value, Lazy) else value.detach().clone
        source = Source(self._source.name, read)
        # Offloading hooks cast a weight for each forward, and cast it back afterwards.
        theirs = value._source if isinstance(value, Lazy) else source
        if not (is_lazy and theirs.is_cast and theirs.name == source.name) or theirs.writes:
            source.prepare_write()
        source.writes += self._source.writes
        self._source, self._views = source, ()
        self._like = torch.empty_like(value, device="meta")
        DATA.__set__(self, _wrap(self._like, value.device, source, ()))

    def as_it_is(self) -> Callable[[], Tensor]:
        """Fetches the values that this has now, whatever it is given later."""
        read = self._source.as_it_is()
        return partial(_read_view, self._views, read) if self._views else read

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
                return first._alias(first._like, first._views)
            if op is aten._unsafe_view.default:  # The fast path calls this for each weight.
                return first.fetch().view(args[1])
            if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
                raise ValueError(
                    f"The model reshapes {first._source.name} in place with {op}, which a sharded "
                    "weight cannot follow. Use the method without the trailing underscore."
                )
            if op.is_view and _is_composite(op):
                return op.decompose(*args, **kwargs)
            if op.is_view and _takes_one_tensor(op):
                return first._view(lambda tensor: op(tensor, *args[1:], **kwargs))
            if op is aten._to_copy.default and first._can_cast_later(kwargs):
                like = torch.empty_like(first._like, dtype=kwargs.get("dtype"))
                read = first.as_it_is()
                cast = Source(first._source.name, lambda: op(read(), **kwargs))
                cast.is_cast = True
                return _wrap(like, first.device, cast, ())
            if op is aten._to_copy.default and kwargs.get("device") == first._like.device:
                return op(first._like, **kwargs)  # `model.to("meta")` needs no values.
        for tensor in written_arguments(op, args, kwargs):
            if isinstance(tensor, Lazy):
                overwrites = op is aten.copy_.default and not tensor._views
                tensor._source.prepare_write(overwrites and not isinstance(args[1], Lazy))
        return _run(op, [*map(_fetched, args)], {key: _fetched(v) for key, v in kwargs.items()})

    def _view(self, view: Callable[[Tensor], Any]) -> Any:
        like = view(self._like)
        if isinstance(like, Tensor):
            return self._alias(like, (*self._views, view))
        return [
            self._alias(part, (*self._views, partial(item_of, view, index)))
            for index, part in enumerate(like)
        ]

    def _alias(self, like: Tensor, views: tuple) -> "Lazy":
        if self.is_inference() == torch.is_inference_mode_enabled():
            return _wrap(like, self.device, self._source, views)
        # A view is an inference tensor if its base is one, whatever mode it is taken in.
        with torch.inference_mode(self.is_inference()):
            return _wrap(like, self.device, self._source, views)

    def _can_cast_later(self, options: dict[str, Any]) -> bool:
        return (
            self._source.casts_later
            and not self._source.writes
            and options.get("device") in (None, self.device)
            and options.get("memory_format") in (None, torch.preserve_format)
        )

    def data_ptr(self) -> int:
        return viewed(self._views, self._source.pin(self)).data_ptr()

    def is_set_to(self, tensor: Tensor) -> bool:
        shared = isinstance(tensor, Lazy) and tensor._source is self._source
        return shared and _geometry(tensor._like) == _geometry(self._like)  # type: ignore[attr-defined]

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._source.storage(self).untyped_storage()

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetch().numpy(force=force)
        array.flags.writeable = False  # A write would go to a passing copy.
        return array

    # `torch.tensor([weight[0], ...])` calls these with `__torch_dispatch__` turned off.
    def __float__(self) -> float:
        return float(self.fetch())

    def __complex__(self) -> complex:
        return complex(self.fetch())

    def __index__(self) -> int:
        return self.fetch().__index__()

    def __dlpack__(self, **options: Any) -> Any:
        return self.fetch().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.fetch().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Prints no values, so that looking at a weight never communicates."""
        return f"Lazy({self._source.name}, shape={tuple(self.shape)}, dtype={self.dtype})"


def _wrap(like: Tensor, device: torch.device, source: Source, views: tuple) -> Lazy:
    lazy = Tensor._make_wrapper_subclass(
        Lazy, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    lazy._like, lazy._source, lazy._views = like, source, views
    # `conj` and its `imag` only set these flags, and torch acts on them before `Lazy` is asked.
    if like.is_conj():
        torch._C._set_conj(lazy, True)
    if like.is_neg():
        torch._C._set_neg(lazy, True)
    return lazy


def _can_take_data(tensor: Tensor, data: Tensor) -> bool:
    """torch asks this in `tensor.data = data`, which would leave `tensor` with a null pointer."""
    if isinstance(data, Lazy) and not isinstance(tensor, Lazy):
        raise ValueError(
            f"The model assigns the sharded weight {data._source.name} to another tensor's "
            "`.data`, but it has no memory to share. Assign a `.clone()` of it."
        )
    return aten._has_compatible_shallow_copy_type.default.decompose(tensor, data)


# That operator never gets as far as `__torch_dispatch__`. Plain tensors do not have this key.
_overrides = torch.library.Library("aten", "IMPL")
_overrides.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")


def _run(op: Any, args: list, kwargs: dict) -> Any:
    """Call `op` as torch would have, had its arguments been plain.

    Around `__torch_dispatch__`, torch turns off all that comes before it. But kernels that call
    other operators count on some of that: `pinv` would multiply by a matrix and not its conjugate.
    """
    if torch.is_inference_mode_enabled():
        # Whole layers arrive undecomposed, and their parts need autocast too. Nothing is recorded
        # for autograd, so the call can simply start again.
        with enable_reentrant_dispatch():
            return op(*args, **kwargs)
    if op.namespace == "bitsandbytes" and not op._schema.is_mutable:
        # Its kernels call `linear`, which autocast must reach. Autograd has had its turn.
        with enable_reentrant_dispatch(), torch.no_grad():
            return op(*args, **kwargs)
    for key in _FLAG_KEYS:  # The dispatcher puts its own settings back afterwards.
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
    return op(*args, **kwargs)


@cache
def _is_composite(op: Any) -> bool:
    """In inference mode, operators that only sometimes return a view arrive here undecomposed."""
    return op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)


@cache
def _takes_one_tensor(op: Any) -> bool:
    """Other views, such as nested tensors, cannot be worked out from a shape alone."""
    return sum("Tensor" in str(formal.type) for formal in op._schema.arguments) == 1


def _read_view(views: tuple, read: Callable[[], Tensor]) -> Tensor:
    return viewed(views, read())


def viewed(views: tuple, values: Tensor) -> Tensor:
    for view in views:
        values = view(values)
    return values


def item_of(view: Callable[[Tensor], Any], index: int, tensor: Tensor) -> Tensor:
    return view(tensor)[index]


def _geometry(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _fetched(value: Any) -> Any:
    if isinstance(value, Lazy):
        return value.fetch()
    if isinstance(value, list | tuple) and any(isinstance(item, Lazy) for item in value):
        return list(map(_fetched, value))
    return value


@cache
def _written_names(op: Any) -> list[str]:
    formals = op._schema.arguments
    names = [f.name for f in formals if f.alias_info is not None and f.alias_info.is_write]
    # Batch norm's older operators update their statistics, though their schemas do not say so.
    is_norm = any(formal.name == "running_mean" for formal in formals)
    if is_norm and not any(w in op._schema.name for w in ("backward", "_no_", "functional")):
        names += _STATISTICS
    return names


def written_arguments(op: Any, args: tuple, kwargs: dict, also: type = Tensor) -> list[Any]:
    """The tensors that this call of an operator may write to, and `also` what stands for some."""
    if not (names := _written_names(op)):
        return []
    formals = (formal.name for formal in op._schema.arguments)
    actual = dict(zip(formals, args, strict=False)) | kwargs
    updates_statistics = actual.get("training", actual.get("use_input_stats", True))
    values = [actual.get(name) for name in names if updates_statistics or name not in _STATISTICS]
    return [leaf for leaf in optree.tree_leaves(values) if isinstance(leaf, (Tensor, also))]  # type: ignore[arg-type, var-annotated]
