"""One short traceback for a cell that failed on several ranks."""

import traceback
from typing import NamedTuple

from funcshard.distributed.relay import RankTraceback
from funcshard.distributed.world import rank
from funcshard.runtime.messages import listing
from funcshard.runtime.tracebacks import filtered_traceback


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
    frames = traceback.extract_tb(filtered_traceback(error))
    echo = isinstance(error.__cause__, RankTraceback)
    if echo and error.__context__ and str(error.__cause__).startswith(f"on rank {rank()}\n"):
        error, echo = error.__context__, False  # All ranks raised a copy of this one.
        frames += traceback.extract_tb(filtered_traceback(error))
    report = traceback.TracebackException.from_exception(error)
    report.stack = frames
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


def locate(failures: dict[int, Failure]) -> str:
    """In the kernel: where an interrupt found one rank. The others may have been elsewhere."""
    placed = {r: failure for r, failure in failures.items() if "File " in failure.trace} or failures
    first = min(placed, key=lambda number: (placed[number].echo, number))
    return explain({first: failures[first]})


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks)}"
