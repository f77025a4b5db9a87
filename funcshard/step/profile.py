"""`fs.profile`: what one warm step costs this rank."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import optree
import torch

from funcshard.data.batch import Microbatches
from funcshard.display.report import Displayed, Report, Row, Table
from funcshard.display.tables import format_bytes, format_ranks
from funcshard.runtime import device as devices
from funcshard.runtime import stages
from funcshard.runtime.tracebacks import filtered
from funcshard.state import live
from funcshard.state.cost import bytes_between_steps
from funcshard.state.state import State, storage_of
from funcshard.state.storage import Storage

_BLUE = "#3b8edb"


@dataclass(frozen=True, kw_only=True)
class Profile(Displayed):
    """One rank's cost of one step."""

    world_size: int
    rehearsed: bool
    """If so, the times leave out all waiting for other ranks."""
    rounds: int
    """How often the ranks met on the CPU."""
    collectives: int
    """Calls into `torch.distributed`, the loss function's among them, but not those of rounds."""
    barriers: int
    """Those of the peer transport, which take the place of its collectives."""
    host_reads: int
    """How often the host waited for this step's work on the device, or would have on a GPU."""
    bytes_sent: int
    """By funcshard, to other ranks."""
    bytes_between_hosts: int
    """How many of those left the host, as the mean over its ranks."""
    peak_memory: int
    """The bytes of the states, and the most that the step allocated on top, on their device."""
    seconds: dict[str, float]
    """The time of each stage on the device."""
    host_seconds: dict[str, float]
    """The time that the host took to queue each."""

    def _report(self) -> Report:
        total = sum(self.seconds.values())
        facts = [format_ranks(self.world_size), *["rehearsed"] * self.rehearsed]
        counts = {"rounds": self.rounds, "collectives": self.collectives}
        counts |= {"barriers": self.barriers} if self.barriers else {}
        counts |= {"host reads": self.host_reads}
        sizes = {"sent": self.bytes_sent, "sent between hosts": self.bytes_between_hosts}
        sizes |= {"peak memory": self.peak_memory}
        costs = [Row([name, f"{count:,}"]) for name, count in counts.items()]
        costs += [Row([name, format_bytes(size)]) for name, size in sizes.items()]
        times = [
            Row([stage, _ms(time), _ms(self.host_seconds[stage])], bar=[(_BLUE, time / total)])
            for stage, time in self.seconds.items()
        ]
        times.append(Row(["total", _ms(total), _ms(sum(self.host_seconds.values()))]))
        tables = [
            Table(["per step", "this rank"], costs),
            Table(["stage", "device", "host"], times),
        ]
        notes = ["The other ranks were pretended, so no time went to them."] * self.rehearsed
        return Report("Profile", facts, tables, notes)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


@filtered
def profile(
    step: Callable[..., Any], state: State, batch: Any, /, *args: Any, **kwargs: Any
) -> Profile:
    """Measure `step(state, batch, ...)`, and leave `state` as it was. All ranks must call this.

    It steps a clone three times: to warm up, to take the time, and to count. So the device needs
    room for a second copy of what is trainable, which the report leaves out.

    >>> import torch, funcshard as fs
    >>> state, step = fs.init(torch.nn.Linear(2, 1)), fs.train_step(lambda m, x: m(x).mean())
    >>> report = fs.profile(step, state, torch.ones(4, 2))
    >>> report.host_reads, state.step
    (0, 0)
    """
    from funcshard.step.observer import Observer  # It imports modules that nothing else needs.

    if not callable(step):
        raise TypeError(f"fs.profile takes the step first, not a {type(step).__name__}.")
    storage = storage_of(state)
    world, device = storage.shard_group.world, storage.shard_group.device
    if isinstance(batch, Microbatches):  # A generator would last for only one of the steps.
        batch = Microbatches(list(batch))
    clone = state.clone()

    def run() -> None:
        nonlocal clone
        with live.unfollowed(storage), _spared(storage):
            result = step(clone, batch, *args, **kwargs)
        returned = result[0] if isinstance(result, tuple) and result else result
        clone = returned if isinstance(returned, State) else clone.latest()

    if device.type == "cuda":  # Garbage that was freed during the step would lower its peak.
        gc.collect()
    for _ in range(3 if storage.config.budget else 1):  # Until the plan has settled.
        run()
    with _timed(device) as (seconds, host_seconds), devices.peak_memory(device) as allocated:
        run()
    observer = Observer(device, world.channel)
    rounds, traffic = world.rounds, world.traffic.copy()

    with observer.watching():
        run()
    traffic = world.traffic - traffic
    return Profile(
        world_size=world.size,
        rehearsed=world.is_rehearsal,
        rounds=world.rounds - rounds,
        collectives=observer.collectives,
        barriers=traffic["barriers"],
        host_reads=observer.host_reads,
        bytes_sent=traffic["sent"],
        bytes_between_hosts=traffic["between hosts"],
        peak_memory=sum(
            map(bytes_between_steps, {storage_of(clone), *_storages_in((args, kwargs))})
        )
        + (allocated[0] if allocated else observer.peak),
        seconds=dict(seconds),
        host_seconds=dict(host_seconds),
    )


@contextmanager
def _spared(storage: Storage) -> Iterator[None]:
    """A budget plans for the clone as if the state were not there."""
    if storage.config.budget and storage.shard_group.device.type != "cpu":
        parts = zip(storage.footprint.parts, storage.placement.homes, strict=True)
        shared = sum(part.weights(home) for part, home in parts if not part.trains)
        storage.model.spare = bytes_between_steps(storage) - shared
    try:
        yield
    finally:
        storage.model.spare = 0


def _storages_in(tree: Any) -> list[Storage]:
    leaves = optree.tree_leaves(tree, lambda node: isinstance(node, State))
    return [storage_of(leaf) for leaf in leaves if isinstance(leaf, State)]


@contextmanager
def _timed(device: torch.device) -> Iterator[tuple[dict[str, float], dict[str, float]]]:
    """What it yields has the device's and the host's seconds in each stage, after the block."""
    marks: list[tuple[str, float, Any]] = []
    seconds: dict[str, float] = {}
    host_seconds: dict[str, float] = {}

    def mark(stage: str) -> None:
        marks.append((stage, time.perf_counter(), devices.timestamp(device)))

    devices.synchronize(device)
    stages.listeners.append(mark)
    try:
        mark("start")
        yield seconds, host_seconds
        mark("")
    finally:
        stages.listeners.remove(mark)
    devices.synchronize(device)
    for (stage, began, first), (_, ended, last) in pairwise(marks):
        host_seconds[stage] = host_seconds.get(stage, 0) + ended - began
        on_device = first.elapsed_time(last) / 1e3 if first else ended - began
        seconds[stage] = seconds.get(stage, 0) + on_device
