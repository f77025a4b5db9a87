"""A modelled GPU: each stream has a clock, which operators and collectives advance by their cost.

The real trainers run on a shrunken model, with their real order of launches, events and waits.
Costs are scaled up to the model's true size. The host is taken to be always ahead.
"""

import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import optree
import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from funcshard import ops
from funcshard.module.operators import pass_on
from funcshard.runtime import device

FLOPS, MEMORY = 400e12, 3e12
LATENCY, WITHIN_HOST, BETWEEN_HOSTS, RANKS_PER_HOST = 20e-6, 350e9, 40e9, 8


@dataclass
class Event:
    time: float = 0.0

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Stream:
    def __init__(self, priority: int = 0) -> None:
        self.time = 0.0

    def record_event(self) -> Event:
        return Event(self.time)

    def wait_event(self, event: "Event | Stream") -> None:
        self.time = max(self.time, event.time)

    wait_stream = wait_event


class Timeline(device.Streams, TorchDispatchMode):
    """Bytes count `scale` times, and arithmetic another `tokens` times."""

    are_concurrent = True

    def __init__(self, scale: int, tokens: float) -> None:
        TorchDispatchMode.__init__(self)
        self.main = self._current = Stream()
        self.has_links = True
        """Without them, a collective takes no time."""
        self._scale, self._tokens, self._side, self._in_kernel = scale, tokens, Stream(), False
        self._free_at: dict[object, float] = defaultdict(float)

    @contextmanager
    def running(self) -> Iterator[None]:
        """FSDP2 asks `torch.cpu` for its streams, and funcshard asks `streams_of`."""
        timeline = self

        class Recorded(Event):
            def record(self) -> None:
                self.time = timeline.current().time

        cpu = {"Stream": Stream, "Event": Recorded, "stream": self._on}
        reduce, update = (
            importlib.import_module(f"funcshard.ops.{n}") for n in ("reduce", "update")
        )
        with ExitStack() as stack:
            enter = stack.enter_context
            enter(mock.patch.multiple(torch.cpu, current_stream=lambda *_: self.current(), **cpu))
            enter(mock.patch.object(device, "streams_of", lambda _: self))
            for owner, name in [(reduce, "twin"), (ops, "average"), (update, "twin")]:
                kernel = self._as_one_kernel(getattr(owner, name))
                enter(mock.patch.object(owner, name, kernel))
            for name in filter(vars(ProcessGroup).__contains__, COLLECTIVES):
                enter(mock.patch.object(ProcessGroup, name, self._collective(name)))
            enter(self)
            yield

    @contextmanager
    def _on(self, stream: Stream) -> Iterator[None]:
        outer, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = outer

    def beside(self) -> Any:
        self._side.wait_stream(self._current)
        return self._on(self._side)

    def current(self) -> Stream:
        return self._current

    def record(self) -> Any:
        return self._current.record_event()

    def wait(self, event: Any) -> None:
        self._current.wait_event(event)

    def join(self) -> None:
        self._current.wait_stream(self._side)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (handled := pass_on(op, types, args, kwargs or {})) is not None:
            return handled[0]
        result = op(*args, **kwargs or {})
        if self._in_kernel or op.is_view or any(w in op.name() for w in ("empty", "_unsafe_view")):
            return result
        if formula := flop_registry.get(op.overloadpacket):
            flops = formula(*args, **kwargs or {}, out_val=result)
            self._current.time += flops * self._scale * self._tokens / FLOPS
        else:
            self._move((args, kwargs, result))
        return result

    def _move(self, tree: Any) -> None:
        tensors = {id(t): t for t in optree.tree_leaves(tree) if isinstance(t, Tensor)}
        self._current.time += sum(t.nbytes for t in tensors.values()) * self._scale / MEMORY

    def _as_one_kernel(self, twin: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            outer, self._in_kernel = self._in_kernel, True
            try:
                return twin(*args)
            finally:
                self._in_kernel = outer
                if not outer:
                    self._move(args)

        return kernel

    def _collective(self, name: str) -> Callable[..., Any]:
        real, timeline = getattr(ProcessGroup, name), self

        class Work(Event):
            def wait(self) -> None:
                timeline.wait(self)

        def start(group: ProcessGroup, *args: Any) -> Work:
            self._in_kernel = True
            real(group, *args)
            self._in_kernel = False
            sides = map(optree.tree_leaves, args[:2])
            size = max(sum(t.nbytes for t in side if isinstance(t, Tensor)) for side in sides)
            seconds = self._on_links(
                group, size * self._scale, is_ring=not name.startswith(("allto", "all_to"))
            )
            began = max(self._current.time, *(self._free_at[each] for each in (group, *seconds)))
            ends = began + (LATENCY + max(seconds.values()) if self.has_links else 0)
            self._free_at |= dict.fromkeys((group, *seconds), ends)
            return Work(ends)

        return start

    @staticmethod
    def _on_links(group: ProcessGroup, size: int, is_ring: bool) -> dict[str, float]:
        """How long each link is busy. NCCL's rings use all of a host's network cards."""
        ranks = get_process_group_ranks(group)
        count, near = len(ranks), sum(rank < RANKS_PER_HOST for rank in ranks)
        within, between = size * (near - 1) / count, size * (count - near) / count
        if is_ring and near < count:
            between = size * (count - 1) / count / near
            within = between * (near - 1)
        seconds = {"within": within / WITHIN_HOST, "between": between / BETWEEN_HOSTS}
        return {link: time for link, time in seconds.items() if time}


COLLECTIVES = (
    "_allgather_base",
    "all_gather_single",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "allgather_into_tensor_coalesced",
    "alltoall_base",
    "all_to_all_single",
    "broadcast",
)
