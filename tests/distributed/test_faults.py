"""A rank that dies or stalls in mid-step is named by all the others, and none of them hangs.

These tests spoil their processes, so they fork new ones from a server that has imported torch.
"""

import itertools
import os
import re
import signal
import threading
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import funcshard as fs
from funcshard.distributed.collectives import RankGroup
from funcshard.distributed.job import channel, descriptors, failures, watchdog
from funcshard.distributed.job.network import host_store
from funcshard.distributed.transport import Transport
from funcshard.distributed.unshard import Unsharder
from funcshard.distributed.world import connect
from funcshard.launcher.launch import environment
from funcshard.state.param_group import ParamGroup
from funcshard.step.reduce import Reducer
from tests.support.device import ON_GPU
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS
from tests.support.pool import forks

TIMEOUT = 2
PLACES = ["forward", "backward", "transfer", "update"]
LINKS = ["peer", "collective", "hosts"]
START = "_start" if ON_GPU else "_start_pairwise"


def as_rank(settings, report, linger, function, *args):
    os.environ.update(settings)
    torch.set_num_threads(1)
    try:
        report.send(function(*args))
    except Exception as error:
        report.send(f"{type(error).__name__}: {error}")
    time.sleep(300 * linger)
    os._exit(0)


def reports(function, *args, victim, ranks=3, linger=False):
    """What the ranks but `victim` return or raise. They may exit then, or `linger` as in a cell."""
    store = host_store()
    pipes, processes = [forks.Pipe(duplex=False) for _ in range(ranks)], []
    try:
        for rank, (_, report) in enumerate(pipes):
            settings = environment(rank, ranks, store.port)
            arguments = settings, report, linger, function, *args
            processes.append(forks.Process(target=as_rank, args=arguments))
            processes[-1].start()
        survivors = [pipe for rank, (pipe, _) in enumerate(pipes) if rank != victim]
        return [pipe.recv() if pipe.poll(90) else "no report" for pipe in survivors]
    finally:
        for process in processes:
            process.kill()
            process.join()


def pretend_several_hosts():
    descriptors.host_identity = lambda: f"host {fs.rank()}"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def sleep():
    time.sleep(300)


def step_into(fault, victim, place, link, shard, fan_out=8):
    """How long the step took to raise, and the error. The next call must raise the same."""
    channel._FAN_OUT = fan_out
    if link == "hosts":
        pretend_several_hosts()
    transport = "peer" if link == "peer" else "collective"
    timeout = 600 if fault is die else TIMEOUT
    state = fs.init(mlp(), shard=shard, transport=transport, bucket_size=48, timeout=timeout)

    def strike(*_, at):
        if place == at and fs.rank() == victim:
            fault()

    def before(owner, name, at):
        method = getattr(owner, name)
        setattr(owner, name, lambda *args: strike(at=at) or method(*args))

    def loss(model, batch):
        hidden = model[:2](batch["x"])
        strike(at="forward")
        hidden.register_hook(lambda _: strike(at="backward"))
        return (model[2:](hidden) - batch["y"]).square().mean()

    sends = (Transport, "reduce_scatter") if link == "peer" else (RankGroup, START)
    before(*sends, at="transfer")
    before(ParamGroup, "write_weights", at="update")
    dist.barrier()
    started = time.monotonic()
    with pytest.raises(RuntimeError) as raised:
        fs.train_step(loss)(state, regression())
    seconds = time.monotonic() - started
    with pytest.raises(RuntimeError) as again:
        fs.train_step(mse)(state.latest(), regression())
    assert str(again.value) == str(raised.value)
    return seconds, str(raised.value)


def check(found, message, earliest, latest):
    assert [report for report in found if isinstance(report, str)] == []
    assert [text.split(".")[0] for _, text in found] == [message] * len(found)
    seconds = max(seconds for seconds, _ in found)
    assert earliest <= seconds < latest


@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("place", PLACES)
def test_a_rank_that_is_killed_is_named(place, link, shard):
    victim = (PLACES.index(place) + LINKS.index(link)) % 3
    linger = (PLACES.index(place) + (shard == "grads")) % 2
    found = reports(step_into, die, victim, place, link, shard, victim=victim, linger=linger)
    check(found, f"Lost rank {victim}: its process ended", 0, 30)


