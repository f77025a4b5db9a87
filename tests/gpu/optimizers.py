"""torch's optimizers with a scheduler, and several averages in one kernel."""

import copy

import torch
from torch.testing import assert_close

import funcshard as fs
from tests.support.models import mlp, mse, regression

DECAYS = {"fast": 0.5, "slow": 0.9, "slowest": 0.99}


def torch_optimizer(device, name, capture, options):
    model = mlp().to(device)
    plain = copy.deepcopy(model)
    optimizers = [
        getattr(torch.optim, name)(m.parameters(), weight_decay=0.1) for m in (model, plain)
    ]
    cycles = {"total_steps": 9, "cycle_momentum": name != "Adafactor"}
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.02, **cycles) for o in optimizers]
    ema = {key: fs.EMA(decay) for key, decay in DECAYS.items()}
    state = fs.init(model, optimizers[0], ema=ema, device=device, **options)
    averages = {key: copy.deepcopy(plain.state_dict()) for key in DECAYS}
    step = fs.train_step(mse, capture=capture)
    for number in range(6):
        batch = {key: rows.to(device) for key, rows in regression(12, number).items()}
        state, _ = step(state, fs.shard_batch(batch))
        optimizers[1].zero_grad()
        mse(plain, batch).backward()
        optimizers[1].step()
        for scheduler in schedulers:
            scheduler.step()
        for key, decay in DECAYS.items():
            averages[key] = fs.ema_update(averages[key], plain.state_dict(), decay)
    expected = dict(plain.state_dict()), {key: dict(tree) for key, tree in averages.items()}
    assert_close(fs.gather((state.trainable, state.ema)), expected, rtol=1e-3, atol=1e-4)
