"""One short traceback for a cell that failed on several ranks."""

import contextlib
import traceback
from pathlib import Path
from typing import NamedTuple

import IPython
import torch

from funcshard.functional.messages import listing
from funcshard.parallel.coordinator import RankTraceback
from funcshard.parallel.world import rank

_TORCH = Path(torch.__file__).parent
_PLUMBING = (
    Path(__file__).parents[1],
    Path(IPython.__file__).parent,
    Path(contextlib.__file__),
    _TORCH / "_functorch",
    _TORCH / "nn/modules/module.py",
)


class Failure(NamedTuple):
    summary: str
    trace: str
    echo: bool
    """Whether this rank raised only because another had."""


class CellError(RuntimeError):
    """What the kernel raises when its ranks did. The kernel's own frames would say nothing."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


class CellInterrupt(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def describe(error: BaseException) -> Failure:
    """On a rank: its own exception, without the frames that only pass calls along."""
    frames = traceback.extract_tb(error.__traceback__)
    echo = isinstance(error.__cause__, RankTraceback)
    if echo and error.__context__ and str(error.__cause__).startswith(f"on rank {rank()}\n"):
        error, echo = error.__context__, False  # All ranks raised a copy of this one.
        frames += traceback.extract_tb(error.__traceback__)
    report = traceback.TracebackException.from_exception(error)
    kept = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _PLUMBING))]
    if frames and frames[-1] not in kept and not (frames[-1].line or "").startswith("raise"):
        kept.append(frames[-1])  # An error that nobody meant to raise needs its place.
    report.stack = traceback.StackSummary.from_list(kept)
    return Failure(f"{type(error).__name__}: {error}", "".join(report.format()), echo)


def explain(failures: dict[int, Failure]) -> str:
    """In the kernel: the first cause in full, and a line for each that differs from it."""
    causes = {r: failure for r, failure in sorted(failures.items()) if not failure.echo}
    groups: dict[str, list[int]] = {}
    for number, failure in (causes or failures).items():
        groups.setdefault(failure.summary, []).append(number)
    first, *others = groups.values()
    lines = [f"On {name_ranks(first)}:", failures[first[0]].trace.rstrip()]
    lines += [f"On {name_ranks(ranks)}: {failures[ranks[0]].summary}" for ranks in others]
    return "\n".join(lines)


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks)}"
