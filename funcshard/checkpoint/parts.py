"""The rows of a store's tensors that this rank answers for, under their keys in a checkpoint."""

import zlib
from collections.abc import Sequence
from functools import cache, reduce
from operator import xor
from typing import NamedTuple

from torch import Tensor

from funcshard.checkpoint.manifest import Entry, moment_key
from funcshard.distributed.layout import Layout
from funcshard.training.store import Store
from funcshard.weights.stream import chunks

_POLYNOMIAL = 0xEDB88320  # CRC-32's, in its own bit order: the highest bit stands for x^0.


class Part(NamedTuple):
    entry: Entry
    first_row: int
    local: Tensor
    """A view of the store's memory."""


def replicated(tensor: Tensor) -> Part:
    """All ranks hold it, and shard 0 stores it."""
    return Part(Entry(tensor.dtype, tensor.shape, len(tensor) if tensor.ndim else 1), 0, tensor)


def _sharded(layout: Layout, name: str, local: Tensor) -> Part:
    leaf = layout.leaves[name]
    first_row = layout.row_span(leaf).start if leaf.shape else 0
    return Part(Entry(local.dtype, leaf.shape, leaf.rows), first_row, local)


def trained_parts(store: Store) -> dict[str, Part]:
    """Masters, EMA and optimizer state."""
    parts = {}
    for name in store.names:
        pack = store.pack_of[name]
        buffers = {f"trainable/{name}": pack.master, f"ema/{name}": pack.ema}
        buffers |= {moment_key(name, key): buffer for key, buffer in pack.moments.items()}
        for key, buffer in buffers.items():
            if buffer is not None:
                parts[key] = _sharded(pack.layout, name, pack.shard(name, buffer))
        parts |= {moment_key(name, key): replicated(t) for key, t in pack.extras[name].items()}
    return parts


def weight_part(store: Store, name: str) -> Part:
    """A parameter in either role. The ranks divide one that they all hold, to share the work."""
    if pack := store.pack_of.get(name):
        return _sharded(pack.layout, name, pack.shard(name, pack.master))
    if sheet := store.sheets.get(name):
        layout = sheet.layout
        return _sharded(layout, name, layout.shard(layout.leaves[name], sheet.shards.mine))
    whole = store.frozen[name]
    layout = store.recipe.team.layout({name: whole.shape})
    return _sharded(layout, name, whole[layout.rows(layout.leaves[name])])


def fingerprints(store: Store, names: Sequence[str]) -> dict[str, int]:
    """The CRC-32 of each whole leaf in its frozen dtype. Each rank reads only its own rows."""
    team, terms = store.recipe.team, []
    for name in names:
        dtype = store.recipe.specs[name].frozen
        entry, first_row, local = weight_part(store, name)
        crc = 0
        for chunk in chunks(local.to(dtype)) if entry.shape or team.index == 0 else ():
            crc = zlib.crc32(chunk.data, crc)
        after = (entry.shape.numel() - first_row * entry.shape[1:].numel()) - local.numel()
        # A CRC is linear: that of the whole is the sum of its parts', each moved to its place.
        terms.append(_multiply(crc, _shift(after * dtype.itemsize)))
    everyone = team.world.session.share(terms)
    columns = zip(*(everyone[member] for member in team.members), strict=True)
    return {name: reduce(xor, column) for name, column in zip(names, columns, strict=True)}


def _multiply(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= second if first >> bit & 1 else 0
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product


@cache
def _shift(count: int) -> int:
    """The factor that moves a CRC past `count` bytes: x^(8 * count), modulo the polynomial."""
    if count < 2:
        return 1 << (31 - 8 * count)
    return _multiply(_shift(count // 2), _shift(count - count // 2))
