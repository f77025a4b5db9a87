"""What the tests of signals share."""

import gc
import signal
from contextlib import contextmanager

import torch.distributed as dist

import funcshard as fs


@contextmanager
def handled_by(handler, number=signal.SIGINT):
    """A shell starts its background jobs with SIGINT ignored, and pytest has a use for SIGALRM."""
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def without_collection():
    """Between funcshard's calls, Python loses an exception that lands in a weakref's callback."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def on_all_ranks(value):
    values = [value] * fs.world_size()
    if fs.world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def who(number):
    """One rank after another, and then all."""
    ranks = range(fs.world_size())
    return [*([rank] for rank in ranks), ranks][number % (len(ranks) + 1)]
