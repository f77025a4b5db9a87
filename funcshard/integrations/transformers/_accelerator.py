"""Taking DDP, backward, clipping and the update away from a trainer's accelerator."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped, unused-ignore]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped, unused-ignore]
from torch import nn
from torch.optim import Optimizer

from funcshard.integrations.transformers._patching import do_nothing, patch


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


class NoLossYet:
    """What `training_step` returns. The stock loop would wait for the device to test a real 0."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple, kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        return func(*(0 if isinstance(each, cls) else each for each in args), **kwargs or {})


def take_over(
    accelerator: Any, update: Callable[[], bool], place: Callable[[nn.Module], object]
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

    patch(accelerator, prepare_model=prepare_model, prepare_optimizer=prepare_optimizer)
    patch(accelerator, clip_grad_norm_=do_nothing)
