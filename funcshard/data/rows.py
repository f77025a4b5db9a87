"""Finding a batch's examples: how many there are, and which parts have an item for each.

Arrays and lists of strings must have a row for each example. Other sequences, and what an object
holds without declaring it, have one if their length is right, and are shared otherwise. A sequence
of arrays holds either columns, as `[x, y]` does, or examples, as a list of images does. Whatever
can be read both ways is recorded as a doubt.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from funcshard.data.containers import PerExample, fields, is_array, is_sequence
from funcshard.data.parts import Part
from funcshard.runtime.messages import listing

Earlier = Mapping[str, bool]
"""By path, whether a sequence of arrays held examples when it could be read only one way."""

_MANY = 4
"""So many arrays of one kind and of different lengths are examples, not columns gone wrong."""


class Ambiguous(Exception):
    """The parts of a batch agree on no number of examples."""


@dataclass
class Reading:
    """One way to take a batch as `rows` examples."""

    rows: int
    cut: set[Part] = field(default_factory=set)
    doubt: str | None = None
    """Why `rows` may be wrong."""
    ties: list[str] = field(default_factory=list)
    """Why `cut` may be wrong even if `rows` is right."""
    learned: dict[str, bool] = field(default_factory=dict)
    """For the next batch's `Earlier`."""


def read(batch: Part, earlier: Earlier) -> Reading:
    """The best reading. Raises `Ambiguous` if there is none."""
    if not batch.firm:
        return _read_plain(batch)
    outermost = list(_outermost(batch))
    # A column's length is the number of examples. Only without one do sequences of arrays count.
    counts = anchors = [part.length for part in outermost if not part.children][:1]
    if not anchors:
        counts = [part.length for part in outermost if _was_examples(part, earlier)]
        counts += [column.length for column in batch.columns()]
        counts += [part.length for part in _sequences(batch)]
    for rows in dict.fromkeys(counts):
        if _fits(batch, reading := Reading(rows or 0), earlier):
            (_doubt_the_anchor if anchors else _doubt_the_sequences)(batch, reading, earlier)
            return reading
    raise Ambiguous(_disagreement(batch.columns()))


def guess(batch: Part) -> int:
    """For a batch that has no reading: the length of its first tensor that is not empty."""
    if fields(batch.value) is None:
        return 1  # An object such as a graph, whose arrays count its nodes and edges.
    columns = batch.columns() or list(_plain_columns(batch))
    columns.sort(key=lambda column: not isinstance(column.value, Tensor))
    return next((column.length for column in columns if column.length), 1)


def _read_plain(batch: Part) -> Reading:
    """A batch without arrays. Lists of lists give the count if there are any, else flat lists."""
    columns = list(_plain_columns(batch))
    telling = [column for column in columns if column.children or is_array(column.value)]
    if len({column.length for column in telling or columns}) != 1:
        raise Ambiguous(_disagreement(columns))
    first = (telling or columns)[0]
    cut = {column for column in columns if column.length == first.length}
    doubt = None if telling or not first.length else f"{first.path} may be one example or many"
    return Reading(first.length or 0, cut, doubt)


def _plain_columns(part: Part) -> Iterator[Part]:
    if part.length is not None and not _holds_plain_columns(part):
        yield part
    else:
        for child in part.children.values():
            yield from _plain_columns(child)


def _holds_plain_columns(part: Part) -> bool:
    """True of `(token_ids, labels)`, but not of a list of similar lists, which are examples."""
    nested = any(child.length is not None or child.children for child in part.children.values())
    return nested and (isinstance(part.value, tuple) or not _are_alike(part))


def _outermost(part: Part) -> Iterator[Part]:
    """The columns, and the sequences of items that are alike, but nothing inside those."""
    if part.firm and (not part.children or (part.length is not None and _are_alike(part))):
        yield part
    elif part.firm:
        for child in part.children.values():
            yield from _outermost(child)


def _sequences(batch: Part) -> list[Part]:
    """Those that hold columns, or else examples."""
    return [part for part in batch.walk() if part.firm and part.children and _can_be_cut(part)]


def _can_be_cut(part: Part) -> bool:
    """The tuple that is the whole batch holds columns, as `(x, y)` does."""
    return part.length is not None and not (part.is_batch and isinstance(part.value, tuple))


def _was_examples(part: Part, earlier: Earlier) -> bool:
    return type(part.value) is PerExample or (earlier.get(part.path, False) and _can_be_cut(part))


