"""Rules, partitions, schedules and EMA, held to `torch.optim` and to plain loops."""

import dataclasses
import inspect
import itertools
import math
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import funcshard as fs
from funcshard.optim import Rule, adamw, cosine, linear, muon, partition, sgd, warmup
from funcshard.optim.rule import Step
from tests.support.device import assert_close
from tests.support.plain import LEVELS, Plain, assert_identical, snapshot
from tests.support.pool import run_on

COUNTERPARTS = {adamw: torch.optim.AdamW, sgd: torch.optim.SGD, muon: torch.optim.Muon}

# A short memory for squares makes them fall as well as rise, which amsgrad needs to matter.
ADAMW = {"lr": 0.05, "betas": (0.8, 0.5), "eps": 0.01, "weight_decay": 0.3}
CASES = {
    "adamw": (adamw, {}),
    "adamw-options": (adamw, ADAMW),
    "adamw-amsgrad": (adamw, {**ADAMW, "amsgrad": True}),
    "adamw-maximize": (adamw, {**ADAMW, "maximize": True}),
    "adamw-amsgrad-maximize": (adamw, {**ADAMW, "amsgrad": True, "maximize": True}),
    "sgd": (sgd, {}),
    "sgd-decay": (sgd, {"lr": 0.1, "weight_decay": 0.3}),
    "sgd-momentum": (sgd, {"lr": 0.1, "momentum": 0.9}),
    "sgd-dampening": (sgd, {"lr": 0.1, "momentum": 0.9, "dampening": 0.4}),
    "sgd-nesterov": (sgd, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.3}),
    "sgd-maximize": (sgd, {"lr": 0.1, "momentum": 0.9, "maximize": True, "weight_decay": 0.3}),
    "muon": (muon, {}),
    "muon-original": (muon, {"lr": 0.05, "adjust_lr_fn": "original", "nesterov": False}),
    "muon-match-rms": (muon, {"lr": 0.05, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.7}),
    "muon-iteration": (
        muon,
        {"lr": 0.05, "ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 2, "eps": 0.5},
    ),
}
every_rule = pytest.mark.parametrize(("make", "options"), CASES.values(), ids=CASES)
every_level = pytest.mark.parametrize("shard", LEVELS)

# On 3 ranks these split unevenly, and `row` leaves two ranks with nothing.
MATRICES = {"tall": (7, 4), "wide": (2, 9), "square": (5, 5), "row": (1, 6)}
SHAPES = {**MATRICES, "vector": (5,), "scalar": ()}
UNUSED = [("tall",), (), ("tall", "row"), (), ()]


class Leaves(nn.Module):
    """Pulls each leaf towards the batch's targets for it. A leaf without targets is unused."""

    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype)))

    def forward(self, batch):
        return sum((getattr(self, n) - x).square().sum() / len(x) for n, x in batch.items())


def batch_for(model, seed, unused=()):
    generator = torch.Generator().manual_seed(100 + seed)
    return {
        name: 2 * torch.randn(4, *leaf.shape, generator=generator, dtype=leaf.dtype).to(leaf.device)
        for name, leaf in model.named_parameters()
        if name not in unused
    }


def advance(state, batch, **options):
    return fs.train_step(lambda model, batch: model(batch), **options)(state, fs.shard_batch(batch))


def train_both(state, plain, unused_by_step=UNUSED, **options):
    for seed, unused in enumerate(unused_by_step):
        batch = batch_for(plain.model, seed, unused)
        state, metrics = advance(state, batch, **options)
        plain.step(plain.model(batch), **options)
        assert metrics.unused == plain.unused
    plain.check(state)
    return state


