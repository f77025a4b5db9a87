"""A storage's leaves in its module for one call: full ones as they are, and others lazily."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.all_gather import AllGather
from funcshard.distributed.transport import Buffer
from funcshard.distributed.units import FlatShard, Units
from funcshard.distributed.unshard import Unsharder, after_its_call
from funcshard.memory.budget import available
from funcshard.memory.placement import Home
from funcshard.module import bind
from funcshard.module.attributes import Snapshot
from funcshard.module.awaited import awaited
from funcshard.module.bind import Binding
from funcshard.module.lazy import Lazy, Source, addressed
from funcshard.module.modes import evaluating
from funcshard.module.slots import Attributes, Tree
from funcshard.ops import foreach
from funcshard.runtime.device import on_this_stream
from funcshard.runtime.messages import listing
from funcshard.state.cost import bytes_between_steps
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage

Buffers = tuple[Tree, Attributes]

_Fetch = Callable[[str], Tensor]

Role = Literal["trains", "reads", "accumulates", "looks trainable"]
"""The last two are a trainer's. Its own code runs backward. In its evaluation the weights keep
`requires_grad`, which an EMA's `copy_to` goes by."""


class Weights:
    """The module, while it has a storage's leaves bound."""

    def __init__(self, storage: Storage, binding: Binding, are_lazy: bool) -> None:
        self.storage, self.binding, self._model = storage, binding, storage.model
        self.are_lazy = are_lazy
        """Whether some are gathered as they are used."""
        self.buffers: Buffers = storage.buffers, storage.attributes
        """Those that a microbatch starts from, unless it is given others."""
        self.attributes = Snapshot(storage.model.slots)
        """As they were when the call began."""

    @contextmanager
    def microbatch(self, buffers: Buffers | None = None) -> Iterator[None]:
        """Forward works on copies of the buffers, which `new_buffers` has afterwards."""
        model, (tensors, attributes) = self._model, buffers or self.buffers
        model.buffers.put(foreach.clone(tensors))
        model.attributes.put(attributes)
        try:
            yield
        finally:
            slots = model.slots
            replaced = [*slots.replaced(tensors), *slots.late_buffers().keys() - tensors.keys()]
            attributes = model.attributes.changed(self.attributes, replaced, attributes)
        self.new_buffers: Buffers = model.buffers.read(), attributes
        if self.binding.trainable:
            model.buffers.let_go_of(replaced)
        self.binding.settle()
        self._check_flags_and_hooks()

    def _check_flags_and_hooks(self) -> None:
        binding, optimizer = self.binding, self.storage.config.torch_optimizers
        if binding.hooked:
            raise ValueError(
                f"The model registers gradient hooks on {listing(sorted(binding.hooked), 3)} in a "
                "step, where they would see one microbatch and then be gone. Register them between "
                "steps."
            )
        if thawed := sorted(n for n in binding.thawed if not optimizer or optimizer.hold(n)):
            message = (
                f"The model sets requires_grad on {listing(thawed, 3)} inside the step, which does "
                "not make frozen weights train. Set it between steps, or use fs.set_trainable."
            )
            if optimizer:  # In plain PyTorch it would update them.
                raise ValueError(message)
            self._model.warn_once(message)

    @contextmanager
    def arriving(self, one_by_one: bool) -> Iterator[None]:
        """The last step's weights may still be on their way. The block sees none of them early."""
        full_weights = self.storage.full_weights
        if (arrivals := full_weights.arrivals) is None or not one_by_one:
            full_weights.wait()
            yield
            return
        with awaited(self._model.slots, arrivals.number_of, arrivals.wait):
            yield
        full_weights.wait()

    def drop_writes(self) -> None:
        """Also clears the flags in which modules have recorded them."""
        if self.binding.drop(self.binding.leaves):
            self.attributes.undo(self.attributes.flags())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode without gradients.

        A write that the module undoes in `train()`, or records in a flag so as to undo it later,
        belongs to eval mode. It is dropped on exit, and so is the flag.
        """
        binding = self.binding
        with self.microbatch(), evaluating(self._model.slots):
            self.buffers = self._model.buffers.read(), self.storage.attributes
            binding.settle()
            of_the_mode = set(binding.written)
            yield
            binding.settle()
            is_flagged = bool(binding.written and self.attributes.flags())
        if is_flagged:
            self.drop_writes()
        binding.drop(of_the_mode)


class _Kept(NamedTuple):
    """A binding, and what its lazy weights ask for their values."""

    binding: Binding
    fetch: list[_Fetch]
    addresses: list[int]


@contextmanager
def bound(
    storage: Storage,
    weights: str = "params",
    *,
    role: Role = "reads",
    meet: bool = True,
    keep_after: float = math.inf,
) -> Iterator[Weights]:
    """All ranks must do this together, unless the live weights are full on every rank.

    They serve each other until all have left the block, or without `meet`, until its last round.
    Once a unit has been gathered `keep_after` times and is needed again, all are kept if they fit.
    """
    shard_group, model = storage.shard_group, storage.model
    shard_group.world.reads.forget()
    if weights == "params":
        flat_shards, units = storage.flat_shards, storage.units
        binding, fetch, _ = _kept_binding(storage, role)
    else:
        full, flat_shards = _average(storage, weights)
        units = Units(model.unit_of, flat_shards, shard_group.device)
        binding, fetch, _ = _new_binding(storage, full, flat_shards, role)
    binding.wait = storage.full_weights.wait
    try:
        unsharding = _unsharding(storage, units, fetch, keep_after)
        with unsharding if flat_shards else nullcontext(), binding.bound():
            result = Weights(storage, binding, bool(flat_shards))
            with model.buffers.borrowed(), model.attributes.borrowed(result.attributes):
                try:
                    yield result
                except BaseException:
                    _after_an_error(result)
                    raise
            if flat_shards and meet:
                storage.coordinator.exchange()
    finally:
        addressed.clear()
        bind.catch_up()
    if flat_shards:
        storage.transport.fence()  # A peer may still be reading shards that the user may edit.


@contextmanager
def _unsharding(
    storage: Storage, units: Units, fetch: list[_Fetch], keep_after: float
) -> Iterator[None]:
    config = storage.config
    if config.keep_gathered:
        keep_after = 0
    elif keep_after < math.inf and not all(storage.coordinator.exchange(_all_fit(storage, units))):
        keep_after = math.inf
    unsharder = Unsharder(storage.shard_group, units, keep_after, config.is_tight)
    try:
        fetch[:] = [on_this_stream(storage.shard_group.device, unsharder.leaf)]
        with unsharder.open():
            yield
    finally:
        fetch[:] = [after_its_call]


def _all_fit(storage: Storage, units: Units) -> bool:
    """Whether the full weights would leave half of the free memory to the user's code."""
    device, budget = storage.shard_group.device, storage.config.budget
    if storage.config.offload == "weights":
        return False
    limit = min(available(device), budget.usable if budget else math.inf)
    held = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    held = max(held, bytes_between_steps(storage)) if budget else held
    size = sum(flat.templates[name].nbytes for name, flat in units.flat_shards.items())
    return 2 * size <= limit - held


