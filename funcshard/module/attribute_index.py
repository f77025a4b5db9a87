"""Reading the plain attributes of all modules at once.

A step does that several times, and a model with adapters has thousands of modules. So the places
are listed once, and then read without a loop in Python.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
from operator import getitem
from typing import Any, NamedTuple

from torch import nn

MODULE_INTERNALS = frozenset(vars(nn.Module()))

_KEPT_LISTINGS = 4
"""Recomputing and compiling add a `forward` to some modules for a while."""


class _Listing(NamedTuple):
    holders: list[dict[str, Any]]
    keys: list[str]
    starts: list[int]
    """Where each module's attributes begin, and where the last one's end."""


class Reading(NamedTuple):
    listing: _Listing
    values: list[Any]

    def of_module(self, number: int) -> dict[str, Any]:
        span = slice(*self.listing.starts[number : number + 2])
        return dict(zip(self.listing.keys[span], self.values[span], strict=True))

    def places(self, kinds: set[type]) -> Iterator[tuple[dict[str, Any], str]]:
        """Of the values whose type is one of `kinds`."""
        chosen = compress(range(len(self.values)), map(kinds.__contains__, map(type, self.values)))
        return ((self.listing.holders[index], self.listing.keys[index]) for index in chosen)


class AttributeIndex:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._dicts = list(map(vars, modules))
        self._listings: dict[tuple[int, ...], _Listing] = {}

    def read(self) -> Reading:
        """A listing is complete if each module has all its keys, and as many as it had."""
        sizes = tuple(map(len, self._dicts))
        try:
            return self._read(self._listings[sizes])
        except KeyError:
            if len(self._listings) == _KEPT_LISTINGS:
                self._listings.clear()
            keys = [[key for key in each if key not in MODULE_INTERNALS] for each in self._dicts]
            self._listings[sizes] = _Listing(
                [holder for holder, own in zip(self._dicts, keys, strict=True) for _ in own],
                [key for own in keys for key in own],
                [0, *accumulate(map(len, keys))],
            )
        return self._read(self._listings[sizes])

    @staticmethod
    def _read(listing: _Listing) -> Reading:
        return Reading(listing, list(map(getitem, listing.holders, listing.keys)))
