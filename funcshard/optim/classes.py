"""Running the `step` of a `torch.optim` class as a pure rule, on one leaf or slice at a time.

Each update builds a stand-in for the user's optimizer, with one group and one parameter, and with
the leaf's state as the class keeps it. The user's optimizer never steps.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from funcshard.optim.rule import LeafState, Rule, Step, annotated
from funcshard.runtime.messages import listing
from funcshard.runtime.randomness import seeded

Group = dict[str, Any]

IMPLEMENTATION = ("foreach", "fused", "capturable")
"""The options of a group that choose among torch's implementations, and change no result."""


def stand_in(optimizer: torch.optim.Optimizer, groups: Sequence[Group]) -> Any:
    """A copy of `optimizer` with other groups, and without state."""
    other: Any = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name not in ("step", "state"):  # A scheduler's wrapper of `step` steps the original.
            vars(other)[name] = copy.copy(value) if isinstance(value, dict | list) else value
    other.state = defaultdict(dict)
    other.param_groups = [
        group | dict.fromkeys(group.keys() & IMPLEMENTATION, False) for group in groups
    ]
    if getattr(other, "is_paged", False):  # bitsandbytes would keep each paged tensor for good.
        other.is_paged = False
    return other


def for_training(group: Group, params: list[nn.Parameter], lr: float) -> Group:
    """A copy with other parameters. `lr` keeps its type, and transformers' Adafactor has none."""
    group = group | {"params": params} | dict.fromkeys(group.keys() & {"train_mode"}, True)
    group.pop("param_names", None)
    if (old := group.get("lr")) is not None:
        group["lr"] = torch.full_like(old, lr) if isinstance(old, Tensor) else lr
    return group


def refusal(optimizer: object, cause: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__} cannot be sharded, since {cause}. Use another optimizer, or "
        "write its update as an fs.optim.Rule."
    )


def _numbers_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if type(value) in (int, float)}


def flatten(state: Any) -> dict[str, Any]:
    """A leaf's state by path. A tensor subclass, such as torchao's, gives its inner tensors."""
    paths, values, _ = optree.tree_flatten_with_path(state)
    flat: dict[str, Any] = {}
    for path, value in zip(paths, values, strict=True):
        key = ".".join(map(str, path))
        if hasattr(value, "__tensor_flatten__"):
            flat |= {
                f"{key}.{name}": getattr(value, name) for name in value.__tensor_flatten__()[0]
            }
        elif isinstance(value, Tensor | int | float) and key != "step":
            flat[key] = value
    return flat


def as_tensors(flat: Mapping[str, Any]) -> LeafState:
    return {
        key: value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        for key, value in flat.items()
    }


def unflatten(template: Any, flat: LeafState, count: int) -> Any:
    """The state that the class kept after `count` updates, with the types of `template`."""

    def restore(path: tuple, like: Any) -> Any:
        key = ".".join(map(str, path))
        if key == "step":
            return torch.full_like(like, count, device="cpu") if torch.is_tensor(like) else count
        if hasattr(like, "__tensor_flatten__"):
            names, context = like.__tensor_flatten__()
            inner = {name: flat[f"{key}.{name}"] for name in names}
            return like.__tensor_unflatten__(inner, context, like.shape, like.stride())
        if isinstance(like, Tensor):
            return flat[key]
        if not isinstance(like, int | float):
            return like
        value = float(flat[key])
        return type(like)(value) if value.is_integer() else value

    return optree.tree_map_with_path(restore, template)


