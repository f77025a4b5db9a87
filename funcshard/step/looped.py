"""With `compile=True`: an element-wise rule, the EMA and the stores to all ranks, as one loop."""

import logging
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import Tensor

from funcshard.functional.loops import Loops
from funcshard.optim.rule import Rule, Step, checked_update
from funcshard.state.param_group import GroupKey, ParamGroup

logger = logging.getLogger("funcshard")

_loops: WeakKeyDictionary[Rule, Loops] = WeakKeyDictionary()
_refused: WeakSet[Rule] = WeakSet()

Loop = Callable[..., object]


def prepare(
    counts: dict[ParamGroup, np.ndarray], factor: float, lrs: dict[Rule, float], decay: float | None
) -> dict[ParamGroup, Callable[[Tensor], None]]:
    """Each pack's update as a function of its gradient, except those that must run eagerly.

    This comes before the commit point, so it is safe to interrupt.
    """
    traced: dict[tuple[GroupKey, Rule, int], Loop] = {}
    updates: dict[ParamGroup, Callable[[Tensor], None]] = {}
    for group, steps in counts.items():
        has_kernel = group.kind.rule is None and group.master.is_cuda
        if has_kernel or not all(rule.elementwise for rule in group.rules):
            continue
        for number, count in set(zip(group.rule_numbers.tolist(), steps.tolist(), strict=True)):
            rule = group.rules[number]
            if rule not in _refused and (group.kind, rule, count) not in traced:
                update = partial(_update, group.kind, rule, Step(lrs[rule], count), factor, decay)
                like = [group.master, group.master, *_state(group), *_destinations(group)]
                try:
                    known = _loops.setdefault(rule, Loops())
                    traced[group.kind, rule, count] = known.trace(update, like)
                except Exception as error:  # If the rule is at fault, the eager update says so.
                    logger.warning("The %s rule is not compiled: %s", rule.name, error)
                    _refused.add(rule)
        if _refused.isdisjoint(group.rules):
            updates[group] = partial(_run, traced, group, steps)
    return updates


def _state(group: ParamGroup) -> list[Tensor]:
    return [*group.moments.values(), *([] if group.ema is None else [group.ema])]


def _destinations(group: ParamGroup) -> list[Tensor]:
    return [] if group.offload else group.destinations


def _run(
    loops: dict[tuple[GroupKey, Rule, int], Loop],
    group: ParamGroup,
    counts: np.ndarray,
    grad: Tensor,
) -> None:
    state, destinations = [grad, *_state(group)], _destinations(group)
    for run in group.segments.runs(np.column_stack([group.rule_numbers, counts]), 1 << 30):
        loops[group.kind, group.rules[group.rule_numbers[run.leaf]], counts[run.leaf]](
            group.master[run.master],
            *(buffer[run.state] for buffer in state),
            *(destination[run.target] for destination in destinations),
        )
    if group.offload:
        group.store()


def _update(
    kind: GroupKey, rule: Rule, step: Step, factor: float, decay: float | None, *tensors: Tensor
) -> list[Tensor]:
    """Takes and returns the master, the gradient, the moments, the EMA and the destinations."""
    param, grad, *rest = tensors
    moments = {key: rest.pop(0) for key, _ in kind.moments}
    if step.count:
        param, moments = checked_update(rule, param, grad * factor, moments, step)
    ema = [] if decay is None else [rest.pop(0).lerp(param, 1 - decay)]
    return [param, grad, *(moments[key] for key, _ in kind.moments), *ema, *(param for _ in rest)]
