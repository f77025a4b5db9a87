"""With `compile=True`: an element-wise rule, the EMA and the stores to all ranks, as one loop."""

import logging
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import Tensor

from funcshard.functional.loops import Loops
from funcshard.optim.rule import Rule, Step, checked_update
from funcshard.training.pack import Kind, Pack

logger = logging.getLogger("funcshard")

_loops: WeakKeyDictionary[Rule, Loops] = WeakKeyDictionary()
_refused: WeakSet[Rule] = WeakSet()

Loop = Callable[..., object]


def prepare(
    counts: dict[Pack, np.ndarray], factor: float, lrs: dict[Rule, float], decay: float | None
) -> dict[Pack, Callable[[Tensor], None]]:
    """Each pack's update as a function of its gradient, except those that must run eagerly.

    This comes before the commit point, so it is safe to interrupt.
    """
    traced: dict[tuple[Kind, Rule, int], Loop] = {}
    updates: dict[Pack, Callable[[Tensor], None]] = {}
    for pack, steps in counts.items():
        has_kernel = pack.kind.rule is None and pack.master.is_cuda
        if has_kernel or not all(rule.elementwise for rule in pack.rules):
            continue
        for number, count in set(zip(pack.rule_numbers.tolist(), steps.tolist(), strict=True)):
            rule = pack.rules[number]
            if rule not in _refused and (pack.kind, rule, count) not in traced:
                update = partial(_update, pack.kind, rule, Step(lrs[rule], count), factor, decay)
                like = [pack.master, pack.master, *_state(pack), *_destinations(pack)]
                try:
                    known = _loops.setdefault(rule, Loops())
                    traced[pack.kind, rule, count] = known.trace(update, like)
                except Exception as error:  # If the rule is at fault, the eager update says so.
                    logger.warning("The %s rule is not compiled: %s", rule.name, error)
                    _refused.add(rule)
        if _refused.isdisjoint(pack.rules):
            updates[pack] = partial(_run, traced, pack, steps)
    return updates


def _state(pack: Pack) -> list[Tensor]:
    return [*pack.moments.values(), *([] if pack.ema is None else [pack.ema])]


def _destinations(pack: Pack) -> list[Tensor]:
    return [] if pack.offload else pack.destinations


def _run(
    loops: dict[tuple[Kind, Rule, int], Loop], pack: Pack, counts: np.ndarray, grad: Tensor
) -> None:
    state, destinations = [grad, *_state(pack)], _destinations(pack)
    for run in pack.segments.runs(np.column_stack([pack.rule_numbers, counts]), 1 << 30):
        loops[pack.kind, pack.rules[pack.rule_numbers[run.leaf]], counts[run.leaf]](
            pack.master[run.master],
            *(buffer[run.state] for buffer in state),
            *(destination[run.target] for destination in destinations),
        )
    if pack.offload:
        pack.store()


def _update(
    kind: Kind, rule: Rule, step: Step, factor: float, decay: float | None, *tensors: Tensor
) -> list[Tensor]:
    """Takes and returns the master, the gradient, the moments, the EMA and the destinations."""
    param, grad, *rest = tensors
    moments = {key: rest.pop(0) for key, _ in kind.moments}
    if step.count:
        param, moments = checked_update(rule, param, grad * factor, moments, step)
    ema = [] if decay is None else [rest.pop(0).lerp(param, 1 - decay)]
    return [param, grad, *(moments[key] for key, _ in kind.moments), *ema, *(param for _ in rest)]
