"""Running a rule that has no kernel, such as SGD, Muon or a user's own, on a pack's masters.

This happens after the commit point, so a rule's exception must not end the update half-way or
leave other ranks waiting. It is returned, and the elements concerned stay as they were.
"""

import numpy as np
import torch
from torch import Tensor

from funcshard.distributed.layout import Leaf
from funcshard.ops.backend import chunk_size
from funcshard.optim.rule import LeafState, Rule, Step, checked_update
from funcshard.training.pack import Pack
from funcshard.training.store import Store


def update(
    pack: Pack, shard: Tensor, counts: np.ndarray, factor: float, lr: float
) -> list[Exception]:
    """`shard` holds the gradients, and `counts` each leaf's step count, or 0 if it is unused."""
    rule = pack.kind.rule
    assert rule is not None
    errors: list[Exception] = []

    def apply(param: Tensor, grad: Tensor, state: LeafState, number: int) -> None:
        try:
            _update_in_place(rule, param, grad * factor, state, Step(lr, int(counts[number])))
        except Exception as error:
            errors.append(error)

    if rule.elementwise:
        for run in pack.segments.runs(counts[:, None], chunk_size(pack.master)):
            if counts[run.leaf]:
                state = {key: buffer[run.state] for key, buffer in pack.moments.items()}
                apply(pack.master[run.master], shard[run.state], state, run.leaf)
        return errors

    # Whole leaves go out in waves of one for each rank. Sorting makes a wave's work even.
    leaves = [leaf for leaf in pack.layout.leaves.values() if counts[pack.numbers[leaf.name]]]
    leaves.sort(key=lambda leaf: -leaf.shape.numel())
    spread = 1 if pack.layout.replicated else pack.layout.ranks
    for start in range(0, len(leaves), spread):
        wave = _Wave(pack, leaves[start : start + spread], local=spread == 1)
        param, grad = wave.collect(pack.master), wave.collect(shard)
        moments = {key: wave.collect(buffer) for key, buffer in pack.moments.items()}
        if wave.mine is not None:
            name = wave.mine.name
            apply(param, grad, moments | pack.extras[name], pack.numbers[name])
        wave.hand_back(param, pack.master)
        for key, buffer in pack.moments.items():
            wave.hand_back(moments[key], buffer)
        wave.share_extras()
    return errors


def rehearse(store: Store) -> None:
    """Try each rule on a copy of a small leaf, so that a mistake in it shows before training."""
    for pack in store.packs:
        if (rule := pack.kind.rule) is not None:
            shape = min((leaf.shape for leaf in pack.layout.leaves.values()), key=torch.Size.numel)
            param = pack.master.new_ones((1,) if rule.elementwise else shape)
            checked_update(rule, param, param.clone(), rule.init(param.clone()), Step(1e-3, 1))


def _update_in_place(rule: Rule, param: Tensor, grad: Tensor, state: LeafState, step: Step) -> None:
    new_param, new_state = checked_update(rule, param, grad, state, step)
    writes = [(param, new_param), *((state[key], new_state[key]) for key in state)]
    # A result may be one of the inputs, as in `{"previous": param}`, which is overwritten here.
    inputs = {old.untyped_storage().data_ptr() for old, _ in writes}
    writes = [
        (old, new.clone() if new.untyped_storage().data_ptr() in inputs else new)
        for old, new in writes
        if new is not old
    ]
    for old, new in writes:
        old.copy_(new)


class _Wave:
    """Member `i` of the team updates `leaves[i]` whole."""

    def __init__(self, pack: Pack, leaves: list[Leaf], local: bool) -> None:
        self.pack, self.leaves, self.local = pack, leaves, local
        layout = pack.layout
        index = 0 if local else layout.index
        self.mine = leaves[index] if index < len(leaves) else None
        spans = [layout.span(leaf) for leaf in leaves]
        self.shard_sizes = [s.stop - s.start for s in spans] + [0] * (layout.ranks - len(leaves))
        spans = [
            layout.span(self.mine, i) if self.mine else slice(0, 0) for i in range(layout.ranks)
        ]
        self.part_sizes = [span.stop - span.start for span in spans]

    def collect(self, buffer: Tensor) -> Tensor:
        """This rank's leaf, whole."""
        shards = [self.pack.shard(leaf.name, buffer) for leaf in self.leaves]
        if self.local:
            return shards[0]
        flat = torch.cat([shard.view(-1) for shard in shards])
        whole = self.pack.home.redeal(flat, self.shard_sizes, self.part_sizes)
        return whole.view(self.mine.shape) if self.mine else whole

    def hand_back(self, whole: Tensor, buffer: Tensor) -> None:
        if not self.local:
            flat = self.pack.home.redeal(whole.view(-1), self.part_sizes, self.shard_sizes)
            for leaf, shard in zip(self.leaves, flat.split(self.shard_sizes), strict=False):
                self.pack.shard(leaf.name, buffer).view(-1).copy_(shard)

    def share_extras(self) -> None:
        for owner, leaf in enumerate([] if self.local else self.leaves):
            for tensor in self.pack.extras[leaf.name].values():
                self.pack.home.copy_from(owner, tensor)
