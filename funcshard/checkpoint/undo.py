"""Taking back a load that fails. States are left whole, but objects and modules load in place."""

import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from funcshard.checkpoint.loaders import loads_lazily
from funcshard.checkpoint.modules import _copies_bound
from funcshard.checkpoint.parts import Parts
from funcshard.state.storage import Storage
from funcshard.weights import extra_state

logger = logging.getLogger("funcshard")


class Undo:
    """When `stack` unwinds, the parts that were touched get back what they hold now.

    That needs no other rank. A lone state needs no help, since nothing can fail after it.
    """

    def __init__(self, parts: Parts, stack: ExitStack) -> None:
        self._stack = stack
        storages = parts.storages if parts.named else {}
        self._put_back = {name: _extra_state(storage) for name, storage in storages.items()}
        self._put_back |= {name: _object(part) for name, part in parts.objects.items()}

    def touching(self, name: str) -> None:
        if name in self._put_back:
            self._stack.callback(_attempt, name, self._put_back[name])


def _extra_state(storage: Storage) -> Callable[[], object]:
    slots, before = storage.model.slots, {}
    if not (holders := extra_state.holders(slots.model)):
        return lambda: None
    with _copies_bound(slots, storage.buffers):
        for key, module in holders.items():
            with suppress(Exception):  # A module that has never run may have none to give.
                before[key] = copy.deepcopy(module.get_extra_state())

    def put_back() -> None:
        with _copies_bound(slots, storage.buffers):
            extra_state.put(slots.model, before)

    return put_back


def _object(part: Any) -> Callable[[], object]:
    if not loads_lazily(part):
        with suppress(Exception):  # An object that has never run may have no state to give.
            return partial(part.load_state_dict, copy.deepcopy(part.state_dict()))
    attributes = dict(getattr(part, "__dict__", {}))
    return lambda: vars(part).update(attributes)


def _attempt(name: str, put_back: Callable[[], object]) -> None:
    """The error that is being undone matters more than one of this."""
    try:
        put_back()
    except Exception as error:
        logger.warning("The part %r could not be put back as it was: %r", name, error)
