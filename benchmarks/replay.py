"""What a captured step still costs the host: `python -m benchmarks.replay`.

The launches of the graphs are left out, since a CPU's replay does the device's work too.
"""

import argparse
import cProfile
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch

import funcshard as fs
from benchmarks.host import workload_of
from funcshard.capture.cpu import CpuGraph


def measure(blocks: int, capture: bool) -> tuple[int, float]:
    """The function calls of a warm step, those into C included, and its thread's seconds."""
    workload = workload_of("lora", blocks)
    state = fs.init(workload.build(), ema=fs.EMA(0.999), device="cpu")
    step = fs.train_step(workload.loss, clip_norm=1.0, autodiff="autograd", capture=capture)
    batch = workload.batch(torch.Generator().manual_seed(0))

    def run() -> None:
        nonlocal state
        state, _ = step(state, batch)

    for _ in range(3):
        run()
    # The last real replay's totals stay where they are, so each step is taken as applied.
    with mock.patch.object(CpuGraph, "replay", lambda *_: None):
        seconds = statistics.median(_seconds(run) for _ in range(20))
        (profile := cProfile.Profile()).runcall(run)
    return sum(entry.callcount for entry in profile.getstats()), seconds


def _seconds(run: Callable[[], None]) -> float:
    started = time.thread_time()
    run()
    return time.thread_time() - started


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 32, 128])
    torch.set_num_threads(1)
    for blocks in parser.parse_args(arguments).blocks:
        for name, capture in {"eager": False, "captured": True}.items():
            calls, seconds = measure(blocks, capture)
            print(
                f"{blocks:4} blocks, {name:8} {calls:9,} calls {seconds * 1e3:8.2f} ms", flush=True
            )


if __name__ == "__main__":
    main()
