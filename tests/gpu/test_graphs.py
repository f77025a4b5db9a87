"""What CUDA graphs have that a CPU's replay lacks: a pool, a capture that can fail, and an end."""

import gc

import pytest
import torch
from torch import nn

import funcshard as fs
from funcshard.distributed.job.groups import prepare_to_close
from tests.support.capture import Net, Pair, batch_of, noisy_loss, scheduled
from tests.support.models import mlp
from tests.support.syncs import no_syncs

pytestmark = pytest.mark.gpu


def test_constants_from_the_host_are_kept_as_a_padding_mask_needs():
    def make():
        torch.manual_seed(0)
        return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def loss(model, batch):
        zero = torch.tensor(0.0, device=batch["x"].device)
        mask = torch.where(batch["mask"] > 1.3, -1e4, zero)
        return model(batch["x"][None], src_key_padding_mask=mask[None])[0, [0, 2]].square().mean()

    pair = Pair(make, loss, tolerance=1e-4, autodiff="autograd")
    assert pair.run(3) == [False, True, True]
    pair.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_training_goes_on_after_a_wait_that_only_cuda_sees_has_ended_a_capture(shard):
    def loss(model, batch, waits):
        output = model(batch["x"])
        if waits:
            torch.linalg.inv(torch.eye(2, device=output.device))
        return output.square().mean()

    state = fs.init(Net(), **scheduled(shard=shard))
    step = fs.train_step(loss, capture=True, autodiff="autograd")
    with pytest.raises(ValueError, match=r"linalg\.inv"):
        for _ in range(3):
            state, _ = step(state, batch_of(0), True)
    for number in range(3):
        state, metrics = step(state, batch_of(number), False)
    assert not metrics.skipped


def test_graphs_that_were_freed_for_a_closing_group_are_recorded_again():
    pair, replayed = Pair(tolerance=1e-5, microbatches=10), []
    for number in range(4):
        if number == 2:
            prepare_to_close()
        replayed.append(pair.step(batch_of(number, 20)))
    assert replayed == [False, True] * 2
    pair.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_a_replay_never_waits(shard, transport):
    state = fs.init(Net(), **scheduled(precision="fp16", shard=shard, transport=transport))
    step = fs.train_step(noisy_loss, capture=True, clip_norm=1.0)
    state, _ = step(state, batch_of(0))
    with no_syncs():
        for number in range(3):
            state, _ = step(state, batch_of(number))
    assert state.step == 4


@pytest.mark.parametrize(
    ("width", "depth", "rows", "measure"),
    [(16, 96, 16384, "memory_reserved"), (256, 16, 64, "memory_allocated")],
)
def test_smaller_inputs_fit_in_the_first_graphs_memory_and_no_graph_keeps_its_gradients(
    width, depth, rows, measure
):
    gc.collect()
    torch.cuda.empty_cache()
    measure, found = getattr(torch.cuda, measure), []
    before, state = measure(), fs.init(mlp(sizes=(8, *[width] * depth, 8)))
    step = fs.train_step(lambda model, x: model(x).square().mean(), capture=True)
    for fewer in range(3):
        state, _ = step(state, torch.ones(rows - 8 * fewer, 8))
        found.append(measure() - before)
    assert found[-1] <= 1.15 * found[0]
