"""Summing weighted gradients over microbatches and ranks into each pack's gradient shard."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.layout import Layout, Piece
from funcshard.distributed.session import Session
from funcshard.distributed.transport import Arrival
from funcshard.functional.slots import Tree
from funcshard.training.loss import Scalar
from funcshard.training.store import Store


def gradient_sum(store: Store, session: Session, *, narrow: bool = True) -> "GradientSum":
    """With `narrow`, gradients travel in the compute dtype, and otherwise in the master's."""
    local = store.recipe.shard == "optimizer" or store.recipe.team.size == 1
    return (LocalSum if local else StreamedSum)(store, session, narrow)


class GradientSum(ABC):
    """For each microbatch, call `begin`, `add` and `flush`, while the session serves `"reduce"`
    with `reduce`. When all ranks are done, call `finish`."""

    small = 0
    """The gradients of leaves with fewer elements than this are not needed before `flush`."""

    def __init__(self, store: Store, session: Session, narrow: bool) -> None:
        self.store, self.session, self.narrow = store, session, narrow
        self.weight: Scalar = 0.0
        self._squares: dict[int, Tensor] = {}
        """The sum of squares of each bucket that has been reduced."""
        self._in_flight: tuple[int, Arrival] | None = None

    def begin(self, weight: Scalar) -> None:
        self.weight = weight

    @abstractmethod
    def add(self, name: str, grad: Tensor) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def _fill(self, index: int) -> None:
        """Put this rank's contribution to a bucket in the `_outbox`."""

    def reduce(self, index: int) -> None:
        """Start to reduce a bucket. It lands at the next call, so backward overlaps its transit."""
        self._land()
        self._fill(index)
        self._in_flight = index, self.store.transport.send(*self._format(index))

    def finish(self, reduced: Tree | None = None) -> Scalar:
        """Add shards that are `reduced` already. Returns this rank's part of the squared norm."""
        self._complete()
        store, team = self.store, self.store.recipe.team
        if team.size > 1 and team.replicas is None and not reduced:
            counted = [self._squares[i] for i in sorted(self._squares) if self._counts_here(i)]
            return torch.stack(counted).sum() if counted else 0.0
        for index, (pack, bucket) in enumerate(store.buckets if team.size > 1 else ()):
            if index not in self._squares:
                pack.grad[bucket.span].zero_()
        if team.replicas is not None:
            with self.session.lockstep():
                for pack in store.packs:
                    team.sum_over_replicas(pack.grad)
        for name, shard in (reduced or {}).items():
            store.pack_of[name].grads[name].add_(shard.to(team.device))
        return _measure(store)

    def _complete(self) -> None:
        """Make the packs hold the sum over this rank's team."""
        self._land()

    def _counts_here(self, index: int) -> bool:
        return _is_counted(self.store.buckets[index][0].layout)

    def _format(self, index: int) -> tuple[int, torch.dtype]:
        pack, bucket = self.store.buckets[index]
        return bucket.width, pack.kind.compute if self.narrow else pack.kind.master

    def _outbox(self, index: int, weight: Scalar) -> Tensor:
        return self.store.transport.outbox(*self._format(index), weight)

    def _land(self) -> None:
        if self._in_flight is not None:
            (index, arrival), self._in_flight = self._in_flight, None
            pack, bucket = self.store.buckets[index]
            self._squares[index] = ops.reduce(
                pack.grad[bucket.span], *arrival(), accumulate=index in self._squares
            )


