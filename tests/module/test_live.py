"""Between steps, a module and its torch optimizer behave as in plain PyTorch."""

import copy
import gc
import io
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import funcshard as fs
from funcshard.state.state import storage_of
from tests.support.capture import logged
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, assert_identical, snapshot
from tests.support.torchscript import needs_torchscript

every_level = pytest.mark.parametrize("shard", LEVELS)
OPTIONS = {"transport": "collective", "bucket_size": 64}


def adamw(params):
    return torch.optim.AdamW(params, 0.01, eps=1e-3, weight_decay=0.1)


class Twins:
    """One program, run on a state and in plain PyTorch."""

    def __init__(self, build=mlp, make_optimizer=adamw, loss=mse, step=None, **options):
        self.models = self.model, self.plain = build(), build()
        self.optimizers = [make_optimizer(model.parameters()) for model in self.models]
        self.optimizer, self.loss = self.optimizers[0], loss
        self.state = fs.init(self.model, self.optimizer, **OPTIONS | options)
        self.step = fs.train_step(loss, **step or {})

    def train(self, steps=2):
        for seed in range(steps):
            batch = regression(12, seed)
            self.state, self.metrics = self.step(self.state, fs.shard_batch(batch))
            self.optimizers[1].zero_grad()
            self.loss(self.plain, batch).backward()
            self.optimizers[1].step()
        return self.check()

    def do(self, action):
        for model in self.models:
            action(model)
        return self.check()

    def check(self):
        expected, x = self.plain.state_dict(), regression()["x"]
        assert_close(dict(self.model.state_dict()), dict(expected))
        assert_close(self.model(on_device(x)), self.plain(x))
        leaves = fs.gather(self.state.trainable | self.state.frozen)
        assert_close(leaves, {name: expected[name] for name in leaves})
        return self


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not isinstance(value, nn.Module))


def with_a_frozen_layer():
    model = mlp()
    model[2].requires_grad_(False)
    return model


@pytest.mark.ranks(1, 2, 3)
@every_level
def test_the_module_is_called_copied_and_saved_with_the_trained_weights(shard, tmp_path):
    twins = Twins(with_a_frozen_layer, shard=shard)
    kept = dict(twins.model.named_parameters())
    model, expected = twins.train().model, dict(twins.plain.state_dict())

    assert all(kept[name] is param for name, param in model.named_parameters())
    for other in (copy.deepcopy(model), saved_and_loaded(model)):
        assert {type(param) for param in other.parameters()} == {nn.Parameter}
        assert [p.requires_grad for p in other.parameters()] == [
            True,
            True,
            False,
            False,
            True,
            True,
        ]
        assert_close(dict(other.state_dict()), expected)
    assert_close(dict(saved_and_loaded(model.state_dict())), expected)
    save_file(model.state_dict(), file := tmp_path / f"{fs.rank()}.safetensors")
    assert_close(load_file(file), expected)
    assert_close(nn.Parameter(model[0].weight).detach(), expected["0.weight"])

    # A gradient of the user's own is no part of the next step.
    for each, batch in zip(twins.models, (on_device(regression()), regression()), strict=True):
        each.zero_grad()
        mse(each, batch).backward()
    assert_close(model[0].weight.grad, twins.plain[0].weight.grad)
    twins.train()


def assign_data(model):
    model[0].weight.data = model[0].weight.data * 0.5


def swap_and_swap_back(model):
    kept = [param.data for param in model.parameters()]
    for param in model.parameters():
        param.data = torch.zeros_like(param)
    for param, data in zip(model.parameters(), kept, strict=True):
        param.data = data


WRITES = {
    "load_state_dict": lambda model: model.load_state_dict(mlp(1).state_dict()),
    "clamp": lambda model: [p.data.clamp_(-0.1, 0.1) for p in model.parameters()],
    "a row": lambda model: model[2].weight.data[1].zero_(),
    "an element": lambda model: model[0].weight.detach().__setitem__((9, 0), 3.0),
    "through state_dict": lambda model: model.state_dict()["2.bias"].add_(1),
    "init": lambda model: nn.init.eye_(model[4].weight),
    "foreach": lambda model: torch._foreach_mul_([p.data for p in model.parameters()], 0.9),
    "data": assign_data,
    "swap": swap_and_swap_back,
    "there and back": lambda model: model.double().float(),
}


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("make", [adamw, lambda params: torch.optim.SGD(params, 0.1, 0.9)])
def test_writes_between_steps_reach_the_state(shard, make):
    twins = Twins(with_a_frozen_layer, make, shard=shard).train(1)
    for write in WRITES.values():
        twins.do(write).train(1)


