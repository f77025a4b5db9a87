"""The methods of `Trainer` that touch weights, gradients or the optimizer's state.

The stock loop hands each microbatch to `training_step`, which only keeps it. `optimizer.step()`
then runs them all as one funcshard step, whose loss function is the stock `training_step`.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Trainer

import funcshard as fs
from funcshard.integrations.transformers import _checkpoints, _refusals
from funcshard.integrations.transformers._accelerator import NoLossYet, take_over
from funcshard.integrations.transformers._checkpoints import RandomState, parts_of
from funcshard.integrations.transformers._model import ShardedModel, is_on_meta
from funcshard.integrations.transformers._patching import do_nothing, patch, patched

_COMPUTE = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SAVING = "save_model", "_save", "_save_checkpoint"


class ShardedTrainer(Trainer):
    """Made by `sharded`. During `train()`, the weights live in `sharded_state`."""

    _init_options: ClassVar[Mapping[str, Any]]
    _sharded: ShardedModel | None = None
    model: Any
    optimizer: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refusals.check_class(type(self))
        super().__init__(*args, **kwargs)
        _refusals.check_launch(self)
        _refusals.check_callbacks(self.callback_handler.callbacks)
        self._precision()
        # On the object, since a subclass's `prediction_step` need not call the inherited one.
        patch(self, prediction_step=self._with_weights(self.prediction_step))
        for name in _SAVING:
            if _refusals.is_users(self, name):
                patch(self, **{name: self._with_plain_model(getattr(self, name))})
        handler = self.callback_handler
        patch(handler, call_event=self._with_weights_for_callbacks(handler.call_event))

    @property
    def sharded_state(self) -> fs.State:
        """The state of the running or last `train()`, as for `fs.export(..., weights="ema")`."""
        if self._sharded is None:
            raise AttributeError("There is no sharded_state before train().")
        return self._sharded.state

    @property
    def _released(self) -> ShardedModel | None:
        """The sharded model, while the module lacks weights of its own or shows the state's."""
        sharded = self._sharded
        if sharded is None or sharded.module is not self.model:
            return None
        return sharded if sharded.is_released or sharded.is_bound else None

    # Setting up.

    def create_accelerator_and_postprocess(self) -> None:
        _refusals.check_arguments(self.args, self._init_options)
        super().create_accelerator_and_postprocess()
        take_over(self.accelerator, self._update, self._place)

    def _is_placed_by_funcshard(self, model: nn.Module) -> bool:
        """Such a model may not fit on a device. TRL needs it there to precompute, though."""
        at_params = self._init_options.get("shard") == "params"
        precomputes = getattr(self.args, "precompute_ref_log_probs", False)
        return is_on_meta(model) or (at_params and not precomputes)

    def _place(self, model: nn.Module) -> None:
        if not getattr(model, "is_quantized", False):
            self._move_model_to_device(model, self.args.device)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._is_placed_by_funcshard(model):
            super()._move_model_to_device(model, device)

    def _precision(self) -> fs.Precision:
        compute = _COMPUTE[self.accelerator.mixed_precision]
        given = self._init_options.get("precision", fs.Precision(compute))
        if not isinstance(given, fs.Precision) or given.compute != compute:
            raise ValueError(
                f"The training arguments ask for {compute}, but sharded got precision={given!r}. "
                "Set bf16 or fp16 there. `precision` takes only an fs.Precision of that dtype."
            )
        return given

    def _shard(self, optimizer: torch.optim.Optimizer | None, *checkpoint: str) -> ShardedModel:
        args = self.args
        options = {"seed": args.seed, "timeout": args.ddp_timeout, **self._init_options}
        options |= {"device": args.device, "precision": self._precision()}
        if self._sharded and self._sharded.module is self.model:  # It has been loaded, and trained.
            options |= {"weights": None, "grow": None}
        if checkpoint:
            given = options.get("weights") or []
            options["weights"] = [
                *(given if isinstance(given, list | tuple) else [given]),
                *checkpoint,
            ]
        reference = getattr(self, "ref_model", None)
        if reference is not None and getattr(args, "sync_ref_model", False):
            super()._move_model_to_device(reference, args.device)  # A callback writes to it.
            reference = None
        elif reference is not None and not self._is_placed_by_funcshard(reference):
            reference = None
        return ShardedModel(self.model, optimizer, options, reference)

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        _refusals.check_arguments(self.args, self._init_options)
        _refusals.check_callbacks(self.callback_handler.callbacks)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _checkpoints.newest(str(self.args.output_dir))
        if released := self._released:
            released.restore()
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        except BaseException as error:
            if self._released and "meta" in str(error).lower().split():
                error.add_note(
                    "During train(), a sharded trainer's model has its parameters on meta. Run it "
                    "inside `with fs.bind(trainer.sharded_state):`, on all ranks."
                )
            # With several ranks, the others may not be here to gather the weights.
            if fs.world_size() == 1:
                self._finish()
            raise

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        prepared = super()._prepare_for_training(max_steps, loader, None)
        optimizer = self.optimizer.optimizer
        earlier = None if optimizer.state else getattr(optimizer, "_funcshard", None)
        has_parts = checkpoint is not None and parts_of(checkpoint).exists()
        sharded = self._shard(optimizer, *([checkpoint] if checkpoint and not has_parts else []))
        if checkpoint and has_parts:
            like = {"state": sharded.state, "scheduler": self.lr_scheduler}
            sharded.state = fs.load(parts_of(checkpoint), like=like, donate=True)["state"]
        elif earlier:
            fresh, kept = sharded.state.opt_state, earlier.state.opt_state
            sharded.state = sharded.state.replace(
                opt_state={n: kept.get(n, fresh[n]) for n in fresh}
            )
        sharded.release()
        # The moments go with the optimizer, to a second `train()` or to another trainer.
        self._sharded = optimizer._funcshard = sharded
        self._own_checkpoint = Path(checkpoint).resolve() if checkpoint else None
        self._microbatches: list[dict[str, Any]] = []
        self._step_metrics: fs.Metrics | None = None
        # `torch.func` would repeat a microbatch that it refuses, and TRL would log that one twice.
        self._sharded_step = fs.train_step(
            self._microbatch_loss,
            clip_norm=self.args.max_grad_norm if self.args.max_grad_norm > 0 else None,
            autodiff="autograd",
            compile=self.args.torch_compile,
        )
        return prepared

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        self._microbatches.append({"inputs": inputs, "items": num_items_in_batch})
        return NoLossYet(self._tr_loss.device)

    def _update(self) -> bool:
        """Returns whether fp16 overflowed. To know that, the stock trainer waits as well."""
        sharded, microbatches = self._released, self._microbatches
        if sharded is None:
            raise RuntimeError("A sharded trainer's optimizer steps only in train().")
        self._microbatches = []
        if not self.model.training:
            self.model.train()
        self.optimizer.train()
        # A step that knows that it has one microbatch needs less memory.
        batch = microbatches[0] if len(microbatches) == 1 else fs.Microbatches(microbatches)
        with patched(sharded, in_step=True):
            sharded.state, self._step_metrics = self._sharded_step(
                sharded.state, batch, len(microbatches), *sharded.others
            )
        return self.accelerator.mixed_precision == "fp16" and self._step_metrics.skipped

    def _microbatch_loss(self, model: nn.Module, batch: Any, count: int, *_: Any) -> fs.Weighted:
        losses: list[Tensor] = []
        with patched(self.accelerator, backward=lambda loss, **_: losses.append(loss)):
            logged = super().training_step(model, batch["inputs"], batch["items"])
        if self.args.logging_nan_inf_filter:
            steps = 1 + self.state.global_step - self._globalstep_last_logged
            logged = logged.where(logged.isfinite(), self._tr_loss / steps)
        self._tr_loss += logged
        # The trainer has scaled its losses to be summed, and a step averages them.
        return fs.Weighted(sum(losses[1:], losses[0]).float() * count, 1)

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self.control.should_log and self._step_metrics is not None:
            grad_norm = self._step_metrics.grad_norm  # Reading it waits for the device.
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _finish(self) -> None:
        """A model that came on `meta` may fit on no rank, so it stays in the state."""
        if (released := self._released) and not released.came_on_meta:
            released.restore()

    # Evaluation and callbacks.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        untrained = self._sharded is None or self._sharded.module is not self.model
        unloaded = untrained and self._init_options.get("weights") is not None
        if self._released or not (unloaded or self._is_placed_by_funcshard(self.model)):
            return super().evaluation_loop(*args, **kwargs)
        # Outside `train()`, the user may have edited the module, so it is sharded afresh.
        sharded = self._shard(None)
        sharded.release()
        with patched(self, _sharded=sharded), sharded.kernel_pins:
            return super().evaluation_loop(*args, **kwargs)

    def _with_weights(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Bound for one batch at a time, so that ranks meet before the loop's own collectives."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with released.bound() if (released := self._released) else nullcontext():
                return function(*args, **kwargs)

        return call

    def _with_plain_model(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A subclass that saves in its own way would write the parameters that are on `meta`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            released = self._released
            with released.restored() if released and not released.is_bound else nullcontext():
                return function(*args, **kwargs)

        return call

    def _with_weights_for_callbacks(self, call_event: Callable[..., Any]) -> Callable[..., Any]:
        def call(event: str, *args: Any, **kwargs: Any) -> Any:
            if event == "on_train_end":
                self._finish()
            released, callbacks = self._released, self.callback_handler.callbacks
            if (
                released
                and not released.is_bound
                and any(_refusals.is_users(c, event) for c in callbacks)
            ):
                with released.bound_for_callbacks():
                    return call_event(event, *args, **kwargs)
            return call_event(event, *args, **kwargs)

        return call

    # Checkpoints.

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}").resolve()
        # A step that this run saves twice must stay whole meanwhile, as it may be the only one.
        if self.args.should_save and folder != self._own_checkpoint:
            _checkpoints.clear(str(folder))
        self._own_checkpoint = folder
        super()._save_checkpoint(model, trial)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        released, folder = self._released, str(output_dir or self.args.output_dir)
        if released is None or state_dict is not None:
            return super()._save(output_dir, state_dict)
        adapters = getattr(self.model, "peft_config", {}).values()
        if len(adapters) > 1 or any(adapter.is_prompt_learning for adapter in adapters):
            return self._with_plain_model(super()._save)(folder)  # Only peft can write these.
        released.export(folder)
        # The stock method adds the tokenizer and the arguments, and must leave the weights alone.
        if hasattr(self.model, "save_pretrained"):
            with patched(self.model, save_pretrained=do_nothing):
                super()._save(folder)
        elif self.args.should_save and self.processing_class is not None:
            self.processing_class.save_pretrained(folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        generators = RandomState(self.args.device)
        parts = {"state": self.sharded_state, "scheduler": self.lr_scheduler, "random": generators}
        has_base = not getattr(self.model, "peft_config", None)
        fs.save(parts, parts_of(output_dir), frozen=has_base, metadata={"ranks": fs.world_size()})

    def _save_scaler(self, output_dir: str) -> None:
        """The loss scale is in the state."""

    def _save_rng_state(self, output_dir: str) -> None:
        """It is committed with the state."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are loaded once there is a state to load them into."""
        _checkpoints.check_resumable(os.fspath(resume_from_checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (parts := parts_of(checkpoint)).exists():
            return
        if fs.read_metadata(parts)["ranks"] == fs.world_size():
            fs.load(parts, like={"random": RandomState(self.args.device)})

    def _load_best_model(self) -> None:
        sharded, best = self._released, str(self.state.best_model_checkpoint)
        assert sharded is not None
        if parts_of(best).exists():
            like = {"state": sharded.state}
            sharded.state = fs.load(parts_of(best), like=like, donate=True)["state"]
        else:  # With `save_only_model`.
            sharded.restore()
            optimizer: Any = sharded.optimizer
            self._sharded = optimizer._funcshard = self._shard(optimizer, best)
            self._sharded.release()
