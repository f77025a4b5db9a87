"""The host runs ahead of the device: it reads nothing, launches by the bucket, and keeps order."""

import copy
import dataclasses
import math
import pickle
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import funcshard as fs
from funcshard.distributed.collectives import RankGroup
from funcshard.ops import foreach
from funcshard.runtime import device
from funcshard.step import accumulate, train
from tests.support.device import DEVICE, ON_GPU, assert_close
from tests.support.hostile import HostRead, LateEvent, late_device, no_host_reads
from tests.support.kernel_training import batch_for, masked_loss, network
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, sgd_pair, snapshot
from tests.support.scenario import Scenario, play

every_level = pytest.mark.parametrize("shard", LEVELS)

SCHEDULE = fs.optim.warmup(fs.optim.cosine(0.05, 9), 2)
RULES = {
    "adamw": fs.optim.adamw(SCHEDULE),
    "others": fs.optim.partition(
        {lambda _, leaf: leaf.ndim == 2: fs.optim.muon(SCHEDULE), "*": fs.optim.sgd(SCHEDULE, 0.9)}
    ),
}


def busy_run(rule, microbatches, watch, autodiff="auto", **options):
    """Every feature that could tempt a step to read. The loss scale overflows on the way."""
    model = nn.Sequential(nn.BatchNorm1d(8), *network(1))
    precision = fs.Precision(torch.float16, loss_scale=2.0**19, growth_interval=2)
    ema = fs.EMA(lambda updates: updates / 10)
    state = fs.init(model, RULES[rule], ema=ema, precision=precision, bucket_size=512, **options)
    step = fs.train_step(masked_loss, microbatches=microbatches, clip_norm=0.5, autodiff=autodiff)
    batches = [fs.shard_batch(batch_for(number, "cpu")) for number in range(8)]
    state, first = step(state, batches[0])
    history = [first]
    with watch:
        for batch in batches[1:]:
            state, metrics = step(state, batch)
            history.append(metrics)
        assert state.step == 8
        history.append(fs.eval_step(masked_loss, weights="ema")(state, batches[0]))
    return snapshot(state), [metrics.as_dict() for metrics in history]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("rule", "microbatches", "options"),
    [
        ("adamw", 1, {"shard": "grads", "transport": "collective"}),
        ("adamw", 2, {"shard": "grads", "transport": "peer", "autodiff": "autograd"}),
        ("adamw", 2, {"shard": "params", "transport": "collective"}),
        ("others", 1, {"shard": "params", "transport": "peer"}),
        ("others", 2, {"shard": "optimizer", "transport": "collective"}),
    ],
)
def test_a_warm_step_reads_nothing_and_a_late_device_changes_no_bit(rule, microbatches, options):
    expected = busy_run(rule, microbatches, nullcontext(), **options)
    with late_device():
        found = busy_run(rule, microbatches, no_host_reads(), **options)
    assert_identical(found, expected)
    assert {numbers["skipped"] for numbers in found[1][1:-1]} == {0, 1}


@pytest.mark.ranks(1, 2)
def test_the_host_waits_only_for_the_step_before_and_only_once_backward_is_queued():
    def loss(model, batch):
        result = mse(model, batch)
        result.register_hook(lambda _: log.append(("backward", None)))
        return result

    state, step = fs.init(mlp().append(nn.BatchNorm1d(3)), precision="fp16"), fs.train_step(loss)
    with late_device() as log:
        for _ in range(3):
            state, metrics = step(state, regression())
        assert (state.step, len(repr(state)) > 0) == (3, True)
        kinds = ["backward", "download"] + ["backward", "wait", "download"] * 2
        assert log == list(zip(kinds, [None, 0, None, 0, 1, None, 1, 2], strict=True))
        if fs.rank() == 0:  # Alone, as a logger would.
            assert math.isfinite(metrics.loss)
            assert log[-1] == ("wait", 2)


@pytest.mark.ranks(2)
def test_a_stream_of_microbatches_reads_nothing_either():
    state = fs.init(nn.Sequential(nn.BatchNorm1d(8), *network(1)), shard="optimizer")
    step, parts = fs.train_step(masked_loss), [batch_for(0, "cpu")] * (1 + fs.rank())
    state, _ = step(state, fs.Microbatches(parts))
    with late_device(), no_host_reads():
        state, _ = step(state, fs.Microbatches(iter(parts)))
        metrics = fs.eval_step(masked_loss)(state, fs.Microbatches(parts * 35))
    assert math.isfinite(metrics.loss)


