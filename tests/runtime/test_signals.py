"""No signal's handler sees or leaves half an update, whether it exits, raises or saves."""

import os
import random
import signal
import threading
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import funcshard as fs
from tests.distributed.test_faults import reports
from tests.project.test_docs import ROOT, blocks
from tests.support.models import mse, regression
from tests.support.plain import assert_identical, snapshot
from tests.support.signals import handled_by, on_all_ranks, who, without_collection

pytestmark = pytest.mark.cpu("signals")

SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM, signal.SIGINT


class Preempted(RuntimeError):
    """Of the type that `torch.func` refuses a model with."""


def preempt(*_):
    raise Preempted


def train(state, loss=mse):
    return fs.train_step(loss)(state, fs.shard_batch(regression(12)))[0]


def small_state(optimizer=None, shard="grads"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, affine=False))
    return fs.init(model, optimizer or fs.optim.adamw(), ema=fs.EMA(0.9), shard=shard, timeout=60)


def signal_when(go, seconds, number):
    """The thread starts early, since a handler that raises inside `Thread.start` breaks it."""

    def send():
        with go:
            time.sleep(seconds)
            if number is not None:
                os.kill(os.getpid(), number)

    thread = threading.Thread(target=send)
    thread.start()
    return thread


@pytest.mark.ranks(1, 2)
def test_signals_at_random_moments_tear_no_state_and_no_checkpoint(tmp_path, quick):
    """Each signal comes to one rank or to all, in a loop of steps. Its handler raises, exits, or
    saves and then does so. The checkpoint must be a step of the run that had no signals."""

    def handler(number, frame):
        if armed:  # A rank may have followed another before its own signal comes.
            armed.clear()
            if saves:
                fs.save(state.latest(), folder)
            raise ending

    generator, armed, found = random.Random(fs.rank()), [], []
    shard = "params" if fs.world_size() > 1 else "grads"
    state, started = train(small_state(shard=shard)), time.monotonic()
    state = train(state)
    seconds = min(on_all_ranks(time.monotonic() - started))
    with ExitStack() as stack:
        stack.enter_context(mock.patch("os.fsync"))
        for number in SIGNALS:
            stack.enter_context(handled_by(handler, number))
        for trial in range(70 if quick else 200):
            saves, ending = trial % 5 < 2, (SystemExit, Preempted)[trial % 7 % 2]
            folder, go = tmp_path / str(trial), threading.Lock()
            go.acquire()
            number = SIGNALS[trial % 4] if fs.rank() in who(trial) else None
            sender = signal_when(go, generator.random() * seconds, number)
            on_all_ranks(None)
            with without_collection():
                try:
                    armed.append(True)
                    go.release()
                    while True:
                        state = train(state)
                except ending:
                    if not saves:
                        fs.save(state.latest(), folder)
            sender.join()
            state = state.latest()
            found.append((state.step, folder, snapshot(state)))

    expected = small_state(shard=shard)
    for step, folder, tensors in found:
        while expected.step < step:
            expected = train(expected)
        loaded = fs.load(folder, like=expected)
        assert loaded.step == step
        assert_identical([tensors, snapshot(loaded)], [snapshot(expected)] * 2)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_between_two_leaves_of_the_update_waits_for_its_end(number):
    def update(param, grad, state, step):
        if armed:
            signal.raise_signal(armed.pop())
        return param - 0.1 * grad, state

    armed, seen = [], []
    rule = fs.optim.Rule(lambda _: {}, update, lr=0.1, elementwise=True)
    state, expected = small_state(rule), snapshot(train(small_state(rule)))
    armed += [number] * (fs.rank() == 0)
    with handled_by(lambda *_: seen.append(snapshot(state.latest())), number):
        train(state)
    assert_identical(seen, [expected])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGTERM])
def test_a_handler_waits_for_the_end_of_a_step(number):
    def signalled(model, batch):
        if fs.rank() == 0:
            signal.raise_signal(number)
        return mse(model, batch)

    state = small_state()
    with handled_by(preempt, number), pytest.raises(Preempted):
        train(state, signalled)
    assert_identical(snapshot(state.latest()), snapshot(train(small_state())))


@pytest.mark.ranks(2)
def test_a_rank_without_the_handler_is_told_to_install_it():
    def loss(model, batch):
        if fs.rank() == 0:
            signal.raise_signal(signal.SIGUSR1)
        return mse(model, batch)

    state = small_state()
    handler = (lambda *_: snapshot(state.latest())) if fs.rank() == 0 else signal.SIG_IGN
    with handled_by(handler, signal.SIGUSR1), pytest.raises(RuntimeError, match="same handler"):
        train(state, loss)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("in_a_step", [False, True])