@pytest.mark.ranks(1, 2)
@every_level
def test_in_mixed_precision_the_module_shows_and_takes_the_masters(shard):
    model, step = mlp(), fs.train_step(mse)
    state, _ = step(fs.init(model, shard=shard, precision="bf16"), regression())
    assert_identical(dict(model.state_dict()), fs.gather(state.trainable))

    model.load_state_dict(mlp(1).state_dict())
    model[0].weight.data.mul_(1 + 1e-5)
    fresh = mlp(1)
    fresh[0].weight.data.mul_(1 + 1e-5)
    fresh = fs.init(fresh, shard=shard, precision="bf16")
    assert_identical(fs.gather(state.trainable), fs.gather(fresh.trainable))
    assert step(state, regression())[1].loss == step(fresh, regression())[1].loss


@pytest.mark.ranks(1, 2)
@every_level
def test_a_16_bit_module_keeps_its_dtype_and_a_load_of_its_own_values_rounds_no_master(shard):
    model, x = mlp().bfloat16(), regression()["x"].bfloat16()
    state, _ = fs.train_step(lambda m, x: m(x).sum())(fs.init(model, shard=shard), x)
    masters = fs.gather(state.trainable)
    assert model(on_device(x)).dtype == torch.bfloat16
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model[4].bias.data[0] = masters["4.bias"][0] = 2
    assert_identical(fs.gather(state.clone().trainable), masters)


@pytest.mark.ranks(1, 2)
@every_level
def test_requires_grad_freezes_and_thaws_as_in_pytorch(shard):
    twins = Twins(with_a_frozen_layer, shard=shard).train()
    twins.do(lambda model: model[0].requires_grad_(False)).train()
    assert twins.metrics.unused == ("0.weight", "0.bias")
    twins.do(lambda model: model[2].requires_grad_(True)).train()
    twins.do(lambda model: model[0].requires_grad_(True)).train()
    assert_close(*(each.state_dict()["state"] for each in twins.optimizers))


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize(
    "make",
    [
        adamw,
        lambda params: torch.optim.SGD(params, 0.1, 0.9),
        lambda params: torch.optim.RMSprop(params, 0.01, eps=1e-3),
        lambda params: torch.optim.Adafactor(params, 0.01),
    ],
)
def test_the_optimizer_shows_loads_and_resets_its_state(shard, make):
    twins = Twins(with_a_frozen_layer, make, shard=shard)
    assert not twins.optimizer.state
    twins.train()
    saved = [saved_and_loaded(each.state_dict()) for each in twins.optimizers]
    assert_close(saved[0]["state"], saved[1]["state"])

    twins.train(1)
    for optimizer, state_dict in zip(twins.optimizers, saved, strict=True):
        optimizer.load_state_dict(state_dict)
    twins.train()
    for optimizer, model in zip(twins.optimizers, twins.models, strict=True):
        del optimizer.state[model[0].weight]
        next(v for k, v in optimizer.state[model[4].bias].items() if k != "step").mul_(2)
    twins.train()
    for optimizer in twins.optimizers:
        optimizer.state.clear()
    twins.train()
    assert_close(*(each.state_dict()["state"] for each in twins.optimizers))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("first", "second"), [("grads", "params"), ("params", "optimizer")])
def test_a_second_init_goes_on_with_the_weights_and_moments_and_says_so_once(first, second):
    twins = Twins(with_a_frozen_layer, shard=first).train()
    earlier, before = twins.state, snapshot(twins.state)
    with logged() as messages:
        twins.state = fs.init(twins.model, twins.optimizer, shard=second)
        assert not messages
        twins.train()
    assert ["To start over" in message for message in messages] == [True] * (fs.rank() == 0)
    assert_identical(snapshot(earlier), before)


@pytest.mark.ranks(1, 2)
def test_what_an_earlier_state_trained_is_saved_though_it_is_frozen_now(tmp_path):
    model = mlp()
    fs.train_step(mse)(fs.init(model, trainable="0.*"), regression())
    fs.save(fs.init(model, trainable="4.*"), tmp_path, frozen=False)
    fs.load(tmp_path, like=fs.init(fresh := mlp(), trainable="4.*"))
    assert_identical(dict(fresh.state_dict()), dict(model.state_dict()))


