"""Binding: putting other tensors into the user's module for a while.

This is the only code that touches `Module._parameters` and `Module._buffers`.
`torch.func.functional_call` does not serve: it unbinds before backward, so activation
checkpointing would recompute with the module's own stale weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from funcshard.functional.messages import listing

Tree = dict[str, Tensor]
Slot = tuple[dict[str, Any], str]

MODULE_INTERNALS = frozenset(vars(nn.Module()))
INERT = frozenset({bool, int, float, str, type(None)})
"""The types of attribute that hold no tensor."""

Attributes = dict[str, dict[str, Any]]
"""By module name, the attributes that differ from the module's own."""

_SCALARS = (int, float, bool, type(None))


def alias(tensor: Tensor) -> Tensor:
    """The same memory with no autograd history and a version counter of its own.

    Attributes come along, since quantisation libraries keep their scales on the parameter.
    """
    # Under `torch.func`, `detach` brings it into the transform. Outside, `.data = ...` segfaults.
    result = tensor.data.detach()
    vars(result).update(vars(tensor))
    return result


def writes_to(tensor: Tensor) -> int:
    """How often `tensor`, or a view of it, has been changed in place."""
    return tensor._version


def buffer_dicts(modules: Sequence[nn.Module]) -> list[dict[str, Any]]:
    return [module._buffers for module in modules if module._buffers]


def as_parameters(aliases: Tree) -> Tree:
    """Let `aliases` pass for `nn.Parameter`s, as `Module.get_parameter` demands.

    A tensor under `torch.func` cannot become one, so this sets the flag that torch's own tensor
    subclasses use for the purpose.
    """
    for tensor in aliases.values():
        tensor._is_param = True
    return aliases


@contextmanager
def patched_forward(
    modules: Sequence[nn.Module], wrap: Callable[[nn.Module, Any], Callable[..., Any]]
) -> Iterator[None]:
    """Wrap each module's `forward`, which may be one that the user has patched in."""
    patches = [vars(module).get("forward") for module in modules]
    try:
        for module in modules:
            vars(module)["forward"] = wrap(module, module.forward)
        yield
    finally:
        for module, patch in zip(modules, patches, strict=True):
            vars(module).pop("forward", None)
            if patch is not None:
                vars(module)["forward"] = patch


class Slots:
    """The places in a module that hold each parameter and buffer, recorded once.

    A tied tensor is one leaf with several slots, under the first of its `aliases`. The record
    outlives `model.to("meta")`, which unties the module's own tensors.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model = model
        self.modules = list(model.modules())
        self._recurrent = [module for module in self.modules if isinstance(module, nn.RNNBase)]
        self.aliases: dict[str, list[str]] = {}
        self.places: dict[str, list[Slot]] = {}
        self.parameter_names = self._record("_parameters")
        self.parameter_set = set(self.parameter_names)
        self.buffer_names = self._record("_buffers")
        paths = (name.rpartition(".")[0] for name in self.buffer_names)
        self.buffer_owners = {path: model.get_submodule(path) for path in paths}
        self._bound: Tree = {}
        # Not subclasses: `Module.to` swaps those in place, which a weak reference would forbid.
        plain = {name: p for name, p in self.parameters().items() if type(p) is nn.Parameter}
        self._originals = WeakValueDictionary(plain)
        if lazy := [name for name in self.places if is_lazy(self.read(name))]:
            raise ValueError(
                f"These lazy tensors have no shape yet: {listing(lazy)}. "
                "Run one batch through the model first."
            )

    def _record(self, kind: str) -> list[str]:
        first_names: dict[int, str] = {}
        for prefix, module in self.model.named_modules(remove_duplicate=False):
            holder = getattr(module, kind)
            for key, tensor in holder.items():
                if tensor is not None:
                    name = f"{prefix}.{key}" if prefix else key
                    first = first_names.setdefault(id(tensor), name)
                    self.aliases.setdefault(first, []).append(name)
                    self.places.setdefault(first, []).append((holder, key))
        return list(first_names.values())

    def read(self, name: str) -> Tensor:
        holder, key = self.places[name][0]
        return holder[key]

    def parameters(self) -> Tree:
        return {name: self.read(name) for name in self.parameter_names}

    def originals(self) -> Tree:
        """The parameters that the module had when it was recorded, if anything still holds them."""
        return dict(self._originals)

    def buffers(self) -> Tree:
        return {name: self.read(name) for name in self.buffer_names}

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """Bind `tensors`. Call this inside `borrowed()`."""
        self._bound.update(tensors)
        self.assign(tensors)
        self._relist()

    def _relist(self) -> None:
        """An RNN keeps a second list of its weights, which `flatten_parameters` reads on CUDA."""
        for rnn in self._recurrent:
            rnn._flat_weights = [getattr(rnn, key, None) for key in rnn._flat_weights_names]

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Set `tensors` as the module's own code would."""
        for name, tensor in tensors.items():
            for holder, key in self.places[name]:
                holder[key] = tensor

    def replaced(self) -> list[str]:
        """The buffers that the module has assigned to since they were `put`."""
        names = (name for name in self.buffer_names if name in self._bound)
        return [name for name in names if self.read(name) is not self._bound[name]]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Give the module its own tensors back on exit."""
        own = [
            (holder, key, holder[key]) for slots in self.places.values() for holder, key in slots
        ]
        outer, self._bound = self._bound, {}
        try:
            yield
        finally:
            self._bound = outer
            for holder, key, tensor in own:
                holder[key] = tensor
            self._relist()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode without gradients. Each submodule gets its own mode back on exit."""
        modes = [module.training for module in self.modules]
        try:
            self.model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, mode in zip(self.modules, modes, strict=True):
                module.training = mode


@contextmanager
def bound(slots: Slots, attributes: Attributes) -> Iterator[Attributes]:
    """`slots.borrowed()`, with `attributes` set. What it yields holds the new ones after exit.

    A rotary embedding that grows its table also records the new length in an attribute. If the
    buffer were dropped or taken from another rank while the attribute stayed, the module would
    trust a table that it no longer has. So when forward replaces a module's buffer, its changes to
    that module's scalar attributes go wherever the buffers go.
    """
    own = {
        path: {key: value for key, value in vars(module).items() if _is_scalar(value)}
        for path, module in slots.buffer_owners.items()
    }
    new: Attributes = {}
    with slots.borrowed():
        try:
            for path, values in attributes.items():
                vars(slots.buffer_owners[path]).update(values)
            yield new
        finally:
            for path in {name.rpartition(".")[0] for name in slots.replaced()} | attributes.keys():
                current = vars(slots.buffer_owners[path])
                new[path] = {
                    key: value.item() if isinstance(value, Tensor) else value
                    for key, old in own[path].items()
                    if _is_scalar(value := current.get(key, ()))
                    and value is not old
                    and key != "training"
                }
                current.update({key: own[path][key] for key in new[path]})


def _is_scalar(value: object) -> bool:
    """A length that was computed from positions is a tensor without dimensions."""
    return type(value) in _SCALARS or (type(value) is Tensor and value.ndim == 0)
