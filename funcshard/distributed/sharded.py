"""The `DTensor` that users get for a leaf, which acts as the full tensor would on one rank.

`DTensor`'s own rules are not used. They lose a write to a slice of dim 0, leave a reduction pending
so that `.item()` is one rank's part, refuse plain operands, and communicate unannounced.

Importing this file is slow. It holds all uses of `DTensor`'s private parts.
"""

from collections.abc import Callable
from typing import Any

import optree
import torch
import torch._dynamo
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from funcshard.distributed import operators
from funcshard.distributed.shard_group import placements_on
from funcshard.distributed.views import Base, View
from funcshard.module.wrappers import Wrapper, written_arguments
from funcshard.runtime.overrides import keywords_of

aten = torch.ops.aten


class Sharded(Wrapper, DTensor):
    __slots__ = ["_view"]

    _view: View

    def __new__(cls, view: View, view_of: Tensor | None = None) -> "Sharded":
        self = cls._blank(view.like, view.base.local.device, view_of)
        self._view = view
        return self

    def __init__(self, view: View, view_of: Tensor | None = None) -> None:
        pass

    @property
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        return self._view.local()

    @property
    def _spec(self) -> DTensorSpec:  # type: ignore[override]
        like = self._view.like
        meta = TensorMeta(like.shape, like.stride(), like.dtype)
        return DTensorSpec(self.device_mesh, self.placements, meta)

    # `DTensor` builds a spec for each of the next three, which is slow in a loop over all leaves.
    @property
    def device_mesh(self) -> DeviceMesh:
        mesh = self._view.base.group.mesh
        assert mesh is not None
        return mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return placements_on(self.device_mesh, self._view.is_split)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            return super().to_local(grad_placements=grad_placements)
        return self._view.local().detach()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass(), _Dispatch():
            return func(*args, **keywords_of(func, kwargs))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return _dispatch(op, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"The sharded {self._view.base.name} has the shape {tuple(self.shape)}, so its "
                f"`.data` cannot become a tensor of shape {tuple(value.shape)}."
            )
        if self._view.base.on_write:
            self.detach().copy_(value.detach())
        else:  # Its views keep the old values.
            self._view = torch.empty_like(self).copy_(value.detach())._view  # type: ignore[attr-defined]

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            return super().full_tensor(grad_placements=grad_placements)
        return self._view.full("full_tensor")

    def _full(self, what: str) -> Tensor:
        return self._view.full(what)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._view.full("pickling").clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        """Never communicates, since debuggers and tracebacks call it on one rank."""
        view = self._view
        if not view.base.is_split:
            return repr(view.local())
        rows = f", local_tensor={view.local()}" if view.is_split else ""
        return f"DTensor(shape={tuple(self.shape)}{rows}; fs.gather gives all its values)"


# Dynamo would trace it as a plain `DTensor`. This way, its operators run eagerly.
torch._dynamo.config.nontraceable_tensor_subclasses.add(Sharded)


class _Dispatch(TorchDispatchMode):
    """torch 2.11 sends a subclass's operators to `DTensor`'s own rules, but asks a mode first."""

    def __torch_dispatch__(
        self, op: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return _dispatch(op, args, kwargs or {})


def _dispatch(op: Any, args: tuple, kwargs: dict) -> Any:
    flat: Any = optree.tree_flatten((args, kwargs))  # type: ignore[arg-type]
    leaves, structure = flat
    own = [leaf for leaf in leaves if isinstance(leaf, Sharded)]
    if not own:
        return op(*args, **kwargs)
    if torch.is_inference_mode_enabled():  # Operators such as `reshape` arrive whole then.
        with _Dispatch():
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
    if torch.Tag.inplace_view in op.tags:
        return _reshape_in_place(op, args, kwargs)

    base, outer = own[0]._view.base, dict[int, Tensor]()
    if any(_is_foreign(leaf, base) for leaf in written_arguments(op, args, kwargs)):
        args, kwargs = structure.unflatten(map(_as_dtensor, leaves))
        return op(*args, **kwargs)

    def unwrap(leaf: Any) -> Any:
        if not isinstance(leaf, DTensor):
            return leaf
        view = leaf._view if isinstance(leaf, Sharded) else _adopt(leaf, base)
        outer[id(view)] = leaf
        return view

    def wrap(value: Any) -> Any:
        if not isinstance(value, View):
            return value
        if id(value) in outer:
            return outer[id(value)]
        return Sharded(value, view_of=own[0] if op.is_view else None)

    args, kwargs = structure.unflatten(map(unwrap, leaves))
    return optree.tree_map(wrap, operators.run(op, args, kwargs))


def _is_foreign(tensor: Tensor, other: Base) -> bool:
    """Whether this is a `DTensor` of the user's own making that is not placed like a leaf."""
    if isinstance(tensor, Sharded) or not isinstance(tensor, DTensor):
        return False
    mesh = tensor.device_mesh
    ours = placements_on(mesh, True), placements_on(mesh, False)
    return mesh != other.group.mesh or tensor.placements not in ours


def _adopt(tensor: DTensor, other: Base) -> View:
    if _is_foreign(tensor, other):
        with other.together("an operator with a DTensor and one"):
            return other.derive(tensor.full_tensor())
    is_split, name = tensor.placements[-1].is_shard(), f"operand beside {other.name}"
    local, shape = tensor._local_tensor, tensor.shape
    return View.of(Base(other.group, local, shape, is_split, name, other.origin, other.timeout))


def _as_dtensor(leaf: Any) -> Any:
    if not isinstance(leaf, Sharded):
        return leaf
    return DTensor(leaf._local_tensor, leaf._spec, requires_grad=False)


def _reshape_in_place(op: Any, args: tuple, kwargs: dict) -> Tensor:
    tensor = args[0]
    if op is aten.detach_.default:
        return tensor
    resizes = op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_)
    if resizes or (tensor._view.base.on_write and not tensor._view.chain.steps):
        raise ValueError(
            f"{op} would reshape a sharded tensor in place. Use an operator that returns a new "
            "tensor, or `copy_` to set its values."
        )
    view = tensor._view.then(lambda t: op(aten.alias(t), *args[1:], **kwargs))
    with no_dispatch(), torch._C.DisableTorchFunctionSubclass():
        tensor.as_strided_(view.like.shape, view.like.stride(), view.like.storage_offset())
    tensor._view = view
    return tensor