def outdate(storage: Storage, names: Iterable[str]) -> None:
    """After an update. As in torch, a trainer's graph that has saved these weights now raises."""
    if kept := storage.bindings.get("accumulates"):
        torch.autograd.graph.increment_version(list(map(kept.binding.tensors.__getitem__, names)))


def _after_an_error(weights: Weights) -> None:
    """A write that has landed may differ between ranks. The next call makes them alike."""
    storage = weights.storage
    weights.binding.note_writes()
    weights.drop_writes()
    storage.model.writes += bool(weights.binding.written)
    for name in weights.binding.written:
        storage.touch(("trainable" if name in storage.group_of else "frozen", name))


def _kept_binding(storage: Storage, role: Role) -> _Kept:
    kept = storage.bindings.get(role)
    if kept is None or kept.binding.is_active or kept.addresses != storage.frozen.addresses():
        full = {n: t for group in storage.groups for n, t in group.full_weights.items()}
        storage.bindings[role] = kept = _new_binding(storage, full, storage.flat_shards, role)
    return kept


def _new_binding(
    storage: Storage, full: Tree, flat_shards: dict[str, FlatShard], role: Role
) -> _Kept:
    model, device = storage.model, storage.shard_group.device
    fetch: list[_Fetch] = [after_its_call]
    lazy = {
        name: Lazy.of(Source(name, partial(_ask, fetch, name)), flat.templates[name], device)
        for name, flat in flat_shards.items()
    }
    binding = Binding(
        model.slots,
        model.parameters,
        storage.frozen.tree | full | lazy,
        storage.names if role in ("trains", "accumulates") else [],
        flagged=[] if role == "reads" else storage.names,
        streams=storage.overlaps or role == "accumulates",
        sink=model.sink if role == "accumulates" else None,
    )
    return _Kept(binding, fetch, storage.frozen.addresses())


def _ask(fetch: list[_Fetch], name: str) -> Tensor:
    return fetch[0](name)


def _average(storage: Storage, weights: str) -> tuple[Tree, dict[str, FlatShard]]:
    full: Tree = {}
    flat_shards = dict(storage.flat_shards)
    for group in storage.groups:
        # A budget has room for a shard of the gradient, and none if that goes to the host.
        is_tight = storage.config.is_tight and not group.key.scalar
        on_host = group.home is Home.HOST or (is_tight and group.offload)
        average = group.averages[weights].to("cpu" if on_host else group.device, group.key.compute)
        if group.is_full and not (on_host or (is_tight and group.is_split)):
            full |= full_leaves(storage, group, average)
        else:
            flat_shards |= dict.fromkeys(group.rules, FlatShard(group.layout, Buffer(average, [])))
    return full, flat_shards


def full_leaves(storage: Storage, group: ParamGroup, shards: Tensor) -> Tree:
    """The leaves of a shard buffer on the device. All ranks must call this."""
    layout = group.layout
    if not group.is_split:
        return {name: layout.shard(leaf, shards) for name, leaf in layout.leaves.items()}
    buffer = shards.new_empty(layout.full_size)
    if layout.shard_size:
        ops.update(layout.segments(full_master=False, full_target=True), shards, [buffer])
        width = layout.ranks * max(bucket.width for bucket in group.buckets)
        all_gather = AllGather(storage.shard_group, [(layout, buffer)], buffer.new_empty(2, width))
        with storage.coordinator.lockstep():
            all_gather().wait()
    return {name: layout.full(leaf, buffer) for name, leaf in layout.leaves.items()}
