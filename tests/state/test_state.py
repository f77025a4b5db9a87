"""`State`: what `init` borrows, donation, rebuilding, `bind` and `set_trainable`."""

import copy
import gc
import pickle
import weakref

import optree
import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, sgd_pair, snapshot

every_level = pytest.mark.parametrize("shard", LEVELS)
step = fs.train_step(mse)


def trained(shard="grads", steps=2, **options):
    """A state and its plain twin, both moved away from the module's own weights."""
    rule, optimizer = adamw_pair()
    state = fs.init(mlp(), rule, ema=fs.EMA(0.5), shard=shard, **options)
    plain = Plain(mlp(), optimizer, trainable=list(state.trainable), ema=0.5)
    return advance(state, plain, steps), plain


def advance(state, plain, steps=1):
    for _ in range(steps):
        state, _ = step(state, fs.shard_batch(regression()))
        plain.step(mse(plain.model, regression()))
    return state


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["optimizer", "grads"])
def test_rank_zero_wins_and_frozen_leaves_are_borrowed_unless_they_differ(shard):
    model = on_device(mlp(seed=fs.rank()))
    model[0].weight.data = on_device(mlp())[0].weight.data
    own = {name: param.detach() for name, param in model.named_parameters()}
    state = fs.init(model, trainable="4.*", shard=shard)

    assert_identical(fs.gather(state.trainable | state.frozen), mlp().state_dict())
    assert state.frozen["0.weight"].data_ptr() == own["0.weight"].data_ptr()
    borrowed = state.frozen["2.weight"].data_ptr() == own["2.weight"].data_ptr()
    assert borrowed == (fs.rank() == 0)
    step(fs.set_trainable(state, "*"), regression())
    assert_identical(own["0.weight"], mlp()[0].weight)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.ranks(1, 2)
@every_level
def test_moving_the_model_to_meta_unties_nothing_and_training_goes_on(shard):
    model = mlp(sizes=(6, 6, 6, 3))
    model[2].weight = model[0].weight
    rule, optimizer = adamw_pair()
    plain, state = Plain(model, optimizer), fs.init(model, rule, shard=shard)
    model.to("meta")
    plain.check(advance(state, plain, 2))
    assert model[2].weight is model[0].weight


@pytest.mark.ranks(3)
@every_level
def test_leaves_are_dtensors_that_tree_map_combines(shard):
    from torch.distributed.tensor import DTensor, Shard

    state, plain = trained(shard)
    leaf = state.trainable["2.weight"]
    assert isinstance(leaf, DTensor)
    assert leaf.placements == state.ema["2.weight"].placements == (Shard(0),)
    assert_close(leaf.to_local(), plain.params["2.weight"].chunk(3)[fs.rank()])
    mixed = fs.gather(fs.ema_update(state.ema, state.trainable, 0.25))
    assert_close(mixed, {n: 0.25 * plain.ema[n] + 0.75 * p for n, p in plain.params.items()})


def test_a_donated_state_shows_the_fix_and_leads_to_its_successor():
    first = fs.init(mlp())
    view, copied = first.trainable["0.bias"], fs.gather(first.trainable)["0.bias"]
    second, _ = step(first, regression())
    third, _ = step(fs.set_trainable(second, "0.*"), regression())
    for use in (
        lambda: first.trainable,
        lambda: first.step,
        lambda: second.clone(),
        lambda: step(first, regression()),
        lambda: optree.tree_leaves(first),
        lambda: fs.bind(second).__enter__(),
    ):
        with pytest.raises(RuntimeError, match=r"donated(.|\n)*state, metrics = step"):
            use()
    assert "donated" in repr(first)
    assert_identical(snapshot(first.latest()), snapshot(third))
    assert third.latest() is third
    assert not torch.equal(view, copied)


