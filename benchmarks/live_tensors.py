"""A CPU rank's peak of live tensors, which is what `max_memory_allocated` gives on a GPU."""

import gc
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def held() -> int:
    """The bytes of every tensor that Python can reach. Some storages are slices of others."""
    gc.collect()
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    plain = [t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu]
    plain += [t.grad for t in plain if t.is_leaf and type(t.grad) is torch.Tensor]
    total = end = 0
    for start, size in sorted(
        (s.data_ptr(), s.nbytes()) for s in (t.untyped_storage() for t in plain)
    ):
        total += max(start + size, end) - max(start, end)
        end = max(start + size, end)
    return total


def peak_of(work: Callable[[], object]) -> int:
    """What is `held`, and the most that torch's allocator adds to that during `work`."""
    before = held()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return before + max(accumulate((event.nbytes() for event in events), initial=0))
