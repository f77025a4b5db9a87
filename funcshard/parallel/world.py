"""The ranks of this job, and the calls that all of them make together."""

import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import get_ident

import torch
import torch.distributed as dist
from torch.utils.module_tracker import ModuleTracker

from funcshard.parallel.coordinator import Coordinator, missed_signal
from funcshard.runtime.channel import Call, Channel
from funcshard.runtime.environment import local_gpu as local_gpu
from funcshard.runtime.environment import rank, world_size
from funcshard.runtime.interrupts import deliver, follow, guarded, held, in_call, is_pending
from funcshard.runtime.job import join
from funcshard.runtime.network import prepare_gloo
from funcshard.runtime.watchdog import Watchdog

TIMEOUT = 600.0
_LONGEST_WAIT = 2e6  # In seconds. As milliseconds it still fits 32 bits.
_NCCL_MARGIN = 60.0  # NCCL's own timeout kills the process and names no rank, so it comes later.
_HANDLERS = "the end of a call that a signal came in"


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
        self._turn, self._thread = threading.RLock(), 0
        if self.channel is not None:
            self.watchdog = Watchdog(self.channel)

    @property
    def coordinator(self) -> Coordinator:
        assert self._coordinator is not None, "communication happens inside `collective_call`"
        return self._coordinator

    @contextmanager
    def collective_call(self, name: str, timeout: float | None = None) -> Iterator[Coordinator]:
        """A block that all ranks run. It ends on all, or raises on all."""
        if self._coordinator is not None and (self._thread == get_ident() or _in_backward()):
            with self._coordinator.within(name):
                yield self._coordinator
            return
        call = Call(name, min(timeout or self.timeout, _LONGEST_WAIT))
        with guarded(), self.turn(call.timeout):
            self._meet(call)
            with self._leading(call) as coordinator:
                yield coordinator
                signalled = any(coordinator.exchange(is_pending()))
            if signalled and self.channel is not None:
                self._handle_signals(Call(_HANDLERS, call.timeout))
            deliver()

    @contextmanager
    def turn(self, timeout: float) -> Iterator[None]:
        """Keep other threads from collective calls. A handler runs on the main thread, where no
        guard holds it back from a step that another thread makes."""
        if not self._turn.acquire(timeout=min(timeout, _LONGEST_WAIT)):
            raise RuntimeError(
                f"Another thread has been in a funcshard call for {timeout:g} s. Only one at a "
                "time can be, so a loss function must not wait for a thread that calls funcshard."
            )
        try:
            yield
        finally:
            self._turn.release()

    @contextmanager
    def _leading(self, call: Call) -> Iterator[Coordinator]:
        coordinator = Coordinator(self.channel, self._calls + 1, *call)
        self._coordinator, self._thread = coordinator, get_ident()
        with in_call(), self._watched(call):
            try:
                yield coordinator
            except BaseException as error:
                coordinator.fail(error)
                raise
            finally:
                self._coordinator, self._calls = None, coordinator.serial

    def _meet(self, call: Call) -> None:
        """Wait for the other ranks. A signal ends this wait, since its handler may have kept one
        of them from coming, and so may that rank's call be one that the handler has made."""
        channel, token, followed_at = self.channel, zlib.crc32(call.name.encode()), None
        deliver()
        while channel is not None:
            with held() as hold, self._watched(call):
                tokens = channel.meet(token, call.timeout, leaving=hold.is_in_the_way)
                if len(tokens) == 1:
                    return
                on_main_thread = threading.current_thread() is threading.main_thread()
                may_follow = on_main_thread and followed_at != self._calls
                missed = missed_signal(channel, call.timeout, may_follow) if tokens else None
            if missed and not missed.by_any:
                return  # The first round says how the calls differ.
            if missed and missed.by_this:
                followed_at = self._calls
                follow(missed.number, now=True)
            deliver()

    def _handle_signals(self, call: Call) -> None:
        """Run the handlers that have waited for a call. What one raises ends it on all ranks."""
        assert self.channel is not None
        raised = None
        while not self.channel.lost:
            try:
                self._meet(call)
                break
            except BaseException as error:
                raised = raised or error
        if raised and self.channel.lost:
            raise raised
        with self._leading(call) as coordinator:
            if raised:
                raise raised
            coordinator.exchange()

    def _watched(self, call: Call) -> AbstractContextManager[None]:
        return self.channel.making(call) if self.channel else nullcontext()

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
        join(max(min(timeout, _LONGEST_WAIT), TIMEOUT) + _NCCL_MARGIN, _channel)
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


def _in_backward() -> bool:
    """On a GPU, backward runs its hooks on a thread of torch's."""
    return ModuleTracker().is_bw


def _new_gloo_group() -> dist.ProcessGroup:
    prepare_gloo()  # The default group may be the user's, and NCCL alone.
    return dist.new_group(backend="gloo")


def _channel() -> Channel | None:
    return _world.channel if _world else None
