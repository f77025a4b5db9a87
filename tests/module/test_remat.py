"""`remat=`: a block's second run must see what its first saw, and leave no trace."""

import random
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.architectures import build
from tests.support.device import ON_GPU
from tests.support.models import mse, regression
from tests.support.plain import Plain, assert_identical, sgd_pair, snapshot


def stack(make_block):
    torch.manual_seed(0)
    return nn.Sequential(*(make_block() for _ in range(3)), nn.Linear(6, 3))


def matches_plain(model, loss, batch, **options):
    rule, optimizer = sgd_pair()
    plain, state = Plain(model, optimizer), fs.init(model, rule, **{"remat": True} | options)
    for _ in range(2):
        state, _ = fs.train_step(loss)(state, batch)
        plain.step(loss(plain.model, batch))
    plain.check(state, buffers=True)
    return plain


def penalised(model, batch):
    x = batch["x"].clone().requires_grad_()
    loss = mse(model, batch | {"x": x})
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def normalised():
    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    return nn.Sequential(linear, nn.BatchNorm1d(6), nn.Tanh())


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("loss", [mse, penalised])
def test_batch_norm_and_spectral_norm_advance_once(loss):
    matches_plain(stack(normalised), loss, regression(), shard="params", transport="collective")


@pytest.mark.ranks(2)
def test_dropout_draws_the_same_mask_again():
    def trained(remat):
        model = stack(lambda: nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Tanh()))
        state = fs.init(model, shard="params", remat=remat)
        return snapshot(fs.train_step(mse, microbatches=2)(state, regression())[0])

    assert_identical(trained(True), trained(False))


@pytest.mark.parametrize("remat", [False, True])
def test_activations_inside_a_block_are_dropped(remat):
    model = stack(lambda: nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)))
    inner, alive = [], []
    model[0][1].register_forward_hook(
        lambda *io: inner.append(weakref.ref(io[2].untyped_storage()))
    )

    def loss(model, batch):
        result = mse(model, batch)
        alive.append(inner[0]() is not None)
        return result

    fs.train_step(loss, autodiff="autograd")(fs.init(model, remat=remat), regression())
    assert (alive, len(inner)) == ([not remat], 1 + remat)
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize("name", ["llama", "t5", "whisper", "unet"])
def test_a_key_value_cache_is_not_filled_twice(name):
    model, draw, loss = build(name)
    cache = {} if name == "unet" else {"use_cache": True}
    matches_plain(model, lambda model, batch: loss(model, batch | cache), draw())


class Banked(nn.Linear):
    """Changes a list that it is given, and one of its own."""

    def __init__(self):
        super().__init__(6, 6)
        self.bank, self.calls = [], 0

    def forward(self, x, *, skips):
        self.calls += 1
        skips.append(x * self.calls)
        return super().forward(x * sum(skips) * self.bank.pop()).tanh()


def test_lists_and_attributes_are_rewound():
    def loss(model, batch):
        x, skips = batch["x"], []
        for block in model[:3]:
            block.bank += [0.5, 2.0]
            x = block(block(x, skips=skips), skips=skips) / 2
        return model[3](x).square().mean()

    model = stack(Banked)
    plain = matches_plain(model, loss, regression(), remat=Banked)
    assert (model[0].calls, model[0].bank) == (plain.model[0].calls, [])


def test_what_cannot_be_recomputed_is_refused():
    model = stack(lambda: nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(6, 6)))
    with pytest.raises(ValueError, match=r"Sequential writes in place.*inplace=True"):
        fs.train_step(mse)(fs.init(model, remat=True), regression())
    model, draw, loss = build("mamba")  # Its cache is a state that it overwrites.
    # On a GPU it first moves that there, so the old one stays.
    with nullcontext() if ON_GPU else pytest.raises(ValueError, match="use_cache=False"):
        matches_plain(model, loss, draw() | {"use_cache": True})
    matches_plain(build("mamba").model, loss, draw() | {"use_cache": False})
    with pytest.raises(ValueError, match="found no block"):
        fs.init(nn.Linear(2, 2), remat=True)
    with pytest.raises(ValueError, match=r"Use remat='model\.layers\.\*'"):
        fs.init(build("llama").model, remat="model.layers")


@pytest.mark.parametrize("kind", ["random", "numpy", "torch", "Random", "default_rng"])
def test_other_generators_draw_the_same_again(kind):
    class Noisy(nn.Linear):
        def __init__(self):
            super().__init__(6, 6)
            self.own = [
                torch.Generator().manual_seed(0),
                random.Random(0),
                np.random.default_rng(0),
            ]

        def forward(self, x):
            draws = {
                "random": random.random,
                "numpy": np.random.rand,
                "torch": lambda: torch.rand((), generator=self.own[0]),
                "Random": self.own[1].random,
                "default_rng": self.own[2].random,
            }
            return (super().forward(x) * draws[kind]()).tanh()

    def trained(remat):
        random.seed(0)
        np.random.seed(0)
        state = fs.init(stack(Noisy), sgd_pair()[0], remat=remat)
        step = fs.train_step(mse, microbatches=2, autodiff="autograd")
        return snapshot(step(state, regression())[0])

    assert_identical(trained(True), trained(False))


def test_a_block_that_overwrites_a_tensor_attribute_is_refused():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    model = stack(lambda: Counting(6, 6))
    for block in model:
        block.calls = torch.zeros(())
    with pytest.raises(ValueError, match="is not a buffer"):
        fs.train_step(mse)(fs.init(model, remat=True), regression())


@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", ["llama_checkpointed", "unet_checkpointed"])
def test_the_log_says_whether_a_models_own_switch_recomputes(name, training, shard, caplog):
    model, draw, loss = build(name)
    inner = next(m for path, m in model.named_modules() if path.endswith((".mlp", ".0.norm1")))
    calls, step = [], fs.train_step(loss)
    inner.register_forward_pre_hook(lambda *_: calls.append(None))
    state = fs.init(model.train(training), shard=shard)
    for _ in range(2):
        state, _ = step(state, draw())
    messages = [record.getMessage() for record in caplog.records if record.name == "funcshard"]
    if name == "llama_checkpointed" and not training:
        (message,) = messages
        assert len(calls) == 2 and "recomputes nothing. Call model.train()" in message
    else:
        assert len(calls) == 4 and all("checkpointing is on" in each for each in messages)


@pytest.mark.parametrize("trainable", ["first.*", "*"])
def test_a_part_in_eval_mode_is_reported_only_if_it_trains(trainable, caplog):
    (first, draw, loss), second = build("llama_checkpointed"), build("llama_checkpointed").model
    model = nn.ModuleDict({"first": first.train(), "second": second.eval()})
    step = fs.train_step(lambda model, batch: sum(loss(part, batch) for part in model.values()))
    step(fs.init(model, trainable=trainable), draw())
    assert ("switched on for second" in caplog.text) == (trainable == "*")
