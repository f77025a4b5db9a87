"""Keeping the user's own collectives out of an attempt that may have to be repeated.

`torch.func` may refuse a loss function on one rank alone, and at any point. Had that rank called
a collective by then, its second try would call it again, with no partner or the wrong one. So a
collective is itself refused, before it sends anything, and only ever runs under autograd.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.distributed import ProcessGroup

_COMMUNICATES = re.compile(
    r"_?(all_?(gather|reduce|to)|broadcast|reduce|scatter|gather|send|recv|start_coalescing)"
    r"|.*barrier"
)
_METHODS = {
    name: method for name, method in vars(ProcessGroup).items() if _COMMUNICATES.match(name)
}
_REASON = "the loss function calls torch.distributed"

_checks: list[Callable[[], None]] = []


class Refused(BaseException):
    """No `Exception`, so that the user's own handlers do not take it for a failed collective."""


@contextmanager
def refusing_collectives(is_ours: Callable[[], bool]) -> Iterator[None]:
    """The block raises `Refused` if it tries to communicate, except while `is_ours()`."""
    thread, refused = threading.get_ident(), False

    def check() -> None:
        nonlocal refused
        # On a GPU, backward runs on a thread of autograd's.
        here = threading.get_ident() == thread or torch._C._current_graph_task_id() != -1
        if here and not is_ours():
            refused = True
            raise Refused(_REASON)

    _check_functional_collectives()
    with watching_collectives(check):
        yield
    if refused:  # The user's code swallowed it.
        raise Refused(_REASON)


@contextmanager
def watching_collectives(check: Callable[[], None]) -> Iterator[None]:
    """In the block, `check` is called before each collective, send or receive."""
    _checks.insert(0, check)  # A call that an inner block refuses is not seen by an outer one.
    try:
        for name, method in _CHECKED.items():
            setattr(ProcessGroup, name, method)
        yield
    finally:
        _checks.remove(check)
        for name, method in () if _checks else _METHODS.items():
            setattr(ProcessGroup, name, method)


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for check in _checks:
            check()
        return function(*args, **kwargs)

    return call


_CHECKED = {name: _checked(method) for name, method in _METHODS.items()}


@cache
def _check_functional_collectives() -> torch.library.Library:
    """Those of `DTensor` reach the group from C++. This kernel runs only under `torch.func`."""
    library, key = (
        torch.library.Library("_c10d_functional", "IMPL"),
        "FuncTorchDynamicLayerFrontMode",
    )
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, operator = name.partition("::")
        if namespace == library.ns and _COMMUNICATES.match(operator):
            kernel = torch.library.get_kernel(name, key)
            library.impl(name, _checked(kernel.call_boxed), key, with_keyset=True)
    return library
