"""`fs.init(model, optimizer)` with `torch.optim` classes, against a plain loop."""

import copy
import dataclasses
import warnings
from functools import partial

import bitsandbytes as bnb
import optree
import pytest
import schedulefree
import torch
import torchao.optim
import transformers
from prodigyopt import Prodigy
from torch import nn, optim
from torch.optim import lr_scheduler

import funcshard as fs
from tests.support.device import DEVICE, assert_close, on_host
from tests.support.hostile import late_device, no_host_reads
from tests.support.models import mlp, mse, regression
from tests.support.plain import assert_identical, snapshot
from tests.support.pool import run_on


class Net(nn.Module):
    """Its first matrix is large enough for 8-bit state, and `side` is used on some steps."""

    def __init__(self, matrices_only=False):
        super().__init__()
        torch.manual_seed(0)
        linear = partial(nn.Linear, bias=not matrices_only)
        self.first, self.side, self.last = linear(64, 64), linear(64, 64), linear(64, 2)
        self.frozen = linear(2, 3).requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.5), requires_grad=not matrices_only)

    def forward(self, x, side):
        x = self.first(x).tanh()
        return self.frozen(self.last((3 * self.side(x)).sin() if side else x)) * self.gain


def loss(model, batch, side):
    return (model(batch["x"], side) - batch["y"]).square().mean()


def groups(model):
    trained = [(name, p) for name, p in model.named_parameters() if "frozen" not in name]
    matrices = [p for _, p in trained if p.ndim == 2]
    others = [p for _, p in trained if p.ndim != 2 and p.requires_grad]
    return [{"params": []}, {"params": matrices}, {"params": others, "weight_decay": 0.0}]


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=9)


def decaying(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.9)


def from_zero(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1))


@dataclasses.dataclass
class Case:
    make: object
    scheduler: object = decaying
    tolerance: float = 2e-3
    """As a share of how far the weights have moved."""


def case(kind, scheduler=decaying, tolerance=2e-3, **options):
    return Case(partial(kind, **options), scheduler, tolerance)


