"""Taking DDP, backward, clipping and the update away from a trainer's accelerator."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from funcshard.integrations.accelerate._routing import Routed, SteppingOptimizer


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
    accelerator: Any, update: Callable[[Optimizer], bool], place: Callable[[nn.Module], object]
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

    vars(accelerator).update(prepare_model=prepare_model, prepare_optimizer=prepare_optimizer)
    for name, method in vars(Routed).items():
        if isinstance(method, FunctionType):
            setattr(accelerator, name, MethodType(method, accelerator))
