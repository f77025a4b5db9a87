"""`memory=` and streamed weights on one GPU, in bf16: `python -m benchmarks.gpu_budget`."""

import argparse
import gc
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import funcshard as fs
from benchmarks.gpu_jobs import JOBS
from benchmarks.workloads import Workload, text

CASES: dict[str, tuple[Workload, list[dict[str, Any]]]] = {
    "lora-8b": (
        replace(JOBS["lora-8b"], batch=partial(text, shape=(4, 2048), vocabulary=128256)),
        [
            {"remat": True},
            {"remat": True, "offload": "weights"},
            *({"memory": f"{size}GB"} for size in (72, 40, 24, 12, 8)),
        ],
    ),
    "llama-1b": (JOBS["llama-1b"], [{}, {"offload": True}, {"memory": "30GB"}, {"memory": "12GB"}]),
    "sd-unet": (JOBS["sd-unet"], [{}, {"memory": "22GB"}]),
}
WARM_UP = 5
"""Steps in which a plan may still change."""


def measure(workload: Workload, options: dict[str, Any], steps: int) -> str:
    """The model is built on the GPU, so the peak counts from the end of `fs.init`."""
    options = {"ema": fs.EMA(0.999), "precision": "bf16", **options}
    step = fs.train_step(
        workload.loss,
        microbatches="auto" if "memory" in options else 1,
        clip_norm=1.0,
        autodiff="autograd",
    )
    batch = workload.batch(torch.Generator().manual_seed(0))
    with torch.device("meta"):
        model = workload.build()
    plan = fs.plan(model, step=step, batch=batch, **options)
    with torch.device("cuda"):
        model = workload.build()
    state = fs.init(model, fs.optim.adamw(workload.lr), **options)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for number in range(WARM_UP + steps):
        if number == WARM_UP:
            torch.cuda.synchronize()
            started = time.perf_counter()
        state, metrics = step(state, batch)
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - started) / steps
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    planned = plan.chosen.peak if plan.chosen else plan.levels["grads"].device
    sizes = "".join(f"{size / 1e9:11.2f}" for size in (*peaks, planned))
    return f"{seconds * 1e3:9.0f}{sizes}{metrics.loss:9.4f}  {state.plan!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("benchmarks.gpu_budget is skipped, since there is no GPU.")
        return
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}. Sizes are in GB.")
    for job in arguments.jobs:
        workload, cases = CASES[job]
        print(f"\n{job:40}  step ms  allocated   reserved    fs.plan     loss")
        for options in cases:
            gc.collect()
            torch.cuda.empty_cache()
            print(f"{options!s:40}{measure(workload, options, arguments.steps)}", flush=True)


if __name__ == "__main__":
    main()
