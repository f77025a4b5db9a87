"""The class of a bound weight, which reports a write before it happens.

Version counters cannot do that: they miss writes through `.data`, and they tell only afterwards,
when the old values are gone. This costs one Python call for each operator that takes a weight.

This is the only use of `__torch_function__` on weights, and of the private calls that go with it.
"""

import sys
import types
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from funcshard.module.gathered import run_on_gathered
from funcshard.module.lazy import Lazy

unwatched = torch._C.DisableTorchFunctionSubclass
"""In this context, bound weights are as fast as plain tensors, and report nothing."""

_call_unwatched: Any = torch._C._disabled_torch_function_impl

watchers: list[Callable[[Tensor, Tensor | None], bool]] = []
"""Each is told of a tensor that is about to be written to, and of its new `.data` if that is how.
It answers whether the tensor is one of its own. Backward has threads of its own on a GPU, so all
threads share this list."""

seen_by_dynamo = False
"""Whether any compiled code takes bound weights."""

# These neither write to an argument nor return a view of one. Any other is only slower.
_READS = frozenset(
    [F.linear, F.conv1d, F.conv2d, F.conv3d, F.layer_norm, F.group_norm, F.rms_norm, torch.addmm]
    + [getattr(owner, n) for owner in (torch, Tensor) for n in ("add", "mul", "matmul", "numel")]
    + [getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "requires_grad")]
    + [Tensor.size, Tensor.dim, Tensor.is_floating_point, Tensor.data_ptr]
)
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
# An array can be written to unseen, so handing one out counts as a write.
_WRITES = {"__setitem__", "numpy", "__array__", "__dlpack__", "__ilshift__", "__irshift__"}
_WRITES |= {f"__i{operator}__" for operator in _OPERATORS}
# Where these take their running statistics, which some models hold as parameters.
_NORMS = {F.batch_norm: 1, F.instance_norm: 1, torch.batch_norm: 3, torch.instance_norm: 3}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda"}
_DATA: Any = vars(torch._C.TensorBase)["data"]


