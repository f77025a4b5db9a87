"""Steps that other sharded trainers get wrong, each against plain PyTorch."""

import logging
import math
import weakref

import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.device import ON_GPU, assert_close
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, sgd_pair, snapshot
from tests.support.scenario import Routed, Scenario, play, routed_loss

every_level = pytest.mark.parametrize("shard", LEVELS)
both_engines = pytest.mark.parametrize("autodiff", ["auto", "autograd"])


@pytest.mark.ranks(1, 2)
@every_level
def test_only_a_middle_block_trains_from_integer_inputs(shard):
    torch.manual_seed(0)
    model = Routed(4, (5, 5, 5))
    middle = [name for name, _ in model.named_parameters() if name.startswith("blocks.1.")]
    rule, optimizer = adamw_pair()
    plain = Plain(model, optimizer, trainable=middle, ema=0.9)
    state = fs.init(model, rule, trainable="blocks.1.*", ema=fs.EMA(0.9), shard=shard)
    batch = {"tokens": torch.arange(7), "labels": torch.arange(7).flip(0)}

    _, grads = fs.value_and_grad(routed_loss)(state, fs.shard_batch(batch), [0, 1, 2])
    for _ in range(3):
        state, _ = fs.train_step(routed_loss)(state, fs.shard_batch(batch), [0, 1, 2])
        plain.step(routed_loss(plain.model, batch, [0, 1, 2]))

    plain.check(state)
    assert list(grads) == list(state.opt_state) == list(state.ema) == middle


@pytest.mark.ranks(1, 3)
@every_level
@both_engines
def test_an_unused_leaf_stays_put_and_a_zero_gradient_still_decays(shard, autodiff):
    model = nn.ModuleDict({"trunk": mlp(), "head": nn.Linear(3, 3), "idle": nn.Linear(3, 3)})

    def loss(model, batch, with_head):
        out = model["trunk"](batch["x"])
        out = model["head"](out) if with_head else out
        return (out - batch["y"] + 0 * model["idle"](batch["y"])).square().mean()

    rule, optimizer = adamw_pair()
    plain = Plain(model, optimizer, ema=0.5)
    state = fs.init(model, rule, ema=fs.EMA(0.5), shard=shard)
    step, history = fs.train_step(loss, autodiff=autodiff), []
    for number in range(3):
        state, metrics = step(state, fs.shard_batch(regression()), number == 0)
        plain.step(loss(plain.model, regression(), number == 0))
        history.append(snapshot(state))

    plain.check(state)
    first, last = history[0], history[-1]
    assert metrics.unused == ("head.weight", "head.bias")
    assert_identical(last["trainable"]["head.weight"], first["trainable"]["head.weight"])
    assert_identical(last["opt_state"]["head.weight"], first["opt_state"]["head.weight"])
    assert not torch.equal(last["ema"]["head.weight"], first["ema"]["head.weight"])
    assert_close(
        last["trainable"]["idle.weight"], first["trainable"]["idle.weight"] * (1 - 0.01 * 0.1) ** 2
    )


@pytest.mark.ranks(2)
@every_level
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_ranks_pick_different_branches_skip_blocks_and_alternate(shard, transport):
    steps = [[(3, [0]), (3, [1])], [(3, [1]), (3, [0])], [(3, [0, 1, 2]), (3, [0, 2])]]
    options = {"shard": shard, "transport": transport, "bucket_size": 64}
    play(Scenario(steps, hiddens=(8, 8, 8), options=options))


@pytest.mark.ranks(2)
@every_level
@both_engines
def test_microbatches_of_1_7_0_and_24_tokens_give_the_token_mean(shard, autodiff):
    torch.manual_seed(0)
    model = Routed(4, (5,))
    batch = {"tokens": torch.randint(7, (4, 24)), "labels": torch.randint(7, (4, 24))}
    batch["labels"][torch.arange(24) >= torch.tensor([[1], [7], [0], [24]])] = -100

    def loss(model, batch):
        labels = batch["labels"].flatten()
        mean = nn.functional.cross_entropy(model(batch["tokens"], [0]).flatten(0, 1), labels)
        return fs.Weighted(mean, (labels != -100).sum()), {"twice": 2 * mean}

    rule, optimizer = sgd_pair()
    plain = Plain(model, optimizer)
    step = fs.train_step(loss, microbatches=2, autodiff=autodiff)
    state, metrics = step(fs.init(model, rule, shard=shard), fs.shard_batch(batch))
    expected = loss(plain.model, batch)[0].mean
    plain.step(expected)

    plain.check(state)
    assert metrics.weight == 32
    assert (metrics.loss, metrics.aux["twice"] / 2) == pytest.approx([expected.item()] * 2)


