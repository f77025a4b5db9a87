"""How long a signal's handler waits for the user's code, where a call differs from the default."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from funcshard.runtime.interrupts import hurried, patient
from funcshard.state.storage import Storage


def for_a_step(storages: Sequence[Storage]) -> AbstractContextManager[None]:
    """Forward changes extra state at once, and weights change only when the step ends. A handler
    that saved in between would mix two steps. A copy from before each step would avoid that too,
    but `get_extra_state` may read from the device."""
    return patient() if any(each.model.has_extra_state for each in storages) else nullcontext()


def for_an_evaluation(storage: Storage) -> AbstractContextManager[None]:
    """An evaluation may cover a whole loader, so a handler does not wait for its end. It does if
    the loss has collectives: another rank may be in the next one, and would not hear this one."""
    if (channel := storage.shard_group.world.channel) is None:
        return hurried(unless=lambda: False)

    def foreign_collectives() -> int:
        return sum(channel.collectives().values())

    before = foreign_collectives()
    return hurried(unless=lambda: foreign_collectives() > before)
