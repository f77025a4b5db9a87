"""Every use of a private name of Lightning or torch. Check these when either has a release."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from torch import Tensor, nn

without_torch_function = torch._C.DisableTorchFunctionSubclass


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, sources)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def buffer_places(model: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The dict and key of each buffer. Assigning to the dict runs none of the module's code."""
    return ((module._buffers, key) for module in model.modules() for key in module._buffers)


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `Module.to` does, which is how the states of torchmetrics are reached."""
    model._apply(convert)


def call_module_hook(trainer: Trainer, name: str, *args: Any, **kwargs: Any) -> None:
    call._call_lightning_module_hook(trainer, name, *args, **kwargs)


def call_hooks(trainer: Trainer, name: str, *args: Any) -> None:
    """Those of the callbacks, and then the module's."""
    call._call_callback_hooks(trainer, name, *args)
    call_module_hook(trainer, name, *args)


def running_hook(module: LightningModule) -> str:
    return module._current_fx_name or ""


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(False)


def keep_samplers(trainer: Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def divert_signals(trainer: Trainer, sigterm: Any, requeue: Any, before_batch: Any) -> None:
    """Call this before the trainer installs its handlers."""
    handlers = {"_sigterm_notifier_fn": sigterm, "_slurm_sigusr_handler_fn": requeue}
    vars(trainer._signal_connector).update(handlers)
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = before_batch


def set_received_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def requeue(trainer: Trainer) -> None:
    """Save a checkpoint, and have SLURM start the job again."""
    connector: Any = trainer._signal_connector
    number = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
    type(connector)._slurm_sigusr_handler_fn(connector, number, None)


class Base(DDPStrategy):
    """DDP's launcher, process group and samplers."""

    def _configure_launcher(self) -> None:
        # One process needs none, and can then be a notebook's.
        if self.world_size > 1 or self.num_nodes * self.num_processes > 1:
            super()._configure_launcher()

    def sync_batch_norms(self, model: nn.Module) -> None:
        if self._layer_sync:
            self._layer_sync.apply(model)