@pytest.mark.ranks(1, 2)
@every_level
def test_clone_and_donate_false_keep_the_old_state(shard):
    state, plain = trained(shard, trainable=["0.*", "4.*"])
    kept, clone = snapshot(state), state.clone()
    stepped, _ = fs.train_step(mse, donate=False)(state, fs.shard_batch(regression()))
    clone = advance(clone, plain)
    plain.check(clone)
    assert_identical(snapshot(stepped), snapshot(clone))
    assert_identical(snapshot(state), kept)
    assert (state.step, stepped.step) == (2, 3)


@pytest.mark.ranks(1, 3)
@every_level
def test_a_rebuilt_state_trains_like_any_other(shard):
    state, plain = trained(shard, trainable=["0.*", "4.*"])
    state = advance(optree.tree_map(torch.clone, state), plain)
    state = advance(fs.gather(state), plain)
    state = state.replace(trainable=state.ema, step=10)
    for name, param in plain.params.items():
        param.data = plain.ema[name].clone()
    state = advance(state, plain)
    plain.check(state)
    assert state.step == 11
    assert state.replace(ema=None).clone().ema is None


def test_tree_map_takes_states_of_different_steps():
    early, late = trained(steps=1)[0], trained(steps=3)[0]
    gap = optree.tree_map(torch.sub, late, early)
    assert_identical(gap.trainable["0.bias"], late.trainable["0.bias"] - early.trainable["0.bias"])
    assert optree.tree_map(lambda leaf: leaf.shape, late).ema["0.bias"] == (10,)


@pytest.mark.ranks(1, 2)
def test_a_rebuilt_state_notices_when_its_views_are_overwritten():
    state, _ = trained()
    views, copies = state.replace(step=0), optree.tree_map(torch.clone, state)
    step(state, regression())
    step(copies, regression())
    with pytest.raises(RuntimeError, match="overwritten"):
        step(views, regression())


@pytest.mark.ranks(1, 3)
@every_level
def test_an_edit_in_place_reaches_every_ranks_weights(shard):
    state, plain = trained(shard)
    for _ in range(2):
        for leaf in [*state.trainable.values(), *(p.data for p in plain.params.values())]:
            leaf.clamp_(-0.1, 0.1)
        state = advance(state, plain)
    plain.check(state)


@pytest.mark.ranks(1, 2)
@every_level
def test_a_state_is_freed_without_the_garbage_collector(shard):
    trained(shard)  # Lazy imports keep frames alive.
    gc.collect()
    gc.disable()
    try:
        state, _ = trained(shard)
        leaf = state.ema["0.weight"]
        memory = weakref.ref(getattr(leaf, "_local_tensor", leaf).untyped_storage())
        del state, leaf
        assert memory() is None
    finally:
        gc.enable()


def test_a_state_is_copied_by_deepcopy_and_refuses_pickling():
    state, plain = trained()
    plain.check(copy.deepcopy(state))
    with pytest.raises(TypeError, match=r"fs\.gather"):
        pickle.dumps(state)


@pytest.mark.ranks(1, 3)
@every_level
def test_the_ema_is_evaluated_afresh_and_live_weights_are_untouched(shard):
    state, plain = trained(shard, trainable=["0.*", "4.*"])
    batch = regression(7, seed=5)
    for _ in range(2):
        expected = torch.func.functional_call(plain.model, plain.ema, batch["x"])
        with fs.bind(state, weights="ema") as model:
            assert_close(model(on_device(batch["x"])), expected)
        evaluate = fs.eval_step(mse, weights="ema", microbatches=2)
        metrics = evaluate(state, fs.shard_batch(batch))
        assert metrics.loss == pytest.approx(
            (expected - batch["y"]).square().mean().item(), rel=1e-5
        )
        assert metrics.weight == 7
        live = fs.eval_step(mse)(state, fs.shard_batch(batch))
        assert live.loss == pytest.approx(mse(plain.model, batch).item(), rel=1e-5)
        state = advance(state, plain)
    plain.check(state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["optimizer", "grads"])
def test_one_rank_alone_binds_the_live_weights(shard):
    state, plain = trained(shard)
    if fs.rank() == 1:
        with fs.bind(state) as model:
            assert_close(model(on_device(regression()["x"])), plain.model(regression()["x"]))
    plain.check(advance(state, plain))


