"""Lightning's forward, backward and optimizer step, as calls of funcshard."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

import funcshard as fs
from funcshard.integrations.lightning import _private
from funcshard.integrations.lightning._live import LiveModule
from funcshard.integrations.lightning._settings import Refused, overrides
from funcshard.integrations.lightning._signals import Signals

logger = logging.getLogger("funcshard")

_BEFORE_THE_UPDATE = (
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)


def lightning_step(module: LightningModule, _: object, loss: Callable[[], Any]) -> Any:
    return loss()


class Training:
    """A batch is one `fs.train_step`, unless Lightning has work between backward and the update.

    Then it is an `fs.value_and_grad`, whose sharded gradients add up in `param.grad`.
    """

    def __init__(self, trainer: Trainer, live: LiveModule, signals: Signals | None) -> None:
        self._trainer, self._live, module = trainer, live, trainer.lightning_module
        self._optimizer, self._signals = trainer.optimizers[0], signals
        owners: list[Callback | LightningModule] = [module, *trainer.callbacks]  # type: ignore[attr-defined]
        self._has_hooks = any(overrides(o, hook) for o in owners for hook in _BEFORE_THE_UPDATE)
        self._own_clipping = overrides(module, "configure_gradient_clipping")
        # `torch.func` would wrap what the module logs, and run it twice if it refused a step.
        self._step = cache(partial(fs.train_step, lightning_step, autodiff="autograd"))
        self._value_and_grad = fs.value_and_grad(lightning_step, autodiff="autograd")
        self._is_fused = self._has_warned = False
        self._new_grads: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] | None = None
        self._window: list[fs.Metrics] = []
        live.on_missing_grad = self._warn_of_missing_grad

    def forward_and_backward(self, training_step: Callable[[], Any]) -> Any:
        trainer, live, outputs = self._trainer, self._live, []
        if trainer.optimizers[0] is not self._optimizer:
            fix = "The state has the first one. Change its param_groups, or call fit again."
            raise Refused("an optimizer that is replaced during fit", fix)
        batches = trainer.accumulate_grad_batches
        number = trainer.fit_loop.epoch_loop.batch_idx % batches
        self._is_fused = batches == 1 and not self._has_hooks and not self._clips_by_hook()

        def loss() -> fs.Weighted:
            if number:
                _reseed(live.device, number)
            outputs.append(output := training_step())
            value = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(value, Tensor):  # Lightning skips this batch, or raises.
                return fs.Weighted(torch.zeros((), device=live.device), 0)
            # As in Lightning, ranks count equally, and a short window is divided like a full one.
            value = value / batches if batches > 1 else value
            _private.call_hooks(trainer, "on_before_backward", value)
            return fs.Weighted(value, 1)

        def loss_and_aux() -> tuple[fs.Weighted, dict[str, fs.Summed]]:
            return loss(), self._signals.aux() if self._signals else {}

        with live.paused(), self._explained():
            self._follow_requires_grad()
            # The batch is in the closure, so funcshard neither counts nor copies it.
            if self._is_fused:
                live.grads.clear()
                step = self._step(clip_norm=self._clip_norm())
                live.state, metrics = step(live.state, object(), loss_and_aux)
            else:
                (metrics, self._buffers), self._new_grads = self._value_and_grad(
                    live.state, object(), loss_and_aux
                )
                self._window = [*self._window, metrics] if number else [metrics]
                live.keep_buffers(self._buffers)
        live.settled()
        if self._signals:
            self._signals.follow(metrics)
        [output] = outputs
        if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
            return {**output, "loss": output["loss"].detach()}
        return output.detach() if isinstance(output, Tensor) else output

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "differentiated Tensors does not require grad" in str(error):
                error.add_note(
                    "A parameter that the optimizer lacks is frozen. Give a hand-written "
                    "checkpoint function only `[p for p in params if p.requires_grad]`."
                )
            raise

    def accumulate(self) -> None:
        """Lightning calls for backward here, after it has had its chance to zero the gradients."""
        grads, new, self._new_grads = self._live.grads, self._new_grads, {}
        alike = [name for name, grad in new.items() if type(grads.get(name)) is type(grad)]
        _private.add_each([_local(grads[n]) for n in alike], [_local(new.pop(n)) for n in alike])
        grads.update({n: grad + grads[n] if n in grads else grad for n, grad in new.items()})
        if self._has_hooks:
            _private.call_hooks(self._trainer, "on_after_backward")

    def update(self, optimizer: Optimizer) -> None:
        if self._is_fused:
            return
        trainer, live = self._trainer, self._live
        _private.call_hooks(trainer, "on_before_optimizer_step", optimizer)
        if self._clips_by_hook():
            _private.call_module_hook(
                trainer,
                "configure_gradient_clipping",
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )
        edited = self._has_hooks or self._clips_by_hook()
        if edited and live.grads and trainer.precision == "16-mixed" and self._overflowed():
            next(iter(live.grads.values())).fill_(math.nan)  # A clamp may have hidden the overflow.
        with live.paused():
            buffers, self._buffers = self._buffers, None
            if buffers:  # Hooks may have written to the state's since.
                own = live.state.buffers
                names = [n for n, b in buffers.items() if n in own and own[n].shape == b.shape]
                _private.copy_each([buffers[n] for n in names], [own[n] for n in names])
            live.state, _ = fs.apply_gradients(
                live.state, live.grads, buffers=buffers, clip_norm=self._clip_norm()
            )
        live.settled()

    def _overflowed(self) -> bool:
        """This waits for the device, as a `GradScaler` does."""
        return not all(math.isfinite(metrics.grad_norm) for metrics in self._window)

    def _clips_by_hook(self) -> bool:
        return self._own_clipping or self._trainer.gradient_clip_algorithm == "value"

    def _clip_norm(self) -> float | None:
        limit = self._trainer.gradient_clip_val
        return limit if limit and limit > 0 and not self._clips_by_hook() else None

    def _follow_requires_grad(self) -> None:
        live = self._live
        if not live.switched:
            return
        groups = self._optimizer.param_groups
        held = {id(param) for group in groups for param in group["params"]}
        wanted = {
            n for n in live.switched if live.requires_grad[n] and id(live.parameters[n]) in held
        }
        names = (live.state.trainable.keys() - live.switched) | wanted
        live.state = fs.set_trainable(live.state, lambda name, _: name in names)
        live.grads, live.switched = {n: g for n, g in live.grads.items() if n in names}, set()

    def _warn_of_missing_grad(self) -> None:
        hook = _private.running_hook(self._trainer.lightning_module)
        if self._is_fused and not self._has_warned and not hook.endswith("zero_grad"):
            self._has_warned = True
            logger.warning(
                "%s reads param.grad, which is None, since the update has used it up. Read it in "
                "on_before_optimizer_step.",
                hook or "Some code",
            )


def _local(grad: Any) -> Tensor:
    return grad.to_local() if hasattr(grad, "to_local") else grad


def _reseed(device: torch.device, number: int) -> None:
    """funcshard seeds a call by the step, which all batches of a window share."""
    seed = hash((torch.initial_seed(), number)) % 2**63
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
