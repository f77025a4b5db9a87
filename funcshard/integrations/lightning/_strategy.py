"""The strategy: where Lightning's stock loops call into funcshard."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

import funcshard as fs
from funcshard.integrations.adapter import Adapter, RandomState
from funcshard.integrations.lightning import _checkpoints, _private, _settings
from funcshard.integrations.lightning._settings import Refused
from funcshard.integrations.lightning._signals import Signals
from funcshard.integrations.lightning._training import Training
from funcshard.module.live import on_grad_read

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
        self._adapter: Adapter | None = None
        self._module: LightningModule | None = None
        self._is_running = False
        self._training: Training | None = None
        self._resume_from: str | Path | None = None
        self._prediction: _Prediction | None = None
        self._failure: BaseException | None = None
        self._warnings: set[str] = set()

    @property
    def state(self) -> fs.State:
        """The current state, as for `fs.export`. After a run, it is that run's last."""
        return self._current.state

    def bind(self, *, weights: str = "params") -> AbstractContextManager[nn.Module]:
        """`fs.bind` of `state`, for use in hooks and in evaluation steps."""
        return self._current.bind(weights)

    @property
    def _current(self) -> Adapter:
        if self._adapter is None:
            raise RuntimeError("There is no state until the trainer has set up a module to run.")
        return self._adapter

    def _warn_once(self, message: str) -> None:
        if self.is_global_zero and message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    # Setting up, and ending a run.

    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        self._failure = self._resume_from = None
        self._is_running = False
        _settings.check_trainer(self.lightning_module.trainer)
        _settings.precision(self.precision_plugin, self._options.get("precision"))
        super().setup_environment()
        if fs.world_size() != self.world_size:
            raise ValueError(
                f"The job has {fs.world_size()} ranks, but the Trainer's devices and num_nodes "
                f"make {self.world_size}. Set them to match the launcher's."
            )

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
        if not (fitting or self._resume_from) and self._module is module:
            # The last run's state keeps its optimizer and EMA, which a later save must have.
            self._current.resume()
        else:
            self._set_up_state(trainer, fitting)
        self._is_running = True
        if fitting:
            signals = Signals(trainer) if self.world_size > 1 else None
            self._training = Training(trainer, self._current, signals)
            on_grad_read[:] = [self._training.note_grad_read]

    def _set_up_state(self, trainer: Trainer, fitting: bool) -> None:
        module, options = trainer.lightning_module, dict(self._options)
        options.setdefault("seed", self.broadcast(torch.initial_seed()))
        options["precision"] = _settings.precision(self.precision_plugin, options.get("precision"))
        last = self._adapter if self._module is module else None
        self._adapter = self._training = ema = None
        # After a run the module has that run's weights, so only the EMA needs to be carried over.
        if last is not None:
            options |= {"weights": None, "grow": None}
            if self._resume_from is None:
                ema, trained = last.state.ema, set(last.state.trainable)
        del last  # Or two whole states would have to fit.
        # Evaluation needs no optimizer, and SGD without momentum keeps no state.
        optimizer = self.optimizers[0] if fitting else fs.optim.sgd(0.0)
        state = fs.init(module, optimizer, device=self.root_device, **options)
        trainable = set(state.trainable)
        if self._resume_from is not None:
            state = _checkpoints.load(self._resume_from, state, optimizer=fitting)
            # As in Lightning, the module's flags say what trains, and not the checkpoint.
            if fitting and state.trainable.keys() != trainable:
                state = fs.set_trainable(state, lambda name, _: name in trainable)
            if fitting:
                _checkpoints.load_random_state(self._resume_from, self.root_device)
        elif ema is not None and trainable == trained:
            state = state.replace(ema=ema).clone()
        self._adapter, self._module = Adapter(state), module
        self._adapter.resume()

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
        on_grad_read.clear()
        was_running, self._is_running = self._is_running, False
        if was_running:
            if self._failure is not None and self.world_size > 1:
                return  # Other ranks may not come to a gather, so the module stays on the state.
            self._current.release()
        # Lightning would move the optimizer's state to the CPU, and so gather it on every rank.
        optimizers, self._optimizers = self._optimizers, []
        try:
            super().teardown()
        finally:
            self._optimizers = optimizers

    # Training.

    def on_train_start(self) -> None:
        assert self.lightning_module is not None
        if self.lightning_module.trainer.checkpoint_callbacks:
            _checkpoints.rehearse_save(self.lightning_module.trainer)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        assert self._training is not None
        self._training.backward(closure_loss)
        return closure_loss.detach()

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

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._current.evaluating():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._current.evaluating():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() if self._prediction else self._current.evaluating():
            return super().predict_step(*args, **kwargs)

    def on_validation_start(self) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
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
            self._prediction = _Prediction(
                self.lightning_module.trainer, self._current.evaluating()
            )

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
        with torch.inference_mode(False):
            self._current.follow_module()
            parts = {"model": self.state, "trainer": part, "random": RandomState(self.root_device)}
            fs.save(parts, filepath, metadata={"ranks": self.world_size})

    def load_checkpoint(self, checkpoint_path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        """Lightning asks before there is an optimizer, so `setup` loads the state."""
        if self._is_running:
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
