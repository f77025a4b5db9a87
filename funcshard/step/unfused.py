"""Running a rule that has no kernel, such as SGD, Muon or a user's own, on a pack's masters.

This happens after the commit point, so a rule's exception must not end the update half-way or
leave other ranks waiting. It is returned, and the elements concerned stay as they were.
"""

import numpy as np
import torch
from torch import Tensor

from funcshard.ops.backend import chunk_size
from funcshard.optim.rule import LeafState, Rule, Step, checked_update
from funcshard.parallel.layout import Leaf
from funcshard.state.param_group import ParamGroup


def update(
    group: ParamGroup, shard: Tensor, counts: np.ndarray, factor: float, lr: float
) -> list[Exception]:
    """`shard` holds the gradients, and `counts` each leaf's step count, or 0 if it is unused."""
    rule = group.kind.rule
    assert rule is not None
    errors: list[Exception] = []

    def apply(param: Tensor, grad: Tensor, state: LeafState, number: int) -> None:
        try:
            _update_in_place(rule, param, grad * factor, state, Step(lr, int(counts[number])))
        except Exception as error:
            errors.append(error)

    if rule.elementwise:
        for run in group.segments.runs(counts[:, None], chunk_size(group.master)):
            if counts[run.leaf]:
                state = {key: buffer[run.state] for key, buffer in group.moments.items()}
                apply(group.master[run.master], shard[run.state], state, run.leaf)
        return errors

    # Whole leaves go out in waves of one for each rank. Sorting makes a wave's work even.
    leaves = [leaf for leaf in group.layout.leaves.values() if counts[group.numbers[leaf.name]]]
    leaves.sort(key=lambda leaf: -leaf.shape.numel())
    spread = 1 if group.layout.replicated else group.layout.ranks
    for start in range(0, len(leaves), spread):
        wave = _Wave(group, leaves[start : start + spread], local=spread == 1)
        param, grad = wave.collect(group.master), wave.collect(shard)
        moments = {key: wave.collect(buffer) for key, buffer in group.moments.items()}
        if wave.mine is not None:
            name = wave.mine.name
            apply(param, grad, moments | group.extras[name], group.numbers[name])
        wave.hand_back(param, group.master)
        for key, buffer in group.moments.items():
            wave.hand_back(moments[key], buffer)
        wave.share_extras()
    return errors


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

    def __init__(self, group: ParamGroup, leaves: list[Leaf], local: bool) -> None:
        self.group, self.leaves, self.local = group, leaves, local
        layout = group.layout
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
        shards = [self.group.shard(leaf.name, buffer) for leaf in self.leaves]
        if self.local:
            return shards[0]
        flat = torch.cat([shard.view(-1) for shard in shards])
        whole = self.group.master_group.all_to_all(flat, self.shard_sizes, self.part_sizes)
        return whole.view(self.mine.shape) if self.mine else whole

    def hand_back(self, whole: Tensor, buffer: Tensor) -> None:
        if not self.local:
            flat = self.group.master_group.all_to_all(
                whole.view(-1), self.part_sizes, self.shard_sizes
            )
            for leaf, shard in zip(self.leaves, flat.split(self.shard_sizes), strict=False):
                self.group.shard(leaf.name, buffer).view(-1).copy_(shard)

    def share_extras(self) -> None:
        for owner, leaf in enumerate([] if self.local else self.leaves):
            for tensor in self.group.extras[leaf.name].values():
                self.group.master_group.copy_from(owner, tensor)
