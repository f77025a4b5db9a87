"""How far a run has come, as a state and its checkpoint both keep it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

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
