"""Lightning's answers to SIGTERM and to SLURM's notice, given by all ranks after the same batch.

Its own handlers communicate wherever a signal finds each rank, which may be in different calls.
"""

import signal
from types import FrameType

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

import funcshard as fs
from funcshard.integrations.lightning import _private


class Signals:
    """A rank's signal reaches the others in a step's `aux`, which is read a step late.

    That replaces Lightning's broadcast before each batch, for which the host waits.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._mine: set[str] = set()
        self._agreed: set[str] = set()
        self._last: fs.Metrics | None = None
        _private.divert_signals(trainer, self._on_sigterm, self._on_requeue, self._act)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if self._trainer.state.fn == "fit":
            self._mine.add("sigterm")
            return
        # No step would tell the others, and there is nothing to save.
        _private.set_received_sigterm(self._trainer)
        if launcher := self._trainer.strategy.launcher:
            launcher.kill(signal.SIGTERM)

    def _on_requeue(self, number: int, frame: FrameType | None) -> None:
        self._mine.add("requeue")

    def aux(self) -> dict[str, fs.Summed]:
        return {name: fs.Summed(float(name in self._mine)) for name in ("sigterm", "requeue")}

    def follow(self, metrics: fs.Metrics) -> None:
        last, self._last = self._last, metrics
        if last is not None:
            self._agreed = {name for name, ranks in last.aux.items() if ranks}

    def _act(self) -> None:
        agreed, self._agreed = self._agreed, set()
        if "requeue" in agreed:
            self._mine.discard("requeue")
            self._last = None  # It may have the same notice.
            _private.requeue(self._trainer)
        if "sigterm" in agreed:
            _private.set_received_sigterm(self._trainer)
            raise SIGTERMException
