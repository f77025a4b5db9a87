"""The memory bandwidth of funcshard's Triton kernels inside a step, and that of a device copy."""

import torch

import funcshard as fs
from benchmarks.kernel_time import Span, busy_seconds, record


def copy_bandwidth(device: torch.device, size: int = 1 << 30, copies: int = 10) -> float:
    """Bytes read and written a second, timed as the kernels are. No cache holds this size."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
    target.copy_(source)
    spans = record(lambda: [target.copy_(source) for _ in range(copies)], device)
    return 2 * size * copies / busy_seconds(spans)


def kernel_bytes(state: fs.State) -> dict[str, int]:
    """What each kernel moves in a step of AdamW and an EMA, on one rank with one microbatch."""
    with fs.bind(state) as model:
        leaves = dict(model.named_parameters())
        sizes = [(leaves[name].numel(), leaves[name].dtype.itemsize) for name in state.trainable]
    gradients = sum(count * itemsize for count, itemsize in sizes)
    # The master weight, two moments and the EMA are each read and written in fp32.
    optimizer = sum(count * 4 * 2 * 4 for count, _ in sizes)
    # A leaf that is kept in fp32 is its own master, so it has no other weight to write.
    weights = sum(count * itemsize for count, itemsize in sizes if itemsize < 4)
    return {"update_kernel": gradients + optimizer + weights, "reduce_kernel": gradients}


def kernel_bandwidths(state: fs.State, spans: list[Span], steps: int) -> dict[str, float]:
    """Bytes a second over the `steps` that `spans` cover, or NaN for a kernel that did not run."""
    moved = kernel_bytes(state)
    return {name: steps * size / busy_seconds(spans, name) for name, size in moved.items()}
