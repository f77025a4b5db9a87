"""`fs.rehearse`: rank 0 of a job of any size, on this machine."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from funcshard.distributed.world import connect_to_nobody
from funcshard.launcher.launch import launch
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.messages import check_count
from funcshard.runtime.tracebacks import filtered

T = TypeVar("T")

MAX_RANKS = 1 << 14


@filtered
def rehearse(fn: Callable[..., T], *args: Any, world_size: int, ranks_per_host: int = 8) -> T:
    """Run `fn(*args)` as rank 0 of `world_size`, with the others pretended, and return its result.

    It runs in a new process, as under `launch`. Memory, counts and bytes are what that rank would
    have. Losses and weights are not, so a rehearsal cannot save or export them.

    Args:
        ranks_per_host: Which transfers would leave a host depends on this.
    """
    check_count("world_size", world_size)
    check_count("ranks_per_host", ranks_per_host)
    if world_size > MAX_RANKS:
        raise ValueError(f"world_size must be at most {MAX_RANKS}, not {world_size}.")
    return launch(_as_rank_0, fn, args, int(world_size), int(ranks_per_host), nprocs=1)[0]


def _as_rank_0(fn: Callable[..., T], args: tuple, world_size: int, ranks_per_host: int) -> T:
    local = min(ranks_per_host, world_size)
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(local))
    connect_to_nobody(world_size, ranks_per_host)
    return interruptible(fn, *args)
