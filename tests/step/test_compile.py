"""`compile=True` gives what plain PyTorch gives, and compiles what it says it does.

Inductor takes seconds a graph, so most tests trace and differentiate with it turned off.
"""

import functools
import logging
import math
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import funcshard as fs
from benchmarks.workloads import unet
from funcshard.distributed.unshard import Unsharder
from funcshard.module import compiler
from tests.support.device import assert_close
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, adamw_pair, sgd_pair, snapshot
from tests.support.scenario import Block, Routed, Scenario, play, routed_loss

both_engines = pytest.mark.parametrize("autodiff", ["func", "autograd"])


@contextmanager
def compilations(inductor=False):
    """Yields the graphs of the model, and those of the update, as they are compiled."""
    graphs, updates, real = [], [], compiler.compile_graph

    def compile_graph(graph, inputs):
        (updates if "l_updated_" in graph.code else graphs).append(graph)
        return (real if inductor else torch._dynamo.lookup_backend("aot_eager"))(graph, inputs)

    with mock.patch.object(compiler, "compile_graph", compile_graph):
        yield graphs, updates


def train_both(model, loss_fn, *, steps=3, autodiff="auto", microbatches=1, **options):
    rule, make_optimizer = adamw_pair()
    plain = Plain(model, make_optimizer, ema=0.5)
    state = fs.init(model, rule, ema=fs.EMA(0.5), **options)
    step = fs.train_step(loss_fn, autodiff=autodiff, microbatches=microbatches, compile=True)
    for seed in range(steps):
        batch = regression(seed=seed)
        with compilations():
            state, metrics = step(state, fs.shard_batch(batch))
        plain.step(loss_fn(plain.model, batch))
        assert metrics.unused == plain.unused
    plain.check(state, buffers=True)
    return metrics


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("shard", "engine"), [("grads", "func"), ("params", "autograd")])
def test_with_inductor_new_rates_and_counts_compile_nothing(shard, engine):
    torch.manual_seed(0)
    model = Routed(8, (16, 16, 16))
    schedule, decay = fs.optim.cosine(0.05, 5), lambda updates: updates / 6
    plain = Plain(model, adamw_pair()[1], ema=decay)
    state = fs.init(model, adamw_pair(lr=schedule)[0], ema=fs.EMA(decay), shard=shard)
    step = fs.train_step(routed_loss, clip_norm=0.1, compile=True)
    for number in range(5):
        batch = {"tokens": torch.randint(7, (6,)), "labels": torch.randint(7, (6,))}
        with compilations(inductor=True) as (graphs, updates):
            state, metrics = step(state, fs.shard_batch(batch), [0, 2])
        assert (len(graphs), updates) == (number == 0, [])  # AdamW is fused already.
        plain.optimizer.param_groups[0]["lr"] = schedule(number)
        plain.step(routed_loss(plain.model, batch, [0, 2]), 0.1)
        assert (metrics.engine, metrics.unused) == (engine, plain.unused)
    plain.check(state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("autodiff", "options"),
    [
        ("func", {"shard": "optimizer", "offload": True}),
        ("func", {"shard": "grads", "transport": "collective", "bucket_size": 64}),
        ("autograd", {"shard": "grads", "remat": True}),
        ("auto", {"shard": "params", "transport": "collective", "bucket_size": 64}),
        ("auto", {"shard": "params", "remat": True, "keep_gathered": True}),
    ],
)
def test_ranks_on_different_routes(autodiff, options):
    steps = [[(2, [0, 1, 1]), (4, [1])], [(0, []), (4, [1])], [(2, [0, 1, 1]), (4, [1])]]
    scenario = Scenario(steps, hiddens=(4, 4, 4), frozen=frozenset({2}), rule="sgd")
    scenario.autodiff, scenario.options, scenario.compile = autodiff, options, True
    scenario.microbatches = 2
    with compilations() as (_, updates):
        play(scenario)
    assert updates


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(6, 6), nn.Linear(6, 6)
        self.zero = nn.Parameter(torch.ones(6))

    def forward(self, x, other):
        side = self.side(other)
        return (self.main(x) + 0 * self.zero + side.detach()).t().t(), side


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("autodiff", "shard"), [("func", "grads"), ("autograd", "grads"), ("auto", "params")]
)
def test_a_leaf_behind_an_ignored_output_is_unused_and_a_zero_gradient_is_not(autodiff, shard):
    def loss_fn(model, batch):
        x = other = batch["x"]
        for block in model:
            x, other = block(x, other)
        return x.square().mean()

    torch.manual_seed(0)
    model = nn.ModuleList(TwoHeads() for _ in range(2))
    metrics = train_both(model, loss_fn, autodiff=autodiff, shard=shard, transport="collective")
    assert metrics.unused == ("0.side.weight", "0.side.bias", "1.side.weight", "1.side.bias")