@pytest.mark.ranks(4)
@every_level
def test_9_and_then_2_examples_on_4_ranks_each_count_once(shard):
    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard=shard)
    for rows in (9, 2):
        state, metrics = fs.train_step(mse, microbatches=2)(state, fs.shard_batch(regression(rows)))
        plain.step(mse(plain.model, regression(rows)))
        assert metrics.weight == rows
    plain.check(state)


@pytest.mark.ranks(1, 2, 3, 4)
@every_level
def test_tied_weights_and_a_scalar_clipped_at_half_the_norm(shard):
    torch.manual_seed(0)
    model = Routed(5, (3,))
    batch = {"tokens": torch.arange(7), "labels": torch.arange(7).flip(0)}
    rule, optimizer = sgd_pair()
    probe, plain = Plain(model, optimizer), Plain(model, optimizer)
    norm = probe.step(routed_loss(probe.model, batch, [0]))

    step = fs.train_step(routed_loss, clip_norm=norm / 2)
    state, metrics = step(fs.init(model, rule, shard=shard), fs.shard_batch(batch), [0])
    plain.step(routed_loss(plain.model, batch, [0]), norm / 2)

    plain.check(state)
    assert metrics.grad_norm == pytest.approx(norm, rel=1e-5)
    assert "head.weight" not in state.trainable


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.linear = nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[:, 0]])
        return self.linear(self.norm(x))


@pytest.mark.ranks(1, 3)
@every_level
@both_engines
def test_buffers_advance_as_on_the_lowest_rank_with_data(shard, autodiff):
    model, reference = Stateful(), Stateful()
    state = fs.init(model, fs.optim.sgd(0.1), shard=shard)
    step = fs.train_step(mse, microbatches=2, autodiff=autodiff)
    for lowest in (0, fs.world_size() // 2, 0):
        batch = regression(seed=fs.rank() + state.step) if fs.rank() >= lowest else None
        for half in regression(seed=lowest + state.step)["x"].chunk(2):
            reference(half)
        state, _ = step(state, batch)
        assert_close(state.buffers, dict(reference.named_buffers()))
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


@pytest.mark.ranks(1, 3)
@every_level
def test_an_inf_on_one_rank_skips_on_all_and_a_run_of_them_names_the_leaves(shard):
    def loss(model, batch, poison):
        return mse(model, batch) + poison * model.linear.bias[-1]

    state = fs.init(Stateful(), ema=fs.EMA(0.5), shard=shard)
    step = fs.train_step(loss, clip_norm=1.0)
    poison = math.inf if fs.rank() == fs.world_size() - 1 else 0.0
    state, _ = step(state, regression(), 0.0)
    before = snapshot(state)

    state, metrics = step(state, regression(), poison)
    assert metrics.skipped
    assert state.step == 2
    assert_identical(snapshot(state), before)

    state, metrics = step(state, regression(), 0.0)
    assert not metrics.skipped
    before = snapshot(state)
    with pytest.raises(FloatingPointError, match=r"20 steps in a row, in linear\.bias\. "):
        for _ in range(50):
            state, _ = step(state, regression(), poison)
    assert state.step == 3 + 19
    assert_identical(snapshot(state), before)


@pytest.mark.ranks(1, 2)
@every_level
def test_steps_without_weight_are_skipped_until_the_20th_in_a_row_raises(shard):
    state = fs.init(Stateful(), ema=fs.EMA(0.5), shard=shard)
    before = snapshot(state)
    step = fs.train_step(lambda model, batch: fs.Weighted(mse(model, batch) * math.nan, 0))
    for batch in [None, *[None, regression(0), regression()] * 6]:
        state, metrics = step(state, batch)
        assert (metrics.skipped, metrics.weight) == (True, 0)
    with pytest.raises(ValueError, match="20 steps in a row have had nothing to train on"):
        step(state, fs.Microbatches(iter([])))
    assert_identical(snapshot(state), before)
    state, _ = fs.train_step(mse)(state, regression())
    assert step(state, None)[1].skipped


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("autodiff", ["auto", "autograd"])
@pytest.mark.parametrize("wrt", ["inputs", "weights"])
def test_gradient_penalties(shard, autodiff, wrt):
    def loss(model, batch):
        x = batch["x"].clone().requires_grad_() if wrt == "inputs" else batch["x"]
        out = model(x).square().mean()
        targets = [x] if wrt == "inputs" else list(model.parameters())
        grads = torch.autograd.grad(out, targets, create_graph=True)
        return out + sum(grad.square().sum() for grad in grads)

    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard=shard)
    step = fs.train_step(lambda m, batch: fs.Weighted(loss(m, batch), 1), autodiff=autodiff)
    for _ in range(2):
        state, _ = step(state, regression())
        plain.step(loss(plain.model, regression()))
    plain.check(state)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shard", ["optimizer", "grads"])
