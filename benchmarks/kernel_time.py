"""How long the device is busy, and with which kernels, according to torch.profiler."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


class Span(NamedTuple):
    """A kernel or a copy on a GPU, or an operator on a CPU. Times are in seconds."""

    name: str
    start: float
    end: float


def record(work: Callable[[], object], device: torch.device) -> list[Span]:
    """What the device runs for `work`. The profiler waits for a GPU before it stops."""
    activity = ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU
    torch.get_device_module(device).synchronize()
    with profile(activities=[activity]) as profiler:
        work()
    return spans_of(profiler.events(), device)


def spans_of(events: Iterable[Any], device: torch.device) -> list[Span]:
    """Annotations are left out, since they also cover the gaps between their kernels."""
    device_type = DeviceType.CUDA if device.type == "cuda" else DeviceType.CPU
    return [
        Span(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6)
        for event in events
        if event.device_type == device_type and not event.is_user_annotation
    ]


def busy_seconds(spans: Iterable[Span], name: str | None = None) -> float:
    """The time that the spans cover, or those called `name`. It is NaN if there are none.

    Overlaps count once, since streams run side by side and operators nest. The name must match
    whole, since torch's own reductions are called `at::native::reduce_kernel<...>`.
    """
    total, reached = 0.0, -math.inf
    for start, end in sorted((s.start, s.end) for s in spans if name in (None, s.name)):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total or math.nan
