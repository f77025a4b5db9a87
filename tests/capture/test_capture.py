"""A captured step gives the eager step's bits, and runs none of the loss function's Python."""

import math
import sys
from functools import partial
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import funcshard as fs
from funcshard.capture import capturer as capture
from funcshard.capture import replay
from tests.support.capture import Net, Pair, batch_of, counted, logged, noisy_loss, scheduled
from tests.support.device import DEVICE, ON_GPU, assert_close, on_device
from tests.support.hosts import on_hosts
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical

REPLAYED = [False, True, True, True]
SGD = partial(fs.optim.sgd, momentum=0.9)


def muon(lr):
    matrices = fs.optim.muon(lr)
    return fs.optim.partition({lambda _, leaf: leaf.ndim == 2: matrices, "*": fs.optim.adamw(lr)})


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("shard", LEVELS)
def test_it_equals_plain_pytorch(shard):
    rule, make_optimizer = adamw_pair()
    plain = Plain(mlp(), make_optimizer, ema=0.9)
    state = fs.init(mlp(), rule, ema=fs.EMA(0.9), shard=shard, bucket_size=64)
    loss, calls = counted(mse)
    step = fs.train_step(loss, microbatches=2, clip_norm=0.5, capture=True)
    for seed in range(4):
        batch = regression(11, seed)
        state, metrics = step(state, fs.shard_batch(batch))
        assert metrics.grad_norm == pytest.approx(plain.step(mse(plain.model, batch), 0.5), 1e-4)
        assert len(calls) == 4
    plain.check(state)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("init", "options"),
    [
        ({}, {"autodiff": "func"}),
        ({"transport": "collective"}, {"autodiff": "autograd", "microbatches": 2}),
        ({"shard": "optimizer", "precision": "bf16"}, {"microbatches": 3}),
        ({"shard": "params", "trainable": "blocks.1.*"}, {}),
        ({"shard": "params", "transport": "collective", "remat": True}, {"microbatches": 2}),
        ({"rule": SGD, "transport": "collective"}, {}),
        ({"rule": partial(fs.optim.adamw, amsgrad=True)}, {}),
        ({"rule": muon}, {}),
        ({"offload": True}, {}),
    ],
)
def test_it_gives_the_bits_of_the_eager_step(init, options):
    with logged() as messages:
        pair = Pair(init=scheduled(**init), clip_norm=0.3, **options)
        assert pair.run(4) == REPLAYED
    pair.check()
    assert not messages


@pytest.mark.ranks(4)
def test_two_hosts_and_a_mesh():
    with on_hosts(*"aabb"):
        for options in ({}, {"mesh": dist.init_device_mesh(DEVICE, (2, 2)), "shard": "params"}):
            pair = Pair(init=scheduled(**options))
            assert pair.run(4) == REPLAYED
            pair.check()


@pytest.mark.ranks(1, 2)
def test_skipped_steps_hold_back_schedules_and_buffers_and_halve_the_scale():
    precision = fs.Precision(torch.float16, loss_scale=64, growth_interval=2)
    pair = Pair(init=scheduled(precision=precision))
    for number in range(8):
        batch = batch_of(number)
        if number in (2, 3) and fs.rank() == 0:
            batch["x"][0, 0] = math.inf
        assert pair.step(batch) == (number > 0)
    pair.check()
    assert [m.loss_scale for _, m in pair.metrics] == [64, 64, 128, 64, 32, 32, 64, 64]


def test_a_run_of_bad_steps_still_names_the_leaves():
    state, step = fs.init(mlp()), fs.train_step(mse, capture=True)
    batch = regression() | {"y": torch.full((8, 3), math.nan)}
    with pytest.raises(FloatingPointError, match=r"0\.weight"):
        for _ in range(20):
            state, _ = step(state, batch)
    assert state.step == 19


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_draws_what_forward_drew(reentrant):
    def loss(model, batch):
        x = model[0](batch["x"])
        x = checkpoint(lambda x: F.dropout(model[1](x)).square(), x, use_reentrant=reentrant)
        return F.dropout(x).mean()

    pair = Pair(lambda: mlp(sizes=(8, 8, 8))[::2], loss, autodiff="autograd", microbatches=2)
    assert pair.run(4) == REPLAYED
    pair.check()


def test_sparse_gradients_constants_hooks_and_a_gradient_penalty():
    def make():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(5, 8, sparse=True), nn.Linear(8, 1)])
        model[1].weight.register_hook(lambda grad: grad + 0.1 * torch.randn_like(grad))
        return model

    def loss(model, batch):
        x, tokens = batch["x"].requires_grad_(), batch["mask"].mul(3).long()
        offset = torch.tensor([1.0] * 8, device=x.device).add_(x[0]).detach()
        hidden = x * model[0](tokens) + offset + F.one_hot(tokens, 8)
        hidden[hidden > 3] = 0
        output = model[1](hidden.tanh()).sum()
        return output + torch.autograd.grad(output, x, create_graph=True)[0].square().sum()

    pair = Pair(make, loss, autodiff="autograd")
    assert pair.run(4) == REPLAYED
    pair.check()


