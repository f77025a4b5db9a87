"""The strategy: where Lightning's stock loops call into funcshard."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

import funcshard as fs
from funcshard.integrations.lightning import _checkpoints, _private, _settings
from funcshard.integrations.lightning._live import LiveModule
from funcshard.integrations.lightning._settings import Refused
from funcshard.integrations.lightning._signals import Signals
from funcshard.integrations.lightning._training import Training

logger = logging.getLogger("funcshard")


class Strategy(_private.Base):
    """Shards a `LightningModule`'s training. It takes the keyword options of `fs.init`.

    The optimizer comes from `configure_optimizers`, and the device and precision from the trainer.
    Ranks are launched, and data is divided among them, as with `strategy="ddp"`.
    """

    strategy_name = "funcshard"

    def __init__(self, **init_options: Any) -> None:
        _settings.check_options(init_options)
        super().__init__()
        self._options = init_options
        self._live: LiveModule | None = None
        self._training: Training | None = None
        self._resume_from: str | Path | None = None
        self._prediction: _Prediction | None = None
        self._failure: BaseException | None = None
        self._warnings: set[str] = set()

    @property
    def state(self) -> fs.State:
        """The current state, as for `fs.export`. After a run, it is that run's last."""
        self._current.take_up_buffers()
        return self._current.state

    @contextmanager
    def bind(self, *, weights: str = "params") -> Iterator[nn.Module]:
        """`fs.bind` of `state`, for use in hooks and in evaluation steps."""
        inference = torch.is_inference_mode_enabled()
        # funcshard tracks writes by version counters, which inference tensors lack.
        with (
            self._current.paused(),
            torch.inference_mode(False),
            fs.bind(self._current.state, weights=weights) as module,
            torch.inference_mode(inference),
            torch.no_grad(),
        ):
            # An EMA's `copy_to` goes by these flags.
            for name, parameter in module.named_parameters():
                if self._current.requires_grad[name]:
                    parameter.requires_grad = True
            yield module

    @property
    def _current(self) -> LiveModule:
        if self._live is None:
            raise RuntimeError("There is no state until the trainer has set up a module to run.")
        return self._live

    def _warn_once(self, message: str) -> None:
        if self.is_global_zero and message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    # Setting up, and ending a run.

    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        self._failure = self._resume_from = None
        _settings.check_trainer(self.lightning_module.trainer)
        _settings.precision(self.precision_plugin, self._options.get("precision"))
        super().setup_environment()
        if fs.world_size() != self.world_size:
            raise ValueError(
                f"The job has {fs.world_size()} ranks, but the Trainer's devices and num_nodes "
                f"make {self.world_size}. Set them to match the launcher's."
            )
        if left_open := LiveModule.of(self.lightning_module):
            left_open.close()

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            super().setup_distributed()
        else:  # DDP's sampler would shuffle a loader that the default strategy leaves in order.
            assert self.lightning_module is not None
            _private.keep_samplers(self.lightning_module.trainer)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
        self.accelerator.setup(trainer)
        if fitting:
            _settings.check_checkpoint_folders(trainer)
            self.sync_batch_norms(module)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        if fitting:
            self.setup_optimizers(trainer)
            if type(self.optimizers[0]).__module__.startswith("lightning."):
                raise Refused("a configure_optimizers that returns None", "Return an optimizer.")
        # Evaluation needs no optimizer, and SGD without momentum keeps no state.
        state = self._init(module, self.optimizers[0] if fitting else fs.optim.sgd(0.0))
        trainable = set(state.trainable)
        if self._resume_from is not None:
            state = _checkpoints.load(self._resume_from, state, optimizer=fitting)
        self._live = LiveModule(module, state, self.root_device, self._shard)
        # As in Lightning, the module's flags say what trains, and not the checkpoint.
        self._live.switched = trainable ^ state.trainable.keys()
        signals = Signals(trainer) if self.world_size > 1 else None
        self._training = Training(trainer, self._live, signals) if fitting else None

    def _init(self, module: LightningModule, optimizer: Any) -> fs.State:
        options = dict(self._options)
        options.setdefault("seed", self.broadcast(torch.initial_seed()))
        options["precision"] = _settings.precision(self.precision_plugin, options.get("precision"))
        last, self._live, self._training, ema = self._live, None, None, None
        trained: set[str] = set()
        # After a run the module has that run's weights, so only the EMA needs to be carried over.
        if last is not None and last.module is module:
            options |= {"weights": None, "grow": None}
            if self._resume_from is None and (ema := last.state.ema) is not None:
                trained = set(last.state.trainable)
                if not isinstance(optimizer, Optimizer):
                    options["trainable"] = lambda name, _: name in trained
        del last  # Or two whole states would have to fit.
        state = fs.init(module, optimizer, device=self.root_device, **options)
        if ema is not None and state.trainable.keys() == trained:
            return state.replace(ema=ema).clone()
        return state

    @property
    def _shard(self) -> str:
        return self._options.get("shard", "grads")

    def model_to_device(self) -> None:
        """The state holds the weights, so a full copy of them on the GPU would be waste."""

        def move(tensor: Tensor) -> Tensor:
            stays = isinstance(tensor, nn.Parameter) or tensor.is_meta
            return tensor if stays else tensor.to(self.root_device)

        assert self.lightning_module is not None
        _private.convert_tensors(self.lightning_module, move)

    def on_exception(self, exception: BaseException) -> None:
        self._failure = exception

    def teardown(self) -> None:
        if self._prediction is not None:
            self._prediction.end(self._failure)
            self._prediction = None
        if self._live is not None and self._live.is_open:
            if self._failure is not None and self.world_size > 1:
                return  # Other ranks may not come to a gather, so the module stays on the state.
            self._live.close()
        super().teardown()

    # Training.

    def on_train_start(self) -> None:
        assert self.lightning_module is not None
        if self.lightning_module.trainer.checkpoint_callbacks:
            _checkpoints.rehearse_save(self.lightning_module.trainer)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._training is not None
        return self._training.forward_and_backward(partial(super().training_step, *args, **kwargs))

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        assert self._training is not None
        self._training.accumulate()
        return closure_loss

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        assert self._training is not None
        if kwargs:
            raise Refused(f"optimizer.step({', '.join(kwargs)})", "Pass only the closure.")
        loss = closure()
        self._training.update(optimizer)
        return loss

    # Evaluation.

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Unlike `fs.bind`, Lightning keeps the modes that hooks set, and writes to buffers."""
        live, grad = self._current, torch.is_grad_enabled()
        in_training = [module for module in live.module.modules() if module.training]
        with live.paused():
            with self.bind() as bound, torch.set_grad_enabled(grad):
                for module in in_training:
                    module.training = True
                yield
                buffers = dict(bound.named_buffers())
            if resized := live.keep_buffers(buffers):
                self._warn_once(
                    f"An evaluation step changed the shape of the buffer {min(resized)}, and that "
                    "is dropped. Collect results in a list, or in a metric of torchmetrics."
                )
        live.settled()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() if self._prediction else self._evaluating():
            return super().predict_step(*args, **kwargs)

    def on_validation_start(self) -> None:
        trainer = self._current.module.trainer
        assert isinstance(trainer, Trainer)
        sanity = trainer.sanity_checking
        self._check_even(trainer.num_sanity_val_batches if sanity else trainer.num_val_batches)

    def on_test_start(self) -> None:
        assert self.lightning_module is not None
        self._check_even(self.lightning_module.trainer.num_test_batches)

    def _check_even(self, batches: Any) -> None:
        if self._shard == "params" and self.world_size > 1:
            everyone = [None] * self.world_size
            dist.all_gather_object(everyone, batches)
            if any(each != batches for each in everyone):
                raise Refused(
                    f"shard='params' with ranks that evaluate {everyone} batches",
                    "Give all the same number, as DistributedSampler does, or use shard='grads'.",
                )

    def on_predict_start(self) -> None:
        if self._shard == "params" and self.world_size > 1:
            assert self.lightning_module is not None
            self._prediction = _Prediction(self.lightning_module.trainer, self._evaluating())

    # Checkpoints.

    def lightning_module_state_dict(self) -> Any:
        return _checkpoints.Weights()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise Refused("storage_options", "Save to a folder that all ranks have mounted.")
        if "lr_schedulers" not in checkpoint:
            self._warn_once(
                "A checkpoint has the optimizer's state, also with save_weights_only. For the "
                "weights alone, call fs.export(trainer.strategy.state, path)."
            )
        # As in Lightning, rank 0's dict is the one that is saved, so any world size can resume.
        part = _checkpoints.Part(self.broadcast(_checkpoints.without_weights(checkpoint)))
        live = self._current
        if not live.is_open:
            _checkpoints.follow_module(live.state, live.module)
        with live.paused(), torch.inference_mode(False):
            fs.save({"model": live.state, "trainer": part}, filepath)

    def load_checkpoint(self, checkpoint_path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        """Lightning asks before there is an optimizer, so `setup` loads the state."""
        if self._live is not None and self._live.is_open:
            raise Refused("a restore in the middle of a run", "Pass ckpt_path to the next call.")
        self._resume_from = checkpoint_path
        return _checkpoints.read(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        _checkpoints.without_weights(dict(checkpoint))  # It refuses weights that a hook put in.

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """`setup` has loaded it."""


class _Prediction(Callback):
    """Keeps sharded weights bound for a whole pass, since ranks predict unequal numbers of batches.

    It comes first among the callbacks, as the others may end the pass with a collective.
    """

    def __init__(self, trainer: Any, binding: Any) -> None:
        self._callbacks, self._stack = trainer.callbacks, ExitStack()
        self._stack.enter_context(binding)
        self._callbacks.insert(0, self)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stack.close()

    def end(self, failure: BaseException | None) -> None:
        self._callbacks.remove(self)
        if failure is not None:  # The ranks that wait in the binding learn of it.
            self._stack.__exit__(type(failure), failure, failure.__traceback__)
        self._stack.close()
