"""A model whose weights and activations both matter, and ways to watch it under a budget."""

import gc
import logging
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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


_filler = []
"""It makes all ranks hold as much."""


def taken():
    """What the GPU holds for other tests, and for cuBLAS, comes on top of any budget."""
    if not ON_GPU:
        return 0
    _filler.clear()
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    # Each thread has workspaces of its own, and recomputation runs forward on backward's.
    checkpoint(lambda: nn.functional.linear(x, x, x[0]).sin(), use_reentrant=False).sum().backward()
    x = None
    gc.collect()
    fs.barrier()  # Ranks let go of each other's shards when they meet.
    mine = torch.cuda.memory_allocated()
    everyone = [mine] * fs.world_size()
    if fs.world_size() > 1:
        torch.distributed.all_gather_object(everyone, mine)
    _filler[:] = [torch.empty(max(everyone) - mine, dtype=torch.uint8, device="cuda")]
    return int(max(everyone) / 0.94)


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


class Shortage:
    """Once it is armed, the last rank runs out of memory one time, in a later pass of `module`."""

    def __init__(self, module, stage, error=None):
        self.left, self._stage = 0, stage
        self._error = error or torch.OutOfMemoryError("CUDA out of memory.")
        module.register_forward_hook(self._after_forward)

    def arm(self, passes=2):
        self.left = passes * (fs.rank() == fs.world_size() - 1)

    def _after_forward(self, module, args, output):
        if self._stage == "forward":
            self._fail()
        elif output.requires_grad:
            output.register_hook(lambda _: self._fail())

    def _fail(self):
        self.left -= 1
        if self.left == 0:
            raise self._error
