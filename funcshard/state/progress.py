"""The host's record of a run, which hears how each step ended only later."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from funcshard.formats.progress import Progress


class Outcome(NamedTuple):
    """What the host learns once the device has finished a step."""

    progress: Progress
    counts: np.ndarray
    """How often each leaf has been updated."""
    unused: tuple[str, ...]
    """The leaves that the last update had no gradient for."""
    idle: int = 0
    """How many steps in a row have had no weight."""
    refusal: str = ""
    """Why the device skipped the last step, if a CPU would have raised in it."""


class Pending(NamedTuple):
    """A step that is queued on the device."""

    loss_scale: Tensor | None
    """The next step's, which that needs before the host knows it."""
    outcome: Callable[[], Outcome]
    """Waits for the device."""


class Ledger:
    """A storage's progress, which the host learns a step late.

    Args:
        names: The trainable leaves, in the order of their counts.
        altered: The leaves that differ from the module's first weights for another reason.
    """

    def __init__(self, progress: Progress, names: list[str], altered: Iterable[str]) -> None:
        self._outcome = Outcome(progress, np.zeros(len(names), dtype=np.int64), ())
        self._pending: Pending | None = None
        self._names, self.edited = names, set(altered)

    @property
    def queued(self) -> Progress:
        """With no wait, so without what depends on whether the last step was skipped."""
        return self._outcome.progress

    def record(self, progress: Progress, pending: Pending | None = None) -> None:
        self._outcome, self._pending = self.resolve()._replace(progress=progress), pending

    def resolve(self) -> Outcome:
        """The outcome of the last step. This waits for the device if that step still runs."""
        if self._pending is not None:  # Cut short by Ctrl-C, this can simply run again.
            outcome = self._pending.outcome()
            self._outcome.counts[:] = outcome.counts
            self._outcome = outcome._replace(counts=self._outcome.counts)
            self._pending = None
        return self._outcome

    def raise_refusal(self) -> None:
        """Once, so that the state stays usable."""
        if refusal := self.resolve().refusal:
            self._outcome = self._outcome._replace(refusal="")
            raise ValueError(f"The step before this one was skipped. {refusal}")

    def altered(self) -> set[str]:
        """The leaves that building the model again would not bring back."""
        return self.edited.union(compress(self._names, self.resolve().counts))
