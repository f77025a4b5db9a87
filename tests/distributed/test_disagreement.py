"""Ranks that differ in their settings find out, and those that differ in their engine need not."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import funcshard as fs
from funcshard.distributed.job import watchdog
from tests.distributed.test_faults import reports
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot

pytestmark = pytest.mark.timeout(120)


def from_step_2(value, on_rank_0):
    return lambda updates: on_rank_0 if updates >= 2 and fs.rank() == 0 else value


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize(
    ("subject", "message"),
    [
        ("lr", r"lr of rule 1 \(sgd\) is 0\.0 on rank 0, 0\.1 on rank 1"),
        ("ema", r"decay of 'ema' is 0\.0 on rank 0, 0\.5 on rank 1"),
        ("clip_norm", r"clip_norm is None on rank 0, 1\.0 on rank 1"),
    ],
)
def test_a_setting_that_comes_to_differ_is_named_before_anything_changes(shard, subject, message):
    def setting(name, value, on_rank_0):
        return from_step_2(value, on_rank_0 if name == subject else value)

    rules = {"0.*": fs.optim.adamw(), "*": fs.optim.sgd(setting("lr", 0.1, 0))}
    state = fs.init(
        mlp(), fs.optim.partition(rules), ema=fs.EMA(setting("ema", 0.5, 0)), shard=shard
    )
    clip_norm = setting("clip_norm", 1.0, None)
    for number in range(2):
        state, _ = fs.train_step(mse, clip_norm=clip_norm(number))(state, regression())
    before = snapshot(state)
    with pytest.raises(ValueError, match=message):
        fs.train_step(mse, clip_norm=clip_norm(2))(state, regression())
    _, grads = fs.value_and_grad(mse)(state, regression())
    with pytest.raises(ValueError, match=message):
        fs.apply_gradients(state, grads, clip_norm=clip_norm(2))
    assert_identical(snapshot(state), before)
    assert state.step == 2


@pytest.mark.ranks(2)
def test_fixed_settings_that_differ_are_named_by_init():
    odd = fs.rank() / 4
    rules = fs.optim.adamw(weight_decay=odd), fs.optim.sgd(momentum=odd), fs.optim.muon(eps=odd)
    for rule in rules:
        with pytest.raises(
            ValueError, match=r"settings of rule 0: .* rank 0, but .*0\.25.* rank 1"
        ):
            fs.init(mlp(), rule, trainable="*.weight")
    with pytest.raises(ValueError, match="growth_interval: 5 on rank 0, but 6 on rank 1"):
        fs.init(mlp(), precision=fs.Precision(torch.float16, growth_interval=5 + fs.rank()))


@pytest.mark.ranks(2)
def test_a_sharded_gradient_that_one_rank_drops_is_named():
    state = fs.init(mlp())
    _, grads = fs.value_and_grad(mse)(state, regression())
    if fs.rank() == 1:
        del grads["2.bias"]
    with pytest.raises(
        ValueError, match=r"2\.bias is sharded on rank 0, absent or plain on rank 1"
    ):
        fs.apply_gradients(state, grads)


@pytest.mark.ranks(2)
def test_differences_that_do_no_harm_are_accepted():
    _, optimizer = sgd_pair()
    lr = from_step_2(0.05, 0.05 * (1 + 2e-16))
    plain = Plain(mlp(), optimizer)
    state = fs.init(mlp(), fs.optim.sgd(lr, momentum=0.9, weight_decay=0.01))
    options = [{"autodiff": "auto", "clip_norm": 1}, {"autodiff": "autograd", "clip_norm": 1.0}]
    step = fs.train_step(mse, microbatches=1 + fs.rank(), **options[fs.rank()])
    for _ in range(3):
        state, metrics = step(state, fs.shard_batch(regression()))
        plain.step(mse(plain.model, regression()), 1.0)
    plain.check(state)
    assert metrics.engine == "autograd"


class Summed(torch.autograd.Function):
    """`torch.func` accepts this, and runs its forward outside the transform."""

    @staticmethod
    def forward(x):
        dist.all_reduce(total := x.clone())
        return total

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def gathered(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
    return sum(parts)


def forgiving(x):
    with contextlib.suppress(Exception):
        return gathered(x)
    return x


SUMS = {
    "all_gather": gathered,
    "function": Summed.apply,
    "functional": lambda x: functional.wait_tensor(
        functional.all_reduce(x, "sum", dist.group.WORLD)
    ),
    "swallowed": forgiving,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("collective", SUMS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_ranks_are_refused_around_the_users_own_collective(collective, when):
    def loss(model, batch, late):
        out = model(batch["x"])
        if late and when == "before":
            out.detach().cpu().numpy()
        scale = SUMS[collective](out.detach().abs().sum()) if late else 1
        if late and fs.rank() == 0 and when == "after":
            out.detach().cpu().numpy()
        return (out - batch["y"]).square().mean() / scale

    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, bucket_size=48, timeout=30)
    step, methods = fs.train_step(loss, microbatches=2), dict(vars(dist.ProcessGroup))
    halves = [regression(seed=0), regression(seed=1)]
    for late in (False, True, True):
        state, metrics = step(
            state, {k: torch.cat([fs.shard_batch(b)[k] for b in halves]) for k in "xy"}, late
        )
        scales = [plain.model(b["x"]).detach().abs().sum() if late else 1 for b in halves]
        plain.step(sum(mse(plain.model, b) / s for b, s in zip(halves, scales, strict=True)) / 2)
        assert metrics.engine == ("autograd" if late else "func")
    plain.check(state)
    assert dict(vars(dist.ProcessGroup)) == methods
    torch.func.grad(lambda x: (x * SUMS[collective](x.detach())).sum())(torch.ones(2))


def refused_in_backward(model, batch, meet=False):
    """The last layers have their gradients by the time that the hook runs."""

    def hook(grad):
        if fs.rank() == 0 and torch.func.debug_unwrap(hidden) is not hidden:
            raise RuntimeError("not under torch.func")
        if meet:
            dist.barrier()

    hidden = model[0](batch["x"])
    hidden.register_hook(hook)
    return (model[1:](hidden) - batch["y"]).square().mean()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["optimizer", "grads"])
@pytest.mark.parametrize("bucket_size", [16, None])
def test_a_refusal_half_way_through_backward_counts_each_gradient_once(shard, bucket_size):
    rule, optimizer = sgd_pair()
    plain = Plain(mlp(), optimizer)
    state = fs.init(mlp(), rule, shard=shard, bucket_size=bucket_size, timeout=30)
    step = fs.train_step(refused_in_backward, microbatches=2)
    state, metrics = step(state, fs.shard_batch(regression()))
    plain.step(mse(plain.model, regression()))
    plain.check(state)
    assert (metrics.engine, metrics.unused) == ("autograd", ())


def refused_beside_a_collective():
    watchdog._PATIENCE = 0.5
    state = fs.init(mlp(), bucket_size=16, timeout=30)
    fs.train_step(refused_in_backward)(state, regression(), meet=True)


def test_a_refusal_beside_the_users_own_collective_names_the_option():
    for report in reports(refused_beside_a_collective, victim=None, ranks=2):
        assert 'autodiff="autograd"' in str(report)
