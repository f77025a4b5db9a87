"""A Lightning module that records what it sees, and trainers that can run on the shared ranks."""

import atexit
import logging
import os
import runpy
import signal
import sys
import warnings
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import lightning
import psutil
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcshard as fs
from funcshard.integrations.lightning import Strategy
from tests.support.device import DEVICE, ON_GPU, assert_close
from tests.support.models import mlp, regression


class Regressor(lightning.LightningModule):
    def __init__(self, interval="step", norm=False):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.seen = mlp(), []
        self.net[0].bias.requires_grad_(False)
        self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()

    def forward(self, x):
        return self.net(self.norm(x))

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return {"loss": loss, "index": batch_idx}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        lr = self.optimizers().param_groups[0]["lr"]
        self.seen.append([outputs["loss"].item(), outputs["index"], lr, self.global_step])

    def validation_step(self, batch):
        self.log("val", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        # Adam would hide a gradient that is off by a factor.
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        schedulers = torch.optim.lr_scheduler
        if self.hparams.interval == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return [optimizer], [{"scheduler": plateau, "monitor": "val"}]
        decay = schedulers.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": decay, "interval": self.hparams.interval}]


def loader(rows=20, seed=0):
    """Lightning's sampler divides it, so that a global batch has four rows."""
    return DataLoader(TensorDataset(*regression(rows, seed).values()), 4 // fs.world_size())


def contained(test):
    @wraps(test)
    def run(**arguments):
        with no_trace():
            test(**arguments)

    return run


@contextmanager
def no_trace():
    """A trainer changes the environment, the signal handlers and the thread count."""
    threads = torch.get_num_threads()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(rank_zero_only, "rank", fs.rank()),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
            torch.set_num_threads(threads)
            for number, handler in handlers.items():
                if signal.getsignal(number) is not handler:
                    signal.signal(number, handler)


class OrderedDDP(DDPStrategy):
    """Lightning copies rank 0's weights on a stream that it never waits for."""

    def configure_ddp(self):
        super().configure_ddp()
        torch.cuda.synchronize()


def trainer(shard="grads", init=None, stock=None, **options):
    """With `shard=None`, it is the stock one."""
    stock = stock or ("auto" if fs.world_size() == 1 else OrderedDDP() if ON_GPU else "ddp")
    checkpoints = any("Checkpoint" in type(c).__name__ for c in options.get("callbacks", ()))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        strategy=Strategy(shard=shard, **init or {}) if shard else stock,
        accelerator=DEVICE,
        devices=fs.world_size(),
        **{
            "max_epochs": 2,
            "num_sanity_val_steps": 1,
            "enable_checkpointing": checkpoints,
            **quiet,
            **options,
        },
    )


def fit(model, shard="grads", ckpt_path=None, **options):
    run = trainer(shard, **options)
    run.fit(model, loader(), loader(8, seed=1), ckpt_path=ckpt_path)
    return run


def run_script(*argv):
    """Call this in a process of its own."""
    sys.argv = list(argv)
    runpy.run_path(argv[0], run_name="__main__")
    atexit._run_exitfuncs()  # A forked process skips them, and the other ranks serve until then.
    for child in psutil.Process().children():
        assert child.wait(60) in (0, None)


def assert_same_run(ours, stock, **tolerance):
    assert_close(torch.tensor(ours.seen), torch.tensor(stock.seen), **tolerance)
    assert_close(ours.state_dict(), stock.state_dict(), **tolerance)
    assert {type(param) for param in ours.parameters()} == {nn.Parameter}
