"""Lightning's answers to SIGTERM and to SLURM's notice, given by all ranks after the same batch.

Its own handlers communicate wherever a signal finds each rank, which may be in different calls.
"""

import signal
from collections.abc import Iterable
from types import FrameType

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from funcshard.integrations.lightning import _private


class Signals:
    """A rank's signal reaches the others as they begin a batch, and they act after that batch.

    That replaces Lightning's broadcast before each batch, for which the host waits on the device.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._mine: set[str] = set()
        self._agreed: set[str] = set()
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

    def mine(self) -> list[str]:
        return sorted(self._mine)

    def hear(self, told: Iterable[list[str]]) -> None:
        self._agreed = {name for names in told for name in names}

    def _act(self) -> None:
        agreed, self._agreed = self._agreed, set()
        if "requeue" in agreed:
            self._mine.discard("requeue")
            _private.requeue(self._trainer)
        if "sigterm" in agreed:
            _private.set_received_sigterm(self._trainer)
            raise SIGTERMException
