"""Lightning's answers to SIGTERM and to SLURM's notice, given by all ranks after the same batch.

Its own handlers communicate wherever a signal finds each rank, which may be in different calls.
"""

from __future__ import annotations

import signal
from types import FrameType
from typing import TYPE_CHECKING

from funcshard.integrations.adapter import Adapter
from funcshard.integrations.lightning import _private
from funcshard.integrations.lightning._packages import package_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Signals:
    """A rank's signal reaches the others as they begin a batch, and they act after that batch.

    That replaces Lightning's broadcast before each batch, for which the host waits on the device.
    """

    def __init__(self, trainer: Trainer, adapter: Adapter) -> None:
        self._trainer, self._adapter = trainer, adapter
        self._mine: set[str] = set()
        adapter.tell = lambda: sorted(self._mine)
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

    def _act(self) -> None:
        agreed, self._adapter.told = {name for names in self._adapter.told for name in names}, ()
        if "requeue" in agreed:
            self._mine.discard("requeue")
            _private.requeue(self._trainer)
        if "sigterm" in agreed:
            _private.set_received_sigterm(self._trainer)
            raise package_of(self._trainer).utilities.exceptions.SIGTERMException
