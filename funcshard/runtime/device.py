"""Streams, events and pinned memory: all that a step does differently on a GPU.

A GPU runs behind its host, so a transfer to or from it has only been queued when its call returns.
On the CPU the same calls finish at once, so tests replace them with ones that finish late.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.runtime import capturing

Event = torch.cuda.Event | torch.cpu.Event

on_download: list[Callable[[Event], Event]] = []
"""The last of these wraps each download's event. `fs.profile` counts the waits that way."""

_numpy = Tensor.numpy  # Taken now, since the tests replace it to catch reads of the device.


def as_array(tensor: Tensor) -> np.ndarray:
    """A NumPy view of a host tensor, which `fs.profile` does not count as a host read."""
    with torch._C.DisableTorchFunction():
        return _numpy(tensor)


class Streams:
    """A device's current stream, and a side stream for communication. The CPU has neither."""

    are_concurrent = False

    def beside(self) -> AbstractContextManager[object]:
        """The block runs on the side stream, after the work that the current stream holds now."""
        return nullcontext()

    def uploading(self) -> AbstractContextManager[object]:
        """As `beside`, on a third stream, so that weights come up while gradients go down."""
        return nullcontext()

    def current(self) -> object:
        return None

    def record(self) -> Event:
        """Marks the end of the work that the current stream holds now."""
        return torch.cpu.Event()

    def wait(self, event: Event) -> None:
        """The current stream waits, and the host does not."""

    def join(self) -> None:
        """The current stream waits for the side stream."""

    def share(self, *tensors: Tensor) -> None:
        """Once these are freed, their memory is not used again before the side stream is done."""


class _CudaStreams(Streams):
    are_concurrent = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # With a higher priority, its small kernels do not queue behind the model's large ones.
        self._side = torch.cuda.Stream(device, priority=-1)

    def beside(self) -> AbstractContextManager[object]:
        self._side.wait_stream(self.current())
        return torch.cuda.stream(self._side)

    def uploading(self) -> AbstractContextManager[object]:
        self._uploads.wait_stream(self.current())
        return torch.cuda.stream(self._uploads)

    @cached_property
    def _uploads(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device, priority=-1)

    def current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def record(self) -> Event:
        return self.current().record_event()

    def wait(self, event: Any) -> None:
        self.current().wait_event(event)

    def join(self) -> None:
        self.current().wait_stream(self._side)

    def share(self, *tensors: Tensor) -> None:
        _record(self._side, *tensors)


@cache
def streams_of(device: torch.device) -> Streams:
    return _CudaStreams(device) if device.type == "cuda" else Streams()


def has_passed(event: Event) -> bool:
    """`event.query()` for another thread, which would otherwise open a context on GPU 0."""
    if isinstance(event, torch.cuda.Event):
        torch.cuda.set_device(event.device)
    return event.query()


def on_a_stream_of_its_own(after: Event | None) -> AbstractContextManager[object]:
    """Run a background thread's block on a new stream, which follows the finished event `after`."""
    if not isinstance(after, torch.cuda.Event):
        return nullcontext()
    stream = torch.cuda.Stream(after.device)
    stream.wait_event(after)
    return torch.cuda.stream(stream)


def timestamp(device: torch.device) -> torch.cuda.Event | None:
    """A timing event on the current stream, or `None` on the CPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


@contextmanager
def peak_memory(device: torch.device) -> Iterator[list[int]]:
    """Yields a list. On CUDA, the block's peak allocation is appended to it at the end."""
    found: list[int] = []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    yield found
    if device.type == "cuda":
        found.append(torch.cuda.max_memory_allocated(device) - before)


def host_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy from and to while the host goes on."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class HostArena:
    """Hands out `size` bytes of `host_empty` memory in pieces.

    torch rounds each pinned block up to a power of two, which could double a large model. So the
    pieces are cut from blocks of such sizes.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._left, self._device = size, device
        self._block = torch.empty(0, dtype=torch.uint8, device="cpu")

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if self._device.type != "cuda":
            return torch.empty(count, dtype=dtype, device=self._device)
        if size > len(self._block):
            largest = 1 << (self._left.bit_length() - 1)
            self._block = host_empty((max(largest, size),), torch.uint8, self._device)
        piece, self._block, self._left = self._block[:size], self._block[size:], self._left - size
        return piece.view(dtype)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, with no wait for it. The caller may overwrite `tensor` at once."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not (plain and tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device, non_blocking=device.type == "cuda")
    if capturing.watcher and capturing.watcher.records:
        return capturing.watcher.constant(tensor)
    # A copy from pageable memory may wait for the stream, and pinned memory that the caller owns
    # could change before the copy runs. torch's allocator keeps this block until it has run.
    staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return staged.to(device, non_blocking=True)


def download(tensor: Tensor) -> tuple[np.ndarray, Event]:
    """Start a copy to the host. The array holds it once the event has passed."""
    host = host_empty(tensor.shape, tensor.dtype, tensor.device)
    array = as_array(host)
    with capturing.reading():
        host.copy_(tensor, non_blocking=True)
    event = streams_of(tensor.device).record()
    return array, on_download[-1](event) if on_download else event


def on_this_stream(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made to run on the stream that is current now, in order with its caller's.

    Buckets and unsharded units are shared between leaves, so only one stream may touch them. But a
    gradient arrives on the stream of its operator, and a weight is asked for on that of its reader.
    """
    if device.type != "cuda":
        return function
    main = torch.cuda.current_stream(device)

    def call(*args: Any) -> Any:
        caller = torch.cuda.current_stream(device)
        if caller == main:
            return function(*args)
        main.wait_stream(caller)
        _record(main, *args)
        with torch.cuda.stream(main):
            result = function(*args)
        caller.wait_stream(main)
        _record(caller, result)
        return result

    return call


def _record(stream: torch.cuda.Stream, *values: object) -> None:
    """Keep the allocator from reusing these tensors' memory while `stream` still reads it."""
    for value in values:
        if isinstance(value, Tensor):
            value.record_stream(stream)
