"""Step time of each contender, interleaved in one run: `python -m benchmarks.speed`."""

import argparse
import random
import time

import numpy as np
import torch
import torch.distributed as dist

import funcshard as fs
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS

WARM_UP = 3


def race(workload_name: str, names: list[str], rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """This rank's seconds by contender and round, and each contender's last loss."""
    torch.set_num_threads(1)
    on_gpu = torch.cuda.device_count() >= fs.world_size()
    device = torch.device(f"cuda:{fs.rank()}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    workload = WORKLOADS[workload_name]
    steps = [CONTENDERS[name](workload, device) for name in names]
    # One batch throughout, so that the loss falls and a contender that trains wrongly stands out.
    batch = workload.batch(torch.Generator().manual_seed(fs.rank()))
    batch = {key: tensor.to(device) for key, tensor in batch.items()}

    seconds, losses = np.zeros((len(names), WARM_UP + rounds)), np.zeros(len(names))
    for number in range(WARM_UP + rounds):
        for index in random.Random(number).sample(range(len(names)), len(names)):
            dist.all_reduce(torch.zeros(1))  # A barrier on the CPU.
            started = time.perf_counter()
            losses[index] = steps[index](batch)
            if on_gpu:
                torch.cuda.synchronize()
            seconds[index, number] = time.perf_counter() - started
    dist.destroy_process_group()
    return seconds[:, WARM_UP:], losses


def report(workload: str, names: list[str], nprocs: int, rounds: int) -> None:
    results = fs.launch(race, workload, names, rounds, nprocs=nprocs)
    seconds = np.max([result[0] for result in results], axis=0)  # A step ends on the last rank.
    losses = np.mean([result[1] for result in results], axis=0)
    print(f"\n{workload}, {nprocs} ranks, {rounds} rounds")
    print(f"{'':28}{'ms':>6}  times {names[0]} (quartiles)  last loss")
    for name, times, loss in zip(names, seconds, losses, strict=True):
        low, median, high = np.percentile(times / seconds[0], [25, 50, 75])
        ratios = f"{median:.2f} ({low:.2f} to {high:.2f})"
        print(f"{name:28}{np.median(times) * 1e3:6.0f}  {ratios:25}{loss:.4f}", flush=True)
    trained = [loss for name, loss in zip(names, losses, strict=True) if name != "floor"]
    if not np.allclose(trained, trained[:1], rtol=1e-3):
        raise SystemExit("The contenders did not reach the same loss.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--nprocs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    for workload in args.workloads:
        report(workload, args.contenders, args.nprocs, args.rounds)


if __name__ == "__main__":
    main()
