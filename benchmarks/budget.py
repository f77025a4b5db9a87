"""Speed against memory, on a slow link and a plain one: `python -m benchmarks.budget`.

Peers try each setting and microbatch size, and funcshard gets only `memory=`. The slow link is
loopback in a network namespace, held to 1.1 Gbit/s: to a CPU core, what PCIe is to a consumer card.
"""

import argparse
import gc
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import funcshard as fs
from benchmarks import chart, contenders, live_tensors
from benchmarks.workloads import (
    WORKLOADS,
    Batch,
    Workload,
    latents,
    llama_lora,
    next_token_loss,
    recomputing,
    text,
    video_latents,
    video_loss,
    wan_lora,
)

ROWS, RANKS, CAPS = 8, 2, 6
LLAMA = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
    "vocab_size": 3000,
}
MODELS = {
    "llama": Workload(
        partial(llama_lora, num_hidden_layers=16, **LLAMA),
        partial(text, shape=(ROWS, 256), vocabulary=3000),
        next_token_loss,
        ("LlamaDecoderLayer",),
    ),
    "unet": replace(WORKLOADS["unet"], batch=partial(latents, rows=ROWS)),
    "video": Workload(
        wan_lora, partial(video_latents, rows=ROWS), video_loss, ("WanTransformerBlock",)
    ),
}
PEERS = {"FSDP2": "fsdp2-reshard", "FSDP2 kept gathered": "fsdp2", "DDP": "ddp"}
USUAL_CURE = "FSDP2, recomputed, 1 at a time"
_THROTTLE = (
    "ip link set lo up && tc qdisc add dev lo root tbf rate 1100mbit burst 1mb latency 400ms"
)


class Run(NamedTuple):
    name: str
    peak: int
    seconds: float
    first_loss: float
    memory: int = 0
    """funcshard's budget."""
    settled: int = 0
    """The first step that ran as all later ones did."""


def _timed(trainer: contenders.Trainer, batch: Batch, steps: int) -> float:
    """The fastest of `steps`, on the slowest rank."""
    times = []
    for _ in range(steps):
        dist.barrier()
        started = time.perf_counter()
        trainer(batch)
        dist.barrier()
        times.append(time.perf_counter() - started)
    return min(times)


def _over_ranks(value: float, op: Any) -> float:
    dist.all_reduce(tensor := torch.tensor(float(value), dtype=torch.float64), op)
    return tensor.item()


def _peak(trainer: contenders.Trainer, batch: Batch, idle: int) -> int:
    return int(_over_ranks(live_tensors.peak_of(partial(trainer, batch)) - idle, dist.ReduceOp.MAX))


def _idle() -> int:
    """What the last contender has left. funcshard lets go of shards when the ranks next meet."""
    gc.collect()
    fs.barrier()
    return live_tensors.held()


def _mean(loss: contenders.ReadLoss) -> float:
    return _over_ranks(loss(), dist.ReduceOp.SUM) / RANKS


def _peer(
    workload: Workload,
    batch: Batch,
    peer: str,
    recomputes: bool,
    rows: int,
    most: float,
    steps: int,
) -> Run | None:
    """`None` if it takes more than `most` bytes."""
    idle, build = (
        _idle(),
        partial(recomputing, workload) if recomputes else workload.build,
    )
    trainer = contenders.CONTENDERS[PEERS[peer]](
        replace(workload, build=build, rows=rows), torch.device("cpu")
    )
    # Two microbatches reach the peak of any number.
    short = {key: tensor[: 2 * rows] for key, tensor in batch.items()}
    first_loss = _mean(trainer({key: tensor[:1] for key, tensor in batch.items()}))
    if (peak := _peak(trainer, short, idle)) > most:
        return None
    name = f"{peer}{', recomputed' * recomputes}, {rows} at a time"
    return Run(name, peak, _timed(trainer, batch, steps), first_loss)


