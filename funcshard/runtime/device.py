"""Keeping a step's own work on one CUDA stream, whichever streams the model uses.

Buckets and gathered units are shared between leaves, so only one stream may touch them. But a
gradient arrives on the stream of its operator, and a weight is asked for on that of its reader.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def on_this_stream(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made to run on the stream that is current now, in order with its caller's."""
    if device.type != "cuda":
        return function
    home = torch.cuda.current_stream(device)

    def call(*args: Any) -> Any:
        caller = torch.cuda.current_stream(device)
        if caller == home:
            return function(*args)
        home.wait_stream(caller)
        _record(home, *args)
        with torch.cuda.stream(home):
            result = function(*args)
        caller.wait_stream(home)
        _record(caller, result)
        return result

    return call


def _record(stream: torch.cuda.Stream, *values: object) -> None:
    """Or the allocator could reuse a tensor's memory while `stream` still reads it."""
    for value in values:
        if isinstance(value, Tensor):
            value.record_stream(stream)