DECAY = {"weight_decay": 0.1}
ADAM = {"lr": 0.01, "eps": 1e-3, **DECAY}
CASES = {
    "Adam": case(optim.Adam, one_cycle, **ADAM),
    "AdamW": case(optim.AdamW, one_cycle, **ADAM),
    "amsgrad": case(optim.Adam, one_cycle, **ADAM, amsgrad=True, maximize=True),
    "SGD": case(optim.SGD, one_cycle, lr=0.1, **DECAY),
    "nesterov": case(optim.SGD, lr=torch.tensor(0.1), momentum=0.9, nesterov=True),
    "Adadelta": case(optim.Adadelta, **DECAY),
    "Adafactor": case(optim.Adafactor, **DECAY),
    "Adagrad": case(optim.Adagrad, eps=1e-3, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adamax": case(optim.Adamax, one_cycle, **ADAM),
    "ASGD": case(optim.ASGD, t0=2, **DECAY),
    "Muon": case(optim.Muon, one_cycle, 5e-2),  # It iterates in bf16.
    "NAdam": case(optim.NAdam, **ADAM),
    "RAdam": case(optim.RAdam, **ADAM, betas=(0.9, 0.9)),
    "RMSprop": case(optim.RMSprop, **ADAM, momentum=0.5, centered=True),
    "Rprop": case(optim.Rprop),
    "transformers": case(transformers.Adafactor, None),
    "bitsandbytes": case(bnb.optim.AdamW8bit, one_cycle, 2e-2, **ADAM),
    "LAMB": case(bnb.optim.LAMB, **ADAM),
    "torchao": case(torchao.optim.AdamW8bit, decaying, 2e-2, **ADAM),
    "Prodigy": case(Prodigy, from_zero, d0=1e-3, use_bias_correction=True, d_coef=9, **DECAY),
    "sliced": case(Prodigy, d0=1e-3, slice_p=11, decouple=False, safeguard_warmup=True, d_coef=9),
    "schedule-free": case(schedulefree.AdamWScheduleFree, None, **ADAM, warmup_steps=3),
    "schedule-free SGD": case(schedulefree.SGDScheduleFree, lr=0.1, r=0.5),
    "schedule-free RAdam": case(schedulefree.RAdamScheduleFree, **ADAM, silent_sgd_phase=False),
}


class Run:
    """A model with its optimizer and scheduler. It steps in plain PyTorch until `shard`."""

    def __init__(self, name):
        self.case, self.model, self.state = CASES[name], Net(name == "Muon"), None
        self.optimizer = copy.deepcopy(self.case.make)(groups(self.model))
        self.scheduler = self.case.scheduler and self.case.scheduler(self.optimizer)
        getattr(self.optimizer, "train", int)()

    def shard(self, capture=False, **options):
        self.state = fs.init(self.model, self.optimizer, **options)
        self._step = fs.train_step(loss, clip_norm=1.0, capture=capture)
        return self

    def parts(self):
        return {"state": self.state} | ({"scheduler": self.scheduler} if self.scheduler else {})

    def steps(self, numbers):
        for number in numbers:
            batch, side = regression(96, number % 2, inputs=64), number % 3 == 1
            with torch.compiler.set_stance("force_eager"):  # torchao would compile for a minute.
                if self.state:
                    self.state, _ = self._step(self.state, fs.shard_batch(batch), side)
                else:
                    self.optimizer.zero_grad()
                    loss(self.model, batch, side).backward()
                    nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                    self.optimizer.step()
            if self.scheduler:
                with warnings.catch_warnings(action="error"):
                    self.scheduler.step()
        return self

    def weights(self):
        if self.state:
            return on_host(fs.gather(self.state.trainable))
        return {n: p.detach().clone() for n, p in self.model.named_parameters() if p.requires_grad}


def assert_match(run, plain):
    start, found = Net(plain.case is CASES["Muon"]).state_dict(), run.weights()
    assert found.keys() == plain.weights().keys()
    for name, expected in plain.weights().items():
        moved = (expected - start[name]).norm()
        assert moved > 1e-5
        assert (found[name] - expected).norm() < plain.case.tolerance * moved, name


def begin(name, shard, folder):
    run = Run(name).shard(shard=shard).steps(range(4))
    assert_match(run, Run(name).steps(range(4)))
    fs.save(run.parts(), folder)


def resume(name, shard, folder):
    run = Run(name).shard(shard=shard)
    run.state = fs.load(folder, like=run.parts())["state"]
    assert_match(run.steps(range(4, 8)), Run(name).steps(range(8)))


@pytest.mark.parametrize("name", CASES)
def test_a_class_matches_through_a_resume_at_another_size_and_level(name, tmp_path):
    run_on(3, begin, name, "params", tmp_path)
    run_on(2, resume, name, "grads", tmp_path)
    resume(name, "grads", tmp_path)


def test_the_cases_cover_torch():
    kinds = {kind for kind in vars(optim).values() if isinstance(kind, type)}
    rest = kinds - {each.make.func for each in CASES.values()}
    assert rest == {optim.Optimizer, optim.LBFGS, optim.SparseAdam}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", ["AdamW", "SGD", "NAdam", "bitsandbytes", "Prodigy", "schedule-free"]
)
def test_an_optimizer_that_has_stepped_goes_on(name):
    assert_match(Run(name).steps(range(3)).shard().steps(range(3, 6)), Run(name).steps(range(6)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"capture": True}) for name in ("Adam", "SGD", "RMSprop", "Prodigy", "schedule-free")]
    + [(name, {"offload": True}) for name in ("Adafactor", "Prodigy")],
)
def test_capture_and_offload_follow_the_scheduler(name, options):
    assert_match(Run(name).shard(**options).steps(range(8)), Run(name).steps(range(8)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "schedule-free"])
