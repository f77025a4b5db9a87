"""Functional sharded training for PyTorch."""

import sys
from typing import TYPE_CHECKING

from funcshard import optim
from funcshard.checkpoint.export import export, to_module
from funcshard.checkpoint.load import load, read_metadata
from funcshard.checkpoint.run import RunFolder
from funcshard.checkpoint.save import save
from funcshard.data.batch import shard_batch
from funcshard.data.sampler import BatchSampler
from funcshard.functional.precision import Precision
from funcshard.functional.split import functionalize
from funcshard.launcher.launch import launch
from funcshard.optim.ema import EMA, ema_update
from funcshard.parallel.world import rank, world_size
from funcshard.state.init import init
from funcshard.state.plan import Plan, plan
from funcshard.state.state import State, set_trainable
from funcshard.step.evaluate import bind, eval_step, gather
from funcshard.step.halves import apply_gradients, value_and_grad
from funcshard.step.loss import Weighted
from funcshard.step.metrics import Metrics
from funcshard.step.train import train_step

__all__ = [
    "EMA",
    "BatchSampler",
    "Metrics",
    "Plan",
    "Precision",
    "RunFolder",
    "State",
    "Weighted",
    "apply_gradients",
    "bind",
    "ema_update",
    "eval_step",
    "export",
    "functionalize",
    "gather",
    "init",
    "launch",
    "load",
    "optim",
    "plan",
    "rank",
    "read_metadata",
    "save",
    "set_trainable",
    "shard_batch",
    "start_ranks",
    "to_module",
    "train_step",
    "value_and_grad",
    "world_size",
]

# Pickles of metrics, plans and samplers name the modules that these classes were first released in.
for _old, _new in {
    "metrics": "step.metrics",
    "loss": "step.loss",
    "plan": "state.plan",
    "sampler": "data.sampler",
}.items():
    sys.modules[f"funcshard.training.{_old}"] = sys.modules[f"funcshard.{_new}"]

if TYPE_CHECKING:
    from funcshard.notebook.live import start_ranks
else:

    def __getattr__(name):
        """A script never loads notebook code."""
        if name != "start_ranks":
            raise AttributeError(f"module 'funcshard' has no attribute {name!r}")
        from funcshard.notebook.live import start_ranks

        return start_ranks

    def __dir__():
        return sorted({*globals(), *__all__})