@pytest.mark.ranks(2)
def test_the_users_own_collectives():
    def loss(model, batch):
        mean = batch["x"].mean(0)
        dist.all_reduce(mean)
        return noisy_loss(model, batch | {"x": batch["x"] - mean})

    pair = Pair(loss_fn=loss)
    assert pair.run(4) == REPLAYED
    pair.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_ranks_replay_only_graphs_that_they_recorded_together(shard):
    """NCCL requires it."""
    pair = Pair(init=scheduled(shard=shard))
    sizes = [(4, 4), (6, 6), (4, 6), (0, 4), (4, 6), (4, 4), (0, 4), (6, 6)]
    batches = [batch_of(n, rows[fs.rank()]) for n, rows in enumerate(sizes)]
    replayed = list(map(pair.step, batches))
    assert replayed == [False] * 3 + [fs.rank() == 0] + [True] * 4
    pair.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("rule", [fs.optim.adamw, SGD])
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_static_arguments_choose_the_path(rule, shard):
    pair = Pair(init=scheduled(rule, shard=shard, transport="collective"), tolerance=1e-5)
    routes = [(0, 1, 2), (2,), (1, 0)]
    replayed = [pair.run(1, routes[(n + fs.rank()) % 3])[0] for n in range(12)]
    assert replayed[:3] == [False] * 3 and replayed[-3:] == [True] * 3
    pair.check()


@pytest.mark.ranks(2)
def test_ranks_have_different_numbers_of_microbatches():
    pair = Pair()
    for step in range(3):
        parts = [batch_of(10 * step + n, rows=4 + n) for n in range(1 + 2 * fs.rank())]
        assert pair.step(fs.Microbatches(parts)) == (step > 0)
    pair.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_a_state_that_changes_between_steps_is_never_stale(shard, tmp_path):
    pair = Pair(init=scheduled(shard=shard, trainable="blocks.[01].*"))
    pair.run(2)
    fs.save(pair.states[0], tmp_path / "saved", frozen=False)

    def edit(state):
        state.trainable["blocks.0.up.weight"].mul_(0.5)
        state.frozen["blocks.2.up.bias"].add_(1)
        state.buffers["blocks.0.norm.running_mean"].fill_(3)
        state.opt_state["blocks.1.up.bias"]["step"].fill_(7)

    def other_frozen(state):
        return state.replace(frozen={name: leaf * 2 for name, leaf in state.frozen.items()})

    changes = [
        (lambda state: fs.load(tmp_path / "saved", like=state, donate=True), True),
        (lambda state: fs.train_step(noisy_loss)(state, batch_of(0))[0], True),
        (lambda state: fs.load(tmp_path / "saved", like=state), False),
        (edit, True),
        (other_frozen, False),
        (fs.State.clone, False),
        (lambda state: fs.set_trainable(state, "*"), False),
    ]
    for change, keeps_graphs in changes:
        pair.edit(change)
        assert pair.run(2) == [keeps_graphs, True]
        pair.check()


def test_buffers_that_were_handed_out_keep_their_values():
    pair = Pair()
    pair.run(2)
    buffers = pair.states[1].buffers
    before = fs.gather(buffers)
    assert pair.run(2) == [True, True]
    assert_identical(buffers, before)


def test_a_frozen_leaf_with_other_memory_gets_a_new_graph():
    def move(state):
        state.frozen["blocks.2.up.bias"].data = torch.ones(16, device=DEVICE)

    pair = Pair(init=scheduled(trainable="blocks.0.*"))
    pair.run(2)
    pair.edit(move)
    assert pair.run(2) == [False, True]
    pair.check()


def test_a_modules_mode_attributes_and_hooks_are_part_of_the_input():
    models = []
    pair = Pair(lambda: models.append(Net()) or models[-1])
    changes = [
        nn.Module.eval,
        nn.Module.train,
        lambda model: setattr(model.blocks[0].drop, "p", 0.75),
        lambda model: model.blocks[1].register_forward_hook(lambda _, x, y: 2 * y),
        lambda model: model.blocks[1].up.bias.register_hook(torch.neg),
    ]
    pair.run(2)
    for change in changes:
        list(map(change, models))
        assert pair.run(2) == [change is nn.Module.train, True]
    pair.check()


