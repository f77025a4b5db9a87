"""Noticing that a module's alias of a buffer no longer has the state's values.

Forward gets a copy of each buffer, so `self.banks = [self.bank]` stays on the module's own memory.
That is right for as long as the buffer is constant. Only values can tell: a write through `.data`
and the update of running statistics leave no other trace.
"""

import logging

import torch
from torch import Tensor

from funcshard.module.overlaps import views_in_attributes
from funcshard.module.slots import Slots, span_of
from funcshard.runtime import capturing
from funcshard.runtime.messages import listing

logger = logging.getLogger("funcshard")

# On a GPU, a comparison makes the host wait. So after the first few, most are left out.
_FIRST, _PERIOD = 8, 64


class BufferAliases:
    def __init__(self, slots: Slots) -> None:
        self._slots, self._checks = slots, 0
        buffers = slots.buffers()
        self._own = {name: buffers[name] for name, _ in views_in_attributes(slots, buffers)}

    def check(self) -> None:
        """Warn once of each buffer that differs from its aliases. Call this while it is bound."""
        if not self._own or capturing.is_recording():
            return
        self._checks += 1
        may_wait = self._checks <= _FIRST or self._checks % _PERIOD == 0
        bound = {name: torch.func.debug_unwrap(self._slots.given(name)) for name in self._own}
        compared = {name: b for name, b in bound.items() if may_wait or b.is_cpu}
        with capturing.reading():
            stale = [name for name, b in compared.items() if _differ(self._own[name], b)]
        if stale:
            logger.warning(
                "The model keeps an alias or view of %s in an attribute, which does not follow the "
                "state's buffer, and differs from it now. If forward uses it, the result is wrong. "
                "Use the buffer by its own name, as in `self.bank` and not `self.banks[0]`.",
                listing(stale, 3),
            )
        # Where forward assigns a new tensor, plain PyTorch leaves the alias behind too.
        new = self._slots.replaced(bound).items()
        left = [name for name, now in new if now is None or span_of(now) != span_of(bound[name])]
        for name in {*stale, *left}:
            del self._own[name]


def _differ(own: Tensor, bound: Tensor) -> bool:
    if own.shape != bound.shape:
        return True
    own = own.to(bound)
    return bool(((own != bound) & ((own == own) | (bound == bound))).any())
