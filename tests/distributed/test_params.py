"""`shard="params"`: whatever ranks do with sharded weights, they get plain PyTorch's result."""

import contextlib
import ctypes

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from torch import nn

import funcshard as fs
from funcshard.module import lazy
from tests.support.architectures import CHECKPOINTED, TEXT, build
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, adamw_pair, assert_identical, sgd_pair


@pytest.fixture(params=["peer", "collective"])
def options(request):
    """Buckets so small that every block is a unit of its own."""
    return {"shard": "params", "transport": request.param, "bucket_size": 64}


def train(model, loss, batches, options, steps=2):
    """Rank `i` gets `batches[i]`, which all have as many rows."""
    rule, optimizer = sgd_pair()
    plain, state = Plain(model, optimizer), fs.init(model, rule, **options)
    for _ in range(steps):
        state, metrics = fs.train_step(loss)(state, batches[fs.rank()])
        norm = plain.step(sum(loss(plain.model, batch) for batch in batches) / len(batches))
        assert metrics.grad_norm == pytest.approx(norm, rel=1e-4)
        assert metrics.unused == plain.unused
    plain.check(state)
    return state, plain


def per_rank():
    return [regression(4, seed=rank, outputs=6) for rank in range(fs.world_size())]


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(256, (7, 6), dtype=torch.uint8), False)
        self.scales = nn.Parameter(torch.rand(7, 1) / 200, False)
        self.norm = nn.Parameter(torch.randn(6, dtype=torch.bfloat16), False)
        self.down, self.up = nn.Linear(6, 2), nn.Linear(2, 6)

    def forward(self, x):
        return (x * self.norm @ (self.codes * self.scales).T)[:, 1:] + self.up(self.down(x))


@pytest.mark.ranks(3)
def test_one_unit_holds_bytes_scales_a_bf16_norm_and_adapters(options):
    torch.manual_seed(0)
    model = nn.Sequential(Quantised(), Quantised())
    state, plain = train(model, mse, per_rank(), options | {"units": Quantised})
    with fs.bind(state) as bound:
        arrived = {name: bound.get_parameter(name).clone() for name in state.frozen}
    assert_identical(arrived, {name: plain.model.get_parameter(name) for name in arrived})


@pytest.mark.ranks(2)
def test_a_rank_without_an_image_skips_the_vision_tower(options):
    model, draw, loss = build("llava")
    with_image, text = draw(), draw()
    del text["pixel_values"]
    train(model, loss, [text, with_image], options)


@pytest.mark.ranks(2)
def test_generate_stops_early_on_one_rank_or_runs_on_one_alone(options):
    def loss(model, ids):
        return model(ids, labels=ids).loss

    def sample(model, length):
        limits = {"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
        return model.generate(batches[fs.rank()], do_sample=False, **limits)

    torch.manual_seed(0)
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, initializer_range=0.3))
    batches = torch.randint(3, 20, (2, 2, 4)).unbind()
    state, plain = train(model, loss, batches, options, steps=1)
    for lengths, mode in [((2, 9), contextlib.nullcontext), ((0, 3), torch.inference_mode)]:
        with fs.bind(state) as bound, mode():
            if length := lengths[fs.rank()]:
                assert_identical(sample(bound, length), sample(plain.model, length))
    state, _ = fs.train_step(loss)(state, batches[fs.rank()])
    plain.step(loss(plain.model, torch.cat(batches)))
    plain.check(state)


class Leaky(nn.Linear):
    def forward(self, x):
        self.penalty = self.weight.square().mean() * x.square().mean()
        return super().forward(x).tanh(), self.bias


class Nosy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Leaky(6, 6) for _ in range(5))

    def forward(self, x):
        for index in (0, 1, 0, 2, 3):
            x, bias = self.blocks[index](x)
            x = x * bias
        return x @ self.blocks[4].weight[:, :3].repeat(1, 2) + self.blocks[0].bias


@pytest.mark.ranks(2)
@pytest.mark.parametrize("remat", [False, True])
def test_blocks_repeat_return_a_parameter_keep_a_loss_or_are_read_without_a_call(options, remat):
    def loss(model, batch):
        return mse(model, batch) + sum(block.penalty for block in model.blocks[:4])

    train(Nosy(), loss, per_rank(), options | {"remat": remat})


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 12)
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(12))

    def forward(self, x):
        gates, choices = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for expert in choices.unique().tolist():
            rows = choices == expert
            out[rows] = self.experts[expert](x[rows]) * gates[rows, None]
        return x + out


