"""Peer memory: a zeroed buffer on each rank of a shard group, which all of them can address."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcshard.distributed.job import descriptors
from funcshard.distributed.shard_group import ShardGroup
from funcshard.runtime.capturing import transfer
from funcshard.runtime.interrupts import held

_MAY_SHARE_A_GPU = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


class PeerMemory(NamedTuple):
    buffers: list[Tensor]
    """Every rank's bytes, in the group's order."""
    arrive: Callable[[], object]
    wait: Callable[[], object]
    """The two halves of a barrier: what any rank wrote before the first, all can read after the
    second. On CUDA the barrier orders the streams, and the host does not wait."""


def why_unreachable(shard_group: ShardGroup) -> str | None:
    """Why some rank cannot address the memory of its group, or `None`. The same on all ranks."""
    channel, coordinator = shard_group.world.channel, shard_group.world.coordinator
    assert channel is not None
    reason = None
    if not channel.neighbours.issuperset(shard_group.ranks):
        reason = "the ranks are not processes of one Linux host that can open each other's memory"
    gpus = coordinator.exchange(shard_group.device.index)
    if reason is None and shard_group.device.type == "cuda":
        mine = shard_group.device.index
        others = {gpus[rank] for rank in shard_group.ranks} - {mine}
        if not all(torch.cuda.can_device_access_peer(mine, other) for other in others):
            reason = "the GPUs have no peer access to each other"
        elif len(others) < shard_group.size - 1 and os.environ.get(_MAY_SHARE_A_GPU) != "1":
            reason = "ranks share a GPU, or each sees only its own"
    return next(filter(None, coordinator.exchange(reason)), None)


def allocate(shard_group: ShardGroup, size: int) -> PeerMemory:
    return (_symmetric if shard_group.device.type == "cuda" else _memfd)(shard_group, max(size, 1))


def _memfd(shard_group: ShardGroup, size: int) -> PeerMemory:
    """Unlike /dev/shm, a memfd has no quota, and no name to outlive a `kill -9`."""
    world, channel = shard_group.world, shard_group.world.channel
    assert channel is not None
    descriptor = os.memfd_create("funcshard")
    try:
        os.ftruncate(descriptor, size)
        with held():  # The path lasts only while the descriptor is open, so no rank may leave.
            paths = world.coordinator.exchange(descriptors.path_of(descriptor))
            options: dict[str, Any] = {"size": size, "dtype": torch.uint8, "device": "cpu"}
            buffers = [torch.from_file(paths[r], shared=True, **options) for r in shard_group.ranks]
            world.coordinator.exchange()
            pipes = channel.barrier_pipes(shard_group.partition, world.coordinator.exchange)
    finally:
        os.close(descriptor)

    @transfer
    def arrive() -> None:
        pipes.send(b".")  # That goes through the kernel, which orders memory on any architecture.
        world.count_transfer()

    @transfer
    def wait() -> None:
        with held(), channel.waiting("transfer"):
            if not pipes.wait(world.coordinator.timeout, leaving=lambda: channel.lost):
                raise RuntimeError(channel.lost)
        pipes.read(1)

    return PeerMemory(buffers, arrive, wait)


def _symmetric(shard_group: ShardGroup, size: int) -> PeerMemory:
    """The only use of torch's symmetric memory, whose module is private."""
    import torch.distributed._symmetric_memory as symmetric

    torch.cuda.empty_cache()  # This memory comes from the driver, and not from torch's cache.
    # `symmetric.empty` reuses freed blocks, each with the peers that it was first paired with.
    # Ranks that pick different ones would address the wrong buffers, with no error.
    unpooled = symmetric._SymmetricMemory.empty_strided_p2p
    mine = unpooled((size,), (1,), torch.uint8, shard_group.device).zero_()
    world = shard_group.world

    def barrier() -> None:
        # With no limit, the kernel would spin for good if a rank died.
        handle.barrier(timeout_ms=int(world.coordinator.timeout * 1000))
        world.count_transfer()

    with world.coordinator.lockstep():
        handle: Any = symmetric.rendezvous(mine, shard_group.process_group)
        barrier()  # Or one rank's zeroing could land on another's first store.
    # The views of other ranks own nothing. They live as long as `handle`, held by `barrier`.
    buffers = [
        mine if index == shard_group.index else handle.get_buffer(index, (size,), torch.uint8)
        for index in range(shard_group.size)
    ]
    return PeerMemory(buffers, barrier, lambda: None)
