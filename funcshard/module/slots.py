"""Binding: putting other tensors into the user's module for a while.

This is the only code that touches the private attributes of modules and parameters.
`torch.func.functional_call` does not serve: it unbinds before backward, so activation
checkpointing would recompute with the module's own stale weights.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, compress, filterfalse
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from funcshard.module.attribute_index import AttributeIndex
from funcshard.module.quantised import LAYER_ATTRIBUTES, Quantised, kind_of
from funcshard.runtime.messages import listing

Tree = dict[str, Tensor]
Slot = tuple[dict[str, Any], str]

INERT = frozenset({bool, int, float, str, type(None)})
"""The types of attribute that hold no tensor."""

Attributes = dict[str, dict[str, Any]]
"""Some of each module's attributes, by the module's name."""

Hooks = tuple[dict[int, Callable[..., Any]], dict[int, Callable[..., Any]]]
"""A parameter's gradient hooks, and those that run after its gradient is accumulated."""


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


def writes_to_each(tensors: Iterable[Tensor]) -> Iterator[int]:
    return map(attrgetter("_version"), tensors)


def marks_of(tensors: Iterable[Tensor]) -> list[tuple[int, bool]]:
    """Each tensor's `writes_to`, and whether it requires a gradient."""
    return list(map(attrgetter("_version", "requires_grad"), tensors))


def with_hooks(tensors: Tree) -> Iterator[str]:
    """The names of those that have gradient hooks."""
    hooks = map(attrgetter("_backward_hooks", "_post_accumulate_grad_hooks"), tensors.values())
    return compress(tensors, map(any, hooks))


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The first address of `tensor`, and the one after its last."""
    tensor = torch.func.debug_unwrap(tensor)
    if not tensor.numel():
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def member_dicts(modules: Sequence[nn.Module]) -> list[Any]:
    """The dicts of the modules' children and parameters."""
    return [members for module in modules for members in (module._modules, module._parameters)]


def module_hook_ids(modules: Sequence[nn.Module]) -> tuple[int, ...]:
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return tuple(chain.from_iterable(filter(None, chain(*map(attrgetter(*kinds), modules)))))


def hold_parameters_in(module: nn.Module, holder: MutableMapping[str, Any]) -> None:
    vars(module)["_parameters"] = holder


def buffer_dicts(modules: Sequence[nn.Module]) -> list[dict[str, Any]]:
    return [module._buffers for module in modules if module._buffers]


