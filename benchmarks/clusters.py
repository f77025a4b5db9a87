"""A step at 8 to 512 ranks, rehearsed on this machine: `python -m benchmarks.clusters`."""

import argparse
import math
import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import funcshard as fs
from benchmarks import contenders, host
from benchmarks.race import WARM_UP
from benchmarks.timeline import COLLECTIVES
from funcshard import ops
from funcshard.distributed import layout
from funcshard.distributed.job import channel
from funcshard.distributed.transport import gpu_bucket_size
from funcshard.distributed.world import connect

RANKS_PER_HOST = 8
LAUNCH, HOP = 30e-6, 100e-6
"""Assumed: the host's time for a Triton launch or a call of NCCL, and the network's for a hop."""
BUCKETS_PER_BLOCK = 202e6 / gpu_bucket_size(7 * 10**9)


def bytes_over_a_rings() -> float:
    """What leaves a host to reduce one gradient, in buckets of a GPU's size."""
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(2)))
    state = fs.init(model, precision="bf16", bucket_size=1 << 24, device="cpu")
    gradient = fs.value_and_grad(lambda model, x: model(x).float().mean())
    sent = fs.profile(gradient, state, torch.ones(1, 4096)).bytes_between_hosts * RANKS_PER_HOST
    ranks, size = fs.world_size(), 2 * sum(param.numel() for param in model.parameters())
    return sent / (size * (ranks - 1) / ranks)


def seconds_of_a_message() -> float:
    """The calling thread's, to send one message of a round through gloo and receive one."""
    with mock.patch.object(channel.descriptors, "host_identity", lambda: None):
        apart = connect().channel
    assert apart is not None
    started = time.thread_time()
    for _ in range(500):
        apart.exchange(None, 60)
    return (time.thread_time() - started) / 500


def _launched(result: Any) -> Any:
    """In the place of a kernel or of NCCL, whose work a GPU's host does not do."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        end = time.perf_counter() + LAUNCH
        while time.perf_counter() < end:
            pass
        return result

    return launch


def host_seconds(blocks: int, steps: int) -> dict[str, tuple[float, float]]:
    """Each contender's median CPU time for a step, and its rounds."""
    torch.set_num_threads(1)
    workload, device, ranks = host.workload_of("full", blocks), torch.device("cpu"), fs.world_size()
    batch = workload.batch(torch.Generator().manual_seed(0))
    # Shards of so narrow a model are mostly padding. The buckets stay as many as a 7B model has.
    block = next(m for name, m in workload.build().named_modules() if host.is_block(name, m))
    shapes = {name: param.shape for name, param in block.named_parameters()}
    row = layout.Layout(shapes, 0, ranks).shard_size / BUCKETS_PER_BLOCK
    options = {"autodiff": "autograd", "bucket_size": ranks * round(row), "units": host.is_block}
    with mock.patch.dict(layout.LARGE_LEAF, cpu=host.WIDTH**2):  # Every matrix, as in a 7B model.
        trainers = {
            "funcshard": contenders.funcshard(workload, device, **options),
            "funcshard-params": contenders.funcshard(workload, device, shard="params", **options),
        }
        trainers |= {
            n: contenders.CONTENDERS[n](workload, device) for n in ("fsdp2", "fsdp2-reshard")
        }
        for trainer in trainers.values():
            trainer(batch)
    world, results = connect(), {}
    with ExitStack() as stack:
        done, zero = (
            mock.Mock(spec=["wait"], wait=lambda: None),
            torch.zeros((), dtype=torch.float64),
        )
        stack.enter_context(
            mock.patch.multiple(ops, reduce=_launched(zero), average=_launched(zero))
        )
        for name in filter(vars(ProcessGroup).__contains__, COLLECTIVES):
            stack.enter_context(mock.patch.object(ProcessGroup, name, _moving_nothing(done)))
        for name, trainer in trainers.items():
            seconds = []
            for _ in range(WARM_UP + steps):
                rounds, started = world.rounds, time.thread_time()
                trainer(batch)
                seconds.append(time.thread_time() - started)
            results[name] = float(np.median(seconds[WARM_UP:])), world.rounds - rounds
    return results


def _moving_nothing(done: Any) -> Any:
    """The fake backend copies for each rank in turn, which would take most of the time."""
    launch = _launched(done)

    def collective(group: ProcessGroup, out: Tensor, mine: Tensor, *args: Any) -> Any:
        if (
            isinstance(out, Tensor)
            and out.numel() == group.size() * mine.numel()
            and mine.nbytes < 128
        ):
            out.view(group.size(), -1).copy_(mine)  # The host reads the totals.
        return launch()

    return collective


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 64, 512])
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    message = max(fs.launch(seconds_of_a_message, nprocs=2))
    print(f"A message of a round takes {message * 1e6:.0f} µs of the host's time.")
    print("Host milliseconds with the rounds' cost, and in brackets over those at the first size.")
    first: dict[str, float] = {}
    for ranks in options.ranks:
        results = fs.rehearse(host_seconds, options.blocks, options.steps, world_size=ranks)
        hops = math.ceil(round(math.log(ranks, channel._FAN_OUT), 6)) * (ranks > RANKS_PER_HOST)
        a_round = hops * (HOP + (channel._FAN_OUT - 1) * message)
        totals = {name: own + rounds * a_round for name, (own, rounds) in results.items()}
        first = first or totals
        cells = [f"{name} {t * 1e3:.0f} ({t / first[name]:.2f})" for name, t in totals.items()]
        cells.append(f"rounds {results['funcshard-params'][1]} of {a_round * 1e3:.1f} ms")
        if ranks > RANKS_PER_HOST:
            ratio = fs.rehearse(bytes_over_a_rings, world_size=ranks)
            cells.append(f"bytes that leave a host over a ring's {ratio:.2f}")
        print(f"{ranks} ranks:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
