"""Where a new state's values come from: a file, rank 0's module, or the module's initialisers."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from funcshard.functional.initialise import initialise
from funcshard.functional.messages import listing
from funcshard.functional.slots import alias
from funcshard.training.store import Store
from funcshard.weights.files import PathLike, Rows, open_weights
from funcshard.weights.matching import match

logger = logging.getLogger("funcshard")


def fill(store: Store, weights: PathLike | None) -> None:
    """Give every leaf and buffer of a new store its first value."""
    recipe = store.recipe
    own = recipe.slots.parameters()
    for name, value in _values(store, weights):
        if name in store.pack_of:
            store.pack_of[name].place(name, value)
        elif name in own:
            mine = own[name]
            borrow = value is mine or (isinstance(value, Tensor) and _same_bits(mine, value))
            store.freeze(name, alias(mine) if borrow else value, borrow=borrow)
            if name not in store.sheets:  # See `alias`.
                vars(store.frozen[name]).update(vars(mine))
        else:
            buffer = value[...].detach()
            wanted = recipe.precision.buffers if buffer.is_floating_point() else None
            store.buffers[name] = buffer.to(recipe.team.device, wanted, copy=True)
    store.buffers = {name: store.buffers[name] for name in recipe.slots.buffer_names}
    store.refresh()


def _values(store: Store, weights: PathLike | None) -> Iterator[tuple[str, Rows]]:
    team, slots = store.recipe.team, store.recipe.slots
    tensors = slots.parameters() | slots.buffers()
    stored = {} if weights is None else match(slots, open_weights(weights))
    rest = {name: tensor for name, tensor in tensors.items() if name not in stored}
    # Rank 0 decides, so that the others may build their copy on the meta device.
    mine = [list(stored), [name for name, tensor in rest.items() if tensor.is_meta]]
    everyone = team.world.session.share(mine)
    if any(names != everyone[0][0] for names, _ in everyone):
        raise ValueError("The ranks found different tensors in `weights`. Give all the same files.")
    blank = everyone[0][1]
    if weights is not None:
        _report_absent(store, weights, [n for n in rest if n in slots.parameter_set], set(blank))

    yield from stored.items()
    yield from initialise(slots, blank, store.recipe.seed)
    for name in blank:
        del rest[name]
    yield from team.broadcast(rest, 0) if team.world.size > 1 else rest.items()


def _report_absent(store: Store, weights: PathLike, absent: list[str], blank: set[str]) -> None:
    if lost := [name for name in absent if name in blank and name not in store.pack_of]:
        raise ValueError(
            f"{weights} lacks these frozen leaves, which would stay random for good: "
            f"{listing(lost)}. Check that it holds this model, or make them trainable."
        )
    if absent and store.recipe.team.world.rank == 0:
        logger.warning("%s lacks these leaves, so they start fresh: %s", weights, listing(absent))


def _same_bits(mine: Tensor, other: Tensor) -> bool:
    if mine.device != other.device:
        return False
    return torch.equal(*(t.detach().contiguous().view(-1).view(torch.uint8) for t in (mine, other)))
