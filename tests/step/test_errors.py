"""Bad input gets an error that names the cause and the fix, on all ranks, and nothing is lost."""

import os
import signal
import time

import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.device import ON_GPU
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, sgd_pair, snapshot

every_level = pytest.mark.parametrize("shard", LEVELS)
both_transports = pytest.mark.parametrize("transport", ["peer", "collective"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trainable": "2.wieght"}, ValueError, r"matches no parameter\. Close names: 2\.weight"),
        ({"trainable": ["0.*", "bias"]}, ValueError, r"'\*bias\*' matches 0\.bias"),
        ({"trainable": 3}, TypeError, "A selector is a glob"),
        ({"shard": "zero2"}, ValueError, "shard='zero2' is unknown. Use one of 'optimizer'"),
        ({"precision": "half"}, ValueError, "precision='half'.*'bf16'"),
        ({"transport": "nccl"}, ValueError, "transport='nccl'.*'collective'"),
        ({"device": "meta" if ON_GPU else "cuda"}, ValueError, "device='.*' is not available"),
        ({"ema": 0.999}, TypeError, r"fs\.EMA\(0\.999\)"),
        ({"seed": 1.5}, ValueError, "seed must be an integer"),
        ({"bucket_size": 0}, ValueError, "bucket_size"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"optimizer": torch.optim.SGD}, TypeError, r"fs\.optim\.adamw"),
        ({"precision": fs.Precision(keep_fp32="norm*")}, ValueError, "matches no parameter"),
    ],
)
def test_bad_init_options(options, error, message):
    with pytest.raises(error, match=message):
        fs.init(mlp(), **options)


@pytest.mark.parametrize(
    "options", [{"microbatches": 0}, {"clip_norm": 0}, {"clip_norm": "1"}, {"autodiff": "jax"}]
)
def test_bad_step_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fs.train_step(mse, **options)


def with_leaf(tensor, requires_grad=True):
    model = mlp()
    model.odd = nn.Parameter(tensor(model), requires_grad)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_leaf(lambda _: torch.zeros(2, dtype=torch.int8), False), r"odd \(torch\.int8\)"),
        (with_leaf(lambda _: torch.zeros(2, dtype=torch.cfloat)), "odd is complex"),
        (with_leaf(lambda model: model[0].weight.data), r"0\.weight and odd.*same memory"),
        (nn.LazyLinear(3), "lazy.*weight"),
    ],
)
def test_leaves_that_cannot_train(model, message):
    with pytest.raises(ValueError, match=message):
        fs.init(model, trainable=lambda name, leaf: True)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda m, b: m(b["x"]), ValueError, r"scalar.*\(8, 3\).*\.mean\(\)"),
        (lambda m, b: mse(m, b).item(), TypeError, "was a float"),
        (lambda m, b: None, TypeError, "was a NoneType"),
        (lambda m, b: (mse(m, b), {"out": m(b["x"])}), ValueError, r"aux\['out'\].*shape \(8, 3\)"),
        (lambda m, b: fs.Weighted(mse(m, b), -1), ValueError, "not negative"),
        (lambda m, b: fs.Weighted(mse(m, b), b["y"]), ValueError, "weight.*shape"),
        (lambda m, b: mse(m, b).detach(), ValueError, "reaches no trainable leaf on any rank"),
    ],
)
@pytest.mark.parametrize("autodiff", ["func", "autograd"])
def test_bad_losses_leave_the_state_usable(loss, error, message, autodiff):
    state = fs.init(mlp())
    before = snapshot(state)
    with pytest.raises(error, match=message):
        fs.train_step(loss, autodiff=autodiff)(state, regression())
    assert_identical(snapshot(state), before)


@pytest.mark.ranks(2)
@every_level
def test_a_loss_may_reach_no_leaf_on_some_ranks(shard):
    step = fs.train_step(lambda m, b: mse(m, b) if fs.rank() else torch.tensor(0.0))
    rule, optimizer = adamw_pair()
    plain = Plain(mlp(), optimizer)
    plain.step(mse(plain.model, regression()) / 2)
    plain.check(step(fs.init(mlp(), rule, shard=shard), regression())[0])


def test_a_tensor_computed_from_a_parameter_before_the_step_gives_it_a_gradient():
    def loss(model, batch, held):
        return mse(model, batch) + held.square().sum()

    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(model := mlp(), rule)
    with pytest.raises(RuntimeError, match="kept from before the step"):
        fs.train_step(loss, autodiff="func")(state, regression(), model[2].weight.tanh())
    state, _ = fs.train_step(loss)(state, regression(), model[2].weight.tanh())
    plain.step(loss(plain.model, regression(), plain.model[2].weight.tanh()))
    plain.check(state)


