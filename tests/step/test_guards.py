"""What would go silently wrong raises, or at least warns."""

import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.models import mlp, mse, regression


@pytest.mark.parametrize("shard", ["grads", "params"])
def test_a_parameter_outside_the_state_is_refused_until_it_is_frozen(shard):
    temperature, state = nn.Parameter(torch.ones(())), fs.init(mlp(), shard=shard)
    step = fs.train_step(lambda m, batch: mse(m, batch) * temperature)
    for _ in range(2):
        with pytest.raises(ValueError, match="in no State"):
            step(state, regression())
    temperature.requires_grad_(False)
    assert step(state, regression())[0].updates == 1


def test_fp16_weights_without_a_loss_scale_are_reported(caplog):
    fs.init(mlp().half(), precision="fp16")
    assert not caplog.text
    fs.init(mlp().half())
    assert "precision='fp16'" in caplog.text


def test_each_evaluation_draws_anew_and_puts_guests_in_eval_mode():
    def draw(model, batch, guest):
        assert not guest.training
        return torch.rand(())

    def draws(weights):
        state, guest = fs.init(mlp(), ema=fs.EMA(0.9)), fs.init(mlp())
        evaluate = fs.eval_step(draw, weights=weights)
        return [evaluate(state, regression(), guest).loss for _ in range(3)]

    assert len(set(draws("params"))) == 3
    assert draws("params") == draws("ema")


def test_a_group_after_the_catch_all_is_refused():
    with pytest.raises(ValueError, match=r"Put '\*' last"):
        fs.optim.partition({"*": fs.optim.sgd(), "*.bias": fs.optim.sgd()})


def test_a_second_pass_over_one_epoch_is_reported(caplog):
    sampler = fs.BatchSampler(8, 2)
    assert list(sampler) == list(sampler)
    assert caplog.text.count("same order") == 1
