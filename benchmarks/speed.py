"""Step time and peak memory of each contender: `python -m benchmarks.speed`.

It runs on all GPUs, or on 2 CPU ranks if there are none.
"""

import argparse
import gc
import os
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import funcshard as fs
from benchmarks import resident
from benchmarks.agreement import stray_emas, strays
from benchmarks.chart import draw
from benchmarks.contenders import ALONE, CONTENDERS, usual_contenders
from benchmarks.race import WARM_UP, Result, race, rank_of
from benchmarks.workloads import WORKLOADS


def weigh(workload: str, names: list[str], device_type: str) -> list[int]:
    """This rank's peak bytes in a step, with the model and activations, for each contender."""

    def peak(name: str) -> int:
        gc.collect()
        fs.barrier()  # The last contender's weights stay until all ranks have dropped them.
        idle = resident.reset_peak() if device.type == "cpu" else _reset_gpu_peak()
        step = CONTENDERS[name](WORKLOADS[workload], device)
        step(batch)()
        (resident.reset_peak if device.type == "cpu" else _reset_gpu_peak)()
        step(batch)()
        most = resident.peak() if device.type == "cpu" else _gpu_peak()
        dist.barrier()  # A rank that went on would hand its share of pages to the others.
        return most - idle

    with rank_of(WORKLOADS[workload], device_type) as (device, batch):
        # The first pass loads the contender's code.
        return [0 if "compiled" in name else [peak(name), peak(name)][1] for name in names]


def _reset_gpu_peak() -> int:
    resident.reset_peak()  # For its garbage collection.
    torch.cuda.reset_peak_memory_stats()
    return _gpu_peak()


def _gpu_peak() -> int:
    """With what torch's allocator does not see, such as peer memory. The GPU must be idle."""
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()


def measure(workload: str, options: argparse.Namespace) -> dict[str, Result]:
    """The first contender is the baseline, and runs in every heat."""
    baseline, *rest = options.contenders
    size = WORKLOADS[workload].heat or len(options.contenders)
    results = {}
    for start in range(0, max(len(rest), 1), size):
        names = [baseline, *rest[start : start + size]]
        results |= race(
            WORKLOADS[workload],
            {name: CONTENDERS[name] for name in names},
            rounds=options.rounds,
            nprocs=options.nprocs,
            device_type=options.device.type,
        )
    return results


def report(workload: str, results: dict[str, Result], options: argparse.Namespace) -> None:
    names = list(results)
    peaks = np.zeros(len(names))
    if options.memory:
        with mock.patch.dict(os.environ, resident.LIVE_ONLY):
            ranks = fs.launch(weigh, workload, names, options.device.type, nprocs=options.nprocs)
        peaks = np.max(ranks, axis=0)
    hardware = torch.cuda.get_device_name() if options.device.type == "cuda" else "CPU"
    print(f"\n{workload} on {options.nprocs} x {hardware}, rounds: {options.rounds}")
    print(f"{'':28}{'ms':>7}  {f'times {names[0]} (quartiles)':28}peak MB  warm-up s  last loss")
    for (name, result), peak in zip(results.items(), peaks, strict=True):
        print(
            f"{name:28}{result.milliseconds():7.1f}  {result.ratio():28}"
            f"{round(peak / 1e6) or '':>7}{result.seconds[:WARM_UP].sum():11.1f}"
            f"{result.losses[-1]:11.4f}",
            flush=True,
        )


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="by default, gpt2-large only on GPUs")
    hint = "the first is the baseline; funcshard shards gradients, unless it names another level"
    add("--contenders", nargs="+", choices=CONTENDERS, help=hint)
    add("--nprocs", type=int, default=gpus or 2, help="how many ranks")
    add("--rounds", type=int, default=20, help=f"timed steps of each, after {WARM_UP} to warm up")
    add("--no-memory", dest="memory", action="store_false", help="measure time alone")
    add("--out", type=Path, default=Path("out"), help="the folder for the chart")
    options = parser.parse_args(arguments)
    if min(options.nprocs, options.rounds) < 1:
        parser.error("--nprocs and --rounds must be at least 1.")
    if 0 < gpus < options.nprocs:
        parser.error(f"--nprocs is over the {gpus} GPUs. For CPUs, set CUDA_VISIBLE_DEVICES=''.")
    options.device = torch.device("cuda" if gpus else "cpu")
    usual = ["gpt2", "lora", "unet"] + ["gpt2-large"] * bool(gpus)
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
        distances = {name: result.ema_distance for name, result in results.items()}
        bf16 = WORKLOADS[workload].bf16
        found = strays(losses, bf16) + stray_emas(distances, bf16)
        complaints += [f"{workload}: {text}" for text in found]
    if complaints:
        print("\nThe contenders trained differently.", *complaints, sep="\n")
    draw(ratios, options.contenders, options.out / f"speed-{'-'.join(ratios)}.png")
    raise SystemExit(bool(complaints))


if __name__ == "__main__":
    main()
