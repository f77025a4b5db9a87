"""Batches: dealing them out to ranks, cutting them into microbatches, and moving them."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcshard.data import fingerprints
from funcshard.data.containers import SCALARS, PerExample, fields, is_array, is_sequence, replaced
from funcshard.data.parts import Part, parse
from funcshard.data.rows import Ambiguous, Reading, guess, read
from funcshard.distributed.world import rank, world_size
from funcshard.runtime.device import upload
from funcshard.runtime.interrupts import interruptible
from funcshard.runtime.messages import check_count
from funcshard.runtime.tracebacks import filtered

_TO_SPLIT = (
    "Stack the examples along dim 0 and pass what they share as a further argument of the step, or "
    "split the batch yourself and pass fs.Microbatches(parts)."
)
_END = object()

Shared = MutableMapping[str, str]
"""By path, the `repr` of the sequence that was last found to be shared, or else `_CUT`. It stays so
in a batch that could be read either way, such as a rank's share or the last of an epoch."""
_CUT = ""

_shared_by_shard_batch: dict[str, str] = {}
_earlier_in_shard_batch: dict[str, bool] = {}


class Microbatches:
    """A batch that is split already: each item of `iterable` is one microbatch on this rank.

    Items are never split, whatever the step's `microbatches=`. They are drawn one at a time, so
    an `eval_step` can cover a whole loader. Ranks may have different numbers of them, or none.

    >>> import torch, funcshard as fs
    >>> evaluate = fs.eval_step(lambda model, x: model(x).mean())
    >>> parts = (torch.ones(rows, 2) for rows in (3, 1, 5))
    >>> evaluate(fs.init(torch.nn.Linear(2, 1)), fs.Microbatches(parts)).weight
    9.0
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        iterates = isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
        if not iterates or isinstance(iterable, Mapping | str):
            raise TypeError(
                "fs.Microbatches takes a list, loader or generator of microbatches, not a "
                f"{type(iterable).__name__}. For a single one, write fs.Microbatches([batch])."
            )
        self._iterable = iterable

    def __iter__(self) -> Iterator[Any]:
        return iter(self._iterable)


class Guess(int):
    """A number of examples that may be wrong. That matters only for a mean over the examples."""

    doubt: str


class NoExamples(int):
    """The 1 that a batch of mere settings weighs."""


class Split(NamedTuple):
    """A rank's microbatches that are not empty, each with its number of examples."""

    parts: Iterable[tuple[Any, int]]
    size: int | None
    """How many there are, if that is known before they are drawn."""


class Splitter:
    """Splits one step function's batches."""

    def __init__(self, microbatches: int | str) -> None:
        self.is_auto = microbatches == "auto"
        if not self.is_auto:
            check_count("microbatches, unless it is 'auto',", microbatches)
        self.count = 1 if self.is_auto else int(microbatches)
        self._earlier: dict[str, bool] = {}
        # A step sees only a rank's share, so it also goes by what `shard_batch` saw in the whole.
        self._shared: Shared = ChainMap({}, _shared_by_shard_batch)

    def __call__(self, batch: Any, count: int | None = None) -> Split:
        wanted = count or self.count
        if isinstance(batch, Microbatches):
            drawn = self._drawn(batch)
            if not isinstance(batch._iterable, list | tuple):
                return Split(drawn, None)
            return Split(parts := list(drawn), len(parts))
        if batch is None or wanted == 1:
            parts = [(batch, rows)] if (rows := self._count(batch)) else []
            return Split(parts, len(parts))
        parsed = _parse(batch)
        reading = _reading_to_split(parsed, self._earlier, self._shared)
        count = min(wanted, reading.rows)
        shares = (share_of(reading.rows, index, wanted) for index in range(count))
        return Split([(parsed.take(reading.cut, s), s.stop - s.start) for s in shares], count)

    def _drawn(self, microbatches: Microbatches) -> Iterator[tuple[Any, int]]:
        items = interruptible(iter, microbatches)
        while (item := interruptible(next, items, _END)) is not _END:
            if rows := self._count(item):
                yield item, rows

    def _count(self, batch: Any) -> int:
        if batch is None:
            return 0
        if (rows := _rows_of_tensors(batch)) is not None:
            return rows
        parsed = _parse(batch)
        try:
            reading = read(parsed, self._earlier)
        except Ambiguous as reason:
            return NoExamples(1) if _holds_only_settings(parsed) else _guess(guess(parsed), reason)
        self._earlier |= reading.learned
        lists = (part for part in parsed.walk() if _may_be_data(part, self._shared))
        if not reading.rows and (left := next(lists, None)):
            return _guess(left.length or 0, f"{left.path} has items, but the rest has none")
        return _guess(reading.rows, reading.doubt) if reading.doubt else reading.rows


def _guess(rows: int, doubt: object) -> Guess:
    count = Guess(rows)
    count.doubt = str(doubt)
    return count


