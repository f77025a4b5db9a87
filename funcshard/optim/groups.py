"""Different rules for different leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from funcshard.functional.messages import listing
from funcshard.functional.select import Predicate, Selector, as_predicate
from funcshard.optim.rule import Rule


@dataclass(frozen=True)
class Partition:
    groups: tuple[tuple[Predicate, "Optimizer"], ...]


Optimizer = Rule | Partition


def partition(groups: Mapping[Selector, Optimizer]) -> Partition:
    """Give each trainable leaf the rule of the first selector that matches it.

    A group may be empty or wholly frozen. Write several globs as a tuple.

    >>> from funcshard.optim import adamw
    >>> optimizer = partition({("*.bias", "*norm*"): adamw(weight_decay=0), "*": adamw()})
    """
    if not isinstance(groups, Mapping):
        raise TypeError(f"partition takes a dict of selector: rule, not a {type(groups).__name__}.")
    if "*" in list(groups)[:-1]:
        raise ValueError("The first match wins, so no group after '*' has leaves. Put '*' last.")
    return Partition(
        tuple((as_predicate(selector), checked(rule)) for selector, rule in groups.items())
    )


def checked(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "An optimizer is a rule such as fs.optim.adamw(1e-4), or an fs.optim.partition of "
            f"rules. This is a {type(optimizer).__name__}."
        )
    return optimizer


def all_rules(optimizer: Optimizer) -> list[Rule]:
    """The rules in the order in which the user wrote them."""
    if isinstance(optimizer, Rule):
        return [optimizer]
    return [rule for _, inner in optimizer.groups for rule in all_rules(inner)]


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
            "Freeze them, or end the partition with a '*' group."
        )
    return rules


def _find(optimizer: Optimizer, names: Sequence[str], leaf: Tensor) -> Rule | None:
    if isinstance(optimizer, Rule):
        return optimizer
    for matches, inner in optimizer.groups:
        if any(matches(name, leaf) for name in names):
            return _find(inner, names, leaf)
    return None