def test_a_refusal_of_torch_func_on_one_rank_moves_all_to_autograd_once(shard):
    calls, records = [], []

    def loss(model, batch):
        calls.append(None)
        if fs.rank() == fs.world_size() - 1 and len(calls) > 3:
            model(batch["x"]).detach().cpu().numpy()
        return mse(model, batch)

    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("funcshard").addHandler(handler)
    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard=shard, bucket_size=48)
    step, engines = fs.train_step(loss, microbatches=2), []
    for _ in range(3):
        state, metrics = step(state, fs.shard_batch(regression(12)))
        plain.step(mse(plain.model, regression(12)))
        engines.append(metrics.engine)
    logging.getLogger("funcshard").removeHandler(handler)

    plain.check(state)
    assert engines == ["func", "autograd", "autograd"]
    assert len(calls) == 8
    assert len(records) == (fs.rank() == 0)


def test_an_error_of_the_users_own_does_not_change_the_engine():
    step = fs.train_step(mse)
    state = fs.init(mlp())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(state, regression(inputs=5))
    assert step(state, regression())[1].engine == "func"


def test_running_out_of_memory_is_not_retried():
    calls = []

    def loss(model, batch):
        calls.append(None)
        return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="allocate"):
        fs.train_step(loss)(fs.init(mlp()), regression())
    assert len(calls) == 1


@pytest.mark.ranks(2)
@both_engines
@pytest.mark.parametrize("spare", [False, True])
def test_gradients_do_not_pile_up_even_if_every_bucket_has_an_unused_leaf(autodiff, spare):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(40)))
    for layer in model if spare else ():
        layer.spare = nn.Parameter(torch.zeros(32))
    seen, alive = [], []

    def watch(grad):
        seen.append(weakref.ref(grad.untyped_storage()))
        alive.append(sum(ref() is not None for ref in seen))

    def loss(model, x):
        for layer in model:
            weight = layer.weight * 1
            weight.grad_fn.register_hook(lambda grads, _: watch(grads[0]))
            x = x @ weight
        return x.sum()

    state = fs.init(model, bucket_size=2 * (256 + 32))
    fs.train_step(loss, autodiff=autodiff)(state, torch.ones(1, 16))
    assert len(alive) == 40
    # Four buckets: two waiting, one filling and one posted. A side stream may be four behind.
    assert 1 < max(alive) <= (16 if ON_GPU else 8)


@pytest.mark.ranks(2)
def test_random_draws_depend_on_seed_step_rank_and_microbatch_alone():
    def draws(seed, outside):
        found = []

        @fs.train_step(microbatches=2)
        def step(model, batch):
            found.append(torch.rand(()).item())
            return mse(model, batch)

        state = fs.init(mlp(), seed=seed)
        torch.manual_seed(outside)
        before = torch.get_rng_state()
        for _ in range(2):
            state, _ = step(state, regression())
        assert torch.equal(torch.get_rng_state(), before)
        return found

    mine = draws(seed=0, outside=1)
    assert draws(seed=0, outside=2) == mine
    everyone = [None, None]
    torch.distributed.all_gather_object(everyone, mine + draws(seed=1, outside=1))
    assert len({*everyone[0], *everyone[1]}) == 16


