"""States as extra arguments: GANs, ControlNets and teachers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import funcshard as fs
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, snapshot

every_level = pytest.mark.parametrize("shard", LEVELS)


@pytest.mark.ranks(1, 2)
@every_level
def test_a_gan_alternates_and_each_step_touches_its_own_state(shard):
    def critic_loss(critic, batch, generator):
        return (softplus(critic(generator(batch["x"]))) + softplus(-critic(batch["y"]))).mean()

    def generator_loss(generator, batch, *, critic):
        return softplus(-critic(generator(batch["x"]))).mean()

    rule, optimizer = adamw_pair(betas=(0.0, 0.9))
    models = mlp(1), mlp(2, (3, 9, 1))
    plain_g, plain_d = (Plain(model, optimizer) for model in models)
    g, d = (fs.init(model, rule, shard=shard) for model in models)
    for seed in range(3):
        batch = regression(seed=seed)
        d, _ = fs.train_step(critic_loss)(d, fs.shard_batch(batch), g)
        plain_d.step(critic_loss(plain_d.model, batch, plain_g.model))
        before = snapshot(d)
        g, _ = fs.train_step(generator_loss)(g, fs.shard_batch(batch), critic=d)
        plain_g.step(generator_loss(plain_g.model, batch, critic=plain_d.model))
        assert_identical(snapshot(d), before)
    plain_g.check(g)
    plain_d.check(d)


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("base_shard", LEVELS)
def test_a_controlnet_learns_through_a_frozen_base_whose_buffer_writes_are_dropped(
    shard, base_shard
):
    def loss(control, batch, others):
        base = others["base"]
        base.calls += 1
        return (base[2:](base[:2](batch["x"]) + control(batch["y"])) - batch["y"]).square().mean()

    base, control = mlp(), mlp(1, (3, 10))
    base.register_buffer("calls", torch.tensor(0))
    rule, optimizer = adamw_pair()
    plain, plain_base = Plain(control, optimizer), copy.deepcopy(base)
    frozen = fs.init(base, trainable=[], shard=base_shard)
    state = fs.init(control, rule, shard=shard)
    base.to("meta")
    for _ in range(3):
        state, _ = fs.train_step(loss)(state, fs.shard_batch(regression()), {"base": frozen})
        plain.step(loss(plain.model, regression(), {"base": plain_base}))
    plain.check(state)
    assert frozen.buffers["calls"] == 0


def test_other_arguments_arrive_as_they_are():
    log = []

    def loss(model, batch, log):
        log.append(len(batch["x"]))
        return mse(model, batch)

    fs.train_step(loss, microbatches=3)(fs.init(mlp()), regression(7), log)
    assert log == [3, 2, 2]


def test_states_may_share_a_frozen_module_but_no_trainable_one():
    def loss(model, batch, other):
        return (model(batch["x"]) - other(batch["x"])).square().mean()

    shared = mlp(0, (6, 4)).requires_grad_(False)
    first, second = (fs.init(nn.Sequential(shared, mlp(seed, (4, 3)))) for seed in (1, 2))
    first, metrics = fs.train_step(loss)(first, regression(), second)
    assert metrics.loss > 0
    with pytest.raises(ValueError, match=r"1\.0\.weight.*copy\.deepcopy"):
        fs.train_step(loss)(first, regression(), first.clone())
