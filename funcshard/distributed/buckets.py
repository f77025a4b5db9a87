"""Moving leaves by the bucket, which has a row for each rank, in a few launches each."""

from collections.abc import Callable, Mapping

from torch import Tensor

from funcshard.distributed.layout import Bucket, Layout
from funcshard.ops import foreach


def copy_in(
    layout: Layout, bucket: Bucket, grads: Mapping[str, Tensor], header: int = 0
) -> Callable[[Tensor], None]:
    """What writes `grads` to rows that start with `header` spare columns, and zeros for the rest.

    That allocates nothing, so it cannot run out of memory while other ranks wait for its bucket.
    """
    like = next(iter(grads.values()))
    chunks = 1 if layout.replicated else layout.ranks
    items: list[Tensor | int] = []  # Gradients, and the widths of the gaps between them.
    divided, end = [], -header
    for name, piece in bucket.pieces.items():
        if name not in grads:
            continue
        if piece.high - piece.low < piece.leaf.width:
            divided.append((piece, grads[name]))
            continue
        if piece.at > end:
            items.append(piece.at - end)
        items.append(grads[name].view(1) if layout.replicated else grads[name])
        end = piece.at + piece.high
    if items and end < bucket.width:
        items.append(bucket.width - end)
    gaps = [item for item in items if isinstance(item, int)]
    zeros = like.new_zeros(chunks * max(gaps)) if gaps else like
    tensors = [zeros[: chunks * item] if isinstance(item, int) else item for item in items]

    def write(rows: Tensor) -> None:
        pairs = [pair for item in divided for pair in layout.pairs(*item, rows[:, header:])]
        if tensors:
            foreach.chunk_cat(tensors, rows[:chunks])
        elif sum(part.numel() for part, _ in pairs) < layout.ranks * bucket.width:
            rows.zero_()
        for part, place in pairs:
            place.copy_(part)
        if chunks < layout.ranks:
            rows[1:] = rows[0]

    return write


def copy_out(
    layout: Layout, bucket: Bucket, leaves: Mapping[str, Tensor], rows: Tensor, spare: Tensor
) -> Callable[[], None]:
    """What copies `rows` to the full `leaves`. Padding passes through `spare`, which is as large.

    The views are made here, once, since a step would spend more on them than on the copies.
    """
    targets: list[Tensor] = []
    pairs: list[tuple[Tensor, Tensor]] = []

    def through_spare(at: int, width: int) -> Tensor:
        return spare[layout.ranks * at : layout.ranks * (at + width)].view(layout.ranks, width)

    pieces = list(bucket.pieces.values())
    for piece, stop in zip(pieces, [*(p.at for p in pieces[1:]), bucket.width], strict=True):
        full, width = leaves[piece.leaf.name], piece.high - piece.low
        if layout.ranks * width == full.numel() and width == piece.leaf.width:
            targets.append(full.view(layout.ranks, width))
        else:
            targets.append(through_spare(piece.at, width))
            pairs += layout.pairs(piece._replace(at=0), full, targets[-1])
        if stop > piece.at + width:
            targets.append(through_spare(piece.at + width, stop - piece.at - width))

    widths, copy_padded = [target.shape[-1] for target in targets], foreach.planned_copy(pairs)

    def write() -> None:
        foreach.split_columns(rows, targets, widths)
        copy_padded()

    return write
