"""The fused operations and a bf16 step on one GPU: `python -m benchmarks.kernels`."""

import argparse
import dataclasses
import time
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch

from benchmarks import contenders
from benchmarks.workloads import WORKLOADS, gpt2, text
from funcshard import ops
from funcshard.distributed.layout import Layout
from funcshard.optim.rule import FusedAdamW, Step

LEAVES = 64


def race(device: torch.device, *functions: Callable[[], object], calls: int = 10) -> list[float]:
    """Median seconds a call. Calls run back to back, so that launching them is hidden."""
    seconds = np.zeros((6, len(functions)))
    for row in seconds:
        for index, function in enumerate(functions):
            torch.get_device_module(device).synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                function()
            torch.get_device_module(device).synchronize()
            row[index] = (time.perf_counter() - started) / calls
    return np.median(seconds[1:], axis=0).tolist()


def operations(device: torch.device, size: int) -> None:
    master, grad, mean, square, ema, other, spare = torch.rand(7, size, device=device)
    weights = torch.empty(size, dtype=torch.bfloat16, device=device)
    layout = Layout({str(i): torch.Size([size // LEAVES]) for i in range(LEAVES)}, 0, 1)
    segments = layout.segments(full_master=False, full_target=False)
    steps = [(FusedAdamW(0.9, 0.999, 1e-8, 0.01, maximize=False), Step(1e-4, 1))]
    updated, half = grad.new_ones(LEAVES, dtype=torch.bool), grad.new_full((), 0.5).double()
    scalars, halves = ops.StepScalars(updated[0], updated, half), [half] * 2
    table = ops.settings_table(steps, np.zeros(LEAVES, dtype=int), [0.999])
    adamw = ops.AdamW(grad, mean, square, [ema], scalars, ops.Settings.of(table, device))

    def update() -> None:
        ops.update(segments, master, [weights], adamw)

    copy, reduce, fused = race(
        device,
        lambda: spare.copy_(other),
        lambda: ops.reduce(spare, [grad, other], halves, accumulate=False),
        update,
    )
    print(f"device copy: {8 * size / copy / 1e9:.0f} GB/s")
    for name, bytes_each, seconds in [("reduce", 12, reduce), ("update", 38, fused)]:
        print(f"{name}: {bytes_each / seconds / (8 / copy):.0%} of a copy's bandwidth (target 90%)")

    params = [chunk.clone().requires_grad_() for chunk in master.chunk(LEAVES)]
    for param, chunk in zip(params, grad.chunk(LEAVES), strict=True):
        param.grad = chunk.clone()
    optimizer, update_ema = torch.optim.AdamW(params, 1e-4, fused=True), contenders.ema_of(params)

    def ours() -> None:
        ops.reduce(grad)
        update()

    def theirs() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        update_ema()

    ours_takes, theirs_takes = race(device, ours, theirs)
    print(f"clip, AdamW and EMA: {theirs_takes / ours_takes:.2f} times torch's speed (target 1.2)")


def steps(device: torch.device, layers: int, width: int, rows: int, compile: bool) -> None:
    workload = dataclasses.replace(WORKLOADS["gpt2"], build=lambda: gpt2(layers, width), bf16=True)
    ours = contenders.funcshard(workload, device, compile=compile)
    theirs = contenders.plain(workload, device, compile=compile)
    batch = {"input_ids": text(torch.Generator(), (rows, 64))["input_ids"].to(device)}
    ours_takes, theirs_takes = race(device, lambda: ours(batch), lambda: theirs(batch), calls=3)
    print(
        f"bf16 GPT-2 step, {'compiled' if compile else 'eager'}: {ours_takes * 1e3:.1f} ms, "
        f"{ours_takes / theirs_takes:.2f} times a plain loop's (target at most 1)",
        flush=True,
    )


def main(device: torch.device) -> None:
    """On the CPU this is a small rehearsal, which times the twins."""
    on_gpu = device.type == "cuda"
    operations(device, 1 << (27 if on_gpu else 16))
    if find_spec("transformers") is None:
        print("The GPT-2 steps are left out, since they need transformers.")
        return
    for compile in (False, True) if on_gpu else (False,):
        steps(device, *((6, 1024, 128) if on_gpu else (1, 16, 1)), compile)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    main(torch.device(parser.parse_args().device))
