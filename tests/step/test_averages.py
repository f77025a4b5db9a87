"""Several averages by name, and averages that are made after the run."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import funcshard as fs
from funcshard.formats.shards import Reader
from tests.support.capture import logged
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, adamw_pair, assert_identical, sgd_pair
from tests.support.pool import run_on

DECAYS = {"fast": 0.5, "slow-1.0": lambda updates: updates / (updates + 1)}
PAIRS = {"adamw": adamw_pair, "sgd": sgd_pair}


def named(rule="adamw", decays=DECAYS, **options):
    ema = {name: fs.EMA(decay) for name, decay in decays.items()}
    return fs.init(mlp(), PAIRS[rule]()[0], ema=ema, **options)


def train(state, numbers, **options):
    step = fs.train_step(mse, **options)
    for number in numbers:
        state, _ = step(state, fs.shard_batch(regression(6, number)))
    return state


def plain_averages(rule, steps):
    runs = {name: Plain(mlp(), PAIRS[rule]()[1], ema=decay) for name, decay in DECAYS.items()}
    for run in runs.values():
        for number in range(steps):
            run.step(mse(run.model, regression(6, number)))
    return {name: run.ema for name, run in runs.items()}


def begin(rule, shard, folder):
    fs.save(train(named(rule, shard=shard), range(3)), folder / "saved")


def resume(rule, shard, folder):
    like = named(rule, dict(reversed(DECAYS.items())), shard=shard)
    state = train(fs.load(folder / "saved", like=like), range(3, 7), capture=True)
    expected, batch = plain_averages(rule, 7), regression()
    assert_close(fs.gather(state.ema), expected)
    for name, weights in expected.items():
        (model := mlp()).load_state_dict(weights)
        found = fs.eval_step(mse, weights=name)(state, batch).loss
        assert found == pytest.approx(mse(model, batch).item(), rel=1e-5)
        with fs.bind(state, weights=name) as bound:
            assert_close(bound(on_device(batch["x"])), model(batch["x"]))
        fs.export(state, folder / "export.safetensors", weights=name)
        assert_close(load_file(folder / "export.safetensors"), weights)
        assert_close(fs.to_module(state, weights=name).state_dict(), weights)


@pytest.mark.parametrize("rule", PAIRS)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_named_averages_match_through_a_resume(rule, shard, tmp_path):
    run_on(2, begin, rule, shard, tmp_path)
    for ranks in (1, 3):
        run_on(ranks, resume, rule, shard, tmp_path)


@pytest.mark.ranks(1, 2)
def test_named_averages_are_trees_of_the_state():
    state = train(named(), range(2))
    before = fs.gather(state.ema)
    state.ema["fast"]["0.bias"].zero_()
    before["fast"]["0.bias"].zero_()
    assert_identical(fs.gather(state.clone().ema), before)
    fresh = state.replace(ema={"fast": state.ema["slow-1.0"]}).clone()
    assert_identical(
        fs.gather(fresh.ema), {"fast": before["slow-1.0"], "slow-1.0": fs.gather(state.trainable)}
    )
    with pytest.raises(ValueError, match="dict of trees under this state's names, fast, slow"):
        state.replace(ema=state.trainable).clone()
    state = fs.set_trainable(state, "0.bias")
    assert_identical(fs.gather(state.ema), {k: {"0.bias": v["0.bias"]} for k, v in before.items()})


def test_averages_are_loaded_by_name(tmp_path):
    fs.save(state := train(named(), range(2)), tmp_path)
    with logged() as messages:
        loaded = fs.load(tmp_path, like=named(decays={"fast": 0.5, "new": 0.9}))
    assert_identical(loaded.ema, {"fast": state.ema["fast"], "new": state.trainable})
    assert ["'slow-1.0'" in messages[0], "'new'" in messages[1]] == [True, True]


def test_bad_names_are_refused():
    for name in ("params", "a/b", "", 0.99):
        with pytest.raises(ValueError, match="cannot name an average"):
            named(decays={name: 0.5})
    with pytest.raises(ValueError, match="'params', 'fast', 'slow"):
        fs.eval_step(mse, weights="ema")(named(), regression())


@pytest.mark.parametrize("length", [0.01, 0.1, 0.25])
def test_a_power_average_has_the_length_that_it_is_given(length):
    decays = np.array([fs.EMA.power(length).decay(updates) for updates in range(5000)])
    weights = (1 - decays) * np.append(np.cumprod(decays[:0:-1])[::-1], 1)
    times = np.arange(5000) / 5000
    assert weights.sum() == pytest.approx(1)
    assert (weights @ (times - weights @ times) ** 2) ** 0.5 == pytest.approx(length, rel=1e-3)


POWERS = {"short": fs.EMA.power(0.05), "long": fs.EMA.power(0.1)}
LENGTHS = 0.03, 0.075, 0.2


def noisy_run(folder, start, stop):
    state = fs.init(mlp(), fs.optim.adamw(0.03), ema=POWERS, shard="params")
    run = fs.RunFolder(folder, keep=None)
    state = run.resume({"model": state})["model"]
    for first in range(start, stop, 5):
        run.save({"model": (state := train(state, range(first, first + 5)))})


def test_a_post_hoc_average_is_close_to_one_that_was_tracked(tmp_path, monkeypatch):
    run_on(2, noisy_run, tmp_path, 0, 20)
    noisy_run(tmp_path, 20, 100)

    def flat(tree):
        return torch.cat([tree[name].detach().cpu().flatten() for name in sorted(tree)])

    tracked = {str(length): fs.EMA.power(length) for length in LENGTHS}
    state = train(fs.init(mlp(), fs.optim.adamw(0.03), ema=tracked | POWERS), range(100))
    for length in LENGTHS:
        with logged() as messages:
            found, expected = flat(fs.posthoc_ema(tmp_path, length)), flat(state.ema[str(length)])
        nearest = min((flat(state.ema[name]) - expected).norm() for name in POWERS)
        assert (found - expected).norm() < 0.1 * nearest
        assert not messages
    assert_close(dict(fs.posthoc_ema(tmp_path, 0.1)), state.ema["long"], rtol=0, atol=1e-4)

    average, reads, full = fs.posthoc_ema(tmp_path, 0.2), set(), Reader.full
    monkeypatch.setattr(Reader, "full", lambda *args: reads.add(args[1]) or full(*args))
    average["0.bias"]
    assert reads == {"ema:short/0.bias", "ema:long/0.bias"}
    assert_identical(state.replace(trainable=average).clone().trainable, dict(average))
    with logged() as messages:
        fs.posthoc_ema([tmp_path / "step-00000100"], 0.25)
    assert "Save more often" in messages[0]


def test_checkpoints_that_cannot_give_a_post_hoc_average_are_refused(tmp_path):
    fs.save(train(named(), range(1)), tmp_path / "plain")
    for seed in (0, 1):
        fs.save(state := train(fs.init(mlp(), ema=POWERS, seed=seed), [0]), tmp_path / str(seed))
    fs.save({"a": state, "b": state.clone()}, tmp_path / "two")
    for arguments, message in [
        ((tmp_path / "plain", 0.1), "no power-function average"),
        (([tmp_path / "0", tmp_path / "1"], 0.1), "one run"),
        ((tmp_path / "two", 0.1), "'a', 'b'. Pass one"),
        ((tmp_path / "0", 0.999), "fraction of the run"),
    ]:
        with pytest.raises(ValueError, match=message):
            fs.posthoc_ema(*arguments)
    assert_close(dict(fs.posthoc_ema(tmp_path / "two", 0.1, part="b")), state.ema["long"])