def test_bind_and_eval_step_use_eval_mode_and_restore_the_module():
    model = nn.Sequential(nn.Linear(6, 3), nn.Dropout(), nn.BatchNorm1d(3).eval())
    state, weight = fs.init(model), model[0].weight

    def check(bound, batch=None):
        assert bound is model
        assert not (torch.is_grad_enabled() or any(module.training for module in model.modules()))
        model[2].running_mean += 1
        return torch.zeros(())

    fs.eval_step(check)(state, regression())
    with pytest.raises(RuntimeError, match=r"inside fs\.bind"), fs.bind(state) as bound:
        check(bound)
        step(state, regression())
    assert [module.training for module in model] == [True, True, False]
    assert model[0].weight is weight
    assert not state.buffers["2.running_mean"].any()
    assert not model[2].running_mean.any()


@pytest.mark.ranks(1, 3)
@every_level
def test_train_the_head_unfreeze_the_trunk_and_freeze_the_head(shard):
    rule, optimizer = adamw_pair()
    plain = Plain(mlp(), optimizer, trainable=["4.weight", "4.bias"], ema=0.5)
    state = fs.init(mlp(), rule, trainable="4.*", ema=fs.EMA(0.5), shard=shard)
    state = advance(state, plain, 3)

    before = snapshot(state)
    state = fs.set_trainable(state, ["2.*", "4.*"])
    for field in ("trainable", "opt_state", "ema"):
        assert_identical(snapshot(state)[field]["4.weight"], before[field]["4.weight"])
    trunk = dict(plain.model[2].requires_grad_().named_parameters("2"))
    plain.optimizer.add_param_group({"params": list(trunk.values())})
    plain.params |= trunk
    plain.ema |= {name: param.detach().clone() for name, param in trunk.items()}
    state = advance(state, plain, 3)
    plain.check(state)

    head = snapshot(state)["trainable"]["4.weight"]
    state = fs.set_trainable(state, lambda name, leaf: name.startswith("2."))
    state, _ = step(state, regression())
    assert list(state.trainable) == list(state.opt_state) == list(state.ema) == list(trunk)
    assert_identical(fs.gather(state.frozen)["4.weight"], head)
    assert state.step == 7


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("pair", [adamw_pair, sgd_pair])
def test_a_run_of_plain_pytorch_is_taken_over(pair, tmp_path):
    schedule, decay = fs.optim.warmup(1e-2, 6), lambda updates: updates / (updates + 1)
    plain = Plain(mlp(), pair()[1], ema=decay)

    def plain_step():
        plain.optimizer.param_groups[0]["lr"] = schedule(plain.updates)
        plain.step(mse(plain.model, regression()))

    for _ in range(4):
        plain_step()
    state = fs.init(copy.deepcopy(plain.model), pair(schedule)[0], ema=fs.EMA(decay))
    moments = {name: plain.optimizer.state[param] for name, param in plain.params.items()}
    fs.save(state.replace(step=5, updates=4, opt_state=moments, ema=plain.ema), tmp_path)
    state, metrics = step(fs.load(tmp_path, like=state), fs.shard_batch(regression()))
    plain_step()
    plain.check(state)
    assert (state.step, state.updates, metrics.lr) == (6, 5, schedule(4))


def test_step_alone_leaves_schedules_and_says_so_and_fresh_moments_keep_their_count(caplog):
    state = fs.init(mlp(), fs.optim.adamw(fs.optim.warmup(1e-2, 100)))
    imported, metrics = step(state.replace(step=5000, updates=5000), regression())
    assert (metrics.lr, imported.opt_state["0.bias"]["step"], caplog.text) == (1e-2, 1, "")
    assert step(state.replace(step=5000), regression())[1].lr == 0
    assert "pass updates=5000 too" in caplog.text
    with pytest.raises(ValueError, match="updates must be an integer"):
        state.replace(updates=-1)
