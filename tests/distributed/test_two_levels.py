"""Across hosts, gradients are summed within each host first."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import funcshard as fs
from funcshard.distributed.collectives import RankGroup
from tests.support.device import assert_close
from tests.support.hostile import late_streams
from tests.support.hosts import on_hosts
from tests.support.plain import LEVELS, assert_identical
from tests.support.scenario import Scenario, play

WORK = [(4, [0, 1, 2]), (3, [2, 2]), (0, []), (5, [1, 0])]
# In the last step a whole host has no data, whichever ranks it has.
STEPS = [WORK, WORK, WORK[::-1], [(2, [0]), (0, []), (0, []), (0, [])]]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("hosts", ["aabb", "abba", "aaab"])
def test_any_placement_equals_plain_pytorch_and_repeats_its_bits(shard, hosts):
    options = {"shard": shard, "bucket_size": 256}
    scenario = Scenario(STEPS, frozen={2}, microbatches=2, clip_norm=0.1, options=options)
    with on_hosts(*hosts):
        assert_identical(play(scenario), play(scenario))


@pytest.mark.ranks(4)
@pytest.mark.cpu("a stand-in for streams")
def test_so_it_does_on_a_late_device():
    scenario = Scenario(STEPS, options={"bucket_size": 256})
    with on_hosts(*"abab"):
        expected = play(scenario)
        with late_streams():
            assert_identical(play(scenario), expected)


@contextmanager
def leaving(hosts):
    """Yields the sizes of what this rank sends to other hosts."""

    def start(group, out, rows):
        far = (row for rank, row in zip(group.ranks, rows, strict=True) if hosts[rank] != mine)
        sizes.extend(row.nbytes for row in far)
        return real(group, out, rows)

    sizes, mine, real = [], hosts[fs.rank()], RankGroup._start_pairwise
    with mock.patch.object(RankGroup, "_start_pairwise", start):
        yield sizes


@pytest.mark.ranks(4)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.cpu("gloo's transfers")
def test_only_a_hosts_mean_leaves_it_in_16_bits(precision):
    def loss(model, x):  # The weighted sum of two ranks would overflow fp16.
        return fs.Weighted(model(x).float().mean(), 1e4 * (1 + fs.rank()))

    def gradients(hosts):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
        with on_hosts(*hosts) if hosts else nullcontext():
            state = fs.init(model, precision=precision, transport="collective", bucket_size=1 << 16)
            with leaving("aabb") as sizes:
                _, grads = fs.value_and_grad(loss)(state, torch.full((2, 256), 1.0 + fs.rank()))
            return fs.gather(grads), sum(sizes)

    (grads, sent), (expected, sent_flat) = gradients("aabb"), gradients(None)
    assert_close(grads, expected, rtol=1e-2, atol=1e-5)
    assert sent == pytest.approx(4 * 256 * 256 * 2 / 4, rel=0.01)
    assert sent_flat == pytest.approx(2 * sent, rel=0.01)
