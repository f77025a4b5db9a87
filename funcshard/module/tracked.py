"""The class of a weight in a module, by which writes to it are noticed at no cost to reads.

torch counts writes in a tensor's version, except those through `.data`. So `.data` is an alias of
one shadow tensor, whose version counts them. Operators see a plain parameter.

This is the only use of the private calls that give a tensor another class or other memory.
"""

import copy
import sys
import types
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

unwatched = torch._C.DisableTorchFunctionSubclass
"""In this context, no weight's `__torch_function__` is called."""

DATA: Any = vars(torch._C.TensorBase)["data"]
GRAD: Any = vars(torch._C.TensorBase)["grad"]
"""torch's own `.data` and `.grad`."""

is_in_transform = torch._C._are_functorch_transforms_active
unsafe_view = torch.ops.aten._unsafe_view.default
"""The same memory, in a tensor that autograd takes for a copy."""

PRIVATE = frozenset({"_is_param", "_link", "_moves", "_own", "_shadow", "_source", "_views"})
"""The attributes that funcshard keeps on a weight. The others are the user's tags."""

before_write: list[Callable[[Tensor], None]] = []
"""Each is told of a weight whose `.data` or in-place method is about to be used. Backward has
threads of its own on a GPU, so all threads share this list."""

_NEW_PARAMETER = nn.Parameter.__new__.__code__
_MARKS = attrgetter("_version", "_shadow._version", "_moves")


class InModule(Tensor):
    """A weight of funcshard's in the place of the user's. Its copies are of the user's class."""

    own_class: Any = nn.Parameter
    _shadow = torch.empty(0, device="cpu")
    _moves = 0
    """How often `.data` has been assigned."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For `type(weight)(values)`."""
        return cls.own_class(*args, **kwargs)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """A parametrization calls `weight.set_(weight)`, which is no write."""
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)

    def detach(self) -> Tensor:
        """A plain tensor, except for `nn.Parameter(weight)`, which insists on the same class."""
        detached = super().detach()
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code is _NEW_PARAMETER:
            detached.__class__ = type(self)
        return detached

    def _values(self) -> Tensor:
        return self.detach()

    def _plain(self) -> Tensor:
        plain = Tensor._make_subclass(self.own_class, self._values(), self.requires_grad)
        vars(plain).update(tags_of(self))
        return plain

    def __deepcopy__(self, memo: object) -> Tensor:
        return copy.deepcopy(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


class Tracked(InModule):
    """A weight whose memory this rank holds in full."""

    @property
    def data(self) -> Tensor:
        # On its first call, compiled code checks the type of each weight's `.data` in such a mode.
        if torch.compiler.is_compiling() or sys._getframe(1).f_code.co_name != "__torch_dispatch__":
            _announce(self)
        if is_in_transform():  # Its aliases do not outlive the transform.
            self._moves += 1
            return into_transform(DATA.__get__(self))
        if "_shadow" not in vars(self):
            self._shadow = DATA.__get__(self)
        return self._shadow.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if is_in_transform():  # torch would end in a segfault.
            raise RuntimeError("torch.func cannot follow an assignment to a weight's `.data`.")
        if not is_same_view(self, value):
            move(self, value)
            self._moves += 1

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


def _announce(weight: Tensor) -> None:
    for listener in before_write:
        listener(weight)


def _announcing(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        _announce(self)
        return getattr(super(Tracked, self), name)(*args, **kwargs)

    return method


_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", "set_"}
_IN_PLACE = {name for name in dir(Tensor) if name[0] != "_" and name[-1] == "_"} - _KEEP_VALUES
for _name in {*_IN_PLACE, "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}:
    setattr(Tracked, _name, _announcing(_name))


@cache
def class_for(kind: type, own: type) -> type:
    """`kind` mixed into the user's class `own`, under whose name libraries know it."""
    own = own_class(own)
    is_usable = own is not Tensor and is_plain(own) and own.__basicsize__ == Tensor.__basicsize__
    own = own if is_usable else nn.Parameter
    members = {"own_class": own} | ({"to": _to} if "to" in vars(own) else {})
    return types.new_class(own.__name__, (kind, own), {}, lambda body: body.update(members))


def own_class(cls: Any) -> Any:
    return getattr(cls, "own_class", cls)


def _to(weight: Any, *args: Any, **kwargs: Any) -> Tensor:
    """bitsandbytes makes a new parameter even if nothing moves, which DoRA puts in the module."""
    with unwatched():
        stays = Tensor.to(weight, *args, **kwargs) is weight
    return weight if stays else weight.own_class.to(weight._plain(), *args, **kwargs)


def marks_of(weights: Iterable[Tensor]) -> list[tuple[int, int, int]]:
    """Numbers that change with any write to the memory of a `Tracked` weight."""
    with unwatched():
        return list(map(_MARKS, weights))


def tags_of(tensor: Tensor) -> dict[str, Any]:
    """Dynamo's marks are left out, since they would make the second step compile again."""
    pairs = vars(tensor).items()
    return {k: v for k, v in pairs if k not in PRIVATE and not k.startswith("_dynamo")}


def is_plain(cls: Any) -> bool:
    """Whether torch's own kernels run on the memory of such a tensor."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """A sparse tensor has none, and neither has a wrapper of `torch.func`."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def is_same_view(first: Tensor, second: Tensor) -> bool:
    def place(tensor: Tensor) -> tuple:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    return is_plain(type(first)) and is_plain(type(second)) and place(first) == place(second)


def into_transform(tensor: Tensor) -> Tensor:
    """The same memory, as a tensor that the running `torch.func` transform lets be written to."""
    return unsafe_view(tensor, tensor.shape).detach()


def move(tensor: Tensor, values: Tensor) -> None:
    """Put a plain `tensor` on the memory of `values`."""
    DATA.__set__(tensor, values)
    vars(tensor).pop("_shadow", None)


def become(tensor: Tensor, other: Tensor, cls: type) -> None:
    """Make `tensor` what `other` is, lazy or plain, while all who hold it keep the same object.

    It keeps its `requires_grad`, gradient, hooks and tags. `other` must not be used afterwards.
    """
    with unwatched(), torch.inference_mode(False):
        grad, flag = GRAD.__get__(tensor) if tensor.is_leaf else None, tensor.requires_grad
        both = tensor, other
        if all(is_plain(type(t)) and not (t.is_meta or t.is_inference()) for t in both):
            move(tensor, other)
        else:
            torch.clear_autocast_cache()  # Its weak references would forbid the swap.
            torch._C._swap_tensor_impl(tensor, other)
            for key in ("_source", "_views", "_shadow"):
                vars(tensor).pop(key, None)
            vars(tensor).update(vars(other))
            tensor.__class__, other.__class__ = cls, type(tensor)
            if flag and not tensor.requires_grad:
                tensor.requires_grad = True
            # Assigning them again registers them with the new autograd metadata.
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if (hooks := getattr(tensor, name)) is not None:
                    setattr(tensor, name, hooks)
        tensor.__class__ = cls
        if grad is not None:
            tensor.grad = grad.to(tensor.device, tensor.dtype)
