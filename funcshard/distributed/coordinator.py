"""How ranks that take different paths still agree on what to communicate.

All communication happens in a collective call. There the ranks issue a schedule, if they have one,
and meet on the CPU in rounds. In a round every rank announces one of three things, and hears what
all the others announced:

- `need`: it cannot go on until these requests, such as "reduce bucket 3", are served;
- `value`: it is done for now, and has this to tell;
- `failed`: it raised.

All ranks then serve the union of the requests in sorted order, so their collectives always match.
A rank that is done keeps serving until all are. A failure is raised on all ranks in that round.
A round serves one kind of request, and gathers go before reductions.

**No rank enters a round before it has issued all its transfers**, both the schedule's and those of
the round before. So a rank that is blocked in a transfer never waits for a rank that is in a round.

Ctrl-C is raised before a rank asks for something, so it reaches the others like any failure. Other
signals' handlers run between calls, or between an evaluation's microbatches. Where one makes a
collective call or raises, the other ranks run theirs, since the signal may not have reached them.
"""

import sys
import traceback
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from funcshard.distributed import relay
from funcshard.distributed.job.channel import Channel
from funcshard.distributed.job.groups import is_ahead
from funcshard.distributed.schedule import Request, Schedule
from funcshard.runtime.allocator import uncapped
from funcshard.runtime.interrupts import (
    being_handled,
    deliver,
    follow,
    guard_new_handlers,
    held,
    signal_behind,
)
from funcshard.runtime.messages import digest

_TORN = "The ranks cannot go on, and must restart from a checkpoint. In the midst of a transfer, {}"


class NotBegun(Exception):
    """A server hit `error` before it communicated, so the same request can be served again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Server(Protocol):
    """Does this rank's part of one kind of request, whichever rank has made it."""

    size: int
    """Its requests are numbered below this."""

    def serve(self, index: int, later: Iterator[int] | None) -> bool:
        """Start the transfer, and say whether this rank needed it.

        In a schedule, it is told of the `later` requests of its kind.
        """

    def settle(self) -> None:
        """Complete whatever still needs another rank to act. A round follows."""

    def abandon(self) -> None:
        """This rank has failed. It needs nothing more, and serves with what memory it can spare."""


class _Round(NamedTuple):
    messages: list[dict[str, Any]]
    served: set[Request]


