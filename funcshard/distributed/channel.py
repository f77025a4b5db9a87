"""The side channel: an all-gather of small JSON messages on the CPU, which names lost ranks."""

import json
import os
import select
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from funcshard.distributed import descriptors

# A message travels as a frame of fixed size that starts with its length. Longer ones take a
# second trip. A pipe takes 4096 bytes in one atomic write.
_PIPE_FRAME = 4096
_GLOO_FRAME = 256
_FAN_OUT = 8


class Channel:
    """Messages go through pipes if all ranks are on one host, and otherwise through gloo."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.lost: str | None = None
        self._group = group
        self._readers: dict[int, int] = {}
        self._writers: list[int] = []
        self.neighbours = self._find_neighbours(timeout)
        """The ranks whose descriptors, and so whose memory, this rank can open."""
        if all(self.exchange(len(self.neighbours) == self.size, timeout)):
            self._open_pipes(timeout)

    def exchange(self, message: Any, timeout: float) -> list[Any]:
        """Send `message` to every rank, and return every rank's."""
        return self.collect(self.post(message), timeout)

    def post(self, message: Any) -> bytes:
        """The half of an exchange that never waits. Give its result to `collect`."""
        if self.lost:
            raise RuntimeError(self.lost)
        text = json.dumps(message, separators=(",", ":")).encode()
        for writer in self._writers:
            with suppress(BrokenPipeError):  # Reading tells which rank is gone.
                os.write(writer, self._frame(text))
        return text

    def collect(self, text: bytes, timeout: float) -> list[Any]:
        frame = self._frame(text)
        frames = (self._through_pipes if self._readers else self._through_gloo)(frame, timeout)
        longest = max(int.from_bytes(frame[:4]) for frame in frames)
        if longest > len(frame) - 4:
            texts = self._through_gloo(text.ljust(longest), timeout)
        else:
            texts = [frame[4 : 4 + longest] for frame in frames]
        return json.loads(b"[" + b",".join(texts) + b"]")

    def _frame(self, text: bytes) -> bytes:
        size = _PIPE_FRAME if self._readers else _GLOO_FRAME
        return (len(text).to_bytes(4) + text)[:size].ljust(size)

    def _through_pipes(self, frame: bytes, timeout: float) -> list[bytes]:
        frames = [frame] * self.size
        waiting = dict(self._readers)
        poller = select.poll()
        for reader in waiting:
            poller.register(reader, select.POLLIN)
        deadline = time.monotonic() + timeout
        while waiting:
            ready = poller.poll(max(deadline - time.monotonic(), 0) * 1000)
            if not ready:
                self._give_up(sorted(waiting.values()), stalled_for=timeout)
            for reader, _ in ready:
                poller.unregister(reader)
                frames[waiting.pop(reader)] = os.read(reader, len(frame))
            if dead := [rank for rank, received in enumerate(frames) if not received]:
                self._give_up(dead)
        return frames

    def _through_gloo(self, frame: bytes, timeout: float) -> list[bytes]:
        """Bruck's all-gather: one hop for 8 ranks, three for 512, where gloo's ring takes 511.

        Row `i` holds the frame of the rank that is `i` places after this one.
        """
        rows = torch.empty(self.size, len(frame), dtype=torch.uint8)
        rows[0] = torch.frombuffer(bytearray(frame), dtype=torch.uint8)
        started = time.monotonic()
        known, peer = 1, self.rank
        try:
            while known < self.size:
                transfers = []
                for gap in range(known, min(known * _FAN_OUT, self.size), known):
                    space = rows[gap : gap + known]
                    peer = (self.rank + gap) % self.size
                    transfers.append((peer, self._group.recv([space], peer, 0)))
                    peer = (self.rank - gap) % self.size
                    transfers.append((peer, self._group.send([rows[: len(space)]], peer, 0)))
                for peer, transfer in transfers:  # noqa: B007 (the handler names `peer`)
                    transfer.wait(timedelta(seconds=timeout))
                known *= _FAN_OUT
        except RuntimeError:
            stalled = time.monotonic() - started >= timeout
            self._give_up([peer], stalled_for=timeout if stalled else None)
        return [row.tobytes() for row in rows.roll(self.rank, 0).numpy()]

    def _give_up(self, ranks: list[int], stalled_for: float | None = None) -> NoReturn:
        names = " and ".join(f"rank {rank}" for rank in ranks)
        if stalled_for is None:
            self.lost = f"Lost {names}: its process ended. Its own output should say why."
        else:
            self.lost = (
                f"No answer from {names} for {stalled_for:g} s. Every rank must make the same "
                "funcshard calls. If it is only slow, raise `timeout` in fs.init."
            )
        raise RuntimeError(self.lost)

    def _find_neighbours(self, timeout: float) -> set[int]:
        host = descriptors.host_identity()
        with open(os.devnull) as probe:
            offers = self.exchange([host, descriptors.path_of(probe.fileno())], timeout)
            found = {
                rank
                for rank, (other, path) in enumerate(offers)
                if host is not None and other == host and descriptors.can_open(path)
            }
            self.exchange(None, timeout)  # Keeps the probe open until all have tried it.
        return found

    def _open_pipes(self, timeout: float) -> None:
        pipes = {rank: os.pipe() for rank in range(self.size) if rank != self.rank}
        mine = {rank: descriptors.path_of(writer) for rank, (_, writer) in pipes.items()}
        offers = self.exchange(mine, timeout)
        writers = [os.open(offers[rank][str(self.rank)], os.O_WRONLY) for rank in pipes]
        self.exchange(None, timeout)
        for _, writer in pipes.values():
            os.close(writer)
        self._readers = {reader: rank for rank, (reader, _) in pipes.items()}
        self._writers = writers
        os.register_at_fork(after_in_child=self._close_writers)

    def _close_writers(self) -> None:
        """A forked data loader that held these open would hide its rank's death."""
        while self._writers:
            os.close(self._writers.pop())
