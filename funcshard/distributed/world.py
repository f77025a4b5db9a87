"""The ranks of this job, and the calls that all of them make together."""

import atexit
import os
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.module_tracker import ModuleTracker

from funcshard.distributed.coordinator import Coordinator, missed_signal
from funcshard.distributed.job.channel import Call, Channel, Partition
from funcshard.distributed.job.environment import bound_gpu as bound_gpu
from funcshard.distributed.job.environment import local_gpu as local_gpu
from funcshard.distributed.job.environment import rank, world_size
from funcshard.distributed.job.groups import (
    count_sends_and_receives,
    is_nccl,
    prepare_to_close,
    watch_for_closing,
)
from funcshard.distributed.job.join import join
from funcshard.distributed.job.network import prepare_gloo, share_a_loopback
from funcshard.distributed.job.pretend import Echo, pretend_ranks
from funcshard.distributed.job.watchdog import Watchdog, is_destroying_a_group
from funcshard.distributed.reads import Reads
from funcshard.runtime.device import has_passed, on_a_stream_of_its_own
from funcshard.runtime.interrupts import deliver, follow, guarded, held, in_call, is_pending
from funcshard.runtime.tracebacks import filtered

T = TypeVar("T")

TIMEOUT = 600.0
_LONGEST_WAIT = 2e6  # In seconds. As milliseconds it still fits 32 bits.
_NCCL_MARGIN = 60.0  # NCCL's own timeout kills the process and names no rank, so it comes later.
READ = "a read of a sharded weight"
_ATTENTION, _POLL = 1.0, 0.002  # After one read, the next is looked for this long and this often.
_HANDLERS = "the end of a call that a signal came in"


def _token(call: str) -> int:
    return zlib.crc32(call.encode())


_READ, _SERVING = _token(READ), _token("serving")