@filtered
def shard_batch(batch: Any, *, like: Any = None) -> Any:
    """This rank's rows of a global batch. The last ranks may get one row fewer, or none.

    All ranks must pass the same batch. The next step raises if they have not. With `like`, a
    state, the ranks of each of its `context_parallel` groups get the same rows.
    """
    if isinstance(batch, Microbatches):
        raise TypeError(
            "fs.Microbatches holds this rank's own microbatches, which are never split. Give each "
            "rank its own items, or write fs.Microbatches(map(fs.shard_batch, loader))."
        )
    index, count = place_among_groups(like)
    if batch is None or count == 1:
        return batch
    parsed = _parse(batch)
    reading = _reading_to_split(parsed, _earlier_in_shard_batch, _shared_by_shard_batch)
    fingerprints.note_columns([part for part in parsed.walk() if part in reading.cut])
    rows = share_of(reading.rows, index, count)
    share = parsed.take(reading.cut, rows)
    if any(part.firm and part.children for part in reading.cut) and not _is_clear(share, rows):
        return parsed.take(reading.cut, rows, mark=True)
    return share


def _is_clear(share: Any, rows: slice) -> bool:
    """Whether a step would find the same examples in `share`, without being told."""
    try:
        reading = read(parse(share), {})
    except Ambiguous:
        return False
    return reading.rows == rows.stop - rows.start and not (reading.doubt or reading.ties)


def place_among_groups(like: Any) -> tuple[int, int]:
    """The number of this rank's group, among those that divide a batch, and how many there are."""
    if like is not None and not hasattr(like, "context_parallel"):
        raise TypeError(
            f"like must be the State that fs.init returns, not a {type(like).__name__}."
        )
    size = 1 if like is None else like.context_parallel
    return rank() // size, world_size() // size


def share_of(rows: int, index: int, parts: int) -> slice:
    size, extra = divmod(rows, parts)
    start = index * size + min(index, extra)
    return slice(start, start + size + (index < extra))


def to_device(batch: Any, device: torch.device) -> Any:
    """Also rebuilds the containers, so a loss function that pops a key spoils nothing.

    Plain objects arrive as they are, and so do lists without tensors, such as one to log into.
    """
    if isinstance(batch, Tensor):
        return upload(batch, device)
    if type(batch) is dict:
        return {key: to_device(child, device) for key, child in batch.items()}
    plain = is_sequence(batch) and type(batch) is not PerExample
    if (plain and SCALARS.issuperset(map(type, batch))) or (children := fields(batch)) is None:
        return batch
    moved = {key: to_device(child, device) for key, child in children.items()}
    changes = {key: child for key, child in moved.items() if child is not children[key]}
    is_kept = isinstance(batch, SimpleNamespace) or (plain and not any(map(is_array, batch)))
    return batch if is_kept and not changes else replaced(batch, changes)


def tensors_of(batch: Any) -> list[Tensor]:
    if _rows_of_tensors(batch) is not None:
        return list(batch.values()) if type(batch) is dict else [batch]
    return [part.value for part in parse(batch).walk() if isinstance(part.value, Tensor)]


def _rows_of_tensors(batch: Any) -> int | None:
    """A tensor, or a dict of tensors of one length, can be read only one way, without parsing."""
    columns = batch.values() if type(batch) is dict else [batch]
    sizes = {each.size(0) if isinstance(each, Tensor) and each.ndim else None for each in columns}
    return sizes.pop() if len(sizes) == 1 else None


def _reading_to_split(batch: Part, earlier: dict[str, bool], shared: Shared) -> Reading:
    try:
        reading = read(batch, earlier)
    except Ambiguous as reason:
        raise ValueError(f"The batch cannot be split, since {reason}. {_TO_SPLIT}") from None
    doubts = [reading.doubt, *reading.ties]
    for part in _beside_arrays(batch, reading) if batch.firm else ():
        if part not in reading.cut:
            shared[part.path] = repr(part.value)
        elif part.path in shared and shared[part.path] == repr(part.value):
            reading.cut.remove(part)
        elif reading.rows in (2, 3) and _is_numbers(part) and shared.get(part.path) != _CUT:
            doubts.append(f"{part.path} may have an item for each example, or be a size or colour")
        elif reading.rows > 1:
            shared[part.path] = _CUT
    if doubt := next(filter(None, doubts), None):
        raise ValueError(f"The batch cannot be split, since {doubt}. {_TO_SPLIT}")
    earlier |= reading.learned
    return reading


def _beside_arrays(part: Part, reading: Reading) -> Iterator[Part]:
    """The sequences that are split or shared by their length alone."""
    is_whole = part in reading.cut or not any(inner in reading.cut for inner in part.walk())
    if part.length and not part.firm and is_whole:
        if not part.holds_array():
            yield part
    elif part not in reading.cut:
        for child in part.children.values():
            yield from _beside_arrays(child, reading)


def _is_numbers(part: Part) -> bool:
    return is_sequence(part.value) and {int, float}.issuperset(map(type, part.value))


def _may_be_data(part: Part, shared: Shared) -> bool:
    """Whether a list beside empty arrays holds more than settings."""
    is_list = isinstance(part.value, list) and not part.firm and not _is_numbers(part)
    return is_list and shared.get(part.path) != repr(part.value)


def _holds_only_settings(batch: Part) -> bool:
    """Such a batch has no examples, so it weighs 1 on every rank."""
    leaves = (part for part in batch.walk() if not part.children)
    return all(p.length is None and type(p.value) in {*SCALARS, dict, Tensor} for p in leaves)


def _parse(batch: Any) -> Part:
    parsed = parse(batch)
    for part in parsed.walk():
        if isinstance(part.value, Microbatches):
            raise TypeError(f"fs.Microbatches must be the whole batch, but it is at {part.path}.")
    return parsed
