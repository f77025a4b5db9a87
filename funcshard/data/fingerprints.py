"""Finding out that ranks have cut their rows from different global batches.

`shard_batch` does not communicate. It takes a fingerprint, which travels in the next call's round.
"""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.data.containers import SCALARS, is_sequence
from funcshard.data.parts import Part
from funcshard.runtime import device as devices

_SAMPLES = 1024
"""Of each column, so the cost does not grow with the batch."""
_COLUMNS = 16
_HISTORY = 64
"""How many batches one rank's loader may be ahead of another's."""

_history: deque[int] = deque(maxlen=_HISTORY)
_new: deque[int] = deque(maxlen=1)
_on_device: deque[Callable[[], int]] = deque(maxlen=_HISTORY)
_downloaded: list[Callable[[], int]] = []
"""Those that were on a GPU at the last call. They are copied by now, so no read stalls."""


def note(value: object) -> None:
    """Record what this rank has cut its part from."""
    _record(zlib.crc32(repr(value).encode()))


def note_columns(columns: Sequence[Part]) -> None:
    leaves = [part.value for column in columns for part in column.walk() if not part.children]
    samples = [_sample(leaf) for leaf in leaves[:: len(leaves) // _COLUMNS + 1]]
    on_gpu = [each for each in samples if isinstance(each, Tensor)]
    on_host = zlib.crc32(b"".join(each for each in samples if isinstance(each, bytes)))
    if not on_gpu:
        return _record(on_host)
    values, event = devices.download(torch.cat([each.to(on_gpu[0].device) for each in on_gpu]))

    def read() -> int:
        event.synchronize()
        return zlib.crc32(values.tobytes(), on_host)

    _on_device.append(read)


def _record(fingerprint: int) -> None:
    _history.append(fingerprint)
    _new.append(fingerprint)


def latest() -> int | None:
    """That of the last batch, if there has been one since this was last asked."""
    for read in _downloaded:
        _record(read())
    _downloaded[:] = _on_device
    _on_device.clear()
    return _new.pop() if _new else None


def check(latests: Sequence[int | None], exchange: Callable[[Any], list[Any]]) -> None:
    """All ranks call this together. One may have cut further batches alone, or be prefetching."""
    cutting = {rank: each for rank, each in enumerate(latests) if each is not None}
    if len(set(cutting.values())) < 2:
        return
    histories, first = exchange(list(_history)), next(iter(cutting))
    for rank, fingerprint in cutting.items():
        if fingerprint not in histories[first] and cutting[first] not in histories[rank]:
            raise ValueError(
                f"Ranks {first} and {rank} have cut their rows from different global batches, so "
                "examples would be repeated and lost. For fs.shard_batch, call torch.manual_seed "
                "with one seed on all ranks before you shuffle or draw data. For fs.BatchSampler, "
                "pass the same arguments. A batch that is a rank's own needs no fs.shard_batch."
            )


def _sample(leaf: Any) -> bytes | Tensor:
    """A tensor if it is on a GPU."""
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.flat[:: _stride(leaf.size)].tobytes()
    if (
        type(leaf) is Tensor
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_meta)
    ):
        flat = leaf.detach().reshape(-1)[:: _stride(leaf.numel())].resolve_conj()
        data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return devices.as_array(data).tobytes() if data.is_cpu else data
    items = list(leaf)[:_SAMPLES] if is_sequence(leaf) else [leaf]
    return repr([item for item in items if type(item) in SCALARS]).encode()


def _stride(size: int) -> int:
    """Odd, or the samples might all fall on the padding that ends each row."""
    return size // _SAMPLES | 1
