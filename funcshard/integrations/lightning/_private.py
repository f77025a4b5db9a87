"""Every use of a private name of Lightning. Check these when it has a release."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from weakref import ref

from torch import Tensor, nn

from funcshard.integrations.lightning._packages import in_use, package_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object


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
    package_of(trainer).trainer.call._call_lightning_module_hook(trainer, name, *args, **kwargs)


def call_hooks(trainer: Trainer, name: str, *args: Any) -> None:
    """Those of the callbacks, and then the module's."""
    package_of(trainer).trainer.call._call_callback_hooks(trainer, name, *args)
    call_module_hook(trainer, name, *args)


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
    """DDP's launcher, process group and samplers.

    Which package's they are shows only when a trainer takes the strategy. Until then it passes for
    a strategy of either, and has the few attributes that a trainer looks at first.
    """

    _accelerator = _precision_plugin = _checkpoint_io = None

    def __init__(self) -> None:
        for package in in_use():
            package.strategies.ParallelStrategy.register(Base)

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        stock = package_of(accelerator).strategies.DDPStrategy
        if stock not in type(self).__mro__:
            self.__class__ = _joined(type(self), stock)
            stock.__init__(self)
        self._accelerator = accelerator

    def _configure_launcher(self) -> None:
        # One process needs none, and can then be a notebook's.
        if self.world_size > 1 or self.num_nodes * self.num_processes > 1:
            super()._configure_launcher()

    def sync_batch_norms(self, model: nn.Module) -> None:
        if self._layer_sync:
            self._layer_sync.apply(model)


@cache
def _joined(own: type, stock: type) -> Any:
    members = {"__module__": own.__module__}
    return types.new_class(own.__name__, (own, stock), {}, lambda body: body.update(members))
