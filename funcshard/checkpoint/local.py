"""The rows of a storage's tensors that this rank saves and loads, by their checkpoint keys."""

import zlib
from collections.abc import Sequence
from functools import cache, reduce
from operator import xor
from typing import NamedTuple

from torch import Tensor

from funcshard.distributed.layout import Layout
from funcshard.formats.manifest import Entry, average_tree, moment_key
from funcshard.formats.writing import chunks
from funcshard.state.storage import Storage

_POLYNOMIAL = 0xEDB88320  # CRC-32's, in its own bit order: the highest bit stands for x^0.


class LocalShard(NamedTuple):
    entry: Entry
    first_row: int
    tensor: Tensor
    """A view of the storage's memory."""


def replicated(tensor: Tensor) -> LocalShard:
    """All ranks hold it, and shard 0 stores it."""
    rows = len(tensor) if tensor.ndim else 1
    return LocalShard(Entry(tensor.dtype, tensor.shape, rows), 0, tensor)


def _sharded(layout: Layout, name: str, local: Tensor) -> LocalShard:
    leaf = layout.leaves[name]
    first_row = layout.row_span(leaf).start if leaf.shape else 0
    return LocalShard(Entry(local.dtype, leaf.shape, leaf.rows), first_row, local)


def trained_shards(storage: Storage) -> dict[str, LocalShard]:
    """Masters, EMA and optimizer state."""
    shards = {}
    for name in storage.names:
        group = storage.group_of[name]
        buffers = {f"trainable/{name}": group.master}
        buffers |= {f"{average_tree(key)}/{name}": flat for key, flat in group.averages.items()}
        buffers |= {moment_key(name, key): buffer for key, buffer in group.moments.items()}
        for key, buffer in buffers.items():
            shards[key] = _sharded(group.layout, name, group.shard(name, buffer))
        shards |= {moment_key(name, key): replicated(t) for key, t in group.extras[name].items()}
    return shards


def weight_shard(storage: Storage, name: str) -> LocalShard:
    """A trainable or frozen parameter. Ranks split a replicated one too, to share the work."""
    if group := storage.group_of.get(name):
        return _sharded(group.layout, name, group.shard(name, group.master))
    if flat_shard := storage.flat_shards.get(name):
        return _sharded(flat_shard.layout, name, flat_shard.shard(name))
    full = storage.frozen.tree[name]
    layout = storage.shard_group.layout({name: full.shape})
    return _sharded(layout, name, full[layout.rows(layout.leaves[name])])


def fingerprints(storage: Storage, names: Sequence[str]) -> dict[str, int]:
    """The CRC-32 of each full leaf in its frozen dtype. Each rank reads only its own rows."""
    shard_group, terms = storage.shard_group, []
    for name in names:
        dtype = storage.model.leaves[name].frozen
        entry, first_row, local = weight_shard(storage, name)
        crc = 0
        for chunk in chunks(local.to(dtype)) if entry.shape or shard_group.index == 0 else ():
            crc = zlib.crc32(chunk.data, crc)
        after = (entry.shape.numel() - first_row * entry.shape[1:].numel()) - local.numel()
        # As in zlib's crc32_combine: shift each shard's CRC past the bytes after it, then XOR.
        terms.append(_multiply(crc, _shift(after * dtype.itemsize)))
    everyone = storage.coordinator.exchange(terms)
    columns = zip(*(everyone[rank] for rank in shard_group.ranks), strict=True)
    return {name: reduce(xor, column) for name, column in zip(names, columns, strict=True)}


def _multiply(first: int, second: int) -> int:
    """The product of two polynomials over GF(2), modulo CRC-32's."""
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
