"""Mixed precision, against plain autocast and `GradScaler`."""

import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.device import DEVICE, assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot

every_level = pytest.mark.parametrize("shard", LEVELS)


def dtypes_in_forward(state):
    with fs.bind(state) as model:
        return {name: t.dtype for name, t in [*model.named_parameters(), *model.named_buffers()]}


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("transport", ["peer", "collective"])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_it_equals_plain_autocast_on_the_same_split(shard, transport, name, dtype):
    rule, optimizer = sgd_pair()
    plain = Plain(on_device(mlp()), optimizer, ema=0.5)
    precision = fs.Precision(dtype, loss_scale=256 if name == "fp16" else None)
    options = {"shard": shard, "transport": transport, "precision": precision, "ema": fs.EMA(0.5)}
    state = fs.init(mlp(), rule, **options)
    for seed in range(3):
        parts = [regression(4, 10 * seed + rank) for rank in range(fs.world_size())]
        state, metrics = fs.train_step(mse)(state, parts[fs.rank()])
        losses = [
            torch.autocast(DEVICE, dtype)(mse)(plain.model, on_device(part)) for part in parts
        ]
        plain.step(sum(losses) / len(parts))
        assert not metrics.skipped
    plain.check(state, atol=1e-4 if name == "bf16" else 5e-4)
    assert dtypes_in_forward(state)["0.weight"] == dtype


@pytest.mark.ranks(1, 2)
@every_level
def test_gradients_are_summed_in_fp32(shard):
    def loss(model, x):
        return model(x).mean()

    state = fs.init(nn.Linear(1, 1, bias=False), shard=shard, precision="bf16")
    x = torch.tensor([[256.0]] + [[1.0]] * 256)  # In bf16, 256 + 1 is 256.
    _, grads = fs.value_and_grad(loss, microbatches=257)(state, x)
    assert fs.gather(grads)["weight"].item() == pytest.approx(512 / 257, rel=2**-8)


@pytest.mark.ranks(1, 2)
def test_the_loss_scale_follows_gradscaler():
    precision = fs.Precision(torch.float16, loss_scale=2.0**40, growth_interval=2)
    state, model = fs.init(mlp(), fs.optim.sgd(0.05), precision=precision), on_device(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**40, growth_interval=2)
    step, skips = fs.train_step(mse), 0
    for _ in range(35):
        state, metrics = step(state, regression())
        assert metrics.loss_scale == scaler.get_scale()
        skips += metrics.skipped
        optimizer.zero_grad()
        scaler.scale(
            torch.autocast(DEVICE, torch.float16)(mse)(model, on_device(regression()))
        ).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 20 < skips < 32
    assert_close(fs.gather(state.trainable), dict(model.named_parameters()))


@pytest.mark.ranks(1, 2)
@every_level
def test_a_large_token_count_does_not_overflow_fp16(shard):
    state = fs.init(mlp(), shard=shard, precision="fp16")
    step = fs.train_step(lambda model, batch: fs.Weighted(mse(model, batch) / 8, 1e6))
    assert not step(state, regression())[1].skipped


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.gate, self.expert = nn.Linear(6, 8), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.stem(x)
        with torch.autocast(x.device.type, enabled=False):
            scores = self.gate(hidden.float())
        return scores.softmax(-1) * self.expert(hidden)


class Decorated(Routed):
    def forward(self, x):
        hidden = self.stem(x)
        return self.route(hidden).softmax(-1) * self.expert(hidden)

    @torch.autocast(DEVICE, enabled=False)
    def route(self, hidden):
        return self.scores(hidden.float())

    def scores(self, hidden):
        return hidden @ self.gate.weight.T + self.gate.bias


class LinearInFp32(nn.Linear):
    def forward(self, x):
        with torch.amp.autocast(device_type=x.device.type, enabled=False):
            return super().forward(x.float())


class Subclassed(Routed):
    def __init__(self):
        super().__init__()
        self.gate = LinearInFp32(8, 3)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            hidden = self.stem(x)
            return self.gate(hidden).softmax(-1) * self.expert(hidden)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("make", [Routed, Decorated, Subclassed])
def test_a_layer_that_turns_autocast_off_has_fp32_weights_as_in_plain_amp(make, shard):
    rule, optimizer = sgd_pair()
    plain = Plain(on_device(make()), optimizer)
    state = fs.init(make(), rule, shard=shard, precision="bf16")
    batch = on_device(regression())
    for _ in range(2):
        state, _ = fs.train_step(mse)(state, batch)
        plain.step(torch.autocast(DEVICE, torch.bfloat16)(mse)(plain.model, batch))
    plain.check(state)
    in_16_bits = {name for name, dtype in dtypes_in_forward(state).items() if dtype.itemsize == 2}
    assert in_16_bits == {"stem.weight", "expert.weight"}


