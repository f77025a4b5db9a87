"""The protocol of an update rule."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from torch import Tensor

from funcshard.optim.schedules import Schedule, value_at

LeafState = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    """What a rule is told about the update in hand."""

    lr: float
    count: int
    """How many times this leaf has been updated, this time included."""


class FusedAdamW(NamedTuple):
    """The hyperparameters of a rule that `ops.update` computes by itself."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool


@dataclass(frozen=True, eq=False)
class Rule:
    """An optimizer as a pair of pure functions over one leaf.

    Args:
        init: `init(param)` returns the leaf's first state, as a dict of tensors.
        update: `update(param, grad, state, step)` returns `(new_param, new_state)`. `step.lr` is
            the learning rate, and `step.count` is 1 on the leaf's first update.
        lr: A number, or a function of the number of updates applied so far.
        elementwise: Promises that each element's result depends on that element alone. Both
            functions are then given flat slices, and need no communication.
        name: The kind of rule.

    >>> sign_sgd = Rule(
    ...     init=lambda param: {},
    ...     update=lambda param, grad, state, step: (param - step.lr * grad.sign(), state),
    ...     lr=1e-3,
    ...     elementwise=True,
    ... )
    """

    init: Callable[[Tensor], LeafState]
    update: Callable[[Tensor, Tensor, LeafState, Step], tuple[Tensor, LeafState]]
    _: KW_ONLY
    lr: float | Schedule = 1e-3
    elementwise: bool = False
    name: str = "custom"
    # Not an argument, so `dataclasses.replace(adamw(), update=...)` leaves the fused path.
    _fused: FusedAdamW | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.lr):
            value_at("lr", self.lr, 0)


def checked_update(
    rule: Rule, param: Tensor, grad: Tensor, state: LeafState, step: Step
) -> tuple[Tensor, LeafState]:
    """Call `rule.update`, and check that it kept the names and shapes that it was given."""
    result = rule.update(param, grad, dict(state), step)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"`update` of the {rule.name} rule must return (new_param, new_state).")
    given, returned = _shapes(param, state), _shapes(*result)
    if given.keys() != returned.keys() or any(given[key] != returned[key] for key in given):
        raise ValueError(
            f"`update` of the {rule.name} rule must return tensors of the names and shapes that "
            f"it was given, {given}, but returned {returned}."
        )
    return result


def _shapes(param: object, state: LeafState) -> dict[str, object]:
    tensors = {"the leaf": param, **state}
    return {key: getattr(tensor, "shape", None) for key, tensor in tensors.items()}
