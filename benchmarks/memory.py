"""A rank's peak memory in a step, against the formula: `python -m benchmarks.memory`."""

import argparse
import itertools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

import funcshard as fs
from benchmarks import resident
from benchmarks.workloads import gpt2, next_token_loss, text

BYTES_PER_PARAMETER = {
    "optimizer": lambda ranks: 8 + 12 / ranks,
    "grads": lambda ranks: 4 + 16 / ranks,
    "params": lambda ranks: 20 / ranks,
}


def workload(name: str, tiny: bool) -> tuple[nn.Module, Callable, Any]:
    """A model of 100M parameters, its loss, and a small batch: the formula has no activations."""
    if name == "gpt2":
        model = gpt2(1, 16) if tiny else gpt2(30)
        return model, next_token_loss, text(torch.Generator().manual_seed(fs.rank()), (1, 8))
    width = 16 if tiny else 1024
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(96)))
    return model, lambda model, x: model(x).square().mean(), torch.ones(8, width)


def measure(name: str, shard: str, transport: str) -> tuple[int, int]:
    """The number of parameters, and the peak above what the process used without the model."""
    options = {"shard": shard, "transport": transport, "ema": fs.EMA(0.999), "device": "cpu"}
    model, loss, batch = workload(name, tiny=True)
    fs.train_step(loss, clip_norm=1.0)(fs.init(model, **options), batch)  # Loads the code.
    idle = resident.reset_peak()

    model, loss, batch = workload(name, tiny=False)
    state, step = fs.init(model, **options), fs.train_step(loss, clip_norm=1.0)
    model.to("meta")
    resident.reset_peak()
    for _ in range(4):
        state, _ = step(state, batch)
    peak = resident.peak() - idle
    torch.distributed.barrier()  # A rank that left would hand its share of pages to the others.
    return sum(param.numel() for param in state.trainable.values()), peak


def peak_of(case: tuple[str, str, str], nprocs: int, trim: bool) -> tuple[int, int]:
    with mock.patch.dict(os.environ, resident.LIVE_ONLY if trim else {}):
        return max(fs.launch(measure, *case, nprocs=nprocs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {
        "model": ["mlp", "gpt2"],
        "shard": list(BYTES_PER_PARAMETER),
        "transport": ["peer", "collective"],
    }
    for option, values in choices.items():
        parser.add_argument(f"--{option}", nargs="+", choices=values, default=values)
    parser.add_argument("--nprocs", type=int, default=4)
    args = parser.parse_args()
    for case in itertools.product(args.model, args.shard, args.transport):
        parameters, live = peak_of(case, args.nprocs, trim=True)
        _, cached = peak_of(case, args.nprocs, trim=False)
        formula = parameters * BYTES_PER_PARAMETER[case[1]](args.nprocs)
        print(
            f"{parameters / 1e6:.0f}M parameters, {', '.join(case)}: "
            f"formula {formula / 1e6:.0f} MB, live {live / 1e6:.0f} ({live / formula - 1:+.1%}), "
            f"with malloc's free blocks {cached / 1e6:.0f} ({cached / formula - 1:+.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
