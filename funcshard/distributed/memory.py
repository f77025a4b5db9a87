"""Peer memory: a zeroed buffer on each member of a team, which all members can address."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcshard.distributed import descriptors
from funcshard.distributed.interrupts import held
from funcshard.distributed.team import Team

_MAY_SHARE_A_CARD = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


class PeerMemory(NamedTuple):
    buffers: list[Tensor]
    """Every member's bytes, in the team's order."""
    barrier: Callable[[], object]
    """What any member wrote before this, all can read after it. On CUDA it orders the streams."""


def why_unreachable(team: Team) -> str | None:
    """Why some rank cannot address the memory of its team, or `None`. The same on all ranks."""
    channel, session = team.world.channel, team.world.session
    assert channel is not None
    reason = None
    if not channel.neighbours.issuperset(team.members):
        reason = "the ranks are not processes of one Linux host that can open each other's memory"
    cards = session.share(team.device.index)
    if reason is None and team.device.type == "cuda":
        mine = team.device.index
        others = {cards[member] for member in team.members} - {mine}
        if not all(torch.cuda.can_device_access_peer(mine, other) for other in others):
            reason = "the cards have no peer access to each other"
        elif len(others) < team.size - 1 and os.environ.get(_MAY_SHARE_A_CARD) != "1":
            reason = "ranks share a card, or each sees only its own"
    return next(filter(None, session.share(reason)), None)


def allocate(team: Team, size: int) -> PeerMemory:
    return (_symmetric if team.device.type == "cuda" else _memfd)(team, max(size, 1))


def _memfd(team: Team, size: int) -> PeerMemory:
    """Unlike /dev/shm, a memfd has no quota, and no name to outlive a `kill -9`."""
    world = team.world
    descriptor = os.memfd_create("funcshard")
    try:
        os.ftruncate(descriptor, size)
        with held():  # The path lasts only while the descriptor is open, so no rank may leave.
            paths = world.session.share(descriptors.path_of(descriptor))
            options: dict[str, Any] = {"size": size, "dtype": torch.uint8, "device": "cpu"}
            buffers = [torch.from_file(paths[m], shared=True, **options) for m in team.members]
            world.session.share()
    finally:
        os.close(descriptor)
    # A round goes through the kernel, which orders memory on any architecture.
    return PeerMemory(buffers, lambda: world.session.share())


def _symmetric(team: Team, size: int) -> PeerMemory:
    """The only use of torch's symmetric memory, whose module is private."""
    import torch.distributed._symmetric_memory as symmetric

    torch.cuda.empty_cache()  # This memory comes from the driver, and not from torch's cache.
    mine = symmetric.empty(size, dtype=torch.uint8, device=team.device).zero_()
    world = team.world

    def barrier() -> None:
        # With no limit, the kernel would spin for good if a member died.
        handle.barrier(timeout_ms=int(world.session.timeout * 1000))
        world.count_transfer()

    with world.session.lockstep():
        handle: Any = symmetric.rendezvous(mine, team.group)
        barrier()  # Or one member's zeroing could land on another's first store.
    # The views of other members own nothing. They live as long as `handle`, held by `barrier`.
    buffers = [
        mine if index == team.index else handle.get_buffer(index, (size,), torch.uint8)
        for index in range(team.size)
    ]
    return PeerMemory(buffers, barrier)
