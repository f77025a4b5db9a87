"""Watching a step's operators, for what it allocates and where its host would wait for a GPU."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from funcshard.distributed.job.channel import Channel
from funcshard.module.operators import (
    COPIES,
    PUTS,
    aten,
    pass_on,
    storages_in,
    tensors_in,
    values_read,
)
from funcshard.runtime import device as devices
from funcshard.runtime.overrides import keywords_of


class Observer(TorchDispatchMode):
    """On a CPU, every tensor is taken to be on the GPU that the step would have."""

    def __init__(self, device: torch.device, channel: Channel | None) -> None:
        super().__init__()
        self.collectives = self.host_reads = self.peak = 0
        """The peak is that of the bytes that were allocated while it watched."""
        self._device, self._channel, self._live = device, channel, 0
        self._last_read: Callable[[], Tensor | None] = lambda: None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or compiled code would run eagerly.

    @contextmanager
    def watching(self) -> Iterator[None]:
        devices.on_download.append(self._late)
        try:
            with _Reads(self) if self._device.type == "cpu" else nullcontext(), self:
                yield
        finally:
            devices.on_download.remove(self._late)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (handled := pass_on(op, types, args, kwargs := kwargs or {})) is not None:
            return handled[0]
        is_round = self._channel is not None and self._channel.waits_for == "round"
        communicates = op.namespace in ("c10d", "_c10d_functional") and "wait" not in op.name()
        self.collectives += communicates and not is_round
        result = op(*args, **kwargs)
        inputs, outputs = self._on_device((args, kwargs)), self._on_device(result)
        if inputs and _waits(op, args, kwargs, result):
            self._note_read(inputs[0])
        elif self._device.type != "cpu" and outputs:
            self.host_reads += _blocking_uploads(op, args, kwargs)
        for storage in storages_in(outputs) - storages_in(inputs):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _on_device(self, tree: Any) -> list[Tensor]:
        return [tensor for tensor in tensors_in(tree) if tensor.device == self._device]

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)

    def _note_read(self, tensor: Tensor) -> None:
        self.host_reads += self._last_read() is not tensor
        self._last_read = lambda: None

    def note_call(self, function: Any, args: tuple) -> None:
        if function in (Tensor.cpu, Tensor.tolist, Tensor.numpy):
            self._note_read(args[0])
        if function is Tensor.cpu:  # What is then done with the copy is no further wait.
            self._last_read = weakref.ref(args[0])

    def _late(self, event: devices.Event) -> Any:
        return _Unfinished(event, self)


class _Reads(TorchFunctionMode):
    """On a CPU, a tensor can be read with no operator."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if not torch.compiler.is_compiling():
            self._observer.note_call(function, args)
            kwargs = keywords_of(function, kwargs)
        return function(*args, **kwargs or {})


class _Unfinished:
    """The event of a download that a GPU would still have ahead of it."""

    def __init__(self, event: devices.Event, observer: Observer) -> None:
        self._event, self._observer = event, observer

    def query(self) -> bool:
        return False

    def synchronize(self) -> None:
        self._observer.host_reads += 1
        self._event.synchronize()


def _waits(op: Any, args: tuple, kwargs: dict, result: Any) -> bool:
    if op in COPIES:
        source = args[op is aten.copy_.default]
        is_download = result.is_cpu and isinstance(source, Tensor) and not source.is_cpu
        return is_download and _blocks(args, kwargs)
    return bool(values_read(op, args, kwargs))


def _blocking_uploads(op: Any, args: tuple, kwargs: dict) -> int:
    """Of an operator whose result is on a GPU. Each waits for all that its stream holds."""
    if op is aten.lift_fresh.default:  # All that shows of `torch.tensor(..., device=...)`.
        return bool(args[0].numel())
    if op in COPIES:
        sources = tensors_in(args[op is aten.copy_.default]) if _blocks(args, kwargs) else []
    elif op is aten.index.Tensor or op in PUTS:
        sources = tensors_in(args[1])
        if not any(index.dtype is torch.bool for index in sources):  # Or it fills with a number.
            sources += tensors_in(args[2:3])
    else:
        return 0
    return sum(source.is_cpu and source.numel() > 0 for source in sources)


def _blocks(args: tuple, kwargs: dict) -> bool:
    return not (kwargs.get("non_blocking") or any(args[2:]))
