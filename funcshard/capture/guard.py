"""Refusing what a replay could not repeat, before it runs, and with the line that asked for it.

CUDA refuses much of this too, but names no cause and may leave the process unable to go on. A CPU
refuses nothing, and would repeat the old value. Here both give the same errors.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from funcshard.capture.numbers import Numbers
from funcshard.module import operators
from funcshard.module.operators import aten, is_dense, tensors_in
from funcshard.module.tracked import unwatched
from funcshard.runtime import capturing
from funcshard.runtime.capturing import refuse, setting
from funcshard.runtime.overrides import keywords_of

_READ = (
    "reads a tensor's value on the host, as .item(), .tolist(), print and `if tensor:` do. Return "
    "the value in `aux`, choose with torch.where, or work it out before the step and pass it in. "
    "Give torch.distributions validate_args=False"
)
_SHAPE = (
    "makes a tensor whose shape depends on values, as x[mask], nonzero and unique do. Multiply by "
    "the mask or use torch.where, and divide the sum by the mask's"
)
_HOST_DRAW = "draws random numbers on the CPU, which would stay as they are. Pass device=x.device"
_SEED = "calls torch.manual_seed. Draw the fixed numbers before the step, and pass them in"
_HOST_WRITE = "changes a tensor on the CPU, which a replay would not. Register it as a buffer"
_GENERATOR = "draws from a generator of its own. Leave that out, or pass the numbers in the batch"


class Guard(TorchDispatchMode):
    """Lets the host read only tensors that would be the same in every replay."""

    records = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.refuses_reads, self.sees_operators = device, True, True
        self._varies: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()
        """Whether a storage may differ between replays. By default, those on the device may."""
        self._seed = torch.initial_seed()
        self._uniform: UntypedStorage | None = None
        """The result of the last operator, if that was a single draw between 0 and 1."""
        self.numbers = Numbers()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or compiled code would run eagerly.

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Libraries such as transformers leave out their reads when this says so, and torch has
            # no other way to tell them that in an eager run.
            stack.enter_context(setting(torch.cuda, "is_current_stream_capturing", lambda: True))
            stack.enter_context(setting(capturing, "watcher", self))
            stack.enter_context(_Calls(self))
            # Or `torch.tensor(..., device=...)` would copy to a GPU unseen.
            stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
            torch._C._set_only_lift_cpu_tensors(True)
            # That flag is thread-local, so backward must run its recomputation on this thread.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            with self:
                yield

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict, transfer: bool) -> Any:
        with capturing.unseen():
            return function(*args, **kwargs)

    @contextmanager
    def seeded(self, key: tuple[int, ...]) -> Iterator[None]:
        noting = self.numbers.of_block(key[2:])  # Without the step, which is one more in recording.
        with setting(self, "_seed", torch.initial_seed()), self.drawing(key), noting:
            yield

    def drawing(self, key: tuple[int, ...]) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, op: Any, args: tuple, kwargs: dict) -> Any:
        """Run an operator that has passed the checks."""
        return op(*args, **kwargs)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (handled := operators.pass_on(op, types, args, kwargs := kwargs or {})) is not None:
            return handled[0]
        with unwatched():
            if not self.sees_operators or op.namespace == "profiler":
                return op(*args, **kwargs)
            inputs = tensors_in((args, kwargs))
            if self.refuses_reads:
                self._check(op, args, kwargs, inputs)
            varies = self._result_varies(op, args, inputs)
            result = self.run(op, args, kwargs)
            is_uniform = op is aten.rand.default and result.numel() == 1
            self._uniform = result.untyped_storage() if is_uniform else None
            for tensor in filter(is_dense, operators.written(op, args, kwargs) if varies else ()):
                self._varies[tensor.untyped_storage()] = True
            # A host tensor from a GPU kernel, such as attention's seed, holds no device values.
            on_gpu = op not in operators.COPIES and not all(each.is_cpu for each in inputs)
            for tensor in filter(is_dense, tensors_in(result)):
                # A GPU tensor always counts as varying. On a CPU, constants may be read.
                unknown = not tensor.is_cpu or operators.leaves_unwritten(op)
                fact = varies or (unknown and tensor.device == self.device)
                fact &= not (on_gpu and tensor.is_cpu)
                self._varies.setdefault(tensor.untyped_storage(), fact)
            return result

    def varies(self, tensor: Tensor) -> bool:
        on_device = tensor.device == self.device
        if not is_dense(tensor):
            return on_device
        return self._varies.get(torch.func.debug_unwrap(tensor).untyped_storage(), on_device)

    def _check(self, op: Any, args: tuple, kwargs: dict, inputs: list[Tensor]) -> None:
        if any(map(self.varies, operators.values_read(op, args, kwargs))):
            refuse(_READ if torch.Tag.data_dependent_output in op.tags else _SHAPE)
        if operators.is_random(op) and kwargs.get("generator") is not None:
            refuse(_GENERATOR)
        if operators.is_random(op) and torch.initial_seed() != self._seed:
            refuse(_SEED)
        if self.device.type == "cpu":
            return
        if self.records and all(tensor.is_cpu for tensor in inputs):
            written = operators.storages_in(operators.written(op, args, kwargs))
            if any(storage not in self._varies for storage in written):  # It was there before.
                refuse(_HOST_WRITE)
        on_host = {tensor.is_cpu for tensor in inputs if self.varies(tensor)}
        target = args[0].device if op is aten.copy_.default else kwargs.get("device")
        if op in operators.COPIES and target and target.type == "cpu" and False in on_host:
            refuse(_READ)
        if True in on_host and (target == self.device or not all(t.is_cpu for t in inputs)):
            refuse(_HOST_DRAW)

    def _result_varies(self, op: Any, args: tuple, inputs: list[Tensor]) -> bool:
        if op is aten.lift_fresh.default:  # It was made from Python's numbers just now.
            return False
        # transformers' layer drop compares `torch.rand([])` with its rate, even if that is 0.
        if op is aten.lt.Scalar and args[1] == 0 and self._uniform is not None:
            return args[0].untyped_storage() is not self._uniform
        return operators.is_random(op) or op.namespace == "c10d" or any(map(self.varies, inputs))

    def check_call(self, function: Any, args: tuple, kwargs: dict) -> None:
        """Check the functions that read a tensor without calling an operator."""
        if not (self.refuses_reads and self.sees_operators):
            return
        self.numbers.note(args, kwargs)
        with unwatched():
            if function in (Tensor.tolist, Tensor.numpy, Tensor.__repr__) and self.varies(args[0]):
                refuse(_READ)
            is_split = function in (torch.tensor_split, Tensor.tensor_split)
            if is_split and any(map(self.varies, tensors_in((args[1:], kwargs)))):
                refuse(_SHAPE)


class _Calls(TorchFunctionMode):
    """Shows a guard the calls that never reach the dispatcher, such as `tolist`."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs or {})
        kwargs = keywords_of(function, kwargs)
        self._guard.check_call(function, args, kwargs)
        # Given `num_classes`, `one_hot` reads its input only for a range check, and only on a CPU.
        only_checks = function is F.one_hot and [*args[1:], *kwargs.values(), -1][0] >= 0
        with capturing.reading() if only_checks else nullcontext():
            return function(*args, **kwargs)
