"""Lightning's forward, backward and optimizer step, on the adapter."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from funcshard.integrations.adapter import Adapter
from funcshard.integrations.lightning import _private
from funcshard.integrations.lightning._settings import Refused, overrides
from funcshard.integrations.lightning._signals import Signals

logger = logging.getLogger("funcshard")

_SEE_GRADIENTS = (
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)


class Training:
    """`param.grad` is set only if a hook between backward and the update may want it."""

    def __init__(self, trainer: Trainer, adapter: Adapter, signals: Signals | None) -> None:
        self._trainer, self._adapter, module = trainer, adapter, trainer.lightning_module
        self._optimizer, self._signals = trainer.optimizers[0], signals
        owners: list[Callback | LightningModule] = [module, *trainer.callbacks]  # type: ignore[attr-defined]
        self._has_hooks = any(overrides(o, hook) for o in owners for hook in _SEE_GRADIENTS)
        self._own_clipping = overrides(module, "configure_gradient_clipping")
        self._microbatch, self._has_warned = ExitStack(), False
        _private.wrap_closures(trainer, self._closure, self._zero_grad)

    def _closure(self, forward_and_backward: Callable[[], Any]) -> Any:
        trainer, signals = self._trainer, self._signals
        if trainer.optimizers[0] is not self._optimizer:
            fix = "The state has the first one. Change its param_groups, or call fit again."
            raise Refused("an optimizer that is replaced during fit", fix)
        is_last = self._shows_gradients() or not _private.is_accumulating(trainer)
        with _explained(), self._microbatch:
            microbatch = self._adapter.microbatch(is_last=is_last, tell=signals and signals.mine())
            told = self._microbatch.enter_context(microbatch)
            if signals:
                signals.hear(told)
            result = forward_and_backward()
        if self._shows_gradients():
            self._adapter.expose_gradients()
        return result

    def _zero_grad(self, zero_grad: Callable[[], None]) -> None:
        """Lightning does this between forward and backward. Some EMAs advance in its hook."""
        if self._shows_gradients():
            with self._adapter.unbound():
                zero_grad()

    def backward(self, loss: Tensor) -> None:
        _private.call_hooks(self._trainer, "on_before_backward", loss)
        self._adapter.backward(loss)
        self._microbatch.close()
        if self._shows_gradients():
            self._adapter.expose_gradients()
            _private.call_hooks(self._trainer, "on_after_backward")

    def update(self, optimizer: Optimizer) -> None:
        trainer, limit = self._trainer, self._trainer.gradient_clip_val
        _private.call_hooks(trainer, "on_before_optimizer_step", optimizer)
        if self._clips_by_hook():
            hook = partial(_private.call_module_hook, trainer, "configure_gradient_clipping")
            algorithm = trainer.gradient_clip_algorithm
            hook(optimizer, gradient_clip_val=limit, gradient_clip_algorithm=algorithm)
        self._adapter.step(limit if limit and limit > 0 and not self._clips_by_hook() else None)

    def note_grad_read(self) -> None:
        hook = _private.running_hook(self._trainer.lightning_module)
        if not hook or hook.endswith("zero_grad") or not self._trainer.is_global_zero:
            return
        if not (self._shows_gradients() or self._adapter.is_bound or self._has_warned):
            self._has_warned = True
            logger.warning(
                "%s reads param.grad, which is None, since the update has used it up. Read it in "
                "on_before_optimizer_step.",
                hook,
            )

    def _clips_by_hook(self) -> bool:
        return self._own_clipping or self._trainer.gradient_clip_algorithm == "value"

    def _shows_gradients(self) -> bool:
        return self._has_hooks or self._clips_by_hook()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "differentiated Tensors does not require grad" in str(error):
            error.add_note(
                "A parameter that the optimizer lacks is frozen. Give a hand-written checkpoint "
                "function only `[p for p in params if p.requires_grad]`."
            )
        raise
