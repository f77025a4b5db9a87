"""After a failure, finding the rank that caused it.

The rank that one was waiting for may only have been waiting for a third. So each rank that notices
a failure checks in at the rendezvous store and hangs up, which wakes those that wait for it. They
do the same, and whoever has not checked in at the end is at fault.
"""

import json
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from funcshard.distributed.job.groups import abort

T = TypeVar("T")

GRACE = 10.0
"""How many seconds the other ranks get to check in."""

_UNANSWERED_TAG = 0x5F6


class FailureDetector:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._size = group.rank(), group.size()
        self._store: Any = dist.PrefixStore("failures", group.get_group_store())
        self.report(None)
        self.ask_for_help(-1)

    def report(self, report: Any) -> None:
        """Publish this rank's status in the store, for ranks that are blocked outside a round."""
        _ask(lambda: self._store.set(f"report {self._rank}", json.dumps(report)), GRACE)

    def reports(self) -> dict[int, Any]:
        """The other ranks' statuses. If the store does not answer, rank 0 counts as silent."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        texts = _ask(lambda: self._store.multi_get([f"report {rank}" for rank in others]), GRACE)
        return dict(zip(others, map(json.loads, texts), strict=True)) if texts else {0: None}

    def ask_for_help(self, call: int) -> None:
        """Say that this rank waits at the meeting after `call`, to read what the others hold."""
        with suppress(dist.DistError):  # The meeting will tell which rank is gone.
            self._store.set("help", str(call))

    def is_asked_for_help(self, call: int) -> bool:
        return _ask(lambda: self._store.get("help"), GRACE) == str(call).encode()

    def has_begun(self) -> bool:
        """Whether some rank has noticed a failure."""
        try:
            return self._store.check(["present"])
        except dist.DistError:  # The rank that hosts the store is gone.
            return True

    def diagnose(
        self, suspects: Collection[int], stalled_for: float | None, hang_up: Callable[[], None]
    ) -> str:
        """Check in, hang up, and return a message that all ranks which reach the store share."""
        checked_in = _ask(lambda: self._check_in(stalled_for), GRACE)
        hang_up()
        if not checked_in:  # The store is in rank 0, or in the launcher on its host.
            return _explain([0], stalled_for)
        return _ask(lambda: self._verdict(suspects), GRACE * 1.5) or _explain(suspects, stalled_for)

    def declare(self, verdict: str) -> None:
        """Publish a known cause, so that the other ranks need not wait for check-ins."""
        _ask(lambda: (self._store.compare_set("verdict", "", verdict), self._check_in(None)), GRACE)

    def _check_in(self, stalled_for: float | None) -> bool:
        if stalled_for is not None:
            self._store.set("stalled for", str(stalled_for))
        self._store.append("present", f"{self._rank} ")
        return self._store.check(["present"])  # Writes are asynchronous, and a read flushes them.

    def _verdict(self, suspects: Collection[int]) -> str:
        store, deadline = self._store, time.monotonic() + GRACE
        while True:
            absent = set(range(self._size)) - set(map(int, store.get("present").split()))
            if len(absent) <= 1 or store.check(["verdict"]) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        stalled_for = float(store.get("stalled for")) if store.check(["stalled for"]) else None
        # A rank in a long forward pass is absent too, but nobody suspects it of having died.
        verdict = _explain(absent.intersection(suspects) or absent, stalled_for)
        return store.compare_set("verdict", "", verdict).decode()


def hang_up(groups: Collection[dist.ProcessGroup]) -> None:
    """End the transfers that are under way, here and on the ranks that they connect to."""
    for group in groups:
        # gloo ignores an abort, but closes all of a group's connections when a receive times out.
        for peer in set(range(group.size())) - {group.rank()}:
            with suppress(RuntimeError):
                never = group.recv([torch.empty(1, device="cpu")], peer, _UNANSWERED_TAG)
                never.wait(timedelta(milliseconds=1))
    abort(groups)  # NCCL ends its kernels, so a host that waits for the GPU goes on.


def _ask(question: Callable[[], T], patience: float) -> T | None:
    """Call the store, or return `None` after `patience` seconds: its host may be the dead rank."""
    answers = []

    def ask() -> None:
        with suppress(dist.DistError):
            answers.append(question())

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(patience)
    return answers[0] if answers else None


def _explain(ranks: Collection[int], stalled_for: float | None) -> str:
    names = " and ".join(f"rank {rank}" for rank in sorted(ranks)) or "another rank"
    if stalled_for is None:
        return f"Lost {names}: its process ended. Its own output should say why."
    return (
        f"No answer from {names} for {stalled_for:g} s. Every rank must make the same "
        "funcshard calls. If it is only slow, raise `timeout` in fs.init."
    )
