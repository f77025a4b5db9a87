"""The pretended ranks of `fs.rehearse`, on torch's fake backend, which nothing else uses."""

import importlib
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from funcshard.distributed.job.channel import Channel
from funcshard.distributed.job.pipes import Exchange


def pretend_ranks(world_size: int) -> None:
    """From now on this process is rank 0, and every process group that it makes is a fake one."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # Registers "fake".
    dist.init_process_group("fake", rank=0, world_size=world_size, store=dist.HashStore())
    # A real backend would wait for the other ranks, and a script may well ask for one.
    distributed_c10d._new_process_group_helper = _faked(distributed_c10d._new_process_group_helper)
    dist.init_process_group = lambda *args, **kwargs: None


def _faked(make_group: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(make_group)
    def make(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make_group).bind(*args, **kwargs)
        call.arguments.update(backend=dist.Backend("fake"), backend_options=None)
        return make_group(*call.args, **call.kwargs)

    return make


class Echo(Channel):
    """Every rank says what this one says. The rounds are counted and parsed as real ones are."""

    is_real = False

    def __init__(self, group: dist.ProcessGroup, timeout: float, ranks_per_host: int) -> None:
        self._ranks_per_host = ranks_per_host
        super().__init__(group, timeout)

    def _find_neighbours(self, exchange: Exchange) -> tuple[list[str], set[int]]:
        return [str(rank // self._ranks_per_host) for rank in range(self.size)], {self.rank}

    def _through_gloo(self, frame: bytes, timeout: float) -> list[bytes]:
        return [frame] * self.size
