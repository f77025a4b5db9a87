"""A trainer's model, whose weights move into a `State` and back."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

import funcshard as fs
from funcshard.integrations.transformers._patching import do_nothing, patched


class ShardedModel:
    """A module and its state. Without an `optimizer`, nothing trains.

    Args:
        options: Those of `fs.init`.
        reference: A frozen model that the loss also runs, to be sharded in the same way.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | None,
        options: Mapping[str, Any],
        reference: nn.Module | None,
    ) -> None:
        self.module, self.optimizer = module, optimizer
        self.came_on_meta = is_on_meta(module)
        self.in_step = False
        self.is_released = False
        """Whether the state alone has the trained weights."""
        held = {p for group in optimizer.param_groups for p in group["params"]} if optimizer else ()
        parameters = module.named_parameters(remove_duplicate=False)
        self._trained = {name: p for name, p in parameters if p.requires_grad and p in held}
        if optimizer is None:
            self._state = _frozen(module, options, "weights", "grow")
        else:
            self._state = fs.init(module, optimizer, **options)
        self.others = [] if reference is None else [_frozen(reference, options)]
        self._modules = [module] if reference is None else [module, reference]
        self._device = options["device"]
        self.kernel_pins = ExitStack()
        """Until this is closed, Hub kernels are chosen for the state's device."""

    @property
    def state(self) -> fs.State:
        """The newest, also if Ctrl-C came between a step and the assignment of its result."""
        return self._state.latest()

    @state.setter
    def state(self, state: fs.State) -> None:
        self._state = state

    @property
    def is_bound(self) -> bool:
        return self.in_step or self.state.bound_weights is not None

    def release(self) -> None:
        """Put the module's trained parameters on `meta`, where stale values cannot be read."""
        # A callback may still hold these, and freeze them.
        self._flags = {n: (p, p.requires_grad) for n, p in self.module.named_parameters()}
        stand_ins = {own: nn.Parameter(own.to("meta")) for own in self._trained.values()}
        for name, own in self._trained.items():
            self._put(name, stand_ins[own])
        for own, stand_in in stand_ins.items():
            vars(stand_in).update(vars(own))
            # The optimizer keeps these, so their memory is given up here.
            own.data = own.new_full((), math.nan).expand(own.shape)
        # A pretrained model picks its kernels at each change of mode, by its first parameter.
        for model in self.module.modules():
            if isinstance(model, PreTrainedModel):
                self.kernel_pins.enter_context(patched(model, _kernels_device=self._device))
        self.is_released = True

    def restore(self) -> None:
        """Give the module its own parameters back, with the state's values."""
        if not self.is_released:
            return
        # A model that came on `meta` gets new parameters, so the optimizer has to follow.
        before = dict(self._trained)
        for name, own in before.items():
            self._put(name, own)
        fs.to_module(self.state, share_frozen=True)
        self._trained = {name: self.module.get_parameter(name) for name in before}
        successor = {before[name]: new for name, new in self._trained.items()}
        for group in self.optimizer.param_groups if self.optimizer else ():
            group["params"] = [successor.get(own, own) for own in group["params"]]
        self.kernel_pins.close()
        self.is_released = False

    def _put(self, name: str, tensor: Tensor) -> None:
        path, _, key = name.rpartition(".")
        setattr(self.module.get_submodule(path), key, tensor)

    @contextmanager
    def bound(self) -> Iterator[None]:
        """The module and the reference model have their states' weights in this block."""
        with ExitStack() as stack:
            for state, module in zip((self.state, *self.others), self._modules, strict=True):
                if not (self.in_step or state.bound_weights):  # The user may have bound the EMA.
                    stack.enter_context(_bound_in_its_mode(state, module))
            yield

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The module is a plain one in this block, with the full weights on every rank."""
        self.restore()
        try:
            yield
        finally:
            self.release()

    @contextmanager
    def bound_for_callbacks(self) -> Iterator[None]:
        """Like `bound`, for code that may change what `fs.bind` would put back in silence."""
        with self.bound():
            parameters = dict(self.module.named_parameters())
            for name in parameters.keys() & self._trained.keys():
                parameters[name].requires_grad = True
            before = {name: (b, b._version) for name, b in self.module.named_buffers()}
            yield
            switched = [n for n, p in parameters.items() if p.requires_grad != (n in self._trained)]
            switched += [n for n, (own, flag) in self._flags.items() if own.requires_grad != flag]
            hooked = [name for name, parameter in parameters.items() if _has_hooks(parameter)]
            written: dict[str, Tensor] = {
                name: buffer.clone()
                for name, buffer in self.module.named_buffers()
                if name in before
                and (before[name][0] is not buffer or before[name][1] != buffer._version)
            }
        if switched:
            raise ValueError(
                f"A callback changed requires_grad of {switched[0]}, which a sharded trainer "
                "cannot follow. End train(), freeze or unfreeze, and go on with a new trainer."
            )
        if hooked:
            raise ValueError(
                f"A callback registered a gradient hook on {hooked[0]}, which would never run. "
                "Register it before train()."
            )
        for name, value in written.items():
            if name in (buffers := self.state.buffers):
                buffers[name].copy_(value)

    def export(self, folder: str) -> None:
        """In the module's dtype, if it has just one, since the state's masters are always fp32."""
        tensors = (t for t in self.module.state_dict().values() if isinstance(t, Tensor))
        dtypes: set[torch.dtype] = {t.dtype for t in tensors if t.is_floating_point()}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        fs.export(self.state, folder, weights=self.state.bound_weights or "params", dtype=dtype)


@contextmanager
def _bound_in_its_mode(state: fs.State, module: nn.Module) -> Iterator[None]:
    """The trainer sets the mode. `fs.bind` would switch it twice, and kernels along with it."""
    train = module.train
    with patched(module, train=do_nothing), fs.bind(state), patched(module, train=train):
        yield


def _has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_on_meta(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters())


def _frozen(module: nn.Module, options: Mapping[str, Any], *more: str) -> fs.State:
    placement = ("shard", "precision", "device", "transport", "mesh", "keep_gathered", "timeout")
    chosen = {name: options[name] for name in (*placement, "seed", *more) if name in options}
    return fs.init(module, trainable=[], **chosen)