@pytest.mark.parametrize("make_step", [fs.train_step, fs.eval_step])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loss_that_turns_autocast_off_is_told_which_leaf_to_keep(make_step, dtype):
    def loss(model, batch):
        hidden = model.stem(batch["x"])
        with torch.autocast(DEVICE, enabled=False):
            return model.expert(hidden.float()).mean()

    with pytest.raises(RuntimeError, match=r"keep_fp32='expert\.weight'"):
        make_step(loss)(fs.init(Routed(), precision=fs.Precision(dtype)), regression())
    precision = fs.Precision(dtype, keep_fp32="expert.weight")
    make_step(loss)(fs.init(Routed(), precision=precision), regression())


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Linear(6, 3).bfloat16().requires_grad_(False)
        self.codes = nn.Parameter(
            torch.randint(256, (3, 6), dtype=torch.uint8), requires_grad=False
        )
        self.scales = nn.Parameter(torch.rand(3, 1) / 256, requires_grad=False)
        self.adapter = nn.Linear(6, 3, bias=False)
        self.register_buffer("rotary", torch.rand(3))

    def forward(self, x):
        quantised = x @ (self.codes * self.scales).T
        return (self.base(x.bfloat16()) + quantised + self.adapter(x)) * self.rotary


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_leaves_and_buffers_keep_their_dtype_and_bits(shard, precision):
    reference = on_device(Adapted())

    def loss(model, batch):
        for name in ("base.weight", "codes", "scales", "rotary"):
            found, expected = model.state_dict()[name], reference.state_dict()[name]
            assert found.dtype == expected.dtype
            assert torch.equal(found, expected)
        return mse(model, batch)

    rule, optimizer = sgd_pair()
    plain = Plain(reference, optimizer)
    state = fs.init(Adapted(), rule, shard=shard, precision=precision)
    for _ in range(2):
        state, _ = fs.train_step(loss)(state, regression())
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
            expected = mse(plain.model, on_device(regression()))
        plain.step(expected)
    plain.check(state)
    assert state.frozen["base.weight"].dtype == torch.bfloat16


def test_chosen_leaves_stay_fp32_and_frozen_ones_are_cast_on_request():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)), nn.LayerNorm((2, 4)))
    model.register_buffer("table", torch.ones(2))
    model.register_buffer("count", torch.tensor(1))
    low = torch.bfloat16
    precision = fs.Precision(low, keep_fp32=["1.*", "3.*"], frozen=low, buffers=low)
    state = fs.init(model, trainable=["0.*", "1.*", "4.*"], precision=precision)
    dtypes = dtypes_in_forward(state)
    assert {name for name in dtypes if dtypes[name] == low} == {"0.weight", "2.weight", "table"}
    assert dtypes["count"] == torch.int64
    assert {leaf.dtype for leaf in state.trainable.values()} == {torch.float32}


@pytest.mark.ranks(1, 2)
@every_level
def test_16_bit_weights_get_fp32_masters_that_keep_small_updates(shard):
    model = nn.Linear(1, 2, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    state = fs.init(model, fs.optim.sgd(2.0**-12), shard=shard, ema=fs.EMA(0.5))
    for _ in range(16):
        state, _ = fs.train_step(lambda m, x: m(x).sum(1).mean())(
            state, torch.ones(1, 1).bfloat16()
        )
    assert_identical(snapshot(state)["trainable"]["weight"], torch.full((2, 1), 1 - 2.0**-8))
    assert state.ema["weight"].dtype == torch.float32
    assert dtypes_in_forward(state) == {"weight": torch.bfloat16}


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_users_own_autocast(shard, where):
    autocast = torch.autocast(DEVICE, torch.bfloat16)
    rule, optimizer = sgd_pair()
    plain, state = Plain(on_device(mlp()), optimizer), fs.init(mlp(), rule, shard=shard)
    step = fs.train_step(autocast(mse)) if where == "inside" else autocast(fs.train_step(mse))
    for _ in range(3):
        state, _ = step(state, regression())
        plain.step(autocast(mse)(plain.model, on_device(regression())))
    plain.check(state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_an_lstm_lists_the_bound_weights_in_one_dtype_as_cudnn_needs(shard):
    def listed(model):
        assert {weight.dtype for weight in model._flat_weights} == {torch.float32}
        return list(map(id, model._flat_weights)) == list(map(id, model.parameters()))

    def loss(model, x):
        assert listed(model)
        return model.weight_hh_l0.sum()

    model = torch.nn.LSTM(256, 256)
    fs.train_step(loss)(fs.init(model, shard=shard, precision="bf16"), torch.ones(2, 256))
    assert listed(model)