class World:
    """All ranks, with a side channel among them. Get it from `connect()`."""

    def __init__(self, timeout: float, connect: Callable[..., Channel] = Channel) -> None:
        self.rank, self.size = rank(), world_size()
        self.timeout = timeout
        self.default_group = dist.group.WORLD
        self.channel = connect(dist.new_group(backend="gloo"), timeout) if self.size > 1 else None
        self.is_rehearsal = self.channel is not None and not self.channel.is_real
        self.traffic = Counter[str]()
        """The bytes `"sent"` so far, how many went `"between hosts"`, and the `"barriers"`."""
        self.reads = Reads()
        self.on_host: Any = None
        """All ranks as a group on the CPU, once there is a state."""
        self._groups: dict[tuple[Partition, str, str], dist.ProcessGroup] = {}
        self._gloo_group: dist.ProcessGroup | None = None
        self._calls = 0
        self._coordinator: Coordinator | None = None
        self._turn, self._thread = threading.RLock(), 0
        if self.channel is not None and self.channel.is_real:
            self.watchdog = Watchdog(self.channel, self._between_calls)

    @property
    def rounds(self) -> int:
        return self.channel.rounds if self.channel else 0

    @property
    def coordinator(self) -> Coordinator:
        assert self._coordinator is not None, "communication happens inside `collective_call`"
        return self._coordinator

    @property
    def is_in_call(self) -> bool:
        """Whether this thread is in a collective call, or runs the backward of one."""
        if self._coordinator is None or self._thread == get_ident():
            return self._coordinator is not None
        is_read = self.channel and self.channel.call and self.channel.call.name == READ
        return not is_read and is_in_backward()

    def read(self, request: int, timeout: float) -> dict[str, torch.Tensor]:
        """A chunk of sharded leaves, in full. The other ranks may be in any call, or come later."""
        if (leaves := self.reads.cached(request)) is not None:
            return leaves
        with nullcontext() if self.is_in_call else self._reading(timeout):
            self.reads.wanted = request
            try:
                self.coordinator.request([("read", request)])
            finally:
                self.reads.wanted = None
            leaves = self.reads.cached(request)
        assert leaves is not None
        return leaves

    @contextmanager
    def _reading(self, timeout: float) -> Iterator[None]:
        assert self.channel is not None
        with guarded(), self.turn(timeout):
            self.channel.detector.ask_for_help(self._calls)
            with self.collective_call(READ, timeout), self._routing_reads(by_host=False):
                yield
                self.coordinator.exchange()

    @contextmanager
    def _routing_reads(self, by_host: bool) -> Iterator[None]:
        mine = [by_host or not dist.is_initialized(), self.reads.writes]
        by_hosts, writes = zip(*self.coordinator.exchange(mine), strict=True)
        if len(set(writes)) > 1:
            raise RuntimeError(
                "One rank reads a sharded weight that another has edited already, so it would get "
                "a part of that edit. Call fs.barrier() on all ranks between the read and the edit."
            )
        self.reads.through = self.on_host if any(by_hosts) else None
        try:
            yield
        finally:
            self.reads.through = None

    def _serve_reads(self, timeout: float, by_host: bool = False) -> None:
        with self._leading(Call(READ, timeout)) as coordinator:
            with self._routing_reads(by_host):
                coordinator.exchange()
            coordinator.exchange(False)

    def _between_calls(self) -> None:
        """The watchdog's thread calls this."""
        # NCCL waits to close a group until no graph uses it, and torch tells nobody of a subgroup.
        if is_destroying_a_group() and self._turn.acquire(blocking=False):
            try:
                prepare_to_close()
            finally:
                self._turn.release()
        self._serve_in_the_background()

    def _serve_in_the_background(self) -> None:
        """It comes to a meeting only if a reader waits there."""
        channel, last = self.channel, time.monotonic() - _ATTENTION
        while channel and self.reads.shared and self._turn.acquire(blocking=False):
            try:
                is_settled = self.reads.settled is None or has_passed(self.reads.settled)
                if is_settled and channel.detector.is_asked_for_help(self._calls):
                    message: list[Any] = [_SERVING, self._calls, None, []]
                    if any(m[0] == _READ for m in channel.meet(message, self.timeout, bool) or ()):
                        with on_a_stream_of_its_own(self.reads.settled):
                            self._serve_reads(self.timeout, by_host=True)
                    last = time.monotonic()
            finally:
                self._turn.release()
            if time.monotonic() - last >= _ATTENTION:
                return
            time.sleep(_POLL)

    @contextmanager
    def collective_call(
        self, name: str, timeout: float | None = None, opening: Callable[[], Any] | None = None
    ) -> Iterator[Coordinator]:
        """A block that all ranks run. It ends on all, or raises on all.

        What `opening` returns or raises travels in the round that begins the call. The block finds
        all ranks' values in `coordinator.openings`, and only runs if all have one.
        """
        if self.is_in_call:
            with self.coordinator.within(name):
                if opening is not None:
                    self.coordinator.openings = self.coordinator.exchange(opening())
                yield self.coordinator
            return
        call = Call(name, min(timeout or self.timeout, _LONGEST_WAIT))
        with guarded(), self.turn(call.timeout):
            mine, openings = self._meet(call, opening)
            with self._leading(call) as coordinator:
                if isinstance(mine, BaseException):
                    raise mine
                if opening is not None:  # Without them, this round says what has gone wrong.
                    coordinator.openings = openings or coordinator.exchange(mine)
                yield coordinator
                self._note_settled()
                signalled = any(coordinator.exchange(is_pending()))
            if signalled and self.channel is not None and name != READ:
                self._handle_signals(Call(_HANDLERS, call.timeout))
            deliver()

    def _note_settled(self) -> None:
        if self.on_host is not None and self.reads.shared and torch.cuda.is_initialized():
            self.reads.settled = torch.cuda.current_stream().record_event()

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
        coordinator = Coordinator(self.channel, self.reads, self._calls + 1, *call)
        self._coordinator, self._thread = coordinator, get_ident()
        with in_call(), self._watched(call):
            try:
                yield coordinator
            except BaseException as error:
                coordinator.fail(error)
                raise
            finally:
                self._coordinator, self._calls = None, coordinator.serial

    def _meet(
        self, call: Call, opening: Callable[[], Any] | None = None
    ) -> tuple[Any, list[Any] | None]:
        """Wait for the other ranks. A signal ends this wait, since its handler may have kept one
        of them from coming, and so may that rank's call be one that the handler has made.

        Returns this rank's opening or its error, and all ranks' if they are in the same call.
        """
        channel, followed_at = self.channel, None
        while True:
            deliver()
            try:
                mine = opening() if opening else None
            except Exception as error:
                mine = error
            if channel is None:
                return mine, [mine]
            with held() as hold:
                if (messages := self._meet_and_serve(call, mine, hold.is_in_the_way)) is None:
                    continue
                tokens, serials, openings, released = zip(*messages, strict=True)
                self.reads.drop(released)
                if len(set(tokens)) == 1 or call.name == READ:
                    return mine, list(openings) if set(serials) == {self._calls} else None
                on_main_thread = threading.current_thread() is threading.main_thread()
                may_follow = on_main_thread and followed_at != self._calls
                with self._watched(call):
                    missed = missed_signal(channel, call.timeout, may_follow)
            if not missed.by_any:
                return mine, None  # The first round says how the calls differ.
            if missed.by_this:
                followed_at = self._calls
                follow(missed.number, now=True)

    def _meet_and_serve(self, call: Call, mine: Any, leaving: Callable[[], bool]) -> list | None:
        """Each rank's message, once no other rank has come to read. `None` if it is `leaving()`."""
        assert self.channel is not None
        token = _token(call.name)
        while True:
            told = [None, None] if isinstance(mine, Exception) else [self._calls, mine]
            with self._watched(call):
                message = [token, *told, list(self.reads.released)]
                messages = self.channel.meet(message, call.timeout, leaving)
            tokens = {each[0] for each in messages or ()}
            if token == _READ or tokens.isdisjoint({_READ, _SERVING}):
                return messages
            if _READ in tokens:
                self._serve_reads(call.timeout)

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

    def transfer(self, call: Callable[..., T], *args: Any) -> T:
        """Name the rank at fault if `call` fails to start or end a transfer, as gloo does not."""
        channel, started = self.channel, time.monotonic()
        assert channel is not None
        channel.waits_for = "transfer"
        try:
            with held():
                return call(*args)
        except RuntimeError as error:
            timeout = self.coordinator.timeout
            stalled_for = timeout if time.monotonic() - started >= timeout else None
            raise channel.give_up(channel.ended(), stalled_for) from error
        finally:
            channel.waits_for = None

    def count_transfer(self, count: int = 1) -> None:
        if self.channel is not None:
            self.channel.transfers += count

    def own_group(self, partition: Partition, backend: str, purpose: str = "") -> dist.ProcessGroup:
        """This rank's, which the user's code cannot reach. All ranks must ask for it together."""
        assert self.channel is not None
        if len(partition) == 1 and backend == "gloo" and not purpose:
            return self.channel.group
        if (key := (partition, backend, purpose)) not in self._groups:
            # Each state has its own timeout, which the watchdog applies to NCCL.
            longest = max(self.timeout, self.coordinator.timeout)
            wait = timedelta(seconds=_LONGEST_WAIT if is_nccl(backend) else longest)
            group, _ = dist.new_subgroups_by_enumeration(list(map(list, partition)), wait, backend)
            self._groups[key] = group
            self.channel.groups.add(group)
        return self._groups[key]

    def group_for(self, device: torch.device) -> dist.ProcessGroup:
        """A process group of all ranks that can move tensors on `device`."""
        assert self.default_group is not None
        if f"{device.type}:" in dist.get_backend_config():
            return self.default_group
        if self._gloo_group is None:
            self._gloo_group = dist.new_group(backend="gloo")
        return self._gloo_group


