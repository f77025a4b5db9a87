"""Whole steps through the compiled kernels, in every precision."""

import pytest
import torch

from tests.support.device import on_host
from tests.support.hosts import on_hosts
from tests.support.kernel_training import train
from tests.support.plain import LEVELS, assert_identical
from tests.support.pool import run_on

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("shard", LEVELS),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str),
]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("transport", ["peer", "collective"])
@pytest.mark.parametrize("autodiff", ["auto", "autograd"])
def test_all_ranks_get_the_same_bits_and_equal_plain_autocast(
    ranks, dtype, shard, transport, autodiff
):
    options = {"shard": shard, "transport": transport, "device": "cuda", "bucket_size": 1024}
    first, *others = run_on(ranks, lambda: on_host(train(dtype, autodiff, options)))
    for other in others:
        assert_identical(other, first)


@pytest.mark.ranks(4)
def test_so_they_do_on_two_hosts(dtype, shard):
    with on_hosts(*"aabb"):
        train(dtype, "auto", {"shard": shard, "device": "cuda", "bucket_size": 1024})
