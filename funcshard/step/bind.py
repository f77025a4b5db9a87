"""Putting a storage's leaves into its module: full ones as they are, and others lazily."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from funcshard import ops
from funcshard.distributed.all_gather import AllGather
from funcshard.distributed.transport import Buffer
from funcshard.distributed.units import FlatShard, Units
from funcshard.distributed.unshard import Unsharder
from funcshard.module.attributes import Snapshot, bound
from funcshard.module.awaited import awaited
from funcshard.module.lazy import Lazy, addressed
from funcshard.module.modes import evaluating
from funcshard.module.slots import Tree, marks_of, with_hooks
from funcshard.module.watched import bound_class, unwatched, watchers
from funcshard.module.writes import WriteLog
from funcshard.ops import foreach
from funcshard.runtime.device import on_this_stream
from funcshard.state.param_group import ParamGroup
from funcshard.state.storage import Storage

_OWN_TAGS = {"_is_param", "_cast_of", "_like", "_source", "_views"}


class Weights:
    """A storage's leaves as forward needs them, for one call."""

    def __init__(self, storage: Storage, trainable: Tree, frozen: Tree) -> None:
        self.storage, self.trainable, self.frozen = storage, trainable, frozen
        self.buffers, self._slots = storage.buffers, storage.model.slots
        self.log = WriteLog(frozen | trainable)
        self.attributes = Snapshot(self._slots)
        """As they were when the call began."""
        self.in_eval_mode = False
        self._sparse = storage.model.sparse_buffers(storage.shard_group.device)
        self._marks: list[tuple[int, bool]] = []
        self._tag_ids: list[int] = []

    def bind(self, buffers: Tree, trainable: Tree | None = None) -> None:
        """Bind aliases of the leaves and copies of `buffers`, with other `trainable` if given.

        Under `torch.func`, making the aliases and copies here also brings them into the transform.
        """
        if not self.in_eval_mode:
            self._bind_leaves(trainable)
        self._slots.put(foreach.clone(buffers))

    def _bind_leaves(self, trainable: Tree | None) -> None:
        slots = self._slots
        own = self.frozen if trainable is not None else self.frozen | self.trainable
        # As in `alias`, whose call would cost as much again.
        tensors = {name: t if isinstance(t, Lazy) else t.data.detach() for name, t in own.items()}
        tensors |= trainable or {}
        for name in slots.paused & (trainable or {}).keys():
            tensors[name].requires_grad = False
        for name, tensor in tensors.items():
            vars(tensor).update(self._tags(name), _is_param=True)
            tensor.__class__ = bound_class(slots.classes[name], type(tensor))
        slots.put(slots.assembled(tensors, _plain_alias) | self._sparse)
        self.log.rebind(tensors)
        self._marks, self._tag_ids = self._read_marks(), self._read_tags()

    def _read_tags(self) -> list[int]:
        tags = map(dict.values, map(vars, self.log.bound.values()))
        return list(map(id, chain.from_iterable(tags)))

    def _tags(self, name: str) -> dict[str, Any]:
        """A leaf's attributes. Those of a quantised weight are made anew for each binding."""
        if name in self._slots.parts:
            return {}
        leaf = self.frozen.get(name)
        return self._slots.tags[name] if leaf is None or isinstance(leaf, Lazy) else vars(leaf)

    def _read_marks(self) -> list[tuple[int, bool]]:
        with unwatched():
            return marks_of([*self.log.bound.values(), *self._sparse.values()])

    def check_no_new_hooks(self, trainable: Tree) -> None:
        """Call this between forward and backward."""
        with unwatched():
            name = next(with_hooks(trainable), None)
        if name is not None:
            self.storage.model.warn_once(
                "A gradient hook was registered on %s inside the step. It sees the gradient of one "
                "microbatch on one rank, and is then gone. Register it before fs.init.",
                name,
            )

    def settle(self, trains: bool = False) -> None:
        """Take up what a microbatch has done to the weights. They must still be bound."""
        log, slots = self.log, self._slots
        self.storage.model.buffer_aliases.check()
        replaced = slots.replaced([*log.bound, *self._sparse, *slots.quantised])
        marks = self._read_marks()
        if marks != self._marks:
            names = [*log.bound, *self._sparse]
            for name, new, old in zip(names, marks, self._marks, strict=True):
                if new[0] != old[0] and not log.is_touched(name):
                    self._unseen_write(name)
                if new[1] != old[1] and trains:
                    self._switch(name, requires_grad=new[1])
            self._marks = marks
        new_tensors = {}
        for name, tensor in replaced.items():
            fixed = name in self._sparse or name in slots.quantised
            if tensor is None or fixed or (trains and name in self.trainable):
                log.problems[name] = "it removed or replaced the tensor itself"
            else:
                new_tensors[name] = tensor
        log.settle(new_tensors)
        if (tags := self._read_tags()) != self._tag_ids:
            for name, tensor in log.bound.items():
                self._tags(name).update(
                    {k: v for k, v in vars(tensor).items() if k not in _OWN_TAGS}
                )
            self._tag_ids = tags

    def _unseen_write(self, name: str) -> None:
        """TorchScript and C++ call no `__torch_function__`, so the old values are gone."""
        group = self.storage.group_of.get(name)
        if name in self._sparse:
            self.log.problems[name] = "a sparse buffer is a constant, so make it dense"
        elif not (group and group.own_master and self.storage.shard_group.world.size == 1):
            self.log.problems[name] = (
                "it did so outside Python, which cannot be undone, so load the last checkpoint"
            )

    def _switch(self, name: str, requires_grad: bool) -> None:
        if name not in self.trainable:
            self.storage.model.warn_once(
                "The model sets requires_grad on frozen weights such as %s, which does not make "
                "them train. Use fs.set_trainable.",
                name,
            )
        elif requires_grad:
            self._slots.paused.discard(name)
        else:
            self._slots.paused.add(name)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """On exit, the leaves are as they were, and `log` has what was written to them."""
        watchers.append(self.log.before_write)
        try:
            yield
        except BaseException:
            self.drop_writes()
            raise
        finally:
            watchers.remove(self.log.before_write)
            self.log.undo()

    @contextmanager
    def arriving(self, one_by_one: bool) -> Iterator[None]:
        """The last step's weights may still be on their way. The block sees none of them early."""
        full_weights = self.storage.full_weights
        if (arrivals := full_weights.arrivals) is None or not one_by_one:
            full_weights.wait()
            yield
            return
        with awaited(self._slots, arrivals.number_of, arrivals.wait):
            yield
        full_weights.wait()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Bind the weights for code that may only read them. Nothing watches, so a write raises."""
        with bound(self._slots, self.storage.attributes, self.attributes):
            self.bind(self.buffers)
            yield

    def drop_writes(self) -> None:
        """Also clears the flags in which modules have recorded them."""
        if self.log.undo():
            self.attributes.undo(self.attributes.flags())
        self.log.forget(self.log.written())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode without gradients, with the weights bound throughout.

        A write that the module undoes in `train()`, or records in a flag so as to undo it later,
        belongs to eval mode. It is dropped on exit, and so is the flag.
        """
        slots, log = self._slots, self.log
        for leaf in (self.frozen | self.trainable).values():
            if isinstance(leaf, Lazy):
                leaf.allow_writes(log.touch)
        with bound(slots, self.storage.attributes, self.attributes):
            self.bind(self.buffers)
            with evaluating(slots):
                self.in_eval_mode, self.buffers = True, slots.buffers()
                self.settle()
                of_the_mode = log.written()
                yield
                self.settle()
                flagged = bool(log.written() and self.attributes.flags())
            self.settle()
        if flagged:
            self.drop_writes()
        log.undo()
        log.forget([*of_the_mode, *log.round_trips()])