def test_nothing_trainable_and_no_ema():
    state = fs.init(mlp().requires_grad_(False))
    with pytest.raises(ValueError, match=r"nothing trainable.*set_trainable"):
        fs.train_step(mse)(state, regression())
    with pytest.raises(ValueError, match="keeps no EMA"), fs.bind(state, weights="ema"):
        pass
    with pytest.raises(TypeError, match="Expected the State"):
        fs.train_step(mse)(mlp(), regression())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: fs.apply_gradients(s, {"9.bias": torch.ones(3)}), r"no trainable leaf: 9\.bias"),
        (lambda s: fs.apply_gradients(s, {"4.bias": torch.ones(1)}), r"4\.bias.*shape \(3,\)"),
        (lambda s: s.replace(trainable={}).clone(), r"Missing or unknown: 0\.bias"),
        (lambda s: s.replace(ema=s.trainable).clone(), "keeps no EMA"),
        (lambda s: s.replace(opt_state={"4.bias": {}}).clone(), r"\['exp_avg'\] must be a tensor"),
        (lambda s: fs.set_trainable(s, "9.*"), "matches no parameter"),
    ],
)
def test_bad_trees_consume_nothing(use, message):
    state = fs.init(mlp())
    with pytest.raises(ValueError, match=message):
        use(state)
    assert state.step == 0


@pytest.mark.ranks(3)
def test_ranks_that_built_different_models():
    odd = fs.rank() == 2
    with pytest.raises(
        ValueError, match=r"0\.weight: \(10, 6\).* on rank 0, but \(9, 6\).* rank 2"
    ):
        fs.init(mlp(sizes=(6, 9 if odd else 10, 3)))
    with pytest.raises(ValueError, match=r"0\.bias: .*adamw.* on rank 0, but .*frozen.* rank 2"):
        fs.init(mlp(), trainable="*.weight" if odd else None)
    with pytest.raises(ValueError, match="shard: grads on rank 0, but optimizer on rank 2"):
        fs.init(mlp(), shard="optimizer" if odd else "grads")


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise ZeroDivisionError("bad sample")


@pytest.mark.ranks(3)
@every_level
@both_transports
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_on_one_rank_is_raised_on_all_and_training_goes_on(shard, transport, where):
    def loss(model, batch, fail):
        if fail and where == "forward":
            raise ZeroDivisionError("bad sample")
        hidden = model[:2](batch["x"])
        return (
            (model[2:](FailsInBackward.apply(hidden) if fail else hidden) - batch["y"])
            .pow(2)
            .mean()
        )

    rule, optimizer = adamw_pair()
    plain = Plain(mlp(), optimizer)
    state = fs.init(mlp(), rule, shard=shard, transport=transport, bucket_size=48)
    step = fs.train_step(loss, microbatches=2, autodiff="autograd")
    for culprit in range(3):
        with pytest.raises(ZeroDivisionError, match=rf"rank {culprit} .*bad sample") as raised:
            step(state, regression(seed=1), fs.rank() == culprit)
        assert f"in {'loss' if where == 'forward' else 'backward'}" in str(raised.value.__cause__)
        state, _ = step(state, fs.shard_batch(regression()), False)
        plain.step(loss(plain.model, regression(), False))
    plain.check(state)


@pytest.mark.ranks(2)
def test_ranks_that_make_different_calls_raise_and_recover():
    step = fs.train_step(mse)
    stale, other = fs.init(mlp()), fs.init(mlp())
    state, _ = step(stale, regression())
    with pytest.raises(RuntimeError, match=r"rank 0 is at a training step.*rank 1 is at gather"):
        fs.gather(state.trainable) if fs.rank() else step(state, regression())
    with pytest.raises(RuntimeError, match="different calls"):
        step(other if fs.rank() else state, regression())
    with pytest.raises(RuntimeError, match=r"rank 1 .*donated"):
        step(stale if fs.rank() else state, regression())
    assert step(state, regression())[0].step == 2


@pytest.mark.ranks(1, 2)
@every_level
def test_ctrl_c_before_the_update_consumes_nothing_and_during_it_waits(shard):
    def interrupt():
        if armed and fs.rank() == 0:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)

    def loss(model, batch, early):
        early and interrupt()
        return mse(model, batch)

    def update(param, grad, state, step):
        interrupt()
        return param - step.lr * grad, state

    armed = False
    state = fs.init(mlp(), fs.optim.Rule(lambda _: {}, update, lr=0.1), shard=shard)
    plain, step = Plain(mlp(), lambda params: torch.optim.SGD(params, 0.1)), fs.train_step(loss)
    armed = True
    with pytest.raises(KeyboardInterrupt):
        step(state, regression(), True)
    plain.check(state)
    with pytest.raises(KeyboardInterrupt):
        step(state, regression(), False)
    plain.step(mse(plain.model, regression()))
    plain.check(state.latest())


@pytest.mark.parametrize(
    "result",
    [
        lambda loss: loss.sum,
        lambda loss: fs.Weighted(loss, loss.sum),
        lambda loss: (loss, {"total": loss.sum}),
        lambda loss: (loss, {"total": fs.Summed(loss.sum)}),
    ],
)
def test_a_method_that_was_not_called_is_named(result):
    step = fs.train_step(lambda model, batch: result(mse(model, batch)))
    with pytest.raises((TypeError, ValueError), match="`sum`, which was not called"):
        step(fs.init(mlp()), regression())
