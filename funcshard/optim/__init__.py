"""Update rules as pure functions, and schedules for their learning rate."""

from funcshard.optim.rule import Rule, partition
from funcshard.optim.rules import adamw, muon, sgd
from funcshard.optim.schedules import cosine, linear, warmup

__all__ = ["Rule", "adamw", "cosine", "linear", "muon", "partition", "sgd", "warmup"]
