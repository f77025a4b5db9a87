"""All process groups of this process, the user's among them."""

import torch.distributed as dist

Counts = dict[str, int]
"""How many collectives, sends and receives a rank has begun, by the name of the group."""


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def count_collectives() -> Counts:
    return {
        group.group_name: sum(
            backend._get_sequence_number_for_group()  # type: ignore[attr-defined]
            for backend in map(group._get_backend, group._device_types)
            if backend.name() in ("gloo", "nccl")  # The others need not count.
        )
        for group in all_groups()
    }


def is_ahead(counts: Counts, others: Counts) -> bool:
    """Whether one rank has begun a collective that needs another, which has not."""
    return any(count > others.get(name, count) for name, count in counts.items())