def test_the_host_reads_nothing(name):
    run = Run(name).shard().steps(range(2))
    with late_device(), no_host_reads():
        run.steps(range(2, 4))
    assert_match(run, Run(name).steps(range(4)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["NAdam", "Prodigy", "schedule-free"])
def test_a_skipped_step_and_a_clones_step_change_nothing(name):
    run = Run(name).shard().steps(range(2))
    batch = regression(4, inputs=64)
    run._step(run.state.clone(), batch, True)
    run.state, metrics = run._step(run.state, batch | {"y": batch["y"] / 0}, True)
    assert metrics.skipped
    assert_match(run.steps(range(2, 5)), Run(name).steps(range(5)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["bitsandbytes", "torchao"])
def test_8_bit_state_is_sharded_in_8_bits(name):
    run = Run(name).shard().steps(range(1))
    moments = [t for t in run.state.opt_state["first.weight"].values() if t.shape == (64, 64)]
    assert [t.to_local().nbytes for t in moments] == [64 * 64 // 2] * 2
    with torch.device("meta"):
        large = nn.Linear(4096, 4096, bias=False)
    cost = fs.plan(large, CASES[name].make(large.parameters()), world_size=4).levels["grads"]
    assert 2 / 4 < cost.parts["moments"] / 4096**2 < 2.2 / 4


def test_bitsandbytes_overrides_are_honoured(monkeypatch):
    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    runs = Run("bitsandbytes"), Run("bitsandbytes")
    for run in runs:
        run.optimizer.mng.register_module_override(run.model.first, "weight", {"optim_bits": 32})
    assert_match(runs[0].shard().steps(range(3)), runs[1].steps(range(3)))
    dtypes = [runs[0].state.opt_state[f"{n}.weight"]["state1"].dtype for n in ("first", "side")]
    assert dtypes == [torch.float32, torch.uint8]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_schedule_free_switches_the_states_weights(shard, tmp_path):
    run, plain = Run("schedule-free").shard(shard=shard), Run("schedule-free")
    batch = regression(6, inputs=64)
    for each in (run, plain):
        each.steps(range(4)).optimizer.eval()
    expected = loss(plain.model, batch, True).item()
    assert fs.eval_step(loss)(run.state, batch, True).loss == pytest.approx(expected, rel=1e-5)
    assert_match(run, plain)
    with pytest.raises(ValueError, match="train mode"):
        run.steps([4])
    fs.save(run.state, tmp_path)
    run = Run("schedule-free").shard(shard=shard)
    run.state = fs.load(tmp_path, like=run.state)
    assert_match(run, plain)
    for each in (run, plain):
        each.optimizer.train()
        each.steps(range(4, 6))
    assert_match(run, plain)


def test_a_look_at_an_old_checkpoint_leaves_the_rate_alone(tmp_path):
    run = Run("NAdam").shard().steps(range(2))
    fs.save(run.state, tmp_path)
    fs.load(tmp_path, like=run.steps(range(2, 4)).state)
    assert_match(run.steps(range(4, 6)), Run("NAdam").steps(range(6)))


class Clipped(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        params = self.param_groups[0]["params"]
        nn.utils.clip_grad_norm_(params, 100.0)
        for param in params:
            param.data -= param.grad * self.param_groups[0]["lr"]


class ClippedLater(optim.Optimizer):
    def __init__(self, params, when):
        super().__init__(params, {"lr": 0.1})
        self.when = when

    def step(self):
        params = self.param_groups[0]["params"]
        for param in params:
            self.state[param]["step"] = step = self.state[param].get("step", 0) + 1
        if self.when(step):
            nn.utils.clip_grad_norm_(params, 100.0)
        for param in params:
            param.data -= param.grad * self.param_groups[0]["lr"]


class Counting(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        super().step()


class LayerWise(optim.SGD):
    def step(self):
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                param.data -= param.grad * group["lr"] * 0.5**index


class Noisy(optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data += 0.1 * torch.randn_like(param)


def marked(params):
    optimizer = Noisy(params)
    optimizer.state[params[0]]["kind"] = "special"
    return optimizer


@pytest.mark.ranks(2)
def test_replicas_draw_the_same_noise():
    model, mesh = Net(), torch.distributed.init_device_mesh(DEVICE, (2, 1))
    state = fs.init(model, Noisy(model.parameters()), mesh=mesh)
    torch.manual_seed(fs.rank())
    state, _ = fs.train_step(loss)(state, regression(inputs=64), True)
    with fs.bind(state) as bound:
        moved = bound.first.bias.cpu() - Net().first.bias
    torch.distributed.broadcast(first := moved.clone(), 0)
    assert torch.equal(first, moved)
    assert moved.std() > 0.05


def test_a_checkpoint_of_other_groups_is_refused(tmp_path):
    model = Net()
    fs.save(fs.init(model, optim.AdamW(groups(model))), tmp_path)
    for optimizer, message in [
        (optim.AdamW(groups(model)[::-1]), "parameters, elements"),
        (optim.Adam(groups(model)), "decoupled_weight_decay"),
    ]:
        with pytest.raises(ValueError, match=message):
            fs.load(tmp_path, like=fs.init(model, optimizer))


def test_schedule_free_refuses_what_would_miss_its_average():
    run = Run("schedule-free").shard().steps(range(2))
    with pytest.raises(ValueError, match="eval"):
        fs.set_trainable(run.state, "last.*")


def hooked(params):
    optimizer = optim.AdamW(params)
    optimizer.register_step_post_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.LBFGS, "LBFGS cannot be sharded.*closure"),
        (optim.SparseAdam, "SparseAdam cannot be sharded.*dense"),
        (Clipped, "Clipped cannot be sharded.*depends on the others"),
        (partial(ClippedLater, when=lambda step: step > 500), "depends on the others"),
        (partial(ClippedLater, when=lambda step: step % 100 == 0), "depends on the others"),
        (Counting, "Counting cannot be sharded.*keeps calls"),
        (schedulefree.AdamWScheduleFreeReference, "Reference cannot be sharded.*eval"),
        (partial(optim.Adam, differentiable=True), "Adam cannot be sharded.*differentiable"),
        (hooked, "step hooks"),
        (lambda p: LayerWise([{"params": p[:2]}, {"params": p[2:]}]), "LayerWise cannot"),
        (marked, "holds kind"),
        (lambda params: optim.SGD([*params, torch.zeros(7)]), r"not the model's.*\(7,\)"),
    ],
)
def test_what_cannot_match_is_refused_by_name(make, message):
    model = Net()
    with pytest.raises(ValueError, match=message):
        fs.init(model, make(list(model.parameters())))


def test_a_class_that_is_made_for_a_short_run_is_not_refused():
    model, clips = Net(), [False] * 10
    optimizer = ClippedLater(model.parameters(), when=lambda step: clips[step])
    assert fs.init(model, optimizer).step == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: o.add_param_group({"params": [torch.zeros(1)]}), "not the model's"),
        (lambda o: o.param_groups[1].update(maximize=True), "changed after fs.init"),
        (one_cycle, "before fs.init"),
        (lambda o: o.load_state_dict(Run("SGD").steps([0]).optimizer.state_dict()), "a new one"),
    ],
)
def test_a_change_that_the_state_cannot_follow_is_refused(change, message):
    model = Net()
    state = fs.init(model, optimizer := optim.SGD(groups(model)))
    before = snapshot(state)
    change(optimizer)
    with pytest.raises(ValueError, match=message):
        fs.train_step(loss)(state, regression(inputs=64), True)
    assert_identical(snapshot(state), before)


