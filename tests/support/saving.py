"""A model with every kind of leaf, and helpers for the tests of checkpoints."""

import dataclasses
import json
import os
import resource
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

import funcshard as fs
from funcshard.distributed.world import connect
from funcshard.formats import manifest
from funcshard.state.state import storage_of
from tests.support.models import mse, regression
from tests.support.plain import assert_identical, snapshot


class Mixed(nn.Module):
    """Tied, scalar, short, empty, unused and integer leaves, and a buffer that grows."""

    def __init__(self, width=7):
        super().__init__()
        self.base = nn.Linear(6, width).requires_grad_(False)
        self.codes = nn.Parameter(torch.randint(9, (width,), dtype=torch.uint8), False)
        self.offset = nn.Parameter(torch.rand(()).bfloat16(), False)
        self.norm = nn.BatchNorm1d(width)
        self.inner = nn.Linear(width, width, bias=False)
        self.twin = nn.Linear(width, width, bias=False)
        self.twin.weight = self.inner.weight
        self.head = nn.Linear(width, 3)
        self.gain = nn.Parameter(torch.rand(()))
        self.unused = nn.Parameter(torch.randn(1, 5))
        self.empty = nn.Parameter(torch.zeros(0, 2))
        self.register_buffer("history", torch.zeros(0), persistent=False)
        self.register_buffer("phases", torch.randn(3, dtype=torch.complex128), persistent=False)
        self.register_buffer("mask", torch.rand(width) < 0.9)
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.history = torch.cat([self.history, self.history.new_full((1,), self.calls)])
        x = self.norm(self.base(x) + self.codes / 9 + self.offset) * self.mask
        x = nn.functional.dropout(self.twin(self.inner(x).tanh()), 0.2, self.training)
        return self.head(x) * self.gain + self.calls / 100


class Holder:
    """The least that a part can be."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state_dict):
        self.value = state_dict["value"]


def factored():
    """A whole-leaf rule, with state that has the leaf's shape and state that has not."""

    def init(param):
        return {"mean": torch.zeros_like(param), "rows": param.new_zeros(len(param))}

    def update(param, grad, state, step):
        rows = 0.9 * state["rows"] + grad.square().mean(1)
        mean = state["mean"].lerp(grad, 1 / (step.count + 1))
        return param - step.lr * mean / (rows.sqrt()[:, None] + 0.1), {"mean": mean, "rows": rows}

    return fs.optim.Rule(init, update, lr=0.01, name="factored")


def build(seed=0, width=7, optimizer=None, **options):
    torch.manual_seed(seed)
    rules = {
        "inner.weight": factored(),
        "norm.*": fs.optim.sgd(0.01, momentum=0.9),
        "*": fs.optim.adamw(fs.optim.warmup(0.02, 6), eps=1e-3),
    }
    options = {"ema": fs.EMA(lambda updates: min(updates / 8, 0.9)), "seed": seed, **options}
    return fs.init(Mixed(width), optimizer or fs.optim.partition(rules), **options)


def train(state, steps):
    step = fs.train_step(mse, clip_norm=1.0, autodiff="autograd")
    for _ in range(steps):
        state, _ = step(state, fs.shard_batch(regression(12, state.step)))
    return state


def everything(state):
    """All that a state is, in a form that can be sent between processes."""
    storage = storage_of(state)
    return snapshot(state), {
        "notes" if k == "attributes" else k: v
        for k, v in dataclasses.asdict(storage.resolve().progress).items()
    }


def assert_same(state, expected):
    """`expected` is what `everything` returned."""
    tensors, numbers = everything(state)
    assert numbers == expected[1]
    assert_identical(tensors, expected[0])


def meet():
    with connect().collective_call("a meeting in a test"):
        pass


@contextmanager
def alone():
    """A block for rank 0's work on files, between two meetings. Yields whether this is rank 0."""
    meet()
    yield fs.rank() == 0
    meet()


@contextmanager
def full_disk(size):
    """No file of this process can grow past `size` bytes. Python ignores the signal for that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (before[0] if size is None else size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def edit_manifest(folder, change):
    """Keeps the checksum right, as another program that writes the format would."""
    fields = json.loads((folder / manifest.NAME).read_bytes())
    change(fields)
    (folder / manifest.NAME).write_text(json.dumps(fields | {"crc32": manifest.checksum(fields)}))


@contextmanager
def after_each_file_operation(callback):
    """Call `callback(name)` wherever a kill would leave the disk in a new condition."""

    def watched(name, function):
        def call(*args, **options):
            result = function(*args, **options)
            if not busy:
                busy.append(name)
                callback(name)
                busy.clear()
            return result

        return call

    busy = []
    names = ("fsync", "rename", "replace", "unlink", "rmdir")
    with mock.patch.multiple(os, **{name: watched(name, getattr(os, name)) for name in names}):
        yield