@pytest.mark.parametrize(
    ("fault", "place", "link", "shard"),
    [
        (sleep, "forward", "hosts", "params"),
        (freeze, "backward", "peer", "grads"),
        (freeze, "transfer", "hosts", "grads"),
        (sleep, "transfer", "collective", "params"),
        (sleep, "update", "collective", "grads"),
    ],
)
def test_a_rank_that_stalls_is_named_at_the_timeout(fault, place, link, shard):
    found = reports(step_into, fault, 2, place, link, shard, victim=2, linger=True)
    check(found, f"No answer from rank 2 for {TIMEOUT} s", TIMEOUT, TIMEOUT + 20)


def test_a_rank_is_named_by_those_that_hear_of_it_only_through_others():
    arguments = die, 3, "forward", "hosts", "grads", 2
    found = reports(step_into, *arguments, victim=3, ranks=5, linger=True)
    check(found, "Lost rank 3: its process ended", 0, 30)


def lose_the_store_too(fault):
    """Without a launcher, rank 0 hosts the store that the roll call is taken at."""
    failures.GRACE = 0.5
    launcher = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    if fs.rank() == 0:
        store = host_store()
        launcher.set("port", str(store.port))
    os.environ["MASTER_PORT"] = launcher.get("port").decode()
    return step_into(fault, 0, "forward", "peer", "grads")


def test_the_rank_that_hosts_the_store_is_named_too():
    check(
        reports(lose_the_store_too, die, victim=0, linger=True),
        "Lost rank 0: its process ended",
        0,
        30,
    )
    found = reports(lose_the_store_too, freeze, victim=0, ranks=2)
    check(found, f"No answer from rank 0 for {TIMEOUT} s", TIMEOUT, TIMEOUT + 20)


class QueueOnAGpu:
    """Stands in for NCCL: the host is stuck behind a collective until the group is aborted."""

    group_name = "queue"

    def __init__(self):
        self.aborted = threading.Event()
        self.abort, self.size, self.rank = self.aborted.set, lambda: 1, lambda: 0


def wait_for_a_gpu(fault):
    watchdog._PATIENCE = 0.1
    world, queue = connect(), QueueOnAGpu()
    world.channel.groups.add(queue)
    started = time.monotonic()
    with pytest.raises(RuntimeError) as raised, world.collective_call("a step"):
        world.watchdog.expect(mock.Mock(query=lambda: True), 0)  # What has finished is never late.
        if fs.rank() == 1:
            fault()
        world.watchdog.expect(mock.Mock(query=lambda: False), 600 if fault is die else TIMEOUT)
        assert queue.aborted.wait(60)
    return time.monotonic() - started, str(raised.value)


def test_the_watchdog_frees_a_host_that_waits_for_its_gpu():
    check(reports(wait_for_a_gpu, die, victim=1), "Lost rank 1: its process ended", 0, 30)
    found = reports(wait_for_a_gpu, sleep, victim=1)
    check(found, f"No answer from rank 1 for {TIMEOUT} s", TIMEOUT, TIMEOUT + 20)


def read_metrics_during_an_abort():
    """An abort wakes the reader of a download, while the ranks have yet to agree on the cause."""
    world, queue = connect(), QueueOnAGpu()
    metrics = fs.eval_step(mse)(fs.init(mlp()), regression())
    world.channel.groups.add(queue)
    world.channel.detector._verdict = lambda _: time.sleep(0.5) or "Lost rank 2"
    threading.Thread(target=world.channel.give_up, args=[[]]).start()
    assert queue.aborted.wait(60)
    return metrics.loss


def test_metrics_that_an_abort_may_have_spoiled_cannot_be_read():
    found = reports(read_metrics_during_an_abort, victim=None, ranks=2, linger=True)
    assert found == ["RuntimeError: Lost rank 2"] * 2


def run_out_of_memory(owner, method, shard, has_data=True, warm=False, times=1):
    """Rank 1 cannot allocate in a step. Returns what that step and the next one give."""

    def allocate(*args):
        if next(calls) < times:
            raise torch.OutOfMemoryError("It is full")
        return real(*args)

    state = fs.init(mlp(), fs.optim.sgd(0), shard=shard, transport="collective", bucket_size=64)
    if warm:
        state, _ = fs.train_step(mse)(state, regression())
    real, calls = getattr(owner, method), itertools.count()
    full = mock.patch.object(owner, method, allocate)
    batch, outcomes = regression() if has_data or fs.rank() == 0 else None, []
    for fault in (full if fs.rank() == 1 else nullcontext(), nullcontext()):
        try:
            with fault:
                outcomes.append(fs.train_step(mse)(state, batch)[1].loss)
        except RuntimeError as error:
            outcomes.append(f"{type(error).__name__}: {error}")
    return outcomes


