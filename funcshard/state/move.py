"""Moving a state's parts between the host, shards and whole weights. No value changes."""

import torch

from funcshard.memory.placement import Placement
from funcshard.state import live
from funcshard.state.storage import Storage


def move(storage: Storage, placement: Placement, room: int) -> None:
    """All ranks call this together, between steps. The state never takes more than `room`."""
    for stage in storage.footprint.stages(storage.placement, placement, room):
        if storage.shard_group.device.type == "cuda":
            torch.cuda.empty_cache()  # Or weights would settle in the blocks of activations.
        with torch.no_grad(), torch.inference_mode(False):
            _move_at_once(storage, stage)
        # The old shards stay readable until all ranks have let go of them.
        reads = storage.shard_group.world.reads
        reads.drop(storage.coordinator.exchange(list(reads.released)))


def _move_at_once(storage: Storage, placement: Placement) -> None:
    """What can run out of memory comes first, and changes nothing."""
    homes, offload = placement
    transport, count = storage.transport, len(storage.groups)
    storage.full_weights.wait()
    commits = [
        group.prepare_move(home, offload, transport)
        for group, home in zip(storage.groups, homes, strict=False)
        if (group.home, group.offload) != (home, offload)
    ]
    commit_frozen = storage.frozen.prepare_move(homes[count:], transport)
    with storage.coordinator.lockstep():
        for commit in (*commits, commit_frozen):
            commit()
        storage.offload = offload
        storage.shard_group.world.reads.forget()
        if commits:
            storage.forget_groups()
        for each in storage.frozen.users:
            each.find_weights()
        transport.fence()
        if commits:
            storage.refresh()
        for each in storage.frozen.users:
            live.show_again(each)
