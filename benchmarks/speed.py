"""Step time and peak memory of each contender: `python -m benchmarks.speed`.

It runs on all GPUs, or on 2 CPU ranks if there are none.
"""

import argparse
import os
import random
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import funcshard as fs
from benchmarks import resident
from benchmarks.chart import draw
from benchmarks.contenders import CONTENDERS, usual_contenders
from benchmarks.workloads import WORKLOADS, Batch

WARM_UP = 3


@contextmanager
def rank_of(workload: str) -> Iterator[tuple[torch.device, Batch]]:
    """One batch serves throughout, so the loss falls and a contender that trains wrongly shows."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed causes one at every collective.
    on_gpu = torch.cuda.device_count() >= fs.world_size()
    device = torch.device(f"cuda:{fs.rank()}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    batch = WORKLOADS[workload].batch(torch.Generator().manual_seed(fs.rank()))
    yield device, {key: tensor.to(device) for key, tensor in batch.items()}
    dist.destroy_process_group()


def race(workload: str, names: list[str], rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """This rank's seconds by contender and round, and each contender's last loss."""
    seconds, losses = np.zeros((len(names), WARM_UP + rounds)), np.zeros(len(names))
    with rank_of(workload) as (device, batch):
        steps = [CONTENDERS[name](WORKLOADS[workload], device) for name in names]
        for number in range(WARM_UP + rounds):
            for index in random.Random(number).sample(range(len(names)), len(names)):
                dist.barrier()
                started = time.perf_counter()
                losses[index] = steps[index](batch)
                if device.type == "cuda":
                    torch.cuda.synchronize()
                seconds[index, number] = time.perf_counter() - started
    return seconds, losses


def weigh(workload: str, names: list[str]) -> list[int]:
    """This rank's peak bytes in a step, with the model and activations, for each contender."""

    def peak(name: str) -> int:
        idle = resident.reset_peak() if device.type == "cpu" else _reset_gpu_peak()
        step = CONTENDERS[name](WORKLOADS[workload], device)
        step(batch)
        (resident.reset_peak if device.type == "cpu" else _reset_gpu_peak)()
        step(batch)
        most = resident.peak() if device.type == "cpu" else _gpu_peak()
        dist.barrier()  # A rank that went on would hand its share of pages to the others.
        return most - idle

    with rank_of(workload) as (device, batch):
        # The first pass loads the contender's code.
        return [0 if "compiled" in name else [peak(name), peak(name)][1] for name in names]


def _reset_gpu_peak() -> int:
    resident.reset_peak()  # For its garbage collection.
    torch.cuda.reset_peak_memory_stats()
    return _gpu_peak()


def _gpu_peak() -> int:
    """With what torch's allocator does not see, such as peer memory. The card must be idle."""
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()


def report(
    workload: str, names: list[str], options: argparse.Namespace
) -> tuple[np.ndarray, list[str]]:
    """Returns the quartiles of each contender's time over the first one's in the same round, and
    the contenders that ended at another loss than the first that trains."""
    results = fs.launch(race, workload, names, options.rounds, nprocs=options.nprocs)
    seconds = np.max([result[0] for result in results], axis=0)  # A step ends on the last rank.
    losses = np.mean([result[1] for result in results], axis=0)
    peaks = np.zeros(len(names))
    if options.memory:
        with mock.patch.dict(os.environ, resident.LIVE_ONLY):
            peaks = np.max(fs.launch(weigh, workload, names, nprocs=options.nprocs), axis=0)

    timed = seconds[:, WARM_UP:]
    ratios = np.percentile(timed / timed[0], [25, 50, 75], axis=1).T
    print(f"\n{workload}, {options.nprocs} ranks, {options.rounds} rounds")
    print(f"{'':28}{'ms':>7}  {f'times {names[0]} (quartiles)':28}peak MB  warm-up s  last loss")
    for i, name in enumerate(names):
        spread = f"{ratios[i, 1]:.2f} ({ratios[i, 0]:.2f} to {ratios[i, 2]:.2f})"
        print(
            f"{name:28}{np.median(timed[i]) * 1e3:7.1f}  {spread:28}"
            f"{round(peaks[i] / 1e6) or '':>7}{seconds[i, :WARM_UP].sum():11.1f}{losses[i]:11.4f}",
            flush=True,
        )
    trained = {name: loss for name, loss in zip(names, losses, strict=True) if name != "floor"}
    first, rtol = next(iter(trained.values()), 0.0), 1e-2 if WORKLOADS[workload].bf16 else 1e-3
    return ratios, [name for name, loss in trained.items() if not np.isclose(loss, first, rtol)]


def main() -> None:
    cards = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["gpt2", "lora", "unet"] + ["gpt2-large"] * bool(cards)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--nprocs", type=int, default=cards or 2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the chart goes")
    options = parser.parse_args()
    device = torch.device("cuda" if cards >= options.nprocs else "cpu")
    names = options.contenders or usual_contenders(device)
    ratios, strays = {}, {}
    for workload in options.workloads:
        ratios[workload], strays[workload] = report(workload, names, options)
    draw(ratios, names, options.out / f"speed-{'-'.join(ratios)}.png")
    if any(strays.values()):
        raise SystemExit(
            f"These contenders did not reach the loss of the first that trains: {strays}"
        )


if __name__ == "__main__":
    main()
