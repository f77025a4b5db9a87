"""Taking DDP, backward, clipping and the update away from a trainer's accelerator."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped, unused-ignore]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor, nn
from torch.optim import Optimizer


class SteppingOptimizer(AcceleratedOptimizer):
    """What the stock loop and callbacks see of the optimizer. Its `step` is funcshard's.

    `update` returns whether the scheduler should wait, as it does after an overflow in fp16.
    """

    def __init__(self, optimizer: Optimizer, update: Callable[[], bool]) -> None:
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        super().__init__(optimizer, device_placement=False)
        self._update, self._skipped = update, False

    def step(self, closure: None = None) -> None:
        self._skipped = self._update()

    @property
    def step_was_skipped(self) -> bool:
        return self._skipped


class FilteredLoss:
    """A loss whose NaN the device has replaced. The stock loop would wait for it, to test that."""

    def __init__(self, loss: Tensor) -> None:
        self.loss, self.device = loss, loss.device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple, kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        return func(
            *(each.loss if isinstance(each, cls) else each for each in args), **kwargs or {}
        )


def take_over(
    accelerator: Any,
    backward: Callable[[Tensor], None],
    update: Callable[[], bool],
    place: Callable[[nn.Module], object],
) -> None:
    """`update` runs a step, and `place` moves a model to its device if it belongs there."""

    def prepare_model(model: nn.Module, *_: Any, **__: Any) -> nn.Module:
        place(model)
        # This has forward cast its outputs to fp32. Any wrapper that it returns is dropped.
        Accelerator.prepare_model(accelerator, model, device_placement=False, evaluation_mode=True)
        return model

    def prepare_optimizer(optimizer: Optimizer, *_: Any, **__: Any) -> SteppingOptimizer:
        accelerator._optimizers[:] = [stepping := SteppingOptimizer(optimizer, update)]
        return stepping

    vars(accelerator).update(
        prepare_model=prepare_model,
        prepare_optimizer=prepare_optimizer,
        backward=lambda loss, **_: backward(loss / accelerator.gradient_accumulation_steps),
        clip_grad_norm_=lambda *_, **__: None,  # The update clips as it reads the gradient.
    )
