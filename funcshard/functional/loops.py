"""Compiling an element-wise function of tensors and Python numbers into one loop.

Dynamo would compile it again for each new learning rate, since it takes `alpha=lr` or
`math.sqrt(count)` for constants. So the function is run on tiny tensors at every step, and its
operators are recorded. The Python numbers that it used become an input of the loop, and only a
new sequence of operators needs a new one.

This is the only use of `TorchDispatchMode`, whose module is private.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from funcshard.functional.compiler import compile_graph

MAX_LOOPS = 16

# The operators whose numbers may change, written so that each number can be a tensor.
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "clamp_min": torch.maximum,
    "clamp_max": torch.minimum,
    **{name: getattr(torch, name) for name in ("mul", "div", "lerp", "clamp", "gt", "lt")},
}


class Value(NamedTuple):
    """The input or result with this number."""

    number: int


class Outside(NamedTuple):
    """The Python number, or the tensor that is not an input, with this number."""

    number: int
    is_tensor: bool


class Operation(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Loops:
    """The loops that have been compiled for one function."""

    def __init__(self) -> None:
        self._loops: dict[str, Callable[..., object]] = {}

    def trace(
        self, function: Callable[..., Sequence[Tensor]], like: Sequence[Tensor]
    ) -> Callable[..., object]:
        """Returns a loop that overwrites flat tensors with what `function` returns for them.

        `like` has their dtypes and device. Raises if `function` cannot be one loop.
        """
        with _Recorder([tensor.new_ones(3) for tensor in like]) as recorder:
            results = [recorder.name(result) for result in function(*recorder.values)]
        numbers = torch.tensor(recorder.numbers, dtype=like[0].dtype, device="cpu")
        outside = [numbers.to(like[0].device, non_blocking=True), *recorder.captured]
        key = repr((recorder.operations, results, [(t.dtype, t.device) for t in (*like, *outside)]))
        if key not in self._loops:
            if len(self._loops) >= MAX_LOOPS:
                raise NotImplementedError("it runs other operators at every step")
            examples = [*outside, *(tensor.new_empty(1 << 18) for tensor in like)]
            self._loops[key] = _compile(partial(_replay, recorder.operations, results), examples)
        return partial(self._loops[key], *outside)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.values = inputs
        self.operations: list[Operation] = []
        self.numbers = [1.0]
        self.captured: list[Tensor] = []

    def name(self, argument: Any, lift: bool = False) -> Any:
        if isinstance(argument, Tensor):
            for number, value in enumerate(self.values):
                if value is argument:
                    return Value(number)
            self.captured.append(argument)
            return Outside(len(self.captured) - 1, True)
        if isinstance(argument, list | tuple):
            raise NotImplementedError("it depends on the shape of its inputs")
        if lift and type(argument) in (int, float):
            self.numbers.append(argument)
            return Outside(len(self.numbers) - 1, False)
        return argument

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise NotImplementedError(f"it reads the values of its inputs, with {operator}")
        name = operator.overloadpacket.__name__
        lift = name.rstrip("_") in _ARITHMETIC and result.dtype in (args[0].dtype, torch.bool)
        lift = lift and args[0].is_floating_point() and "out" not in kwargs
        self.operations.append(
            Operation(
                name if lift else operator,
                tuple(self.name(arg, lift) for arg in args),
                tuple((key, self.name(arg, lift)) for key, arg in kwargs.items()),
            )
        )
        self.values.append(result)
        return result


def _compile(replay: Callable[[Sequence[Tensor]], tuple], examples: list[Tensor]) -> Any:
    """With symbolic lengths and no guards, so a call never compiles."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda *tensors: replay(tensors), tracing_mode="symbolic")(*examples)
    inputs = graph.graph.find_nodes(op="placeholder")
    return compile_graph(graph, [node.meta["val"] for node in inputs])


def _replay(operations: list[Operation], results: list[Any], tensors: Sequence[Tensor]) -> tuple:
    numbers, *captured = tensors[: -len(results)]
    values = list(tensors[-len(results) :])

    def read(argument: Any) -> Any:
        if isinstance(argument, Outside):
            return (captured if argument.is_tensor else numbers)[argument.number]
        return values[argument.number] if isinstance(argument, Value) else argument

    for operator, args, kwargs in operations:
        function = _ARITHMETIC[operator.rstrip("_")] if isinstance(operator, str) else operator
        result = function(*map(read, args), **{key: read(arg) for key, arg in kwargs})
        in_place = isinstance(operator, str) and operator.endswith("_")
        values.append(read(args[0]).copy_(result) if in_place else result)
    # A result may be an input that is about to be overwritten. Inductor would drop a `clone` of
    # it and read it too late, but it cannot see through a product with `numbers[0]`, which is 1.
    changes = {i: read(new) for i, new in enumerate(results) if new != Value(i)}
    changes = {i: new * numbers[0].to(new.dtype) for i, new in changes.items()}
    for number, new in changes.items():
        values[number].copy_(new)
    return ()
