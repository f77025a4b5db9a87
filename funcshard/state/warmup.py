"""Doing in `fs.init`, where a failure costs nothing, what a step would do for the first time.

A step launches the update after its commit point, so a failed compilation would lose the state.
NCCL allocates outside torch's cache when a collective is first used, which in a step would be at
backward's peak.
"""

import logging

import numpy as np
import torch
from torch import Tensor

from funcshard import ops
from funcshard.ops import backend
from funcshard.optim.rule import FusedAdamW, Step
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage

logger = logging.getLogger("funcshard")


def compile_kernels(storage: Storage) -> None:
    """Call this before the state is filled. If any rank cannot compile, all take the twins, since
    those round differently, and replicated leaves would drift apart."""
    world = storage.shard_group.world
    groups = {group.key: group for group in storage.groups if group.layout.shard_size}

    def launch() -> None:
        for group in groups.values():
            if backend.uses_triton(group.weights.mine):
                _launch(group, alone=world.size == 1)

    errors = storage.coordinator.exchange(backend.why_triton_fails(launch))
    if failed := [rank for rank, error in enumerate(errors) if error]:
        backend.use_twins()
        if world.rank == 0:
            logger.warning(
                "Triton cannot compile on rank %d, so slower torch operations replace the kernels. "
                "It needs a C compiler, Python's headers and a cache that it can write to. %s",
                failed[0],
                errors[failed[0]],
            )


def _launch(group: ParamGroup, alone: bool) -> None:
    """Triton specialises on the arguments' dtypes and number, so use the group's own buffers."""
    group.write_weights()  # Harmless, since the state is not filled yet.
    # On one process, a step with one microbatch keeps its gradient in the compute dtype.
    for dtype in {group.key.master, group.key.compute} if alone else {group.key.master}:
        ops.reduce(torch.zeros(ops.ALIGN, dtype=dtype, device=group.device))
        if group.key.rule is None and not group.offload:
            group.write_weights(_skipped_step(group, dtype))


def _skipped_step(group: ParamGroup, dtype: torch.dtype) -> ops.AdamW:
    """A skipped update reads no gradient, so a moment can stand in for it."""
    exp_avg, exp_avg_sq = group.moments["exp_avg"], group.moments["exp_avg_sq"]
    updated = exp_avg.new_zeros(len(group.rules), dtype=torch.bool)
    factor = exp_avg.new_ones((), dtype=torch.float64)
    scalars = ops.StepScalars(updated.new_zeros(()), updated, factor)
    averages = list(group.averages.values())
    fused = FusedAdamW(0.0, 0.0, 0.0, 0.0, maximize=False)
    labels = np.zeros(len(updated), dtype=np.int64)
    table = ops.settings_table([(fused, Step(0.0, 1))], labels, [1.0] * len(averages))
    settings = ops.Settings.of(table, exp_avg.device)
    return ops.AdamW(exp_avg.view(dtype), exp_avg, exp_avg_sq, averages, scalars, settings)


def warm_collectives(storage: Storage) -> None:
    """Run each collective once on scratch values. This also compiles the reduction kernel."""
    shard_group = storage.shard_group
    if shard_group.world.size == 1 or not storage.buckets:
        return
    widths = sorted(storage.buckets, key=lambda pair: pair[1].width)
    widest = {(group.key.master, group.key.compute): bucket.width for group, bucket in widths}
    for (master, compute), width in widest.items():
        shard = torch.zeros(width, dtype=master, device=shard_group.device)
        rows = shard.new_empty(shard_group.size, width, dtype=compute)

        def deliver(sources: list[Tensor], weights: list[Tensor], shard: Tensor = shard) -> None:
            for accumulate in (False, True):
                ops.reduce(shard, sources, weights, accumulate=accumulate)

        with storage.coordinator.lockstep():
            if shard_group.size > 1:
                with shard_group.streams.beside():
                    storage.transport.reduce_scatter(width, compute, Tensor.zero_, 0.0, deliver)
                    storage.transport.finish()
                shard_group.streams.join()
                shard_group.wait(*shard_group.start_all_gather(rows, rows[shard_group.index]))
            if shard_group.replicas is not None:
                shard_group.replicas.all_reduce(shard)
            shard_group.gather_scalars(shard[:1])
            shard_group.broadcast([shard], 0)
