"""The protocol of an update rule, and giving different rules to different leaves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from torch import Tensor

from funcshard.module.select import Predicate, Selector, as_predicate, unmatched
from funcshard.optim.schedules import Schedule, value_at
from funcshard.runtime.messages import listing

LeafState = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    """What a rule is told about the update in hand."""

    lr: float
    count: int
    """How many times this leaf has been updated, this time included."""
    updates: int = 0
    """How many updates the state has had before this one, which is what a schedule takes."""
    _numbers: Mapping[str, float] = field(default_factory=dict, repr=False)
    """This step's values of the rule's `_varying` numbers."""


class FusedAdamW(NamedTuple):
    """The hyperparameters of a rule that `ops.update` computes by itself."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool
    coupled: bool = False
    """Whether the decay is added to the gradient, as in `torch.optim.Adam`."""


@dataclass(frozen=True, eq=False)
class Rule:
    """An optimizer as a pair of pure functions over one leaf.

    Args:
        init: `init(param)` returns the leaf's first state, as a dict of tensors.
        update: `update(param, grad, state, step)` returns `(new_param, new_state)`. `step.lr` is
            the learning rate, and `step.count` is 1 on the leaf's first update.
        lr: A number, or a function of the number of updates applied so far.
        elementwise: Promises that each element's result depends on that element alone. Both
            functions are then given flat slices, and need no communication. `fs.init` tests this.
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
    _settings: tuple = field(default=(), init=False, repr=False)
    """The fixed numbers of a built-in rule, which all ranks must agree on."""
    _varying: tuple[str, ...] = field(default=(), init=False, repr=False)
    """The numbers besides `lr` that change from step to step, and so travel with each `Step`."""
    _schedules: Mapping[str, Schedule] = field(default_factory=dict, init=False, repr=False)
    _eager: bool = field(default=False, init=False, repr=False)
    """Whether `update` reads Python state, so that it can be neither compiled nor captured."""

    def __post_init__(self) -> None:
        if not callable(self.lr):
            value_at("lr", self.lr, 0)


def annotated(rule: Rule, **private: object) -> Rule:
    """Set the fields that only funcshard's own rules have."""
    for name, value in private.items():
        object.__setattr__(rule, f"_{name}", value)
    return rule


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


@dataclass(frozen=True)
class Partition:
    groups: Sequence[tuple[Predicate, "Optimizer"]]
    selectors: tuple[Selector, ...] = ()
    """As the user wrote them."""


Optimizer = Rule | Partition


def partition(groups: Mapping[Selector, Optimizer]) -> Partition:
    """Give each trainable leaf the rule of the first selector that matches it.

    A group may be empty or wholly frozen. Write several globs as a tuple. `fs.init` warns of a
    glob that matches no parameter at all.

    >>> from funcshard.optim import adamw
    >>> optimizer = partition({("*.bias", "*norm*"): adamw(weight_decay=0), "*": adamw()})
    """
    if not isinstance(groups, Mapping):
        raise TypeError(f"partition takes a dict of selector: rule, not a {type(groups).__name__}.")
    if "*" in list(groups)[:-1]:
        raise ValueError("The first match wins, so no group after '*' has leaves. Put '*' last.")
    pairs = ((as_predicate(selector), checked(rule)) for selector, rule in groups.items())
    return Partition(tuple(pairs), tuple(groups))


def checked(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "An optimizer is a rule such as fs.optim.adamw(1e-4), or an fs.optim.partition of "
            "rules. fs.init also takes a torch.optim.Optimizer that is already built, or a list "
            "of them. "
            f"This is a {type(optimizer).__name__}."
        )
    return optimizer


def all_rules(optimizer: Optimizer) -> list[Rule]:
    """The rules in the order in which the user wrote them."""
    if isinstance(optimizer, Rule):
        return [optimizer]
    return [rule for _, inner in optimizer.groups for rule in all_rules(inner)]


def unmatched_globs(optimizer: Optimizer, names: list[str]) -> list[str]:
    """A message for each glob of a partition that matches none of `names`."""
    if isinstance(optimizer, Rule):
        return []
    own = [message for selector in optimizer.selectors for message in unmatched(selector, names)]
    return own + [m for _, inner in optimizer.groups for m in unmatched_globs(inner, names)]


def assign(
    optimizer: Optimizer, leaves: Mapping[str, Tensor], aliases: Mapping[str, Sequence[str]]
) -> dict[str, Rule]:
    """The rule of each leaf."""
    rules = {
        name: rule
        for name, leaf in leaves.items()
        if (rule := _find(optimizer, aliases[name], leaf))
    }
    if homeless := [name for name in leaves if name not in rules]:
        raise ValueError(
            f"These trainable leaves are in no group of the partition: {listing(homeless)}. "
            "Freeze them, end the partition with a '*' group, or give them to the torch optimizer."
        )
    return rules


def _find(optimizer: Optimizer, names: Sequence[str], leaf: Tensor) -> Rule | None:
    if isinstance(optimizer, Rule):
        return optimizer
    for matches, inner in optimizer.groups:
        if any(matches(name, leaf) for name in names):
            return _find(inner, names, leaf)
    return None
