"""Announcements: how ranks that take different paths still agree on what to communicate.

All communication happens in a collective call, as a series of rounds. In a round every rank
announces one of three things, and hears what all the others announced:

- `need`: it cannot go on until these requests, such as "reduce bucket 3", are served;
- `value`: it is done for now, and has this to tell;
- `failed`: it raised.

All ranks then serve the union of the requests in sorted order, so their collectives always match.
A rank that is done keeps serving until all are. A failure is raised on all ranks in that round.

A round serves one kind of request, and gathers go before reductions. So gradients are summed in
the same order whatever was prefetched, and the same seed gives the same bits.

A rank may `post` a request and work on. That round ends when the rank next talks to the others,
so it can be one round ahead of them, and their small delays do not add up.

Ctrl-C is raised before a rank announces something, so it reaches the others like any failure. Other
signals' handlers mostly run between calls. Where one makes a collective call or raises, the other
ranks run theirs, since they may have got the signal later or not at all.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from funcshard.functional.messages import digest
from funcshard.runtime.channel import Channel
from funcshard.runtime.groups import is_ahead
from funcshard.runtime.interrupts import (
    being_handled,
    deliver,
    follow,
    guard_new_handlers,
    held,
    signal_behind,
)
from funcshard.runtime.tracebacks import format_error

Request = tuple[str, int]

# One rank's exception is raised on all as the first of these types that fits it, so that an
# `except` clause takes the same branch everywhere. Any other becomes a RuntimeError.
_KINDS: tuple[type[BaseException], ...] = (
    KeyboardInterrupt,
    torch.OutOfMemoryError,
    NotImplementedError,
    FloatingPointError,
    ZeroDivisionError,
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    OSError,
    KeyError,
    IndexError,
    AssertionError,
    AttributeError,
    MemoryError,
    TypeError,
    ValueError,
)
_TORN = "The ranks cannot go on, and must restart from a checkpoint. In the midst of a transfer, {}"


class RankTraceback(Exception):
    """The `__cause__` of an error from another process. It holds the traceback from there."""


class _Round(NamedTuple):
    messages: list[dict[str, Any]]
    served: set[Request]


class Coordinator:
    """Leads one call that all ranks make. Without a channel there is only this rank."""

    def __init__(self, channel: Channel | None, serial: int, name: str, timeout: float) -> None:
        self.serial = serial
        self.timeout = timeout
        self.rounds = 0
        """How many rounds have been heard. Each proves that all ranks served the one before."""
        self._channel = channel
        self._intact = True
        self._posted: tuple[Sequence[Request], bytes] | None = None
        self._names = [name]
        self._servers: dict[str, Callable[[int], None]] = {}
        self._verdict: BaseException | None = None

    @property
    def intact(self) -> bool:
        """Whether the error in hand may be answered with another attempt. It may not once a rank
        has failed or a request was cut short, or if it is that of a signal's handler."""
        return self._intact and signal_behind(sys.exception()) is None

    @property
    def servers(self) -> int:
        """How many kinds of request are being served."""
        return len(self._servers)

    @contextmanager
    def serving(self, kind: str, server: Callable[[int], None]) -> Iterator[None]:
        """Answer each request `(kind, index)` with `server(index)`, whichever rank makes it."""
        outer = self._servers
        self._servers = {**outer, kind: server}
        try:
            yield
        finally:
            try:
                self.flush()  # After an error too, since the other ranks will serve it.
            finally:
                self._servers = outer

    @contextmanager
    def within(self, name: str) -> Iterator[None]:
        """A call inside this one, which all ranks must make as well."""
        self.flush()
        self._names.append(name)
        try:
            self.exchange()
            yield
        finally:
            self._names.pop()

    def request(self, needs: Sequence[Request]) -> None:
        """Have all ranks serve `needs`, which are of one kind, and whatever the others need."""
        self.flush()
        while not self._round({"need": needs}).served.issuperset(needs):
            pass

    def post(self, needs: Sequence[Request]) -> None:
        """Like `request`, except that `needs` are served only at the next call."""
        self.flush()
        self._raise_verdict()
        deliver()
        assert self._channel is not None
        self._posted = needs, self._channel.post(self._message({"need": needs}))

    def flush(self) -> None:
        """Wait until what was posted has been served."""
        if self._posted is not None:
            (needs, sent), self._posted = self._posted, None
            if not self._round({"need": needs}, sent).served.issuperset(needs):
                self.request(needs)

    def exchange(self, value: Any = None) -> list[Any]:
        """Serve the other ranks until all have called this. Returns every rank's `value`."""
        self.flush()
        while True:
            messages, served = self._round({"value": value})
            if not served:
                return [message["value"] for message in messages]

    def agree(self, value: object, otherwise: str) -> None:
        """Raise on all ranks unless their `value`s have the same `repr`."""
        if len(set(self.exchange(digest(value)))) > 1:
            raise ValueError(otherwise)

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """Wait until all ranks are here. The block may then call collectives directly."""
        guard_new_handlers()
        self.exchange()
        with held():
            yield

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks of `error`. Raises in its place unless all ranks have their own."""
        channel = self._channel
        if channel is None or self._verdict is not None:
            return
        if channel.lost:  # A collective of the user's says only that its connection was closed.
            if isinstance(error, RuntimeError) and str(error) != channel.lost:
                raise RuntimeError(channel.lost) from error
            return
        kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
        text = f"{type(error).__name__}: {error}"[:4000]
        trace = format_error(error)[-8000:]
        number = signal_behind(error)
        channel.failure = failure = f"rank {channel.rank} failed with {text}"
        try:
            with held():
                messages = self._exchange({"failed": [kind, text, trace], "signal": number})
        except RuntimeError as lost:
            if number is not None:  # Such as an exit, which the other ranks were quicker with.
                return
            if failure not in str(lost):
                raise RuntimeError(f"{lost} Before that, {failure}") from error
            raise
        finally:
            channel.failure = None
        if number is None and not all("failed" in message for message in messages):
            raise self._relayed(messages)

    def _raise_verdict(self) -> None:
        if self._verdict is not None:  # The user's code swallowed it.
            raise self._verdict

    def _round(
        self, body: dict[str, Any], sent: bytes | None = None, followed: bool = False
    ) -> _Round:
        self._raise_verdict()
        if sent is None:
            deliver()
        if self._channel is None and "value" in body:
            return _Round([body], set())
        with held():
            intact, self._intact = self._intact, False
            messages = self._exchange(body, sent)
            if any("failed" in message for message in messages):
                self._verdict = self._relayed(messages)
                raise self._verdict
            needs = {tuple(need) for message in messages for need in message.get("need", ())}
            # While some rank still needs serving, the others may wait in an inner call.
            calls = [message["in"][: 2 if needs else None] for message in messages]
            if calls.count(calls[0]) == len(calls):
                first = min(needs, default=None)
                served = {need for need in needs if first and need[0] == first[0]}
                self._serve(served)
                self._intact = intact
                return _Round(messages, served)
            # A handler that interrupted the user's code has made an inner call.
            assert self._channel is not None
            inner = not needs and all(call[:2] == calls[0][:2] for call in calls)
            missed = missed_signal(self._channel, self.timeout, inner and not followed)
            if not missed.by_any:
                self._verdict = _mismatch(calls, missed.number)
                raise self._verdict
            self._intact = intact
        if missed.by_this:
            follow(missed.number, now=True)
        return self._round(body, followed=missed.by_this or followed)

    def _serve(self, requests: set[Request]) -> None:
        try:
            for kind, index in sorted(requests):
                self._servers[kind](index)
        except Exception as error:
            channel = self._channel
            if channel is None or channel.lost or error is self._verdict:
                raise
            # The others may be waiting for this rank's part of a transfer, and not listening.
            failure = f"rank {channel.rank} failed with {type(error).__name__}: {error}"[:4000]
            raise channel.abandon(_TORN.format(failure)) from error

    def _message(self, body: dict[str, Any]) -> dict[str, Any]:
        transfers = self._channel.transfers if self._channel else 0
        return {"in": [self.serial, *self._names], "transfers": transfers, **body}

    def _exchange(self, body: dict[str, Any], sent: bytes | None = None) -> list[dict[str, Any]]:
        if self._channel is None:
            return [self._message(body)]
        sent = sent or self._channel.post(self._message(body))
        messages = self._channel.collect(sent, self.timeout)
        self.rounds += 1
        # Ranks that fell out of step raise now, and start their next call level again.
        self.serial = max(message["in"][0] for message in messages)
        if any("failed" in message for message in messages):
            self._hear_failure(self._channel, messages)
        return messages

    def _hear_failure(self, channel: Channel, messages: list[dict[str, Any]]) -> None:
        numbers = [message.get("signal") for message in messages]
        if numbers[channel.rank] is None and any(numbers):
            follow(next(filter(None, numbers)), now=False)
        # With NCCL or `async_op`, a rank gets here although its last collective has not ended.
        counts = channel.exchange(channel.collectives(), self.timeout)
        uneven = any(is_ahead(counts[channel.rank], other) for other in counts)
        transfers = {message["transfers"] for message in messages}
        if any(channel.exchange(uneven, self.timeout)) or len(transfers) > 1:
            # The next collective would pair up with the one that a rank failed to begin.
            error = self._relayed(messages)
            raise channel.abandon(_TORN.format(error)) from error

    def _relayed(self, messages: list[dict[str, Any]]) -> BaseException:
        rank = next(rank for rank, message in enumerate(messages) if "failed" in message)
        kind, text, trace = messages[rank]["failed"]
        error = (RuntimeError if kind is None else _KINDS[kind])(f"rank {rank} failed with {text}")
        error.__cause__ = RankTraceback(f"on rank {rank}\n{trace}")
        return error


class Missed(NamedTuple):
    number: int
    """The signal that some rank acts on, or 0."""
    by_this: bool
    by_any: bool


def missed_signal(channel: Channel, timeout: float, may_follow: bool) -> Missed:
    """For ranks that find themselves in different calls: whether a signal has led some to theirs,
    which others have yet to act on."""
    mine = being_handled()
    answers = channel.exchange([mine, mine is None and may_follow], timeout)
    number = next((number for number, _ in answers if number), 0)
    missed = [bool(number and may) for _, may in answers]
    return Missed(number, missed[channel.rank], any(missed))


def _mismatch(calls: list[list[Any]], number: int) -> RuntimeError:
    other = next(rank for rank, call in enumerate(calls) if call != calls[0])
    first, second = (f"rank {r} is at {calls[r][-1]} (call {calls[r][0]})" for r in (0, other))
    hint = f" One rank acts on signal {number}, for which all must install the same handler."
    return RuntimeError(
        f"The ranks made different calls: {first}, but {second}. Every rank must make the same "
        "funcshard calls in the same order, so none may be under `if fs.rank() == 0`. A rank that "
        f"is out of data passes batch=None.{hint if number else ''}"
    )
