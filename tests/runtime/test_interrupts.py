"""Ctrl-C at any moment leaves a whole state, the same on all ranks, and the module as it was."""

import math
import os
import random
import signal
import sys
import threading
import time
import weakref
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import funcshard as fs
from funcshard.distributed.job import channel
from funcshard.distributed.world import connect
from funcshard.runtime import interrupts
from tests.support.device import on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import assert_identical, snapshot
from tests.support.signals import handled_by, on_all_ranks, who, without_collection

MOMENTS = int(os.environ.get("INTERRUPT_MOMENTS", 12))
"""How many moments of each call are tried. A few thousand reach every line."""

PACKAGE = os.path.dirname(fs.__file__)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def batch():
    return fs.shard_batch(regression(12))


def train(state):
    return fs.train_step(mse, microbatches=2, clip_norm=1.0)(state, batch())[0]


def apply(state):
    grads = {name: torch.ones(leaf.shape) * fs.rank() for name, leaf in state.trainable.items()}
    return fs.apply_gradients(state, grads)[0]


def evaluate(state):
    fs.eval_step(mse, weights="ema")(state, batch())
    return state


def bind(state):
    with fs.bind(state, weights="ema") as model:
        model(on_device(batch()["x"]))
    return state


CALLS = {
    "step": train,
    "step of a rebuilt state": train,
    "apply_gradients": apply,
    "set_trainable": lambda state: fs.set_trainable(state, "*.weight"),
    "eval_step": evaluate,
    "bind": bind,
}


class Trial:
    """Interrupts one call on copies of a state, and compares with a run that was left alone."""

    def __init__(self, name, **options):
        torch.manual_seed(0)
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
        self.model, self.call, self.rebuilt = nn.Sequential(*layers), CALLS[name], "rebuilt" in name
        self.start = train(fs.init(self.model, ema=fs.EMA(0.9), bucket_size=48, **options))
        self.before, state = snapshot(self.start), self.call(self.copy())
        self.after = snapshot(state)
        self.end = snapshot(train(state))

    def copy(self):
        return self.start.clone().replace() if self.rebuilt else self.start.clone()

    def surroundings(self):
        return (
            [id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()],
            [(module.training, sorted(vars(module))) for module in self.model.modules()],
            torch.get_rng_state().tolist(),
            (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
            (signal.getsignal(signal.SIGINT), sys.getprofile()),
        )

    def run(self, interrupter, culprits):
        """Returns whether the interrupted call had donated the state."""
        state, expected = self.copy(), self.surroundings()
        mine, caught = fs.rank() in culprits, None
        try:
            with without_collection(), interrupter if mine else nullcontext():
                self.call(state)
        except (KeyboardInterrupt, RuntimeError) as error:
            caught = error  # As in a notebook, the traceback keeps all frames alive.
        assert self.surroundings() == expected
        assert isinstance(caught, KeyboardInterrupt) or not mine
        assert not isinstance(caught, RuntimeError) or "is at the regrouping" in str(caught)
        regroup()
        donated = state.latest() is not state
        assert set(on_all_ranks(donated)) == {donated}
        state = state.latest()
        assert_identical(snapshot(state), self.after if donated else self.before)
        assert_identical(snapshot(train(state if donated else self.call(state))), self.end)
        return donated


def regroup():
    """A rank that was stopped before it reached the others has left them waiting in the call."""
    with suppress(RuntimeError, KeyboardInterrupt), connect().collective_call("the regrouping"):
        return
    regroup()


class AtLine:
    """Raises SIGINT at the `moment`-th line that funcshard runs, or failing that at the end."""

    def __init__(self, moment):
        self.moment, self.lines = moment, 0

    def trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        self.lines += event == "line"
        if self.lines == self.moment:
            self.lines += 1
            sys.settrace(None)
            # As for a real signal, the handler is told the frame that was running.
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return self.trace

    def __enter__(self):
        sys.settrace(self.trace)

    def __exit__(self, kind, *_):
        sys.settrace(None)
        if kind is None and self.lines < self.moment < math.inf:
            raise KeyboardInterrupt


class AfterSeconds:
    """A real SIGINT from another thread, which also lands inside torch and system calls."""

    def __init__(self, seconds):
        target = threading.get_ident(), signal.SIGINT
        self.timer = threading.Timer(seconds, signal.pthread_kill, target)

    def __enter__(self):
        self.timer.start()

    def __exit__(self, kind, *_):
        self.timer.join()  # Another rank's signal may have ended the call before this one came.
        if kind is not KeyboardInterrupt:
            time.sleep(30)


def sweep(name, **options):
    with handled_by(signal.default_int_handler):
        trial = Trial(name, **options)
        state, counter = trial.copy(), AtLine(math.inf)
        with counter:
            trial.call(state)
        lines = max(on_all_ranks(counter.lines))
        moments = np.unique(np.linspace(1, lines, MOMENTS, dtype=int)).tolist()
        donated = {trial.run(AtLine(moment), who(n)) for n, moment in enumerate(moments)}
    assert donated == {False, name not in ("eval_step", "bind")}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_line(name):
    sweep(name, precision="bf16")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["step", "bind"])
def test_ctrl_c_at_any_line_with_sharded_weights(name):
    sweep(name, shard="params", transport="collective", remat=True)


