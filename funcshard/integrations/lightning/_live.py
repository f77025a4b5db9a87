"""The module's own tensors as windows on a state, so that hooks never see stale values.

Between funcshard's calls, each parameter and buffer has a class that sends its operators to the
state's leaf. Nothing is gathered or copied until a hook uses a value.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import funcshard as fs
from funcshard.integrations.lightning import _private

_FORM = {"shape", "dtype", "ndim", "layout", "size", "dim", "numel", "nelement", "element_size"}
_FORM |= {"stride", "grad_fn", "is_leaf", "is_sparse", "is_floating_point", "is_complex", "__len__"}
_FORM |= {"is_contiguous", "register_hook", "register_post_accumulate_grad_hook", "__hash__"}
_FORM |= {"_has_compatible_shallow_copy_type", "_version", "itemsize", "nbytes"}
_PLACE = {"device", "is_cuda", "is_cpu", "is_meta", "get_device"}
_OPERATORS = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_LAYERS = {F.linear, F.embedding, F.embedding_bag, F.multi_head_attention_forward}
_LAYERS |= {getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}


class _Source(NamedTuple):
    live: "LiveModule"
    name: str
    view: Callable[[Tensor], Tensor] = lambda leaf: leaf
    """From the leaf to the part of it that the tensor shows."""
    former: Tensor | None = None
    """What it shows in place of the leaf, once the parameter's `.data` has been assigned."""


class _Window(Tensor):
    _funcshard: _Source

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        sets = name == "__set__"
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        if isinstance(first, _Window):
            result = first._without_values(func, name, sets, args, kwargs)
            if result is not NotImplemented:
                return result
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        written: Any = [kwargs.get("out"), first if in_place else None]
        targets = set(map(id, optree.tree_leaves(written)))
        windows: dict[int, _Window] = {}

        def value_of(argument: Any) -> Any:
            if not isinstance(argument, _Window):
                return argument
            live, leaf, view, base = argument._funcshard
            if base is None:
                base = live.writable(leaf) if id(argument) in targets else live.read(leaf, func)
            value = view(base)
            if name in ("data_ptr", "untyped_storage"):
                live.addressed.append(value)
            windows[id(value)] = argument
            return value

        arguments: Any = args, kwargs
        arguments = optree.tree_map(value_of, arguments)
        values, options = arguments
        result = func(*values, **options)
        if id(result) in windows:
            return windows[id(result)]
        if in_place or not args or not isinstance(first, _Window):
            return result
        rest = values[1:]
        return first._shown(result, values[0], lambda leaf: func(leaf, *rest, **options))

    def _without_values(self, func: Any, name: str, sets: bool, args: tuple, kwargs: dict) -> Any:
        """Answer what needs no gather, or return `NotImplemented`."""
        live, leaf, *_ = source = self._funcshard
        if isinstance(self, nn.Parameter):
            if name == "grad":
                return live.set_grad(leaf, args[1]) if sets else live.grad(leaf)
            if name == "requires_grad" and not sets:
                return live.requires_grad[leaf]
            if name in ("requires_grad", "requires_grad_"):
                live.set_requires_grad(leaf, args[1] if args[1:] else kwargs.get(name[:-1], True))
                return None if sets else self
        if name == "data" and sets:
            return self._assign(args[1])
        with _private.without_torch_function():
            if name in ("data", "detach"):
                return _alias(self.detach(), source)
            if name in _FORM and leaf in live.parameters:
                return func(*args, **kwargs)
        if name in _PLACE:
            return func(torch.empty(0, device=live.device))
        return NotImplemented

    def _assign(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise ValueError(
                f"{self._funcshard.name} cannot change its shape, dtype or device while the "
                "trainer runs. Do that in `setup` or `configure_model`."
            )
        if value is self:
            return
        live, name, *_ = self._funcshard
        if id(self) in live.aliases[name] or self._funcshard.former is not None:
            live.aliases[name].pop(id(self), None)
            self._funcshard = _Source(live, name, former=value.clone())
            return
        # As in torch, a `.data` that was taken before keeps the old values, to be assigned back.
        former = self.detach().clone()
        for alias in live.aliases.pop(name).values():
            alias._funcshard = alias._funcshard._replace(former=former)
        self.copy_(value)

    def _shown(self, result: Any, value: Tensor, make: Callable[[Tensor], Any]) -> Any:
        """A view of a gathered copy must be a window too, or a write to it would be lost."""
        if type(result) is tuple:
            return tuple(
                self._shown(item, value, lambda leaf, at=at: make(leaf)[at])  # type: ignore[misc]
                for at, item in enumerate(result)
            )
        is_dense = type(result) is Tensor and result.layout is torch.strided
        if not is_dense or _address(result) != _address(value):
            return result
        view = self._funcshard.view
        return _alias(result.detach(), self._funcshard._replace(view=lambda leaf: make(view(leaf))))

    def _plain(self) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.clone(), self.requires_grad)
        return self.clone()

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        """It gathers nothing, so a debugger on one rank may call it."""
        return f"<{self._funcshard.name} of a funcshard state, shape {tuple(self.shape)}>"