def is_persistent(module: nn.Module, key: str) -> bool:
    """Of a buffer. The public way is `state_dict`, which runs the module's code."""
    return key not in module._non_persistent_buffers_set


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
    outlives `model.to("meta")`, which unties the module's own tensors and strips them of their
    classes, attributes and hooks.

    A quantised weight is one parameter and several leaves, unless it is to stay `whole`.
    """

    def __init__(self, model: nn.Module, *, whole: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model = model
        self.named_modules = dict(model.named_modules())
        self.modules = list(self.named_modules.values())
        self.numbers = {path: number for number, path in enumerate(self.named_modules)}
        self.attributes = AttributeIndex(self.modules)
        self._recurrent = [module for module in self.modules if isinstance(module, nn.RNNBase)]
        self._buffer_dicts = [module._buffers for module in self.modules]
        self.aliases: dict[str, list[str]] = {}
        self.places: dict[str, list[Slot]] = {}
        self.parameter_names = self._record("_parameters")
        self.parameter_set = set(self.parameter_names)
        names = self._record("_buffers")
        self.buffer_names = [name for name in names if self.read(name).layout is torch.strided]
        self.sparse = {n: self.read(n) for n in names if self.read(n).layout is not torch.strided}
        """Sparse buffers are constants of the module, and in no state."""
        self._buffer_places = {(id(h), key) for name in names for h, key in self.places[name]}
        firsts = [self.places[name][0] for name in (*self.parameter_names, *self.buffer_names)]
        self._first_places = list(zip(*firsts, strict=True))
        self._bound: Tree = {}
        self._late: dict[str, list[Slot]] = {}
        self._left: dict[str, tuple[Tensor, bool]] = {}
        """The late buffers that a step left in the module, and whether each was `None` before."""
        own = self.parameters()
        # Not subclasses: `Module.to` swaps those in place, which a weak reference would forbid.
        plain = {name: p for name, p in own.items() if type(p) is nn.Parameter}
        self.originals = {name: weakref.ref(p) for name, p in plain.items()}
        """The parameters that the module had when it was recorded."""
        if lazy := [name for name in self.places if is_lazy(self.read(name))]:
            raise ValueError(
                f"These lazy tensors have no shape yet: {listing(lazy)}. "
                "Run one batch through the model first."
            )
        self.classes = {name: type(p) for name, p in own.items()}
        self.quantised: dict[str, Quantised] = {}
        self.parts: dict[str, tuple[Quantised, str]] = {}
        """The leaves that make up the quantised weights, each with its weight and its suffix."""
        self._layer_places: list[Slot] = []
        for name in () if whole else filterfalse(plain.__contains__, own):
            self._record_parts(name, own[name])
        self.tags = {name: vars(p) for name, p in own.items() if name not in self.quantised}
        """Each parameter's attributes."""
        self.paused: set[str] = set()
        """The trainable leaves whose `requires_grad` the model itself has turned off."""
        self._hooks: dict[str, Hooks] = {}
        self.hooks(own)

    def _record(self, kind: str) -> list[str]:
        first_names: dict[int, str] = {}
        seen = []  # A TorchScript module may make a new object at each read, and reuse its id.
        for prefix, module in self.model.named_modules(remove_duplicate=False):
            holder = getattr(module, kind)
            for key, tensor in holder.items():
                if tensor is not None:
                    name = f"{prefix}.{key}" if prefix else key
                    first = first_names.setdefault(id(tensor), name)
                    self.aliases.setdefault(first, []).append(name)
                    self.places.setdefault(first, []).append((holder, key))
                    seen.append(tensor)
        return list(first_names.values())

    def _record_parts(self, name: str, weight: Tensor) -> None:
        if (kind := kind_of(weight)) is None:
            return
        layers = [self.model.get_submodule(each.rpartition(".")[0]) for each in self.aliases[name]]
        self.quantised[name] = quantised = kind(name, weight, layers)
        for suffix in quantised.suffixes:
            self.parts[name + suffix] = quantised, suffix
            self.aliases[name + suffix] = [each + suffix for each in self.aliases[name]]
            self.classes.setdefault(name + suffix, Tensor)
        places = ((vars(layer), key) for layer in layers for key in LAYER_ATTRIBUTES)
        self._layer_places += [(holder, key) for holder, key in places if key in holder]

    @cached_property
    def parameter_owners(self) -> list[tuple[nn.Module, dict[str, Any], list[str]]]:
        """Each module that has parameters, with their dict and their names."""
        names: dict[int, list[str]] = {}
        for name in self.parameter_names:
            for holder, _ in self.places[name]:
                names.setdefault(id(holder), []).append(name)
        holders = ((module, module._parameters) for module in self.modules)
        return [(module, h, names[id(h)]) for module, h in holders if id(h) in names]

    def read(self, name: str) -> Tensor:
        holder, key = (self.places.get(name) or self._late[name])[0]
        return holder[key]

    def read_all(self) -> list[Tensor]:
        """The parameters and then the buffers, in the order of their names."""
        return list(map(getitem, *self._first_places)) if self._first_places else []

    def parameters(self) -> Tree:
        return dict(zip(self.parameter_names, self.read_all(), strict=False))

    def leaves(self) -> Tree:
        """The module's own parameters, with each quantised weight's parts in its place."""
        leaves: Tree = {}
        for name, own in self.parameters().items():
            quantised = self.quantised.get(name)
            parts = quantised.take_apart(own) if quantised else {"": own}
            leaves |= {name + suffix: part for suffix, part in parts.items()}
        return leaves

    def assembled(self, leaves: Tree, plain: Callable[[Tensor], Tensor] = alias) -> Tree:
        """The inverse of `leaves`, to `put`. Call this inside `borrowed()`.

        Layers that keep parts in attributes get those too, with a `plain` alias of packed values.
        """
        if not self.quantised:
            return leaves
        tensors = {name: leaf for name, leaf in leaves.items() if name not in self.parts}
        for name, quantised in self.quantised.items():
            parts = {suffix: leaves[name + suffix] for suffix in quantised.suffixes}
            packed = plain(parts[quantised.suffixes[0]])
            tensors[name] = weight = quantised.assemble(parts)
            weight._is_param = True
            quantised.tell_layers(weight, packed, bound=True)
        return tensors

    def hooks(self, own: Tree) -> dict[str, Hooks]:
        """Of the parameters that have any. `own` are the module's own parameters."""
        for name in with_hooks(own):
            param = own[name]
            self._hooks[name] = param._backward_hooks or {}, param._post_accumulate_grad_hooks or {}
        return {name: hooks for name, hooks in self._hooks.items() if any(hooks)}

    def buffers(self) -> Tree:
        """Those that the module had when it was recorded, and the late ones that are bound."""
        buffers = {name: self.read(name) for name in self.buffer_names}
        late = {name: holder.get(key) for name, [(holder, key)] in self._late.items()}
        return buffers | {name: buffer for name, buffer in late.items() if buffer is not None}

    def late_buffers(self) -> Tree:
        """The persistent buffers that were `None` or absent when the module was recorded."""
        owners = compress(self.named_modules.items(), self._buffer_dicts)
        return {
            f"{path}.{key}" if path else key: buffer
            for path, module in owners
            for key, buffer in module._buffers.items()
            if (id(module._buffers), key) not in self._buffer_places
            and buffer is not None
            and is_persistent(module, key)
            and buffer.layout is torch.strided
        }

    def may_be_late(self, name: str) -> bool:
        """Whether forward could register a buffer of this name."""
        return name not in self.places and name.rpartition(".")[0] in self.named_modules

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """Bind `tensors`. Call this inside `borrowed()`."""
        self._bound.update(tensors)
        for name in tensors.keys() - self.places.keys():
            self._late[name] = [self._place_of_buffer(name)]
        self.assign(tensors)
        self._relist()

    def _relist(self) -> None:
        """An RNN keeps a second list of its weights, which `flatten_parameters` reads on CUDA."""
        for rnn in self._recurrent:
            rnn._flat_weights = [getattr(rnn, key, None) for key in rnn._flat_weights_names]

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Set `tensors` as the module's own code would."""
        for name, tensor in tensors.items():
            for holder, key in self.places.get(name) or self._late[name]:
                holder[key] = tensor

    def given(self, name: str) -> Tensor:
        """What was `put` last, whatever the module has assigned since."""
        return self._bound[name]

    def replaced(self, names: Iterable[str]) -> dict[str, Tensor | None]:
        """Of `names`, those that the module has assigned to since they were `put`."""
        found = {}
        for name in names:
            if (bound := self._bound.get(name)) is not None:
                for holder, key in self.places.get(name) or self._late[name]:
                    if (now := holder[key] if key in holder else None) is not bound:  # noqa: SIM401
                        found[name] = now
        return found

    @contextmanager
    def borrowed(self, take_late: bool = False) -> Iterator[None]:
        """Give the module its own tensors back on exit.

        With `take_late`, the buffers that it fills meanwhile are a state's. It still shows them
        afterwards, but not in a later block, whose state may be one from before they were filled.
        """
        places = chain(*self.places.values(), self._layer_places)
        own = [(holder, key, holder[key]) for holder, key in places]
        shown = {name: left for name, (left, _) in self._left.items() if self._holds(name, left)}
        for name in shown:
            self._empty(name, declared=self._left[name][1])
        buffers = {id(holder): dict(holder.items()) for holder in filter(None, self._buffer_dicts)}
        outer, self._bound, self._late = (self._bound, self._late), dict(self._bound), {}
        try:
            yield
        finally:
            filled = self.late_buffers() if take_late else {}
            for name in [*self._late, *filled]:
                holder, key = self._place_of_buffer(name)
                before = buffers.get(id(holder), {})
                self._empty(name, declared=key in before)
                if before.get(key) is not None:
                    holder[key] = before[key]
                elif name in filled:
                    shown[name], self._left[name] = filled[name], (filled[name], key in before)
            for name, tensor in shown.items():
                holder, key = self._place_of_buffer(name)
                holder[key] = tensor
            self._bound, self._late = outer
            for holder, key, tensor in own:
                holder[key] = tensor
            self._relist()

    def _holds(self, name: str, buffer: Tensor) -> bool:
        holder, key = self._place_of_buffer(name)
        return holder.get(key) is buffer

    def _empty(self, name: str, declared: bool) -> None:
        holder, key = self._place_of_buffer(name)
        if declared:
            holder[key] = None
        else:
            holder.pop(key, None)

    def _place_of_buffer(self, name: str) -> Slot:
        path, _, key = name.rpartition(".")
        return self.named_modules[path]._buffers, key