class StreamedSum(GradientSum):
    """Asks for a bucket to be reduced as soon as backward has produced its gradients."""

    def __init__(self, store: Store, session: Session, narrow: bool) -> None:
        super().__init__(store, session, narrow)
        self._waiting: dict[int, dict[str, Tensor]] = {}
        self._sizes: dict[int, int] = {}
        """How many elements of each rank's row are waiting, by bucket."""
        self._offered: dict[int, tuple[dict[str, Tensor], int]] = {}
        """The buckets that this rank has asked for. To any other it contributes nothing."""

    def add(self, name: str, grad: Tensor) -> None:
        grad = grad.contiguous()
        due = []
        for index in self.store.buckets_of[name]:
            pieces = self.store.buckets[index][1].pieces
            waiting = self._waiting.setdefault(index, {})
            if name in waiting:
                waiting[name] = waiting[name] + grad
                continue
            waiting[name] = grad
            self._sizes[index] = self._sizes.get(index, 0) + pieces[name].high - pieces[name].low
            if len(waiting) == len(pieces):
                due.append(index)
        # A bucket with an unused leaf never fills up. It goes when it holds too much memory.
        recipe = self.store.recipe
        if not due and sum(self._sizes.values()) * recipe.team.size > 2 * recipe.bucket_size:
            due.append(max(self._sizes, key=self._sizes.__getitem__))
        self._offer(due)
        if grad.is_cuda:  # The host is ahead of the card already, so waiting costs nothing.
            self.session.settle()

    def flush(self) -> None:
        self._offer(list(self._waiting))
        self.session.settle()

    def _offer(self, indices: list[int]) -> None:
        if indices:
            self.session.settle()
            self._offered = {i: (self._waiting.pop(i), self._sizes.pop(i)) for i in indices}
            self.session.post([("reduce", index) for index in indices])

    def _fill(self, index: int) -> None:
        pack, bucket = self.store.buckets[index]
        grads, size = self._offered.pop(index, ({}, 0))
        rows = self._outbox(index, self.weight if grads else 0.0)
        leaves = (bucket.pieces[name].leaf for name in grads)
        ragged = any(leaf.width * len(rows) > leaf.shape.numel() for leaf in leaves)
        if grads and (ragged or size < bucket.width):
            rows.zero_()
        for name, grad in grads.items():
            for part, place in pack.layout.pairs(bucket.pieces[name], grad, rows):
                place.copy_(part)


class LocalSum(GradientSum):
    """Sums this rank's whole gradient, and communicates once, after the last microbatch."""

    small = 4096

    def __init__(self, store: Store, session: Session, narrow: bool) -> None:
        super().__init__(store, session, narrow)
        self._total: Scalar = 0.0
        for pack in store.packs:
            pack.grad_rows.zero_()

    def begin(self, weight: Scalar) -> None:
        super().begin(weight)
        self._total = self._total + weight

    def add(self, name: str, grad: Tensor) -> None:
        pack, weight = self.store.pack_of[name], self.weight
        leaf = pack.layout.leaves[name]
        if pack.layout.ranks == 1 or not leaf.width:
            pairs = [(grad, pack.grads[name])] if leaf.width else []
        else:
            piece = Piece(leaf, 0, leaf.width, leaf.shard_at)
            pairs = list(pack.layout.pairs(piece, grad, pack.grad_rows))
        for part, place in pairs:
            if isinstance(weight, Tensor):
                place.addcmul_(part.where(weight != 0, 0), weight)
            else:
                place.add_(part, alpha=weight)

    def flush(self) -> None:
        pass

    def _complete(self) -> None:
        if self.store.recipe.team.size > 1:
            with self.session.lockstep():
                for index in range(len(self.store.buckets)):
                    self.reduce(index)
                self._land()

    def _fill(self, index: int) -> None:
        pack, bucket = self.store.buckets[index]
        # The mean travels, since the weighted sum could overflow fp16.
        outbox = self._outbox(index, self._total)
        torch.div(pack.grad_rows[:, bucket.span], self._total, out=outbox)


def _is_counted(layout: Layout) -> bool:
    """Of the copies of a replicated gradient, only the first counts towards the norm."""
    return layout.index == 0 or not layout.replicated


def _measure(store: Store) -> Scalar:
    replicas = store.recipe.team.replicas
    packs = store.packs if replicas is None or replicas.rank() == 0 else []
    counted = [ops.reduce(p.grad) for p in packs if p.layout.shard_size and _is_counted(p.layout)]
    return torch.stack(counted).sum() if counted else 0.0
