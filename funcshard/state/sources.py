"""Where a new state's values come from: a file, rank 0's module, or the module's initialisers."""

from collections.abc import Iterator

from torch import Tensor

from funcshard.formats.writing import DTYPES, same_bits
from funcshard.module.initialise import check_nothing_left, initialise
from funcshard.module.live import link_of
from funcshard.module.quantised import FourBit
from funcshard.module.slots import Tree, alias
from funcshard.module.tracked import is_plain
from funcshard.state.storage import Storage
from funcshard.state.take_up import from_lowest_rank
from funcshard.weights import extra_state
from funcshard.weights.files import Rows
from funcshard.weights.loading import Loaded, check_absent
from funcshard.weights.pretrained import load_generation_config


def fill(storage: Storage, stored: Loaded | None) -> None:
    """Give every leaf and buffer of a new storage its first value."""
    slots, device = storage.model.slots, storage.shard_group.device
    own, buffers = slots.leaves(), {}
    found, keys = stored.found if stored else {}, extra_state.holders(slots.model)
    extra = {key: found[key].value(device) for key in keys if key in found}
    for name, value in _values(storage, own, stored):
        if name in extra:
            continue
        if name in storage.group_of:
            storage.group_of[name].place(name, value)
        elif name in own:
            mine = own[name]
            beside = isinstance(value, Tensor) and value.device == mine.device
            borrow = _may_borrow(mine) and (
                value is mine or (beside and same_bits(mine, value[...]))
            )
            storage.frozen.place(name, alias(mine) if borrow else value, borrow=borrow)
        else:
            buffer = value[...].detach()
            wanted = storage.config.precision.buffers if buffer.is_floating_point() else None
            buffers[name] = buffer.to(device, wanted, copy=True)
    if extra:
        with slots.borrowed():  # A module may keep some of its extra state in its buffers.
            slots.put(buffers)
            extra_state.put(slots.model, extra)
            buffers |= {name: b.to(device) for name, b in slots.buffers().items()}
    check_nothing_left(slots)
    for folder in stored.folders if stored else ():
        load_generation_config(slots.model, folder)
    storage.start(buffers, {})


def _may_borrow(own: Tensor) -> bool:
    """A frozen leaf may share a weight's memory, unless that is sharded or a state trains it."""
    link = link_of(own)
    return is_plain(type(own)) and not (link and link.name in link.leaves.trainable)  # type: ignore[attr-defined]


def _values(storage: Storage, own: Tree, weights: Loaded | None) -> Iterator[tuple[str, Rows]]:
    shard_group, slots = storage.shard_group, storage.model.slots
    tensors = own | slots.buffers()
    stored = weights.found if weights else {}
    rest = {name: tensor for name, tensor in tensors.items() if name not in stored}
    message = "The ranks found different tensors in `weights`. Give all the same files."
    storage.coordinator.agree(list(stored), message)
    # Rank 0 decides, so that the others may build their copy on the meta device.
    blank = storage.coordinator.exchange([name for name, t in rest.items() if t.is_meta])[0]
    _take_unpacked_dtypes(storage)
    if weights is not None:
        check_absent(slots, weights, set(storage.frozen.tree), set(blank))

    yield from stored.items()
    yield from initialise(slots, blank, storage.seed)
    for name in blank:
        del rest[name]
    if shard_group.world.size == 1:
        yield from rest.items()
        return
    yield from from_lowest_rank(storage, rest if shard_group.world.rank == 0 else {})


def _take_unpacked_dtypes(storage: Storage) -> None:
    """Use rank 0's dtypes, since a layer on `meta` does not know what it was quantised from."""
    if weights := [w for w in storage.model.slots.quantised.values() if isinstance(w, FourBit)]:
        names = [str(weight.settings.dtype).removeprefix("torch.") for weight in weights]
        for weight, name in zip(weights, storage.coordinator.exchange(names)[0], strict=True):
            weight.settings.dtype = DTYPES[name]
