"""A tensor that has a shape but no memory, and fetches its values whenever an operator needs them.

Sharded weights are these, in a step and between steps. Autograd saves the lazy tensor and not its
values, so backward fetches them again. That needs no module hooks, which is why a weight can be
read from anywhere, returned, checkpointed or differentiated twice.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.overrides import enable_reentrant_dispatch

from funcshard.module.tracked import DATA
from funcshard.module.wrappers import ViewChain, Wrapper, written_arguments

aten = torch.ops.aten

_FLAG_KEYS = DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor

_NO_ADDRESS = (
    "A sharded weight has no address to give to C++ code, such as an extension's kernel. Pass it "
    "`weight.clone()`, register the kernel as a torch operator, or use shard='grads'."
)
_set_address_error = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
"""Only a CUDA build has it."""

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

    def is_cast_of(self, name: str) -> bool:
        return self.is_cast and self.name == name and not self.writes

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


class Lazy(Wrapper):
    _source: Source
    _views: ViewChain

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(source: Source, like: Tensor, device: torch.device) -> "Lazy":
        """`like` is a meta tensor with the shape, strides and dtype of what `source` fetches."""
        return Lazy._blank(like, device)._showing(source, ViewChain(like))

    def _alias(self, chain: ViewChain) -> "Lazy":
        return Lazy._blank(chain.like, self.device, view_of=self)._showing(self._source, chain)

    def _showing(self, source: Source, views: ViewChain) -> "Lazy":
        self._source, self._views = source, views
        _forbid_address(self)
        return self

    @property
    def _like(self) -> Tensor:
        return self._views.like

    def fetch(self) -> Tensor:
        return self._views.replay(self._source.fetch())

    def _full(self, what: str) -> Tensor:
        return self.fetch()

    @property
    def data(self) -> Tensor:
        return DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.is_set_to(value):
            return
        read = value.as_it_is() if isinstance(value, Lazy) else value.detach().clone
        source = Source(self._source.name, read)
        # Offloading hooks cast a weight for each forward, and cast it back. That is not a write.
        if not (isinstance(value, Lazy) and value._source.is_cast_of(source.name)):
            source.prepare_write()
        source.writes += self._source.writes
        new = Lazy.of(source, torch.empty_like(value, device="meta"), value.device)
        self._source, self._views = source, new._views
        DATA.__set__(self, new)

    def as_it_is(self) -> Callable[[], Tensor]:
        """Fetches the values that this has now, whatever it is given later."""
        read, chain = self._source.as_it_is(), self._views
        return (lambda: chain.replay(read())) if chain.steps else read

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
                return first._alias(first._views)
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
                return first._views.then(lambda base: op(base, *args[1:], **kwargs), first._alias)
            if op is aten._to_copy.default and first._can_cast_later(kwargs):
                like = torch.empty_like(first._like, dtype=kwargs.get("dtype"))
                read = first.as_it_is()
                cast = Source(first._source.name, lambda: op(read(), **kwargs))
                cast.is_cast = True
                return Lazy.of(cast, like, first.device)
            if op is aten._to_copy.default and kwargs.get("device") == first._like.device:
                return op(first._like, **kwargs)  # `model.to("meta")` needs no values.
        for tensor in written_arguments(op, args, kwargs):
            if isinstance(tensor, Lazy):
                overwrites = op is aten.copy_.default and not tensor._views.steps
                tensor._source.prepare_write(overwrites and not isinstance(args[1], Lazy))
        return _run(op, [*map(fetched, args)], {key: fetched(v) for key, v in kwargs.items()})

    def _can_cast_later(self, options: dict[str, Any]) -> bool:
        return (
            self._source.casts_later
            and not self._source.writes
            and options.get("device") in (None, self.device)
            and options.get("memory_format") in (None, torch.preserve_format)
        )

    def data_ptr(self) -> int:
        return self._views.replay(self._source.pin(self)).data_ptr()

    def __setitem__(self, key: Any, value: Any) -> None:
        """torch 2.16 asks for the address to assign a tensor to one element."""
        keys = key if isinstance(key, tuple) else (key,)
        if isinstance(value, Tensor) and not value.ndim and all(type(k) is int for k in keys):
            self[key].copy_(value)
        else:
            super().__setitem__(key, value)

    def is_set_to(self, tensor: Tensor) -> bool:
        shared = isinstance(tensor, Lazy) and tensor._source is self._source
        return shared and tensor._views.geometry == self._views.geometry  # type: ignore[attr-defined]

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._source.storage(self).untyped_storage()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.fetch().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` holds all tensors until it writes, and they may fit on no device."""
        values = self.fetch().detach().cpu()
        return values.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """In a step it prints no values, so that a debugger never communicates."""
        if not self._source.casts_later:
            return repr(self.fetch())
        return f"Lazy({self._source.name}, shape={tuple(self.shape)}, dtype={self.dtype})"


def _forbid_address(lazy: Lazy) -> None:
    """C++ code would get a null pointer, which kernels take for an argument that is absent."""
    if _set_address_error is None:
        torch._C._set_throw_on_mutable_data_ptr(lazy)
    else:
        _set_address_error(torch._C._storage_address(lazy), _NO_ADDRESS)  # type: ignore[attr-defined]


@contextmanager
def explaining_addresses() -> Iterator[None]:
    """Where torch takes no message of ours, its own blames torch.compile."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("Cannot access data pointer of Tensor (e.g."):
            raise
        raise RuntimeError(_NO_ADDRESS).with_traceback(error.__traceback__) from None


def _can_take_data(tensor: Tensor, data: Tensor) -> bool:
    """torch asks this in `tensor.data = data`, which would leave `tensor` with a null pointer."""
    if isinstance(data, Lazy) and not isinstance(tensor, Lazy):
        raise ValueError(
            f"The model assigns the sharded weight {data._source.name} to another tensor's "
            "`.data`, but it has no memory to share. Assign a `.clone()` of it."
        )
    return aten._has_compatible_shallow_copy_type.default.decompose(tensor, data)


# That operator never reaches `__torch_dispatch__`, so override it at a key that plain tensors lack.
_overrides = torch.library.Library("aten", "IMPL")
_overrides.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")


def _run(op: Any, args: list, kwargs: dict) -> Any:
    """Call `op` as torch would have, had its arguments been plain.

    Inside `__torch_dispatch__`, all earlier dispatch keys are off. Kernels that call other
    operators need some of them: `pinv` would multiply by a matrix and not by its conjugate.
    """
    if torch.is_inference_mode_enabled():
        # Whole layers arrive undecomposed, and their parts need autocast too. Nothing is recorded
        # for autograd, so the call can simply start again.
        with enable_reentrant_dispatch():
            return op(*args, **kwargs)
    if op.namespace == "bitsandbytes" and not op._schema.is_mutable:
        # Its kernels call `linear`, which autocast must reach. Autograd has already run.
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


def fetched(value: Any) -> Any:
    """`value`, with its values in place of a lazy tensor."""
    if isinstance(value, Lazy):
        return value.fetch()
    if isinstance(value, list | tuple) and any(isinstance(item, Lazy) for item in value):
        return list(map(fetched, value))
    return value
