"""The methods of an `Accelerator` that touch gradients or communicate, on an adapter.

transformers' `Trainer` makes its own accelerator, which gets these as attributes.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer

import funcshard as fs
from funcshard.integrations.adapter import Adapter
from funcshard.integrations.gradient import parameters_of
from funcshard.module.live import own_of


class Routed(Accelerator):
    _adapter_now: Callable[[], Adapter | None]
    _training_adapter: Callable[[], Adapter]
    """The same, but it raises if there is none."""

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with self._training_adapter().backward(loss / self.gradient_accumulation_steps) as scaled:
            scaled.backward(**kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """No gradient is ever seen scaled."""

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Tensor:
        return self._training_adapter().clip(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor] | Tensor, clip_value: float) -> None:
        self._training_adapter().show_gradient()
        own = map(own_of, [parameters] if isinstance(parameters, Tensor) else parameters)
        torch.nn.utils.clip_grad_value_(own, clip_value)

    def wait_for_everyone(self) -> None:
        if (adapter := self._adapter_now()) is None:
            return Accelerator.wait_for_everyone(self)
        adapter.end()
        fs.barrier()

    def gather(self, tensor: Any) -> Any:
        return _after_meeting(self, "gather", tensor)

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        return _after_meeting(self, "gather_for_metrics", *args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        return _after_meeting(self, "reduce", *args, **kwargs)

    def pad_across_processes(self, *args: Any, **kwargs: Any) -> Any:
        return _after_meeting(self, "pad_across_processes", *args, **kwargs)


def _after_meeting(accelerator: Routed, name: str, *args: Any, **kwargs: Any) -> Any:
    if adapter := accelerator._adapter_now():
        adapter.meet()
    return getattr(Accelerator, name)(accelerator, *args, **kwargs)


class SteppingOptimizer(AcceleratedOptimizer):
    """What the loop and its scheduler see of an optimizer. Its `step` is funcshard's.

    `update` returns whether the scheduler should wait, as it does after an overflow in fp16.
    """

    def __init__(self, optimizer: Optimizer, update: Callable[[Optimizer], bool]) -> None:
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        super().__init__(optimizer, device_placement=False)
        self._update, self._skipped = update, False

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            if closure is not None:
                with torch.enable_grad():
                    closure()
            self._skipped = self._update(self.optimizer)

    @property
    def step_was_skipped(self) -> bool:
        return self._skipped

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the moments to the module's dtype, and put all on each device."""
        optimizer = self.optimizer
        if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
            return optimizer.load_state_dict(state_dict)
        optimizer.load_state_dict({**state_dict, "state": {}})
        numbers = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        for number, param in zip(numbers, parameters_of(optimizer), strict=True):
            if number in state_dict["state"]:
                optimizer.state[param] = dict(state_dict["state"][number])
