"""The schedule: the list of gathers and reductions that all ranks issue in a microbatch.

Every rank issues the whole list in order, whatever path it takes, so nothing has to be announced.
It discards a gather that it does not need, and adds nothing to a reduction that it has no gradient
for. A rank that needs something else first issues the rest of the list, and then announces that.

The list is learned. It starts empty, takes in what ranks had to announce, and drops what none has
needed for a while. It is kept as text, which is how ranks compare it and checkpoints store it.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache, reduce
from operator import and_
from typing import NamedTuple

Request = tuple[str, int]
"""A kind of transfer, and the number of its bucket or unit."""

Schedules = Mapping[str, str]

MAX_ENTRIES = 4096
_MAX_SCHEDULES = 8
_PATIENCE = 16
"""An entry is dropped once no rank has needed it in this many passes in a row."""

_ENTRY = re.compile(r"([a-z0-9]{1,16}):(\d{1,9})(?:\*(\d{1,2}))?")


class Entry(NamedTuple):
    request: Request
    idle: int = 0
    """For how many passes no rank has needed it."""


class _Index(NamedTuple):
    entries: list[Entry]
    requests: list[Request]
    of_kind: dict[str, list[int]]
    """The positions of the entries of each kind."""


class Schedule:
    """A rank's passes over one list. `sizes` says how many requests there are of each kind."""

    def __init__(self, text: str, sizes: Mapping[str, int]) -> None:
        self._sizes = tuple(sizes.items())
        self.start(text)

    def start(self, text: str) -> None:
        """Begin a pass over another list."""
        self._set(text)
        self.rewind()

    def _set(self, text: str) -> None:
        self.text, self._index = text, _indexed(text, self._sizes)
        self._position = len(self._index.entries)

    def rewind(self) -> None:
        """Begin a pass. All ranks do this at the same point."""
        self._position, self._needed, self._missed = 0, 0, False
        self._trace: list[Request] = []
        self.recording = True

    def upcoming(self) -> Request | None:
        """The next entry, or `None` at the end of the list."""
        requests, position = self._index.requests, self._position
        return requests[position] if position < len(requests) else None

    def to_come(self, kind: str, skip: int = 0) -> Iterator[int]:
        """The numbers of the entries of `kind` that have not been issued, but the first `skip`."""
        positions = self._index.of_kind.get(kind, ())
        for at in range(bisect_left(positions, self._position) + skip, len(positions)):
            yield self._index.requests[positions[at]][1]

    def distance(self, request: Request) -> int | None:
        """How many entries must be issued to get to `request` and issue that, if it is to come."""
        with suppress(ValueError):
            return self._index.requests.index(request, self._position) - self._position + 1
        return None

    def advance(self, needed: bool) -> None:
        if needed:
            self._needed |= 1 << self._position
            self.record(self._index.requests[self._position])
        self._position += 1

    def record(self, request: Request, missed: bool = False) -> None:
        """Note that this rank needed `request`. It is `missed` if it took a round to get it."""
        if self.recording and len(self._trace) < MAX_ENTRIES:
            self._trace.append(request)
            self._missed |= missed

    def report(self) -> tuple[bool, str]:
        """Whether this rank missed anything in this pass, and a mask of what it did not need."""
        return self._missed, f"{~self._needed & (1 << len(self._index.entries)) - 1:x}"

    def trace(self) -> str:
        return _text(map(Entry, self._trace))

    def learn(self, masks: Iterable[str], traces: Iterable[str]) -> None:
        """End a pass, given all ranks' reports, and their traces if any has missed something."""
        idle, old = reduce(and_, (int(mask, 16) for mask in set(masks))), self._index.entries
        paths = [parse(trace) for trace in sorted(set(traces), key=lambda text: (-len(text), text))]
        if not (idle or paths or "*" in self.text):
            return
        aged = [Entry(r, count + 1 if idle >> at & 1 else 0) for at, (r, count) in enumerate(old)]
        entries = [entry for entry in aged if entry.idle < _PATIENCE]
        if paths:
            # Paths that never repeat would make the list longer without end.
            distinct = {entry.request for path in (entries, *paths) for entry in path}
            limit = min(2 * (max(map(len, paths)) + len(distinct)), MAX_ENTRIES)
            entries, complete = _merged([entries, *paths], limit)
            entries = entries if complete else _merged(paths, limit)[0]
        self._set(_text(entries))


def with_latest(schedules: Schedules, latest: Schedules) -> Schedules:
    """Merge the two, and drop the empty schedules and the least recently used."""
    older = {key: text for key, text in schedules.items() if key not in latest}
    return dict([item for item in (older | dict(latest)).items() if item[1]][-_MAX_SCHEDULES:])


def parse(text: str) -> list[Entry]:
    matches = [_ENTRY.fullmatch(word) for word in text.split(maxsplit=MAX_ENTRIES)]
    if not all(matches) or len(matches) > MAX_ENTRIES:
        raise ValueError("bad schedule")
    return [Entry((m[1], int(m[2])), int(m[3] or 0)) for m in matches if m]


def _text(entries: Iterable[Entry]) -> str:
    return " ".join(f"{kind}:{index}" + f"*{idle}" * (idle > 0) for (kind, index), idle in entries)


@lru_cache(maxsize=2 * _MAX_SCHEDULES)
def _indexed(text: str, sizes: tuple[tuple[str, int], ...]) -> _Index:
    size_of = dict(sizes)
    entries = [
        entry for entry in parse(text) if entry.request[1] < size_of.get(entry.request[0], 0)
    ]
    requests = [entry.request for entry in entries]
    of_kind = {kind: [at for at, r in enumerate(requests) if r[0] == kind] for kind in size_of}
    return _Index(entries, requests, of_kind)


def _merged(paths: Sequence[list[Entry]], limit: int) -> tuple[list[Entry], bool]:
    """A list that has each path in order, or as many as fit. Also returns whether all did."""
    entries: list[Entry] = []
    for path in paths:
        have, want = [e.request for e in entries], [e.request for e in path]
        rest = iter(have)
        if all(request in rest for request in want):
            continue
        longer = []
        for change, a, b, c, d in SequenceMatcher(None, have, want, autojunk=False).get_opcodes():
            longer += path[c:d] if change == "equal" else entries[a:b] + path[c:d]
        if len(longer) > limit:
            return entries, False
        entries = longer
    return entries, True
