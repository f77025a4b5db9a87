"""A trainer's settings as options of `fs.init`, and those that cannot be honoured."""

from typing import Any

import torch

import funcshard as fs
from funcshard.integrations.lightning._packages import package_of
from funcshard.integrations.options import precision_of

OWNED = {
    "optimizer": "Return it from configure_optimizers.",
    "device": "Pass `accelerator` and `devices` to the Trainer.",
    "context_parallel": "Lightning's samplers serve single ranks. Use Accelerate or fs.init.",
}
_CALLBACKS = {
    "WeightAveraging": "Use Strategy(ema=fs.EMA(decay)), which is sharded.",
    "StochasticWeightAveraging": "Use Strategy(ema=fs.EMA(lambda n: n / (n + 1))).",
    "ModelPruning": "It replaces parameters. Prune before fit, or after it.",
    "LearningRateFinder": "Run the Tuner with another Trainer, on the default strategy.",
    "BatchSizeFinder": "Pass a batch size, and Strategy(memory='auto').",
}
_COMPUTE = {
    "32-true": torch.float32,
    "64-true": torch.float32,  # This casts nothing, and Lightning has converted the module.
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}
_NAMES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PLUGINS = "Precision", "MixedPrecision", "DoublePrecision", "HalfPrecision"


class Refused(ValueError):
    def __init__(self, what: str, fix: str) -> None:
        super().__init__(what, fix)

    def __str__(self) -> str:
        return "funcshard's Strategy cannot honour {}. {}".format(*self.args)


def overrides(owner: Any, hook: str) -> bool:
    """Of a module or callback. Lightning's own test raises for a hook that callbacks lack."""
    package = package_of(owner)
    kind = package.Callback if isinstance(owner, package.Callback) else package.LightningModule
    stock = getattr(kind, hook, None)
    return stock is not None and getattr(getattr(owner, hook), "__func__", None) is not stock


def check_callbacks(trainer: Any) -> None:
    for name, fix in _CALLBACKS.items():
        for callback in trainer.callbacks:
            if isinstance(callback, getattr(package_of(trainer).callbacks, name)):
                raise Refused(f"the callback {type(callback).__name__}", fix)


def precision(plugin: Any, own: str | fs.Precision | None) -> str | fs.Precision:
    """`own` is the strategy's, which may add details to the trainer's."""
    if type(plugin) not in [getattr(package_of(plugin).plugins, name) for name in _PLUGINS]:
        raise Refused(f"the plugin {type(plugin).__name__}", "Use Trainer(precision=...).")
    if plugin.precision not in _COMPUTE:
        fix = f"Its master weights are fp32. Use {plugin.precision.replace('true', 'mixed')!r}."
        raise Refused(f"precision={plugin.precision!r}", fix)
    compute = _COMPUTE[plugin.precision]
    if own is None:
        return precision_of(compute, getattr(plugin, "scaler", None))
    if (own.compute if isinstance(own, fs.Precision) else _NAMES.get(own)) != compute:
        what = f"precision={own!r} with Trainer(precision={plugin.precision!r})"
        raise Refused(what, "Give the Trainer the same precision.")
    return own
