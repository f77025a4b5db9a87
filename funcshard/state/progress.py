"""How far a run has come."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from funcshard.distributed.schedule import Schedules
from funcshard.module.slots import Attributes
from funcshard.optim.torch_optimizer import GroupState


@dataclass(frozen=True)
class Progress:
    seed: int = 0
    step: int = 0
    """Calls so far, skipped ones included."""
    attributes: Attributes = field(default_factory=dict)
    """The modules' attributes that go with the buffers."""
    schedules: Schedules = field(default_factory=dict)
    """Where ranks take different paths, these decide the order in which gradients are summed."""
    plans: Mapping[str, int] = field(default_factory=dict)
    """What a budget has decided that results depend on: microbatches' sizes, and offloading."""

    # The rest depends on whether steps were skipped, which the device decides.
    updates: int = 0
    """Updates applied so far. Schedules read this."""
    group_state: GroupState = ()
    """What a `torch.optim` class keeps in its groups, such as Prodigy's `d`."""
    loss_scale: float | None = None
    streak: int = 0
    """Updates since the loss scale last changed."""
    failures: int = 0
    """Non-finite steps in a row that a smaller loss scale is unlikely to cure."""

    def after_update(self, growth_interval: int) -> "Progress":
        scale, streak = self.loss_scale, 0
        if scale is not None:
            streak = (self.streak + 1) % growth_interval
            scale = scale if streak else min(scale * 2, 2.0**127)
        return replace(self, updates=self.updates + 1, loss_scale=scale, streak=streak, failures=0)

    def after_overflow(self) -> "Progress":
        scale = self.loss_scale
        failures = self.failures + (scale is None or scale <= 1)
        return replace(self, loss_scale=scale and scale / 2, streak=0, failures=failures)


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