def _ours(workload: Workload, batch: Batch, memory: int, steps: int) -> Run | None:
    """`None` if nothing fits."""
    idle, options = _idle(), {"memory": memory, "transport": "collective"}
    try:
        trainer = contenders.funcshard(
            workload, torch.device("cpu"), microbatches="auto", **options
        )
        assert trainer.state is not None
        evaluate = fs.eval_step(workload.loss)
        first_loss = evaluate(trainer.state(), {key: t[:1] for key, t in batch.items()}).loss
        plans = []
        for _ in range(3):
            trainer(batch)
            plans.append(trainer.state().plan)
    except (torch.OutOfMemoryError, ValueError) as error:
        if not str(error).count("Nothing fits"):
            raise
        return None
    peak, seconds = _peak(trainer, batch, idle), _timed(trainer, batch, steps)
    plans.append(plan := trainer.state().plan)
    sharded = sum(place != "whole" for place in plan.places.values()) / len(plan.places)
    name = f"funcshard, {sharded:.0%} sharded, {len(plan.recomputed)} of {plan.blocks} recomputed"
    name += f", {-(-ROWS // plan.microbatches)} at a time"
    return Run(name, peak, seconds, first_loss, memory, 1 + plans.index(plan))


def sweep(model: str, steps: int) -> list[Run]:
    """On each rank. The caps run from the usual cure's peak to a little above plain DDP's."""
    workload = MODELS[model]
    fs.init(nn.Linear(1, 1), device="cpu")  # It makes the process group.
    batch = workload.batch(torch.Generator().manual_seed(fs.rank()))
    peer = partial(_peer, workload, batch, steps=steps)

    def runs() -> Iterator[Run | None]:
        yield (cure := peer("FSDP2", True, 1, float("inf")))
        yield (plain := peer("DDP", False, 1, float("inf")))
        assert cure and plain
        most = 1.3 * plain.peak
        for name, recomputes in [(name, flag) for name in PEERS for flag in (True, False)]:
            for rows in (1, 2, 4, 8):
                if (name, recomputes, rows) not in [("FSDP2", True, 1), ("DDP", False, 1)]:
                    yield (run := peer(name, recomputes, rows, most))
                    if run is None:
                        break
        for at in range(CAPS):
            yield _ours(
                workload, batch, int(cure.peak * (most / cure.peak) ** (at / (CAPS - 1))), steps
            )

    found = []
    for run in filter(None, runs()):
        found.append(run)
        if fs.rank() == 0:
            print(f"  {run.name:62}{run.peak / 1e6:7.1f} MB{run.seconds:7.2f} s", flush=True)
    return found


def report(runs: list[Run]) -> None:
    peers, ours = [run for run in runs if not run.memory], [run for run in runs if run.memory]
    if odd := [run.name for run in runs if abs(run.first_loss / runs[0].first_loss - 1) > 1e-4]:
        raise SystemExit(f"These do not start from the others' loss: {odd}")
    cure = next(run for run in peers if run.name == USUAL_CURE)
    print("  cap MB  peak/cap  settled  over the cure  over the best peer that fits")
    for run in ours:
        best = min(
            (peer for peer in peers if peer.peak <= run.memory), key=lambda peer: peer.seconds
        )
        print(
            f"{run.memory / 1e6:8.1f}{run.peak / run.memory:10.2f}{run.settled:9}"
            f"{cure.seconds / run.seconds:15.2f}{best.seconds / run.seconds:7.2f}  {best.name}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--links", nargs="+", choices=["slow", "plain"], default=["slow", "plain"])
    parser.add_argument("--steps", type=int, default=1, help="how many are timed for each setting")
    parser.add_argument("--out", type=Path, default=Path("out/budget"))
    parser.add_argument("--is-throttled", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for model, link in [(model, link) for model in options.models for link in options.links]:
        if link == "slow" and not options.is_throttled:
            again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--is-throttled"]
            shell = ["unshare", "-rn", "sh", "-c", f'{_THROTTLE} && exec "$@"', "sh"]
            subprocess.run([*shell, *again, "--models", model, "--links", link], check=True)
            continue
        print(f"\n{model}, {link} link", flush=True)
        runs = fs.launch(sweep, model, options.steps, nprocs=RANKS)[0]
        (options.out / f"{model}, {link} link.json").write_text(json.dumps(runs))
        report(runs)
    if not options.is_throttled:
        files = sorted(options.out.glob("*.json"))
        sweeps = {file.stem: [Run(*run) for run in json.loads(file.read_text())] for file in files}
        chart.draw_sweeps(sweeps, options.out / "budget.png")


if __name__ == "__main__":
    main()
