"""A rank's peak memory in a step, against the formula: `python -m benchmarks.memory`."""

import argparse
import itertools
import os
from unittest import mock

import torch

import funcshard as fs
from benchmarks import resident
from benchmarks.workloads import gpt2, next_token_loss, text

BYTES_PER_PARAMETER = {
    "optimizer": lambda ranks: 8 + 12 / ranks,
    "grads": lambda ranks: 4 + 16 / ranks,
    "params": lambda ranks: 20 / ranks,
}


def measure(shard: str, transport: str, layers: int) -> tuple[int, int]:
    """The number of parameters, and the peak above what the process used without the model."""
    step = fs.train_step(next_token_loss, clip_norm=1.0)
    batch = text(
        torch.Generator().manual_seed(fs.rank()), (1, 8)
    )  # The formula has no activations.
    options = {"shard": shard, "transport": transport, "ema": fs.EMA(0.999), "device": "cpu"}
    step(fs.init(gpt2(1, 16), **options), batch)  # Loads the code that a step uses.
    idle = resident.reset_peak()

    model = gpt2(layers)
    state = fs.init(model, **options)
    model.to("meta")
    resident.reset_peak()
    for _ in range(4):
        state, _ = step(state, batch)
    peak = resident.peak() - idle
    torch.distributed.barrier()  # A rank that left would hand its share of pages to the others.
    return sum(param.numel() for param in state.trainable.values()), peak


def peak_of(shard: str, transport: str, nprocs: int, layers: int, trim: bool) -> tuple[int, int]:
    with mock.patch.dict(os.environ, resident.LIVE_ONLY if trim else {}):
        return max(fs.launch(measure, shard, transport, layers, nprocs=nprocs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    levels = list(BYTES_PER_PARAMETER)
    parser.add_argument("--shard", nargs="+", choices=levels, default=levels)
    parser.add_argument("--nprocs", type=int, default=4)
    parser.add_argument("--layers", type=int, default=30)
    args = parser.parse_args()
    for shard, transport in itertools.product(args.shard, ["peer", "collective"]):
        parameters, live = peak_of(shard, transport, args.nprocs, args.layers, trim=True)
        _, cached = peak_of(shard, transport, args.nprocs, args.layers, trim=False)
        formula = parameters * BYTES_PER_PARAMETER[shard](args.nprocs)
        print(
            f"{parameters / 1e6:.0f}M parameters, {shard}, {transport}: "
            f"formula {formula / 1e6:.0f} MB, live {live / 1e6:.0f} ({live / formula - 1:+.1%}), "
            f"with malloc's free blocks {cached / 1e6:.0f} ({cached / formula - 1:+.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
