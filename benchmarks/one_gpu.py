"""Five bf16 jobs on one GPU, beside plain PyTorch and FSDP2: `python -m benchmarks.one_gpu`."""

import argparse
import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks import contenders, resident
from benchmarks.agreement import outliers
from benchmarks.bandwidth import copy_bandwidth, kernel_bandwidths
from benchmarks.gpu_jobs import HOST_BOUND, JOBS, TINY_JOBS
from benchmarks.kernel_time import busy_seconds, record
from benchmarks.workloads import Workload

CONTENDERS: dict[str, contenders.Contender] = {
    "plain": contenders.plain,
    "fsdp2": contenders.CONTENDERS["fsdp2"],
    "funcshard-autograd": partial(contenders.funcshard, autodiff="autograd"),
    "funcshard-func": partial(contenders.funcshard, autodiff="func"),
    "funcshard-captured": partial(contenders.funcshard, autodiff="autograd", capture=True),
}
BANDWIDTH_TARGET = 0.9
LOSS_MARGIN = 0.05
"""A share of the loss's fall. The loss itself is no measure, since one batch takes it towards 0."""


class Result(NamedTuple):
    step_seconds: float
    kernel_seconds: float
    peak_bytes: int
    first_loss: float
    last_loss: float
    bandwidths: dict[str, float]
    """Bytes a second for each of funcshard's kernels."""


def measure(
    contender: contenders.Contender, workload: Workload, options: argparse.Namespace
) -> Result:
    device = options.device
    on_gpu, synchronize = device.type == "cuda", torch.get_device_module(device).synchronize

    def build() -> torch.nn.Module:
        with device:  # The host never holds the model. Its seed gives everyone the same weights.
            return workload.build()

    trainer = contender(replace(workload, build=build), device)
    batch = workload.batch(torch.Generator().manual_seed(0))
    batch = {key: tensor.to(device) for key, tensor in batch.items()}

    def train(steps: int) -> list[contenders.ReadLoss]:
        unread = [trainer(batch) for _ in range(steps)]
        synchronize()
        return unread

    first_loss = train(options.warm_up)[0]()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        resident.reset_peak()
    started = time.perf_counter()
    unread = train(options.steps)
    step_seconds = (time.perf_counter() - started) / options.steps
    # A graph's memory counts as reserved, and not as allocated.
    peak = torch.cuda.max_memory_reserved() if on_gpu else resident.peak()
    last_loss = unread[-1]()

    # The profiler slows the host, so it gets steps of its own.
    spans = record(partial(train, options.profiled), device)
    bandwidths = {}
    if on_gpu and trainer.state is not None:
        bandwidths = kernel_bandwidths(trainer.state(), spans, options.profiled)
    kernel_seconds = busy_seconds(spans) / options.profiled
    return Result(step_seconds, kernel_seconds, peak, first_loss, last_loss, bandwidths)


def run_job(workload: Workload, options: argparse.Namespace) -> dict[str, Result]:
    """Prints a row for each contender as it ends, and returns the results of those that fit."""
    print(f"{'':20}  step ms  kernel ms  peak GB  first loss  last loss")
    results = {}
    for name in options.contenders:
        if options.device.type == "cuda":
            _empty_gpu()
        try:
            result = results[name] = measure(CONTENDERS[name], workload, options)
        except torch.OutOfMemoryError:
            print(f"{name:20}  out of memory", flush=True)
        except ImportError as error:
            print(f"This job is left out, since a library is missing: {error}", flush=True)
            break
        else:
            print(
                f"{name:20}{result.step_seconds * 1e3:9.1f}{result.kernel_seconds * 1e3:11.1f}"
                f"{result.peak_bytes / 1e9:9.2f}{result.first_loss:12.4f}{result.last_loss:11.4f}",
                flush=True,
            )
    return results


def _empty_gpu() -> None:
    gc.collect()  # Hooks tie a model into reference cycles.
    torch.cuda.empty_cache()
    if (left := torch.cuda.memory_allocated()) > 2e8:  # cuBLAS keeps less than this for good.
        print(f"Earlier runs left {left / 1e9:.2f} GB allocated, which counts in the next peak.")


