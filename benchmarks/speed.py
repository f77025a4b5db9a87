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
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import funcshard as fs
from benchmarks import resident
from benchmarks.chart import draw
from benchmarks.contenders import ALONE, CONTENDERS, usual_contenders
from benchmarks.workloads import WORKLOADS, Batch

WARM_UP = 3


@contextmanager
def rank_of(workload: str) -> Iterator[tuple[torch.device, Batch]]:
    """One batch serves throughout, so the loss falls and a contender that trains wrongly shows."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed causes one at every collective.
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{fs.rank()}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    batch = WORKLOADS[workload].batch(torch.Generator().manual_seed(fs.rank()))
    yield device, {key: tensor.to(device) for key, tensor in batch.items()}
    dist.destroy_process_group()


def race(workload: str, names: list[str], rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """This rank's seconds by contender and round, and its losses."""
    seconds, losses = np.zeros((2, len(names), WARM_UP + rounds))
    with rank_of(workload) as (device, batch):
        steps = [CONTENDERS[name](WORKLOADS[workload], device) for name in names]
        for number in range(WARM_UP + rounds):
            for index in random.Random(number).sample(range(len(names)), len(names)):
                dist.barrier()
                started = time.perf_counter()
                losses[index, number] = steps[index](batch)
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


class Result(NamedTuple):
    seconds: np.ndarray
    losses: np.ndarray
    quartiles: np.ndarray
    """Of the time over the baseline's in the same round."""


def measure(workload: str, options: argparse.Namespace) -> dict[str, Result]:
    """The first contender is the baseline, and runs in every heat."""
    baseline, *rest = options.contenders
    size = WORKLOADS[workload].heat or len(options.contenders)
    results = {}
    for start in range(0, max(len(rest), 1), size):
        names = [baseline, *rest[start : start + size]]
        ranks = np.array(fs.launch(race, workload, names, options.rounds, nprocs=options.nprocs))
        seconds, losses = ranks[:, 0].max(axis=0), ranks[:, 1].mean(axis=0)
        quartiles = np.percentile((seconds / seconds[0])[:, WARM_UP:], [25, 50, 75], axis=1).T
        results |= dict(zip(names, map(Result, seconds, losses, quartiles), strict=True))
    return results


def report(workload: str, results: dict[str, Result], options: argparse.Namespace) -> None:
    names = list(results)
    peaks = np.zeros(len(names))
    if options.memory:
        with mock.patch.dict(os.environ, resident.LIVE_ONLY):
            peaks = np.max(fs.launch(weigh, workload, names, nprocs=options.nprocs), axis=0)
    card = torch.cuda.get_device_name() if options.device.type == "cuda" else "CPU"
    print(f"\n{workload} on {options.nprocs} x {card}, rounds: {options.rounds}")
    print(f"{'':28}{'ms':>7}  {f'times {names[0]} (quartiles)':28}peak MB  warm-up s  last loss")
    for name, (seconds, losses, (low, median, high)), peak in zip(
        names, results.values(), peaks, strict=True
    ):
        print(
            f"{name:28}{np.median(seconds[WARM_UP:]) * 1e3:7.1f}  "
            f"{f'{median:.2f} ({low:.2f} to {high:.2f})':28}"
            f"{round(peak / 1e6) or '':>7}{seconds[:WARM_UP].sum():11.1f}{losses[-1]:11.4f}",
            flush=True,
        )


def strays(losses: dict[str, np.ndarray], bf16: bool) -> list[str]:
    """A complaint for each contender that ends at another loss than the first one that trains.

    The margin is a share of the loss or of its fall, whichever is less: with LoRA it falls little.
    """
    names = [name for name in losses if name != "floor"]
    complaints = []
    for name in names[1:]:
        first, *_, last = losses[names[0]]
        margin = (0.03 if bf16 else 0.001) * min(abs(first - last), last)
        if not abs(losses[name][-1] - last) <= margin:
            complaints.append(f"{name} ends at {losses[name][-1]:.6f}, {names[0]} at {last:.6f}.")
    return complaints


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    cards = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="by default, gpt2-large only on GPUs")
    hint = "the first is the baseline; funcshard shards gradients, unless it names another level"
    add("--contenders", nargs="+", choices=CONTENDERS, help=hint)
    add("--nprocs", type=int, default=cards or 2, help="how many ranks")
    add("--rounds", type=int, default=20, help=f"timed steps of each, after {WARM_UP} to warm up")
    add("--no-memory", dest="memory", action="store_false", help="measure time alone")
    add("--out", type=Path, default=Path("out"), help="the folder for the chart")
    options = parser.parse_args(arguments)
    if min(options.nprocs, options.rounds) < 1:
        parser.error("--nprocs and --rounds must be at least 1.")
    if 0 < cards < options.nprocs:
        parser.error(f"--nprocs is over the {cards} GPUs. For CPUs, set CUDA_VISIBLE_DEVICES=''.")
    options.device = torch.device("cuda" if cards else "cpu")
    usual = ["gpt2", "lora", "unet"] + ["gpt2-large"] * bool(cards)
    options.workloads = list(dict.fromkeys(options.workloads or usual))
    names = options.contenders or usual_contenders(options.device, options.nprocs)
    options.contenders = list(dict.fromkeys(names))
    if options.nprocs > 1 and ALONE.intersection(names):
        parser.error("A plain loop does not communicate. Pass --nprocs 1, or use ddp.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    return options


def main() -> None:
    options = parse()
    ratios, complaints = {}, []
    for workload in options.workloads:
        results = measure(workload, options)
        report(workload, results, options)
        ratios[workload] = np.array([result.quartiles for result in results.values()])
        losses = {name: result.losses for name, result in results.items()}
        complaints += [f"{workload}: {text}" for text in strays(losses, WORKLOADS[workload].bf16)]
    if complaints:
        print("\nThe losses differ.", *complaints, sep="\n")
    draw(ratios, options.contenders, options.out / f"speed-{'-'.join(ratios)}.png")
    raise SystemExit(bool(complaints))


if __name__ == "__main__":
    main()