def test_another_signal_waits_for_a_handler_that_saves(in_a_step, tmp_path):
    def loss(model, batch):
        signal.raise_signal(signal.SIGTERM)
        return mse(model, batch)

    def save(number, frame):
        with mock.patch("os.fsync", lambda _: signal.raise_signal(signal.SIGUSR1)):
            fs.save(state.latest(), tmp_path / "first")
        fs.save(state.latest(), tmp_path / "second")
        order.append(number)

    state, order = small_state(), []
    with (
        handled_by(save, signal.SIGTERM),
        handled_by(lambda number, _: order.append(number), signal.SIGUSR1),
    ):
        train(state, loss) if in_a_step else signal.raise_signal(signal.SIGTERM)
        train(state.latest())
    assert order == [signal.SIGTERM, signal.SIGUSR1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("place", ["before the signal", "in the handler", "in the step"])
def test_loader_workers_that_die_of_sigterm_do_not_stop_the_save(place, number, tmp_path):
    def kill_the_worker(now):
        if now == place:  # A worker takes its parent's SIGTERM for a request to end.
            os.system(f"kill -{int(number)} {worker.pid}")
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            signal.raise_signal(signal.SIGCHLD)

    def loss(model, batch):
        kill_the_worker("in the step")
        signal.raise_signal(signal.SIGTERM)
        return mse(model, batch)

    def save_and_exit(number, frame):
        kill_the_worker("in the handler")
        fs.save(state.latest(), tmp_path)
        raise SystemExit

    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=list))
    next(batches)
    [worker], state = batches._workers, train(small_state())
    ending = SystemExit if number == signal.SIGTERM else RuntimeError
    with handled_by(save_and_exit, signal.SIGTERM), pytest.raises(ending):
        kill_the_worker("before the signal")
        train(state, loss) if place == "in the step" else signal.raise_signal(signal.SIGTERM)
    if number == signal.SIGTERM:
        assert fs.load(tmp_path, like=state.latest()).step == state.latest().step


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGTERM])
def test_a_handler_saves_the_extra_state_of_a_whole_step(number, tmp_path):
    def slow(model, batch):
        loss = mse(model, batch)
        signal.raise_signal(number)
        return loss

    state, fresh = train(fs.init(Counting(6, 3))), Counting(6, 3)
    save = handled_by(lambda *_: fs.save(state.latest(), tmp_path), number)
    with save:
        train(state, slow)
    assert fs.load(tmp_path, like=fs.init(fresh)).step == fresh.calls == 2


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("collectives", [False, True])
def test_a_handler_waits_out_an_evaluation_only_if_that_has_collectives(collectives, shard):
    def loss(model, batch):
        if collectives:
            on_all_ranks(None)
        if not seen:
            signal.raise_signal(signal.SIGTERM)
        seen.append(None)
        return mse(model, batch)

    state, seen = small_state(shard=shard), []
    with handled_by(preempt, signal.SIGTERM), pytest.raises(Preempted):
        fs.eval_step(loss)(state, fs.Microbatches([regression(4)] * 60))
    assert (len(seen) == 60) == (collectives and fs.world_size() > 1)


def run_the_recipe(folder, victims):
    """The manual's script, in which `victims` get SIGTERM during step 3. Returns how it ended."""

    def signalled(data):
        if names["state"].step == 2 and fs.rank() in victims:
            os.kill(os.getpid(), signal.SIGTERM)
        return data

    def train_step(loss_fn, wrapped=fs.train_step):
        return wrapped(lambda model, batch: loss_fn(model, signalled(batch)))

    os.chdir(folder)
    torch.manual_seed(0)
    names, fs.train_step = {}, train_step
    try:
        exec(blocks(ROOT / "docs/clusters.md")[0], names)
    except SystemExit as ended:
        return f"exit {ended.code}", names["run"].latest().name
    return "end", names["run"].latest().name


@pytest.mark.parametrize("victims", [[1], [0, 1]])
def test_the_manuals_recipe_saves_and_resumes_to_the_same_bits(tmp_path, victims):
    def run(name, victims):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return reports(run_the_recipe, folder, victims, victim=None, ranks=2, linger=True)

    def tensors(name):
        files = sorted(tmp_path.glob(f"{name}/out/*/step-00000100/*.safetensors"))
        assert files
        return list(map(load_file, files))

    assert run("broken", victims) == [("exit 0", "step-00000003")] * 2
    assert run("broken", []) == run("whole", []) == [("end", "step-00000100")] * 2
    assert_identical(tensors("broken"), tensors("whole"))