_world: World | None = None


def connect(timeout: float = TIMEOUT, gpu: torch.device | None = None) -> World:
    """Use the process group that exists, or join the launcher's. One process needs none."""
    global _world
    if world_size() > 1 and not dist.is_initialized():
        join(max(min(timeout, _LONGEST_WAIT), TIMEOUT) + _NCCL_MARGIN, _channel, gpu)
    if _world is None or _world.default_group is not dist.group.WORLD:
        if (default := dist.group.WORLD) is not None and default.size() > 1:
            prepare_gloo(share_a_loopback(default))  # It may be the user's, and NCCL alone.
        _world = World(max(min(timeout, _LONGEST_WAIT), TIMEOUT))
        if _world.size > 1:
            watch_for_closing()
            count_sends_and_receives("cuda")
            atexit.register(_serve_at_exit, _world, os.getpid())
    return _world


def connect_to_nobody(size: int, ranks_per_host: int) -> None:
    """Make this process rank 0 of `size`, of which the others are pretended."""
    global _world
    pretend_ranks(size)
    _world = World(TIMEOUT, partial(Echo, ranks_per_host=ranks_per_host))


def check_not_rehearsing(action: str) -> None:
    if _world is not None and _world.is_rehearsal:
        raise RuntimeError(
            f"A rehearsal cannot {action}: its other ranks are pretended, so its weights are not "
            "real, and they could replace ones that are. Leave that call out under fs.rehearse."
        )


def wait_for_others(where: str = "the end of its function") -> None:
    """End this rank's work. A rank that still calls funcshard gets an error, and does not wait."""
    world = _world
    while world is not None and world.channel is not None and not world.channel.lost:
        try:
            with world.collective_call(where, _LONGEST_WAIT):
                return
        except Exception:  # The rank that is at fault reports it.
            continue


@filtered
def barrier() -> None:
    """Wait for all ranks, and meanwhile serve one that runs or saves a sharded model alone.

    In `torch.distributed.barrier` a rank serves it too, but more slowly, through host memory.
    """
    with connect().collective_call("fs.barrier"):
        pass


def _serve_at_exit(world: World, pid: int) -> None:
    """Rank 0 may still be saving the model."""
    crashed = hasattr(sys, "last_value")  # Python sets this when an exception ends the program.
    if world is _world and world.reads.shared and os.getpid() == pid and not crashed:
        wait_for_others("the end of its program")
    world.reads.shared.clear()


def is_in_backward() -> bool:
    """On a GPU, backward runs its hooks on a thread of torch's."""
    return ModuleTracker().is_bw


def _channel() -> Channel | None:
    return _world.channel if _world else None
