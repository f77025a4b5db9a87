"""`value_and_grad` and `apply_gradients`."""

import math

import optree
import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, snapshot

every_level = pytest.mark.parametrize("shard", LEVELS)


def with_spare_and_scalar():
    model = mlp()
    model.spare, model.gain = nn.Parameter(torch.ones(5)), nn.Parameter(torch.tensor(2.0))
    return model


def scaled(model, batch):
    return model.gain * mse(model, batch)


@pytest.mark.ranks(1, 3)
@every_level
def test_edited_gradients_match_plain_pytorch(shard):
    rule, optimizer = adamw_pair()
    plain = Plain(with_spare_and_scalar(), optimizer, ema=0.9)
    state = fs.init(with_spare_and_scalar(), rule, shard=shard, ema=fs.EMA(0.9))
    differentiate = fs.value_and_grad(scaled, microbatches=2)
    for seed in range(3):
        (_, buffers), grads = differentiate(state, fs.shard_batch(regression(seed=seed)))
        differentiate(state, regression(seed=99))  # Consumes nothing, and spares `grads`.
        assert "spare" not in grads
        grads = optree.tree_map(lambda grad: 3 * grad, grads)
        state, metrics = fs.apply_gradients(state, grads, buffers=buffers, clip_norm=1.0)
        norm = plain.step(3 * scaled(plain.model, regression(seed=seed)), 1.0)
        assert metrics.grad_norm == pytest.approx(norm, rel=1e-5)
        assert metrics.unused == ("spare",)
    plain.check(state)


@pytest.mark.ranks(1, 3)
@every_level
def test_a_hand_written_func_loop_is_sharded(shard):
    rule, optimizer = adamw_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard=shard, bucket_size=48)
    apply, _, frozen, buffers = fs.functionalize(mlp())

    def loss(weights, batch):
        return nn.functional.mse_loss(apply(weights, frozen, buffers, batch["x"])[0], batch["y"])

    for _ in range(3):
        batch = on_device(fs.shard_batch(regression(9)))
        grads = torch.func.grad(loss)(fs.gather(state.trainable), batch)
        state, _ = fs.apply_gradients(state, grads)
        plain.step(mse(plain.model, regression(9)))
    plain.check(state)


@pytest.mark.ranks(2)
@every_level
def test_own_and_reduced_gradients_mix_and_a_rank_may_lack_a_leaf(shard):
    model = mlp()
    state = fs.init(model, fs.optim.sgd(1.0), shard=shard, precision="fp16")
    tiny = 1e-9  # It would vanish if it travelled in fp16.
    grads = {"0.bias": torch.ones_like(state.trainable["0.bias"])}
    grads |= {"2.weight": torch.full((7, 10), 4.0), "0.weight": None} if fs.rank() else {}
    state = state.replace(trainable=state.trainable | {"4.weight": torch.zeros(3, 7)})
    state, _ = fs.apply_gradients(state, grads | {"4.weight": torch.full((3, 7), tiny)})

    expected = {name: p.detach() for name, p in mlp().named_parameters()}
    expected["0.bias"], expected["2.weight"] = expected["0.bias"] - 1, expected["2.weight"] - 2
    expected["4.weight"] = torch.full((3, 7), -tiny)
    assert_close(fs.gather(state.trainable), expected, rtol=1e-6, atol=0)


@pytest.mark.ranks(1, 2)
def test_no_gradients_and_non_finite_ones_skip():
    state = fs.init(mlp())
    before = snapshot(state)
    (metrics, _), grads = fs.value_and_grad(mse)(state, None)
    assert (metrics.skipped, grads) == (True, {})
    for given in (grads, {"4.bias": torch.full((3,), math.nan if fs.rank() == 0 else 0)}):
        state, metrics = fs.apply_gradients(state, given)
        assert metrics.skipped
    assert_identical(snapshot(state), before)


@pytest.mark.ranks(1, 3)
def test_gradients_are_read_and_masked_as_on_one_rank():
    rule, optimizer = adamw_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule)
    _, grads = fs.value_and_grad(mse)(state, fs.shard_batch(regression()))
    masks = {name: param.detach() > 0 for name, param in plain.params.items()}
    for name, param in plain.params.items():
        param.register_hook(masks[name].mul)
    masks = on_device(masks)
    grads = {n: g.mul_(masks[n]) if "bias" in n else g * masks[n] for n, g in grads.items()}
    plain.step(mse(plain.model, regression()))
    for name, param in plain.params.items():
        assert grads[name].norm().item() == pytest.approx(param.grad.norm().item(), rel=1e-5)
    plain.check(fs.apply_gradients(state, grads)[0])


class Cached(nn.Module):
    """Its table grows, or else is rescaled, for an input that is longer than any before."""

    def __init__(self, grows):
        super().__init__()
        self.weight, self.length, self.grows = nn.Parameter(torch.ones(())), 2, grows
        self.register_buffer("table", torch.full((2,), 2.0))

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.table = torch.full((self.length if self.grows else 2,), float(self.length))
        return self.weight * x.mean() * self.table.sum()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("grows", [True, False])
@pytest.mark.parametrize("passed", [dict, fs.gather])
@pytest.mark.parametrize("lengths", [(4, 8), (2, 8), (8, 2)])
def test_the_first_of_two_results_is_applied_with_its_own_cached_length(grows, passed, lengths):
    model, plain = Cached(grows), Cached(grows)
    state, differentiate = fs.init(model, fs.optim.sgd(0)), fs.value_and_grad(Cached.__call__)
    ((_, buffers), grads), _ = [differentiate(state, torch.ones(1, n)) for n in lengths]
    assert (model.length, state.buffers["table"].tolist()) == (2, [2, 2])
    plain(torch.ones(1, lengths[0]))
    buffers = passed(buffers)
    for each in (state.clone(), state):
        with fs.bind(fs.apply_gradients(each, grads, buffers=buffers)[0]) as bound:
            assert (bound.length, bound.table.tolist()) == (plain.length, plain.table.tolist())


def test_the_buffers_that_are_returned_are_never_the_states_own():
    state = fs.init(nn.BatchNorm1d(2))
    (_, buffers), _ = fs.value_and_grad(lambda model, x: model(x).sum())(state, None)
    buffers["running_mean"].add_(1)
    assert not state.buffers["running_mean"].any()
