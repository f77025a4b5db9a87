"""What constructors do to a model's weights, which is lost when they run on the meta device."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from itertools import count
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from funcshard.module.slots import Tree

REPEATED = ("reset_parameters", "_reset_parameters", "_init_weights")
"""The methods that are run again for a model on `meta`."""

_KEEP_TO_THOSE = ("torch", "transformers", "peft", "lightning", "pytorch_lightning", "builtins")
_WRITES = {n for n in (*dir(Tensor), *dir(nn.init)) if n.endswith("_") and not n.startswith("_")}
_WRITES = _WRITES - {"requires_grad_", "share_memory_", "detach_"} | {"data", "Parameter"}
_WEIGHTS = {"weight", "bias", "parameters", "named_parameters"}


def is_library(code: Any) -> bool:
    """Whether this class or function comes from a library that initialises in `REPEATED`."""
    return str(code.__module__).partition(".")[0] in _KEEP_TO_THOSE


def sets_weights(kind: type) -> bool:
    """Whether the constructor, or a function that it calls, seems to write to a layer's weights.

    A write through `.data` leaves no trace on a meta tensor, so only the code can tell.
    """
    classes = [each for each in kind.__mro__ if not is_library(each)]
    todo = [vars(each)["__init__"] for each in classes if "__init__" in vars(each)]
    seen, names = set(), set[str]()
    while todo:
        function = inspect.unwrap(todo.pop())
        if not inspect.isfunction(function) or function in seen or is_library(function):
            continue
        seen.add(function)
        used = set(_names(function.__code__)).difference(REPEATED, ["__init__"])
        names |= used
        scopes = [function.__globals__, inspect.getclosurevars(function).nonlocals]
        scopes += map(vars, classes)
        found = (s[n] for s in scopes for n in (*used, *function.__code__.co_freevars) if n in s)
        todo += [each for each in found if inspect.isfunction(each) or type(each) is staticmethod]
    return bool(names & _WRITES and names & _WEIGHTS)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def can_rebuild(module: nn.Module) -> bool:
    """diffusers initialises in constructors, and records their arguments."""
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(module).__mro__}
    recorded = hasattr(type(module).__init__, "__wrapped__")
    return ("diffusers", "ModelMixin") in classes and recorded and hasattr(module, "config")


def rebuild(
    module: Any, real: Collection[int] | None, guard: AbstractContextManager
) -> tuple[Tree, dict[str, int]]:
    """The tensors of a new copy of `module`, and each parameter's number in the order of making.

    Buffers get values, and so do the parameters whose numbers are `real`, or all for `None`.
    """
    numbers: dict[int, int] = {}
    made, counter = [], count()

    def register(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if id(parameter) not in numbers:  # Otherwise it is being tied.
            number = next(counter)
            if real is not None and number not in real:
                parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            numbers[id(parameter)] = number
            made.append(parameter)  # So that no other takes its id.
        return parameter

    # Its private keys would have positional arguments replaced by their defaults.
    config = {key: value for key, value in module.config.items() if not key.startswith("_")}
    with register_module_parameter_registration_hook(register), guard:
        twin = type(module).from_config(config)
    tensors: Tree = dict(twin.named_parameters()) | dict(twin.named_buffers())
    return tensors, {name: numbers[id(t)] for name, t in tensors.items() if id(t) in numbers}