@pytest.mark.parametrize("kind", ["changes its input", "checkpoints", "view changed later"])
def test_no_gradient_is_dropped_where_a_block_hides_its_paths(kind):
    class Tricky(TwoHeads):
        def forward(self, x):
            if kind == "changes its input":
                x.add_(self.zero)
            if kind == "checkpoints":
                return checkpoint(self.main, x, use_reentrant=False), self.side(x) + self.main.bias
            return self.main(x)[:, :], self.side(x)

    def loss_fn(model, batch):
        total, x = 0, batch["x"] * model[0].zero
        for block in model:
            out, side = block(x := x * 2)
            total = total + (x if kind == "changes its input" else out.mul_(2)).square().mean()
            total = total + side.mean() * (kind == "checkpoints")
        return total

    torch.manual_seed(0)
    train_both(nn.ModuleList([Tricky(), Tricky()]), loss_fn, autodiff="autograd")


@both_engines
def test_buffers_advance_once_a_step(autodiff):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            return self.inner(x) * self.calls

    torch.manual_seed(0)
    model = Counting()
    train_both(model, mse, autodiff=autodiff)
    assert model.calls == model.inner[1].num_batches_tracked > 0


@both_engines
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_weights_aux_guests_and_dropout_equal_the_eager_step(autodiff, precision):
    def loss_fn(model, batch, teacher, *, strength):
        output = nn.functional.dropout(model(batch["x"]), 0.5)
        loss = (output - teacher(batch["x"])).square().mean() * strength
        return fs.Weighted(loss, (batch["y"] > 0).sum()), {"size": output.abs().mean(), "one": [1]}

    def run(compile):
        state = fs.init(mlp(), sgd_pair()[0], precision=precision)
        teacher = fs.init(nn.Sequential(mlp(1), nn.BatchNorm1d(3)), trainable=[])
        step = fs.train_step(loss_fn, microbatches=2, autodiff=autodiff, compile=compile)
        for seed in range(2):
            state, metrics = step(state, regression(seed=seed), teacher, strength=0.25)
        assert not metrics.skipped
        return snapshot(state), snapshot(teacher)["buffers"], metrics.aux, metrics.weight

    with compilations():
        (found, *rest), (expected, *expected_rest) = run(True), run(False)
    assert_close([found["trainable"], rest], [expected["trainable"], expected_rest])


@pytest.mark.parametrize("has_blocks", [True, False])
def test_a_graph_break_leaves_the_parts_compiled(has_blocks, caplog):
    def loss_fn(model, batch):
        loss = mse(model, batch)
        torch._dynamo.graph_break()
        return loss

    step = fs.train_step(loss_fn, compile=True)
    with compilations() as (graphs, _):
        _, metrics = step(fs.init(mlp() if has_blocks else nn.Linear(6, 3)), regression())
    assert metrics.engine == "autograd"
    assert sum("linear" in graph.code for graph in graphs) == (3 if has_blocks else 1)
    assert "is compiled in parts" in caplog.text


def test_blocks_with_convolutions_are_compiled_for_each_resolution():
    model = nn.Sequential(*(nn.Conv2d(2, 2, 3) for _ in range(3)))
    step = fs.train_step(lambda model, x: model(x).mean(), autodiff="autograd", compile=True)
    with compilations() as (graphs, _):
        step(fs.init(model), torch.ones(2, 2, 9, 9))
    assert len(graphs) == 3
    assert not any("SymInt" in graph.code for graph in graphs)


def test_with_inductor_the_gradient_passes_through_a_unets_upsampling_block():
    model = nn.ParameterDict({"x": torch.randn(2, 256, 4, 4), "skip": torch.randn(2, 128, 4, 4)})
    model.add_module("up", unet().up_blocks[0])
    batch = {"skip": torch.randn(2, 256, 4, 4), "time": torch.randn(2, 256)}

    def loss(model, batch):
        return model.up(model["x"], (model["skip"], batch["skip"]), batch["time"]).square().sum()

    expected = torch.autograd.grad(loss(model, batch), [model["x"], model["skip"]])
    state = fs.init(model, units="up")
    _, grads = fs.value_and_grad(loss, autodiff="autograd", compile=True)(state, batch)
    assert_close((grads["x"], grads["skip"]), expected, rtol=1e-3, atol=1e-3)


def test_a_step_in_which_nothing_compiles_says_so(caplog):
    step = fs.train_step(torch.compiler.disable(mse), autodiff="autograd", compile=True)
    with compilations():
        step(fs.init(nn.Linear(6, 3)), regression())
    assert "found nothing" in caplog.text


def test_a_gradient_penalty_is_refused_and_consumes_nothing():
    def loss_fn(model, batch):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    state = fs.init(mlp())
    with compilations(), pytest.raises(RuntimeError, match="compile=False"):
        fs.train_step(loss_fn, autodiff="autograd", compile=True)(state, regression())
    assert state.step == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["peer"])  # The other one keeps the last two units.
def test_a_compiled_unit_drops_its_weights_until_backward(transport):
    gathered, real = [], Unsharder.leaf

    def leaf(self, name):
        whole = real(self, name)
        gathered.append(weakref.ref(whole.untyped_storage()))
        return whole

    def loss_fn(model, x):
        loss = model(x).sum()
        assert len(gathered) >= 6
        assert not any(reference() for reference in gathered)
        return loss

    state = fs.init(nn.Sequential(Block(4, 8), Block(4, 8)), shard="params", transport=transport)
    with compilations() as (graphs, _), mock.patch.object(Unsharder, "leaf", leaf):
        fs.train_step(loss_fn, compile=True)(state, torch.ones(2, 4))
    assert graphs
    assert len(gathered) > 6