def _plain_alias(bound: Tensor) -> Tensor:
    """Without the class of a library's parameter, whose methods may mean something else."""
    with unwatched():
        return bound.alias() if isinstance(bound, Lazy) else bound.detach()


@contextmanager
def unsharded(storage: Storage, weights: str = "params", meet: bool = True) -> Iterator[Weights]:
    """All ranks must do this together, unless the live weights are full on every rank.

    They serve each other until all have left the block, or without `meet`, until its last round.
    """
    shard_group, flat_shards = storage.shard_group, dict(storage.flat_shards)
    full: Tree = {}
    for group in storage.groups:
        if weights == "params":
            full |= group.full_weights
        elif group.is_full:
            average = group.averages[weights].to(group.device, group.key.compute)
            full |= full_leaves(storage, group, average)
        else:
            shards = Buffer(group.averages[weights].to(group.device, group.key.compute), [])
            flat_shards |= dict.fromkeys(group.rules, FlatShard(group.layout, shards))

    units = storage.units if weights == "params" else Units(storage.model.unit_of, flat_shards)
    unsharder = Unsharder(shard_group, units, storage.config.keep_gathered)
    fetch = on_this_stream(shard_group.device, unsharder.leaf)
    lazy: Tree = {
        name: Lazy.of(name, flat_shard.templates[name], shard_group.device, partial(fetch, name))
        for name, flat_shard in flat_shards.items()
    }
    leaves = storage.frozen.tree | full | lazy
    with unsharder.open() if flat_shards else nullcontext():
        trainable = {name: leaves[name] for name in storage.names}
        try:
            yield Weights(storage, trainable, {name: leaves[name] for name in storage.frozen.tree})
        finally:
            addressed.clear()
        if flat_shards and meet:
            storage.coordinator.exchange()
    if flat_shards:
        storage.transport.fence()  # A peer may still be reading shards that the user may edit.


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
