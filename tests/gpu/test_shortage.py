"""`memory=` when the GPU's own allocator refuses."""

import pytest
import torch

import funcshard as fs
from funcshard.runtime import allocator
from tests.support.budgets import loss, tokens, tower, trained, warnings_logged
from tests.support.plain import assert_identical, snapshot

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not allocator._CAN_CAP, reason="this allocator has no limit"),
]


@pytest.mark.ranks(1, 2)
def test_a_step_is_repeated_when_one_rank_loses_its_memory():
    """What is left is enough only if blocks are recomputed."""
    step, batch = fs.train_step(loss, autodiff="autograd"), tokens(8 * fs.world_size(), 16384)
    expected = snapshot(trained(fs.init(tower(dropout=0.1)), step, [batch] * 5))
    state = trained(fs.init(tower(dropout=0.1), memory="8GB"), step, [batch] * 3)
    assert state.plan.recomputed == []
    torch.cuda.empty_cache()
    if fs.rank() == fs.world_size() - 1:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.6e9) / total)
    try:
        with warnings_logged() as lines:
            state = trained(state, step, [batch] * 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert ["ran out of memory" in line for line in lines] == [True] * (fs.rank() == 0)
    assert_identical(snapshot(state), expected)
