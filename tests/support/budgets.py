"""A model whose weights and activations both matter, and ways to watch it under a budget."""

import gc
import logging
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

import funcshard as fs
from funcshard.memory import budget
from funcshard.step.observer import Observer
from tests.support.device import ON_GPU

WIDTH = 64


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.gain, self.dropout = nn.Parameter(torch.empty(WIDTH)), nn.Dropout(dropout)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.gain)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(x * self.gain).tanh().sin()))


def tower(depth=6, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(dropout) for _ in range(depth)))


def tokens(rows=4, length=16, seed=0):
    return torch.randn(rows, length, WIDTH, generator=torch.Generator().manual_seed(seed))


def loss(model, x):
    return model(x).square().mean()


ADAPTERS = {"trainable": "*.gain"}
BLOCK_BYTES = 4 * sum(param.numel() for param in Block(0).parameters())
SMALL_UNITS = {"bucket_size": 1 << 14, "transport": "collective"}


def with_host():
    """On a CPU the planner then takes the host for other memory, as it is beside a GPU."""
    return mock.patch.object(budget, "has_host_apart", return_value=True)


def taken():
    """What the GPU holds for other tests, and for cuBLAS, comes on top of any budget."""
    if not ON_GPU:
        return 0
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    nn.functional.linear(x, x, x[0]).sum().backward()
    del x
    gc.collect()
    return int(torch.cuda.memory_allocated() / 0.94)


@contextmanager
def peak():
    """The most that the tensors which are made in this block take at once, as `.bytes`.

    `.leave_host()` is for after `fs.init`, which initialises in host memory. A CPU would count it.
    """
    found = SimpleNamespace(leave_host=lambda: None)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        yield found
        found.bytes = torch.cuda.max_memory_allocated()
        return
    with (observer := Observer(torch.device("cpu"), None)):
        found.leave_host = lambda: setattr(observer, "peak", 0)
        yield found
    found.bytes = observer.peak


@contextmanager
def warnings_logged():
    lines = []
    with mock.patch.object(logging.getLogger("funcshard"), "warning") as warning:
        yield lines
    lines += [call.args[0] % call.args[1:] for call in warning.call_args_list]


def on_meta(build=tower, **options):
    with torch.device("meta"):
        return build(**options)


def trained(state, step, batches):
    for batch in batches:
        state, _ = step(state, fs.shard_batch(batch))
    return state
