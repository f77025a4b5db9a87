"""A `torch.optim.Optimizer` as a partition of rules, which read its groups at every step."""

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn

from funcshard.module.select import Predicate
from funcshard.optim import prodigy, rules
from funcshard.optim.classes import ClassRule, Group, flatten, for_training, refusal, stand_in
from funcshard.optim.rule import LeafState, Partition, Rule
from funcshard.runtime.messages import listing

GroupState = tuple[dict[str, Any], ...]
"""For each group, the entries that the class keeps there and changes as it steps."""

_FUSED = (torch.optim.Adam, torch.optim.AdamW)
_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adamax", "RAdam", "RMSprop", "Rprop")
)
_SCHEDULE_FREE = {f"schedulefree.{name}ScheduleFree" for name in ("AdamW", "RAdam", "SGD")}
_SCHEDULE_FREE_KEPT = ("k", "lr_max", "weight_sum", "scheduled_lr")
_FIXED = ("amsgrad", "maximize", "decoupled_weight_decay", "nesterov", "dampening")
"""The options of Adam and SGD that decide what their rules are."""


class TorchOptimizer:
    """The user's optimizer. Its groups are read at each step, and its own `step` is not called.

    Args:
        leaves: The module's own parameters.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, leaves: Mapping[str, Tensor]) -> None:
        kind, self.optimizer = type(optimizer), optimizer
        path = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        self.is_prodigy, self.has_modes = path == "prodigyopt.Prodigy", path in _SCHEDULE_FREE
        self.is_built_in = kind in (*_FUSED, torch.optim.SGD)
        self._check_class()
        self.params: list[dict[str, nn.Parameter]] = []
        """Those of each group, by name."""
        self.named: dict[str, nn.Parameter] = {}
        self.index_of: dict[Rule, int] = {}
        self._class_rules: dict[Rule, ClassRule] = {}
        self._rules: list[tuple[Predicate, Rule]] = []
        self.partition = Partition(self._rules)
        self._fixed: list[list[Any]] = []
        self._without_momentum: list[int] = []
        self.take_new_groups(leaves)

    def take_new_groups(self, leaves: Mapping[str, Tensor]) -> list[str]:
        """Add rules for what `add_param_group` has added, and return the names of those leaves."""
        if (known := len(self.params)) >= len(self.groups):
            return []
        if known and (self.is_prodigy or self.has_modes):
            raise refusal(
                self.optimizer, "it got a group after fs.init, and its groups share state"
            )
        self.params += (new := _named(self.groups[known:], leaves))
        self.named |= (named := {name: param for group in new for name, param in group.items()})
        if hasattr(self.optimizer, "check_overrides"):  # As bitsandbytes does at its first step.
            self.optimizer.check_overrides()
        for index in range(known, len(self.groups)):
            self._rules += [(partial(_is_in, names), rule) for names, rule in self._parts(index)]
            if type(self.optimizer) is torch.optim.SGD and not self.groups[index]["momentum"]:
                self._without_momentum.append(index)
        self._fixed += self._fixed_now()[known:]
        return list(named)

    @property
    def groups(self) -> list[Group]:
        """Read these anew each time, since `load_state_dict` replaces them."""
        return self.optimizer.param_groups

    def _parts(self, index: int) -> Iterable[tuple[set[str], Rule]]:
        """The rules of a group, each with its leaves."""
        alike: dict[str, tuple[set[str], Rule]] = {}
        for place, (name, param) in enumerate(self.params[index].items()):
            marks = self._marks(index, place, param)
            if repr(marks) not in alike:
                alike[repr(marks)] = set(), (rule := self._rule(index, *marks))
                self.index_of[rule] = index
            alike[repr(marks)][0].add(name)
        return alike.values()

    def _marks(self, index: int, place: int, param: Tensor) -> tuple[dict, dict]:
        """A parameter's attributes and bitsandbytes overrides, on which its update may depend."""
        if type(self.optimizer).__module__.startswith("torch.optim.") or self.is_prodigy:
            return {}, {}
        attributes = {k: v for k, v in vars(param).items() if isinstance(v, int | float | str)}
        if (manager := getattr(self.optimizer, "mng", None)) is None:
            return attributes, {}
        by_place = manager.index2config.get((index, place), {})
        return attributes, by_place | manager.pid2config.get(id(param), {})

    def _rule(self, index: int, attributes: dict, overrides: dict) -> Rule:
        kind, group = type(self.optimizer), self.groups[index]

        def now(key: str, *item: int) -> Callable[[int], float]:
            return partial(self._value, index, key, item)

        if kind in _FUSED:
            betas, coupled = (now("betas", 0), now("betas", 1)), not group["decoupled_weight_decay"]
            options = now("eps"), now("weight_decay"), group["amsgrad"], group["maximize"]
            return rules.adam(now("lr"), betas, *options, coupled=coupled)
        if kind is torch.optim.SGD:
            momentum = now("momentum") if group["momentum"] else 0
            numbers = momentum, group["dampening"], now("weight_decay")
            return rules.sgd(now("lr"), *numbers, group["nesterov"], maximize=group["maximize"])
        if self.is_prodigy:
            return prodigy.rule(lambda: self.groups, index, now("lr"))
        kept = _SCHEDULE_FREE_KEPT if self.has_modes else ()
        elementwise = self.has_modes or kind in _ELEMENTWISE
        arguments = lambda: self.groups[index], attributes, overrides, kept, elementwise
        class_rule = ClassRule(self.optimizer, *arguments)
        self._class_rules[rule := class_rule.rule(now("lr"), kind.__name__)] = class_rule
        return rule

    def template(self, rule: Rule, state: LeafState, param: Tensor) -> Any:
        """What the class itself would keep for `param`, whose `rule` keeps `state`."""
        if rule in self._class_rules:
            return self._class_rules[rule].template(param)
        if type(self.optimizer) is torch.optim.SGD:
            return state
        return {"step": 0 if self.is_prodigy else torch.zeros((), device="cpu"), **state}

    def strides(self) -> dict[str, dict[str, int]]:
        """Prodigy keeps `s` and `p0` flat, for every `slice_p`-th element of a leaf."""
        pairs = zip(self.params, self.groups, strict=True) if self.is_prodigy else ()
        return {n: {"s": g["slice_p"], "p0": g["slice_p"]} for names, g in pairs for n in names}

    def _value(self, index: int, key: str, item: tuple[int, ...], updates: int) -> float:
        value = self.groups[index].get(key)
        return 0.0 if value is None else value[item[0]] if item else value

    def _check_class(self) -> None:
        optimizer = self.optimizer
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise refusal(optimizer, "its step needs a closure")
        params = {id(p) for group in self.groups for p in group["params"]}
        for name, value in vars(optimizer).items():
            if name in ("param_groups", "state"):
                continue
            inside: Any = [value, list(value) if isinstance(value, dict | set) else []]
            held: list[Any] = optree.tree_leaves(inside)
            if any(isinstance(each, torch.optim.Optimizer) for each in held):
                raise refusal(optimizer, "it wraps another optimizer, which fs.init may take")
            if any((each if type(each) is int else id(each)) in params for each in held):
                raise refusal(optimizer, f"it keeps parameters outside its groups, in {name!r}")
        if any(group.get("differentiable") for group in self.groups):
            raise refusal(optimizer, "it has differentiable=True")
        if hasattr(optimizer, "eval") and not self.has_modes:
            raise refusal(optimizer, "its `eval` may change the weights")
        self._check_no_hooks()

    def _check_no_hooks(self) -> None:
        """Private: the dicts of step hooks, and the mark on a scheduler's wrapper of `step`."""
        own = vars(self.optimizer)
        replaced = "step" in own and not hasattr(own["step"], "_wrapped_by_lr_sched")
        hooks = own.get("_optimizer_step_pre_hooks") or own.get("_optimizer_step_post_hooks")
        if replaced or hooks:
            raise ValueError(
                f"This {type(self.optimizer).__name__} has step hooks or a replaced `step`, which "
                "funcshard would not run. Remove them, and call that code around the step."
            )

    def take_over(self, state: Any) -> None:
        """Call this once a storage has all that the optimizer held."""
        # Private: a scheduler warns unless the optimizer's own `step` has set this.
        vars(self.optimizer)["_opt_called"] = True
        self.optimizer.state = state

    def _fixed_now(self) -> list[list[Any]]:
        keys = self.fixed_options()
        return [[len(group["params"]), *map(group.get, keys)] for group in self.groups]

    def fixed_options(self) -> tuple[str, ...]:
        return _FIXED if self.is_built_in else ()

    def check_unchanged(self) -> None:
        self._check_no_hooks()
        if self._fixed_now()[: len(self._fixed)] != self._fixed:
            raise ValueError(
                f"The parameters of one of the optimizer's groups, or one of {listing(_FIXED)}, "
                "changed after fs.init. To train more parameters, use `add_param_group`."
            )
        if any(self.groups[index]["momentum"] for index in self._without_momentum):
            raise ValueError(
                "This SGD had no momentum at fs.init, so the state has no buffer for it. Give it "
                "one, or make the scheduler, before fs.init."
            )

    def settings(self) -> dict[str, Any]:
        """What the ranks must agree on, beyond the rules' schedules."""
        groups = [] if self.is_built_in else enumerate(self.groups)
        return {
            f"the {key} of group {index}": value
            for index, group in groups
            for key, value in flatten(options(group)).items()
            if isinstance(value, int | float)
        }

    def first_group_state(self) -> GroupState:
        keys = (*_SCHEDULE_FREE_KEPT, "train_mode") if self.has_modes else prodigy.KEPT
        groups = self.groups if self.has_modes or self.is_prodigy else []
        return tuple({key: group[key] for key in keys} for group in groups)

    def advance(
        self, state: GroupState, total: prodigy.Total
    ) -> tuple[dict[Rule, dict[str, float]], GroupState]:
        """Each rule's numbers for this update, and the group state after it."""
        groups = [group | kept for group, kept in zip(self.groups, state, strict=True)]
        if self.is_prodigy:
            numbers, kept = prodigy.advance(groups, total)
            return dict.fromkeys(self.index_of, numbers), (kept,) * len(groups)
        if not all(group["train_mode"] for group in groups):
            raise ValueError("A schedule-free optimizer steps in train mode. Call its `train()`.")
        # These numbers depend on no gradient, so a step without parameters gives the next ones.
        empty = stand_in(self.optimizer, [for_training(g, [], float(g["lr"])) for g in groups])
        empty.step()
        pairs = zip(empty.param_groups, state, strict=True)
        after = tuple({key: _plain(group[key]) for key in kept} for group, kept in pairs)
        numbers_of = [{key: kept[key] for key in _SCHEDULE_FREE_KEPT} for kept in state]
        return {rule: numbers_of[index] for rule, index in self.index_of.items()}, after

    def show(self, state: GroupState) -> None:
        """Copy `state` into the groups, where users log it from."""
        for group, kept in zip(self.groups, state, strict=False):
            group.update(kept)

    def mode_differs(self, state: GroupState) -> bool:
        return self.has_modes and state[0]["train_mode"] != self.groups[0]["train_mode"]


