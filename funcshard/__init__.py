"""Functional sharded training for PyTorch."""

from funcshard import optim
from funcshard.checkpoint.export import export
from funcshard.checkpoint.load import load, read_metadata
from funcshard.checkpoint.posthoc import posthoc_ema
from funcshard.checkpoint.run import RunFolder
from funcshard.checkpoint.save import save
from funcshard.checkpoint.to_module import to_module
from funcshard.data.batch import Microbatches, shard_batch
from funcshard.data.sampler import BatchSampler
from funcshard.distributed.world import barrier, rank, world_size
from funcshard.launcher.launch import launch
from funcshard.launcher.rehearse import rehearse
from funcshard.live import start_ranks
from funcshard.module.functionalize import functionalize
from funcshard.module.precision import Precision
from funcshard.optim.ema import EMA, ema_update
from funcshard.state.init import init
from funcshard.state.state import State, set_trainable
from funcshard.step.evaluate import bind, eval_step, gather
from funcshard.step.halves import apply_gradients, value_and_grad
from funcshard.step.loss import Collected, Summed, Weighted
from funcshard.step.metrics import Metrics
from funcshard.step.plan import Plan, plan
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
    "barrier",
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
