"""One call of a loss function: the user's modules with the tensors of their states bound in."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import optree
import torch

from funcshard.distributed.interrupts import interruptible
from funcshard.functional.lazy import Lazy
from funcshard.functional.messages import listing
from funcshard.functional.notes import Notes, bound
from funcshard.functional.parts import Parts
from funcshard.functional.precision import autocast
from funcshard.functional.randomness import seeded
from funcshard.functional.remat import recomputing
from funcshard.functional.slots import Tree
from funcshard.functional.unwinding import ending_checkpoints
from funcshard.training.batch import to_device
from funcshard.training.lend import Loan, lend
from funcshard.training.loss import Reading, settle, unpack
from funcshard.training.state import State, store_of
from funcshard.training.store import Store

LossFn = Callable[..., Any]


class Call:
    """`loss_fn` with its extra arguments. A `State` among those becomes its module."""

    def __init__(self, loss_fn: LossFn, store: Store, args: tuple, kwargs: dict) -> None:
        self.loss_fn, self.store = loss_fn, store
        self.guests: list[Store] = []
        self.args = [self._resolve(arg) for arg in args]
        self.kwargs = {key: self._resolve(arg) for key, arg in kwargs.items()}
        self.stores = [store, *self.guests]
        self.salt = 0
        """Sets the random draws of an evaluation apart from those of the step."""
        self.parts: Parts | None = None
        """If set, it compiles the blocks, or the loss function if there are none."""
        _check_apart(self.stores)

    def _resolve(self, argument: Any) -> Any:
        def module_of(leaf: Any) -> Any:
            if not isinstance(leaf, State):
                return leaf
            if (guest := store_of(leaf)) not in self.guests:
                self.guests.append(guest)
            return guest.recipe.slots.model

        def is_state(node: Any) -> bool:
            return isinstance(node, State)

        if type(argument) is torch.Tensor:
            return to_device(argument, self.store.recipe.team.device)
        # Other arguments arrive as the very objects that were passed, such as a list to log into.
        if not any(map(is_state, optree.tree_leaves(argument, is_state))):
            return argument
        return optree.tree_map(module_of, argument, is_leaf=is_state)

    @contextmanager
    def open(self, weights: str = "params") -> Iterator[Loan]:
        """Borrow the leaves of all the states. Yields those of the main one."""
        refresh_edited(self.stores)
        with ExitStack() as stack:
            self._loans = [stack.enter_context(lend(guest)) for guest in self.guests]
            self._loans.append(stack.enter_context(lend(self.store, weights)))
            yield self._loans[-1]

    @contextmanager
    def microbatch(self, number: int, notes: Notes) -> Iterator[Notes]:
        """The scope of one forward and backward. What `run` binds stays bound until it ends."""
        recipe = self.store.recipe
        key = recipe.seed, self.store.progress.step, recipe.team.world.rank, number, self.salt
        with ExitStack() as stack:
            stack.enter_context(seeded(recipe.team.device, *key))
            for store in self.stores:
                if self.parts:
                    blocks = store.recipe.blocks
                    stack.enter_context(self.parts.compiling(blocks, bool(store.sheets)))
                stack.enter_context(recomputing(store.recipe.remat))
            for guest in self.guests:
                stack.enter_context(bound(guest.recipe.slots, guest.progress.notes))
            with bound(recipe.slots, notes) as new_notes:
                yield new_notes

    def prepare(self, batch: Any, buffers: Tree, trainable: Tree | None = None) -> Any:
        """Bind all the states. Returns the batch on their device."""
        *guests, main = self._loans
        for loan in guests:
            loan.bind(loan.store.buffers)
        main.bind(buffers, trainable)
        return to_device(batch, self.store.recipe.team.device)

    def run(
        self, batch: Any, examples: int, buffers: Tree, trainable: Tree | None = None
    ) -> Reading:
        recipe = self.store.recipe
        arguments = recipe.slots.model, self.prepare(batch, buffers, trainable), *self.args
        function = self.loss_fn
        if self.parts and not recipe.blocks and not any(s.sheets for s in self.stores):
            function = partial(self.parts.call, self, function)
        with autocast(recipe.precision, recipe.team.device), ending_checkpoints():
            result = interruptible(function, *arguments, **self.kwargs)
        return settle(unpack(result), examples)

    def buffers(self) -> Tree:
        """The buffers as the microbatch left them. Call this before it ends."""
        buffers = self.store.recipe.slots.buffers()
        if gone := [name for name, buffer in buffers.items() if buffer is None]:
            raise ValueError(
                f"The model set the buffers {listing(gone)} to None, but a state's buffers must "
                "stay tensors. Keep such a cache in a plain attribute."
            )
        plain = {name: b.fetch() if isinstance(b, Lazy) else b for name, b in buffers.items()}
        return {name: torch.func.debug_unwrap(buffer).detach() for name, buffer in plain.items()}


def refresh_edited(stores: list[Store]) -> None:
    """Take up the user's in-place edits of master weights, on whichever rank."""
    edits = stores[0].recipe.team.world.session.share([store.edited() for store in stores])
    if any(len(flags) != len(stores) for flags in edits):
        raise ValueError("Every rank must pass the same States as extra arguments.")
    for store, *flags in zip(stores, *edits, strict=True):
        if any(flags):
            store.refresh()


def _check_apart(stores: list[Store]) -> None:
    """A module holds one tensor at a time, so states may share only what is frozen in both."""
    if len(stores) == 1:
        return
    owners: dict[tuple[int, str], Store] = {}
    for store in stores:
        slots = store.recipe.slots
        places = {
            (id(h), key): name for name in slots.parameter_names for h, key in slots.places[name]
        }
        for place, name in places.items():
            if place in owners and not (name in store.frozen and _frozen_at(owners[place], place)):
                raise ValueError(
                    f"Two States in this call were made from the same module, and {name} cannot "
                    "hold the weights of both. Make one of them from copy.deepcopy(model)."
                )
        owners |= dict.fromkeys(places, store)


def _frozen_at(store: Store, place: tuple[int, str]) -> bool:
    places = store.recipe.slots.places
    return not any(
        (id(holder), key) == place for name in store.names for holder, key in places[name]
    )
