"""All process groups of this process, the user's among them."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch.distributed as dist

Counts = dict[str, int]
"""How many collectives, sends and receives a rank has begun, by the name of the group."""

before_closing: list[Callable[[], None]] = []
"""Each is called before the groups are shut down or aborted."""


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def count_collectives(excluded: Collection[dist.ProcessGroup]) -> Counts:
    return {
        group.group_name: sum(
            backend._get_sequence_number_for_group()
            for backend in _backends(group)
            if backend.name() in ("gloo", "nccl")  # Others may have no sequence number.
        )
        for group in all_groups()
        if group not in excluded
    }


def is_ahead(counts: Counts, others: Counts) -> bool:
    """Whether the rank with `counts` has begun a collective that the one with `others` has not."""
    return any(count > others.get(name, count) for name, count in counts.items())


class _Closing:
    """Poses as a process group, to get a callback from `destroy_process_group`.

    torch shuts groups down in reverse order of their names, so this one goes first.
    """

    def shutdown(self) -> None:
        for release in before_closing:
            release()

    abort = shutdown


def watch_for_closing() -> None:
    """All ranks must call this, since the names of later groups depend on how many there are."""
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    names[_Closing()] = "~funcshard"


def abort(groups: Iterable[dist.ProcessGroup]) -> None:
    """Abort in one NCCL group call and in one order, or the aborts could wait for each other.

    torch's `_abort_process_group` does the same, but then forgets the groups, and so the rank.
    """
    _Closing().abort()
    backends = (backend for group in all_groups() for backend in _backends(group))
    with suppress(RuntimeError), ExitStack() as batch:
        if nccl := next((backend for backend in backends if backend.name() == "nccl"), None):
            nccl._group_start()
            batch.callback(nccl._group_end)
        for group in sorted(groups, key=lambda group: group.group_name, reverse=True):
            with suppress(RuntimeError):
                group.abort()


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]
