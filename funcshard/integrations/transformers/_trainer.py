"""The methods of `Trainer` that touch weights, gradients or the optimizer's state.

Each runs where the stock loop has it. The model shows the state, so nothing else has to change.
"""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import SCALER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

import funcshard as fs
from funcshard.integrations import resuming
from funcshard.integrations.accelerate._groups import AsGroups, GroupLoader, once_a_group
from funcshard.integrations.accelerate._settings import COMPUTE, check_precision
from funcshard.integrations.adapter import Adapter
from funcshard.integrations.options import frozen_state, may_shard_weights
from funcshard.integrations.resuming import load_parts
from funcshard.integrations.transformers import _checkpoints, _refusals
from funcshard.integrations.transformers._accelerator import FilteredLoss, take_over
from funcshard.integrations.transformers._checkpoints import has_parts, parts_of
from funcshard.module.slots import having
from funcshard.runtime.randomness import RandomState
from funcshard.weights.custom_io import LOADING, custom_code
from funcshard.weights.names import unwrap

_KNOWN = ("transformers", "trl", "funcshard")
_LOG_PROBS = "_get_per_token_logps_and_entropies"


class ShardedTrainer(Trainer):
    """Made by `sharded`."""

    _init_options: ClassVar[Mapping[str, Any]]
    _adapter: Adapter | None = None
    _sharded_model: nn.Module | None = None
    _came_on_meta = False
    model: Any
    optimizer: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _refusals.check_launch(self)
        self._precision()
        # On the object, since a subclass's methods need not call the inherited ones.
        vars(self)["prediction_step"] = self._with_bound_weights(self.prediction_step)
        vars(self)["training_step"] = partial(self._around_training_step, self.training_step)
        vars(self.callback_handler)["on_train_end"] = self._end_training

    @property
    def sharded_state(self) -> fs.State:
        """The state of the running or last `train()`, as for `fs.export(..., weights="ema")`."""
        if self._adapter is None:
            raise AttributeError("There is no sharded_state before train().")
        return self._adapter.state

    @property
    def _sharded(self) -> Adapter | None:
        """The adapter, while the model shows its state or has that bound."""
        adapter = self._adapter if self._sharded_model is self.model else None
        return adapter if adapter and (adapter.is_bound or not adapter.is_released) else None

    # Setting up.

    def create_accelerator_and_postprocess(self) -> None:
        _refusals.check_arguments(self.args, self._init_options)
        super().create_accelerator_and_postprocess()
        take_over(self.accelerator, self._update, self._place)
        self.accelerator._adapter_now = lambda: self._sharded
        self.accelerator._training_adapter = lambda: self._training

    def _is_placed_by_funcshard(self, model: nn.Module) -> bool:
        """Such a model may not fit on a device. TRL needs it there to precompute, though."""
        at_params = may_shard_weights(self._init_options)
        precomputes = getattr(self.args, "precompute_ref_log_probs", False)
        return _is_on_meta(model) or (at_params and not precomputes)

    def _place(self, model: nn.Module) -> None:
        if getattr(model, "is_quantized", False):
            return
        has_state = model is self.model or model is getattr(self, "ref_model", None)
        move = self._move_model_to_device if has_state else super()._move_model_to_device
        move(model, self.args.device)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._is_placed_by_funcshard(model):
            super()._move_model_to_device(model, device)

    def _precision(self) -> fs.Precision:
        compute = COMPUTE[self.accelerator.mixed_precision]
        given = self._init_options.get("precision", fs.Precision(compute))
        check_precision(given, compute, "bf16 or fp16")
        return given

    def _shard(self, optimizer: torch.optim.Optimizer | None, *checkpoint: str) -> Adapter:
        """Without an `optimizer`, nothing trains."""
        args = self.args
        options = {"seed": args.seed, "timeout": args.ddp_timeout, **self._init_options}
        options |= {"device": args.device, "precision": self._precision()}
        if self._sharded_model is self.model:  # It has been loaded, and perhaps trained.
            options |= {"weights": None, "grow": None}
        else:
            self._came_on_meta = _is_on_meta(self.model)
        if checkpoint:
            given = options.get("weights") or []
            given = given if isinstance(given, list | tuple) else [given]
            options["weights"] = [*given, *checkpoint]
        if optimizer is None:
            state = frozen_state(self.model, options, "weights", "grow", "fresh")
        else:
            state = fs.init(self.model, optimizer, **options)
        self._sharded_model = self.model

        reference, others = getattr(self, "ref_model", None), []
        if reference is not None and getattr(args, "sync_ref_model", False):
            super()._move_model_to_device(reference, args.device)  # A callback writes to it.
        elif reference is not None and self._is_placed_by_funcshard(reference):
            others = [frozen_state(reference, options, "context_parallel")]
        adapter = Adapter(state, others, compile=args.torch_compile)
        adapter.is_last = lambda: self.accelerator.sync_gradients
        adapter.resume()
        owners = (kind for kind in type(self).__mro__ if "training_step" in vars(kind))
        if optimizer and any(kind.__module__.partition(".")[0] not in _KNOWN for kind in owners):
            adapter.follow_forwards()
        return adapter

    @property
    def _group_size(self) -> int:
        """Not `get_cp_size`, with which Trainer takes each rank's loss for a part."""
        return self._init_options.get("context_parallel", 1)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._group_size

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self._counting_groups("gather"):
            super()._track_num_input_tokens(inputs)

    def _counting_groups(self, gather: str) -> AbstractContextManager[None]:
        """In this block, the accelerator's method `gather` takes one rank of each group."""
        if self._group_size == 1:
            return nullcontext()
        stock, size = getattr(self.accelerator, gather), self._group_size
        return having(
            self.accelerator,
            gather,
            lambda value: once_a_group(stock(value), self.accelerator.num_processes, size),
        )

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """In evaluation, each rank runs whole sequences of its own."""
        stock = partial(super()._get_dataloader, *args, **kwargs)
        if not kwargs.get("is_training") or self._group_size == 1:
            return stock()
        groups = AsGroups(self.accelerator, self._group_size)
        prepare = partial(Accelerator.prepare_data_loader, groups)
        with having(self.accelerator, "prepare_data_loader", prepare):
            return GroupLoader(stock(), groups.share_draws)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if type(dataloader) is GroupLoader:
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        _refusals.check_arguments(self.args, self._init_options)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _checkpoints.newest(str(self.args.output_dir))
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        except BaseException:
            # With several ranks, the others may not be here to gather the weights.
            if fs.world_size() == 1:
                self._release()
            raise

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        prepared = super()._prepare_for_training(max_steps, loader, None)
        if self.args.save_strategy != "no":
            is_adapter = bool(getattr(self.model, "peft_config", None))
            _checkpoints.check_kind(str(self.args.output_dir), self.state.global_step, is_adapter)
        self._resumes_parts = checkpoint is not None and has_parts(checkpoint)
        if checkpoint and not self._resumes_parts:
            self._resume_stock(checkpoint)
        else:
            self._adapter = adapter = self._shard(self.optimizer.optimizer)
            if checkpoint:
                like = {"state": adapter.state, "scheduler": self.lr_scheduler}
                adapter.state = load_parts(parts_of(checkpoint), like)
        self._own_checkpoint = Path(checkpoint).resolve() if checkpoint else None
        return prepared

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        # Both may write to the weights, which is for the state to take up before they are bound.
        model.train()
        self.optimizer.train()
        # GRPO generates here, which must not run again after a shortage or be part of a schedule.
        adapter, stock, inputs = self._training, super().training_step, self._prepare_inputs(inputs)

        def run() -> Any:
            prepared = having(self, "_prepare_inputs", lambda inputs: inputs)
            counting = self._counting_groups("gather_for_metrics")
            with adapter.microbatch(inputs), adapter.autocast(), prepared, counting:
                return stock(model, copy.copy(inputs), num_items_in_batch)

        return adapter.repeating(run)

    def _around_training_step(
        self, function: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """A subclass's own `training_step` may run forward and backward itself."""
        with self._training.training(any_forward=False), self._generating():
            loss = function(*args, **kwargs)
        if not self.args.logging_nan_inf_filter:
            return loss
        steps = 1 + self.state.global_step - self._globalstep_last_logged
        return FilteredLoss(loss.where(loss.isfinite(), self._tr_loss / steps))

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Ranks generate to different lengths, so those that are done must go on serving."""
        adapter = self._training

        def bound(keep_after: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            was_bound = adapter.is_bound
            with adapter.evaluating(keep_after):
                result = function(*args, **kwargs)
            if was_bound and not keep_after:
                adapter.meet()
            return result

        with ExitStack() as stack:
            for owner, name, keep_after in ((self.model, "generate", 0), (self, _LOG_PROBS, 1)):
                if (function := getattr(owner, name, None)) is not None:
                    stack.enter_context(having(owner, name, partial(bound, keep_after, function)))
            yield

    @property
    def _training(self) -> Adapter:
        if (adapter := self._sharded) is None:
            raise RuntimeError("A sharded trainer runs backward and steps only in train().")
        return adapter

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """To find out, the stock method would read every `.grad`."""
        return False

    def _update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether fp16 overflowed. To know that, the stock trainer waits as well."""
        metrics = self._training.step(optimizer)
        return self.accelerator.mixed_precision == "fp16" and metrics.skipped

    def _end_training(self, *args: Any, **kwargs: Any) -> Any:
        self._release()
        return type(self.callback_handler).on_train_end(self.callback_handler, *args, **kwargs)

    def _release(self) -> None:
        """A model that came on `meta` may fit on no rank, so it stays sharded."""
        if (adapter := self._sharded) and not self._came_on_meta:
            adapter.release()

    # Evaluation.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        unloaded = self._sharded_model is not self.model and self._init_options.get("weights")
        if self._sharded or not (unloaded or self._is_placed_by_funcshard(self.model)):
            return super().evaluation_loop(*args, **kwargs)
        # Outside `train()`, the user may have edited the module, so it is sharded afresh.
        trained, self._adapter = self._adapter, self._shard(None)
        try:
            result = super().evaluation_loop(*args, **kwargs)
            self._release()
            return result
        finally:
            self._adapter = trained or self._adapter

    def _with_bound_weights(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Bound for one batch at a time, so that ranks meet before the loop's own collectives."""

        def call(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            run = partial(function, model, inputs, *args, **kwargs)
            if (adapter := self._sharded) is None:
                return run()
            with self._generating():
                return adapter.predict(run, inputs)

        return call

    # Checkpoints.

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}").resolve()
        # A step that this run saves twice must stay whole meanwhile, as it may be the only one.
        if self.args.should_save and folder != self._own_checkpoint:
            _checkpoints.clear(str(folder), self.args.save_only_model)
        self._own_checkpoint = folder
        super()._save_checkpoint(model, trial)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        adapter, folder = self._sharded, Path(output_dir or str(self.args.output_dir))
        if adapter is None or state_dict is not None or not self._exports(adapter):
            return super()._save(output_dir, state_dict)
        # An export holds one leaf at a time, where `save_pretrained` would gather them all.
        tensors = (t for t in self.model.state_dict().values() if isinstance(t, Tensor))
        dtypes = {t.dtype for t in tensors if t.is_floating_point()}
        state, dtype = adapter.state, dtypes.pop() if len(dtypes) == 1 else None
        model = unwrap(self.model)
        has_layout = isinstance(model, PreTrainedModel) or hasattr(model, "peft_config")
        path = folder if has_layout else folder / SAFE_WEIGHTS_NAME
        fs.export(state, path, weights=state.bound_weights or "params", dtype=dtype)
        # The stock method adds the tokenizer and the arguments, and must leave the weights alone.
        with tempfile.TemporaryDirectory() as rest:
            with having(model, "save_pretrained", lambda *_, **__: None):
                super()._save(rest, state_dict={})
            for file in Path(rest).rglob("*"):
                if file.is_file() and file.name != SAFE_WEIGHTS_NAME:
                    (target := folder / file.relative_to(rest)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    shutil.copyfile(file, target)

    def _exports(self, adapter: Adapter) -> bool:
        """Otherwise the model saves itself on the main rank, which reads the weights that it needs.

        That suits an adapter, which is small, and a class with a `save_pretrained` of its own.
        """
        configs = getattr(self.model, "peft_config", {}).values()
        if adapter.state.bound_weights:  # The model has those weights in the compute dtype.
            return len(configs) <= 1 and not any(each.is_prompt_learning for each in configs)
        stock = PreTrainedModel.save_pretrained
        return not configs and getattr(type(unwrap(self.model)), "save_pretrained", stock) is stock

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        generators = RandomState(self.args.device)
        parts = {"state": self.sharded_state, "scheduler": self.lr_scheduler, "random": generators}
        has_base = not getattr(self.model, "peft_config", None)
        arguments = _checkpoints.arguments_of(output_dir) if self.args.should_save else None
        metadata = {"ranks": fs.world_size(), "arguments": arguments}
        fs.save(parts, parts_of(output_dir), frozen=has_base, metadata=metadata)
        if self.args.should_save:
            _checkpoints.leave_notices(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        """The loss scale is in the state."""

    def _save_rng_state(self, output_dir: str) -> None:
        """It is committed with the state."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are loaded once there is a state to load them into."""
        _checkpoints.check_resumable(os.fspath(resume_from_checkpoint))

    def _resume_stock(self, checkpoint: str) -> None:
        """The stock code loads the optimizer, and each rank keeps its own rows of that."""
        self._load_weights(checkpoint, lambda: Trainer._load_from_checkpoint(self, checkpoint))
        scaler = {}
        if _checkpoints.has_stock_state(checkpoint):
            self._load_optimizer_and_scheduler(checkpoint)
            if self.accelerator.scaler is not None and Path(checkpoint, SCALER_NAME).is_file():
                self._load_scaler(checkpoint)
                scaler = self.accelerator.scaler.state_dict()
        resuming.take_over(self._training.state, self.state.global_step, scaler)

    def _load_weights(self, checkpoint: str, stock_load: Callable[[], None]) -> None:
        """A rank reads only its slices of a whole model. The stock code reads anything else."""
        names = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME
        is_whole = any(Path(checkpoint, name).is_file() for name in names)
        if is_whole and not custom_code(self.model, LOADING):
            self._adapter = self._shard(self.optimizer.optimizer, checkpoint)
            return
        self._adapter = self._shard(self.optimizer.optimizer)
        stock_load()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not self._resumes_parts:
            super()._load_rng_state(checkpoint)
        elif fs.read_metadata(parts := parts_of(checkpoint))["ranks"] == fs.world_size():
            fs.load(parts, like={"random": RandomState(self.args.device)})

    def _load_best_model(self) -> None:
        adapter, best = self._training, str(self.state.best_model_checkpoint)
        fs.barrier()  # The main rank may still be writing it.
        if has_parts(best):
            adapter.state = load_parts(parts_of(best), {"state": adapter.state})
        else:  # With `save_only_model`, or from the stock run that this one resumed.
            self._load_weights(best, super()._load_best_model)
            scaler = resuming.scaler_of(adapter.state)
            resuming.take_over(self._training.state, self.state.global_step, scaler)


def _is_on_meta(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters())
