"""With `compile=True`: an element-wise rule, the EMA and the stores to all ranks, as one loop."""

import logging
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import Tensor

from funcshard.functional.loops import Loops
from funcshard.optim.rule import Rule, Step, checked_update
from funcshard.training.pack import Pack

logger = logging.getLogger("funcshard")

_loops: WeakKeyDictionary[Rule, Loops] = WeakKeyDictionary()
_refused: WeakSet[Rule] = WeakSet()


def prepare(
    pack: Pack, counts: np.ndarray, factor: float, lrs: dict[Rule, float], decay: float | None
) -> Callable[[Tensor], None] | None:
    """Compile the pack's update, as a function of its gradient. `None` if it must run eagerly.

    This comes before the commit point, so it is safe to interrupt.
    """
    has_kernel = pack.kind.rule is None and pack.master.is_cuda
    if has_kernel or not all(rule.elementwise and rule not in _refused for rule in pack.rules):
        return None
    state = [*pack.moments.values(), *([] if pack.ema is None else [pack.ema])]
    destinations = [] if pack.offload else pack.destinations
    loops = {}
    for number, count in set(zip(pack.rule_numbers.tolist(), counts.tolist(), strict=True)):
        rule = pack.rules[number]
        update = partial(_update, pack, rule, Step(lrs[rule], count), factor, decay)
        try:
            known = _loops.setdefault(rule, Loops())
            like = [pack.master, pack.master, *state, *destinations]
            loops[number, count] = known.trace(update, like)
        except Exception as error:  # If the rule itself is at fault, the eager update says so.
            logger.warning("The %s rule is not compiled: %s", rule.name, error)
            _refused.add(rule)
            return None

    def run(grad: Tensor) -> None:
        settings = np.column_stack([pack.rule_numbers, counts])
        for leaf, at, master_at, target_at in pack.segments.runs(settings, 1 << 30):
            loops[pack.rule_numbers[leaf], counts[leaf]](
                pack.master[master_at],
                *(buffer[at] for buffer in (grad, *state)),
                *(destination[target_at] for destination in destinations),
            )
        if pack.offload:
            pack.store()

    return run


def _update(
    pack: Pack, rule: Rule, step: Step, factor: float, decay: float | None, *tensors: Tensor
) -> list[Tensor]:
    """Takes and returns the master, the gradient, the moments, the EMA and the destinations."""
    param, grad, *rest = tensors
    moments = {key: rest.pop(0) for key in pack.moments}
    if step.count:
        param, moments = checked_update(rule, param, grad * factor, moments, step)
    ema = [] if decay is None else [rest.pop(0).lerp(param, 1 - decay)]
    return [param, grad, *(moments[key] for key in pack.moments), *ema, *(param for _ in rest)]
