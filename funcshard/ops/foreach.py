"""Operators that take many tensors in one launch. This is the only use of torch's private ones.

On a GPU they fall back to a launch for each tensor unless all are contiguous and of one dtype.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

BATCH_BYTES = 16 << 20

Pairs = Iterable[tuple[Tensor, Tensor]]


def copy_(pairs: Pairs) -> None:
    """Copy the second tensor of each pair into the first."""
    planned_copy(pairs)()


def planned_copy(pairs: Pairs) -> Callable[[], None]:
    """`copy_`, for pairs that every step copies. Sorting them costs the host more than the copy."""
    lists = _alike(pairs)

    def copy() -> None:
        for targets, sources in lists:
            torch._foreach_copy_(targets, sources)

    return copy


def add_(pairs: Pairs) -> None:
    for targets, sources in _alike(pairs):
        torch._foreach_add_(targets, sources)


def clone(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    copies = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    copy_(zip(copies.values(), tensors.values(), strict=True))
    return copies


def chunk_cat(tensors: Sequence[Tensor], rows: Tensor) -> None:
    """Row `i` of `rows` gets chunk `i` of each tensor, padded with zeros, as in FSDP2's copy-in."""
    # The CUDA kernel takes any dense tensor for a row-major one.
    torch._chunk_cat([tensor.contiguous() for tensor in tensors], 0, len(rows), out=rows)


def split_columns(rows: Tensor, targets: Sequence[Tensor], widths: list[int] | None = None) -> None:
    """Copy the columns of `rows` to `targets` in turn, as in FSDP2's copy-out."""
    sizes = widths or [target.shape[-1] for target in targets]
    if rows.numel():  # The CUDA kernel's host code would divide by zero, which ends the process.
        torch.split_with_sizes_copy(rows, sizes, rows.ndim - 1, out=list(targets))


def batches(tensors: Mapping[str, Tensor], limit: int = BATCH_BYTES) -> Iterator[dict[str, Tensor]]:
    """`tensors` in sets of one dtype, each of at most `limit` bytes or else of one tensor."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        batch: dict[str, Tensor] = {}
        size = 0
        for name, tensor in tensors.items():
            if tensor.dtype == dtype:
                if batch and size + tensor.nbytes > limit:
                    yield batch
                    batch, size = {}, 0
                batch[name] = tensor
                size += tensor.nbytes
        yield batch


def _alike(pairs: Pairs) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    lists: dict[tuple, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in pairs:
        dense = target.is_contiguous() and source.is_contiguous()
        targets, sources = lists.setdefault((target.dtype, source.dtype, dense), ([], []))
        targets.append(target)
        sources.append(source)
    return lists.values()
