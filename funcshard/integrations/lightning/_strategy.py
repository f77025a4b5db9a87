"""The strategy: where Lightning's stock loops call into funcshard."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import funcshard as fs
from funcshard.checkpoint.folder import delete, is_checkpoint
from funcshard.distributed.job.environment import is_loopback
from funcshard.distributed.job.network import keep_store_private, prepare_gloo
from funcshard.integrations import resuming
from funcshard.integrations.adapter import Adapter
from funcshard.integrations.lightning import _checkpoints, _private, _settings
from funcshard.integrations.lightning._packages import package_of
from funcshard.integrations.lightning._settings import Refused
from funcshard.integrations.lightning._signals import Signals
from funcshard.integrations.lightning._training import Training
from funcshard.integrations.options import check_options, may_shard_weights
from funcshard.integrations.resuming import load_parts
from funcshard.runtime.randomness import RandomState

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class Strategy(_private.Base):
    """Shards a `LightningModule`'s training. It takes the keyword options of `fs.init`.

    The optimizers come from `configure_optimizers`, and the device and precision from the trainer.
    Ranks are launched, and data is divided among them, as with `strategy="ddp"`.
    """

    strategy_name = "funcshard"

    def __init__(self, **init_options: Any) -> None:
        check_options("Strategy", init_options, _settings.OWNED)
        super().__init__()
        self._options = init_options
        self._adapter: Adapter | None = None
        self._module: LightningModule | None = None
        self._is_running = False
        self._training: Training | None = None
        self._resume_from: str | Path | None = None
        self._prediction: _Prediction | None = None
        self._failure: BaseException | None = None
        self._file: tuple[dict[str, Any], bool] | None = None
        """A stock checkpoint that waits for the state, and whether it loads strictly."""
        self._dumped: dict[str, Any] = {}
        self._has_optimizer = self._is_folder = False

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

    # Setting up, and ending a run.

    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        self._failure = self._resume_from = self._file = None
        self._is_running = False
        _settings.check_callbacks(self.lightning_module.trainer)
        _settings.precision(self.precision_plugin, self._options.get("precision"))
        super().setup_environment()
        if fs.world_size() != self.world_size:
            raise ValueError(
                f"The job has {fs.world_size()} ranks, but the Trainer's devices and num_nodes "
                f"make {self.world_size}. Set them to match the launcher's."
            )

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            self.set_world_ranks()
            place = self.cluster_environment
            assert place is not None
            if not dist.is_initialized() and is_loopback(place.main_address):
                prepare_gloo(on_one_host=True)
                _server = keep_store_private(place.main_address, place.main_port, self.global_rank)
            super().setup_distributed()
        else:  # DDP's sampler would shuffle a loader that the default strategy leaves in order.
            assert self.lightning_module is not None
            _private.keep_samplers(self.lightning_module.trainer)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
        self.accelerator.setup(trainer)
        if fitting:
            self.sync_batch_norms(module)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        if fitting:
            self.setup_optimizers(trainer)
            package = package_of(trainer)
            if type(self.optimizers[0]).__module__.startswith(package.__name__):
                raise Refused("a configure_optimizers that returns None", "Return an optimizer.")
            for callback in trainer.callbacks if self._resume_from else ():  # type: ignore[attr-defined]
                if isinstance(callback, package.callbacks.BaseFinetuning):
                    callback.on_fit_start(trainer, module)  # It restores the groups that it added.
        if not (fitting or self._resume_from) and self._module is module:
            # The last run's state keeps its optimizer and EMA, which a later save must have.
            self._current.resume()
        else:
            self._set_up_state(trainer, fitting)
        self._is_running = True
        if fitting:
            self._training = Training(trainer, self._current)
            if self.world_size > 1:
                Signals(trainer, self._current)

    def _set_up_state(self, trainer: Trainer, fitting: bool) -> None:
        module, options = trainer.lightning_module, dict(self._options)
        options["precision"] = _settings.precision(self.precision_plugin, options.get("precision"))
        loads_late = self._loads_late()
        last = self._adapter if self._module is module else None
        self._adapter = self._training = ema = None
        # After a run the module has that run's weights, so only the EMA needs to be carried over.
        if last is not None:
            options |= {"weights": None, "grow": None}
            if self._resume_from is None:
                ema, trained = last.state.ema, set(last.state.trainable)
        del last  # Or two whole states would have to fit.
        # Evaluation needs no optimizer, and SGD without momentum keeps no state.
        optimizer = self.optimizers if fitting else fs.optim.sgd(0.0)
        state = fs.init(module, optimizer, device=self.root_device, **options)
        trainable = set(state.trainable)
        if self._resume_from is not None and self._file is None:
            state = load_parts(self._resume_from, {"model": state}, optimizer=fitting)
            if fitting:
                _checkpoints.load_random_state(self._resume_from, self.root_device)
        elif ema is not None and trainable == trained:
            state = state.replace(ema=ema).clone()
        self._adapter, self._module, self._has_optimizer = Adapter(state), module, fitting
        self._adapter.resume()
        if self._file is not None:
            (checkpoint, strict), self._file = self._file, None
            if loads_late:
                super().load_model_state_dict(checkpoint, strict)
            scaler = checkpoint.get(type(self.precision_plugin).__qualname__, {})
            averages = checkpoint.get(_checkpoints.AVERAGES)
            resuming.take_over(self.state, checkpoint.get("global_step", 0), scaler, averages)
        if self._resume_from is not None:  # What modules load themselves, as metrics do.
            self.model_to_device()

    def _loads_late(self) -> bool:
        """Whether `fs.init` fills the module, so that a file's weights must wait for it."""
        assert self.lightning_module is not None
        on_meta = any(param.is_meta for param in self.lightning_module.parameters())
        return on_meta or self._options.get("weights") is not None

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
        if self._training is not None:
            self._training.end()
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

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._training is not None
        self._training.batch = batch

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._training is not None
        return self._training.training_step(partial(super().training_step, *args, **kwargs))

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        assert self._training is not None
        self._training.backward(closure_loss, *args, **kwargs)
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
        if may_shard_weights(self._options) and self.world_size > 1:
            everyone = [None] * self.world_size
            dist.all_gather_object(everyone, batches)
            if any(each != batches for each in everyone):
                raise Refused(
                    f"shard='params' or memory= with ranks that evaluate {everyone} batches",
                    "Give all the same number, as DistributedSampler does, or use shard='grads'.",
                )

    def on_predict_start(self) -> None:
        if may_shard_weights(self._options) and self.world_size > 1:
            assert self.lightning_module is not None
            trainer = self.lightning_module.trainer
            self._prediction = _Prediction(trainer, self._current.evaluating())

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Sharded weights are gathered only if they are read."""
        with torch.inference_mode(False):
            weights = super().lightning_module_state_dict()
        self._dumped = dict(weights)
        return weights

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """It is filled in later if the checkpoint is a file."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        assert self.lightning_module is not None
        weights, self._dumped = self._dumped, {}
        with torch.inference_mode(False):
            self._current.follow_module()
            is_folder = (
                self.is_global_zero
                and storage_options is None
                and not _private.has_checkpoint_plugin(self.lightning_module.trainer)
                # After `test(ckpt_path=...)`, only the optimizer has the moments of the last `fit`.
                and (self._has_optimizer or not self.optimizers)
                and _checkpoints.fits_a_folder(checkpoint, weights, filepath)
            )
            # As in Lightning, rank 0's dict is the one that is saved, so any world size can resume.
            plain = _checkpoints.without_weights(checkpoint) if is_folder else None
            if self.is_global_zero:
                _checkpoints.unlink_if_link(filepath)
            fs.barrier()  # The others serve what rank 0 reads.
            if (plain := self.broadcast(plain)) is None:
                return self._save_file(checkpoint, filepath, storage_options)
            parts = {"model": self.state, "trainer": _checkpoints.Part(plain)}
            parts["random"] = RandomState(self.root_device)
            fs.save(parts, filepath, metadata={"ranks": self.world_size})

    def _save_file(self, checkpoint: dict[str, Any], path: str | Path, options: Any) -> None:
        """Rank 0 gathers it all, one tensor at a time, into host memory."""
        if self.is_global_zero:
            averages = resuming.averages_of(self.state)
            weights = checkpoint.get("state_dict", {})
            weights.update(_checkpoints.on_host(dict(weights)))  # In place, to keep its versions.
            if "optimizer_states" in checkpoint:
                states = map(super().optimizer_state, self.optimizers)
                checkpoint["optimizer_states"] = _checkpoints.on_host(list(states))
            if scaler := checkpoint.get(type(self.precision_plugin).__qualname__):
                scaler.update(resuming.scaler_of(self.state))
            if averages["tensors"]:
                checkpoint[_checkpoints.AVERAGES] = averages
            with _checkpoints.replacing(Path(path)):
                super().save_checkpoint(checkpoint, path, options)
        fs.barrier()

    def remove_checkpoint(self, filepath: str | Path) -> None:
        """Lightning would also remove the user's own files from a folder."""
        if not self.is_global_zero:
            return
        if os.path.islink(filepath):
            os.unlink(filepath)
        elif is_checkpoint(Path(filepath)):
            delete(Path(filepath))
        else:
            super().remove_checkpoint(filepath)

    def load_checkpoint(
        self, checkpoint_path: str | Path, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Lightning asks before there is an optimizer, so `setup` loads the state."""
        if self._is_running:
            raise Refused("a restore in the middle of a run", "Pass ckpt_path to the next call.")
        self._resume_from, self._is_folder = checkpoint_path, os.path.isdir(checkpoint_path)
        if self._is_folder:
            return _checkpoints.read(checkpoint_path, super().lightning_module_state_dict())
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._is_folder:
            self._file = dict(checkpoint), strict
            if not self._loads_late():
                super().load_model_state_dict(checkpoint, strict)
        elif not isinstance(checkpoint["state_dict"], _checkpoints.Weights):
            _checkpoints.Weights().refuse()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """`setup` has loaded a folder's. Of a file's, each rank keeps its own rows."""
        if not self._is_folder:
            for optimizer, saved in zip(
                self.optimizers, checkpoint["optimizer_states"], strict=False
            ):
                optimizer.load_state_dict(saved)
            self._current.resume()


class _Prediction:
    """Keeps sharded weights bound for a whole pass, since ranks predict unequal numbers of batches.

    It comes first among the callbacks, as the others may end the pass with a collective.
    """

    def __init__(self, trainer: Any, binding: Any) -> None:
        self._callbacks, self._stack = trainer.callbacks, ExitStack()
        self._stack.enter_context(binding)
        self._callback = package_of(trainer).Callback()
        self._callback.on_predict_epoch_end = lambda *_: self._stack.close()
        self._callbacks.insert(0, self._callback)

    def end(self, failure: BaseException | None) -> None:
        self._callbacks.remove(self._callback)
        if failure is not None:  # The ranks that wait in the binding learn of it.
            self._stack.__exit__(type(failure), failure, failure.__traceback__)
        self._stack.close()
