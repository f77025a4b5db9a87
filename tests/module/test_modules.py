"""What a module carries besides its tensors' values is honoured."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcshard as fs
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot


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
    first.register_hook(lambda grad: grad * (torch.arange(len(grad)) % 2)[:, None])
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
    assert_identical(model.state_dict(), hooked().state_dict())
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())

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
        (lambda p: p.data.add_(p.grad), [0, 1], "in a gradient hook"),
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


def test_a_hook_that_is_registered_in_forward_is_reported(caplog):
    def loss_fn(model, batch):
        model[0].weight.register_hook(torch.zeros_like)
        return mse(model, batch)

    train_both(mlp, loss_fn)
    assert caplog.text.count("Register it before fs.init") == 1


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
                assert mse(bound, batch).item() == expected
    plain.check(state)
    assert [module.training for module in model] == [True, True, False, True, True]


class Aliased(nn.Linear):
    def __init__(self, keep, read):
        super().__init__(6, 3)
        self.kept, self.read = keep(self.weight), read

    def forward(self, x):
        return super().forward(x) + self.read(self.kept)


ALIASES = {
    "data": (lambda weight: weight.data, torch.sum),
    "a row": (lambda weight: weight.detach()[1], lambda row: row[0].item()),
    "a dict of views": (lambda weight: {"t": weight.data.t()}, lambda kept: kept["t"].mean()),
    "a list": (lambda weight: [weight], lambda kept: torch.stack(kept).detach().sum()),
    "a closure": (lambda weight: lambda: weight.data.sum(), lambda kept: kept()),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_of_a_weight_is_refused_once_that_weight_trains(shard, alias):
    torch.manual_seed(0)
    model, (rule, optimizer) = nn.Sequential(Aliased(*ALIASES[alias])), sgd_pair()
    state = fs.init(model, rule, trainable="0.bias", shard=shard)
    plain, step = Plain(model, optimizer, trainable=["0.bias"]), fs.train_step(mse)
    state, _ = step(state, fs.shard_batch(regression()))
    plain.step(mse(plain.model, regression()))
    plain.check(state)

    state = fs.set_trainable(state, "*")
    for call in (step, fs.eval_step(mse)):
        with pytest.raises(ValueError, match=r"own copy of 0\.weight"):
            call(state, regression())
    assert type(model[0].weight) is nn.Parameter


def test_a_view_in_an_attribute_is_refused_in_bind():
    model = Aliased(*ALIASES["data"])
    own = model.weight
    with fs.bind(fs.init(model)) as bound:
        assert torch.equal(own, bound.weight)
        with pytest.raises(ValueError, match="own copy of weight"):
            bound(torch.ones(6))


@pytest.mark.parametrize("engine", ["func", "autograd"])
def test_an_alias_may_be_asked_for_anything_but_its_values(engine):
    def read(kept):
        (weight,) = kept
        ones = torch.ones(weight.shape, dtype=weight.dtype).to(weight).view_as(weight)
        return (ones + torch.zeros_like(weight) + weight.new_ones(len(weight), 1)).sum()

    model = nn.Sequential(Aliased(lambda weight: [weight], read), nn.Linear(3, 3))
    nn.utils.spectral_norm(model[1])  # It keeps a view, which each forward replaces.
    rule, optimizer = sgd_pair()
    plain, state = Plain(model, optimizer), fs.init(model, rule)
    for _ in range(2):
        state, _ = fs.train_step(mse, autodiff=engine)(state, regression())
        plain.step(mse(plain.model, regression()))
    plain.check(state)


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
    assert_identical(fs.init(model).trainable["0.weight"], fused[:, :4])
    model.register_buffer("row", fused[2])
    with pytest.raises(ValueError, match=r"0\.weight and row"):
        fs.init(model)


CHANGES = {
    "extra.weight, extra.bias were added": lambda m: m[1].add_module("extra", nn.Linear(1, 1)),
    "0.weight, 0.bias had requires_grad changed": lambda m: m[0].requires_grad_(False),
    "2.bias were changed": lambda m: m.load_state_dict({"2.bias": m[2].bias + 1}, strict=False),
    "0.bias were changed": lambda m: setattr(m[0], "bias", nn.Parameter(m[0].bias + 1)),
    "rate were changed": lambda m: m.rate.fill_(2),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_after_init_is_reported_once(message, caplog):
    model, step = mlp(), fs.train_step(mse)
    model.register_buffer("rate", torch.ones(()))
    state, _ = step(fs.init(model), regression())
    CHANGES[message](model)
    for _ in range(2):
        state, _ = step(state, regression())
    assert len(caplog.records) == 1
    assert message.replace("extra", "1.extra") in caplog.text and "fs.init again" in caplog.text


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
@pytest.mark.parametrize("build", [with_subclass, with_script, with_sparse])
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
            self.register_buffer("shift", torch.full(x.shape[1:], 0.5))
            self.count, self.ready = torch.zeros(()), True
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
        assert not model[1].ready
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


class Banked(nn.Linear):
    def __init__(self, update):
        super().__init__(6, 3)
        self.register_buffer("bank", torch.tensor([0.0, torch.nan]))
        self.banks, self.update = {"all": [self.bank[:1]]}, update

    def forward(self, x):
        self.update(self)
        return super().forward(x) + self.banks["all"][0]


@pytest.mark.parametrize("engine", ["func", "autograd"])
@pytest.mark.parametrize(
    ("update", "stale"),
    [
        (lambda module: module.bank.add_(1), True),
        (lambda module: module.bank.data.add_(1), True),
        (lambda module: setattr(module, "bank", module.bank + 1), False),
        (lambda module: None, False),
    ],
)
def test_an_alias_of_a_buffer_is_reported_once_it_is_stale(update, stale, engine, caplog):
    state, step = fs.init(Banked(update)), fs.train_step(mse, autodiff=engine)
    for _ in range(2):
        state, _ = step(state, regression(4))
        fs.eval_step(mse)(state, regression(4))
        assert caplog.text.count("alias or view of bank") == len(caplog.records) == stale


def test_an_alias_of_a_constant_buffer_is_reported_if_the_state_has_other_values(caplog):
    state = fs.init(Banked(lambda module: None)).replace(buffers={"bank": torch.ones(2)})
    fs.eval_step(mse)(state, regression(4))
    assert "alias or view of bank" in caplog.text