@pytest.mark.ranks(1, 2)
def test_two_states_step_against_each_other(tmp_path):
    def loss(model, batch, other, scale):
        return F.mse_loss(model(batch["x"]), other(batch["x"]) * scale)

    def train(capture):
        first, second = fs.init(Net()), fs.init(Net(2), shard="params", seed=1)
        (loss_fn, calls), counts = counted(loss), []
        step = fs.train_step(loss_fn, capture=capture)
        for number in range(6):
            second = second.clone() if number == 3 else second
            first, _ = step(first, batch_of(number), second, torch.tensor(number / 4))
            second, _ = step(second, batch_of(number), first, scale=torch.tensor(1.0))
            counts.append(len(calls))
        return fs.gather([(s.trainable, s.buffers) for s in (first, second)]), counts

    (eager, _), (captured, counts) = train(False), train(True)
    assert_identical(captured, eager)
    assert counts == [4, 4, 4, 8, 8, 8]


def test_what_the_loss_writes_in_place_is_written_once_a_step():
    total, steps, log = torch.zeros(8, device=DEVICE), torch.zeros((), device=DEVICE), []

    def loss(model, batch, total):
        total += batch["x"][0]
        steps.add_(1)
        log.append("ran")
        return noisy_loss(model, batch)

    state, step = fs.init(Net()), fs.train_step(loss, autodiff="autograd", capture=True)
    for number in range(4):
        state, _ = step(state, batch_of(number), total)
    assert_close(total, sum(batch_of(number)["x"][0] for number in range(4)))
    assert (steps, log) == (4, ["ran"] * 2)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("weights", ["params", "ema"])
def test_evaluating_between_steps(shard, weights):
    pair = Pair(init=scheduled(shard=shard, transport="collective"))
    loss, calls = counted(noisy_loss)
    eager = fs.eval_step(noisy_loss, weights=weights, microbatches=2)
    captured = fs.eval_step(loss, weights=weights, microbatches=2, capture=True)
    loader = [batch_of(n, rows=4 + n // 4) for n in range(5 - 2 * fs.rank())]
    counts = []
    for number in range(3):
        assert pair.run(1) == [number > 0]
        for batch in (batch_of(50 + number), batch_of(50 + number), fs.Microbatches(loader)):
            found, expected = captured(pair.states[1], batch), eager(pair.states[0], batch)
            assert_close(found.as_dict(), expected.as_dict(), rtol=1e-12, atol=0)
        counts.append(len(calls))
    assert counts == counts[:1] * 3
    pair.check()


@pytest.mark.parametrize("compiled_by", ["func", "autograd", "user"])
def test_compiled_code_is_replayed(compiled_by):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in range(2)))
        for block in model if compiled_by == "user" else ():
            block.compile(options={"fallback_random": True})
        return model

    options = {"autodiff": "autograd"}
    if compiled_by != "user":
        options = {"autodiff": compiled_by, "compile": True}
    pair = Pair(make, lambda m, b: m(b["x"]).square().mean(), scheduled(SGD), 1e-6, **options)
    with mock.patch.object(
        replay.Replay, "run", autospec=True, side_effect=replay.Replay.run
    ) as run:
        pair.run(4)
    assert run.call_count == 3
    pair.check()


@pytest.mark.ranks(1, 2)
def test_the_python_calls_of_a_replay_do_not_grow_with_the_model():
    def calls(depth):
        state = fs.init(Net(depth), **scheduled(shard="params", trainable="*.up.*"))
        step, events = fs.train_step(noisy_loss, capture=True), []
        for number in range(2):
            state, _ = step(state, batch_of(number))
        batch, graph = batch_of(2), replay.CudaGraph if ON_GPU else replay.CpuGraph

        def count(frame, event, _):
            # How often a rank polls for the other is a matter of timing.
            if event == "call" and "funcshard/runtime" not in frame.f_code.co_filename:
                events.append("/funcshard/" in frame.f_code.co_filename)

        with mock.patch.object(graph, "replay", lambda *_: None):  # A GPU's own work.
            sys.setprofile(count)
            step(state, batch)
            sys.setprofile(None)
        return sum(events)

    # On a GPU a few more calls are made if the step happens to be over by its end.
    assert calls(12) == pytest.approx(calls(2), abs=9 * ON_GPU)


def test_a_baked_in_learning_rate_would_be_caught():
    pair = Pair()
    pair.run(1)
    with mock.patch.object(
        replay, "upload", lambda table, _: first.setdefault(0, on_device(table))
    ):
        first = {}
        pair.run(3)
    with pytest.raises(AssertionError, match="not equal"):
        pair.check()


def test_a_stale_input_would_be_caught():
    pair = Pair()
    pair.run(1)
    with mock.patch.object(capture._Entry, "fill", lambda *_: None):
        pair.run(1)
    with pytest.raises(AssertionError, match="not equal"):
        pair.check()


def test_a_step_that_has_run_can_be_sent_to_ranks():
    step = fs.train_step(mse, capture=True)
    evaluate = fs.eval_step(mse, capture=True)

    def losses(step, evaluate):
        state = fs.init(mlp())
        for _ in range(3):
            state, metrics = step(state, regression())
        return metrics.loss, evaluate(state, regression()).loss

    assert losses(step, evaluate) == losses(*cloudpickle.loads(cloudpickle.dumps((step, evaluate))))
