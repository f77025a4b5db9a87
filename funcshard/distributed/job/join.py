"""Joining the launcher's other ranks in a default process group, and leaving it at exit."""

import atexit
import json
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from funcshard.distributed.job import environment
from funcshard.distributed.job.channel import Channel
from funcshard.distributed.job.failures import hang_up
from funcshard.distributed.job.groups import all_groups
from funcshard.distributed.job.network import keep_store_private, prepare_gloo

logger = logging.getLogger("funcshard")

_POLL = 0.02
_EXIT_GRACE = 5.0
"""How many seconds a rank that exits waits for the others to do so too."""


def join(
    timeout: float, get_channel: Callable[[], Channel | None], gpu: torch.device | None = None
) -> None:
    """`gpu` is this rank's, if that is known by now.

    `get_channel` is asked at exit for the side channel, which is made after this.
    """
    environment.check_rank()
    rank, size, wait = environment.rank(), environment.world_size(), timedelta(seconds=timeout)
    host, port = environment.store_address()
    prepare_gloo()
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    try:
        _server = keep_store_private(host, port, rank)
        store = next(dist.rendezvous(url, rank, size, timeout=wait))[0]
        store = dist.PrefixStore(f"funcshard/{environment.job_id()}", store)
        store, gpus = _meet(store, rank, size, timeout, _usable_gpus(gpu))
    except dist.DistError as error:
        raise RuntimeError(
            f"Rank {rank} of {size} (by {environment.launcher().size}) could not meet the others "
            f"at {host}:{port}: {error}\nAll must call fs.init. Set MASTER_ADDR and MASTER_PORT to "
            "meet elsewhere, or WORLD_SIZE=1 if this process is to train alone."
        ) from error
    use_nccl = _each_has_a_gpu(gpus)
    if any(gpus) and not use_nccl and rank == 0:
        logger.warning("Not every rank has a GPU of its own, so gloo replaces NCCL.")
    backend = "cpu:gloo,cuda:nccl" if use_nccl else "gloo"
    # nccl2 connects at once, and would guess the GPU. The older backend goes by its tensors, and
    # once it is tied to a GPU, making a gloo group of some ranks leaves the others waiting.
    connects_at_once = use_nccl and hasattr(dist.distributed_c10d, "ProcessGroupNCCL2")
    bound = (gpu or environment.local_gpu()) if connects_at_once else None
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=wait, device_id=bound
    )
    atexit.unregister(_leave)  # The user may have destroyed an earlier group.
    atexit.register(_leave, store, os.getpid(), get_channel)


def _meet(
    store: dist.Store, rank: int, size: int, timeout: float, gpus: list[str]
) -> tuple[dist.Store, list[list[str]]]:
    """A part of the store that no earlier attempt has used, and each rank's `gpus`.

    torchrun keeps its store when it restarts the ranks, with their dead addresses in it, and each
    agent counts restarts differently. So every rank draws a ticket, which no earlier process can
    have had. Rank 0's is the prefix, and it sends that to each ticket until all ranks have come.
    """
    ticket = store.add("tickets", 1)
    prefix = str(ticket) if rank == 0 else store.get(f"prefix for {ticket}").decode()
    fresh, keys = dist.PrefixStore(prefix, store), [f"gpus of {r}" for r in range(size)]
    fresh.set(keys[rank], json.dumps(gpus))
    answered, deadline = 0, time.monotonic() + timeout
    while rank == 0 and not fresh.check(keys):
        if time.monotonic() > deadline:
            absent = [r for r, key in enumerate(keys) if not fresh.check([key])]
            raise dist.DistStoreError(f"ranks {absent} did not come in {timeout:g} s.")
        drawn = store.add("tickets", 0)
        for other in range(answered + 1, drawn + 1):
            store.set(f"prefix for {other}", prefix)
        answered = drawn
        time.sleep(_POLL)
    return fresh, [json.loads(text) for text in fresh.multi_get(keys)]


def _usable_gpus(chosen: torch.device | None) -> list[str]:
    """By UUID, since a task that is shown one GPU calls it number 0, whichever it is."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    indices = [index for index in range(count) if chosen is None or index == chosen.index]
    return [str(torch.cuda.get_device_properties(index).uuid) for index in indices]


def _each_has_a_gpu(gpus: list[list[str]]) -> bool:
    """NCCL refuses two ranks on one GPU."""
    return all(ranks <= len(seen) for seen, ranks in Counter(map(frozenset, gpus)).items())


def _leave(store: dist.Store, pid: int, get_channel: Callable[[], Channel | None]) -> None:
    """NCCL's shutdown waits for the host's other ranks, which may be waiting for this one in a
    step. So it is only called if all have agreed to."""
    channel = get_channel()
    if os.getpid() != pid or not dist.is_initialized() or (channel and channel.lost):
        return
    crashed = hasattr(sys, "last_value")  # Python sets this when an exception ends the program.
    if not crashed and (not _uses_nccl() or _all_are_leaving(store)):
        dist.destroy_process_group()
    elif channel:
        channel.hang_up()
    else:
        hang_up(all_groups())


def _uses_nccl() -> bool:
    return "nccl" in dist.get_backend_config()


def _all_are_leaving(store: dist.Store) -> bool:
    """Whether all ranks exit within the grace period. Every rank gets the same answer."""
    size = dist.get_world_size()

    def wait_until(is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _EXIT_GRACE
        while not is_over() and time.monotonic() < deadline:
            time.sleep(_POLL)

    with suppress(RuntimeError):  # The store has gone with rank 0, or the GPU has failed.
        # Slower ranks need the collectives that are still queued here. The watchdog ends this wait.
        if torch.cuda.memory_reserved():
            torch.cuda.synchronize()
        is_last = store.add("leaving", 1) == size
        wait_until(lambda: is_last or store.check(["exit"]))
        together = store.compare_set("exit", "", "together" if is_last else "apart") == b"together"
        store.add("informed", 1)
        if together and dist.get_rank() == 0:  # It may host the store, which the others still read.
            wait_until(lambda: store.add("informed", 0) == size)
        return together
    return False
