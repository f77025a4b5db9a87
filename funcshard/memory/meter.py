"""Counting the tensors that a pass allocates, and refusing the one that would not fit."""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from torch.utils.module_tracker import ModuleTracker

from funcshard.memory.budget import REFUSED
from funcshard.memory.shapes import outputs_of
from funcshard.memory.speeds import work_of_a_byte
from funcshard.memory.usage import Usage
from funcshard.module.operators import pass_on, storages_in, tensors_in
from funcshard.module.slots import patched_forward
from funcshard.runtime import accounts
from funcshard.runtime.accounts import Account
from funcshard.runtime.interrupts import is_held

_COLUMNS: list[Account] = ["activations", "shards", "gradients", "gathered", "host"]


@dataclass(slots=True)
class _Allocation:
    size: int
    account: Account


@dataclass(slots=True)
class _Call:
    """Of a block. Its numbers are places in the list of events."""

    block: int
    returned: int
    recomputed: int | None = None
    complete: int = 0
    """Where its recomputation has ended, and left only what it saves."""


class Meter(TorchDispatchMode):
    """It works alike on every device, and sees no memory that a kernel takes for itself.

    Args:
        room: The bytes that the pass may allocate, apart from gathered units, whose size is known.
    """

    def __init__(self, device: torch.device, room: float = math.inf) -> None:
        super().__init__()
        self._device, self._room = device, room
        self._granule = 512 if device.type == "cuda" else 1
        self._allocations: dict[int, _Allocation] = {}
        self._events: list[tuple[_Allocation, int]] = []
        self._live = Counter[Account]()
        self._account: Account = "activations"
        self._calls: defaultdict[int, list[_Call]] = defaultdict(list)
        self._ending: list[_Call] = []
        self._costs, self._cost = np.zeros((1, 2)), 0
        self._sizes: list[int] = []
        self.refused = 0
        """What the pass would have held with the tensor that did not fit."""

    @contextmanager
    def following(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Enter this before the blocks are set to be recomputed."""
        numbers = {block: number for number, block in enumerate(blocks)}
        self._costs = np.zeros((1 + len(blocks), 2))
        with patched_forward(blocks, lambda block, run: self._followed(numbers[block], run)):
            yield

    @contextmanager
    def microbatch(self, elements: int) -> Iterator[None]:
        self._sizes.append(elements)
        outer, accounts.meter = accounts.meter, self
        try:
            with self:
                yield
        finally:
            accounts.meter = outer

    def _followed(self, block: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        calls = self._calls[block]

        def run(*args: Any, **kwargs: Any) -> Any:
            if accounts.meter is not self or not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            if not (calls and ModuleTracker().is_bw):
                result = forward(*args, **kwargs)
                calls.append(_Call(block, len(self._events)))
                return result
            # A gradient penalty recomputes a call twice.
            call = next((each for each in reversed(calls) if each.recomputed is None), calls[-1])
            call.recomputed, self._cost = len(self._events), 1 + block
            try:
                return forward(*args, **kwargs)
            finally:  # torch stops it early with an exception, whose frames still hold tensors.
                self._ending.append(call)
                self._cost = 0

        return run

    @contextmanager
    def booking(self, account: Account) -> Iterator[None]:
        self._account = account
        try:
            yield
        finally:
            self._account = "activations"

    def book(self, account: Account, tensor: Tensor) -> None:
        for storage in storages_in(tensor):
            if allocation := self._allocations.get(id(storage)):
                self._live[allocation.account] -= allocation.size
                self._live[account] += allocation.size
                allocation.account = account

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (handled := pass_on(op, types, args, kwargs := kwargs or {})) is not None:
            return handled[0]
        while self._ending:
            self._ending.pop().complete = len(self._events)
        self._costs[self._cost, 1] += 1
        if op.is_view or op.namespace in ("c10d", "profiler"):
            return op(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        devices = [kwargs["device"]] if kwargs.get("device") else [t.device for t in inputs]
        if self._may_refuse() and any(device.type == self._device.type for device in devices):
            outputs = outputs_of(op, args, kwargs)
            self._check(outputs.nbytes if outputs else 0)
        result = op(*args, **kwargs)
        new = storages_in(result) - storages_in(inputs)
        size = sum(self._add(storage) for storage in new if storage.device == self._device)
        if self._account == "activations":
            flops = _flops(op, args, kwargs, result)
            self._costs[self._cost, 0] += flops + 2 * size * work_of_a_byte(self._device)
        return result

    def _may_refuse(self) -> bool:
        """An error in the midst of a transfer would leave the other ranks waiting."""
        if self._account == "activations":
            return self._room < math.inf and not is_held()
        return self._account in ("shards", "gradients")

    def _check(self, size: int) -> None:
        live = self._live
        total = live["activations"] + live["shards"] + live["gradients"] + size
        if total > self._room:
            self.refused, self._room = total, math.inf
            raise torch.OutOfMemoryError(REFUSED)

    def _add(self, storage: torch.UntypedStorage) -> int:
        size = -(-storage.nbytes() // self._granule) * self._granule
        self._allocations[id(storage)] = allocation = _Allocation(size, self._account)
        self._note(allocation, 1)
        weakref.finalize(storage, self._remove, id(storage)).atexit = False
        return size

    def _remove(self, key: int) -> None:
        self._note(self._allocations.pop(key), -1)

    def _note(self, allocation: _Allocation, sign: int) -> None:
        self._live[allocation.account] += sign * allocation.size
        self._events.append((allocation, sign))

    def usage(self) -> Usage:
        """A block that backward never came back to is left out, since it costs nothing."""
        changes = np.zeros((len(self._events) + 1, len(_COLUMNS)), dtype=np.int64)
        for at, (allocation, sign) in enumerate(self._events[: len(changes) - 1], 1):
            changes[at, _COLUMNS.index(allocation.account)] = sign * allocation.size
        timeline = changes.cumsum(axis=0)[:, :3]
        activations = timeline[:, 0]

        everything = (call for calls in self._calls.values() for call in calls)
        calls = [(c, c.recomputed) for c in everything if c.recomputed is not None]
        bounds = sorted({0, len(timeline), *(at for c, end in calls for at in (c.returned, end))})
        parts = (timeline[start:stop] for start, stop in pairwise(bounds))
        # Which moment is the worst depends on the size of the batch.
        points = [part[each.argmax()] for part in parts for each in (part[:, 0], part.sum(axis=1))]
        point_at = {bound: 2 * number for number, bound in enumerate(bounds)}
        spans = [
            [
                c.block,
                max(int(activations[c.complete] - activations[end]), 0),
                point_at[c.returned],
                point_at[end],
            ]
            for c, end in calls
        ]
        sizes = self._sizes or [1]
        costs = self._costs / [sum(sizes), len(sizes)]
        return Usage(np.array(points).tolist(), spans, costs.tolist(), max(sizes))


def _flops(op: Any, args: tuple, kwargs: dict, result: Any) -> float:
    """An estimate, which must not fail a step, though torch's formulas refuse some valid shapes."""
    with suppress(Exception):
        # torch 2.11 has no formula for grouped keys, and 2.13 still has none for the CPU's kernel.
        if op.name().startswith("aten::_scaled_dot_product"):
            is_backward = "backward" in op.name()
            query, key = args[is_backward : is_backward + 2]
            return (10 if is_backward else 4) * query.numel() * key.shape[-2]
        if count := flop_registry.get(op.overloadpacket):
            return count(*args, **kwargs, out_val=result)
    return 0
