"""`offload="weights"`: all weights stay on the host, and come to the device a unit at a time."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import funcshard as fs
from tests.support.budgets import (
    ADAPTERS,
    BLOCK_BYTES,
    SMALL_UNITS,
    loss,
    on_meta,
    peak,
    taken,
    tokens,
    tower,
    trained,
)
from tests.support.device import assert_close, on_device
from tests.support.plain import Plain, adamw_pair, assert_identical, snapshot


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("trainable", ["*.gain", "*"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_training_evaluation_edits_and_checkpoints_are_plain_pytorchs(
    trainable, microbatches, tmp_path
):
    model, (rule, optimizer) = tower(3), adamw_pair()
    options = {"trainable": trainable, "ema": fs.EMA(0.9), **SMALL_UNITS}
    plain = Plain(model, optimizer, trainable=set(fs.init(tower(3), **options).trainable), ema=0.9)
    state = fs.init(model, rule, offload="weights", **options)
    step = fs.train_step(loss, microbatches=microbatches, clip_norm=0.5)
    for seed in range(3):
        plain.step(loss(plain.model, batch := tokens(6, seed=seed)), clip_norm=0.5)
        state = trained(state, step, [batch])
        with torch.no_grad():
            for each in (model, plain.model):
                each[1].up.weight.mul_(0.5)
    plain.check(state)
    assert all(leaf.is_cpu for leaf in (state.trainable | state.frozen).values())
    assert_close(model(on_device(batch)), plain.model(batch), rtol=1e-4, atol=1e-4)
    with fs.bind(state, weights="ema"):
        assert_close(model[0].gain.clone(), plain.ema["0.gain"])

    fs.save(state, tmp_path / "saved")
    resident = fs.load(tmp_path / "saved", like=fs.init(tower(3), rule, **options))
    assert_identical(snapshot(resident), snapshot(state))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"offload": "weights"}, {"memory": 5}], ids=str)
def test_a_frozen_base_of_many_times_the_peak_trains(options):
    before = taken()
    if "memory" in options:
        options = {"memory": before + options["memory"] * BLOCK_BYTES}
    with peak() as most:
        state = fs.init(on_meta(depth=32), **options, **ADAPTERS, **SMALL_UNITS)
        state = trained(state, fs.train_step(loss), [tokens(1, 1)] * 3)
    assert 4 * (most.bytes - 0.94 * before) < 32 * BLOCK_BYTES


@pytest.mark.gpu
def test_gradients_leave_for_the_host_during_backward():
    before = taken()
    with peak() as most:
        state = fs.init(on_meta(depth=32), offload="weights", **SMALL_UNITS)
        trained(state, fs.train_step(loss, microbatches=2), [tokens(2, 1)] * 2)
    assert 4 * (most.bytes - 0.94 * before) < 32 * BLOCK_BYTES


@pytest.mark.gpu
@pytest.mark.ranks(1, 2)
def test_the_module_is_saved_with_little_of_it_on_the_device(tmp_path):
    before, path = taken(), tmp_path / f"{fs.rank()}.safetensors"
    fs.init(model := tower(32), offload="weights", **ADAPTERS, **SMALL_UNITS)
    with peak() as most:
        save_file(model.state_dict(), path)
    assert 4 * (most.bytes - 0.94 * before) < 32 * BLOCK_BYTES
    assert_identical(load_file(path), dict(tower(32).state_dict()))