class Several:
    """Torch optimizers that act as one."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers

    @property
    def state(self):
        return {p: state for each in self.optimizers for p, state in each.state.items()}

    def zero_grad(self):
        for each in self.optimizers:
            each.zero_grad()

    def step(self):
        for each in self.optimizers:
            each.step()


def plain_with(model, make_optimizer, **options):
    """A `Plain` whose optimizer is made from the model, and so can pick leaves by name."""
    plain = Plain(model, lambda _: None, **options)
    plain.optimizer = make_optimizer(plain.model)
    return plain


# The contract of the built-in rules


@pytest.mark.parametrize("make", COUNTERPARTS)
def test_arguments_have_the_names_order_and_defaults_of_torch(make):
    def arguments(function):
        not_mathematics = {"params", "foreach", "fused", "capturable", "differentiable"}
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name not in not_mathematics]

    assert arguments(make) == arguments(COUNTERPARTS[make])


@every_rule
@pytest.mark.parametrize("shape", [(7, 4), (2, 9)], ids=["tall", "wide"])
def test_a_rule_is_a_pure_function_that_equals_torch(make, options, shape):
    torch.manual_seed(0)
    rule, param = make(**options), torch.randn(shape)
    reference = nn.Parameter(param.clone())
    optimizer = COUNTERPARTS[make]([reference], **options)
    state = rule.init(param)
    for count, scale in enumerate([0.01, 3, 0.1, 0, 1], start=1):
        inputs = (param, scale * torch.randn(shape), state)
        before = fs.gather(inputs)
        param, state = rule.update(*inputs, Step(rule.lr, count))
        assert_identical(inputs, before)

        reference.grad = before[1]
        optimizer.step()
        assert_close(param, reference.detach(), rtol=1e-6, atol=1e-6)
        assert_close(state, {k: v for k, v in optimizer.state[reference].items() if k != "step"})


@pytest.mark.ranks(1, 3)
@every_level
@every_rule
def test_steps_equal_torch_with_leaves_that_are_sometimes_unused(make, options, shard):
    # Muon rounds to bf16, which could turn the last bit of an fp32 sum over ranks into 0.4%.
    model = Leaves(MATRICES, torch.float64) if make is muon else Leaves()
    plain = Plain(model, partial(COUNTERPARTS[make], **options), ema=0.7)
    state = fs.init(model, make(**options), shard=shard, ema=fs.EMA(0.7))
    train_both(state, plain)


def matrices_that_muon_updates_here(shard):
    seen, rule = [], muon()

    def update(param, *rest):
        seen.append(tuple(param.shape))
        return rule.update(param, *rest)

    model = Leaves({f"matrix{rows}": (rows, 4) for rows in (30, 3, 4, 31, 5, 6, 32, 7, 8)})
    state = fs.init(model, dataclasses.replace(rule, update=update), shard=shard)
    seen.clear()  # `fs.init` tries the rule out.
    advance(state, batch_for(model, 0))
    return seen


@every_level
def test_muon_updates_each_matrix_on_one_rank_and_ranks_share_the_large_ones(shard):
    (alone,) = run_on(1, matrices_that_muon_updates_here, shard)
    by_rank = run_on(3, matrices_that_muon_updates_here, shard)
    assert sorted(shape for shapes in by_rank for shape in shapes) == sorted(alone)
    assert [len(shapes) for shapes in by_rank] == [3, 3, 3]
    assert sorted(max(shapes) for shapes in by_rank) == [(30, 4), (31, 4), (32, 4)]


@pytest.mark.parametrize(
    ("make", "option", "value"),
    [
        *((make, "lr", bad) for make in COUNTERPARTS for bad in (-1, math.nan, math.inf, "1e-3")),
        *((make, "weight_decay", bad) for make in COUNTERPARTS for bad in (-1, math.nan, None)),
        (adamw, "eps", -1e-8),
        (adamw, "betas", (1.0, 0.9)),
        (adamw, "betas", (0.9, -0.1)),
        (adamw, "betas", (0.9,)),
        (sgd, "momentum", -0.1),
        (sgd, "nesterov", True),
        (partial(sgd, momentum=0.9, nesterov=True), "dampening", 0.1),
        (muon, "momentum", -0.1),
        (muon, "ns_steps", 0),
        (muon, "adjust_lr_fn", "match_rms"),
        (partial(linear, 1.0), "steps", 0),
        (partial(cosine, 1.0), "steps", 2.5),
        (partial(warmup, 1.0), "steps", -1),
    ],
)
def test_a_bad_option_is_named(make, option, value):
    with pytest.raises(ValueError, match=option):
        make(**{option: value})


def test_muon_names_the_leaf_that_is_no_matrix():
    with pytest.raises(ValueError, match=r"vector.*matrices only.*partition"):
        fs.init(Leaves(), muon())


def test_a_torch_optimizer_is_no_part_of_a_partition():
    model = Leaves()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(TypeError, match=r"fs\.optim\.adamw.*AdamW"):
        partition({"*": optimizer})


# Partitions


@pytest.mark.ranks(1, 3)
@every_level
def test_each_leaf_gets_the_rule_and_lr_of_its_first_match(shard):
    model = Leaves(dtype=torch.float64)
    optimizer = partition(
        {
            "tall": adamw(**ADAMW),
            ("row", "vec*"): sgd(0.1, momentum=0.9),
            lambda name, leaf: leaf.ndim == 2: partition({"wide": muon(0.02), "*": muon(0.07)}),
            "*": adamw(0.2, maximize=True),
        }
    )
    plain = plain_with(
        model,
        lambda model: Several(
            torch.optim.AdamW([model.tall], **ADAMW),
            torch.optim.SGD([model.row, model.vector], 0.1, momentum=0.9),
            torch.optim.Muon([model.wide], 0.02),
            torch.optim.Muon([model.square], 0.07),
            torch.optim.AdamW([model.scalar], 0.2, maximize=True),
        ),
    )
    train_both(fs.init(model, optimizer, shard=shard), plain, clip_norm=1.0)


@pytest.mark.ranks(1, 3)
def test_empty_and_frozen_groups_are_passed_over_until_their_leaves_train():
    model = Leaves()
    optimizer = partition({"absent.*": muon(0.9), "wide": sgd(0.25), "tall": sgd(0.1)})
    state = fs.init(model, optimizer, trainable="tall")
    plain = Plain(model, partial(torch.optim.SGD, lr=0.1), trainable=["tall"])
    state, metrics = advance(train_both(state, plain, [(), ()]), batch_for(model, 0))
    assert metrics.lr == 0.1

    batch, wide = batch_for(model, 1), model.wide.detach().clone()
    state, metrics = advance(fs.set_trainable(state, ["tall", "wide"]), batch)
    assert metrics.lr == 0.25
    gradient = 2 * (wide - batch["wide"].mean(0))
    assert_close(fs.gather(state.trainable)["wide"], wide - 0.25 * gradient)


def test_a_glob_that_matches_no_parameter_is_reported_with_close_names(caplog):
    model = Leaves()
    model.tied = model.tall
    fs.init(model, partition({("wide", "tied"): sgd(), "*": sgd()}), trainable="row")
    assert not caplog.text
    inner = partition({("row", "vectr"): sgd(), "*": sgd()})
    fs.init(model, partition({"squar": sgd(), "*": inner}))
    first, second = caplog.messages
    assert "'squar' matches no parameter" in first and "square" in first
    assert "'vectr' matches no parameter. Close names: vector" in second


@pytest.mark.ranks(1, 3)
def test_a_tied_leaf_joins_the_first_group_that_has_any_of_its_names():
    model = Leaves({"embedding": (5, 3)})
    model.head = model.embedding
    state = fs.init(model, partition({"head": sgd(0.1), "embedding": sgd(0.3)}))
    train_both(state, Plain(model, partial(torch.optim.SGD, lr=0.1)), [(), ()])


@pytest.mark.ranks(1, 3)
def test_a_trainable_leaf_in_no_group_is_named():
    model, optimizer = Leaves(), partition({lambda name, leaf: leaf.ndim == 2: adamw()})
    with pytest.raises(ValueError, match=r"no group.*: vector, scalar\."):
        fs.init(model, optimizer)

    state = fs.init(model, optimizer, trainable=list(MATRICES))
    with pytest.raises(ValueError, match=r"no group.*: scalar\."):
        fs.set_trainable(state, ["tall", "scalar"])
    train_both(state, Plain(model, torch.optim.AdamW, trainable=MATRICES))


# Schedules


def torch_warmup(optimizer, make_next):
    # LinearLR cannot start at 0.
    rise = lr_scheduler.LinearLR(optimizer, start_factor=1e-12, total_iters=3)
    return lr_scheduler.SequentialLR(optimizer, [rise, make_next(optimizer)], milestones=[3])


torch_cosine = partial(lr_scheduler.CosineAnnealingLR, T_max=8, eta_min=0.02)
torch_linear = partial(lr_scheduler.LinearLR, start_factor=1, total_iters=5)
SCHEDULES = {
    "linear": (linear(0.1, 5), partial(torch_linear, end_factor=0)),
    "linear-end": (linear(0.1, 5, end=0.02), partial(torch_linear, end_factor=0.2)),
    "cosine": (cosine(0.1, 8), partial(torch_cosine, eta_min=0)),
    "cosine-end": (cosine(0.1, 8, end=0.02), torch_cosine),
    "no-warmup": (warmup(cosine(0.1, 8, end=0.02), 0), torch_cosine),
    "warmup": (warmup(0.1, 3), partial(lr_scheduler.LinearLR, start_factor=1e-12, total_iters=3)),
    "warmup-cosine": (
        warmup(cosine(0.1, 8, end=0.02), 3),
        partial(torch_warmup, make_next=torch_cosine),
    ),
}


@pytest.mark.parametrize("make", [adamw, sgd], ids=["fused", "unfused"])
@pytest.mark.parametrize(("schedule", "make_scheduler"), SCHEDULES.values(), ids=SCHEDULES)
def test_schedules_and_metrics_lr_follow_torch(schedule, make_scheduler, make):
    model = Leaves()
    state, plain = fs.init(model, make(schedule)), Plain(model, partial(COUNTERPARTS[make], lr=0.1))
    scheduler = make_scheduler(plain.optimizer)
    for seed in range(9):
        # The schedule counts the state's updates, and not a leaf's own.
        batch = batch_for(model, seed, unused=["tall"] if seed < 2 else [])
        state, metrics = advance(state, batch)
        assert metrics.lr == pytest.approx(scheduler.get_last_lr()[0], abs=1e-9)
        plain.step(plain.model(batch))
        scheduler.step()
    plain.check(state)


def test_cosine_stays_at_its_end_where_torch_would_rise_again():
    assert [cosine(0.1, 4, end=0.02)(n) for n in (4, 5, 8)] == pytest.approx([0.02] * 3)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("make", [adamw, sgd], ids=["fused", "unfused"])
def test_skipped_steps_advance_neither_lr_nor_ema_decay(make):
    model, lr, decay = Leaves(), linear(0.2, 4), linear(0.1, 4, end=0.9)
    state = fs.init(model, make(lr), ema=fs.EMA(decay))
    plain = Plain(model, COUNTERPARTS[make], ema=decay)
    for updates in range(3):
        spoiled = batch_for(model, updates)
        spoiled["wide"][-1] = math.inf
        for batch in (spoiled, None):
            state, metrics = advance(state, batch)
            assert (metrics.skipped, metrics.lr) == (True, lr(updates))

        batch = batch_for(model, updates)
        state, metrics = advance(state, batch)
        assert (metrics.skipped, metrics.lr) == (False, lr(updates))
        plain.optimizer.param_groups[0]["lr"] = lr(updates)
        plain.step(plain.model(batch))
    assert state.step == 9
    plain.check(state)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("option", ["lr", "EMA decay"])
def test_a_schedule_that_leaves_its_range_raises_and_consumes_nothing(option):
    model, falling = Leaves(), linear(0.5, 1, end=-0.5)
    lr, decay = (falling, 0.5) if option == "lr" else (0.5, falling)
    state, _ = advance(fs.init(model, adamw(lr), ema=fs.EMA(decay)), batch_for(model, 0))
    before = snapshot(state)
    with pytest.raises(ValueError, match=rf"{option} must.*-0\.5.*after 1 updates"):
        advance(state, batch_for(model, 1))
    assert_identical(snapshot(state), before)


# Users' own rules


def lion():
    def update(param, grad, state, step):
        direction = state["mean"].lerp(grad, 0.1).sign() + 0.1 * param
        return param - step.lr * direction, {"mean": state["mean"].lerp(grad, 0.01)}

    return Rule(lambda param: {"mean": torch.zeros_like(param)}, update, lr=0.05, elementwise=True)


def lamb():
    def init(param):
        return {"mean": torch.zeros_like(param), "square": torch.zeros_like(param)}

    def update(param, grad, state, step):
        mean, square = state["mean"].lerp(grad, 0.1), state["square"].lerp(grad**2, 0.01)
        spread = (square / (1 - 0.99**step.count)).sqrt() + 1e-3
        direction = mean / (1 - 0.9**step.count) / spread + 0.1 * param
        trust = param.norm() / direction.norm()
        return param - step.lr * trust * direction, {"mean": mean, "square": square}

    return Rule(init, update, lr=0.05)


def adafactor():
    def init(param):
        # Not zeros, so that state which is allocated but never initialised shows.
        if param.ndim < 2:
            return {"square": torch.full_like(param, 0.5)}
        return {"rows": param.square().mean(1), "columns": param.square().mean(0)}

    def update(param, grad, state, step):
        weight = (step.count + 1) ** -0.8
        if param.ndim < 2:
            square = state["square"].lerp(grad**2, weight)
            state = {"square": square}
        else:
            rows = state["rows"].lerp(grad.square().mean(1), weight)
            columns = state["columns"].lerp(grad.square().mean(0), weight)
            square, state = rows.outer(columns) / rows.mean(), {"rows": rows, "columns": columns}
        direction = grad * square.rsqrt()
        return param - step.lr * direction / direction.square().mean().sqrt().clamp(min=1), state

    return Rule(init, update, lr=0.05)


def heavy_ball():
    """Its new state is one of its inputs, which a careless write in place would spoil."""

    def update(param, grad, state, step):
        return param - step.lr * grad + 0.5 * (param - state["previous"]), {"previous": param}

    return Rule(lambda param: {"previous": param}, update, lr=0.05, elementwise=True)


class Loop(torch.optim.Optimizer):
    """Applies a rule to one whole leaf after another."""

    def __init__(self, rule, params):
        super().__init__(params, {})
        self.rule = rule
        for param in params:
            self.state[param] = {**rule.init(param.detach().clone()), "step": 0}

    @torch.no_grad()
    def step(self):
        for param, state in self.state.items():
            if param.grad is not None:
                count = state.pop("step") + 1
                step = Step(self.rule.lr, count)
                new, moments = self.rule.update(param.clone(), param.grad, state, step)
                param.copy_(new)
                state.update(moments, step=count)


@pytest.mark.ranks(1, 3)
@every_level
@pytest.mark.parametrize("make", [lion, lamb, adafactor, heavy_ball])
def test_a_users_rule_equals_a_plain_loop(make, shard):
    model = Leaves()
    state = fs.init(model, make(), shard=shard, ema=fs.EMA(0.7))
    train_both(state, Plain(model, partial(Loop, make()), ema=0.7), clip_norm=5.0)


def no_state(param):
    return {}


def descend(param, grad, state, step):
    return param - step.lr * grad, state


def fail(*arguments):
    raise ZeroDivisionError("a mistake in the rule")


BROKEN_RULES = {
    "init-raises": (Rule(fail, descend), ZeroDivisionError, "a mistake"),
    "update-raises": (Rule(no_state, fail), ZeroDivisionError, "a mistake"),
    "no-dict": (Rule(torch.zeros_like, descend), ValueError, "dict of tensors"),
    "own-step": (Rule(lambda p: {"step": p.new_zeros(())}, descend), ValueError, "step.count"),
    "not-elementwise": (
        Rule(lambda param: {"norm": param.new_zeros(())}, descend, elementwise=True),
        ValueError,
        "drop `elementwise=True`",
    ),
    "no-pair": (Rule(no_state, lambda p, *_: p), TypeError, r"\(new_param, new_state\)"),
    "new-key": (Rule(no_state, lambda p, *_: (p, {"new": p})), ValueError, "names and shapes"),
    "new-shape": (Rule(no_state, lambda p, *_: (p[None], {})), ValueError, "names and shapes"),
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(("rule", "kind", "message"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_a_broken_rule_raises_at_init(rule, kind, message):
    with pytest.raises(kind, match=message):
        fs.init(Leaves(), rule)


def along(direction):
    """A rule that claims to be element-wise, and follows `direction(param, grad, count)`."""

    def update(param, grad, state, step):
        return param - step.lr * direction(param, grad, step.count), state

    return Rule(no_state, update, elementwise=True)


NOT_ELEMENTWISE = {
    "lamb": dataclasses.replace(lamb(), elementwise=True),
    "centred": along(lambda p, g, n: g - g.mean()),
    "clipped": along(lambda p, g, n: g / (g.norm() / 100).clamp(min=1)),
    "noisy-norm": along(lambda p, g, n: g / g.norm() + torch.randn_like(g)),
    "after-warm-up": along(lambda p, g, n: g / g.abs().max() if n > 100 else g),
    "decays-matrices": along(lambda p, g, n: g + 0.01 * p * (p.ndim > 1)),
    "size": along(lambda p, g, n: g / p.numel()),
    "first-state": Rule(lambda p: {"scale": p.abs().mean() + 0 * p}, descend, elementwise=True),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("rule", NOT_ELEMENTWISE.values(), ids=NOT_ELEMENTWISE)
def test_a_rule_that_wrongly_says_elementwise_is_refused(rule):
    with pytest.raises(ValueError, match=r"depends on.*Drop `elementwise=True`"):
        fs.init(Leaves(), rule)
    fs.init(Leaves(), dataclasses.replace(rule, elementwise=False))


def test_rules_that_are_elementwise_pass_however_they_draw_and_torchs_generator_stays():
    own, coin, calls = torch.Generator().manual_seed(0), random.Random(0), itertools.count()

    def noise_where_positive(param, grad, count):
        return grad.masked_scatter(grad > 0, torch.randn(int((grad > 0).sum()), device=grad.device))

    directions = [
        lambda p, g, n: g + torch.randn_like(g),
        lambda p, g, n: g + torch.randn(len(g), device=g.device),
        lambda p, g, n: g + torch.randn(g.shape, generator=own).to(g),
        lambda p, g, n: torch.poisson(g.abs()),
        lambda p, g, n: g * (coin.random() < 0.9),
        lambda p, g, n: g * (next(calls) % 2),
        lambda p, g, n: g.bfloat16().sigmoid().float() * p.log(),
        noise_where_positive,
    ]
    for direction in directions:
        fs.init(Leaves(), along(direction))
    before = torch.get_rng_state()
    fs.init(Leaves(), lion())
    assert_identical(torch.get_rng_state(), before)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("part", ["init", "update"])
def test_a_rule_that_fails_at_init_on_one_rank_raises_on_all(part):
    rule = Rule(no_state, descend)
    with pytest.raises(ZeroDivisionError, match="a mistake"):
        fs.init(Leaves(), dataclasses.replace(rule, **{part: fail}) if fs.rank() == 1 else rule)


@pytest.mark.ranks(1, 3)
@every_level
@pytest.mark.parametrize("elementwise", [False, True], ids=["whole", "elementwise"])
def test_a_rule_that_fails_later_on_one_rank_raises_on_all_and_the_state_goes_on(
    elementwise, shard
):
    failures = []

    def update(*arguments):
        return failures.pop()() if failures else descend(*arguments)

    model = Leaves(MATRICES)
    state = fs.init(model, Rule(no_state, update, lr=0.1, elementwise=elementwise), shard=shard)
    plain = Plain(model, partial(torch.optim.SGD, lr=0.1))
    state = train_both(state, plain, [()])
    before, batch = fs.gather(state.trainable), batch_for(model, 1)
    plain.step(plain.model(batch))

    if fs.rank() == fs.world_size() - 1:
        failures.append(fail)
    with pytest.raises(RuntimeError, match=r"a mistake in the rule.*state\.latest\(\)"):
        advance(state, batch)

    state = state.latest()
    after = fs.gather(state.trainable)
    kept = {name: after[name] == before[name] for name in after}
    assert state.step == 2
    assert any(mask.any() for mask in kept.values())
    if not elementwise:
        assert sorted(mask.float().mean().item() for mask in kept.values()) == [0, 0, 0, 1]
    for name, param in plain.params.items():
        param.data = before[name].where(kept[name], param.data)
    plain.check(state)
    train_both(state, plain)


# EMA


@pytest.mark.ranks(1, 3)
@every_level
@pytest.mark.parametrize("decay", [0, 1, lambda n: (1 + n) / (4 + n)], ids=["0", "1", "schedule"])
def test_ema_starts_as_the_weights_and_follows_its_decay(decay, shard):
    model = Leaves()
    state = fs.init(model, adamw(**ADAMW), ema=fs.EMA(decay), shard=shard)
    assert_identical(fs.gather(state.ema), dict(model.named_parameters()))
    train_both(state, Plain(model, partial(torch.optim.AdamW, **ADAMW), ema=decay))


@pytest.mark.ranks(1, 3)
def test_ema_update_on_sharded_trees_is_what_a_step_does():
    model = Leaves()
    state, _ = advance(fs.init(model, adamw(0.1), ema=fs.EMA(0.8)), batch_for(model, 0))
    following, _ = advance(state, batch_for(model, 1), donate=False)
    expected = fs.ema_update(state.ema, following.trainable, 0.8)
    assert_close(fs.gather(following.ema), fs.gather(expected))


def test_ema_update_is_pure_and_equals_torch():
    old, new = nn.Linear(3, 2), nn.Linear(3, 2)
    inputs = (old.state_dict(), new.state_dict())
    before = fs.gather(inputs)
    result = fs.ema_update(*inputs, 0.9)
    assert_identical(inputs, before)

    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    average(list(old.parameters()), list(new.parameters()), None)
    assert_close(result, old.state_dict())


def test_ema_update_keeps_the_precision_of_the_average():
    result = fs.ema_update({"w": torch.ones(1)}, {"w": torch.zeros(1).bfloat16()}, 0.9999)
    assert_close(result, {"w": torch.tensor([0.9999])}, rtol=0, atol=1e-7)


@pytest.mark.parametrize("decay", [-0.1, 1.001, math.nan, "0.9", None])
def test_a_decay_outside_0_to_1_raises(decay):
    with pytest.raises(ValueError, match=r"EMA decay.*between 0 and 1"):
        fs.EMA(decay)
    with pytest.raises(ValueError, match=r"EMA decay.*between 0 and 1"):
        fs.ema_update({"w": torch.ones(1)}, {"w": torch.ones(1)}, decay)


def test_a_bare_decay_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"ema=fs\.EMA\("):
        fs.init(Leaves(), ema=0.999)
