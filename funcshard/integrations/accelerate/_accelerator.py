"""The accelerator: `prepare` makes one state of all that trains, and the loop drives it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from weakref import WeakSet

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

import funcshard as fs
from funcshard.integrations.accelerate import _checkpoints, _settings
from funcshard.integrations.accelerate._groups import AsGroups, GroupLoader
from funcshard.integrations.accelerate._routing import Routed, SteppingOptimizer
from funcshard.integrations.adapter import Adapter
from funcshard.integrations.gradient import parameters_of
from funcshard.integrations.options import frozen_state, may_shard_weights
from funcshard.integrations.resuming import EveryonesDraws, scaler_of

_adapters: WeakSet[Adapter] = WeakSet()
"""In a notebook, a cell that has raised may have left one in the middle of a microbatch."""


class ShardedAccelerator(Routed):
    """Made by `sharded`."""

    _init_options: ClassVar[Mapping[str, Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(Accelerator).bind(*args, **kwargs)
        _settings.check_arguments(given.arguments)
        self._adapter: Adapter | None = None
        super().__init__(*args, **kwargs)
        _settings.check(self)
        self._options = _settings.init_options(self, self._init_options)
        size = self._options.get("context_parallel", 1)
        self._groups = AsGroups(self, size) if size != 1 else None
        self._to_shard: list[nn.Module] = []
        self._stepped: list[Optimizer] = []
        self._in_state: list[object] = []
        self._is_preparing, self._skips_sync = False, False
        self._folder = Path()
        """The one that is being saved or loaded. Only a hook is told which."""
        self.register_save_state_pre_hook(self._before_save)
        self.register_load_state_pre_hook(self._before_load)

    @property
    def sharded_state(self) -> fs.State:
        """The current state, as for `fs.export(..., weights="ema")` or its `plan`."""
        if self._adapter is None:
            raise AttributeError("There is no sharded_state before `prepare` gets a model.")
        self._adapter.end()
        return self._adapter.state

    def _adapter_now(self) -> Adapter | None:
        return self._adapter

    def _training_adapter(self) -> Adapter:
        if self._adapter is None or not self._stepped:
            raise RuntimeError(
                "A sharded accelerator trains only what it has prepared. Pass the model and its "
                "optimizer to `accelerator.prepare`, and use what that returns."
            )
        return self._adapter

    # Preparing.

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._is_preparing = True
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            self._is_preparing = False
        self._make_state()
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if evaluation_mode:
            return super().prepare_model(model, device_placement, evaluation_mode)
        # This gives forward its autocast. The state places the weights, and compiles the blocks.
        if model not in self._to_shard:
            self._to_shard.append(model)
            super().prepare_model(model, device_placement=False, evaluation_mode=True)
        self._make_state()
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        if optimizer in self._optimizers:
            return optimizer
        stepping = SteppingOptimizer(optimizer, self._update)
        params = set(map(id, parameters_of(stepping)))
        # A later stage of training may bring a new optimizer for the same parameters.
        self._stepped = [
            each
            for each in self._stepped
            if each not in self._in_state or params.isdisjoint(map(id, parameters_of(each)))
        ]
        self._stepped.append(stepping.optimizer)
        self._optimizers.append(stepping)
        self._make_state()
        return stepping

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._groups is None or type(data_loader) is GroupLoader:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        loader = Accelerator.prepare_data_loader(self._groups, data_loader, *args, **kwargs)
        return GroupLoader(loader, self._share_draws)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if type(dataloader) is GroupLoader:
            return dataloader.skipping(num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        if self._groups is None:
            return super().gather_for_metrics(*args, **kwargs)
        return self._groups.gather_for_metrics(*args, **kwargs)

    def _share_draws(self) -> None:
        if self._groups is not None:
            self._end_microbatch()
            self._groups.share_draws()

    def _make_state(self) -> None:
        members: list[object] = [*self._to_shard, *self._stepped]
        if self._is_preparing or members == self._in_state or not self._to_shard:
            return
        for adapter in list(_adapters):
            adapter.end()
        options, last, self._adapter = dict(self._options), self._adapter, None
        if last is not None:
            if last.state.step and options.get("ema"):
                raise ValueError("The EMA would start again. Prepare all models before training.")
            options |= {"weights": None, "grow": None} if last.state.trainable else {}
            last.stop_following()
            del last  # Or two whole states would have to fit.
        held = [param for optimizer in self._stepped for param in parameters_of(optimizer)]
        model, companions = _split(self._to_shard, held)
        # Until there is an optimizer, SGD without momentum keeps no state.
        state = fs.init(model, self._stepped or fs.optim.sgd(0.0), **options)
        others = []
        for companion in companions:
            if may_shard_weights(options):
                # As under DDP, it keeps its dtype. An autoencoder may need fp32.
                others.append(frozen_state(companion, options | {"precision": "fp32"}))
            elif not getattr(companion, "is_quantized", False):
                companion.to(self.device)
        self._adapter = Adapter(state, others, compile=self.state.dynamo_plugin.backend != "NO")
        self._adapter.is_last = self._is_last
        self._adapter.resume()
        self._adapter.follow_forwards()
        self._draws, self._in_state = EveryonesDraws(state), members
        _adapters.add(self._adapter)

    def free_memory(self, *objects: Any) -> Any:
        if self._adapter is not None:
            self._adapter.end()
            self._adapter.stop_following()
        self._adapter, self._to_shard, self._stepped, self._in_state = None, [], [], []
        return super().free_memory(*objects)

    # Training.

    def _is_last(self) -> bool:
        return self.sync_gradients and not self._skips_sync

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        self._share_draws()
        with super().accumulate(*models), self._training_adapter().training():
            yield

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        before, self._skips_sync = self._skips_sync, True
        try:
            yield
        finally:
            self._skips_sync = before

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "A sharded accelerator cannot honour join_uneven_inputs. All ranks take each step, so "
            "leave even_batches=True."
        )

    def _update(self, optimizer: Optimizer) -> bool:
        """Returns whether fp16 overflowed. To know that, the stock accelerator waits as well."""
        adapter = self._training_adapter()
        if optimizer not in self._stepped:
            raise RuntimeError(
                "A later `prepare` has given this optimizer's parameters to another."
            )
        self._draws.note()
        metrics = adapter.step(optimizer)
        if self.scaler is None:
            return False
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler_of(adapter.state))
        return metrics.skipped

    def end_training(self) -> None:
        self._end_microbatch()
        super().end_training()

    def _end_microbatch(self) -> None:
        if self._adapter is not None:
            self._adapter.end()

    # Checkpoints.

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Sharded weights are gathered only if they are read, which one rank may do alone."""
        self._end_microbatch()
        return super().get_state_dict(model, unwrap)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        self._end_microbatch()
        location = super().save_state(*args, **kwargs)
        if self._adapter is not None and self._writes_files:
            _checkpoints.finish(self._folder, self._adapter.state, self._draws)
        return location

    @property
    def _writes_files(self) -> bool:
        on_each = self.project_configuration.save_on_each_node
        return self.is_local_main_process if on_each else self.is_main_process

    def _before_save(self, models: list[nn.Module], weights: list[Any], folder: str) -> None:
        self._folder = Path(folder)
        if self._adapter is not None and self._writes_files:
            _checkpoints.begin(self._folder)

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        if (adapter := self._adapter) is None:
            return super().load_state(input_dir, load_kwargs, **kwargs)
        self.wait_for_everyone()  # The main process may still be writing it.
        adapter.gradient.clear()
        super().load_state(input_dir, load_kwargs, **{"map_location": "cpu", **kwargs})
        scaler = self.scaler.state_dict() if self.scaler else {}
        _checkpoints.resume(self._folder, adapter.state, self._draws, scaler)
        self._draws.note()

    def _before_load(self, models: list[nn.Module], folder: str) -> None:
        self._folder = Path(folder)
        _checkpoints.check_finished(self._folder)


def _split(models: list[nn.Module], held: list[Any]) -> tuple[nn.Module, list[nn.Module]]:
    """One module with all that may train, under the names of accelerate's files, and the rest."""
    ids = set(map(id, held))
    trained = [m for m in models if any(p.requires_grad or id(p) in ids for p in m.parameters())]
    trained = trained or models[:1]
    inside = {id(param) for model in trained for param in model.parameters()}
    companions = [
        m for m in models if m not in trained and inside.isdisjoint(map(id, m.parameters()))
    ]
    members = {
        f"model_{number}" if number else "model": model
        for number, model in enumerate(each for each in models if each not in companions)
    }
    if loose := [param for param in held if id(param) not in inside]:
        members["loose"] = nn.ParameterList(loose)
    return nn.ModuleDict(members) if len(members) > 1 else trained[0], companions
