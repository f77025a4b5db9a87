"""Where a module keeps its parameters and buffers, and putting other tensors there.

This is the only code that touches the private attributes of modules and parameters.
"""

from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, compress, repeat
from operator import add, attrgetter, getitem, is_, length_hint, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from funcshard.module.attribute_index import AttributeIndex
from funcshard.module.quantised import LAYER_ATTRIBUTES, Quantised, kind_of
from funcshard.module.tracked import DATA, own_class, tags_of, unwatched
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
    result = DATA.__get__(tensor).detach()
    vars(result).update(tags_of(tensor))
    return result


def writes_to(tensor: Tensor) -> int:
    """How often `tensor`, or a view of it, has been changed in place."""
    return tensor._version


def writes_to_each(tensors: Iterable[Tensor]) -> Iterator[int]:
    return map(attrgetter("_version"), tensors)


def gradient_hooks(tensors: Collection[Tensor]) -> list[int]:
    """How many each has, of both kinds. `length_hint` counts `None` as empty."""
    kinds = "_backward_hooks", "_post_accumulate_grad_hooks"
    before, after = (map(length_hint, map(attrgetter(kind), tensors)) for kind in kinds)
    return list(map(add, before, after))


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The first address of `tensor`, and the one after its last."""
    tensor = torch.func.debug_unwrap(tensor)
    if not tensor.numel():
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def member_dicts(modules: Sequence[nn.Module]) -> list[Any]:
    """The dicts of the modules' children and parameters."""
    return [members for module in modules for members in (module._modules, module._parameters)]


def module_hook_ids(modules: Sequence[nn.Module]) -> tuple[int, ...]:
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return tuple(chain.from_iterable(filter(None, chain(*map(attrgetter(*kinds), modules)))))


def forward_hooks(module: nn.Module) -> list[Callable]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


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
    wrapped = [wrap(module, module.forward) for module in modules]
    try:
        for module, forward in zip(modules, wrapped, strict=True):
            vars(module)["forward"] = forward
        yield
    finally:
        for module, patch, forward in zip(modules, patches, wrapped, strict=True):
            if vars(module).get("forward") is forward:  # Or the block has patched it for good.
                del vars(module)["forward"]
                vars(module).update({} if patch is None else {"forward": patch})


@contextmanager
def having(owner: object, name: str, value: object) -> Iterator[None]:
    """An attribute of the instance, for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _is_offloaded(tensor: Tensor, path: str, model: nn.Module) -> bool:
    """accelerate's hooks keep such a tensor on the host, and bring it in for each forward."""
    if not tensor.is_meta:
        return False
    parts = path.split(".") if path else []
    around = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1))
    hooks = (vars(module).get("_hf_hook") for module in around)
    each = (inner for hook in hooks for inner in getattr(hook, "hooks", [hook]))
    return any(getattr(hook, "offload", False) for hook in each)


