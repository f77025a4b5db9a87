"""A state's leaves as its module and its torch optimizer show them: in full, on every rank."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from funcshard.distributed.all_gather import Arrivals
from funcshard.distributed.reads import CACHE_BYTES, Readable
from funcshard.distributed.shard_group import ShardGroup
from funcshard.module.aliases import on_own_storage
from funcshard.module.slots import Tree
from funcshard.runtime.capturing import is_recording, refuse


class Place(NamedTuple):
    """Where to get a leaf from."""

    name: str
    """In its flat buffer."""
    template: Tensor
    """A meta tensor with its shape, and the dtype that it is shown in."""
    local: Tensor | None
    """The full leaf, if this rank has it as precisely as it is shown."""
    shards: Readable | None
    """If the ranks each update a part of it."""


class Leaves:
    """It holds no state and no module, only memory. All ranks make one together."""

    def __init__(
        self,
        places: Mapping[str, Place],
        shard_group: ShardGroup,
        timeout: float,
        shards_are_newer: Callable[[], bool] = lambda: False,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self._cache_bytes = cache_bytes
        self._places, self._timeout, self._shards_are_newer = places, timeout, shards_are_newer
        self.device, self._world = shard_group.device, shard_group.world
        self.edits: Tree = {}
        self.absorbed: set[str] = set()
        """The edits that this rank's shards have already."""
        self.arrivals: Arrivals | None = None
        """Of the last step's weights, which may still be on their way."""
        self.altered: Callable[[], set[str]] = set
        """Those that differ from what the module had before any state was made from it."""
        self.lost_buffers = False
        """Whether another state has put its buffers into a module that the two have in common."""
        self.trainable: Collection[str] = ()
        readables = dict.fromkeys(place.shards for place in places.values() if place.shards)
        self._numbers = self._world.reads.share(self, readables, self._world.coordinator.serial)

    def template(self, name: str) -> Tensor:
        return self._places[name].template

    def memory(self, name: str) -> Tensor | None:
        _, template, local, shards = self._places[name]
        if local is None or shards or (local.dtype, local.device) != (template.dtype, self.device):
            return None
        return local

    def read(self, name: str) -> Tensor:
        key, template, local, shards = self._places[name]
        with torch.inference_mode(False), torch.no_grad():
            if name in self.edits:
                value = self.edits[name]
            elif local is not None and not (shards and self._shards_are_newer()):
                value = local
                if self.arrivals is not None:
                    self.arrivals.wait()
            else:
                assert shards is not None
                if is_recording():
                    refuse(f"reads the sharded {name} of a state that it was not given. Pass that")
                request = self._world.reads.request_for(self._numbers[shards], shards.chunk_of[key])
                value = self._world.read(request, self._timeout)[key]
            # An alias, since cuDNN moves the tensors that it is given to other memory.
            return value.detach().to(self.device, template.dtype)

    def pin(self, name: str, holder: Tensor, anywhere: bool = False) -> Tensor:
        """Libraries find tied weights by their addresses, so all holders get the same.

        They ask for the storages of a whole `state_dict` at once, which may be `anywhere`.
        """
        reads = self._world.reads
        if name in self.edits or (values := reads.addresses.get((id(self), name))) is None:
            values = self.read(name)
            if anywhere and not values.is_cpu and self.memory(name) is None:
                size = sum(each.nbytes for each in reads.addresses.values() if not each.is_cpu)
                values = values.cpu() if size + values.nbytes > self._cache_bytes else values
            # safetensors refuses a tensor that does not fill its storage.
            values = reads.addresses[id(self), name] = on_own_storage(values)
        reads.pinned[holder] = values
        return values

    def edit(self, name: str, overwrites: bool) -> None:
        """Have `read` give memory that this rank may write to."""
        self.absorbed.discard(name)
        if self.memory(name) is not None and name not in self.edits:
            self.edits[name] = self.read(name)
            return
        with torch.inference_mode(False):
            if name in self.edits:
                value = self.edits.pop(name).to(self.device)
            elif overwrites:
                value = torch.empty_like(self.template(name), device=self.device)
            else:
                value = self.read(name).clone()
            self._spill()
            self.edits[name] = value

    def _spill(self) -> None:
        """A load writes every leaf, and a device may have room for only its shards."""
        size = 0
        for name in reversed(self.edits) if self.device.type != "cpu" else ():
            if (value := self.edits[name]).is_cpu:
                break
            if (size := size + value.nbytes) > self._cache_bytes and self.memory(name) is None:
                self.edits[name] = value.cpu()
