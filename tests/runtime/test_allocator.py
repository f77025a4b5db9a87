"""The cap on a GPU's allocator, against a stand-in for torch's switch."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import funcshard as fs
from funcshard.distributed.world import connect
from funcshard.runtime import allocator


@pytest.mark.ranks(2)
def test_a_cap_holds_except_in_a_transfer_and_is_undone():
    fs.barrier()
    shares, seen = [0.5], []
    card = {
        "get_per_process_memory_fraction": lambda device: shares[-1],
        "set_per_process_memory_fraction": lambda share, device: shares.append(share),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=8 << 30),
        "memory_reserved": lambda device: 0,
    }
    server = mock.Mock(serve=lambda *_: seen.append(shares[-1]))
    with mock.patch.multiple(torch.cuda, **card), mock.patch.object(allocator, "_CAN_CAP", True):
        for size in (2 << 30, 1 << 20):
            with (
                connect().collective_call("a test") as coordinator,
                allocator.capped(torch.device("cuda"), size),
                coordinator.serving("test", server),
            ):
                coordinator.request([("test", 0)])
                seen.append(shares[-1])
    assert (seen, shares[-1]) == ([0.5, 0.25, 0.5, 0.5], 0.5)