@pytest.mark.ranks(2)
def test_ranks_whose_groups_differ_find_out():
    run = Run("RMSprop").shard()
    run.optimizer.param_groups[1]["alpha"] = 0.5 + fs.rank() / 4
    with pytest.raises(ValueError, match=r"the alpha of group 1 is 0\.5 on rank 0"):
        run.steps([0])


def test_only_what_the_optimizer_has_trains():
    model = Net()
    state = fs.init(model, optim.AdamW([*model.last.parameters(), model.frozen.bias]))
    assert list(state.trainable) == ["last.weight", "last.bias"]
    assert list(fs.set_trainable(state.clone(), "frozen.bias").trainable) == ["frozen.bias"]
    with pytest.raises(ValueError, match=r"first\.bias.*torch optimizer"):
        fs.set_trainable(state, "first.bias")


def wave(low, high):
    return lambda updates: low + (high - low) * (updates % 3) / 2


def wrapped(rule):
    return fs.optim.Rule(rule.init, rule.update, lr=rule.lr, elementwise=True)


BETAS = {"betas": (wave(0.5, 0.9), wave(0.8, 0.99)), "eps": wave(1e-3, 1e-2)}
NS = {"ns_coefficients": (wave(3.0, 3.4), -4.775, 2.0315), "momentum": wave(0.5, 0.9)}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize(
    ("rule", "kind", "numbers"),
    [
        (fs.optim.adamw, optim.AdamW, BETAS),
        (lambda **options: wrapped(fs.optim.adamw(**options)), optim.AdamW, BETAS),
        (fs.optim.sgd, optim.SGD, {"momentum": wave(0.0, 0.9)}),
        (
            partial(fs.optim.sgd, momentum=0.9),
            partial(optim.SGD, momentum=0.9),
            {"dampening": wave(0, 1)},
        ),
        (fs.optim.muon, optim.Muon, NS),
    ],
)
def test_any_number_of_a_rule_may_be_a_schedule(rule, kind, numbers, capture):
    numbers, model = numbers | {"lr": 0.01, "weight_decay": wave(0, 2)}, Net(matrices_only=True)
    state, step = fs.init(model, rule(**numbers)), fs.train_step(loss, capture=capture)
    plain = Net(matrices_only=True)
    optimizer = kind([p for p in plain.parameters() if p.requires_grad])
    for updates in range(6):
        now = optree.tree_map(lambda x, n=updates: x(n) if callable(x) else x, numbers)
        optimizer.param_groups[0].update(now)
        optimizer.zero_grad()
        loss(plain, batch := regression(96, updates, inputs=64), True).backward()
        optimizer.step()
        state, _ = step(state, fs.shard_batch(batch), True)
    expected = {name: p for name, p in plain.named_parameters() if p.requires_grad}
    assert_close(
        fs.gather(state.trainable), expected, rtol=0, atol=1e-3 if kind is optim.Muon else 1e-6
    )