@pytest.mark.ranks(3)
def test_each_rank_routes_to_its_own_experts(options):
    torch.manual_seed(0)
    model, batches = nn.Sequential(Experts(), Experts()), per_rank()
    chosen = {frozenset(model[0].router(batch["x"]).argmax(-1).tolist()) for batch in batches}
    assert len(chosen) == 3
    _, plain = train(model, mse, batches, options, steps=3)
    assert plain.unused


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [name for name in CHECKPOINTED if "unet" not in name])
def test_checkpointing_gathers_again_through_collectives(name):
    model, draw, loss = build(name)
    options = {"shard": "params", "transport": "collective", "bucket_size": 64}
    train(model, loss, [draw(), draw()], options)


@pytest.mark.ranks(2)
def test_a_gradient_penalty_through_a_second_sharded_state(options):
    def loss(model, batch, critic):
        out = model(batch["x"])
        (slope,) = torch.autograd.grad(critic(out).sum(), out, create_graph=True)
        return slope.square().mean()

    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, **options)
    critic = fs.init(mlp(1, (3, 9, 9, 1)), **options)
    for batch in (regression(), regression(1)):  # In the second step, rank 1 has no data.
        state, _ = fs.train_step(loss)(state, fs.shard_batch(batch), critic)
        plain.step(loss(plain.model, batch, mlp(1, (3, 9, 9, 1))))
    plain.check(state)


@pytest.mark.ranks(3)
def test_set_trainable_and_the_ema_work_on_sharded_weights(options):
    rule, optimizer = adamw_pair()
    state = fs.init(mlp(), rule, trainable="4.*", ema=fs.EMA(0.5), **options)
    state = fs.set_trainable(state, ["0.*", "2.bias"])
    plain = Plain(mlp(), optimizer, trainable=list(state.trainable), ema=0.5)
    state, _ = fs.train_step(mse)(state, fs.shard_batch(regression()))
    plain.step(mse(plain.model, regression()))
    plain.check(state)
    x = regression()["x"]
    with fs.bind(state, weights="ema") as model:
        assert_close(model(on_device(x)), torch.func.functional_call(plain.model, plain.ema, x))


@pytest.mark.ranks(2)
def test_weights_take_no_uneven_write_and_end_with_their_block(options):
    def loss(model, batch):
        if fs.rank():
            model[0].weight.data.mul_(2)
        return mse(model, batch)

    state = fs.init(mlp(), **options)
    with pytest.raises(ValueError, match=r"wrote to 0\.weight.*not all of them"):
        fs.train_step(loss)(state, regression())
    clipped = fs.init(nn.Embedding(4, 4, max_norm=0.1), **options)
    with pytest.raises(ValueError, match=r"wrote to weight.*different values"):
        fs.train_step(lambda m, ids: m(ids).sum())(clipped, fs.shard_batch(torch.arange(4)))
    with fs.bind(state) as model:
        lazy, kept = model[0].weight, model[0].weight.clone()
    assert_identical(kept, mlp()[0].weight)
    with pytest.raises(RuntimeError, match=r"0\.weight was used after.*clone"):
        lazy.sum()


@pytest.mark.cpu("the host reads the addresses")
@pytest.mark.ranks(2)
def test_raw_addresses_last_until_their_forward_returns():
    class Grouped(nn.ModuleList):
        def forward(self):
            addresses = [layer.weight.data_ptr() for layer in self]
            return [ctypes.c_float.from_address(address).value for address in addresses]

    torch.manual_seed(0)
    model = Grouped(nn.Linear(256, 256) for _ in range(12))
    expected = model()
    with fs.bind(fs.init(model, shard="params")):
        assert model() == model() == expected
        assert [len(held) for held in lazy.addressed.values()] == [12]
    assert not lazy.addressed


@pytest.mark.ranks(1, 2)
def test_a_weight_that_is_viewed_as_complex(options):
    def loss(model, batch):
        return (torch.view_as_complex(model["w"]) * (model["a"] * 1j)).real.sum()

    model = nn.ParameterDict({"w": torch.tensor([[1.0, 2], [3, 4]]), "a": torch.ones(2)})
    train(model, loss, per_rank(), options)


@pytest.mark.ranks(2)
def test_a_weight_is_sliced_in_inference_mode(options):
    with fs.bind(fs.init(mlp(), **options)) as model, torch.inference_mode():
        assert_identical(model[0].weight[:2].T.contiguous(), mlp()[0].weight[:2].T)


@pytest.mark.ranks(2)
def test_what_a_lazy_weight_cannot_do_is_explained(tmp_path):
    with fs.bind(fs.init(nn.Linear(4, 4), shard="params")) as model:
        with pytest.raises(ValueError, match="trailing underscore"):
            model.bias.double().unsqueeze_(1)
        with pytest.raises(RuntimeError, match=r"fs\.export"):
            save_file(model.state_dict(), tmp_path / "model.safetensors")
