"""One call of a loss function: the user's modules with the tensors of their states bound in."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import optree
import torch

from funcshard.data.batch import to_device
from funcshard.functional.attributes import Attributes, bound
from funcshard.functional.lazy import Lazy
from funcshard.functional.messages import listing
from funcshard.functional.precision import autocast
from funcshard.functional.randomness import seeded
from funcshard.functional.regional import RegionalCompiler
from funcshard.functional.remat import recomputing
from funcshard.functional.slots import Tree
from funcshard.functional.unwinding import ending_checkpoints
from funcshard.runtime.interrupts import interruptible
from funcshard.state.state import State, storage_of
from funcshard.state.storage import Storage
from funcshard.step.bind import Binding, unsharded
from funcshard.step.loss import LossOutput, as_output, unpack

LossFn = Callable[..., Any]


class Call:
    """`loss_fn` with its extra arguments. A `State` among those becomes its module."""

    def __init__(self, loss_fn: LossFn, storage: Storage, args: tuple, kwargs: dict) -> None:
        self.loss_fn, self.storage = loss_fn, storage
        self.others: list[Storage] = []
        self.args = [self._resolve(arg) for arg in args]
        self.kwargs = {key: self._resolve(arg) for key, arg in kwargs.items()}
        self.storages = [storage, *self.others]
        self.salt = 0
        """Sets the random draws of an evaluation apart from those of the step."""
        self.parts: RegionalCompiler | None = None
        """If set, it compiles the blocks, or the loss function if there are none."""
        _check_apart(self.storages)

    def _resolve(self, argument: Any) -> Any:
        def module_of(leaf: Any) -> Any:
            if not isinstance(leaf, State):
                return leaf
            if (other := storage_of(leaf)) not in self.others:
                self.others.append(other)
            return other.config.slots.model

        def is_state(node: Any) -> bool:
            return isinstance(node, State)

        if type(argument) is torch.Tensor:
            return to_device(argument, self.storage.config.shard_group.device)
        # Other arguments arrive as the very objects that were passed, such as a list to log into.
        if not any(map(is_state, optree.tree_leaves(argument, is_state))):
            return argument
        return optree.tree_map(module_of, argument, is_leaf=is_state)

    @contextmanager
    def open(self, weights: str = "params") -> Iterator[Binding]:
        """Borrow the leaves of all the states. Yields those of the main one."""
        refresh_edited(self.storages)
        with ExitStack() as stack:
            self._bindings = [stack.enter_context(unsharded(other)) for other in self.others]
            self._bindings.append(stack.enter_context(unsharded(self.storage, weights)))
            yield self._bindings[-1]

    @contextmanager
    def microbatch(self, number: int, attributes: Attributes) -> Iterator[Attributes]:
        """The scope of one forward and backward. What `run` binds stays bound until it ends."""
        config = self.storage.config
        key = (
            config.seed,
            self.storage.progress.step,
            config.shard_group.world.rank,
            number,
            self.salt,
        )
        with ExitStack() as stack:
            stack.enter_context(seeded(config.shard_group.device, *key))
            for storage in self.storages:
                if self.parts:
                    blocks = storage.config.blocks
                    stack.enter_context(self.parts.compiling(blocks, bool(storage.flat_shards)))
                stack.enter_context(recomputing(storage.config.remat))
            for other in self.others:
                stack.enter_context(bound(other.config.slots, other.progress.attributes))
            with bound(config.slots, attributes) as new_attributes:
                yield new_attributes

    def prepare(self, batch: Any, buffers: Tree, trainable: Tree | None = None) -> Any:
        """Bind all the states. Returns the batch on their device."""
        *others, main = self._bindings
        for binding in others:
            binding.bind(binding.storage.buffers)
        main.bind(buffers, trainable)
        return to_device(batch, self.storage.config.shard_group.device)

    def run(
        self, batch: Any, examples: int, buffers: Tree, trainable: Tree | None = None
    ) -> LossOutput:
        config = self.storage.config
        arguments = config.slots.model, self.prepare(batch, buffers, trainable), *self.args
        function = self.loss_fn
        if self.parts and not config.blocks and not any(s.flat_shards for s in self.storages):
            function = partial(self.parts.call, self, function)
        with autocast(config.precision, config.shard_group.device), ending_checkpoints():
            result = interruptible(function, *arguments, **self.kwargs)
        return as_output(unpack(result), examples)

    def buffers(self) -> Tree:
        """The buffers as the microbatch left them. Call this before it ends."""
        buffers = self.storage.config.slots.buffers()
        if gone := [name for name, buffer in buffers.items() if buffer is None]:
            raise ValueError(
                f"The model set the buffers {listing(gone)} to None, but a state's buffers must "
                "stay tensors. Keep such a cache in a plain attribute."
            )
        plain = {name: b.fetch() if isinstance(b, Lazy) else b for name, b in buffers.items()}
        return {name: torch.func.debug_unwrap(buffer).detach() for name, buffer in plain.items()}


def refresh_edited(storages: list[Storage]) -> None:
    """Take up the user's in-place edits of master weights, on whichever rank."""
    edits = storages[0].config.shard_group.world.coordinator.exchange(
        [storage.edited() for storage in storages]
    )
    if any(len(flags) != len(storages) for flags in edits):
        raise ValueError("Every rank must pass the same States as extra arguments.")
    for storage, *flags in zip(storages, *edits, strict=True):
        if any(flags):
            storage.refresh()


def _check_apart(storages: list[Storage]) -> None:
    """A module holds one tensor at a time, so states may share only what is frozen in both."""
    if len(storages) == 1:
        return
    owners: dict[tuple[int, str], Storage] = {}
    for storage in storages:
        slots = storage.config.slots
        places = {
            (id(h), key): name for name in slots.parameter_names for h, key in slots.places[name]
        }
        for place, name in places.items():
            if place in owners and not (
                name in storage.frozen and _frozen_at(owners[place], place)
            ):
                raise ValueError(
                    f"Two States in this call were made from the same module, and {name} cannot "
                    "hold the weights of both. Make one of them from copy.deepcopy(model)."
                )
        owners |= dict.fromkeys(places, storage)


def _frozen_at(storage: Storage, place: tuple[int, str]) -> bool:
    places = storage.config.slots.places
    return not any(
        (id(holder), key) == place for name in storage.names for holder, key in places[name]
    )
