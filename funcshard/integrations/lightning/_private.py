"""Every use of a private name of Lightning. Check these when it has a release."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from torch import Tensor, nn


def wrap_closures(
    trainer: Trainer, closure: Callable[..., Any], zero_grad: Callable[..., Any]
) -> None:
    """Have each batch's closure, and the part of it that zeroes gradients, called through these."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def make_closure(*args: Any) -> Any:
        made: Any = type(loop)._make_closure(loop, *args)
        weak, stock = ref(made), type(made).closure  # A cycle would keep the batch alive.
        made.closure = lambda: closure(partial(stock, weak()))
        made._zero_grad_fn = made._zero_grad_fn and partial(zero_grad, made._zero_grad_fn)
        return made

    vars(loop)["_make_closure"] = make_closure


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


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


def has_checkpoint_plugin(trainer: Trainer) -> bool:
    """The strategy's own attribute has a default."""
    return trainer._accelerator_connector.checkpoint_io is not None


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
