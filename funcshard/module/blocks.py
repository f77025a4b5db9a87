"""Finding a model's blocks, which are what is gathered or recomputed as one."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from funcshard.module.slots import Slots
from funcshard.runtime.messages import listing

ModuleSelector = str | type | Sequence[str | type] | Callable[[str, nn.Module], object]
"""A glob over module names, a class, a list of those, or `predicate(name, module)`."""


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that the model says not to split, or that repeat in a list."""
    declared = {
        name
        for module in model.modules()
        for name in getattr(module, "_no_split_modules", ()) or ()
    }

    def is_block(parent: nn.Module, module: nn.Module) -> bool:
        if type(module).__name__ in declared:
            return True
        repeats = isinstance(parent, nn.ModuleList | nn.Sequential) and len(parent) > 1
        has_lists = any(isinstance(inner, nn.ModuleList) for inner in module.modules())
        return repeats and not has_lists and any(True for _ in module.parameters())

    return dict(_outermost(model, "", lambda _, parent, module: is_block(parent, module)))


def select_modules(option: str, selector: ModuleSelector, model: nn.Module) -> dict[str, nn.Module]:
    """The outermost submodules that match."""
    if callable(selector) and not isinstance(selector, type | nn.Module):
        tests = [selector]
    else:
        items = selector if isinstance(selector, list | tuple | set) else [selector]
        tests = [_test(option, item, model) for item in items]
    return dict(_outermost(model, "", lambda name, _, m: any(test(name, m) for test in tests)))


def assign_units(
    slots: Slots, sizes: Mapping[str, int], chosen: ModuleSelector | None, limit: int
) -> dict[str, int]:
    """The number of each leaf's unit. A tied leaf belongs to the first module that has it.

    A unit is a chosen module, or else a block. Neighbours share a unit while it stays within
    `limit` elements, so that small ones do not cost a round each.
    """
    named = {} if chosen is None else select_modules("units", chosen, slots.model)
    blocks = find_blocks(slots.model)
    largest = max(limit, sum(sizes.values()) // 4)  # A larger block would defeat the sharding.
    # A quantised weight's parts are needed together, so they count as one leaf.
    weight_of = {name: slots.parts[name][0].name if name in slots.parts else name for name in sizes}
    leaf_sizes, sizes = sizes, Counter[str]()
    for name, size in leaf_sizes.items():
        sizes[weight_of[name]] += size
    groups: dict[str, list[str]] = {}
    for name in sizes:
        parts = name.split(".")
        paths = [".".join(parts[:depth]) for depth in range(1, len(parts))]
        owners = [path for path in paths if path in named] or [p for p in paths if p in blocks]
        groups.setdefault(owners[0] if owners else name, []).append(name)

    units: dict[str, int] = {}
    number, filled = -1, limit + 1
    for owner, names in groups.items():
        intact = owner in named or sum(sizes[name] for name in names) <= largest
        for part in [names] if intact else [[name] for name in names]:
            size = sum(sizes[name] for name in part) + (limit + 1 if owner in named else 0)
            if filled + size > limit:
                number, filled = number + 1, 0
            filled += size
            units |= dict.fromkeys(part, number)
    return {name: units[weight] for name, weight in weight_of.items()}


def _test(option: str, item: object, model: nn.Module) -> Callable[[str, nn.Module], object]:
    if not isinstance(item, str | type):
        raise TypeError(
            f"{option} takes a glob over module names, a module class, a list of those, or a "
            f"function of (name, module). This {type(item).__name__} is none of them."
        )

    def test(name: str, module: nn.Module) -> bool:
        return fnmatchcase(name, item) if isinstance(item, str) else isinstance(module, item)

    if not any(name and test(name, module) for name, module in model.named_modules()):
        examples = find_blocks(model) or dict(model.named_children())
        raise ValueError(f"{option}={item!r} matches no submodule. There are {listing(examples)}.")
    return test


def _outermost(
    parent: nn.Module, prefix: str, matches: Callable[[str, nn.Module, nn.Module], object]
) -> Iterator[tuple[str, nn.Module]]:
    for key, module in parent.named_children():
        if matches(prefix + key, parent, module):
            yield prefix + key, module
        else:
            yield from _outermost(module, f"{prefix}{key}.", matches)