@pytest.mark.parametrize(
    "place", [(Reducer, "_shard", "grads"), (Unsharder, "_allocate", "params")]
)
@pytest.mark.parametrize(("has_data", "warm"), [(True, False), (True, True), (False, True)])
def test_training_goes_on_after_one_rank_has_run_out_of_memory(place, has_data, warm):
    job = run_out_of_memory, *place, has_data, warm
    for first, second in reports(*job, victim=None, ranks=2, linger=True):
        assert first.startswith("OutOfMemoryError: rank 1 failed")
        assert second == pytest.approx(mse(mlp(), regression()).item())


def fail_to_begin_a_queued_transfer():
    world, outcomes = connect(), []
    for _ in range(2):
        with pytest.raises(RuntimeError) as raised, world.collective_call("a call"):
            if fs.rank() == 1:
                raise torch.OutOfMemoryError("It is full")
            world.count_transfer()  # NCCL returns at once from one that it has queued.
        outcomes.append(str(raised.value))
    return outcomes


@pytest.mark.parametrize(
    "job",
    [
        (run_out_of_memory, Transport, "reduce_scatter", "grads"),
        (run_out_of_memory, Unsharder, "_allocate", "params", False, False, 99),
        (fail_to_begin_a_queued_transfer,),
    ],
)
def test_ranks_do_not_go_on_with_a_transfer_that_one_of_them_never_began(job):
    for outcomes in reports(*job, victim=None, ranks=2, linger=True):
        for outcome in outcomes:
            assert re.search("cannot go on.*rank 1 failed with OutOfMemoryError", outcome)


def miss_the_users_collective(fault):
    """Rank 1 does `fault` in the place of an all-gather. How long the call took, and its error."""
    watchdog._PATIENCE, watchdog._PERIOD = 0.5, 0.1

    def loss(model, batch):
        if fs.rank() == 1:
            fault()
        else:
            dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
        return mse(model, batch)

    state = fs.init(mlp(), timeout=TIMEOUT if fault in (sleep, freeze) else 600)
    started = time.monotonic()
    with pytest.raises(RuntimeError) as raised:
        fs.train_step(loss)(state, regression())
    return time.monotonic() - started, str(raised.value)


def typo():
    raise NameError("name 'modle' is not defined")


def nothing():
    pass


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (typo, "rank 1 failed with NameError: name 'modle'"),
        (nothing, "collective of torch.distributed that rank 1 has not called"),
        (die, "Lost rank 1"),
        (freeze, f"No answer from rank 1 for {TIMEOUT} s"),
        (sleep, f"No answer from rank 1 for {TIMEOUT} s"),
    ],
)
def test_a_rank_that_misses_the_users_collective_is_named_with_the_cause(fault, message):
    victim = None if fault in (typo, nothing) else 1
    found = reports(miss_the_users_collective, fault, victim=victim, ranks=2, linger=True)
    for seconds, text in found:
        assert message in text
        assert seconds < 30


def train_with_another_default_device(folder):
    """A tensor that is made without a device lands on `meta`, and spoils the result."""
    rules = fs.optim.partition(
        {"0.weight": fs.optim.muon(), "2.*": fs.optim.sgd(), "*": fs.optim.adamw()}
    )
    cases = list(itertools.product(LEVELS, ["peer", "collective"]))
    models, batch = [mlp().append(torch.nn.BatchNorm1d(3)) for _ in 2 * cases], regression()

    def train(shard, transport):
        options = {"shard": shard, "transport": transport, "device": "cpu", "ema": fs.EMA(0.5)}
        state = fs.init(models.pop(), rules, precision="bf16", **options)
        state, _ = fs.train_step(mse, microbatches=2, clip_norm=0.1)(state, batch)
        fs.save(state, folder)
        state = fs.set_trainable(fs.load(folder, like=state), "[02].*")
        return fs.eval_step(mse, weights="ema")(state, batch).loss

    torch.set_default_device("meta")
    found = [train(*case) for case in cases]
    torch.set_default_device(None)
    return found, [train(*case) for case in cases]


def test_no_tensor_is_left_to_the_default_device(tmp_path):
    for report in reports(
        train_with_another_default_device, tmp_path, victim=None, ranks=2, linger=True
    ):
        assert isinstance(report, tuple), report
        assert report[0] == report[1]
