"""All process groups of this process, the user's among them."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

Counts = dict[str, int]
"""How many collectives, sends and receives a rank has begun, by the name of the group."""

before_closing: list[Callable[[], None]] = []
"""Each is called before the groups are shut down or aborted."""

_ABORT_LIMIT = 60.0

_sends_and_receives = Counter[str]()


def is_nccl(backend: str) -> bool:
    """torch has several implementations, such as "nccl2" and "nccl-lazy"."""
    return backend.startswith("nccl")


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def count_collectives(excluded: Collection[dist.ProcessGroup]) -> Counts:
    return {
        group.group_name: _sends_and_receives.get(group.group_name, 0)
        + sum(
            backend._get_sequence_number_for_group()
            for backend in _backends(group)
            if is_nccl(name := backend.name()) or name == "gloo"  # Others may have no such number.
        )
        for group in all_groups()
        if group not in excluded
    }


@cache
def count_sends_and_receives(device_type: str) -> torch.library.Library:
    """NCCL's sequence number leaves them out, though a gradient may cross ranks through them.

    So their operators get a kernel that counts and passes the call on. It is at the key of
    autograd, for which they have none, and which leaves the tensors of other devices alone.
    """

    def count(op: Any, keys: Any, tensors: Any, group: Any, *rest: Any) -> Any:
        _sends_and_receives[dist.ProcessGroup.unbox(group).group_name] += 1
        return op.redispatch(keys & torch._C._after_autograd_keyset, tensors, group, *rest)

    library = torch.library.Library("c10d", "IMPL")
    for name in ("send", "recv_"):
        kernel = partial(count, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, f"Autograd{device_type.upper()}", with_keyset=True)
    return library


def is_ahead(counts: Counts, others: Counts) -> bool:
    """Whether the rank with `counts` has begun a collective that the one with `others` has not."""
    return any(count > others.get(name, count) for name, count in counts.items())


def prepare_to_close() -> None:
    for release in before_closing:
        release()


class _Closing:
    """Poses as a process group, to get a callback from `destroy_process_group`.

    torch shuts groups down in reverse order of their names, so this one goes first.
    """

    shutdown = abort = staticmethod(prepare_to_close)


def watch_for_closing() -> None:
    """All ranks must call this, since the names of later groups depend on how many there are."""
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    names[_Closing()] = "~funcshard"


def abort(groups: Iterable[dist.ProcessGroup]) -> None:
    """Abort each on a thread of its own, since an abort may wait for another group's kernel.

    One NCCL group call would not do. It holds for its own thread, and torch may abort on another.
    """
    prepare_to_close()
    threads = [threading.Thread(target=_abort, args=[group], daemon=True) for group in groups]
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # Some releases of Python 3.12 start no thread at exit.
            thread.run()
    deadline = time.monotonic() + _ABORT_LIMIT
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))


def _abort(group: dist.ProcessGroup) -> None:
    with suppress(RuntimeError):
        group.abort()


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]