class Coordinator:
    """Leads one call that all ranks make. Without a channel there is only this rank."""

    def __init__(
        self, channel: Channel | None, reads: Server, serial: int, name: str, timeout: float
    ) -> None:
        self.serial = serial
        self.timeout = timeout
        self.openings: list[Any] = []
        """The value that each rank sent as it began the innermost call."""
        self._channel = channel
        self._is_cut_short = False
        """Whether serving a request has raised."""
        self._names = [name]
        self._servers: dict[str, Server] = {"read": reads}
        self._inherited = 1
        """How many of the servers belong to the calls around the innermost."""
        self._schedule: Schedule | None = None
        self._owed: deque[Request] = deque()
        """What the last round has asked for, and this rank has not served yet."""
        self._error: BaseException | None = None
        """What a round has raised on all ranks. Every later request raises it again."""

    @property
    def intact(self) -> bool:
        """Whether the step may be retried after the exception that is being handled. It may not if
        a rank has failed, a transfer has raised, or the exception comes from a signal's handler."""
        has_failed = self._error is not None or bool(self._channel and self._channel.lost)
        return not (has_failed or self._is_cut_short or signal_behind(sys.exception()))

    @property
    def sizes(self) -> dict[str, int]:
        """How many requests there are of each kind that a schedule may list."""
        return {kind: server.size for kind, server in self._servers.items() if kind != "read"}

    @property
    def is_scheduled(self) -> bool:
        return self._schedule is not None and self._schedule.recording

    @contextmanager
    def serving(self, kind: str, server: Server) -> Iterator[None]:
        outer = self._servers
        self._servers = {**outer, kind: server}
        try:
            with self._settling_on_error(server):
                yield
        finally:
            self._servers = outer

    @contextmanager
    def following(self, schedule: Schedule) -> Iterator[None]:
        """All ranks begin this together, before any may need something. End it with `end_pass`."""
        outer, self._schedule = self._schedule, schedule
        try:
            with self._settling_on_error(*list(self._servers.values())[self._inherited :]):
                yield
        finally:
            self._schedule = outer

    @contextmanager
    def within(self, name: str) -> Iterator[None]:
        """A call inside this one, which all ranks must make as well."""
        if self._schedule is not None:  # A nested call flushes the schedule, so stop recording.
            self._schedule.recording = False
        outer, self._inherited = self._inherited, len(self._servers)
        self._names.append(name)
        try:
            self.exchange()
            yield
        finally:
            self._names.pop()
            self._inherited = outer

    def request(self, needs: Collection[Request]) -> None:
        """Have all ranks serve `needs`, which are of one kind, and whatever the others need."""
        self._raise_again()
        deliver()
        if (schedule := self._schedule) is not None:
            distances = {need: schedule.distance(need) for need in needs}
            self._issue(max(filter(None, distances.values()), default=0))
            needs = [need for need, distance in distances.items() if distance is None]
        while needs and not self._round({"need": list(needs)}).served.issuperset(needs):
            pass

    def pass_by(self, request: Request) -> None:
        """This rank has the result of `request` cached. Still issue it if it is next of its kind in
        the schedule, so that other ranks which need it do not wait."""
        if (schedule := self._schedule) is None:
            return
        if next(schedule.to_come(request[0]), None) == request[1]:
            self.request([request])
        else:
            schedule.record(request)

    def settle(self) -> None:
        """Issue the rest of the schedule, and leave no other rank waiting for this one."""
        self._issue(sys.maxsize)
        with self._transferring():
            for server in self._servers.values():
                server.settle()

    def end_pass(self, value: Any) -> list[Any]:
        """Like `exchange`. The schedule learns from the pass, and is ready to be rewound."""
        schedule = self._schedule
        assert schedule is not None
        self.settle()
        values, missed, masks = zip(*self.exchange([value, *schedule.report()]), strict=True)
        schedule.learn(masks, self.exchange(schedule.trace()) if any(missed) else ())
        return list(values)

    def exchange(self, value: Any = None) -> list[Any]:
        """Serve the other ranks until all have called this. Returns every rank's `value`."""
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
        """Tell the other ranks of `error`. Unless all failed alike, raise the copy that they do."""
        channel = self._channel
        if channel is None or self._error is not None:
            return
        if channel.lost:  # A collective of the user's says only that its connection was closed.
            if isinstance(error, RuntimeError) and not str(error).startswith(channel.lost):
                raise RuntimeError(channel.lost) from error
            return
        body = {"failed": relay.as_message(channel.rank, error), "signal": signal_behind(error)}
        messages = None
        with self._keeping_cause(error), held():
            messages = self._exchange(body)
        if messages and body["signal"] is None:
            relayed = _relayed(messages)
            is_outranked = relay.is_shortage(error) and not relay.is_shortage(relayed)
            if is_outranked or not all("failed" in message for message in messages):
                raise relayed

    @contextmanager
    def _keeping_cause(self, error: BaseException) -> Iterator[None]:
        """If the connection fails in this block, its message still names `error`."""
        assert self._channel is not None
        self._channel.failure = failure = relay.summary(self._channel.rank, error)
        try:
            yield
        except RuntimeError as lost:
            if signal_behind(error) is not None:  # The others may have exited on the same signal.
                return
            if failure not in str(lost):
                raise RuntimeError(f"{lost} Before that, {failure}") from error
            raise
        finally:
            self._channel.failure = None

    @contextmanager
    def _settling_on_error(self, *servers: Server) -> Iterator[None]:
        """The other ranks count on this one's transfers, even after an error in the block."""
        try:
            yield
        except BaseException as error:
            if (channel := self._channel) is None or channel.lost:
                raise
            for server in servers:
                server.abandon()
            if isinstance(error, torch.OutOfMemoryError):  # Its frames hold the activations.
                traceback.clear_frames(error.__traceback__)
            with self._keeping_cause(error):
                try:
                    self.settle()
                except Exception as second:
                    raise channel.abandon(_TORN.format(channel.failure)) from second
            raise

    def _raise_again(self) -> None:
        if self._error is not None:  # The user's code swallowed it.
            raise self._error

    def _issue(self, count: int) -> None:
        """Serve what the last round asked for, and the next `count` entries of the schedule."""
        schedule, servers = self._schedule, self._servers
        while self._owed:
            with self._transferring():
                kind, index = self._owed[0]
                if servers[kind].serve(index, None) and schedule is not None:
                    schedule.record((kind, index), missed=True)
            self._owed.popleft()
        while count and schedule is not None and (request := schedule.upcoming()):
            with self._transferring():
                kind, index = request
                schedule.advance(servers[kind].serve(index, schedule.to_come(kind, skip=1)))
            count -= 1

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        try:
            with held(), uncapped():
                yield
        except Exception as error:
            self._is_cut_short = True
            if isinstance(error, NotBegun):
                raise error.error from None
            if (channel := self._channel) is None or channel.lost:
                raise
            # The others may be waiting for this rank's part of a transfer, and not listening.
            raise channel.abandon(_TORN.format(relay.summary(channel.rank, error))) from error

    def _round(self, body: dict[str, Any], followed: bool = False) -> _Round:
        self._raise_again()
        deliver()
        if self._channel is None:
            self._owed.extend(sorted(needs := set(body.get("need", ()))))
            self._issue(sys.maxsize if needs else 0)
            return _Round([body], needs)
        self.settle()
        with held():
            messages = self._exchange(body)
            distinct = _distinct(messages)
            if any("failed" in message for message in distinct):
                self._error = _relayed(messages)
                raise self._error
            needs = {tuple(need) for message in distinct for need in message.get("need", ())}
            # While some rank still needs serving, the others may wait in an inner call.
            depth = 2 if needs else None
            calls = [message["in"][:depth] for message in distinct]
            if calls.count(calls[0]) == len(calls):
                first = min(needs, default=None)
                served = {need for need in needs if first and need[0] == first[0]}
                self._owed.extend(sorted(served))
                self._issue(0)
                return _Round(messages, served)
            # A handler that ran between two microbatches may have made an inner call.
            inner = not needs and all(call[:2] == calls[0][:2] for call in calls)
            missed = missed_signal(self._channel, self.timeout, inner and not followed)
            if not missed.by_any:
                self._error = _mismatch([m["in"][:depth] for m in messages], missed.number)
                raise self._error
        if missed.by_this:
            follow(missed.number, now=True)
        return self._round(body, followed=missed.by_this or followed)

    def _exchange(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        channel = self._channel
        assert channel is not None
        message = {"in": [self.serial, *self._names], "transfers": channel.transfers, **body}
        messages = channel.exchange(message, self.timeout)
        # Ranks whose serials differ are about to raise. They start the next call with equal ones.
        distinct = _distinct(messages)
        self.serial = max(message["in"][0] for message in distinct)
        if any("failed" in message for message in distinct):
            self._hear_failure(channel, messages)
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
            error = _relayed(messages)
            raise channel.abandon(_TORN.format(error)) from error


def _distinct(messages: list[dict[str, Any]]) -> Collection[dict[str, Any]]:
    return dict(zip(map(id, messages), messages, strict=True)).values()


def _relayed(messages: list[dict[str, Any]]) -> BaseException:
    """A call is repeated after a shortage, so that counts only if no rank has another error."""
    errors = (relay.as_error(message["failed"]) for message in messages if "failed" in message)
    return min(errors, key=relay.is_shortage)


class Missed(NamedTuple):
    number: int
    """The signal that some rank acts on, or 0."""
    by_this: bool
    by_any: bool


def missed_signal(channel: Channel, timeout: float, may_follow: bool) -> Missed:
    """The ranks are in different calls. Find out whether some are in a signal's handler, which the
    others have yet to run."""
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
