"""The ranks of this job, and the calls that all of them make together."""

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
from funcshard.distributed.job.environment import local_gpu as local_gpu
from funcshard.distributed.job.environment import rank, world_size
from funcshard.distributed.job.join import join
from funcshard.distributed.job.network import prepare_gloo
from funcshard.distributed.job.pretend import Echo, pretend_ranks
from funcshard.distributed.job.watchdog import Watchdog
from funcshard.runtime.interrupts import deliver, follow, guarded, held, in_call, is_pending

T = TypeVar("T")

TIMEOUT = 600.0
_LONGEST_WAIT = 2e6  # In seconds. As milliseconds it still fits 32 bits.
_NCCL_MARGIN = 60.0  # NCCL's own timeout kills the process and names no rank, so it comes later.
_HANDLERS = "the end of a call that a signal came in"


class World:
    """All ranks, with a side channel among them. Get it from `connect()`."""

    def __init__(self, timeout: float, connect: Callable[..., Channel] = Channel) -> None:
        self.rank, self.size = rank(), world_size()
        self.timeout = timeout
        self.default_group = dist.group.WORLD
        self.channel = connect(_new_gloo_group(), timeout) if self.size > 1 else None
        self.is_rehearsal = self.channel is not None and not self.channel.is_real
        self.traffic = Counter[str]()
        """The bytes `"sent"` so far, how many went `"between hosts"`, and the `"barriers"`."""
        self._groups: dict[tuple[Partition, str], dist.ProcessGroup] = {}
        self._gloo_group: dist.ProcessGroup | None = None
        self._calls = 0
        self._coordinator: Coordinator | None = None
        self._turn, self._thread = threading.RLock(), 0
        if self.channel is not None and self.channel.is_real:
            self.watchdog = Watchdog(self.channel)

    @property
    def rounds(self) -> int:
        return self.channel.rounds if self.channel else 0

    @property
    def coordinator(self) -> Coordinator:
        assert self._coordinator is not None, "communication happens inside `collective_call`"
        return self._coordinator

    @contextmanager
    def collective_call(
        self, name: str, timeout: float | None = None, opening: Callable[[], Any] | None = None
    ) -> Iterator[Coordinator]:
        """A block that all ranks run. It ends on all, or raises on all.

        What `opening` returns or raises travels in the round that begins the call. The block finds
        all ranks' values in `coordinator.openings`, and only runs if all have one.
        """
        if self._coordinator is not None and (self._thread == get_ident() or _in_backward()):
            with self._coordinator.within(name):
                if opening is not None:
                    self._coordinator.openings = self._coordinator.exchange(opening())
                yield self._coordinator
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

    def _meet(
        self, call: Call, opening: Callable[[], Any] | None = None
    ) -> tuple[Any, list[Any] | None]:
        """Wait for the other ranks. A signal ends this wait, since its handler may have kept one
        of them from coming, and so may that rank's call be one that the handler has made.

        Returns this rank's opening or its error, and all ranks' if they are in the same call.
        """
        channel, token, followed_at = self.channel, zlib.crc32(call.name.encode()), None
        while True:
            deliver()
            try:
                mine = opening() if opening else None
            except Exception as error:
                mine = error
            if channel is None:
                return mine, [mine]
            message = (
                [token, None, None] if isinstance(mine, Exception) else [token, self._calls, mine]
            )
            with held() as hold, self._watched(call):
                messages = channel.meet(message, call.timeout, leaving=hold.is_in_the_way)
                if messages is None:
                    continue
                tokens, serials, openings = zip(*messages, strict=True)
                if len(set(tokens)) == 1:
                    return mine, list(openings) if set(serials) == {self._calls} else None
                on_main_thread = threading.current_thread() is threading.main_thread()
                may_follow = on_main_thread and followed_at != self._calls
                missed = missed_signal(channel, call.timeout, may_follow)
            if not missed.by_any:
                return mine, None  # The first round says how the calls differ.
            if missed.by_this:
                followed_at = self._calls
                follow(missed.number, now=True)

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

    def count_transfer(self) -> None:
        if self.channel is not None:
            self.channel.transfers += 1

    def own_group(self, partition: Partition, backend: str) -> dist.ProcessGroup:
        """This rank's, which the user's code cannot reach. All ranks must ask for it together."""
        assert self.channel is not None
        if len(partition) == 1 and backend == "gloo":
            return self.channel.group
        if (partition, backend) not in self._groups:
            # Each state has its own timeout, which the watchdog applies to NCCL.
            longest = max(self.timeout, self.coordinator.timeout)
            wait = timedelta(seconds=_LONGEST_WAIT if backend == "nccl" else longest)
            group, _ = dist.new_subgroups_by_enumeration(list(map(list, partition)), wait, backend)
            self._groups[partition, backend] = group
            self.channel.groups.add(group)
        return self._groups[partition, backend]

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


def _in_backward() -> bool:
    """On a GPU, backward runs its hooks on a thread of torch's."""
    return ModuleTracker().is_bw


def _new_gloo_group() -> dist.ProcessGroup:
    prepare_gloo()  # The default group may be the user's, and NCCL alone.
    return dist.new_group(backend="gloo")


def _channel() -> Channel | None:
    return _world.channel if _world else None