def test_a_planted_read_is_caught():
    def clip(reduced, clip_norm):
        return real(reduced, clip_norm) if reduced.totals.grad_norm.item() > clip_norm else reduced

    real = train.clip
    with mock.patch.object(train, "clip", clip), late_device():
        busy_run("adamw", 1, nullcontext())
        with pytest.raises(HostRead, match="item"):
            busy_run("adamw", 1, no_host_reads())


WORK = [[(4, [0, 1, 2]), (3, [2, 2]), (5, [1, 0])], [(0, []), (1, [0]), (2, [0, 0])]] * 2


def routes(shard, **options):
    options |= {"shard": shard, "transport": "collective", "bucket_size": 96}
    steps = [[work[rank % 3] for rank in range(fs.world_size())] for work in WORK]
    return Scenario(steps, microbatches=2, clip_norm=0.1, options=options)


@pytest.mark.ranks(3)
@every_level
def test_ranks_on_different_routes_equal_plain_pytorch_on_a_late_device(shard):
    with late_device():
        play(routes(shard))


@pytest.mark.ranks(4)
def test_so_does_a_mesh():
    with late_device():
        play(routes("params", mesh=init_device_mesh(DEVICE, (2, 2))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("missing", [(RankGroup, "wait"), (LateEvent, "synchronize")])
def test_a_planted_missing_wait_is_caught(missing):
    # Where a bucket's bytes are NaN, so is its weight. Both ranks then fail in the same place.
    with pytest.raises((AssertionError, ValueError)), late_device():  # noqa: SIM117
        with mock.patch.object(*missing, lambda *_: None):
            play(routes("grads"))


def test_metrics_that_were_never_read_compare_copy_and_pickle_as_plain_ones():
    def fresh():
        return fs.train_step(lambda m, b: (mse(m, b), {"one": 1}))(fs.init(mlp()), regression())[1]

    expected = fs.Metrics(**dataclasses.asdict(fresh()))
    with late_device():
        for use in (copy.copy, dataclasses.replace, lambda m: pickle.loads(pickle.dumps(m))):
            assert use(fresh()) == expected
        assert fresh() == expected
        assert (repr(fresh()), vars(fresh())) == (repr(expected), vars(expected))
        assert list(map(type, vars(fresh()).values()))[:3] == [float, float, bool]
        with pytest.raises(dataclasses.FrozenInstanceError):
            fresh().loss = 0


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("weight", [-1.0, math.nan, math.inf])
def test_a_bad_weight_on_the_device_changes_nothing_and_is_named(weight):
    state, step = fs.init(mlp()), fs.train_step(lambda m, b, w: fs.Weighted(mse(m, b), w))
    before, mine = snapshot(state), torch.tensor(weight if fs.rank() == 0 else 5.0)
    if not ON_GPU:  # On the host it is seen at once.
        with pytest.raises(ValueError, match="not negative"):
            step(state, regression(), mine)
    with late_device():
        state, metrics = step(state, regression(), mine)
        with pytest.raises(ValueError, match=f"not negative: {weight}"):
            _ = metrics.loss
        assert_identical(snapshot(state), before)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("pair", [adamw_pair, sgd_pair])
def test_a_leaf_that_only_a_microbatch_of_weight_zero_used_is_unused(pair):
    def loss(model, batch):
        count = batch["counts"].sum()
        extra = model.spare.sum() * math.nan if next(turns) == 0 and fs.rank() == 0 else 0
        return fs.Weighted(mse(model, batch) + extra, count)

    model, turns = mlp(), iter(range(2))
    model.spare = nn.Parameter(torch.ones(3))
    rule, optimizer = pair()
    plain, state = Plain(model, optimizer), fs.init(model, rule)
    batch = regression(8) | {"counts": (torch.arange(8) >= 4 // fs.world_size()).long()}
    with late_device():
        step = fs.train_step(loss, microbatches=2)
        state, metrics = step(state, fs.shard_batch(batch))
        plain.step(mse(plain.model, {key: t[batch["counts"] > 0] for key, t in batch.items()}))
        plain.check(state)
        assert metrics.unused == ("spare",)


def test_a_late_device_raises_on_the_same_non_finite_step_and_logs_each_skip(caplog):
    state, step = fs.init(mlp()), fs.train_step(lambda m, b: mse(m, b) * math.inf)
    with late_device(), pytest.raises(FloatingPointError, match="20 steps in a row"):
        for _ in range(50):
            state, _ = step(state, regression())
    assert state.step == caplog.text.count("was skipped") == 19


def test_a_skipped_step_shows_a_rule_no_nan_and_drops_its_writes_and_errors():
    def update(param, grad, state, step):
        state["sum"].add_(grad)
        param.sub_(state["sum"])
        finite.append(bool(grad.isfinite().all()))
        if len(finite) == 3:
            raise ArithmeticError
        return param, state

    finite = []
    rule = fs.optim.Rule(lambda param: {"sum": torch.zeros_like(param)}, update)
    state, step = fs.init(mlp(), rule), fs.train_step(lambda m, b, scale: mse(m, b) * scale)
    before = snapshot(state)
    with late_device():
        state, metrics = step(state, regression(), math.nan)
        assert metrics.skipped
        assert_identical(snapshot(state), before)
    assert len(finite) > 3 and all(finite)


def test_buffers_keep_their_strides_and_an_empty_one_launches_nothing():
    model = nn.Linear(6, 3)
    model.register_buffer("table", torch.arange(6.0).view(2, 3).T)
    model.register_buffer("nothing", torch.empty(0, dtype=torch.int8))
    state, step = fs.init(model), fs.train_step(lambda m, b: mse(m, b) * m.table.T.view(-1)[1])
    with mock.patch.object(foreach, "split_columns", wraps=foreach.split_columns) as split:
        for _ in range(2):
            state, _ = step(state, regression())
    assert_identical(state.buffers, dict(model.named_buffers()))
    assert {call.args[0].numel() for call in split.call_args_list} == {6}


def test_metrics_that_are_kept_unread_hold_no_host_buffer_once_the_next_step_has_run():
    state, step, arrays, history = fs.init(mlp()), fs.train_step(mse), [], []

    def download(tensor):
        array, event = real(tensor)
        arrays.append(weakref.ref(array))
        return array, event

    real = device.download
    with mock.patch.object(device, "download", download):
        for _ in range(3):
            state, metrics = step(state, regression())
            history.append(metrics)
    assert [array() for array in arrays[:2]] == [None, None]


class Leaves(nn.Module):
    """Leaves of both dtypes that divide evenly or do not, scalars, unused leaves and buffers."""

    def __init__(self, count):
        super().__init__()
        shapes = [(6, 16), (7, 3), (5,), ()] * count
        dtypes = (torch.float32, torch.bfloat16)
        self.used = nn.ParameterList(torch.ones(s, dtype=d) for s in shapes for d in dtypes)
        self.unused = nn.ParameterList(torch.ones(3) for _ in range(count))
        for number in range(count):
            self.register_buffer(f"buffer{number}", torch.zeros(2))

    def forward(self):
        return sum(leaf.sin().sum() for leaf in self.used)


def own_launches(count, rule, microbatches, autodiff="autograd", **options):
    """Those of a warm step, less those of forward and backward."""
    model, batch = Leaves(count), torch.ones(2)
    state = fs.init(model, rule, ema=fs.EMA(0.9), **options)
    step = fs.train_step(
        lambda m, _: m(), microbatches=microbatches, clip_norm=1.0, autodiff=autodiff
    )
    state, _ = step(state, batch)
    with no_host_reads() as ours, mock.patch.object(device, "download", fake_download):
        step(state, batch)
    with no_host_reads() as plain:
        torch.autograd.grad(model(), list(model.used))
    del ours["zeros_like"]  # torch.func fills in a gradient for each unused leaf.
    return ours.total() - microbatches * plain.total()


def fake_download(tensor):
    event = LateEvent(tensor, [])
    return event.array, event


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    ("rule", "microbatches", "options"),
    [
        (fs.optim.adamw(), 1, {"shard": "grads", "transport": "collective", "autodiff": "func"}),
        (fs.optim.adamw(), 2, {"shard": "grads", "transport": "peer"}),
        (fs.optim.sgd(momentum=0.9), 2, {"shard": "optimizer", "transport": "collective"}),
        (fs.optim.adamw(), 1, {"shard": "params", "transport": "collective"}),
    ],
)
def test_a_steps_own_launches_do_not_grow_with_the_leaves(rule, microbatches, options):
    few, many = (own_launches(count, rule, microbatches, **options) for count in (2, 12))
    assert 0 < few == many


def test_with_one_microbatch_a_16_bit_gradient_has_no_fp32_copy():
    def update_and_average(storage, optimizer, reduced, *rest):
        found.append({shard.dtype for shard in reduced.gradients.shards.values()})
        real(storage, optimizer, reduced, *rest)

    found, real, results = [], accumulate.update_and_average, []
    for microbatches in (1, 2):
        state = fs.init(mlp(), adamw_pair(eps=0.1)[0], precision="bf16", trainable="*.weight")
        with mock.patch.object(accumulate, "update_and_average", update_and_average):
            state, _ = fs.train_step(mse, microbatches=microbatches)(state, regression())
        results.append(state.trainable)
    assert found == [{torch.bfloat16}, {torch.float32}]
    assert_close(*results, rtol=0, atol=1e-3)