@pytest.mark.ranks(3)
def test_metrics_are_equal_on_all_ranks_whatever_each_reports():
    @fs.train_step
    def step(model, batch):
        aux = {"rank": fs.rank(), "pair": (1.0, torch.tensor(2))}
        return mse(model, batch), aux | ({"rare": {"x": 5.0}} if fs.rank() == 2 else {})

    _, metrics = step(fs.init(mlp()), regression(rows=[0, 1, 3][fs.rank()]))
    assert metrics.aux == {"rank": (1 * 1 + 3 * 2) / 4, "pair": (1.0, 2.0), "rare": {"x": 5.0}}
    everyone = [None] * 3
    torch.distributed.all_gather_object(everyone, metrics)
    assert everyone == [metrics] * 3


@pytest.mark.ranks(1, 3)
@every_level
def test_float64_empty_and_channels_last_leaves(shard):
    torch.manual_seed(0)
    model = nn.Conv2d(2, 5, 2).double().to(memory_format=torch.channels_last)
    model.nothing = nn.Parameter(torch.zeros(0, 3))
    x = torch.randn(4, 2, 3, 3, dtype=torch.float64)

    def loss(model, x):
        return model(x).square().mean() + model.nothing.sum()

    rule, optimizer = adamw_pair()
    plain, state = (
        Plain(model, optimizer, ema=0.9),
        fs.init(model, rule, shard=shard, ema=fs.EMA(0.9)),
    )
    for _ in range(2):
        state, _ = fs.train_step(loss)(state, fs.shard_batch(x))
        plain.step(loss(plain.model, x))
    plain.check(state, rtol=1e-12, atol=1e-13)


@pytest.mark.ranks(1, 2)
@every_level
def test_bound_weights_pass_for_parameters(shard):
    def loss(model, batch):
        assert all(isinstance(param, nn.Parameter) for param in model.parameters())
        return model.get_parameter("0.bias").sum() + model.get_parameter("2.bias").sum()

    _, metrics = fs.train_step(loss)(fs.init(mlp(), trainable="0.*", shard=shard), regression())
    assert metrics.grad_norm == pytest.approx(10**0.5)


class Growing(nn.Module):
    """Grows a table on demand, and keeps its length in a plain attribute."""

    def __init__(self):
        super().__init__()
        self.weight, self.length = nn.Parameter(torch.ones(1)), 1
        self.register_buffer("table", torch.zeros(1))

    def forward(self, length):
        if length > self.length:
            self.table, self.length = torch.arange(float(length)), length
        assert len(self.table) == self.length
        return self.weight.sum() * self.table[length - 1]


@pytest.mark.ranks(1, 2)
def test_an_attribute_that_tracks_a_replaced_buffer_goes_wherever_the_buffer_goes():
    def loss(model, batch, length, factor=1.0):
        return model(length) * factor

    model = Growing()
    state, step = fs.init(model), fs.train_step(loss)
    with fs.bind(state) as bound:
        bound(9)
    fs.eval_step(loss)(state, {}, 8)
    state, _ = step(state, {}, 7, math.inf)
    state, _ = step(state, {}, 3 + 3 * fs.rank())
    assert len(state.buffers["table"]) == 3
    step(state.clone(), {}, 2)
    (_, buffers), grads = fs.value_and_grad(loss)(state, {}, 5)
    state, _ = fs.apply_gradients(state, grads, buffers=buffers)
    state, _ = step(state, {}, 4)
    assert (len(state.buffers["table"]), model.length) == (5, 5)


@pytest.mark.ranks(1, 2)
def test_torchs_seed_on_rank_0_controls_the_draws():
    def draw(first, others, **options):
        model = mlp()
        torch.manual_seed(others if fs.rank() else first)
        return fs.eval_step(lambda *_: torch.rand(()))(fs.init(model, **options), regression()).loss

    assert draw(1, 1) == draw(1, 5) == draw(2, 2, seed=1) != draw(2, 2)
