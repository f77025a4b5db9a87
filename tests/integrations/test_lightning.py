"""Lightning's strategy gives what the stock trainer gives, or refuses by name."""

import copy
import io
import os
import signal
from datetime import timedelta
from unittest import mock

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks, plugins
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import grad_norm
from lightning.pytorch.utilities.exceptions import SIGTERMException
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import funcshard as fs
from examples import lightning_diffusion as example
from funcshard.integrations.lightning import Strategy
from tests.support.budgets import Shortage
from tests.support.device import DEVICE, assert_close
from tests.support.hostile import late_device
from tests.support.lightning_runs import (
    Regressor,
    assert_same_run,
    contained,
    fit,
    loader,
    run_script,
    trainer,
)
from tests.support.models import mlp, mse, regression
from tests.support.pool import forks
from tests.support.saving import contents

LEVELS = "grads", "params"
CLAMP = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}
EXACT = {"rtol": 0, "atol": 0}


def compare(make, tolerance=None, **options):
    """Fits a new module with the stock trainer, and then one at each level."""
    stock = fit(make(), None, **copy.deepcopy(options))
    for shard in LEVELS:
        ours = fit(make(), shard, **copy.deepcopy(options))
        assert_same_run(ours.lightning_module, stock.lightning_module, **tolerance or {})
        assert_close(ours.callback_metrics, stock.callback_metrics, **tolerance or {})
    return ours, stock


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("interval", "options"),
    [
        ("step", {"gradient_clip_val": 0.3, "max_epochs": 1}),
        (
            "epoch",
            {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3, "val_check_interval": 2},
        ),
        (
            "plateau",
            {**CLAMP, "max_epochs": 3, "limit_train_batches": 2},
        ),
    ],
)
@contained
def test_fit_equals_the_stock_trainer(interval, options):
    ours, _ = compare(lambda: Regressor(interval), **options)
    assert ours.lightning_module.seen[-1][2] < 0.1


@pytest.mark.ranks(2)
@contained
def test_precision_is_the_trainers():
    ours, _ = compare(Regressor, {"rtol": 0.02, "atol": 0.01}, precision="bf16-mixed", max_steps=3)
    with ours.strategy.bind() as module:
        assert module.net[0].weight.dtype == torch.bfloat16


@contained
def test_double_precision():
    compare(Regressor, precision="64-true", max_epochs=1)


@contained
def test_an_overflow_skips_the_step_even_if_gradients_are_clamped():
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**19)
    plugin = plugins.MixedPrecision("16-mixed", DEVICE, scaler)
    ours, _ = compare(Regressor, {"rtol": 0.01, "atol": 0.002}, plugins=[plugin], **CLAMP)
    assert 0 < ours.strategy.state.updates < ours.global_step


@contained
def test_buffers_advance_with_each_batch_of_a_window():
    stock = fit(Regressor(norm=True), None, accumulate_grad_batches=2)
    ours = fit(Regressor(norm=True), "params", accumulate_grad_batches=2)
    assert_same_run(ours.lightning_module, stock.lightning_module)


