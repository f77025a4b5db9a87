"""Running a step eagerly and captured, side by side. The CUDA cases use this too."""

import logging
from contextlib import contextmanager

import optree
import torch
import torch.nn.functional as F
from torch import nn

import funcshard as fs
from tests.support.device import assert_close
from tests.support.plain import snapshot


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)
        self.drop = nn.Dropout(0.25)

    def forward(self, x):
        return x + self.down(self.drop(self.norm(self.up(x)).tanh()))


class Net(nn.Module):
    """With random draws, buffers, and a leaf that is never used."""

    def __init__(self, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.spare = nn.Parameter(torch.ones(3))

    def forward(self, x, route=None):
        for number in range(len(self.blocks)) if route is None else route:
            x = self.blocks[number](x)
        return x


def noisy_loss(model, batch, route=None):
    output = model(batch["x"] + 0.1 * torch.randn_like(batch["x"]), route)
    errors = F.mse_loss(output.float(), batch["x"].roll(1, 1), reduction="none").mean(1)
    count = batch["mask"].sum()
    return fs.Weighted((errors * batch["mask"]).sum() / count, count), {"mean": output.mean()}


def batch_of(seed, rows=6):
    """This rank's."""
    generator = torch.Generator().manual_seed(100 * seed + fs.rank())
    mask = torch.rand(rows, generator=generator) + 0.5
    return {"x": torch.randn(rows, 8, generator=generator), "mask": mask}


def scheduled(rule=fs.optim.adamw, **options):
    """Options for `fs.init` in which every number changes at each step."""
    ema = fs.EMA(lambda updates: updates / (updates + 2))
    optimizer = rule(fs.optim.warmup(fs.optim.cosine(0.02, 8), 2))
    return {"optimizer": optimizer, "ema": ema, "bucket_size": 128, **options}


def counted(loss_fn):
    """`loss_fn`, and a list that grows whenever its Python runs."""
    calls = []

    def loss(*args, **kwargs):
        calls.append(None)
        return loss_fn(*args, **kwargs)

    return loss, calls


class Pair:
    """Two states that get the same calls. After each, they must be the same."""

    def __init__(self, make=Net, loss_fn=noisy_loss, init=None, tolerance=0, **options):
        self.states = [fs.init(make(), **init or scheduled()) for _ in range(2)]
        loss, self.calls = counted(loss_fn)
        self.steps = fs.train_step(loss_fn, **options), fs.train_step(loss, capture=True, **options)
        self.metrics, self._close = [], {"rtol": tolerance, "atol": tolerance, "equal_nan": True}

    def step(self, batch, *args, **kwargs):
        """Returns whether the captured step was replayed."""
        before, pairs = len(self.calls), zip(self.steps, self.states, strict=True)
        results = [step(state, copied(batch), *args, **kwargs) for step, state in pairs]
        self.states = [state for state, _ in results]
        self.metrics.append([metrics for _, metrics in results])
        return len(self.calls) == before

    def run(self, count, *args, **kwargs):
        first = len(self.metrics)
        return [self.step(batch_of(first + n), *args, **kwargs) for n in range(count)]

    def edit(self, function):
        self.states = [function(state) or state for state in self.states]

    def check(self):
        """The metrics are read only now, so a replay that overwrote earlier ones would show."""
        eager, captured = self.states
        assert_close(snapshot(captured), snapshot(eager), **self._close)
        assert (captured.step, captured.updates) == (eager.step, eager.updates)
        for eager, captured in self.metrics:
            assert_close(captured.as_dict(), eager.as_dict(), **self._close)
            assert (captured.engine, captured.unused) == (eager.engine, eager.unused)


def copied(batch):
    if isinstance(batch, fs.Microbatches):
        return fs.Microbatches(list(map(copied, batch)))
    return optree.tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, batch)


@contextmanager
def logged():
    """Yields funcshard's messages."""
    messages, handler, logger = [], logging.Handler(), logging.getLogger("funcshard")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