@pytest.mark.ranks(3)
def test_ctrl_c_at_any_line_on_several_hosts():
    world = connect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(channel.descriptors, "host_identity", lambda: f"host {fs.rank()}")
        patch.setattr(world, "channel", channel.Channel(dist.new_group(), 60))
        sweep("step")


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_real_signals_at_random_moments(shard):
    with handled_by(signal.default_int_handler):
        trial, generator = Trial("step", shard=shard), random.Random(fs.rank())
        state, started = trial.copy(), time.monotonic()
        trial.call(state)
        seconds = time.monotonic() - started
        for number in range(MOMENTS):
            trial.run(AfterSeconds(generator.random() * seconds), who(number))


@pytest.mark.ranks(3)
def test_ranks_that_wait_for_one_that_was_stopped_between_steps_stop_too():
    state, expected = fs.init(mlp(), timeout=60), snapshot(train(train(fs.init(mlp()))))
    with handled_by(signal.default_int_handler):
        for absent in (0, 0, 1, 2):
            if fs.rank() != absent:
                with pytest.raises(KeyboardInterrupt), AfterSeconds(0.02):
                    train(state)
            dist.barrier()  # The end of a cell. The absent rank never joined the step.
            if absent:
                state = train(state)
    assert_identical(snapshot(state), expected)


@pytest.mark.ranks(2)
def test_ctrl_c_again_and_again_while_a_rank_waits_leaves_the_ranks_in_step(tmp_path):
    def loss(model, batch):
        if fs.rank() == 1:
            # Before rank 0 is in the step, an impatient Ctrl-C would rightly end it on the spot.
            while not (tmp_path / "begun").exists():
                time.sleep(0.01)
            time.sleep(0.2)
            for _ in range(5):
                os.kill(pids[0], signal.SIGINT)
                time.sleep(0.02)
            return mse(model, batch)
        (tmp_path / "begun").touch()
        raise LookupError("rank 0 now waits to tell rank 1")

    state, pids = fs.init(mlp()), on_all_ranks(os.getpid())
    with pytest.MonkeyPatch.context() as patch, handled_by(signal.default_int_handler):
        patch.setattr(interrupts, "_PATIENCE", 0)
        with pytest.raises((KeyboardInterrupt, RuntimeError)):
            fs.train_step(loss)(state, batch())
    assert train(state).step == 1


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("place", ["loss", "bind"])
def test_the_users_own_code_is_stopped_at_once(place):
    class Delicate:
        def __enter__(self):
            ctrl_c()  # Raised here, it would skip `__exit__`.
            reached.append("the end of __enter__")

        def __exit__(self, *error):
            reached.append("__exit__")

    def work(model, batch):
        with Delicate():
            ctrl_c()
        reached.append("too far")

    state, reached = fs.init(mlp(), shard="params"), []
    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        if place == "loss":
            fs.train_step(work)(state, batch())
        with fs.bind(state) as model:
            work(model, None)
    assert reached == ["the end of __enter__", "__exit__"]
    assert train(state).step == 1


def test_an_interrupted_checkpoint_leaves_no_hooks_while_its_traceback_is_kept():
    def loss(model, batch):
        return checkpoint(lambda x: (model(x), ctrl_c()), batch["x"], use_reentrant=False)

    state = fs.init(mlp())
    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt) as kept:
        fs.train_step(loss, autodiff="autograd")(state, batch())
    state, metrics = fs.train_step(mse, autodiff="func")(state, batch())  # It refuses hooks.
    assert metrics.loss == pytest.approx(mse(mlp(), batch()).item())
    assert "checkpoint" in [entry.name for entry in kept.traceback]


def test_a_handler_that_does_not_raise_is_called_once_and_the_step_goes_on():
    def schedule(updates):
        if armed:
            armed.pop()()
        return 0.1

    armed, calls = [], []
    state = fs.init(mlp(), fs.optim.sgd(schedule))
    armed.append(ctrl_c)
    with handled_by(lambda number, frame: calls.append(number)):
        assert train(state).step == 1
    assert calls == [signal.SIGINT]


def test_a_second_ctrl_c_after_a_while_is_not_kept_except_by_the_update(monkeypatch):
    def twice():
        ctrl_c()
        time.sleep(0.1)
        reached.append("first")
        ctrl_c()
        reached.append("second")

    def update(param, grad, state, step):
        if armed:
            armed.pop()()
        return param - grad, state

    monkeypatch.setattr(interrupts, "_PATIENCE", 0.05)
    armed, reached = [], []
    rule = fs.optim.Rule(lambda _: {}, update, lr=lambda _: (in_schedule and twice()) or 0.1)
    in_schedule = False
    state = fs.init(mlp(), rule)
    with handled_by(signal.default_int_handler):
        in_schedule = True
        with pytest.raises(KeyboardInterrupt):
            train(state)
        assert (reached, state.step) == (["first"], 0)
        in_schedule, armed = False, [twice]
        with pytest.raises(KeyboardInterrupt):
            train(state)
        assert (reached, state.latest().step) == (["first", "first", "second"], 1)


def test_ctrl_c_in_a_weakrefs_callback_is_not_lost():
    def loss(model, batch):
        weakref.finalize(torch.ones(1), ctrl_c)  # Python drops what this raises.
        return mse(model, batch)

    state, hook = fs.init(mlp()), sys.unraisablehook
    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        fs.train_step(loss)(state, batch())
    assert (state.step, sys.unraisablehook) == (0, hook)