class Watcher(Regressor):
    """Reads and writes weights, gradients and buffers in its hooks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("validated", torch.zeros(()))
        self.error, self.calls = torchmetrics.MeanSquaredError(), []

    def forward(self, x):
        return self.net(x) * self.scale

    def on_fit_start(self):
        self.net.to(self.device)
        self.net[0].load_state_dict(mlp(1)[0].state_dict())

    def on_train_batch_start(self, batch, batch_idx):
        self.scale = self.scale * 0.99
        self.net[2].weight.data[0].mul_(0.9)
        nn.init.constant_(self.net[2].bias, 0.1)

    def on_before_backward(self, loss):
        self.calls.append(("before", loss.item()))

    def on_after_backward(self):
        self.calls.append(("after", 0))

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))
        self.net[4].weight.grad.mul_(0.5)
        self.calls.append(("step", self.net[4].bias.grad.norm().item()))

    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.2, "norm")

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        self.calls.append(("stepped", self.net[4].weight.detach().cpu().sum().item()))

    def validation_step(self, batch):
        self.validated += 1
        self.error(self(batch[0]), batch[1])
        self.log("val", self.error)

    def on_train_epoch_end(self):
        file = io.BytesIO()
        torch.save(self.state_dict(), file)
        self.calls.append(("saved", len(file.getvalue()) > 0))
        self.calls.append(
            ("copy", copy.deepcopy(self.net)(torch.ones(6, device=self.device)).sum().item())
        )


@pytest.mark.ranks(1, 2)
@contained
def test_hooks_see_and_change_the_live_weights_and_gradients():
    with mock.patch("logging.Logger.warning") as warning:
        ours, stock = compare(Watcher, accumulate_grad_batches=2, max_epochs=1)
    names, values = zip(*ours.lightning_module.calls, strict=True)
    stock_names, stock_values = zip(*stock.lightning_module.calls, strict=True)
    assert names == stock_names
    assert values == pytest.approx(stock_values, abs=1e-5)
    assert not warning.called


@pytest.mark.ranks(2)
@contained
def test_one_rank_alone_can_run_the_model_in_a_callback():
    class Sampler(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.is_global_zero:
                module.sample = module(torch.ones(1, 6, device=module.device))

    model = fit(Regressor(), precision="bf16-mixed", callbacks=[Sampler()], max_epochs=1).model
    if fs.rank() == 0:
        assert_close(model.sample, model(torch.ones(1, 6)), rtol=0, atol=0.01)


@contained
def test_hooks_can_freeze_and_unfreeze_and_a_step_can_be_skipped():
    class Thawing(Regressor):
        def on_train_epoch_start(self):
            self.net[0].bias.requires_grad = self.current_epoch == 1
            self.net[2].requires_grad_(self.current_epoch == 1)

        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(len(outputs))

    compare(Thawing)
    assert compare(Thawing, accumulate_grad_batches=2)[0].model.net[0].bias.requires_grad


@pytest.mark.ranks(1, 2)
@contained
def test_a_hook_after_the_update_finds_the_clipped_gradient():
    class Late(Regressor):
        def on_train_batch_end(self, *_):
            self.seen.append(self.net[2].weight.grad.norm().item())

    compare(Late, gradient_clip_val=0.1)


@pytest.mark.ranks(1, 2)
@contained
def test_validate_test_and_predict_equal_the_stock_trainer():
    def results(shard):
        run, model = trainer(shard), Regressor()
        scores = [call(model, loader(8), verbose=False) for call in (run.validate, run.test)]
        return scores, run.predict(model, loader(9))  # Rank 0 has one batch more.

    stock = results(None)
    for shard in LEVELS:
        assert_close(results(shard), stock)


@pytest.mark.ranks(1, 2)
@contained
def test_top_k_and_early_stopping_equal_the_stock_trainer(tmp_path):
    def outcome(shard):
        folder = tmp_path / str(shard)
        keep = callbacks.ModelCheckpoint(folder, monitor="val", save_top_k=2, save_last="link")
        stop = callbacks.EarlyStopping("val", min_delta=1, patience=2)
        run = fit(Regressor(), shard, callbacks=[keep, stop], max_epochs=9, limit_train_batches=2)
        assert run.current_epoch == 3
        scores = run.test(ckpt_path="best", dataloaders=loader(4), verbose=False)
        return sorted(os.listdir(folder)), [scores, run.lightning_module.state_dict()]

    names, values = outcome(None)
    for shard in LEVELS:
        ours = outcome(shard)
        assert ours[0] == names
        assert_close(ours[1], values)


class Noisy(Regressor):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.2, self.training))


class Kill(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 1):
            raise InterruptedError


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("shard", "batches"), [("grads", 2), ("params", 1)])
@contained
def test_killed_and_resumed_equals_unbroken(shard, batches, tmp_path):
    def run(model, folder, *more, **options):
        saving = callbacks.ModelCheckpoint(tmp_path / folder, save_last=True)
        options |= {"init": {"ema": fs.EMA(0.5)}, "accumulate_grad_batches": batches}
        options |= {"limit_train_batches": 3, "limit_val_batches": 0}
        return fit(model, shard, callbacks=[saving, *more], max_time=timedelta(1), **options)

    unbroken = run(Noisy(norm=True), "unbroken")
    with pytest.raises(InterruptedError):
        run(killed := Noisy(norm=True), "killed", Kill())
    assert not torch.equal(killed.net[2].weight.cpu(), Noisy().net[2].weight)
    resumed = run(killed, "killed", ckpt_path="last")
    files = (tmp_path / "killed/last.ckpt").iterdir()
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    assert killed.seen[-3:] == unbroken.model.seen[-3:]
    assert_close(killed.state_dict(), unbroken.model.state_dict(), **EXACT)
    assert_close(*(fs.gather(each.strategy.state.ema) for each in (resumed, unbroken)), **EXACT)


class Signal(lightning.Callback):
    def __init__(self, number, rank):
        self.number, self.rank = number, rank

    def on_train_batch_start(self, trainer, *_):
        if (trainer.fit_loop.total_batch_idx, trainer.global_rank) == (1, self.rank):
            signal.raise_signal(self.number)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("shard", "rank", "batches"), [("grads", 1, 1), ("params", 0, 2)])
@contained
def test_one_ranks_sigterm_has_all_save_the_same_step(shard, rank, batches, tmp_path):
    saving = callbacks.ModelCheckpoint(tmp_path, save_last=True, save_on_exception=True)
    options = {"accumulate_grad_batches": batches, "init": {"timeout": 20}}
    with pytest.raises(SIGTERMException):
        fit(Regressor(), shard, callbacks=[saving, Signal(signal.SIGTERM, rank)], **options)
    like = {"model": fs.init(Regressor())}
    saved = fs.load(tmp_path / "last.ckpt", like=like, optimizer=False)["model"]
    stock = fit(Regressor(), None, max_steps=2 // batches, accumulate_grad_batches=batches)
    assert_close(fs.to_module(saved).state_dict(), stock.lightning_module.state_dict())


@pytest.mark.ranks(2)
@contained
def test_one_ranks_notice_from_slurm_has_all_save_and_requeues_once(tmp_path):
    slurm = SLURMEnvironment()
    os.environ["SLURM_JOB_ID"] = "7"
    run = trainer(callbacks=[Signal(signal.SIGUSR1, 1)], default_root_dir=tmp_path)
    run._accelerator_connector.cluster_environment = slurm
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call") as call:
        run.fit(Regressor(), loader())
    assert call.call_args_list == [mock.call(["scontrol", "requeue", "7"])] * (fs.rank() == 0)
    like = {"model": fs.init(Regressor())}
    assert fs.load(tmp_path / "hpc_ckpt_1.ckpt", like=like, optimizer=False)["model"].step == 2


@contained
def test_the_module_says_what_trains_after_a_resume(tmp_path, caplog):
    class Thawing(Regressor):
        def on_train_epoch_start(self):
            self.net[2].requires_grad_(self.current_epoch > 0)

    def resumed(shard):
        saving = callbacks.ModelCheckpoint(tmp_path / str(shard))
        fit(Thawing(), shard, callbacks=[saving], max_epochs=1)
        return fit(Thawing(), shard, saving.best_model_path).lightning_module

    assert_same_run(resumed("grads"), resumed(None))
    assert "decides" not in caplog.text


@pytest.mark.ranks(1, 2)
@contained
def test_weights_can_be_swapped_out_and_back_through_data():
    class Swapping(Regressor):
        def swap(self):
            for number, param in enumerate(self.parameters()):
                param.data, self.others[number] = self.others[number], param.data

        def on_fit_start(self):
            self.others = [param.detach() / 2 for param in self.parameters()]

        on_validation_start = on_validation_end = swap

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            kept = self.net[2].weight.data
            self.net[2].weight.data = torch.zeros_like(kept)
            kept[0].mul_(0.5)
            self.net[2].weight.data = kept
            self.net[4].weight.data *= 0.9

    compare(Swapping, limit_train_batches=2)


@pytest.mark.ranks(2)
@contained
def test_a_buffer_that_one_rank_sets_in_a_hook_reaches_all():
    class Rescaling(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            return self.net(x * self.scale)

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == self.global_step == 0:
                del self.scale
                self.register_buffer("scale", 1 / batch[0].std())

    compare(Rescaling, max_epochs=1, num_sanity_val_steps=0)


@contained
def test_a_buffer_that_grows_in_validation_is_kept():
    def collect(self, batch):
        self.rows = torch.cat([self.rows, batch[0]])

    (model := with_hook("validation_step", collect)).register_buffer("rows", torch.zeros(0, 6))
    fit(model, max_epochs=1)
    assert len(model.rows) == 4 + 8  # The sanity check, and the validation.


@contained
def test_the_seed_is_torchs():
    def weights(seed):
        model = Noisy()
        torch.manual_seed(seed)
        return fit(model, max_steps=1, limit_val_batches=0).model.net[2].weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


@contained
def test_a_new_optimizer_and_a_gradient_of_a_frozen_weight_are_explained():
    def replace(self):
        self.trainer.strategy.setup_optimizers(self.trainer)

    def differentiate(self, x):
        torch.autograd.grad(self.net(x).sum(), self.net[0].bias)

    with pytest.raises(ValueError, match="replaced during fit"):
        fit(with_hook("on_train_epoch_end", replace))
    with pytest.raises(RuntimeError, match="the optimizer lacks is frozen"):
        fit(with_hook("forward", differentiate), limit_val_batches=0)


@contained
def test_the_batches_of_a_window_draw_different_numbers():
    class Drawing(Regressor):
        def forward(self, x):
            self.draws.append(torch.rand(()).item())
            return self.net(x)

    (model := Drawing()).draws = []
    fit(model, accumulate_grad_batches=3, limit_val_batches=0)
    assert len(set(model.draws)) == 10


@pytest.mark.ranks(2)
@contained
def test_the_strategys_ema_can_be_evaluated_and_exported(tmp_path):
    class Averaged(Regressor):
        def test_step(self, batch):
            with self.trainer.strategy.bind(weights="ema"):
                self.validation_step(batch)

        def on_train_end(self):
            fs.export(self.trainer.strategy.state, tmp_path / "ema.safetensors", weights="ema")

    for shard in LEVELS:
        run = fit(model := Averaged(), shard, init={"ema": fs.EMA(0.9)}, max_steps=2)
        with torch.no_grad():
            model.net[2].bias.zero_()
        run.save_checkpoint(tmp_path / "edited.ckpt")
        (plain := Regressor()).load_state_dict(load_file(tmp_path / "ema.safetensors"))
        expected = trainer(None).test(plain, loader(4), verbose=False)
        assert_close(run.test(model, loader(4), verbose=False), expected)

        like = {"model": fs.init(Regressor())}
        loaded = fs.load(tmp_path / "edited.ckpt", like=like, optimizer=False)["model"]
        assert_close(fs.to_module(loaded).state_dict(), model.state_dict(), **EXACT)


@pytest.mark.ranks(1, 2)
@contained
def test_a_module_shaped_like_stable_diffusion():
    def run(shard):
        torch.manual_seed(0)
        data = DataLoader(example.CaptionedBars(range(12)), 4 // fs.world_size())
        options = {"max_epochs": 1, "val_check_interval": 2, "limit_val_batches": 1}
        (each := trainer(shard, **options)).fit(model := example.LatentDiffusion(), data, data)
        return each.callback_metrics, model.state_dict()

    stock = run(None)
    assert stock[0]["val_loss"] != stock[0]["val_loss_ema"]
    for shard in LEVELS:
        assert_close(run(shard), stock)


@pytest.mark.parametrize("batches", [1, 2])
@contained
def test_a_step_waits_for_nothing_that_it_has_queued(batches):
    class Quiet(Regressor):
        def on_train_batch_start(self, *_):
            log.append(("batch", sum(kind == "download" for kind, _ in log)))

    with late_device() as log:
        fit(Quiet(), accumulate_grad_batches=batches, gradient_clip_val=1, limit_val_batches=0)
    del log[max(at for at, (kind, _) in enumerate(log) if kind == "batch") :]
    for kind, number in log:
        if kind == "batch":
            first = number
        assert kind != "wait" or number < first


def with_hook(name, hook):
    return type("Hooked", (Regressor,), {name: hook})()


@contained
def test_what_cannot_be_honoured_is_refused_by_name_before_training():
    cases = [
        ("configure_optimizers", with_hook("configure_optimizers", lambda self: None), {}),
        ("bf16-true", Regressor(), {"precision": "bf16-true"}),
        ("same precision", Regressor(), {"init": {"precision": "bf16"}}),
        ("WeightAveraging", Regressor(), {"callbacks": [callbacks.WeightAveraging()]}),
    ]
    for name, model, options in cases:
        with pytest.raises(ValueError, match=name):
            fit(model, **options)
        assert not model.seen
    for name in ("device", "optimizer", "stage"):
        with pytest.raises(TypeError, match=f"no option '{name}'"):
            Strategy(**{name: 0})


@pytest.mark.ranks(2)
@contained
def test_uneven_evaluation_of_sharded_weights_is_refused():
    with pytest.raises(ValueError, match="same number"):
        trainer("params", use_distributed_sampler=False).test(Regressor(), loader(4 + fs.rank()))


@pytest.mark.ranks(2)
def test_a_load_without_the_optimizer_starts_any_rule_afresh(tmp_path):
    state = fs.init(mlp(), ema=fs.EMA(0.5))
    state, _ = fs.train_step(mse)(state, regression())
    fs.save(state, tmp_path)
    rule = fs.optim.Rule(lambda p: {"first": p.clone()}, lambda p, g, s, step: (p, s))
    like = fs.init(mlp(1), rule, ema=fs.EMA(0.5))
    loaded = fs.load(tmp_path, like=like, donate=True, optimizer=False)
    assert_close(*(fs.gather([s.trainable, s.ema]) for s in (loaded, state)), **EXACT)
    expected = {"first": state.trainable["0.bias"], "step": torch.tensor(0)}
    assert_close(fs.gather(loaded.opt_state["0.bias"]), fs.gather(expected))


def test_the_example_runs_under_lightnings_own_launcher(tmp_path):
    arguments = ["--devices=2", "--shard=params", "--epochs=1", "--examples=16", "--out"]
    # Rank 0 is forked, which saves its imports. It starts rank 1 as any script would.
    process = forks.Process(target=run_script, args=(example.__file__, *arguments, str(tmp_path)))
    process.start()
    try:
        process.join(200)
    finally:
        process.kill()
    assert process.exitcode == 0
    example.Denoiser().load_state_dict(load_file(tmp_path / "denoiser.safetensors"))


@pytest.mark.ranks(1, 2)
@contained
def test_a_checkpoint_that_is_saved_after_a_test_resumes_as_under_ddp(tmp_path):
    def resumed(shard):
        run = fit(model := Regressor(), shard, max_epochs=1)
        run.test(model, loader(8), verbose=False)
        run.save_checkpoint(path := tmp_path / f"{shard}.ckpt")
        return fit(Regressor(), shard, ckpt_path=path).lightning_module.state_dict()

    assert_close(resumed("params"), resumed(None))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@contained
def test_draws_are_torchs_own_and_a_hook_on_one_rank_saves_the_weights(shard, tmp_path):
    class Noisy(Regressor):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                save_file(self.state_dict(), tmp_path / self.name)

    for name in (None, shard):
        (model := Noisy()).name = str(name)
        fit(model, name, accumulate_grad_batches=2)
    if fs.rank() == 0:
        assert_close(load_file(tmp_path / shard), load_file(tmp_path / "None"))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
@contained
def test_stock_and_sharded_trainers_resume_each_others_files(shard, tmp_path):
    def leg(level, epochs):
        saving = callbacks.ModelCheckpoint(tmp_path, save_last=True)
        init = {"ema": fs.EMA(0.5)}
        run = fit(Regressor(), level, "last", callbacks=[saving], max_epochs=epochs, init=init)
        run.strategy.barrier()
        return run

    leg(None, 1)
    (tmp_path / "last.ckpt").chmod(0o600)
    second = leg(shard, 2)
    assert (tmp_path / "last.ckpt").stat().st_mode & 0o777 == 0o600
    loaded = Regressor.load_from_checkpoint(tmp_path / "last.ckpt")
    assert_close(loaded.state_dict(), second.model.state_dict(), **EXACT)
    again = leg(shard, 2).strategy.state
    assert_close(fs.gather(again.ema), fs.gather(second.strategy.state.ema), **EXACT)
    assert again.updates == 10
    unbroken = fit(Regressor(), None, max_epochs=3)
    assert_close(leg(None, 3).lightning_module.state_dict(), unbroken.lightning_module.state_dict())


class Dropping(Regressor):
    strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.0.bias"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cause", ["weights only", "plugin", "hook"])
@contained
def test_what_a_folder_cannot_hold_is_saved_as_the_stock_trainer_saves_it(cause, tmp_path):
    def saved(shard):
        only = cause == "weights only"
        keep = callbacks.ModelCheckpoint(tmp_path / str(shard), save_weights_only=only)
        options = {"plugins": [plugins.TorchCheckpointIO()]} if cause == "plugin" else {}
        model = Dropping() if cause == "hook" else Regressor()
        run = fit(model, shard, callbacks=[keep], max_epochs=1, **options)
        file = torch.load(keep.best_model_path)
        scores = run.test(ckpt_path="best", dataloaders=loader(4), verbose=False)
        states = [each["state"] for each in file.get("optimizer_states", ())]
        return list(file), [file["state_dict"], states, scores]

    ours, stock = saved("params"), saved(None)
    assert ours[0] == stock[0]
    assert_close(ours[1], stock[1])


@pytest.mark.ranks(2)
@contained
def test_a_file_fills_a_module_on_meta(tmp_path):
    fit(Regressor(), None, max_epochs=1).save_checkpoint(file := tmp_path / "stock.ckpt")
    (blank := Regressor()).to("meta")
    fit(blank, "params", file)
    assert_close(blank.state_dict(), fit(Regressor(), None, file).lightning_module.state_dict())


@contained
def test_the_loss_scale_travels_in_a_file(tmp_path):
    def run(shard, epochs, path=None):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**19)
        both = [plugins.MixedPrecision("16-mixed", DEVICE, scaler), plugins.TorchCheckpointIO()]
        each = fit(Regressor(), shard, path, plugins=both, max_epochs=epochs)
        each.save_checkpoint(file := tmp_path / f"{shard}{epochs}.ckpt")
        return file, torch.load(file)["MixedPrecision"]

    file, scaler = run(None, 1)
    assert scaler["scale"] < 2.0**19
    assert run("grads", 2, file)[1] == run(None, 2, file)[1] != scaler


@contained
def test_saving_and_removing_spare_what_is_not_the_checkpoint(tmp_path):
    run = fit(Regressor(), max_steps=1)
    run.save_checkpoint(best := tmp_path / "best.ckpt")
    before = contents(best)
    (last := tmp_path / "last.ckpt").symlink_to(best)
    run.save_checkpoint(last)
    assert contents(best) == before
    run.save_checkpoint(last, weights_only=True)
    assert last.is_file() and len(os.listdir(tmp_path)) == 2
    (best / "notes.txt").touch()
    run.strategy.remove_checkpoint(best)
    assert os.listdir(best) == ["notes.txt"]


@contained
def test_a_checkpoint_keeps_the_moments_after_a_test_of_another_and_a_metrics_state(tmp_path):
    class Measuring(Regressor):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()
            self.total.persistent(True)

        def on_train_batch_start(self, *_):
            self.total.update(1)

        def on_load_checkpoint(self, checkpoint):
            assert "net.0.bias" in checkpoint["state_dict"]

    def resumed(shard):
        run = fit(model := Measuring(), shard, max_epochs=1)
        run.save_checkpoint(first := tmp_path / f"{shard}.ckpt")
        run.test(model, loader(4), ckpt_path=first, verbose=False)
        run.save_checkpoint(second := tmp_path / f"{shard}-again.ckpt")
        return [fit(Measuring(), shard, p).lightning_module.state_dict() for p in (first, second)]

    assert_close(resumed("grads"), resumed(None))


@pytest.mark.ranks(1, 2)
@contained
def test_with_a_budget_a_shortage_repeats_the_whole_update():
    options = {"accumulate_grad_batches": 2, "max_epochs": 1}
    stock, ours = Regressor(norm=True), Regressor(norm=True)
    fit(stock, None, **options)
    (shortage := Shortage(ours.net[2], "backward")).arm(4)
    fit(ours, init={"memory": "1GB"}, **options)
    assert shortage.left < 0
    assert_close(torch.tensor(ours.seen), torch.tensor(stock.seen))
    assert_close(ours.net.state_dict(), stock.net.state_dict())
    assert ours.norm.num_batches_tracked == stock.norm.num_batches_tracked
