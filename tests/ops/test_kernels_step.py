"""Whole steps through the interpreted kernels, on peer memory, with ranks held up at random."""

import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import cloudpickle
import optree
import pytest
import torch

import funcshard as fs
from funcshard.distributed import peer_memory
from funcshard.distributed.transport import Peer
from tests.support.interpreter import interpreted
from tests.support.kernel_checks import REDUCE, UPDATE
from tests.support.kernel_training import train
from tests.support.plain import LEVELS, assert_identical
from tests.support.scenario import Scenario, play

pytestmark = pytest.mark.cpu("Triton's interpreter")

pytest.importorskip("triton")
cloudpickle.register_pickle_by_value(sys.modules[__name__])

RANKS = 3
WORK = [
    [(4, [0, 1, 2]), (3, [2, 2]), (5, [1, 0])],
    [(0, []), (1, [0]), (2, [0, 0])],
]


@pytest.fixture(scope="module")
def run():
    with interpreted(RANKS) as run:
        yield run


def scenario(shard):
    options = {"shard": shard, "transport": "peer", "bucket_size": 192}
    return Scenario(WORK, microbatches=2, clip_norm=0.1, options=options)


def random_pauses():
    """Called on each rank, it gives that rank's way of pausing."""
    draws = random.Random(fs.rank())
    return lambda place: time.sleep(draws.choice([0, 0, 0, 0.002, 0.02]))


def lagging(where):
    """Rank 1 alone is late, and always in one place, so that a race has a certain outcome."""
    return lambda place: time.sleep(0.1 * (place == where and fs.rank() == 1))


class Watched:
    """Stands in for a kernel. It counts launches, and pauses before and after them."""

    def __init__(self, kernel, name, launches, pause):
        self.kernel, self.name, self.launches, self.pause = kernel, name, launches, pause

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            # The compile tests assume this much, since Triton specialises on it.
            for arg in optree.tree_leaves(args):
                if (
                    isinstance(arg, int) or arg.itemsize > 1
                ):  # Not the flags, which may lie anywhere.
                    assert (arg if isinstance(arg, int) else arg.data_ptr()) % 16 == 0
            self.launches[self.name] += 1
            with pausing(self.pause, self.name):
                self.kernel[grid](*args, **kwargs)

        return launch


@contextmanager
def pausing(pause, place):
    pause(place)
    yield
    pause(place)


def watch(job, pauses=random_pauses, sabotage=None):
    """Run `job` with pauses and without the twins. Returns its result, and the launches."""
    from funcshard.ops import kernels

    launches, pause = Counter(), pauses()
    allocate, reduce_scatter = peer_memory.allocate, Peer.reduce_scatter

    def slow_memory(*args):
        shared = allocate(*args)
        if sabotage == "no barrier":
            shared = shared._replace(arrive=lambda: None, wait=lambda: None)
        return shared._replace(wait=pausing(pause, "barrier")(shared.wait))

    def slow_staging(self, width, dtype, fill, *args):
        if sabotage == "one send buffer":
            self._turn = 0
        reduce_scatter(self, width, dtype, pausing(pause, "staging")(fill), *args)

    with ExitStack() as stack:
        for name in ("reduce", "update"):
            watched = Watched(getattr(kernels, f"{name}_kernel"), name, launches, pause)
            stack.enter_context(mock.patch.object(kernels, f"{name}_kernel", watched))
        for module in (REDUCE, UPDATE):
            stack.enter_context(mock.patch.object(module, "twin", None))
        stack.enter_context(mock.patch.object(peer_memory, "allocate", slow_memory))
        stack.enter_context(mock.patch.object(Peer, "reduce_scatter", slow_staging))
        return job(), launches


def assert_ranks_agree_and_ran_kernels(results):
    for tensors, launches in results:
        assert_identical(tensors, results[0][0])
        assert launches["reduce"] and launches["update"]


@pytest.mark.parametrize("shard", LEVELS)
def test_ranks_on_different_routes_equal_plain_pytorch(run, shard):
    assert_ranks_agree_and_ran_kernels(run(watch, partial(play, scenario(shard))))


@pytest.mark.parametrize("shard", LEVELS)
def test_bf16_equals_plain_autocast(run, shard):
    options = {"shard": shard, "transport": "peer", "bucket_size": 1024, "device": "cpu"}
    assert_ranks_agree_and_ran_kernels(run(watch, partial(train, torch.bfloat16, "auto", options)))


@pytest.mark.parametrize("shard", ["optimizer", "grads"])
def test_launches_do_not_grow_with_the_number_of_leaves(run, shard):
    options = {"shard": shard, "transport": "peer", "device": "cpu"}
    jobs = (partial(train, torch.float32, "auto", options, depth) for depth in (1, 6))
    few, many = (run(watch, job, partial(lagging, None))[0][1] for job in jobs)
    assert few == many
    assert few["update"] == 2 + 1 + 3  # To compile, to fill the state, and in each step.


@pytest.mark.parametrize(
    ("sabotage", "late"), [("no barrier", "staging"), ("one send buffer", "reduce")]
)
@pytest.mark.slow
def test_these_checks_catch_a_race(run, sabotage, late):
    options = {"shard": "optimizer", "transport": "peer", "bucket_size": 192}
    job = partial(play, Scenario(WORK[:1], options=options))
    run(watch, job, partial(lagging, late))
    with pytest.raises(AssertionError):
        run(watch, job, partial(lagging, late), sabotage)
