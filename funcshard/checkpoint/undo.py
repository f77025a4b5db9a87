"""Rolling back a load that fails. Objects and extra state need it, since they load in place.

Each function takes a snapshot now, and restores it when `on_failure` unwinds. That needs no other
rank.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from funcshard.checkpoint.loaders import loads_lazily
from funcshard.ops import foreach
from funcshard.state.storage import Storage
from funcshard.weights import extra_state

logger = logging.getLogger("funcshard")


def snapshot_extra_state(storage: Storage, on_failure: ExitStack) -> None:
    model, before = storage.model.slots.model, {}
    if not (holders := extra_state.holders(model)):
        return
    with _on_copied_buffers(storage):
        for key, module in holders.items():
            with suppress(Exception):  # A module that has never run may have none to give.
                before[key] = copy.deepcopy(module.get_extra_state())

    def restore() -> None:
        with _on_copied_buffers(storage):
            extra_state.put(model, before)

    on_failure.callback(_attempt, "The extra state", restore)


def snapshot_object(name: str, part: Any, on_failure: ExitStack) -> None:
    attributes = dict(getattr(part, "__dict__", {}))
    restore: Callable[[], object] = lambda: vars(part).update(attributes)  # noqa: E731
    if not loads_lazily(part):
        with suppress(Exception):  # An object that has never run may have no state to give.
            restore = partial(part.load_state_dict, copy.deepcopy(part.state_dict()))
    on_failure.callback(_attempt, f"The part {name!r}", restore)


@contextmanager
def _on_copied_buffers(storage: Storage) -> Iterator[None]:
    """The methods of extra state may write to buffers, and must not reach the state's."""
    with storage.model.slots.borrowed():
        storage.model.slots.put(foreach.clone(storage.buffers))
        yield


def _attempt(what: str, restore: Callable[[], object]) -> None:
    """Only log a failure, so that it does not hide the error that caused the rollback."""
    try:
        restore()
    except Exception as error:
        logger.warning("%s could not be put back as it was: %r", what, error)
