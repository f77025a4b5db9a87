"""Lightning's forward, backward and optimizer step, on the adapter."""

import sys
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
        self._microbatch, self._is_used_up = ExitStack(), False
        self.batch: Any = None
        _private.wrap_closures(trainer, self._closure, self._zero_grad)

    def _closure(self, forward_and_backward: Callable[[], Any]) -> Any:
        trainer, signals = self._trainer, self._signals
        if trainer.optimizers[0] is not self._optimizer:
            fix = "The state has the first one. Change its param_groups, or call fit again."
            raise Refused("an optimizer that is replaced during fit", fix)
        is_last = self._shows_gradients() or not _private.is_accumulating(trainer)
        batch, self.batch = self.batch, None

        def run() -> Any:
            with _explained(), self._microbatch:
                tell = signals and signals.mine()
                microbatch = self._adapter.microbatch(batch, is_last=is_last, tell=tell)
                told = self._microbatch.enter_context(microbatch)
                if signals:
                    signals.hear(told)
                return forward_and_backward()

        result = self._adapter.repeating(run)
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
        self._is_used_up = not self._shows_gradients()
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
        clip_norm = limit if limit and limit > 0 and not self._clips_by_hook() else None
        self._adapter.step(clip_norm)
        self._is_used_up = clip_norm is not None or not self._shows_gradients()

    def note_grad_read(self) -> None:
        """Under DDP, a hook after the update still finds the clipped gradient."""
        hook = _private.running_hook(self._trainer.lightning_module)
        if not (self._is_used_up and hook.startswith("on_train_")) or self._adapter.is_bound:
            return
        reader = sys._getframe(2).f_globals.get("__name__", "")
        # Moving, copying and zeroing look at the gradient too, and do no harm.
        if not reader.startswith(("torch.", "funcshard.")) or reader.startswith("torch.nn.utils"):
            fix = "The update has used it up. Read it in on_before_optimizer_step."
            raise Refused(f"a read of param.grad in {hook}", fix)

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
