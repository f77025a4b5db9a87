"""Save and load against torch.distributed.checkpoint: `python -m benchmarks.checkpoint`.

Both get the same weights, moments and EMA, fsync what they write, and read from the page cache.
torch loads in place and checks nothing. `fs.load` builds a new state, or with `donate` reads twice.
"""

import argparse
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import funcshard as fs
from benchmarks import resident

WIDTH = 320


def make_state(layers: int, width: int, shard: str) -> fs.State:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    return fs.init(model, ema=fs.EMA(0.99), shard=shard)


@fs.train_step(autodiff="autograd")
def step(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return model(batch).square().mean()


def trees(state: fs.State) -> dict:
    return {"trainable": state.trainable, "opt_state": state.opt_state, "ema": state.ema}


def measure(work: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and the most bytes in use above what was in use before."""
    before = resident.reset_peak()
    dist.all_reduce(torch.zeros(1))  # A barrier on the CPU.
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - started, resident.peak() - before
    if hasattr(result, "wait"):
        result.wait()
    return seconds, peak


def race(root: Path, layers: int, shard: str, rounds: int) -> dict[str, list[tuple[float, int]]]:
    state, _ = step(make_state(layers, WIDTH, shard), torch.ones(1, WIDTH))
    likes = {name: make_state(layers, WIDTH, shard) for name in ("torch", "funcshard")}

    def load_in_place() -> None:
        likes["funcshard"] = fs.load(root / "fs", like=likes["funcshard"], donate=True)

    saves = {
        "torch save": lambda: dcp.save(
            trees(state), storage_writer=dcp.FileSystemWriter(root / "torch", sync_files=True)
        ),
        "save": lambda: fs.save(state, root / "fs"),
        "save, background": lambda: fs.save(state, root / "later", background=True),
    }
    loads = {
        "torch load": lambda: dcp.load(trees(likes["torch"]), checkpoint_id=root / "torch"),
        "load": lambda: fs.load(root / "fs", like=likes["funcshard"]),
        "load, donate": load_in_place,
    }
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in saves | loads}
    for number in range(rounds + 1):
        for contenders in (saves, loads):
            for name in random.Random(number).sample(list(contenders), len(contenders)):
                results[name].append(measure(contenders[name]))
        dist.all_reduce(torch.zeros(1))
        for folder in list(root.iterdir()) if fs.rank() == 0 else ():
            shutil.rmtree(folder)
    for like in likes.values():
        torch.testing.assert_close(*fs.gather([like.ema, state.ema]), rtol=0, atol=0)
    return {name: samples[1:] for name, samples in results.items()}  # The first round warms up.


def long_run(root: Path, steps: int, shard: str) -> list[int]:
    """Bytes in use after each tenth of a run that saves every 50 steps and resumes every tenth."""
    run, state = fs.RunFolder(root, keep=2, background=True), make_state(2, 128, shard)
    readings = []
    for _ in range(10):
        for _ in range(steps // 10):
            state, _ = step(state, torch.ones(1, 128))
            if state.step % 50 == 0:
                run.save(state)
        run.save(state)
        state = run.resume(state)
        readings.append(resident.reset_peak())
    return readings


def on_ranks(root: Path, args: argparse.Namespace) -> tuple[list[dict], list[int]]:
    torch.set_num_threads(1)
    sizes = (args.layers, 10 * args.layers)
    races = [race(root, layers, args.shard, args.rounds) for layers in sizes]
    return races, long_run(root, args.steps, args.shard)


def report(results: list[tuple[list[dict], list[int]]], args: argparse.Namespace) -> None:
    size = args.layers * (WIDTH + 1) * WIDTH * 16 / 1e6
    print(f"{args.nprocs} ranks, shard={args.shard!r}, states of {size:.0f} and {10 * size:.0f} MB")
    print(f"{'':18}{'ms':>16}{'times torch':>16}{'growth':>8}{'peak MB a rank':>18}")
    # By size, round and quantity, for the rank that was slowest or largest.
    worst = {
        name: np.max([[race[name] for race in races] for races, _ in results], axis=0)
        for name in results[0][0][0]
    }
    for name, samples in worst.items():
        baseline = worst["torch save" if "save" in name else "torch load"]
        ratios = np.median(samples[..., 0] / baseline[..., 0], axis=1)
        ms, peaks = np.median(samples, axis=1).T * [[1e3], [1e-6]]
        print(
            f"{name:18}{ms[0]:8.0f}{ms[1]:8.0f}{ratios[0]:8.2f}{ratios[1]:8.2f}"
            f"{ms[1] / ms[0]:8.1f}{peaks[0]:9.0f}{peaks[1]:9.0f}"
        )
    readings = np.max([readings for _, readings in results], axis=0) / 1e6
    print(f"MB in use over {args.steps} steps:", " ".join(f"{mb:.1f}" for mb in readings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nprocs", type=int, default=2, choices=range(2, 65), metavar="N")
    parser.add_argument("--shard", choices=["optimizer", "grads", "params"], default="params")
    parser.add_argument("--layers", type=int, default=30, help="of the smaller state")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        report(fs.launch(on_ranks, Path(root), args, nprocs=args.nprocs), args)


if __name__ == "__main__":
    main()
