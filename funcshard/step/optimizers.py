"""The ways to update a parameter group and its averages, behind one signature.

They run after the commit point, and before the host knows whether the step is skipped. So a rule
works on copies, whose results the device keeps or drops. A rule's exception must not end the update
half-way or leave other ranks waiting. It is returned, and the elements concerned stay as they were.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from funcshard import ops
from funcshard.distributed.full_leaves import spread_over_ranks
from funcshard.module.compiler import Compiler
from funcshard.ops.backend import chunk_size
from funcshard.optim.ema import ema_update
from funcshard.optim.rule import LeafState, Rule, Step, checked_update
from funcshard.runtime.capturing import is_recording
from funcshard.runtime.messages import shortened
from funcshard.state.param_group import ParamGroup

logger = logging.getLogger("funcshard")

_Leaf = tuple[Tensor, Tensor, LeafState]
"""The masters, gradient and optimizer state of a leaf, or of a flat slice of leaves."""


class Update(NamedTuple):
    """All that one group's update needs."""

    grad: Tensor
    scalars: ops.StepScalars
    settings: ops.Settings
    reached: np.ndarray
    """Whether any microbatch used each leaf. The device knows if that microbatch counts."""


class GroupOptimizer:
    def __init__(self, compile: bool = False) -> None:
        self._compile = compile
        self._compiled: dict[Rule, Callable[..., None] | None] = {}

    def __call__(self, group: ParamGroup, update: Update) -> list[Exception]:
        """Step the masters, advance the averages, and write the new weights."""
        if (rule := group.key.rule) is None:
            group.write_weights(_fused(group, update))
            return []
        errors: list[Exception] = []

        def step(number: int, leaf: _Leaf) -> None:
            arguments = update.scalars.updated[number], update.scalars.factor, leaf
            try:
                self._apply(rule, update.settings, number, *arguments)
            except Exception as error:
                errors.append(error)

        (_elementwise if rule.elementwise else _by_leaf)(group, update, step)
        size, decays = chunk_size(group.master), update.settings.decays(update.scalars.applied)
        for average, decay in zip(group.averages.values(), decays, strict=True):
            for span in (slice(at, at + size) for at in range(0, len(average), size)):
                average[span] = ema_update(average[span], group.master[span], decay)
        group.write_weights()
        return errors

    def _apply(self, rule: Rule, settings: ops.Settings, number: int, *arguments: Any) -> None:
        if self._compile and rule.elementwise and not rule._eager and rule not in self._compiled:
            self._compiled[rule] = Compiler().compile(_apply, fullgraph=True)
        if compiled := self._compiled.get(rule):
            updated, factor, leaf = arguments
            # As tensors, a new rate or count compiles nothing. Nor does a detached view.
            leaf = optree.tree_map(Tensor.detach, leaf)
            try:
                step = settings.step_on_device(number, rule._varying)
                return compiled(rule, step, updated.clone(), factor, leaf)
            except Exception as error:  # If the rule is at fault, the eager update says so.
                logger.warning(
                    "The %s rule is not compiled: %s", rule.name, shortened(str(error), 300)
                )
                self._compiled[rule] = None
        step_of = settings.step_on_device if is_recording() else settings.step
        _apply(rule, step_of(number, rule._varying), *arguments)


def _fused(group: ParamGroup, update: Update) -> ops.AdamW:
    moments, averages = (group.moments["exp_avg"], group.moments["exp_avg_sq"]), group.averages
    return ops.AdamW(update.grad, *moments, [*averages.values()], update.scalars, update.settings)


def _apply(rule: Rule, step: Step, updated: Tensor, factor: Tensor, leaf: _Leaf) -> None:
    param, grad, state = leaf
    copies = {key: tensor.clone() for key, tensor in state.items()}
    # On NaN, or on zeros, a rule that iterates until it converges might never return.
    grad = torch.where(updated, grad.to(param.dtype) * factor.to(param.dtype), 1)
    new_param, new_state = checked_update(rule, param.clone(), grad, copies, step)
    for old, new in [(param, new_param), *((state[key], new_state[key]) for key in state)]:
        old.copy_(torch.where(updated, new.to(old), old))


def slices(
    group: ParamGroup, labels: np.ndarray, reached: np.ndarray
) -> Iterator[tuple[int, slice]]:
    """Neighbours with one label go as one slice, padding and all, under the first one's number."""
    size = chunk_size(group.master)
    starts = [leaf.shard_at for leaf in group.layout.leaves.values()]
    firsts = np.flatnonzero(np.diff(labels, prepend=-1)).tolist()
    stops = [*(starts[leaf] for leaf in firsts[1:]), group.layout.shard_size]
    for leaf, stop in zip(firsts, stops, strict=True):
        for at in range(starts[leaf], stop, size) if reached[leaf] else ():
            yield leaf, slice(at, min(at + size, stop))


def _elementwise(group: ParamGroup, update: Update, step: Callable[..., None]) -> None:
    for leaf, span in slices(group, update.settings.labels, update.reached):
        state = {key: buffer[span] for key, buffer in group.moments.items()}
        step(leaf, (group.master[span], update.grad[span], state))


def _by_leaf(group: ParamGroup, update: Update, step: Callable[..., None]) -> None:
    numbers = {name: number for number, name in enumerate(group.rules)}

    def run(name: str, grad: Tensor, param: Tensor, *moments: Tensor) -> None:
        state = dict(zip(group.moments, moments, strict=True)) | group.extras[name]
        step(numbers[name], (param, grad, state))

    names = [name for name, leaf in numbers.items() if update.reached[leaf]]
    written = [group.master, *group.moments.values()]
    spread_over_ranks(
        group.master_group, group.layout, names, run, update.grad, written, group.extras
    )
