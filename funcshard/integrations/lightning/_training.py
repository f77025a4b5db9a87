"""Lightning's forward, backward and optimizer step, on the adapter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from funcshard.integrations.adapter import Adapter
from funcshard.integrations.gradient import parameters_of
from funcshard.integrations.lightning import _private
from funcshard.integrations.lightning._settings import Refused, overrides

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Training:
    """One `fit`. With manual optimisation, a microbatch begins at the module's first forward."""

    def __init__(self, trainer: Trainer, adapter: Adapter) -> None:
        self._trainer, self._adapter, module = trainer, adapter, trainer.lightning_module
        self._optimizers, self._is_automatic = [*trainer.optimizers], module.automatic_optimization
        owners = [module, *trainer.callbacks]  # type: ignore[attr-defined]
        hooks = "on_before_zero_grad", "optimizer_zero_grad"
        self._has_zeroing_hooks = any(overrides(owner, hook) for owner in owners for hook in hooks)
        self.batch: Any = None
        vars(trainer.precision_plugin)["clip_gradients"] = self._clip
        if self._is_automatic:
            _private.wrap_closures(trainer, self._closure, self._zero_grad)
            adapter.is_last = lambda: not _private.is_accumulating(trainer)
        else:
            adapter.follow_forwards()

    def end(self) -> None:
        vars(self._trainer.precision_plugin).pop("clip_gradients", None)

    def training_step(self, run: Callable[[], Any]) -> Any:
        if self._trainer.optimizers != self._optimizers:
            fix = "The state has the first one. Change its param_groups, or call fit again."
            raise Refused("an optimizer that is replaced during fit", fix)
        if self._is_automatic:
            return run()
        self.batch = None
        with _explained(), self._adapter.training():
            return run()

    def _closure(self, forward_and_backward: Callable[[], Any]) -> Any:
        batch, self.batch = self.batch, None

        def run() -> Any:
            with _explained(), self._adapter.microbatch(batch):
                return forward_and_backward()

        return self._adapter.repeating(run)

    def _zero_grad(self, zero_grad: Callable[[], None]) -> None:
        """Lightning does this between forward and backward. Some EMAs advance in its hook."""
        if self._has_zeroing_hooks:
            with self._adapter.unbound():
                zero_grad()
        else:
            self._adapter.gradient.clear()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        _private.call_hooks(self._trainer, "on_before_backward", loss)
        with self._adapter.backward(loss) as scaled:
            self._trainer.lightning_module.backward(scaled, *args, **kwargs)
        _private.call_hooks(self._trainer, "on_after_backward")

    def update(self, optimizer: Optimizer) -> None:
        trainer = self._trainer
        self._adapter.end()
        _private.call_hooks(trainer, "on_before_optimizer_step", optimizer)
        if self._is_automatic:
            _private.call_module_hook(
                trainer,
                "configure_gradient_clipping",
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )
        self._adapter.step(optimizer)

    def _clip(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        if clip_val > 0 and gradient_clip_algorithm == "norm":
            self._adapter.clip(parameters_of(optimizer), clip_val)
        elif clip_val > 0:
            self._adapter.show_gradient()
            torch.nn.utils.clip_grad_value_(parameters_of(optimizer), clip_val)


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
