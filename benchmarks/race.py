"""Timing contenders that take turns on the same ranks, so that all meet the same noise."""

import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import funcshard as fs
from benchmarks.contenders import Contender
from benchmarks.workloads import Batch, Workload

WARM_UP = 3

Clock = Callable[[], float]


class Result(NamedTuple):
    seconds: np.ndarray
    """The slowest rank's in each round, the warm-up included."""
    losses: np.ndarray
    quartiles: np.ndarray
    """Of the time over the baseline's in the same round."""
    ema_distance: float
    """The EMA's squared distance from the weights at the end."""

    def milliseconds(self) -> float:
        return float(np.median(self.seconds[WARM_UP:]) * 1e3)

    def ratio(self) -> str:
        low, median, high = self.quartiles
        return f"{median:.2f} ({low:.2f} to {high:.2f})"


@contextmanager
def rank_of(workload: Workload, device_type: str) -> Iterator[tuple[torch.device, Batch]]:
    """One batch serves throughout, so the loss falls and a contender that trains wrongly shows."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed causes one at every collective.
    on_gpu = device_type == "cuda"
    device = torch.device(f"cuda:{fs.rank()}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    batch = workload.batch(torch.Generator().manual_seed(fs.rank()))
    yield device, {key: tensor.to(device) for key, tensor in batch.items()}
    dist.destroy_process_group()


def take_turns(
    workload: Workload,
    contenders: dict[str, Contender],
    rounds: int,
    device_type: str,
    clock: Clock,
) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """This rank's seconds and losses by contender and round, and its shares of EMA distances."""
    seconds, losses = np.zeros((2, len(contenders), WARM_UP + rounds))
    with rank_of(workload, device_type) as (device, batch):
        trainers = [contender(workload, device) for contender in contenders.values()]
        for number in range(WARM_UP + rounds):
            for index in random.Random(number).sample(range(len(trainers)), len(trainers)):
                dist.barrier()
                started = clock()
                read_loss = trainers[index](batch)
                if device.type == "cuda":
                    torch.cuda.synchronize()
                seconds[index, number] = clock() - started
                losses[index, number] = read_loss()
        distances = [trainer.ema_distance() for trainer in trainers]
    return seconds, losses, distances


def race(
    workload: Workload,
    contenders: dict[str, Contender],
    *,
    rounds: int,
    nprocs: int,
    device_type: str,
    clock: Clock = time.perf_counter,
) -> dict[str, Result]:
    """The first contender is the baseline."""
    ranks = fs.launch(take_turns, workload, contenders, rounds, device_type, clock, nprocs=nprocs)
    seconds, losses, distances = map(np.array, zip(*ranks, strict=True))
    seconds, losses, distances = seconds.max(axis=0), losses.mean(axis=0), distances.sum(axis=0)
    quartiles = np.percentile((seconds / seconds[0])[:, WARM_UP:], [25, 50, 75], axis=1).T
    return dict(zip(contenders, map(Result, seconds, losses, quartiles, distances), strict=True))