def targets(results: dict[str, Result], copy: float) -> Iterator[str]:
    """A line for each target of each funcshard engine. `copy` is a device copy's bandwidth."""
    for name, result in results.items():
        if not name.startswith("funcshard"):
            continue
        plain = results["plain"].step_seconds if "plain" in results else math.nan
        ratio = result.step_seconds / plain
        verdict = _verdict(ratio, ratio <= 1, f"{ratio:.3f} times its step time")
        yield f"{name}, no slower than plain PyTorch: {verdict}"
        for kernel, bandwidth in result.bandwidths.items():
            share = bandwidth / copy
            verdict = _verdict(share, share >= BANDWIDTH_TARGET, f"{share:.1%}")
            yield f"{name}, {kernel} at {BANDWIDTH_TARGET:.0%} of copy bandwidth: {verdict}"


def capture_targets(results: dict[str, Result], is_host_bound: bool) -> Iterator[str]:
    if (captured := results.get("funcshard-captured")) is None:
        return
    absent = Result(math.nan, math.nan, math.nan, math.nan, math.nan, {})
    speed = results.get("fsdp2", absent).step_seconds / captured.step_seconds
    idle = captured.step_seconds / captured.kernel_seconds
    memory = captured.peak_bytes / results.get("funcshard-autograd", absent).peak_bytes
    lines = {
        "1.5 times FSDP2's speed": (speed, speed >= 1.5),
        "within 5% of its kernel time": (idle, idle <= 1.05),
        "within 10% of the eager step's memory": (memory, memory <= 1.1),
    }
    for target, (ratio, met) in list(lines.items())[not is_host_bound :]:
        yield f"funcshard-captured, {target}: {_verdict(ratio, met, f'{ratio:.3f} times')}"


def _verdict(figure: float, met: bool, text: str) -> str:
    return "not measured" if math.isnan(figure) else f"{'met' if met else 'missed'}, {text}"


def disagreements(results: dict[str, Result]) -> list[str]:
    if not results:
        return []
    baseline = next(iter(results.values()))
    margin = LOSS_MARGIN * abs(baseline.first_loss - baseline.last_loss)
    return outliers("a loss", {name: each.last_loss for name, each in results.items()}, margin)


@contextmanager
def _one_rank(device: torch.device) -> Iterator[None]:
    """FSDP2 needs a process group even when it has nobody to talk to."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def run(options: argparse.Namespace) -> dict[str, dict[str, Result]]:
    """Prints the report, and returns the results by job and contender."""
    device, results = options.device, {}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        copy = copy_bandwidth(device)
        hardware = f"{torch.cuda.get_device_name()}, which copies at {copy / 1e9:.0f} GB/s"
    else:
        copy, hardware = math.nan, "CPU with tiny models, whose figures say nothing of a GPU's"
    print(f"torch {torch.__version__} on {hardware}. Timed steps: {options.steps}")
    with _one_rank(device):
        for job in options.jobs:
            print(f"\n{job}")
            results[job] = run_job((TINY_JOBS if options.tiny else JOBS)[job], options)
            for line in (
                *targets(results[job], copy),
                *capture_targets(results[job], job in HOST_BOUND),
            ):
                print(line, flush=True)
    return results


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--steps", type=int, default=10, help="how many are timed, back to back")
    add("--tiny", action="store_true", help="run tiny models on the CPU, to check the benchmark")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    options.jobs = list(dict.fromkeys(options.jobs))
    options.contenders = list(dict.fromkeys(options.contenders))
    options.device = torch.device("cpu" if options.tiny else "cuda:0")
    options.warm_up, options.profiled = (1, 1) if options.tiny else (3, 3)
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if not options.tiny and not torch.cuda.is_available():
        print("benchmarks.one_gpu is skipped, since there is no GPU. --tiny runs it on the CPU.")
        return 0
    complaints = [
        f"{job}: {complaint}"
        for job, results in run(options).items()
        for complaint in disagreements(results)
    ]
    if complaints:
        print("\nThe losses differ.", *complaints, sep="\n")
    return int(bool(complaints))


if __name__ == "__main__":
    raise SystemExit(main())