class _AnyValue(TorchFunctionMode):
    """Lets code that reads values run on meta tensors, where only its shapes matter."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kind = {"item": float, "__float__": float, "__int__": int, "__bool__": bool}
        if (convert := kind.get(getattr(function, "__name__", ""))) and args[0].is_meta:
            return convert(1)
        return function(*args, **kwargs or {})


class ClassRule:
    """The update of the leaves that have the same group, attributes and overrides.

    Args:
        group: Returns the group as it is now.
        attributes: Those of the parameters, which some classes read.
        overrides: The settings that bitsandbytes has for these parameters in particular.
        kept: The entries that the class keeps in its group. They come from the `Step`.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        group: Callable[[], Group],
        attributes: Mapping[str, Any],
        overrides: Mapping[str, Any],
        kept: Sequence[str],
        elementwise: bool,
    ) -> None:
        self._optimizer, self._group, self._kept = optimizer, group, kept
        self._attributes, self._overrides, self._elementwise = attributes, overrides, elementwise
        self._templates: dict[tuple[torch.Size, torch.dtype], Any] = {}

    def rule(self, lr: Callable[[int], float], name: str) -> Rule:
        rule = Rule(self._init, self._update, lr=lr, elementwise=self._elementwise, name=name)
        return annotated(rule, eager=True, varying=tuple(self._kept))

    def _stand_in(self, param: nn.Parameter, step: Step) -> Any:
        vars(param).update(self._attributes)
        group = for_training(self._group(), [param], step.lr) | dict(step._numbers)
        optimizer = stand_in(self._optimizer, [group])
        if hasattr(optimizer, "mng"):  # bitsandbytes finds overrides by a parameter's place.
            optimizer.mng = copy.copy(optimizer.mng)
            optimizer.mng.index2config = {(0, 0): self._overrides}
            optimizer.mng.pid2config, optimizer.initialized = {}, True
        return optimizer

    def _init(self, param: Tensor) -> LeafState:
        """Zeros. The class makes the real state at the leaf's first update."""
        template = as_tensors(flatten(self.template(param)))
        return {
            key: param.new_zeros(param.shape if self._elementwise else like.shape, dtype=like.dtype)
            for key, like in template.items()
        }

    def _update(
        self, param: Tensor, grad: Tensor, state: LeafState, step: Step
    ) -> tuple[Tensor, LeafState]:
        before = unflatten(self.template(param), state, step.count - 1) if step.count > 1 else {}
        param, after = self._step(param, grad, before, step)
        if not self._elementwise and float(after.get("step", step.count)) != step.count:
            raise refusal(self._optimizer, "its 'step' is not the number of a parameter's updates")
        return param, as_tensors(flatten(after))

    def _step(self, param: Tensor, grad: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        leaf = nn.Parameter(param)
        leaf.grad = grad
        optimizer = self._stand_in(leaf, step)
        if state:
            optimizer.state[leaf] = state
        before = _numbers_in(vars(optimizer) | optimizer.param_groups[0])
        optimizer.step()
        after = _numbers_in(vars(optimizer) | optimizer.param_groups[0])
        if self._kept or not (moved := [k for k in after if before.get(k) != after[k]]):
            return leaf.detach(), dict(optimizer.state[leaf])
        raise refusal(self._optimizer, f"it keeps {listing(moved)} across parameters")

    def template(self, param: Tensor) -> Any:
        """The state after one update, on the meta device."""
        key = torch.Size([2] if self._elementwise else param.shape), param.dtype
        if key not in self._templates:
            try:
                self._templates[key] = self._first_state(*key, "meta")
            except (RuntimeError, TypeError):  # The class has a kernel that needs real memory.
                state = self._first_state(*key, "cuda" if torch.cuda.is_available() else "cpu")
                self._templates[key] = optree.tree_map(_on_meta, state)
        return self._templates[key]

    def _first_state(self, shape: torch.Size, dtype: torch.dtype, device: str) -> Any:
        param = torch.ones(shape, dtype=dtype, device=device)
        with _AnyValue(), seeded(param.device), torch.compiler.set_stance("force_eager"):
            return self._step(param, param.clone(), {}, Step(1e-3, 1))[1]


def _on_meta(value: Any) -> Any:
    return value.to("meta") if isinstance(value, Tensor) else value
