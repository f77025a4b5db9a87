"""Tracebacks show the user's frames, and funcshard's only where the fault may be its own."""

import asyncio
import signal
import statistics
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn

import funcshard as fs
from funcshard.runtime.event_loop import cancellable
from funcshard.runtime.messages import shortened
from funcshard.runtime.tracebacks import SWITCH
from tests.support.models import mlp, mse, regression

PACKAGE = str(Path(fs.__file__).parent)


def names(error):
    """The functions in the traceback, after the test's own."""
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)][1:]


def printed(error):
    return "".join(traceback.format_exception(error))


def typo(model, batch):
    return mse(model, batch).maen()


@pytest.mark.parametrize("make", [fs.train_step, fs.value_and_grad, fs.eval_step])
def test_an_error_in_the_loss_keeps_its_identity_and_the_users_frames(make, monkeypatch):
    mine = LookupError("mine")

    def loss(model, batch):
        raise mine

    for _ in range(2):
        with pytest.raises(LookupError) as raised:
            make(loss)(fs.init(mlp()), regression())
        assert raised.value is mine and names(mine) == ["loss"]
        assert printed(mine).count(f"{SWITCH}=off") == 1
        mine.__traceback__ = None

    monkeypatch.setenv(SWITCH, "off")
    with pytest.raises(AttributeError) as raised:
        make(typo)(fs.init(mlp()), regression())
    assert PACKAGE in printed(raised.value) and SWITCH not in printed(raised.value)


def wrong_shape(model, batch):
    return model(torch.ones(1, 3))


def overwrites(model, batch):
    return model(batch).sigmoid().mul_(2).mean()


def stopped(model, batch):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(
    ("loss", "kind", "files"),
    [
        (wrong_shape, RuntimeError, ["test_tracebacks", "container", "container", "linear"]),
        (overwrites, RuntimeError, ["graph"]),
        (stopped, KeyboardInterrupt, ["test_tracebacks"]),
        (lambda model: 0, TypeError, []),
        (lambda model, batch: model(batch), ValueError, []),
    ],
)
def test_other_mistakes_show_the_model_and_no_more(loss, kind, files, remat):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2)))
    with pytest.raises(kind) as raised:
        fs.train_step(loss)(fs.init(model, remat=remat), torch.ones(4, 2))
    assert [Path(entry.path).stem for entry in raised.traceback[1:]] == files
    assert PACKAGE not in printed(raised.value)


class Misspelt(nn.Linear):
    def forward(self, x):
        return x @ self.wieght


@pytest.mark.parametrize("transform", [lambda f: f, torch.func.grad, torch.func.vmap])
def test_a_typo_under_functionalize_shows_the_users_line(transform):
    apply, *trees = fs.functionalize(Misspelt(2, 2))

    def loss(x):
        return apply(*trees, x)[0].sum()

    with pytest.raises(AttributeError) as raised:
        transform(loss)(torch.ones(3, 2))
    assert names(raised.value)[-2:] == ["loss", "forward"] and PACKAGE not in printed(raised.value)

    with pytest.raises(AttributeError) as raised:
        fs.functionalize(mlp(), trainable=lambda name, leaf: leaf.ndims > 1)
    assert names(raised.value) == ["<lambda>"]


@pytest.mark.parametrize(
    ("width", "expected"),
    [(2, "no..."), (6, "no_key..."), (8, "no_key:\n..."), (14, "no_key:\n/tmp/..."), (17, None)],
)
def test_a_long_text_is_cut_between_words(width, expected):
    text = "no_key:\n/tmp/file"
    assert shortened(text, width) == (expected or text)


def test_a_schedule_that_returns_a_method_is_told_so():
    with pytest.raises(ValueError, match="not `item`, which was not called"):
        fs.init(mlp(), fs.optim.sgd(lambda _: torch.ones(()).item))


def test_a_stop_in_funcshards_own_code_shows_none_of_it():
    armed = False

    def schedule(updates):
        if armed:
            signal.raise_signal(signal.SIGINT)
        return 0.1

    state, armed = fs.init(mlp(), fs.optim.sgd(schedule)), True
    with pytest.raises(KeyboardInterrupt) as raised:
        fs.train_step(mse)(state, regression())
    assert set(names(raised.value)) <= {"schedule"} and PACKAGE not in printed(raised.value)


def test_bind_filters_its_own_errors_and_its_blocks_and_still_decorates():
    state = fs.init(model := mlp())
    with pytest.raises(ValueError, match=r"fs\.init\.$") as raised, fs.bind(state, weights="ema"):
        pass
    assert names(raised.value) == []
    with pytest.raises(KeyboardInterrupt) as raised, fs.bind(state):
        stopped(None, None)
    assert names(raised.value) == ["stopped"]
    is_training = fs.bind(state)(lambda: model.training)
    assert [is_training(), is_training(), model.training] == [False, False, True]


def test_a_fault_of_funcshards_own_keeps_its_frames(monkeypatch):
    monkeypatch.setattr("funcshard.step.train.check_reaches_leaves", statistics.variance)
    with pytest.raises(TypeError) as raised:
        fs.train_step(mse)(fs.init(mlp()), regression())
    assert {"step", "variance"} <= set(names(raised.value))
    assert SWITCH not in printed(raised.value)


def test_a_call_that_funcshard_makes_to_itself_is_filtered_once(tmp_path):
    run = fs.RunFolder(tmp_path)
    run.save(fs.init(mlp()))
    with pytest.raises(ValueError) as raised:
        run.resume(fs.init(nn.Linear(1, 1)))
    assert names(raised.value) == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("culprits", [{1}, {0, 1}])
def test_ranks_tell_each_other_the_users_frames(shard, culprits):
    def loss(model, batch):
        return (typo if fs.rank() in culprits else mse)(model, batch)

    with pytest.raises(AttributeError) as raised:
        fs.train_step(loss)(fs.init(mlp(), shard=shard), regression())
    assert "in typo" in printed(raised.value) and PACKAGE not in printed(raised.value)


def test_ctrl_c_ends_a_block_that_keeps_an_event_loop_waiting():
    async def main():
        handler = signal.getsignal(signal.SIGINT)
        with pytest.raises(asyncio.CancelledError), cancellable():
            signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is handler
        await asyncio.sleep(0)

    with pytest.raises(KeyboardInterrupt):  # `asyncio.run` has heard of it too.
        asyncio.run(main())