@pytest.mark.ranks(1, 2)
@every_level
def test_states_stay_values_and_the_module_shows_the_last_that_was_made(shard, tmp_path):
    def shows(state):
        tensors = fs.gather(state.trainable | state.frozen | state.buffers)
        assert_identical(dict(model.state_dict()), tensors)

    model = nn.Sequential(nn.BatchNorm1d(6), *with_a_frozen_layer())
    first, step = fs.init(model, shard=shard, ema=fs.EMA(0.5)), fs.train_step(mse, donate=False)
    before = snapshot(first)
    second, _ = step(first, regression())
    shows(second)
    fs.eval_step(mse)(first, regression())
    fs.value_and_grad(mse)(first.clone(), regression())
    fs.profile(fs.train_step(mse), first, regression())
    with fs.bind(first):
        assert_identical(model[1].weight.clone(), before["trainable"]["1.weight"])
        third, _ = step(second, regression())
        assert_identical(model[1].weight.clone(), before["trainable"]["1.weight"])
    shows(third)

    model[1].bias.data.fill_(3)
    fs.save(first, tmp_path)
    shows(fs.load(tmp_path, like=first))
    assert_identical(snapshot(first), before)
    assert fs.gather(third.trainable)["1.bias"].tolist() == [3] * 10


class Aliased(nn.Linear):
    def __init__(self, keep, read):
        torch.manual_seed(0)
        super().__init__(6, 3)
        self.kept, self.read = keep(self.weight), read

    def forward(self, x):
        return super().forward(x) + self.read(self.kept)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight.sum() * 2)
    backward = staticmethod(lambda context, grad: grad.expand(3, 6) * 2)


ALIASES = {
    "data": (lambda weight: weight.data, torch.sum),
    "a row": (lambda weight: weight.detach()[1], lambda row: row[0]),
    "a dict of views": (lambda weight: {"t": weight.data.t()}, lambda kept: kept["t"].mean()),
    "a list": (lambda weight: [weight], lambda kept: torch.stack(kept).sum()),
    "a closure": (lambda weight: lambda: weight.square().sum(), lambda kept: kept()),
    "in a Function": (lambda weight: [weight], lambda kept: Doubled.apply(kept[0])),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("autodiff", ["auto", "autograd"])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_parameter_or_view_that_was_kept_is_the_weight(alias, autodiff, shard):
    options = {"step": {"autodiff": autodiff, "microbatches": 2}, "ema": fs.EMA(0.5)}
    twins = Twins(lambda: Aliased(*ALIASES[alias]), shard=shard, **options).train(3)
    twins.plain.load_state_dict(fs.gather(twins.state.ema))
    found = fs.eval_step(mse, weights="ema")(twins.state, regression()).loss
    assert found == pytest.approx(mse(twins.plain, regression()).item())


class Banked(nn.Linear):
    def __init__(self, update):
        torch.manual_seed(0)
        super().__init__(6, 3)
        self.register_buffer("bank", torch.zeros(2))
        self.banks, self.update = [self.bank, self.bank[:1]], update

    def forward(self, x):
        self.update(self)
        return super().forward(x) + self.banks[0].sum() + self.banks[1]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("autodiff", ["auto", "autograd"])
@pytest.mark.parametrize(
    "update",
    [
        lambda module: module.bank.add_(1),
        lambda module: module.bank.data.add_(1),
        lambda module: module.banks[0].add_(1),
        lambda module: setattr(module, "bank", module.bank + 1),
    ],
)
def test_a_list_that_holds_a_buffer_keeps_up_with_forward(update, autodiff):
    twins = Twins(lambda: Banked(update), step={"autodiff": autodiff}).train(3).train(1)
    assert_close(twins.state.buffers["bank"], twins.plain.bank)


@pytest.mark.ranks(1, 2)
def test_buffers_that_are_assigned_or_written_between_steps_are_the_states():
    twins = Twins(lambda: Banked(lambda module: module.bank.add_(1))).train()
    twins.do(lambda model: model.bank.fill_(5)).train()
    twins.do(lambda model: setattr(model, "bank", torch.ones(4))).train()
    assert_close(twins.state.clone().buffers["bank"], twins.plain.bank)


@pytest.mark.ranks(1, 2)
@every_level
def test_the_modules_own_copy_is_freed_and_so_is_a_state_that_is_dropped(shard):
    model = on_device(with_a_frozen_layer())
    optimizer = adamw(model.parameters())
    memory = {name: weakref.ref(p.untyped_storage()) for name, p in model.named_parameters()}
    gc.collect()
    gc.disable()
    try:
        state = fs.init(model, optimizer, shard=shard, ema=fs.EMA(0.5), **OPTIONS)
        is_borrowed = shard != "params" or fs.world_size() == 1
        assert [n for n, ref in memory.items() if ref()] == ["2.weight", "2.bias"] * is_borrowed
        state, _ = fs.train_step(mse, autodiff="autograd")(state, regression())
        expected, storage = fs.gather(state.trainable), weakref.ref(storage_of(state))
        del state
        assert storage() is None
    finally:
        gc.enable()
    assert_identical({name: model.get_parameter(name).detach() for name in expected}, expected)
    assert len(optimizer.state_dict()["state"]) == 4


@pytest.mark.ranks(1, 2)
@every_level
def test_a_module_that_is_moved_away_harms_no_state_and_comes_back(shard):
    twins = Twins(with_a_frozen_layer, shard=shard).train()
    for move in (lambda model: model.to("meta"), nn.Module.half, fs.to_module):
        before = snapshot(twins.state)
        move(twins.state if move is fs.to_module else twins.model)
        assert_identical(snapshot(twins.state.clone()), before)
        twins.train()


@pytest.mark.ranks(1, 2)
@every_level
def test_a_load_that_assigns_new_parameters_reaches_the_state(shard):
    model, step = mlp(), fs.train_step(mse)
    state = fs.init(model, shard=shard)
    model.load_state_dict(mlp(1).state_dict(), assign=True)
    state, _ = step(state, regression())
    step(fs.init(expected := mlp(1), shard=shard), regression())
    assert_identical(dict(model.state_dict()), dict(expected.state_dict()))


BACKUPS = {
    "state_dict": lambda model: list(model.state_dict().values()),
    "data": lambda model: [p.data for p in model.parameters()],
    "views of aliases": lambda model: [p.detach().view(p.shape)[:] for p in model.parameters()],
}


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("alias", BACKUPS)
def test_aliases_keep_the_old_values_when_other_weights_are_swapped_in(alias, shard):
    twins = Twins(with_a_frozen_layer, shard=shard).train()
    backups = [BACKUPS[alias](model) for model in twins.models]
    twins.do(lambda model: [setattr(p, "data", torch.ones_like(p)) for p in model.parameters()])
    twins.train()
    assert_close(*backups)
    for model, backup in zip(twins.models, backups, strict=True):
        for param, old in zip(model.parameters(), backup, strict=True):
            param.data = old
    twins.check().train()


@pytest.mark.ranks(1, 2)
@every_level
def test_a_module_that_was_moved_to_shared_memory_goes_on_following(shard):
    Twins(with_a_frozen_layer, shard=shard).do(nn.Module.share_memory).train().train()


@pytest.mark.ranks(2)
@every_level
def test_a_collective_on_a_parameter_is_a_write(shard):
    twins = Twins(with_a_frozen_layer, shard=shard).train()
    for ours, plain in zip(*(model.parameters() for model in twins.models), strict=True):
        torch.distributed.all_reduce(ours.data)
        plain.data.mul_(2)
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("writer", [0, 1])
def test_a_buffer_that_one_rank_writes_to_reaches_the_others_before_forward(writer):
    twins = Twins(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3)).eval()).train()
    for model in twins.models if fs.rank() == writer else [twins.plain]:
        model[1].running_mean.fill_(2.0)
    twins.train()


