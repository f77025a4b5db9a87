"""Binding: putting the tensors that a call computes with into the user's module.

They differ from the module's own parameters in dtype, in `requires_grad`, or in whose they are.
`torch.func.functional_call` does not serve: it unbinds before backward, so activation checkpointing
would recompute with other weights.
"""

import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, compress, repeat
from operator import attrgetter, ne
from typing import Any

import optree
import torch
from torch import Tensor, nn

from funcshard.module import tracked
from funcshard.module.gathered import LazyWeight, outside_the_graph
from funcshard.module.lazy import Lazy, Source
from funcshard.module.live import LiveParameters, WithOwnGrad
from funcshard.module.slots import Slots, Tree, gradient_hooks
from funcshard.module.tracked import (
    GRAD,
    Tracked,
    class_for,
    is_same_view,
    marks_of,
    move,
    tags_of,
    unwatched,
)
from funcshard.runtime import capturing
from funcshard.runtime.overrides import keywords_of

active: list["Binding"] = []
"""The innermost comes last."""

_deferred: list[Callable[[], None]] = []

_FLAG, _WRITES = attrgetter("requires_grad"), attrgetter("_source", "_source.writes")
_OWN_BUSINESS = {"grad", "register_hook", "register_post_accumulate_grad_hook"}


class Binding:
    """Aliases of one state's leaves, made once and used by call after call.

    A write that is seen coming goes to a private copy, unless it is to a leaf that this binding
    trains. Any other lands in the leaf. `written` names both kinds.

    Args:
        flagged: The leaves that require a gradient, unless the user has paused them.
        streams: Whether gradients go to the `sink` during backward.
        sink: A trainer's, whose code finds the `.grad` of the module's own parameter on an alias.
    """

    def __init__(
        self,
        slots: Slots,
        live: LiveParameters,
        leaves: Tree,
        trainable: list[str],
        *,
        flagged: list[str],
        streams: bool,
        sink: list[Callable[[str, Tensor], None]] | None = None,
    ) -> None:
        self.leaves, self.trainable, self._streams = leaves, trainable, streams
        self._flagged = dict.fromkeys(flagged)
        self._shows_grad, self.sink = sink is not None, [] if sink is None else sink
        """During backward, what takes each gradient as it is produced, if the binding `streams`."""
        self._slots, self._live, self._trains = slots, live, set(trainable)
        self.tensors = {name: self._alias(name) for name in leaves}
        self._lazy = [name for name, leaf in leaves.items() if isinstance(leaf, Lazy)]
        self._flattened = [
            name
            for module, _, names in slots.parameter_owners
            if isinstance(module, nn.RNNBase)
            for name in names
            if name in leaves and leaves[name].is_cuda
        ]
        """cuDNN moves these into a block of its own, unseen, where no update would reach them."""
        self.written: set[str] = set()
        self.problems: dict[str, str] = {}
        """The leaves whose change no state could keep, with what the model did to them."""
        self.hooked: set[str] = set()
        self.thawed: set[str] = set()
        """The leaves that the model gave a gradient hook, or frozen ones that it flagged."""
        self.refuses_writes = False
        """Whether a write raises, since the code that makes it may have to run again."""
        self.wait: Callable[[], None] = lambda: None
        """For weights that may still be on their way."""
        self._spent: set[str] = set()
        """The aliases that the next call cannot use."""
        self._copied: set[str] = set()
        self._only_read: set[str] = set()
        """Those that were copied in vain once, since the model only reads their `.data`."""
        self.tagged: dict[str, dict[str, Any]] = {}
        self._facts: list[list] = []
        self._own_tags: list[int] = []

    def _alias(self, name: str, tracer: Tensor | None = None) -> Tensor:
        leaf, tensor = self.leaves[name], tracer
        if isinstance(leaf, Lazy):
            tensor = Lazy.of(Source(name, leaf.as_it_is()), leaf._like, leaf.device)
        elif tensor is None:
            tensor = leaf.data.requires_grad_(False)
        if name in self._flagged:
            if self._streams and name in self._trains and tracer is None:
                hook = partial(_divert, self.sink, name)
                tensor.requires_grad_().register_post_accumulate_grad_hook(hook)
            tensor.requires_grad = name not in self._slots.paused
        kind: type = LazyWeight if isinstance(leaf, Lazy) else Tracked
        if self._shows_grad and name in self._trains:
            kind = _LazyWithOwnGrad if isinstance(leaf, Lazy) else _TrackedWithOwnGrad
            vars(tensor)["_own"] = self._slots.own[name]
        tensor.__class__ = class_for(kind, self._slots.classes[name])
        return tensor

    def holds(self, slots: Slots) -> bool:
        """Whether any of the parameters that `slots` has recorded is one of these aliases."""
        return not set(map(id, self._given.values())).isdisjoint(map(id, slots.own.values()))

    @property
    def is_active(self) -> bool:
        return self in active

    @contextmanager
    def bound(self) -> Iterator[None]:
        """The aliases are in the module, and its own parameters stand for them."""
        slots = self._slots
        self.written, self.problems, self._copied = set(), {}, set()
        self.hooked, self.thawed = set(), set()
        self._follow_module()
        try:
            with slots.borrowed(), self._redirecting():
                self._put(self.tensors)
                yield
        except BaseException:
            self._spent.update(self.tensors)  # One may hold a gradient, or half a write.
            raise
        finally:
            for name in self._spent.union(self.written, self._flattened):
                self.tensors[name], self._own_tags = self._alias(name), []
            self._spent.clear()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside `bound`, give the module its own parameters back for a while."""
        with self._slots.borrowed():
            self._slots.put(self._slots.own)
            with _having_classes(self._redirected, self._classes):
                yield

    @contextmanager
    def _redirecting(self) -> Iterator[None]:
        own, quantised = self._slots.own, self._slots.quantised
        self._redirected = [p for name, p in own.items() if name not in quantised]
        self._views = {}
        for name, views in self._live.views().items():
            for view in views:
                if (tensor := view.tensor()) is not None:
                    self._views[id(tensor)] = name, view
                    self._redirected.append(tensor)
        self._classes = list(map(type, self._redirected))
        active.append(self)
        tracked.before_write.append(self._before_write)
        torch.clear_autocast_cache()  # It may hold casts of the weights before their update.
        try:
            with _having_classes(self._redirected, list(map(_redirected, self._classes))):
                yield
        finally:
            torch.clear_autocast_cache()
            tracked.before_write.remove(self._before_write)
            active.remove(self)

    def stand_in(self, own: Tensor) -> Tensor | None:
        """What a parameter of the module's, or a view that it keeps of one, stands for."""
        self.wait()
        if id(own) in self._views:
            name, view = self._views[id(own)]
            return view.of(self._slots.given(name))
        found = self._slots.name_of(own)
        return None if found is None else self._slots.given(found)

    def _follow_module(self) -> None:
        """Take over the flags and tags that the user has set between calls."""
        slots = self._slots
        with unwatched():
            for name in self._flagged if self._flags() != self._wanted_flags() else ():
                self.tensors[name].requires_grad = name not in slots.paused
        if (ids := _tag_ids(slots.own)) != self._own_tags:
            tags = ((n, tags_of(own)) for n, own in slots.own.items() if n not in slots.quantised)
            self._own_tags, self.tagged = ids, {name: each for name, each in tags if each}
            for name, each in self.tagged.items():
                vars(self.tensors[name]).update(each)

    def _flags(self) -> list[bool]:
        return list(map(_FLAG, map(self.tensors.__getitem__, self._flagged)))

    def _wanted_flags(self) -> list[bool]:
        paused = self._slots.paused
        return [n not in paused for n in self._flagged] if paused else [True] * len(self._flagged)

    def _put(self, tensors: Tree) -> None:
        self._given = tensors
        self._names: dict[int, str] = {}
        self._slots.put(self._slots.assembled(tensors, _plain_alias))
        self._facts = self._read_facts()

    def trace(self, tracers: Tree) -> None:
        """Bind `torch.func`'s tracers in place of the trainable aliases, until `settle`."""
        for name, tracer in tracers.items():
            vars(self._alias(name, tracer)).update(self.tagged.get(name, ()))
        self._put(self.tensors | tracers)

    def _before_write(self, tensor: Tensor) -> None:
        self._names = self._names or {id(given): name for name, given in self._given.items()}
        if (name := self._names.get(id(tensor))) is None or name in self._slots.parts:
            return
        if self.refuses_writes:
            raise RuntimeError(f"the model writes to {name}, or takes its `.data`")
        stays = name in self._trains or name in self._spent or name in self._only_read
        if not (stays or tracked.is_in_transform()):
            self._spent.add(name)
            self._copied.add(name)
            move(tensor, tensor.detach().clone())

    def _read_facts(self) -> list[list]:
        tensors = self._given.values()
        with unwatched():
            try:
                identities = self._slots.identities()
            except KeyError:
                identities = []
            return [
                identities,
                marks_of(tensors),
                list(map(_FLAG, tensors)),
                gradient_hooks(tensors),
                _tag_ids(self._given),
                list(map(_WRITES, map(self._given.__getitem__, self._lazy))),
            ]

    def settle(self) -> None:
        """Note what a microbatch has done to the weights, and make them ready for the next."""
        is_changed = self.note_writes()
        while self._copied:
            if (name := self._copied.pop()) in self.written or self._has_new_data(name):
                continue
            with capturing.reading():  # Batch norm updates its statistics without a new version.
                is_same = torch.equal(self.value(name), self.leaves[name])
            (self._only_read if is_same else self.written).add(name)
        if is_changed or self._given is not self.tensors or self._slots.quantised:
            self._put(self.tensors)

    def _has_new_data(self, name: str) -> bool:
        return self.tensors[name]._moves > 0  # type: ignore[attr-defined]

    def note_writes(self) -> bool:
        """Returns whether the model has done anything at all to the weights."""
        if (now := self._read_facts()) == self._facts:
            return False
        with unwatched():
            self._note_changes(now)
        self._facts = now
        return True

    def value(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return tensor.fetch() if isinstance(tensor, Lazy) else tensor.detach()

    def before(self, name: str) -> Tensor | None:
        """The values of a leaf before it was written to, unless the write has landed in it."""
        leaf = self.leaves[name]
        if isinstance(leaf, Lazy):
            return leaf.fetch()
        return None if is_same_view(self.tensors[name], leaf) else leaf

    def count(self, name: str) -> int:
        """How often a leaf was written to."""
        tensor = self.tensors[name]
        return tensor._source.writes if isinstance(tensor, Lazy) else sum(*marks_of([tensor]))

    def drop(self, names: Iterable[str]) -> bool:
        """Forget the writes to `names` that are in private copies, and say if there were any."""
        private = {
            name
            for name in self.written.intersection(names)
            if not is_same_view(self.tensors[name], self.leaves[name])
        }
        self.written -= private
        self._spent |= private
        return bool(private)

    def _note_changes(self, now: list[list]) -> None:
        slots, (_, marks, flags, hooks, *_) = self._slots, self._facts
        replaced = slots.replaced(slots.parameter_names)
        touched = set(compress(self._lazy, map(ne, now[5], self._facts[5])))
        for at, (name, tensor) in enumerate(self._given.items()):
            if name in slots.parts:
                continue
            vars(slots.own[name]).update(tags_of(tensor))
            if now[2][at] != flags[at]:
                self._note_flag(name, now[2][at])
            if now[3][at] != hooks[at] and name in self._trains:
                self._spent.add(name)
                self.hooked.add(name)
            if (new := replaced.get(name, tensor)) is not tensor:
                self._note_replacement(name, new)
            elif now[1][at] != marks[at] or name in touched:
                self._note_write(name)
        for name in replaced.keys() & slots.quantised.keys():
            self.problems[name] = "it removed or replaced the tensor itself"
        self._follow_module()

    def _note_flag(self, name: str, flag: bool) -> None:
        if name in self._trains:
            self._slots.set_requires_grad(name, flag)
            return
        self._spent.add(name)
        if self._trains:
            self.thawed.add(name)

    def _note_replacement(self, name: str, new: Tensor | None) -> None:
        if new is not None and new.is_meta:  # As accelerate's offloading leaves it.
            return
        if new is None or name in self._trains:
            self.problems[name] = "it removed or replaced the tensor itself"
            return
        self.tensors[name].data = torch.func.debug_unwrap(new).detach()
        self._note_write(name)

    def _note_write(self, name: str) -> None:
        tensor, leaf = self.tensors[name], self.leaves[name]
        if isinstance(tensor, Lazy):
            self._spent.add(name)
        if (tensor.shape, tensor.dtype, tensor.device) == (leaf.shape, leaf.dtype, leaf.device):
            if not isinstance(tensor, Lazy) or tensor._source.writes:
                self.written.add(name)
        elif tensor.shape != leaf.shape or not _is_cast_of(tensor, leaf):
            self.problems[name] = f"made it {tuple(tensor.shape)} of {tensor.dtype}"
            self._spent.add(name)
        elif name in self._trains:  # A cast of a frozen leaf stays right, and may stay.
            self._spent.add(name)


class _TrackedWithOwnGrad(WithOwnGrad, Tracked):
    pass


class _LazyWithOwnGrad(WithOwnGrad, LazyWeight):
    pass


def is_bound(slots: Slots) -> bool:
    return bool(active) and (
        any(each._slots is slots for each in active) or any(map(is_redirected, slots.own.values()))
    )


def when_unbound(slots: Slots, action: Callable[[], None]) -> None:
    """A state may be stepped inside `fs.bind` of another, whose weights the module must keep."""
    if is_bound(slots):
        _deferred.append(action)
    else:
        action()


def catch_up() -> None:
    while _deferred and not active:
        _deferred.pop(0)()


def _divert(sink: list[Callable[[str, Tensor], None]], name: str, leaf: Tensor) -> None:
    """Without a sink, backward is one that the loss function runs itself."""
    if sink:
        with unwatched():
            grad = GRAD.__get__(leaf)
            GRAD.__set__(leaf, None)
        if grad is not None:
            sink[0](name, grad)


def _is_cast_of(tensor: Tensor, leaf: Tensor) -> bool:
    if isinstance(tensor, Lazy):
        return not tensor._source.writes
    return torch.equal(tensor.detach(), leaf.to(tensor))


def _tag_ids(tensors: Tree) -> list[int]:
    return list(map(id, chain.from_iterable(map(dict.values, map(vars, tensors.values())))))


def _plain_alias(bound: Tensor) -> Tensor:
    """Without the class of a library's parameter, whose methods may mean something else."""
    with unwatched():
        return bound.detach()


@contextmanager
def _having_classes(tensors: list[Tensor], classes: list[type]) -> Iterator[None]:
    before = list(map(type, tensors))
    try:
        deque(map(setattr, tensors, repeat("__class__"), classes), 0)
        yield
    finally:
        deque(map(setattr, tensors, repeat("__class__"), before), 0)


class _Redirected(Tensor):
    """The module's own parameter during a call, when a list or a closure may still use it."""

    @classmethod
    def __torch_function__(
        cls, func: Any, classes: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_the_graph(_call_bound, func, args, kwargs or {})
        return _call_bound(func, args, keywords_of(func, kwargs))

    @property
    def data(self) -> Tensor:
        return _bound(self).data

    @data.setter
    def data(self, value: Tensor) -> None:
        _bound(self).data = value


def _call_bound(func: Any, args: tuple, kwargs: dict) -> Any:
    name = getattr(getattr(func, "__self__", func), "__name__", "")  # A property's, or a method's.
    arguments: Any = args, kwargs
    leaves, structure = optree.tree_flatten(arguments)
    is_own = name in _OWN_BUSINESS and func is not torch.autograd.grad
    if is_own or not any(map(is_redirected, leaves)):
        with unwatched():
            return func(*args, **kwargs)
    arguments = structure.unflatten(map(_bound, leaves))
    return func(*arguments[0], **arguments[1])


def _bound(value: Any) -> Any:
    if not is_redirected(value):
        return value
    found = map(partial(Binding.stand_in, own=value), reversed(active))
    return next(tensor for tensor in found if tensor is not None)


def is_redirected(value: object) -> bool:
    return issubclass(type(value), _Redirected)


@cache
def _redirected(cls: type) -> type:
    if issubclass(cls, _Redirected):
        return cls
    members = {"own_class": tracked.own_class(cls)}
    bases = (_Redirected,) if cls is Tensor else (_Redirected, cls)
    return types.new_class(cls.__name__, bases, {}, lambda body: body.update(members))
