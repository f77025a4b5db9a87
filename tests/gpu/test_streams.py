"""Only the order of streams keeps data right, and a warm step never waits for the GPU."""

import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.device import on_device
from tests.support.kernel_training import batch_for, masked_loss, network
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, sgd_pair
from tests.support.syncs import no_syncs

pytestmark = pytest.mark.gpu
every_level = pytest.mark.parametrize("shard", LEVELS)
every_transport = pytest.mark.parametrize("transport", ["peer", "collective"])


def lag(_=None):
    torch.cuda._sleep(50_000_000)


@pytest.mark.ranks(2, 3)
@every_level
@every_transport
def test_one_ranks_gpu_lags_far_behind_its_host(shard, transport):
    rule, optimizer = adamw_pair(eps=0.1)
    state = fs.init(network(), rule, bucket_size=1024, shard=shard, transport=transport)
    plain = Plain(network(), optimizer)

    @fs.train_step(autodiff="autograd")
    def step(model, batch, late):
        loss, _ = masked_loss(model, batch)
        if late:
            loss.mean.register_hook(lag)
        return loss

    for number in range(4):
        batch = batch_for(number, "cpu")
        state, _ = step(state, fs.shard_batch(batch), number % fs.world_size() == fs.rank())
        plain.step(masked_loss(plain.model, batch)[0].mean)
    plain.check(state)


@pytest.mark.ranks(1, 2)
@every_level
@every_transport
def test_the_middle_of_a_model_lags_on_a_stream_of_its_own(shard, transport):
    rule, optimizer = adamw_pair(eps=0.1)
    state = fs.init(mlp(), rule, bucket_size=1024, shard=shard, transport=transport)
    plain, main, side = Plain(mlp(), optimizer), torch.cuda.current_stream(), torch.cuda.Stream()

    @fs.train_step(autodiff="autograd")
    def step(model, batch):
        hidden = model[:2](batch["x"])
        side.wait_stream(main)
        with torch.cuda.stream(side):
            lag()
            middle = model[2:4](hidden)
            middle.register_hook(lag)
        main.wait_stream(side)
        return nn.functional.mse_loss(model[4](middle), batch["y"])

    for _ in range(3):
        state, _ = step(state, fs.shard_batch(regression()))
        plain.step(mse(plain.model, regression()))
    plain.check(state)


def token_mean(model, batch):
    """A bare loss, whose weight is only known on the GPU."""
    labels = batch["mask"].flatten().long() - 1
    return nn.functional.cross_entropy(model(batch["x"]).repeat(1, 2), labels, ignore_index=-1)


@pytest.mark.ranks(1, 2)
@every_level
@every_transport
@pytest.mark.parametrize("autodiff", ["auto", "autograd"])
@pytest.mark.parametrize("pair", [adamw_pair, sgd_pair])
@pytest.mark.parametrize("loss", [masked_loss, token_mean])
@pytest.mark.parametrize("batch_on", ["cpu", "cuda"])
def test_a_warm_step_never_waits_on_nccl(shard, transport, autodiff, pair, loss, batch_on):
    options = {"shard": shard, "transport": transport, "precision": "bf16", "ema": fs.EMA(0.9)}
    state = fs.init(network(), pair()[0], **options)
    step = fs.train_step(loss, microbatches=2, clip_norm=1.0, autodiff=autodiff)
    batch = fs.shard_batch(batch_for(0, batch_on))
    state, _ = step(state, batch)
    with no_syncs():
        for _ in range(2):
            state, metrics = step(state, batch)
    assert not metrics.skipped


def test_a_planted_wait_is_caught():
    tensor = on_device(torch.ones(2))
    with no_syncs(), pytest.raises(RuntimeError, match="synchroniz"):
        tensor.sum().item()


UPLOADS = {
    "tensor": (lambda x: torch.tensor([1.0, 2.0], device=x.device), 1),
    "to": (lambda x: torch.ones(2).to(x.device), 1),
    "a list as an index": (lambda x: x[[0, 1]], 1),
    "a tensor as an index": (lambda x: x[torch.tensor([0, 1])], 1),
    "a number into a row": (lambda x: x.clone().__setitem__(0, 1.0), 0),
    "a number under a mask": (lambda x: x.clone().__setitem__(x > 0, 1.0), 0),
    "pinned": (lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True), 0),
}


@pytest.mark.parametrize(("upload", "waits"), UPLOADS.values(), ids=UPLOADS)
def test_a_profile_counts_the_uploads_that_block_the_host(upload, waits):
    step = fs.train_step(lambda model, batch: (upload(batch["x"]), mse(model, batch))[1])
    assert fs.profile(step, fs.init(mlp()), regression()).host_reads == waits