def test_a_bad_scheduled_number_is_named_before_the_update():
    state = fs.init(Net(), fs.optim.adamw(betas=(lambda updates: 1.0, 0.9)))
    with pytest.raises(ValueError, match=r"betas.*not 1\.0 \(its schedule's value after 0"):
        fs.train_step(loss)(state, regression(inputs=64), True)
    assert state.step == 0


@pytest.mark.ranks(1, 2)
def test_several_optimizers_and_a_group_that_is_added_later():
    def build():
        model = mlp()
        return model, [optim.Muon([model[2].weight]), optim.AdamW(model[4].parameters(), 0.1)]

    (model, ours), (plain, theirs), step = build(), build(), fs.train_step(mse)
    state = fs.init(model, ours, shard="params")
    for number in range(4):
        for each, optimizers in ((model, ours), (plain, theirs)) if number == 2 else ():
            optimizers[1].add_param_group({"params": each[0].parameters(), "lr": 0.01})
        state, _ = step(state, fs.shard_batch(regression(seed=number)))
        plain.zero_grad()
        mse(plain, regression(seed=number)).backward()
        for optimizer in theirs:
            optimizer.step()
    assert_close(fs.gather(model.state_dict()), plain.state_dict(), rtol=0, atol=1e-3)
    assert [len(each.state) for each in ours] == [1, 4]
    with pytest.raises(ValueError, match="Several optimizers have"):
        fs.init(plain, [theirs[1], optim.SGD(plain.parameters())])