@pytest.mark.ranks(1, 2)
def test_an_entry_of_the_optimizers_state_may_be_kept_and_given_other_data():
    twins = Twins().train()
    pairs = zip(twins.models, twins.optimizers, strict=True)
    entries = [optimizer.state[model[2].weight] for model, optimizer in pairs]
    twins.train()
    assert_close(*entries)
    for entry in entries:
        entry["exp_avg"].data = torch.ones(7, 10)
    twins.train()
    for entry in entries:
        entry["exp_avg_sq"] = torch.ones(7, 10)
    twins.train()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("change", ["resize", "tie"])
def test_a_weight_that_is_resized_or_tied_afterwards_is_refused_until_the_next_init(change):
    twins = Twins(lambda: mlp(sizes=(6, 3, 3))).train()
    for model in twins.models:
        if change == "tie":
            model[0].bias = model[2].bias
        else:
            model[2].bias.data = model[2].bias.data[:1].clone()
    with pytest.raises(ValueError, match="resized, tied or untied"):
        twins.train()
    twins.optimizers = [adamw(model.parameters()) for model in twins.models]
    twins.state = fs.init(twins.model, twins.optimizers[0])
    twins.train()


@pytest.mark.ranks(2)
def test_a_sharded_module_prints_its_values():
    twins = Twins(shard="params")
    assert repr(twins.model.state_dict()) == repr(on_device(twins.plain).state_dict())


@needs_torchscript
@pytest.mark.ranks(2)
def test_a_sharded_module_refuses_to_be_traced():
    twins = Twins(shard="params")
    with pytest.raises(RuntimeError, match=r"fs\.to_module"):
        torch.jit.trace(twins.model, torch.ones(1, 6))
    twins.train()
