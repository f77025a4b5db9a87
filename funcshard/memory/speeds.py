"""How fast a rank computes, and how fast weights reach it."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from funcshard.distributed.shard_group import ShardGroup
from funcshard.runtime.device import host_empty, synchronize

LAUNCH = 1e-5
"""The host's seconds for an operator."""
GATHER = 2e-4
"""Its seconds in a microbatch for a leaf that is not whole, and so goes through Python."""
_LONG_ENOUGH = 0.01


class Speeds(NamedTuple):
    """Each for a second. The defaults are those of a consumer card on PCIe."""

    flops: float = 1.5e14
    link: float = 1.5e10
    upload: float = 2e10
    overlaps: bool = True
    """Not on a CPU, where the thread that computes also launches and copies."""


def work_of_a_byte(device: torch.device) -> int:
    """The FLOPs that take as long as a byte takes to or from memory."""
    return 8 if device.type == "cpu" else 200


def measure(group: ShardGroup, dtype: torch.dtype, room: int, through_peers: bool) -> Speeds:
    """Those of the slowest rank, in at most `room` bytes. All ranks call this together."""
    device, coordinator = group.device, group.world.coordinator

    def product(size: int) -> tuple[Callable[[], object], int]:
        side = 64 * max(int((size / 3 / dtype.itemsize) ** 0.5) // 64, 0) or 8
        a, b, out = torch.ones(3, side, side, dtype=dtype, device=device)
        return partial(torch.mm, a, b, out=out), 2 * side**3

    def gather(size: int) -> tuple[Callable[[], object], int]:
        rows = torch.zeros(group.size, size // group.size, dtype=torch.uint8, device=device)
        if through_peers or group.size == 1:
            return rows.neg_, size
        return lambda: group.wait(*group.start_all_gather(rows, rows[group.index])), rows[1:].nbytes

    def upload(size: int) -> tuple[Callable[[], object], int]:
        source = host_empty((size,), torch.uint8, device).zero_()
        return partial(torch.empty_like(source, device=device).copy_, source), size

    def rate(prepare: Callable[[int], tuple[Callable[[], object], int]]) -> float:
        limit = max(min(room, 1 << 26), 1 << 10)
        size = min(1 << 18, limit)
        while True:
            run, amount = prepare(size)
            with coordinator.lockstep():
                seconds = min(_seconds(run, device) for _ in range(2))
            del run
            if (seconds := max(coordinator.exchange(seconds))) > _LONG_ENOUGH or size == limit:
                return amount / seconds
            size = min(4 * size, limit)

    return Speeds(rate(product), rate(gather), rate(upload), device.type != "cpu")


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - started
