"""Runs cases in rank processes, so that a hang or a crash costs one case and not the rest."""

import os
import signal
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from funcshard.launcher.launch import Ranks
from tests.support.plain import assert_identical


def run_groups(groups, device, only, case_limit, total_limit):
    """Prints a line for each case, and returns how many passed, failed and were skipped."""
    deadline = time.monotonic() + total_limit
    tally = Counter()
    for group in groups:
        ranks = None
        for case in group.cases:
            name, started = f"{group.name}: {case}", time.monotonic()
            if only and not any(text in name for text in only):
                continue
            if reason := group.skip or case.skip:
                outcome, detail = "skipped", reason
            elif started >= deadline:
                outcome, detail = "failed", "no time was left to run it"
            else:
                ranks = ranks or _start(group)
                try:
                    with _time_limit(min(case_limit, deadline - started)):
                        first, *others = ranks.run(case.check, device, *case.args)
                    for other in others:
                        assert_identical(other, first)
                    outcome = "passed"
                except Exception as error:
                    print(traceback.format_exc())
                    outcome = "failed"
                    # The ranks may be out of step, and a CUDA error spoils its process for good.
                    if group.ranks > 1 or not isinstance(error, AssertionError):
                        ranks.close()
                        ranks = None
                detail = f"{time.monotonic() - started:.1f} s"
            tally[outcome] += 1
            print(f"{outcome:8}{name} ({detail})", flush=True)
        if ranks:
            ranks.close()
    return tally


def _start(group):
    with mock.patch.dict(os.environ, group.environment):
        ranks = Ranks(group.ranks)
    if group.prepare:
        ranks.run(group.prepare)
    return ranks


class Overdue(Exception):
    """Not a `TimeoutError`: that is an `OSError`, which the launcher takes for a lost rank."""


@contextmanager
def _time_limit(seconds):
    def expire(*_):
        raise Overdue(f"The case took more than {seconds:g} s.")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
