"""Functional sharded training for PyTorch."""

import sys

from funcshard import optim
from funcshard.checkpoint.export import export, to_module
from funcshard.checkpoint.load import load, read_metadata
from funcshard.checkpoint.posthoc import posthoc_ema
from funcshard.checkpoint.run import RunFolder
from funcshard.checkpoint.save import save
from funcshard.data.batch import Microbatches, shard_batch
from funcshard.data.sampler import BatchSampler
from funcshard.functional.precision import Precision
from funcshard.functional.split import functionalize
from funcshard.launcher.launch import launch
from funcshard.launcher.rehearse import rehearse
from funcshard.live import start_ranks
from funcshard.optim.ema import EMA, ema_update
from funcshard.parallel.world import rank, world_size
from funcshard.state.init import init
from funcshard.state.plan import Plan, plan
from funcshard.state.state import State, set_trainable
from funcshard.step.evaluate import bind, eval_step, gather
from funcshard.step.halves import apply_gradients, value_and_grad
from funcshard.step.loss import Collected, Summed, Weighted
from funcshard.step.metrics import Metrics
from funcshard.step.profile import profile
from funcshard.step.train import train_step

__all__ = [
    "EMA",
    "BatchSampler",
    "Collected",
    "Metrics",
    "Microbatches",
    "Plan",
    "Precision",
    "RunFolder",
    "State",
    "Summed",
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
    "posthoc_ema",
    "profile",
    "rank",
    "read_metadata",
    "rehearse",
    "save",
    "set_trainable",
    "shard_batch",
    "start_ranks",
    "to_module",
    "train_step",
    "value_and_grad",
    "world_size",
]

# Pickles name the module that a class was in. These are where the first release had them.
_MOVED = {"metrics": Metrics, "loss": Weighted, "plan": Plan, "sampler": BatchSampler}
for _old, _class in _MOVED.items():
    sys.modules[f"funcshard.training.{_old}"] = sys.modules[_class.__module__]
