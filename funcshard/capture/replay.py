"""Recording a step's stages as graphs, and what the host still does around them.

A training step is two graphs. Between them the host learns whether the step before was skipped,
works out the rates, and agrees with the other ranks, while the device runs the first.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from funcshard import ops
from funcshard.capture import static
from funcshard.capture.cpu import CpuGraph
from funcshard.capture.cuda import CudaGraph
from funcshard.capture.graph import Graph, Key
from funcshard.distributed.job.groups import is_nccl
from funcshard.ops import backend, foreach
from funcshard.runtime import stages
from funcshard.runtime.device import as_array, upload
from funcshard.runtime.interrupts import held
from funcshard.runtime.messages import digest
from funcshard.state.storage import Storage
from funcshard.step.agreement import check_ranks_agree
from funcshard.step.inputs import Inputs
from funcshard.step.optimizers import GroupOptimizer
from funcshard.step.totals import Totals, check_reaches_leaves
from funcshard.step.update import Rates, Reduced, commit, table_of, update_groups, wait_for_rates


class _Piece:
    """A graph, with the bookkeeping of the transfers in it."""

    def __init__(self, storage: Storage) -> None:
        device = storage.shard_group.device
        self.graph: Graph = (CudaGraph if device.type == "cuda" else CpuGraph)(device)
        self._traffic = Counter[str]()

    @contextmanager
    def recording(self, storage: Storage, seeds: int = 0) -> Iterator[None]:
        world = storage.shard_group.world
        before = world.traffic.copy()
        with self.graph.recording(seeds):
            yield
        self._traffic = world.traffic - before

    def replay(self, storage: Storage, rekey: Callable[[Key], Key] = tuple) -> None:
        group, world = storage.shard_group, storage.shard_group.world
        traffic = world.traffic + self._traffic
        with held():
            world.count_transfer()  # Unequal counts reveal a rank that failed before its replay.
            self.graph.replay(rekey)
        world.traffic = traffic
        if is_nccl(group.backend):
            world.watchdog.expect(group.streams.record(), storage.coordinator.timeout)


class Replay:
    """The graph of forward, any backward, and the totals. It holds no reference to its storage."""

    _fitted = True
    note = ""
    """A warning for the user, if there is one."""

    def __init__(self, inputs: Inputs, compute: Callable[[], Totals]) -> None:
        storage, self._piece = inputs.storage, _Piece(inputs.storage)
        self.graph = self._piece.graph
        with self._piece.recording(storage, seeds=len(list(inputs.split.parts)) + 1):
            storage.transport.restart()
            self._totals = compute()

    @property
    def is_current(self) -> bool:
        """False once it has to be recorded again."""
        return self._fitted and not self.graph.is_freed

    def run(self, storage: Storage, rekey: Callable[[Key], Key]) -> None:
        stages.begin("replay")
        self._piece.replay(storage, rekey)

    def totals(self, storage: Storage) -> Totals:
        """Start to copy the totals to the host, where the next replay cannot overwrite them."""
        return self._totals.downloaded(storage)


class TrainReplay(Replay):
    def __init__(
        self, inputs: Inputs, reduce: Callable[[Inputs], Reduced], optimizer: GroupOptimizer
    ) -> None:
        found: list[Reduced] = []

        def compute() -> Totals:
            found.append(reduce(inputs))
            return found[0].totals

        super().__init__(inputs, compute)
        storage, [reduced], self._optimizer = inputs.storage, found, optimizer
        shards = {group: self.graph.lend(s) for group, s in reduced.gradients.shards.items()}
        self.reduced = reduced._replace(gradients=reduced.gradients._replace(shards=shards))
        self._update = self._record_update(storage)

    def _record_update(self, storage: Storage) -> _Piece | None:
        """`None` if the update has to run eagerly."""
        weights = storage.groups[0].weights.mine
        if storage.offload or not (weights.is_cpu or backend.uses_triton(weights)):
            return None  # The host runs it, or torch's fused AdamW takes its numbers from there.
        if eager := [rule.name for rule in storage.rules if rule._eager]:
            self.note = f"The update runs eagerly, after the captured backward, as {eager[0]} must."
            return None
        totals, piece = self.reduced.totals, _Piece(storage)
        table = table_of(storage, totals.usage, wait_for_rates(storage))
        self._settings = ops.Settings.of(table, storage.shard_group.device)
        self._labels = self._settings.labels.astype(np.int64)
        self._firsts = np.unique(self._labels, return_index=True, return_inverse=True)
        self._joins_leaves = any(g.key.rule and g.key.rule.elementwise for g in storage.groups)
        for flag in totals.scalars[:2]:  # A CPU's kernels run as they are recorded.
            flag.fill_(False)
        with piece.recording(storage), torch.no_grad():
            errors = self._apply(storage, self._settings)
            storage.full_weights.wait()
        if errors:
            self.note = f"The update runs eagerly, after the captured backward. {errors[0]}"
        # NCCL wants a collective to be replayed on all ranks, or on none.
        return None if any(storage.coordinator.exchange(bool(errors))) else piece

    def _apply(self, storage: Storage, settings: ops.Settings) -> list[Exception]:
        gradients, totals, (buffers, _), schedule, _ = self.reduced
        if buffers is not storage.buffers:
            foreach.copy_((storage.buffers[name], new) for name, new in buffers.items())
        shards = dict(gradients.shards)
        return update_groups(storage, self._optimizer, shards, totals, settings, schedule)

    def step(self, storage: Storage, clip_norm: float | None) -> tuple[Totals, Rates]:
        self.run(storage, lambda key: (storage.seed, storage.step, *key[2:]))
        stages.begin("meet")
        rates, coordinator = wait_for_rates(storage), storage.coordinator
        settings = rates.settings(clip_norm)
        check_ranks_agree(coordinator, settings, coordinator.exchange(digest(settings)))
        totals = self.totals(storage)
        check_reaches_leaves(storage, totals)

        def apply(table: Tensor) -> list[Exception]:
            storage.full_weights.order_by(self.reduced.schedule)
            self._fitted = self._update is None or self._fits(table)
            if self._update is None or not self._fitted:
                return self._apply(storage, ops.Settings.of(table, storage.groups[0].master.device))
            self._settings.rows.copy_(upload(table, storage.shard_group.device))
            self._update.replay(storage)
            return []

        buffers = static.memory_of(storage).buffers, storage.attributes
        commit(storage, self.reduced.gradients, totals, rates, buffers, apply)
        return totals, rates

    def _fits(self, table: Tensor) -> bool:
        """Whether leaves that had equal settings in the recording still do.

        An element-wise rule was recorded as one launch for each run of such leaves.
        """
        labels, (_, firsts, places) = ops.Settings(as_array(table), table).labels, self._firsts
        return not self._joins_leaves or bool((labels == labels[firsts][places]).all())
