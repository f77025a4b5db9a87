"""Training in any precision and on any device, checked against plain PyTorch under autocast."""

import torch
from torch import nn

import funcshard as fs
from tests.support.device import assert_close
from tests.support.plain import Plain, adamw_pair, snapshot

ROWS = 3
MICROBATCHES = 2


def network(depth=2):
    torch.manual_seed(0)
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(33, 33), nn.Tanh())]
    return nn.Sequential(nn.Linear(8, 33), *hidden, nn.Linear(33, 1))


def masked_loss(model, batch):
    """Its weight is a tensor. If nothing is unmasked, that is 0, and the mean is NaN."""
    count = batch["mask"].sum()
    errors = (model(batch["x"]).float() - 1).square()
    return fs.Weighted((errors * batch["mask"]).sum() / count, count), {"count": count}


def batch_for(step, device):
    """The rows of all ranks. One microbatch, another on each step, is masked out."""
    parts = MICROBATCHES * fs.world_size()
    mask = (torch.rand(parts, ROWS) < 0.5).float()
    mask[:, 0] = 1
    mask[step % parts] = 0
    return {"x": torch.randn(parts * ROWS, 8).to(device), "mask": mask.view(-1, 1).to(device)}


def train(dtype, autodiff, options, depth=2):
    """Run on every rank. `options` are for `fs.init`. Returns the final tensors."""
    device, mixed = options["device"], dtype != torch.float32
    model = network(depth)
    # A large `eps` keeps Adam from blowing rounding errors up to the size of an update.
    rule, make_optimizer = adamw_pair(lr=0.05, eps=0.1)
    precision = fs.Precision(dtype, loss_scale=256.0 if dtype == torch.float16 else None)
    state = fs.init(model, rule, ema=fs.EMA(0.8), precision=precision, **options)
    plain = Plain(network(depth).to(device), make_optimizer, ema=0.8)
    step = fs.train_step(masked_loss, microbatches=MICROBATCHES, clip_norm=2.0, autodiff=autodiff)
    close = {"rtol": 2e-2, "atol": 1e-3} if mixed else {"rtol": 1e-4, "atol": 1e-5}
    for number in range(3):
        batch = batch_for(number, device)
        state, metrics = step(state, fs.shard_batch(batch))
        with torch.autocast(device, dtype, enabled=mixed):
            loss = masked_loss(plain.model, batch)[0]
        norm = plain.step(loss.mean, 2.0)
        found = metrics.loss, metrics.grad_norm, metrics.weight
        assert_close(found, (loss.mean.item(), norm, loss.weight.item()), **close)
    plain.check(state, **close)
    return snapshot(state)