class Slots:
    """The places in a module that hold each parameter and buffer, recorded once.

    A tied tensor is one leaf with several slots, under the first of its `aliases`. The record
    outlives `model.to("meta")`, which replaces the module's own tensors and unties them.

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
        everywhere = (place for name in self.parameter_names for place in self.places[name])
        self._all_places = list(zip(*everywhere, strict=True)) or [(), ()]
        everywhere = (place for name in self.buffer_names for place in self.places[name])
        self._buffer_slots = list(zip(*everywhere, strict=True)) or [(), ()]
        self._declared = {(id(h), key) for h in self._buffer_dicts for key in h.keys()}  # noqa: SIM118
        self._bound: Tree = {}
        self._late: dict[str, list[Slot]] = {}

        self.own = own = self.parameters()
        """The module's own parameters, which it holds whenever no call has bound others."""
        if lazy := [name for name in self.places if is_lazy(self.read(name))]:
            raise ValueError(
                f"These lazy tensors have no shape yet: {listing(lazy)}. "
                "Run one batch through the model first."
            )
        self.classes = {name: own_class(type(p)) for name, p in own.items()}
        self.quantised: dict[str, Quantised] = {}
        self.parts: dict[str, tuple[Quantised, str]] = {}
        """The leaves that make up the quantised weights, each with its weight and its suffix."""
        self._layer_places: list[Slot] = []
        for name, cls in [] if whole else list(self.classes.items()):
            if cls is not nn.Parameter:
                self._record_parts(name, own[name])
        self.paused: set[str] = set()
        """The parameters whose `requires_grad` the user has turned off since they were recorded."""
        self.thawed: set[str] = set()
        """And those for which it was turned on."""
        self._flags = self._read_flags()

    def _record(self, kind: str) -> list[str]:
        first_names: dict[int, str] = {}
        seen = []  # A TorchScript module may make a new object at each read, and reuse its id.
        for prefix, module in self.model.named_modules(remove_duplicate=False):
            holder = getattr(module, kind)
            for key, tensor in holder.items():
                if tensor is not None and not _is_offloaded(tensor, prefix, self.model):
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
    def buffer_owners(self) -> list[nn.Module]:
        return list(compress(self.modules, self._buffer_dicts))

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

    def has_its_buffers(self) -> bool:
        """Whether none has been deleted or set to `None`."""
        try:
            return not any(map(is_, map(getitem, *self._buffer_slots), repeat(None)))
        except KeyError:
            return False

    def parameters(self) -> Tree:
        return dict(zip(self.parameter_names, self.read_all(), strict=False))

    def identities(self) -> list[int]:
        """Of what is in every parameter's slots. Raises `KeyError` if one is gone."""
        return list(map(id, map(getitem, *self._all_places)))

    def name_of(self, own: Tensor) -> str | None:
        if self._names.get(id(own)) is None or self.own[self._names[id(own)]] is not own:
            del self._names
        return self._names.get(id(own))

    @cached_property
    def _names(self) -> dict[int, str]:
        return {id(own): name for name, own in self.own.items()}

    def replacement(self, name: str) -> Tensor | None:
        """A parameter that the user has put in all the places of `name`, if it fits there."""
        now = [holder[key] if key in holder else None for holder, key in self.places[name]]  # noqa: SIM401
        new, own = now[0], self.own[name]
        if new is own or not isinstance(new, nn.Parameter) or new.is_meta or new.shape != own.shape:
            return None
        if self.name_of(new) is not None:  # The user has tied the two.
            return None
        return new if all(each is not None and each.is_set_to(new) for each in now[1:]) else None

    def put_own(self) -> None:
        """Put the module's own parameters back where `model.to("meta")` or a load replaced them."""
        for name, own in self.own.items():
            places = [(holder, key) for holder, key in self.places[name] if key in holder]
            now = [holder[key] for holder, key in places]
            if any(each is own for each in now) and not all(each is own for each in now):
                continue  # The user has untied them, which the next step refuses.
            for (holder, key), each in zip(places, now, strict=True):
                if each is not None and each is not own and each.shape == own.shape:
                    holder[key] = own
        self._relist()

    def _read_flags(self) -> list[bool]:
        with unwatched():
            return list(map(attrgetter("requires_grad"), self.own.values()))

    def note_flags(self) -> None:
        """Find out which parameters the user has frozen or thawed."""
        if (flags := self._read_flags()) != self._flags:
            for name, new, old in zip(self.own, flags, self._flags, strict=True):
                if new != old:
                    (self.thawed if new else self.paused).add(name)
                    (self.paused if new else self.thawed).discard(name)
            self._flags = flags

    def set_requires_grad(self, name: str, flag: bool) -> None:
        with unwatched():
            self.own[name].requires_grad = flag
        self.note_flags()
        (self.paused.discard if flag else self.paused.add)(name)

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

    def take_over_hooks(self) -> None:
        """Of the stand-ins that `model.to("meta")` has left, until the own parameters are back."""
        for name, own in self.own.items():
            for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if (
                    (new := self.read(name)).is_meta
                    and getattr(new, kind)
                    and not getattr(own, kind)
                ):
                    setattr(own, kind, getattr(new, kind))

    def hooks(self) -> dict[str, Hooks]:
        """Of the module's own parameters that have any."""
        with unwatched():
            hooked = compress(self.own.items(), gradient_hooks(self.own.values()))
            return {
                name: (own._backward_hooks or {}, own._post_accumulate_grad_hooks or {})
                for name, own in hooked
            }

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

    def buffer_holders(self) -> Iterator[Iterable[Tensor | None]]:
        """The buffers of each module that has any."""
        return map(methodcaller("values"), filter(None, self._buffer_dicts))

    def may_be_late(self, name: str) -> bool:
        """Whether forward could register a buffer of this name."""
        return name not in self.places and name.rpartition(".")[0] in self.named_modules

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """Bind `tensors`, and remember them."""
        self._bound.update(tensors)
        for name in tensors.keys() - self.places.keys():
            self._late[name] = [self._place_of_buffer(name)]
        self.assign(tensors)
        self._relist()

    def put_buffers(self, buffers: Tree) -> None:
        """Like `put`, and any late buffer that is not among them is taken out."""
        for name in self.late_buffers().keys() - buffers.keys():
            holder, key = self._place_of_buffer(name)
            if (id(holder), key) in self._declared:
                holder[key] = None
            else:
                del holder[key]
        self._late = {}
        self.put(buffers)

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
    def borrowed(self) -> Iterator[None]:
        """On exit, the module gets back the tensors that it has now."""
        own = [(holder, key, holder[key]) for holder, key in self._every_place if key in holder]
        late, outer, self._bound = self.late_buffers(), self._bound, dict(self._bound)
        try:
            yield
        finally:
            for holder, key, tensor in own:
                holder[key] = tensor
            self.put_buffers(late)
            self._bound = outer

    @cached_property
    def _every_place(self) -> list[Slot]:
        return list(chain(*self.places.values(), self._layer_places))

    def _place_of_buffer(self, name: str) -> Slot:
        path, _, key = name.rpartition(".")
        return self.named_modules[path]._buffers, key
