"""The CUDA cases for `capture=True`. Each runs on every rank, and takes the device type first."""

import math
import unittest
from functools import partial

import torch
from torch import nn
from torch.testing import assert_close

import funcshard as fs
from funcshard.distributed.job.groups import prepare_to_close
from tests.support.capture import Net, Pair, batch_of, noisy_loss, scheduled
from tests.support.models import mlp
from tests.support.plain import assert_identical, snapshot

raises = unittest.TestCase().assertRaisesRegex
RULES = {"adamw": fs.optim.adamw, "sgd": partial(fs.optim.sgd, momentum=0.9)}


def replay(device, rule, autodiff, options):
    """With schedules, dropout, buffers, a skipped step, two shapes, and batches on the CPU."""
    init = scheduled(RULES[rule], device=device, **options)
    pair = Pair(init=init, tolerance=1e-5, autodiff=autodiff, microbatches=2, clip_norm=0.3)
    for number, rows in enumerate([6, 6, 8, 6, 6, 8, 6]):
        batch = batch_of(number, rows)
        batch["x"][0, 0] = math.inf if number == 3 else 0
        assert pair.step(batch) == (number not in (0, 2))
    pair.check()


def changed_states(device, options):
    pair = Pair(init=scheduled(device=device, **options), tolerance=1e-5)
    evaluations = [fs.eval_step(noisy_loss, weights="ema", capture=each) for each in (False, True)]

    def edit(state):
        state.trainable["blocks.0.up.weight"].mul_(0.5)

    for change in (edit, fs.State.clone, lambda state: fs.set_trainable(state, "blocks.1.*")):
        assert pair.run(2)[-1]
        for batch in (batch_of(8), batch_of(9), fs.Microbatches([batch_of(7)] * 3)):
            found = [
                f(state, batch).loss for f, state in zip(evaluations, pair.states, strict=True)
            ]
            assert_close(*found, rtol=1e-5, atol=0)
        pair.edit(change)
    assert pair.run(2)[-1]
    pair.check()


def padding_mask(device):
    """The mask has constants from the host in it, as transformers' has."""

    def make():
        torch.manual_seed(0)
        return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def loss(model, batch):
        zero = torch.tensor(0.0, device=batch["x"].device)
        mask = torch.where(batch["mask"] > 1.3, -1e4, zero)
        return model(batch["x"][None], src_key_padding_mask=mask[None])[0, [0, 2]].square().mean()

    pair = Pair(make, loss, scheduled(device=device), tolerance=1e-4, autodiff="autograd")
    assert pair.run(3) == [False, True, True]
    pair.check()


def compiled_blocks(device, autodiff):
    init = scheduled(RULES["sgd"], device=device)
    pair = Pair(init=init, tolerance=1e-4, autodiff=autodiff, compile=True)
    assert pair.run(4)[-1]
    pair.check()


def after_a_failure(device, options):
    """The guard sees the first mistake. Only CUDA sees the second, in the midst of a capture."""

    def loss(model, batch, mistake):
        output = model(batch["x"])
        if mistake == "item":
            output.sum().item()
        if mistake == "wait":
            torch.linalg.inv(torch.eye(2, device=output.device))
        return output.square().mean()

    state = fs.init(Net(), **scheduled(device=device, **options))
    step = fs.train_step(loss, capture=True, autodiff="autograd")
    before = snapshot(state)
    with raises(ValueError, r"output.sum\(\).item\(\)"):
        step(state, batch_of(0), "item")
    assert_identical(snapshot(state), before)
    if device == "cuda":
        with raises(ValueError, "linalg.inv"):
            for _ in range(3):
                state, _ = step(state, batch_of(0), "wait")
    for number in range(3):
        state, metrics = step(state, batch_of(number), None)
    assert not metrics.skipped


def freed(device):
    """As they are when a process group is closed."""
    pair = Pair(init=scheduled(device=device), tolerance=1e-5, microbatches=10)
    replayed = []
    for number in range(4):
        if number == 2:
            prepare_to_close()
        replayed.append(pair.step(batch_of(number, 20)))
    assert replayed == [False, True] * 2
    pair.check()


def replay_syncs(device, options):
    state = fs.init(Net(), **scheduled(device=device, precision="fp16", **options))
    step = fs.train_step(noisy_loss, capture=True, clip_norm=1.0)
    state, _ = step(state, batch_of(0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for number in range(3):
            state, _ = step(state, batch_of(number))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.step == 4


def shared_pool(device):
    """Smaller kinds of input fit in the memory of the first, and no graph keeps its gradients."""
    for width, depth, rows, measure in [
        (16, 96, 16384, torch.cuda.memory_reserved),
        (256, 16, 64, torch.cuda.memory_allocated),
    ]:
        state = fs.init(mlp(sizes=(8, *[width] * depth, 8)), device=device)
        step = fs.train_step(lambda model, x: model(x).square().mean(), capture=True)
        found = []
        for fewer in range(3):
            state, _ = step(state, torch.ones(rows - 8 * fewer, 8))
            found.append(measure())
        assert found[-1] <= 1.15 * found[0], found