class TorchOptimizers(tuple[TorchOptimizer, ...]):
    """Those of one state: none if it has rules, and several if each has its own leaves."""

    @classmethod
    def of(cls, optimizer: object, leaves: Mapping[str, Tensor]) -> "TorchOptimizers":
        sources = cls(TorchOptimizer(each, leaves) for each in torch_optimizers_in(optimizer))
        names = Counter(name for source in sources for name in source.named)
        if shared := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"Several optimizers have {listing(shared, 3)}, but a leaf has one set of moments. "
                "Give each parameter to one of them."
            )
        for source in sources if len(sources) > 1 else ():
            if source.is_prodigy or source.has_modes:
                raise refusal(source.optimizer, "it is one of several, and counts all steps")
        return sources

    @property
    def partition(self) -> Partition:
        if len(self) == 1:
            return self[0].partition
        return Partition([(partial(_is_in, each.named), each.partition) for each in self])

    @property
    def groups(self) -> list[Group]:
        return [group for source in self for group in source.groups]

    def hold(self, name: str) -> bool:
        return any(name in source.named for source in self)

    def first_group_state(self) -> GroupState:
        return self[0].first_group_state() if self else ()

    def settings(self) -> dict[str, Any]:
        return {
            f"{subject} of optimizer {number}" if number else subject: value
            for number, source in enumerate(self)
            for subject, value in source.settings().items()
        }


def torch_optimizers_in(optimizer: object) -> list[torch.optim.Optimizer]:
    """Given what `fs.init` takes."""
    given: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    return given if all(isinstance(each, torch.optim.Optimizer) for each in given) else []


def options(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _is_in(names: Container[str], name: str, leaf: Tensor) -> bool:
    return name in names


def _named(groups: Sequence[Group], leaves: Mapping[str, Tensor]) -> list[dict[str, nn.Parameter]]:
    names = {id(leaf): name for name, leaf in leaves.items()}
    others = (p for group in groups for p in group["params"] if id(p) not in names)
    # accelerate's offloading leaves frozen parameters on `meta`, and those are in no state.
    if foreign := [p for p in others if p.requires_grad or not p.is_meta]:
        raise ValueError(
            f"The optimizer has {len(foreign)} parameters that are not the model's, of the shapes "
            f"{listing((tuple(p.shape) for p in foreign), 3)}. Build it from this very model, or "
            "put all that it trains into one module, such as an nn.ModuleDict."
        )
    return [{names[id(p)]: p for p in group["params"] if id(p) in names} for group in groups]
