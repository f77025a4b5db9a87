"""Selectors: every way to name leaves becomes one predicate here."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from funcshard.runtime.messages import listing

Predicate = Callable[[str, Tensor], object]
Selector = str | Sequence[str] | Predicate


def as_predicate(selector: Selector) -> Predicate:
    if callable(selector) and not hasattr(selector, "parameters"):
        return selector
    globs = _globs(selector)
    return lambda name, _: any(fnmatchcase(name, glob) for glob in globs)


def select(
    selector: Selector, leaves: Mapping[str, Tensor], aliases: Mapping[str, Sequence[str]]
) -> list[str]:
    """The leaves that match by any of their names. A glob that matches none raises."""
    matches = as_predicate(selector)
    if complaints := unmatched(selector, [alias for name in leaves for alias in aliases[name]]):
        raise ValueError(complaints[0])
    return [
        name
        for name, leaf in leaves.items()
        if any(matches(alias, leaf) for alias in aliases[name])
    ]


def unmatched(selector: Selector, names: list[str]) -> list[str]:
    """A message for each glob that matches none of `names`."""
    return [
        f"The glob {glob!r} matches no parameter. {_advice(glob, names)}"
        for glob in ([] if callable(selector) else _globs(selector))
        if not any(fnmatchcase(name, glob) for name in names)
    ]


def _globs(selector: object) -> list[str]:
    globs = list(selector) if isinstance(selector, list | tuple | set | frozenset) else [selector]
    strings = [glob for glob in globs if isinstance(glob, str)]
    if len(strings) < len(globs):
        raise TypeError(
            "A selector is a glob such as 'head.*', a list of globs, or a function of "
            f"(name, tensor). This {type(selector).__name__} is none of them."
        )
    return strings


def _advice(glob: str, names: list[str]) -> str:
    core = glob.strip("*.")
    if containing := [name for name in names if fnmatchcase(name, f"*{core}*")]:
        return f"A glob must match the whole name: '*{core}*' matches {listing(containing, 3)}."
    # A glob usually quotes a few components of a name, so compare it with as many.
    width = core.count(".") + 1
    owners: dict[str, str] = {}
    for name in names:
        parts = name.split(".")
        for start in range(max(len(parts) - width + 1, 1)):
            owners.setdefault(".".join(parts[start : start + width]), name)
    close = dict.fromkeys(owners[piece] for piece in difflib.get_close_matches(core, owners))
    if close:
        return f"Close names: {listing(close)}."
    return f"The model has: {listing(names) or 'no parameters'}."