@cache
def _window_class(own: type) -> type:
    return _Window if own is Tensor else type(own.__name__, (_Window, own), {})


def _window(tensor: Any, source: _Source) -> Tensor:
    tensor._funcshard, tensor.__class__ = source, _window_class(tensor.__class__)
    return tensor


def _alias(tensor: Any, source: _Source) -> Tensor:
    if source.former is None:
        source.live.aliases[source.name][id(tensor)] = tensor
    return _window(tensor, source)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class LiveModule:
    """A module and its state. Make funcshard's calls on `state` inside `paused()`."""

    def __init__(self, module: nn.Module, state: fs.State, device: torch.device, shard: str):
        self.module, self.state, self.device = module, state, device
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.requires_grad = {name: p.requires_grad for name, p in self.parameters.items()}
        self.switched: set[str] = set()
        """The parameters whose `requires_grad` a hook has changed."""
        self.grads: dict[str, Tensor] = {}
        self.on_missing_grad: Callable[[], None] = lambda: None
        self.is_open = True
        self.aliases: dict[str, WeakValueDictionary[int, Any]] = defaultdict(WeakValueDictionary)
        """The windows that were taken from each parameter or buffer, as by `.data`."""
        self.addressed: list[Tensor] = []
        """Copies whose address was taken, and which must so outlive the operator."""
        self._has_full_weights = shard != "params" and fs.world_size() > 1
        self._is_paused = self._edited = False
        self._leaves: dict[str, Tensor] = {}
        self._full: dict[str, Tensor] = {}

        buffers, trainable = state.buffers, state.trainable
        own = {name: b for name, b in module.named_buffers() if name in buffers}
        names = {id(buffer): name for name, buffer in own.items()}
        places = _private.buffer_places(module)
        self._places = [(d, key, names[id(d[key])]) for d, key in places if id(d[key]) in names]
        # A frozen weight of another class is a quantised one, whose leaves are only its parts.
        own |= {
            n: p for n, p in self.parameters.items() if n in trainable or type(p) is nn.Parameter
        }
        self._own = own
        self._classes = [(t, type(t), _window_class(type(t))) for t in own.values()]
        for name, tensor in own.items():
            _window(tensor, _Source(self, name))

    @staticmethod
    def of(module: nn.Module) -> "LiveModule | None":
        """The one that a run which failed has left open."""
        windows = (p for p in module.parameters() if isinstance(p, _Window))
        return next((window._funcshard.live for window in windows), None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The module is as `fs.init` saw it."""
        if self._is_paused or not self.is_open:
            yield
            return
        self.take_up_buffers()
        self._is_paused, self._leaves = True, {}
        try:
            for tensor, own, _ in self._classes:
                tensor.__class__ = own
            yield
        finally:
            self.state = self.state.latest()  # An interrupt may have come before the assignment.
            for tensor, _, window in self._classes if self.is_open else ():
                tensor.__class__ = window
            self._is_paused, self._leaves, self._full = False, {}, {}

    def settled(self) -> None:
        """Call this after a call of all ranks, which has taken up the hooks' edits."""
        self._edited, self.addressed = False, []

    def close(self) -> None:
        """Give the module the state's values for good. All ranks must call this."""
        with self.paused():
            self.is_open = False
            for tensor in self._own.values():
                del tensor._funcshard  # type: ignore[attr-defined]
            fs.to_module(self.state)
        self.parameters = dict(self.module.named_parameters())
        self._own = self.parameters | dict(self.module.named_buffers())
        self.grads, self._classes, self._places = {}, [], []
        for name, flag in self.requires_grad.items():
            self.parameters[name].requires_grad_(flag)

    def take_up_buffers(self) -> None:
        """Move the buffers that a hook has assigned anew into the state."""
        if self._is_paused:
            return
        new = {}
        for holder, key, name in self._places:
            if isinstance(buffer := holder.get(key), Tensor) and buffer is not self._own[name]:
                new[name], holder[key] = copy.deepcopy(buffer.detach()), self._own[name]
        if not new:
            return
        old = self.state.buffers
        if all((b.shape, b.dtype) == (old[n].shape, old[n].dtype) for n, b in new.items()):
            for name, buffer in new.items():
                old[name].copy_(buffer)
        else:
            self.state, self._leaves = self.state.replace(buffers=old | new).clone(), {}

    def keep_buffers(self, buffers: dict[str, Tensor]) -> set[str]:
        """Take the values of those that have kept their shape, and return the others' names."""
        own = self.state.buffers
        names = [name for name, b in buffers.items() if name in own and own[name].shape == b.shape]
        # A write through `.data` is not an edit, so no broadcast follows.
        _private.copy_each([own[name].data for name in names], [buffers[name] for name in names])
        return (buffers.keys() & own.keys()) - set(names)

    def _leaf(self, name: str) -> Tensor:
        if not self.is_open:
            return self._own[name].detach()
        if not self._leaves:
            self._leaves = self.state.frozen | self.state.trainable | self.state.buffers
        return self._leaves[name]

    def writable(self, name: str) -> Tensor:
        self._edited |= name in self.parameters
        return self._leaf(name)

    def read(self, name: str, func: Any) -> Tensor:
        """The full value of a leaf, for the operator `func`."""
        leaf = self._leaf(name)
        if name not in self.parameters:
            return leaf
        if hasattr(leaf, "to_local"):
            # Below shard="params" every rank has forward's weights, so one rank alone can run the
            # model, as to log samples. Other uses of a 16-bit weight get the master's precision.
            full = self._full_weight(name) if self._has_full_weights and not self._edited else None
            fits = full is not None and (full.dtype == leaf.dtype or func in _LAYERS)
            leaf = full if full is not None and fits else fs.gather(leaf)
        with _private.without_torch_function():
            dtype = self._own[name].dtype
        return leaf.to(self.device, dtype)

    def _full_weight(self, name: str) -> Tensor | None:
        if not self._full and not self._is_paused:
            with self.paused(), torch.inference_mode(False), fs.bind(self.state) as bound:
                weights = dict(bound.named_parameters())
                with _private.without_torch_function():
                    full = {key: weight.detach() for key, weight in weights.items()}
            self._full = full
        return self._full.get(name)

    def grad(self, name: str) -> Tensor | None:
        if not self.grads:
            self.on_missing_grad()
        return self.grads.get(name)

    def set_grad(self, name: str, grad: Tensor | None) -> None:
        if grad is None:
            self.grads.pop(name, None)
        else:
            self.grads[name] = grad

    def set_requires_grad(self, name: str, flag: bool) -> None:
        if flag != self.requires_grad[name]:
            self.requires_grad[name] = flag
            self.switched ^= {name}