def _are_alike(sequence: Part) -> bool:
    return len({_kind(item) for item in sequence.children.values()} - {None}) <= 1


def _kind(part: Part) -> Any:
    """What examples have in common, however ragged. `None` goes with anything."""
    value = part.value
    if is_array(value):
        return value.ndim, value.dtype
    if value is None or part.length == 0:
        return None
    if is_sequence(value):
        first = next(iter(part.children.values()), None)
        return "sequence", _kind(first) if first else isinstance(value[0], str)
    return type(value) if part.children else isinstance(value, str)


def _fits(part: Part, reading: Reading, earlier: Earlier) -> bool:
    """Whether `part` can be taken as `reading.rows` examples. Adds to `reading` how."""
    whole = part.length == reading.rows
    is_plain = not part.firm and part.length is not None and not part.holds_array()
    if not part.children or (is_plain and (whole or not _holds_plain_columns(part))):
        if whole:
            reading.cut.add(part)
        elif is_array(part.value) and not part.firm:
            reading.ties.append(
                f"{part.path} has {part.length} rows, which may be shared or packed"
            )
        return whole or not part.firm

    inner = Reading(reading.rows)
    columns = all(_fits(child, inner, earlier) for child in part.children.values())
    examples = whole and _can_be_cut(part)
    examples = examples and (_are_alike(part) or not (columns or part.is_batch))
    if columns and examples:
        examples = _was_examples(part, earlier) or not part.firm
        if part.path not in earlier and not part.is_batch and reading.rows > 1:
            inner.ties.append(
                f"{part.path} has as many items as each item has rows, and may hold "
                f"{reading.rows} columns or {reading.rows} examples"
            )
    elif part.length is not None:
        reading.learned[part.path] = examples
    if examples:
        reading.cut.add(part)
    elif columns:
        reading.cut |= inner.cut
        reading.ties += inner.ties
        reading.learned |= inner.learned
    return examples or columns


def _doubt_the_anchor(batch: Part, reading: Reading, earlier: Earlier) -> None:
    """In `{"views": [a, b], "shared": pair}`, the two views may be columns and not examples."""
    first = next(_outermost(batch))
    if first.children and first in reading.cut and not _was_examples(first, earlier):
        sizes = {column.length for column in first.columns()}
        if len(sizes) == 1 and sizes != {reading.rows} and not _looks_like_examples(first):
            reading.doubt = f"{first.path} may hold {reading.rows} examples, or columns"


def _doubt_the_sequences(batch: Part, reading: Reading, earlier: Earlier) -> None:
    """For a batch in which sequences of arrays alone tell the number of examples."""
    sequences = _sequences(batch)
    cut = [part for part in sequences if part in reading.cut]
    reading.learned = {part.path: True for part in cut}
    if cut and len(reading.cut) == 1 and not _was_examples(cut[0], earlier):
        items = cut[0].children.values()
        no_batches = any(len({column.length for column in item.columns()}) > 1 for item in items)
        if reading.rows < _MANY and not no_batches:
            raise Ambiguous(_disagreement(batch.columns()))
    for part in [] if cut else [batch, *sequences]:
        if part.length is not None and _are_alike(part) and _looks_like_examples(part):
            reading.doubt = (
                f"{part.path} may hold {part.length} columns of {reading.rows} examples, or "
                f"{part.length} examples"
            )


def _looks_like_examples(sequence: Part) -> bool:
    """Whether it is unlike the `[x, y]` or `[ids, mask, labels]` that a `DataLoader` makes."""
    items = list(sequence.children.values())
    arrays = [item.value for item in items if is_array(item.value)]
    is_list = not isinstance(sequence.value, tuple)
    if not arrays:  # A `DataLoader` puts strings in tuples.
        return is_list and not all(isinstance(i.value, tuple) and not i.children for i in items)
    first, ragged = arrays[0], len({array.shape[1:] for array in arrays}) > 1
    if first.ndim > 2 and len(first) in (1, 3):  # Channels.
        return ragged or (is_list and first.ndim == 3)
    most = 1 if first.ndim == 1 else 2 if "float" in str(first.dtype) else 3
    return is_list and (len(items) > most or (ragged and first.ndim == 3))


def _disagreement(columns: list[Part]) -> str:
    if not columns:
        return "it holds no tensor, array or list"
    firsts: dict[int | None, str] = {}
    for column in columns:
        firsts.setdefault(column.length, f"{column.path} has {column.length}")
    return f"its leading sizes disagree: {listing(firsts.values())}"
