"""Peer memory on CUDA, against a stand-in for torch's allocator."""

from unittest import mock

import pytest
import torch
import torch.distributed._symmetric_memory as symmetric

from funcshard.distributed import peer_memory

pytestmark = pytest.mark.cpu("a stand-in for peer memory")


def allocate(device):
    shard_group = mock.MagicMock(device=torch.device(device), index=0, size=2)
    return peer_memory._symmetric(shard_group, 64)


def test_a_buffer_never_comes_from_the_pool_of_blocks_that_are_paired_already():
    stand_ins = {name: mock.Mock() for name in ("_SymmetricMemory", "rendezvous")}
    stand_ins["_SymmetricMemory"].empty_strided_p2p.return_value = fresh = torch.ones(64)
    with mock.patch.multiple(symmetric, get_mem_pool=None, **stand_ins):
        memory = allocate("cuda:0")
    assert memory.buffers[0] is stand_ins["rendezvous"].call_args.args[0] is fresh
    assert not fresh.any()


def test_torchs_allocator_takes_these_arguments():
    """It gets as far as the device, where wrong ones would be a `TypeError`."""
    with pytest.raises(RuntimeError, match=r"(?i)device type"):
        allocate("cpu")
