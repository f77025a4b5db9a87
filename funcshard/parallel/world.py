"""The ranks of this job: who this process is, and joining the others."""

import atexit
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist

from funcshard.parallel.coordinator import Coordinator
from funcshard.runtime.channel import Channel
from funcshard.runtime.interrupts import deliver, guarded, held
from funcshard.runtime.watchdog import Watchdog

logger = logging.getLogger("funcshard")

TIMEOUT = 600.0
_LONGEST_WAIT = 2e6  # In seconds. As milliseconds it still fits 32 bits.
_NCCL_MARGIN = 60.0  # NCCL's own timeout kills the process and names no rank, so it comes later.


def rank() -> int:
    """This process's rank, from 0. It is known before `fs.init`."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    """The number of ranks. It is known before `fs.init`."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_gpu() -> torch.device:
    """The GPU that this rank should use. Ranks share GPUs if there are too few."""
    chosen = torch.cuda.current_device() != 0  # By the user, with `torch.cuda.set_device`.
    if world_size() > 1 and "LOCAL_RANK" in os.environ and not chosen:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


class World:
    """All ranks, with a side channel among them. Get it from `connect()`."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = rank(), world_size()
        self.timeout = timeout
        self.default_group = dist.group.WORLD
        self.channel = Channel(_new_gloo_group(), timeout) if self.size > 1 else None
        self.in_flight: list[dist.Work] = []
        """Transfers that nobody has waited for yet. They outlive a failed step and its state."""
        self._gloo_group: dist.ProcessGroup | None = None
        self._calls = 0
        self._coordinator: Coordinator | None = None

    @property
    def coordinator(self) -> Coordinator:
        assert self._coordinator is not None, "communication happens inside `collective_call`"
        return self._coordinator

    @contextmanager
    def collective_call(self, name: str, timeout: float | None = None) -> Iterator[Coordinator]:
        """A block that all ranks run. It ends on all, or raises on all."""
        if self._coordinator is not None:
            with self._coordinator.within(name):
                yield self._coordinator
            return
        wait = min(timeout or self.timeout, _LONGEST_WAIT)
        with guarded():
            while not self._meet(wait):
                deliver()
            coordinator = self._coordinator = Coordinator(self.channel, self._calls + 1, name, wait)
            try:
                yield coordinator
                coordinator.exchange()
            except BaseException as error:
                coordinator.fail(error)
                raise
            finally:
                self._coordinator, self._calls = None, coordinator.serial

    def _meet(self, timeout: float) -> bool:
        """Ctrl-C ends this wait, since a rank that it stopped between calls will not come."""
        with held() as hold:
            return self.channel is None or self.channel.meet(timeout, leaving=hold.is_in_the_way)

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Name the rank at fault if the block's transfers fail, which gloo's errors do not."""
        started, timeout = time.monotonic(), self.coordinator.timeout
        try:
            with held():
                yield
        except RuntimeError as error:
            assert self.channel is not None
            stalled_for = timeout if time.monotonic() - started >= timeout else None
            raise self.channel.give_up(self.channel.ended(), stalled_for) from error

    def count_transfer(self) -> None:
        if self.channel is not None:
            self.channel.transfers += 1

    @cached_property
    def watchdog(self) -> Watchdog:
        assert self.channel is not None
        return Watchdog(self.channel)

    def group_for(self, device: torch.device) -> dist.ProcessGroup:
        """A process group of all ranks that can move tensors on `device`."""
        assert self.default_group is not None
        if f"{device.type}:" in dist.get_backend_config():
            return self.default_group
        if self._gloo_group is None:
            self._gloo_group = _new_gloo_group()
        return self._gloo_group


_world: World | None = None


def connect(timeout: float = TIMEOUT) -> World:
    """Use the process group that exists, or join the launcher's. One process needs none."""
    global _world
    if world_size() > 1 and not dist.is_initialized():
        _join_launcher(max(min(timeout, _LONGEST_WAIT), TIMEOUT) + _NCCL_MARGIN)
    if _world is None or _world.default_group is not dist.group.WORLD:
        _world = World(max(min(timeout, _LONGEST_WAIT), TIMEOUT))
    return _world


def wait_for_others(where: str = "the end of its function") -> None:
    """End this rank's work. A rank that still calls funcshard gets an error, and does not wait."""
    world = _world
    while world is not None and world.channel is not None and not world.channel.lost:
        try:
            with world.collective_call(where, _LONGEST_WAIT):
                return
        except Exception:  # The rank that is at fault reports it.
            continue


def _new_gloo_group() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo")


def _join_launcher(timeout: float) -> None:
    # NCCL refuses two ranks on one GPU.
    gpus_suffice = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and gpus_suffice else "gloo"
    if torch.cuda.is_available() and not gpus_suffice and rank() == 0:
        logger.warning("A rank sees fewer GPUs than its host has ranks, so gloo replaces NCCL.")
    wait = timedelta(seconds=timeout)
    store, my_rank, size = next(dist.rendezvous("env://", timeout=wait))
    # torchrun keeps its store when it restarts the ranks, with their dead addresses in it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"funcshard/{attempt}", store)
    dist.init_process_group(backend, store=store, rank=my_rank, world_size=size, timeout=wait)
    atexit.register(_leave)


def _leave() -> None:
    # NCCL's shutdown waits for unfinished work, which a lost rank would never finish.
    if dist.is_initialized() and not (_world and _world.channel and _world.channel.lost):
        dist.destroy_process_group()
