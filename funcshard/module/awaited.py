"""Waiting for a weight when the model first reaches for it.

The way to a bound weight leads through its module's dict of parameters.
A stand-in for that dict sees every reader, also one that hands the weight on to C++ or TorchScript,
which no hook or `__torch_function__` would.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch

from funcshard.module.slots import Slots, hold_parameters_in

seen_by_dynamo = False
"""Whether compiled code takes weights from a module. Its guards read the dicts from C++."""


_wait_for_all: list[Callable[[], None]] = []


def note_dynamo() -> None:
    """From now on, a step waits for all its weights at once. This runs as Dynamo traces, too."""
    global seen_by_dynamo
    seen_by_dynamo = True
    for wait in _wait_for_all:
        wait()


# What `torch.compiler.assume_constant_result` does, without the import of Dynamo.
note_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Awaited(MutableMapping[str, Any]):
    def __init__(self, holder: dict[str, Any], wait: Callable[[int], None], number: int) -> None:
        self._holder, self._wait, self._number = holder, wait, number

    def __getitem__(self, key: str) -> Any:
        if torch.compiler.is_dynamo_compiling():
            note_dynamo()
        else:
            self._wait(self._number)
        return self._holder[key]

    def __contains__(self, key: object) -> bool:
        return key in self._holder

    def __iter__(self) -> Iterator[str]:
        return iter(self._holder)

    def __len__(self) -> int:
        return len(self._holder)

    def __setitem__(self, key: str, value: Any) -> None:
        self._holder[key] = value

    def __delitem__(self, key: str) -> None:
        del self._holder[key]

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple:
        return dict, (self.copy(),)


@contextmanager
def awaited(
    slots: Slots, numbers: Mapping[str, int], wait: Callable[[int], None]
) -> Iterator[None]:
    """In the block, `wait(numbers[name])` comes before each look at the parameter `name`.

    Waiting for a number must also wait for all lower ones.
    """
    swapped = []
    _wait_for_all.append(lambda: wait(max(numbers.values(), default=-1)))
    try:
        for module, holder, names in slots.parameter_owners:
            number = max(numbers.get(name, -1) for name in names)
            # TorchScript has no dict, and an RNN also has its weights in a list.
            if type(holder) is not dict or seen_by_dynamo or isinstance(module, torch.nn.RNNBase):
                wait(number)
            elif number >= 0:
                swapped.append((module, holder))
                hold_parameters_in(module, _Awaited(holder, wait, number))
        yield
    finally:
        _wait_for_all.pop()
        for module, holder in swapped:
            hold_parameters_in(module, holder)
