"""A trainer's settings as options of `fs.init`, and those that cannot be honoured."""

import inspect
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks, plugins

import funcshard as fs

_OWNED = {
    "optimizer": "Return it from configure_optimizers.",
    "device": "Pass `accelerator` and `devices` to the Trainer.",
}
_CALLBACKS = {
    callbacks.WeightAveraging: "Use Strategy(ema=fs.EMA(decay)), which is sharded.",
    callbacks.StochasticWeightAveraging: "Use Strategy(ema=fs.EMA(lambda n: n / (n + 1))).",
    callbacks.BaseFinetuning: "Give the optimizer all groups at once, and set requires_grad later.",
    callbacks.ModelPruning: "It replaces parameters. Prune before fit, or after it.",
    callbacks.LearningRateFinder: "Run the Tuner with another Trainer, on the default strategy.",
    callbacks.BatchSizeFinder: "Pass a batch size. fs.plan estimates the state's memory.",
}
_COMPUTE = {
    "32-true": torch.float32,
    "64-true": torch.float32,  # This casts nothing, and Lightning has converted the module.
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}
_NAMES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PLUGINS = plugins.Precision, plugins.MixedPrecision, plugins.DoublePrecision, plugins.HalfPrecision


class Refused(ValueError):
    def __init__(self, what: str, fix: str) -> None:
        super().__init__(what, fix)

    def __str__(self) -> str:
        return "funcshard's Strategy cannot honour {}. {}".format(*self.args)


def overrides(owner: Callback | LightningModule, hook: str) -> bool:
    """Lightning's own test raises for a hook that callbacks lack."""
    stock = getattr(Callback if isinstance(owner, Callback) else LightningModule, hook, None)
    return stock is not None and getattr(getattr(owner, hook), "__func__", None) is not stock


def check_options(options: dict[str, Any]) -> None:
    known = [
        name for name in inspect.signature(fs.init).parameters if name not in ("model", *_OWNED)
    ]
    for name in options:
        if name not in known:
            fix = _OWNED.get(name, f"It takes these options of fs.init: {', '.join(known)}.")
            raise TypeError(f"Strategy has no option `{name}`. {fix}")


def check_trainer(trainer: Trainer) -> None:
    module = trainer.lightning_module
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, fix in _CALLBACKS.items():
            if isinstance(callback, kind):
                raise Refused(f"the callback {type(callback).__name__}", fix)
    if trainer.state.fn != "fit":
        return
    if not module.automatic_optimization:
        fix = "Return the loss from training_step, or write the loop with one State for each model."
        raise Refused("automatic_optimization=False", fix)
    if overrides(module, "backward"):
        fix = "It runs backward itself. Move that code to on_before_backward or on_after_backward."
        raise Refused(f"{type(module).__name__}.backward", fix)


def precision(plugin: plugins.Precision, own: str | fs.Precision | None) -> str | fs.Precision:
    """`own` is the strategy's, which may add details to the trainer's."""
    if type(plugin) not in _PLUGINS:
        raise Refused(f"the plugin {type(plugin).__name__}", "Use Trainer(precision=...).")
    if plugin.precision not in _COMPUTE:
        fix = f"Its master weights are fp32. Use {plugin.precision.replace('true', 'mixed')!r}."
        raise Refused(f"precision={plugin.precision!r}", fix)
    compute = _COMPUTE[plugin.precision]
    if own is not None:
        if (own.compute if isinstance(own, fs.Precision) else _NAMES.get(own)) != compute:
            what = f"precision={own!r} with Trainer(precision={plugin.precision!r})"
            raise Refused(what, "Give the Trainer the same precision.")
        return own
    scaler = getattr(plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return fs.Precision(compute)
    if (scaler.get_growth_factor(), scaler.get_backoff_factor()) != (2, 0.5):
        raise Refused("this GradScaler", "Leave its growth_factor at 2 and backoff_factor at 0.5.")
    scale, interval = scaler.get_scale(), scaler.get_growth_interval()
    return fs.Precision(compute, loss_scale=scale, growth_interval=interval)
