"""Streams, events and pinned memory: all that a step does differently on a GPU.

A GPU runs behind its host, so a transfer to or from it has only been queued when its call returns.
On the CPU the same calls finish at once. Tests put a hostile stand-in in their place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Event = torch.cuda.Event | torch.cpu.Event


def record_event(device: torch.device) -> Event:
    """Marks the end of the work that the current stream holds now."""
    on_gpu = device.type == "cuda"
    return torch.cuda.current_stream(device).record_event() if on_gpu else torch.cpu.Event()


def has_passed(event: Event) -> bool:
    """`event.query()` for another thread, which would otherwise open a context on GPU 0."""
    if isinstance(event, torch.cuda.Event):
        torch.cuda.set_device(event.device)
    return event.query()


def host_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy from and to while the host goes on."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, with no wait for it. The caller may overwrite `tensor` at once."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if not (plain and tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device, non_blocking=device.type == "cuda")
    # A copy from pageable memory may wait for the stream, and pinned memory that the caller owns
    # could change before the copy runs. torch's allocator keeps this block until it has run.
    staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return staged.to(device, non_blocking=True)


def download(tensor: Tensor) -> tuple[np.ndarray, Event]:
    """Start a copy to the host. The array holds it once the event has passed."""
    host = host_empty(tensor.shape, tensor.dtype, tensor.device)
    array = host.numpy()
    host.copy_(tensor, non_blocking=True)
    return array, record_event(tensor.device)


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
    """Or the allocator could reuse a tensor's memory while `stream` still reads it."""
    for value in values:
        if isinstance(value, Tensor):
            value.record_stream(stream)
