"""Manual optimisation, finetuning callbacks and `pytorch_lightning`, against the stock trainer."""

import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks

import funcshard as fs
from funcshard.integrations.lightning import Strategy
from tests.support.device import DEVICE, assert_close
from tests.support.lightning_runs import Regressor, assert_same_run, contained, fit, loader
from tests.support.models import mlp

SMALL_UNITS = {"transport": "collective", "bucket_size": 64}


class Gan(Regressor):
    def __init__(self, toggles=True):
        lightning.LightningModule.__init__(self)
        self.net, self.judge, self.norm = mlp(), mlp(1, (3, 5, 1)), torch.nn.Identity()
        self.automatic_optimization, self.toggles, self.seen = False, toggles, []

    def training_step(self, batch, batch_idx):
        x, real = batch
        for number, optimizer in enumerate(self.optimizers()):
            if self.toggles:
                self.toggle_optimizer(optimizer)
            fake = self(x + torch.randn_like(x))
            if number:
                loss = (
                    F.softplus(-self.judge(real)) + F.softplus(self.judge(fake.detach()))
                ).mean()
            else:
                loss = F.softplus(-self.judge(fake)).mean()
                [grad] = torch.autograd.grad(loss, self.net[-1].weight, retain_graph=True)
                loss = loss + F.mse_loss(fake, real) * grad.norm()
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.2)
            optimizer.step()
            self.lr_schedulers()[number].step()
            if self.toggles:
                self.untoggle_optimizer(optimizer)
            self.seen.append([loss.item(), self.global_step])

    def on_train_batch_start(self, *_):
        torch.manual_seed(self.global_step + fs.rank())

    def on_train_batch_end(self, *_):
        pass

    def configure_optimizers(self):
        making = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)
        both = [making, torch.optim.Adam(self.judge.parameters(), 0.01)]
        return both, [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in both]


def fit_stock(model, **options):
    """DDP must be told that a backward may leave parameters unused."""
    unused = "ddp_find_unused_parameters_true" if fs.world_size() > 1 else "auto"
    return fit(model, None, stock=unused, **options)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["optimizer", "grads", "params"])
@pytest.mark.parametrize("toggles", [True, False])
@contained
def test_a_gan_equals_the_stock_trainers_and_resumes(shard, toggles, tmp_path):
    stock, ours, resumed = (Gan(toggles) for _ in range(3))
    fit_stock(stock)
    saving = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(ours, shard, init=SMALL_UNITS, callbacks=[saving])
    assert_same_run(ours, stock)
    fit(resumed, shard, tmp_path / "epoch=0.ckpt", init=SMALL_UNITS)
    assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(1, 2)
@contained
def test_a_modules_own_backward():
    class Own(Regressor):
        def backward(self, loss):
            (2 * loss).backward()
            self.net[2].bias.grad.zero_()

    fit(stock := Own(), None), fit(ours := Own(), "params")
    assert_same_run(ours, stock)


class Backboned(Regressor):
    def __init__(self):
        super().__init__()
        self.backbone = self.net[:3]

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[4].parameters(), 0.1, momentum=0.9)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@contained
def test_a_finetuning_callback_adds_groups_and_resumes(shard, tmp_path):
    def run(shard, epochs, *more, ckpt_path=None):
        model, others = Backboned(), [callbacks.BackboneFinetuning(1), *more]
        fit(model, shard, ckpt_path, callbacks=others, max_epochs=epochs)
        return model

    def saving(name):
        return callbacks.ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1)

    ours = run(shard, 3, saving("ours"))
    assert not torch.equal(ours.net[0].weight.cpu(), mlp()[0].weight)
    if fs.world_size() == 1:  # DDP does not reduce what was frozen when it was made.
        assert_same_run(ours, run(None, 3, saving("stock")))
        resumed = [
            run(level, 3, ckpt_path=tmp_path / name / "epoch=1.ckpt")
            for level, name in ((shard, "ours"), (None, "stock"))
        ]
        assert_same_run(*resumed)
    else:
        again = run(shard, 3, ckpt_path=tmp_path / "ours/epoch=0.ckpt")
        assert_close(again.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(1, 2)
@contained
def test_the_strategy_serves_pytorch_lightning_too(tmp_path):
    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def predict_step(self, batch):
            return self.net(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def run(strategy, epochs, ckpt_path=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = pytorch_lightning.Trainer(
            strategy=strategy,
            accelerator=DEVICE,
            devices=fs.world_size(),
            max_epochs=epochs,
            **quiet,
        )
        trainer.fit(model := Older(), loader(), ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return model.state_dict(), trainer.predict(model, loader())

    run(Strategy(shard="params"), 1)
    ours = run(Strategy(shard="params"), 2, tmp_path / "1.ckpt")
    tmp_path /= "stock"
    assert_close(ours, run("ddp" if fs.world_size() > 1 else "auto", 2))
