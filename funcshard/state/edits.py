"""Handing out leaves, and noticing when users change them in place between steps.

A step pays for this only once a leaf has been handed out.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from funcshard.distributed.shard_group import ShardGroup, is_distributed
from funcshard.distributed.views import Base, View, base_of
from funcshard.module.aliases import on_own_storage
from funcshard.module.slots import Tree, alias, writes_to, writes_to_each
from funcshard.ops import foreach
from funcshard.state.leaves import Leaves

Key = tuple[str, ...]
"""The way from a `State` to a leaf, such as `("opt_state", "weight", "exp_avg")`."""


def describe(key: Key) -> str:
    return f"state.{key[0]}" + "".join(f"[{part!r}]" for part in key[1:])


def sharded(base: Base) -> Tensor:
    from funcshard.distributed.sharded import Sharded  # A slow import.

    return Sharded(View.of(base))


def local_memory(tensor: Tensor) -> Tensor:
    """A plain tensor on the memory that this rank holds of `tensor`. Nothing communicates."""
    if not is_distributed(tensor):
        return tensor
    base = base_of(tensor)
    return tensor.to_local() if base is None else base.local  # type: ignore[attr-defined]


class Edits:
    """The changes that this rank has made to leaves since they were last taken up."""

    def __init__(self, timeout: float, origin: int = 0) -> None:
        self._timeout, self._origin = timeout, origin
        self._writes: Counter[Key] = Counter()
        self._watched: dict[Key, Tensor] = {}
        self._versions: list[int] = []
        self._touched: set[Key] = set()
        self._listeners: weakref.WeakSet[Leaves] = weakref.WeakSet()

    def listen(self, leaves: Leaves) -> None:
        """Have a write to a sharded leaf drop the older copy of it in `leaves.edits`."""
        self._listeners.add(leaves)

    def any(self) -> bool:
        """Whether an operator has written to a sharded leaf."""
        return bool(self._writes)

    def touch(self, key: Key) -> None:
        self._touched.add(key)

    def expose(self, key: Key, group: ShardGroup, shard: Tensor, shape: torch.Size) -> Tensor:
        """This rank's `shard` of a leaf as users see it, when there are several ranks."""
        local, count = alias(shard), partial(_count, self._writes, self._listeners, group, key)
        if key[0] in ("trainable", "frozen"):
            self.watch({key: local})  # For writes through `to_local()`.
        name, origin = describe(key), self._origin
        return sharded(Base(group, local, shape, bool(shape), name, origin, self._timeout, count))

    def watch(self, tensors: Mapping[Key, Tensor]) -> None:
        """Notice writes to plain `tensors` too. Inference tensors do not count theirs."""
        for key, tensor in tensors.items():
            if key not in self._watched and type(tensor) is Tensor and not tensor.is_inference():
                self._watched[key] = tensor
                self._versions.append(writes_to(tensor))

    def forget(self, keys: Iterable[Key] | None = None) -> None:
        """The leaves of `keys`, or all, have moved to other memory."""
        gone = self._watched.keys() if keys is None else set(keys)
        self._watched = {key: t for key, t in self._watched.items() if key not in gone}
        self._versions = list(writes_to_each(self._watched.values()))

    def found(self) -> dict[Key, int]:
        """The leaves that were changed, and how often by operators on a sharded tensor."""
        versions = list(writes_to_each(self._watched.values()))
        found = dict.fromkeys(self._touched, 0)
        if versions == self._versions:
            return found | self._writes
        changes = zip(self._watched, versions, self._versions, strict=True)
        return found | {key: 0 for key, now, before in changes if now != before} | self._writes

    def clear(self) -> None:
        self._writes.clear()
        self._touched.clear()
        self._versions = list(writes_to_each(self._watched.values()))


def _count(writes: Counter[Key], listeners: Iterable[Leaves], group: ShardGroup, key: Key) -> None:
    writes[key] += 1
    group.world.reads.note_write()
    for leaves in listeners if key[0] in ("trainable", "frozen") else ():
        if key[1] in leaves.absorbed:
            leaves.absorbed.remove(key[1])
            del leaves.edits[key[1]]


def spread(group: ShardGroup, leaves: dict[Key, Tensor], found: list[dict[Key, int]]) -> list[Key]:
    """Where several ranks hold the same values, give all those of the lowest that edited them.

    `found` has each rank's edits, or one entry if they are alike. Returns the split leaves that
    the ranks edited unequally.
    """
    uneven, copies = [], defaultdict[int, Tree](dict)
    for key, leaf in leaves.items():
        base, local = base_of(leaf), local_memory(leaf).detach()
        if base is None or not base.is_split:
            source = next(rank for rank, edits in enumerate(found) if key in edits)
            copies[source][describe(key)] = local
            continue
        if len({edits.get(key, 0) for edits in found}) > 1:
            uneven.append(key)
        if base.group.replicas is not None:
            base.group.replicas.copy_from(0, local.view(-1).view(torch.uint8))
    for source, tensors in copies.items():
        for batch in foreach.batches(tensors):
            flat = group.broadcast(list(batch.values()), source)
            parts = flat.split([tensor.numel() for tensor in batch.values()])
            foreach.copy_(
                (t, part.view(t.shape)) for t, part in zip(batch.values(), parts, strict=True)
            )
    return uneven


class PlainViews:
    """The leaves of a single process, which are plain views of flat buffers.

    torch counts no write through `.data` or `.numpy()`. So each view gets a storage object of its
    own, and is taken to be edited for as long as anything keeps that alive.
    """

    def __init__(self) -> None:
        self._views: dict[Key, Tensor] = {}
        self._places: dict[Key, Tensor] = {}
        self._storages: dict[Key, list[weakref.ref]] = {}

    @property
    def handed_out(self) -> list[Key]:
        return list(self._storages)

    def expose(self, key: Key, place: Tensor) -> Tensor:
        if key not in self._views:
            self._views[key] = view = alias(on_own_storage(place))
            self._places[key] = place
            self._storages.setdefault(key, []).append(weakref.ref(view.untyped_storage()))
        return self._views[key]

    def write_back(self) -> list[Key]:
        """Copy in the values of the views that were given other memory, by `leaf.data = ...`.

        Returns the leaves that are known to have been changed.
        """
        changed = [key for key, view in self._views.items() if writes_to(view)]
        for key, view in list(self._views.items()):
            if _address(view) == _address(place := self._places[key]):
                continue
            del self._views[key]
            if view.shape != place.shape:
                raise ValueError(
                    f"{describe(key)} was given the shape {tuple(view.shape)}, but a leaf keeps "
                    f"its shape, {tuple(place.shape)}. That change is dropped."
                )
            place.copy_(view.detach().clone())
            view.data = self.expose(key, place)
            self._views[key] = view
            changed.append(key)
        return changed

    def release(self) -> None:
        """Forget the views that nothing else holds."""
        held = weakref.WeakValueDictionary(self._views)
        self._views.clear()
        self._views.update(held)
        self._places = {key: self._places[key] for key in self._views}
        alive = ((k, [r for r in refs if r() is not None]) for k, refs in self._storages.items())
        self._storages = {key: refs for key, refs in alive if refs}


def _address(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