class _RelatedToParameter(type(nn.Parameter)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        """`torch.testing` compares two tensors only if one is an instance of the other's class."""
        related = cls is Watched and type(instance) is nn.Parameter
        return related or type.__instancecheck__(cls, instance)


class _ParameterWhenDispatched:
    """A compiled graph's first run refuses a subclass, unless it passes for a parameter."""

    def __get__(self, tensor: object, owner: type) -> bool:
        return not torch._C._is_torch_function_enabled()


class Watched(Tensor, metaclass=_RelatedToParameter):
    """A tensor gets this class by assignment, which also works under `torch.func`."""

    own_class: type = Tensor
    _is_param: Any = _ParameterWhenDispatched()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For `type(weight)(values)`."""
        return (nn.Parameter if cls is Watched else cls.own_class)(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Any, classes: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if is_dynamo_compiling():
            _note_dynamo()
            if not _may_write(func, args, kwargs or {}):  # A write breaks the graph.
                with unwatched():
                    return func(*args, **kwargs or {})
        elif (
            func in _READS
            and _ONLY_WATCHED.issuperset(classes)
            and not (kwargs and "out" in kwargs)
        ):
            return _call_unwatched(func, classes, args, kwargs or {})
        return _call_eagerly(func, args, kwargs or {})

    # Dynamo does not send `.data` to `__torch_function__`, but it does follow a property.
    @property
    def data(self) -> Tensor:
        return _call_eagerly(_DATA.__get__, (self,), {})

    @data.setter
    def data(self, value: Tensor) -> None:
        _call_eagerly(_DATA.__set__, (self, value), {})


class BoundLazy(Lazy):
    """A sharded weight in its module. Its views are plain `Lazy`, which also notices writes."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, classes: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return outside_the_graph(_call_as_lazy, func, args, kwargs or {})
        if func not in _READS or not _ONLY_LAZY.issuperset(classes):
            return _call_as_lazy(func, args, kwargs or {})
        with unwatched():
            return run_on_gathered(func, args, kwargs or {})


# Functions that are written in Python also list the class of plain tensors.
_ONLY_WATCHED, _ONLY_LAZY = frozenset({Watched, Tensor}), frozenset({BoundLazy, Tensor})


def _call_as_lazy(func: Any, args: tuple, kwargs: dict) -> Any:
    """The classes of the other arguments then have their say, as if the weights had none."""
    leaves = optree.tree_leaves((args, kwargs))  # type: ignore[arg-type, var-annotated]
    weights: list[Any] = [leaf for leaf in leaves if type(leaf) is BoundLazy]
    try:
        for weight in weights:
            weight.__class__ = Lazy
        with nullcontext() if weights else unwatched():
            return func(*args, **kwargs)
    finally:
        for weight in weights:
            weight.__class__ = BoundLazy


@cache
def bound_class(own: type, actual: type) -> type:
    """The class for a tensor of the class `actual`, in the place of one of the class `own`."""
    is_custom = own not in (nn.Parameter, Tensor) and own.__basicsize__ == Tensor.__basicsize__
    base = Watched if is_plain(actual) else Lazy if actual is BoundLazy else actual
    if base not in (Watched, Lazy) or not (is_custom and is_plain(own)):
        return BoundLazy if base is Lazy else base
    members = {"own_class": own} | ({"to": _to} if "to" in vars(own) else {})
    # Libraries tell their own parameters by the name of the class.
    return types.new_class(own.__name__, (base, own), {}, lambda body: body.update(members))


def _to(weight: Any, *args: Any, **kwargs: Any) -> Tensor:
    """bitsandbytes makes a new parameter even if nothing moves, which DoRA puts in the module."""
    with unwatched():
        stays = Tensor.to(weight, *args, **kwargs) is weight
    return weight if stays else weight.own_class.to(weight, *args, **kwargs)


def is_plain(cls: Any) -> bool:
    """Whether torch's own kernels run on the memory of such a tensor."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def is_cast_of(tensor: Tensor, weight: Tensor) -> bool:
    """Whether `tensor` is what a call such as `weight.data.half()` returned, still unchanged."""
    source, version = vars(tensor).get("_cast_of", (None, None))
    return source == memory_of(weight).data_ptr() and version == tensor._version


def memory_of(tensor: Tensor) -> Tensor:
    """Without the wrappers of `torch.func`, which have no address."""
    return torch.func.debug_unwrap(tensor)


def _call_eagerly(func: Any, args: tuple, kwargs: dict) -> Any:
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:  # It is slow to import.
        return _uncompiled_call(func, args, kwargs)
    return _call(func, args, kwargs)


def _call(func: Any, args: tuple, kwargs: dict) -> Any:
    """Call `func` with the weights in their own classes, and watch the views that it returns."""
    classes = [(tensor, type(tensor)) for tensor in _watched_in((args, kwargs))]
    if not (classes and torch._C._is_torch_function_enabled()):
        with unwatched():
            return func(*args, **kwargs)
    if func == _DATA.__set__:
        _report(*args)
    elif _may_write(func, args, kwargs):
        for target in _watched_in(_targets(func, args, kwargs)):
            _report(target, None)
    try:
        for tensor, cls in classes:
            tensor.__class__ = cls.own_class  # type: ignore[attr-defined]
        result = func(*args, **kwargs)
    finally:
        for tensor, cls in classes:
            tensor.__class__ = cls
    plain = {Tensor, *(cls.own_class for _, cls in classes)}  # type: ignore[attr-defined]
    outputs = [
        o for o in (result if isinstance(result, list | tuple) else [result]) if type(o) in plain
    ]
    if outputs:
        with unwatched():
            _mark(outputs, [tensor for tensor, _ in classes], _name(func) in _CASTS and args[0])
    return result


def _mark(outputs: list[Tensor], weights: list[Tensor], cast_from: Any) -> None:
    storages = {memory_of(weight).untyped_storage() for weight in weights}
    for output in outputs:
        if output.layout is not torch.strided or "_is_param" in vars(output):
            continue
        if memory_of(output).untyped_storage() in storages:
            output.__class__ = Watched
        elif cast_from is weights[0] and not output.is_inference():
            vars(output)["_cast_of"] = memory_of(cast_from).data_ptr(), output._version


_uncompiled_call = torch._disable_dynamo(_call)


def _report(tensor: Tensor, new_data: Tensor | None) -> None:
    with unwatched():
        answers = [watcher(tensor, new_data) for watcher in watchers]
        if not any(answers):
            raise ValueError(
                f"This write to a weight of shape {tuple(tensor.shape)} cannot be kept: it is in a "
                "gradient hook, in a compiled block at shard='params', or after the call that "
                "bound the weight. Write to a .clone(), or edit `state.trainable` between steps."
            )


def _may_write(func: Any, args: tuple, kwargs: dict) -> bool:
    if func in _NORMS:
        return any(isinstance(tensor, Watched) for tensor in _statistics(func, args, kwargs))
    if kwargs.get("out") is not None or kwargs.get("max_norm") is not None:
        return True
    return bool(kwargs.get("inplace")) or _is_writer(func)


def _is_writer(func: Any) -> bool:
    name, schema = _name(func), getattr(getattr(func, "default", func), "_schema", None)
    if name.endswith("_") and not name.endswith("__"):
        return name not in _KEEP_VALUES
    if schema is not None:  # One of `torch.ops`, such as a user's own.
        return schema.is_mutable
    collective = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
    return name in _WRITES or collective


def _note_dynamo() -> None:
    global seen_by_dynamo
    seen_by_dynamo = True


@torch._disable_dynamo
def outside_the_graph(function: Callable[..., Any], *args: object) -> Any:
    return function(*args)


# What `torch.compiler.assume_constant_result` does, without the import of Dynamo.
_note_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]
_is_writer._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _targets(func: Any, args: tuple, kwargs: dict) -> Any:
    """The arguments that `func` may write to. Naming too many only costs a copy."""
    name = _name(func)
    if kwargs.get("out") is not None:
        return kwargs["out"]
    if func in _NORMS:
        return _statistics(func, args, kwargs)
    return args[0] if args and (name.endswith("_") or name in _WRITES) else (args, kwargs)


def _statistics(norm: Any, args: tuple, kwargs: dict) -> list[Any]:
    return [*args[_NORMS[norm] :][:2], kwargs.get("running_mean"), kwargs.get("running_var")]


def _name(func: Any) -> str:
    """Without the overload of an operator such as `aten.add_.Tensor`."""
    return getattr(func, "__name__", "").partition(".")[0]


def _watched_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves(tree) if issubclass(type(leaf), Watched)]