def lion(param, grad, state, step):
    direction = state["mean"].lerp(grad, 0.1).sign()
    warm = step.lr * (1 - math.e**-step.count)
    new = param.mul(1 - warm).sub_(direction.clamp(-warm, warm), alpha=2)
    return new, {"mean": 0.99 * state["mean"] + grad / step.count, "previous": param}


def with_state(update, **options):
    def init(param):
        return {"mean": torch.zeros_like(param), "previous": torch.zeros_like(param)}

    return fs.optim.Rule(init, update, lr=fs.optim.linear(0.1, 30), elementwise=True, **options)


def train_rule(rule, compile, steps=5):
    state = fs.init(mlp(), rule, ema=fs.EMA(0.5), precision="bf16")
    step = fs.train_step(mse, compile=compile, autodiff="autograd")
    with mock.patch("funcshard.module.compiler.RegionalCompiler.call", lambda _, __, f, *a: f(*a)):
        for seed in range(steps):
            state, _ = step(state, regression(seed=seed))
    with fs.bind(state) as model:
        return snapshot(state), [param.clone() for param in model.parameters()]


def test_a_users_rule_is_one_loop_for_each_dtype_whatever_the_rate_and_count():
    with compilations(inductor=True) as (_, updates):
        assert_close(train_rule(with_state(lion), True), train_rule(with_state(lion), False))
    assert 2 <= len(updates) <= 3  # For bf16 matrices, for fp32 biases, and for any size.


@pytest.mark.parametrize(
    "rule", [adamw_pair(amsgrad=True)[0], sgd_pair(dampening=0.3)[0]], ids=["amsgrad", "sgd"]
)
def test_the_rules_without_a_kernel_compile(rule, caplog):
    with compilations() as (_, updates):
        assert_close(train_rule(rule, True), train_rule(rule, False))
    assert 2 <= len(updates) <= 3
    assert "not compiled" not in caplog.text


@pytest.mark.parametrize(
    "scale",
    [lambda grad, step: 1 if grad.any() else 2, lambda grad, step: 1 if step.count > 1 else 2],
)
def test_a_rule_that_branches_on_a_value_says_so_and_runs_eagerly(scale, caplog):
    def update(scale, param, grad, state, step):
        return param - step.lr * grad * scale(grad, step), state

    rule = with_state(functools.partial(update, scale))
    with compilations(), caplog.at_level(logging.WARNING):
        assert_close(train_rule(rule, True), train_rule(rule, False))
    assert caplog.text.count("rule is not compiled") == 1


@pytest.mark.ranks(2)
def test_a_compiled_unit_may_be_given_a_sharded_weight_from_outside():
    class Given(Block):
        def forward(self, x, weight):
            return super().forward(x) @ weight

    def loss_fn(model, batch):
        x = batch["x"]
        for block in model["blocks"]:
            x = block(x, model["shared"].weight)
        return x.square().mean()

    torch.manual_seed(0)
    blocks = nn.ModuleList([Given(6, 4), Given(6, 4)])
    train_both(
        nn.ModuleDict({"blocks": blocks, "shared": nn.Linear(6, 6)}), loss_fn, shard="params"
    )


@pytest.mark.parametrize("autodiff", ["auto", "autograd"])
def test_a_custom_function_of_a_weight_keeps_its_backward(autodiff):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(weight):
            return weight * 1

        @staticmethod
        def setup_context(context, inputs, output):
            pass

        @staticmethod
        def backward(context, grad):
            return -grad if context.needs_input_grad[0] else None

    def loss_fn(model, batch):
        return (batch["x"] @ Reverse.apply(model.weight).T + model.bias).square().mean()

    torch.manual_seed(0)
    metrics = train_both(nn.Linear(6, 3), loss_fn, autodiff=autodiff)
    assert metrics.engine == ("func" if autodiff == "auto" else "autograd")


class Marked(nn.Parameter):
    pass


class Inspecting(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight = Marked(self.weight.data)

    def forward(self, x):
        classes = isinstance(self.weight, Marked) + isinstance(self.bias, nn.Parameter)
        return super().forward(x) * (classes + getattr(self.bias, "gain", 0.0))


@both_engines
def test_weights_keep_their_classes_and_attributes(autodiff):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(Inspecting(6, 4), Inspecting(4, 3))
        model[0].bias.gain = 0.5
        return model

    rule, make_optimizer = sgd_pair()
    plain, state = Plain(build(), make_optimizer, copied=False), fs.init(build(), rule)
    with compilations():
        state, _ = fs.train_step(mse, autodiff=autodiff, compile=True)(state, regression())
    plain.step(mse(plain.model, regression()))
    plain.check(state)


def test_a_frozen_layer_leaves_the_step_one_graph():
    model = mlp()
    model[0].requires_grad_(False)
    assert train_both(model, mse).engine == "func"
