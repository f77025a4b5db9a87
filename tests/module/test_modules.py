"""What a module carries besides its tensors' values is honoured."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcshard as fs
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot
from tests.support.torchscript import needs_torchscript


def train_both(build, loss_fn=mse, steps=3, step_options=None, **options):
    """`build` is called for each, since `deepcopy` drops the hooks of parameters."""
    rule, optimizer = sgd_pair()
    plain, model, batch = Plain(build(), optimizer, copied=False), build(), regression()
    state, step = fs.init(model, rule, **options), fs.train_step(loss_fn, **(step_options or {}))
    for _ in range(steps):
        state, metrics = step(state, fs.shard_batch(batch))
        norm = plain.step(loss_fn(plain.model, batch), (step_options or {}).get("clip_norm"))
        assert metrics.grad_norm == pytest.approx(norm, rel=1e-4)
    plain.check(state)
    return state, model, plain


def hooked():
    model = mlp()
    first, last = model[0].weight, model[2].weight
    first.register_hook(lambda grad: grad * (torch.arange(len(grad)).to(grad) % 2)[:, None])
    first.register_hook(lambda grad: grad / grad.norm() + 0.1 * first)
    first.register_hook(lambda grad: grad * 100).remove()
    last.register_hook(lambda grad: grad.clamp(-0.05, 0.05) * model[0].weight.abs().max())
    model[2].bias.register_post_accumulate_grad_hook(
        lambda p: p.grad.mul_(p.sign()) is None or None
    )
    model.unused = nn.Parameter(torch.ones(2))
    model.unused.register_hook(lambda grad: 1 / 0)
    return model


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("microbatches", [1, 2])
def test_gradient_hooks_see_the_gradient_of_the_whole_batch(shard, microbatches):
    options = {"microbatches": microbatches, "clip_norm": 0.5}
    state, model, plain = train_both(hooked, step_options=options, shard=shard)
    assert all(p.grad is None for p in model.parameters())

    _, grads = fs.value_and_grad(mse)(state, fs.shard_batch(regression()))
    plain.step(mse(plain.model, regression()))
    assert_close(fs.gather(grads), {name: plain.params[name].grad for name in grads})


def test_hooks_may_come_late_and_outlive_the_modules_own_weights():
    model, seen = mlp(), []
    model[0].bias.register_hook(torch.zeros_like)
    state, step = fs.init(model, fs.optim.sgd(0.1), precision="fp16"), fs.train_step(mse)
    model.to("meta")
    handle = model[2].bias.register_hook(seen.append)
    while step_skipped := (metrics := step(state.latest(), regression())[1]).skipped:
        seen.clear()
    handle.remove()
    state, _ = step(state.latest(), regression())
    assert not step_skipped and metrics.loss_scale > 1
    assert_identical(state.trainable["0.bias"], mlp()[0].bias)
    reference = mlp()
    mse(reference, regression()).backward()
    assert_close(seen, [reference[2].bias.grad], rtol=0.01, atol=1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("hook", "ranks", "message"),
    [
        (lambda p: None, [0], r"different gradient hooks on 0\.bias"),
        (lambda p: p.data.add_(fs.rank()), [0, 1], "different values"),
        (lambda p: setattr(p, "grad", None), [0, 1], "must leave a gradient"),
    ],
)
def test_hooks_that_cannot_be_honoured_are_refused(hook, ranks, message):
    model = mlp()
    if fs.rank() in ranks:
        model[0].bias.register_post_accumulate_grad_hook(hook)
    state = fs.init(model)
    before = snapshot(state)
    with pytest.raises(ValueError, match=message):
        fs.train_step(mse)(state, regression())
    assert_identical(snapshot(state), before)
    assert_identical(model.state_dict(), mlp().state_dict())


def test_a_hook_that_is_registered_in_forward_is_refused():
    def loss_fn(model, batch):
        model[0].weight.register_hook(torch.zeros_like)
        return mse(model, batch)

    with pytest.raises(ValueError, match=r"gradient hooks on 0\.weight.*between steps"):
        fs.train_step(loss_fn)(fs.init(mlp()), regression())


def test_thawing_in_forward_what_the_optimizer_would_update_is_refused():
    def loss_fn(model, batch):
        return mse(model.requires_grad_(), batch)

    model = mlp()
    model[0].requires_grad_(False)
    state = fs.init(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match=r"requires_grad on 0\.bias, 0\.weight"):
        fs.train_step(loss_fn, autodiff="autograd")(state, regression())


class Merging(nn.Linear):
    """Merges its adapter in eval mode, as loralib does."""

    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.weight.requires_grad = False
        self.down, self.up = (nn.Parameter(torch.randn(n)) for n in (features, outputs))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.up.outer(self.down)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else (x @ self.down)[:, None] * self.up)


class Caching(nn.Linear):
    """Keeps what it computes from its weights while in eval mode, as LeViT does."""

    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cache is None:
            self.cache = self.weight.tanh()
        return F.linear(x, self.weight.tanh() if self.training else self.cache, self.bias)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("layer", [Merging, Caching])
def test_a_module_may_override_train(shard, layer):
    model, batch, (rule, optimizer) = mlp(), regression(), sgd_pair()
    model[0] = layer(model[0].in_features, model[0].out_features)
    model[2].eval()
    plain, state = (
        Plain(model, optimizer, ema=0.5),
        fs.init(model, rule, shard=shard, ema=fs.EMA(0.5)),
    )
    for _ in range(2):
        state, _ = fs.train_step(mse)(state, fs.shard_batch(batch))
        plain.step(mse(plain.model, batch))
        for weights, values in (("params", {}), ("ema", plain.ema)):
            reference = copy.deepcopy(plain.model)
            reference.load_state_dict(values, strict=False)
            expected = pytest.approx(mse(reference.eval(), batch).item(), rel=1e-5)
            assert fs.eval_step(mse, weights=weights, microbatches=2)(state, batch).loss == expected
            with fs.bind(state, weights=weights) as bound:
                assert mse(bound, on_device(batch)).item() == expected
    plain.check(state)
    assert [module.training for module in model] == [True, True, False, True, True]


@pytest.mark.parametrize("engine", ["func", "autograd"])
def test_spectral_norm_keeps_a_view_that_each_forward_replaces(engine):
    def build():
        model = mlp()
        nn.utils.spectral_norm(model[2])
        return model

    train_both(build, step_options={"autodiff": engine})


def test_parameters_on_the_same_memory_are_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    model[1].weight.data = model[0].weight.data.t()
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight.*same memory"):
        fs.init(model)
    state = fs.init(model, trainable="*.bias")
    with pytest.raises(ValueError, match="same memory"):
        fs.set_trainable(state, "0.*")

    fused = torch.randn(4, 8)
    model[0].weight.data, model[1].weight.data = fused[:, :4], fused[:, 4:]
    assert_identical(fs.init(copy.deepcopy(model)).trainable["0.weight"], fused[:, :4])
    model.register_buffer("row", fused[2])
    with pytest.raises(ValueError, match=r"0\.weight and row"):
        fs.init(model)


def test_a_layer_that_is_added_after_init_is_refused_if_it_would_train(caplog):
    model, step = mlp(), fs.train_step(mse)
    state, _ = step(fs.init(model), regression())
    model[1].add_module("extra", nn.Linear(1, 1))
    for _ in range(2):
        with pytest.raises(ValueError, match="would not train"):
            step(state, regression())
    model[1].requires_grad_(False)
    for _ in range(2):
        state, _ = step(state, regression())
    assert len(caplog.records) == 1
    assert "1.extra.weight, 1.extra.bias were added" in caplog.text
    assert "fs.init again" in caplog.text


def test_a_class_that_is_defined_again_is_reported(caplog, monkeypatch):
    state = fs.init(Caching(2, 2))
    monkeypatch.setattr(sys.modules[__name__], "Caching", type("Caching", (nn.Linear,), {}))
    with fs.bind(state):
        assert "the class Caching was defined again" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(2, copy.deepcopy(model[2])),
        lambda model: nn.utils.parametrizations.weight_norm(model[2]),
        lambda model: setattr(model[2], "weight", nn.Parameter(torch.ones(1, 1))),
    ],
)
def test_a_layer_that_is_replaced_after_init_is_refused(change):
    state = fs.init(model := mlp())
    change(model)
    for call in (fs.train_step, fs.eval_step):
        with pytest.raises(ValueError, match=r"2\.weight.*fs\.init again"):
            call(mse)(state, regression())


def test_changes_that_a_state_follows_are_not_reported(caplog):
    model, reference, step = mlp(), mlp(), fs.train_step(mse)
    state = fs.init(model)
    model[1] = reference[1] = nn.Sigmoid()
    model[2] = nn.Sequential(model[2])
    model.to("meta")
    assert step(state, regression())[1].loss == pytest.approx(mse(reference, regression()).item())
    assert not caplog.text


class Scaled(nn.Parameter):
    def scaled(self):
        self.uses += 1
        return self * self.scale * self.uses


class ScaledLinear(nn.Linear):
    def forward(self, x):
        assert type(self.weight).__name__ == "Scaled" and isinstance(self.bias, Scaled)
        return F.linear(x, self.weight.scaled(), self.bias.scaled())


def with_subclass():
    model = mlp()
    model[0] = layer = ScaledLinear(model[0].in_features, model[0].out_features)
    layer.weight, layer.bias = Scaled(layer.weight.data), Scaled(layer.bias.data, False)
    vars(layer.weight).update(scale=0.5, uses=0)
    vars(layer.bias).update(scale=2.0, uses=0)
    return model


def with_script():
    model = mlp()
    model[0] = torch.jit.script(
        nn.Sequential(model[0], nn.BatchNorm1d(model[0].out_features).eval())
    )
    model[2] = torch.jit.trace(model[2], torch.ones(1, model[2].in_features))
    return model


class Graph(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("adjacency", torch.eye(size).roll(1, 0).to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.adjacency, x.t()).t()


def with_sparse():
    model = mlp()
    model[1] = Graph(model[0].out_features)
    return model


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize(
    "build", [with_subclass, pytest.param(with_script, marks=needs_torchscript), with_sparse]
)
def test_unusual_members(shard, build, tmp_path):
    state, _, plain = train_both(build, shard=shard)
    fs.save(state, tmp_path)
    assert_identical(snapshot(fs.load(tmp_path, like=state)), snapshot(state))
    if build is not with_subclass:
        expected = mse(plain.model.eval(), regression()).item()
        assert fs.eval_step(mse)(state, regression()).loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("shard", "engine"), [("grads", "func"), ("grads", "autograd"), ("params", "auto")]
)
def test_forward_may_switch_requires_grad(shard, engine):
    def build():
        model = mlp()
        model.calls = 0
        return model

    def loss_fn(model, batch):
        model.calls += 1
        if model.calls in (2, 4):
            model[0].weight.requires_grad = model.calls == 4
        return mse(model, batch)

    train_both(build, loss_fn, 5, {"autodiff": engine}, shard=shard, bucket_size=8)


class Late(nn.Module):
    """Fills one buffer that is `None`, registers another, and empties a third now and then."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", None)
        self.register_buffer("odd", None)
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.register_buffer("shift", x.new_full(x.shape[1:], 0.5))
            self.count, self.ready = x.new_zeros(()), True
        self.count += 1
        self.odd = self.count * 2 if self.odd is None else None
        return x * self.count + self.shift.mul_(0.9)


def with_late():
    model = mlp()
    model[1] = Late()
    return model


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
def test_buffers_that_forward_fills_belong_to_the_state(shard):
    for steps in (2, 3):
        state, model, plain = train_both(with_late, steps=steps, shard=shard)
        assert_close(state.clone().buffers, dict(plain.model.named_buffers()))
        assert model[1].ready and model[1].count == steps
    (_, buffers), grads = fs.value_and_grad(mse)(state, regression())
    state, _ = fs.apply_gradients(state, grads, buffers=buffers)
    plain.step(mse(plain.model, regression()))
    plain.check(state, buffers=True)


def test_a_state_from_before_a_buffer_was_filled_does_not_see_it():
    old, step = fs.init(with_late()), fs.train_step(mse, donate=False)
    first, second = (step(old, regression())[0] for _ in range(2))
    assert_identical(snapshot(second), snapshot(first))
    with fs.bind(old) as model:
        assert not list(model.buffers())
    assert dict(model.named_buffers()).keys() == first.buffers.keys()
