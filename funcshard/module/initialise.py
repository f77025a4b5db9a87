"""First values for tensors that were built on the meta device.

A constructor's own initialisation is lost there, so this runs the methods that repeat it:
`reset_parameters`, transformers' `_init_weights`, peft's `reset_lora_parameters`, and for diffusers
the constructor itself. They run on full tensors on the CPU, a batch at a time, so the values are
the same at every world size. What they would not repeat is refused.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from funcshard.module import constructors
from funcshard.module.slots import Slots, Tree, as_parameters, writes_to
from funcshard.runtime.messages import listing
from funcshard.runtime.randomness import seeded

_BATCH_BYTES = 64 << 20
_REBUILD_BYTES = 1 << 30  # More, since each batch runs the whole constructor.
_UNTOUCHED = 0xAB  # Fills tensors whose dtype has no NaN.


class _NoReadingDecoys(TorchFunctionMode):
    """torch lets `real.add_(meta)` pass, and does nothing."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        on_meta = [arg.is_meta for arg in args if isinstance(arg, Tensor)]
        if re.search("[^_]_$|^__i", function.__name__) and any(on_meta) and not on_meta[0]:
            raise ValueError(
                f"An initialiser computes one of {listing(self._names)} from another module's or "
                "a loaded tensor, whose values it cannot see. Put it in `weights` too, or build "
                "the model on the CPU."
            )
        return function(*args, **(kwargs or {}))


def initialise(slots: Slots, names: Sequence[str], seed: int) -> Iterator[tuple[str, Tensor]]:
    """A value for each of `names`. Raises at the end if no method set some of them."""
    if not names:
        return
    _check_tied(slots, set(names))
    if packed := {slots.parts[name][0].name: None for name in names if name in slots.parts}:
        raise ValueError(
            f"These quantised weights are on the meta device: {listing(packed, 3)}. Load the model "
            "with its library, or give `weights` the files of a model that was saved quantised."
        )
    tensors, rest, lost = slots.parameters() | slots.buffers(), dict.fromkeys(names), []
    for number, (path, module) in enumerate(slots.named_modules.items()):
        if rest and constructors.can_rebuild(module):
            prefix = path and f"{path}."
            wanted = {n.removeprefix(prefix): tensors[n] for n in rest if n.startswith(prefix)}
            for key, value, count in _rebuilt(module, wanted, seed, number):
                del rest[prefix + key]
                lost += [prefix + key] * _has_more_writes(wanted[key], count)
                yield prefix + key, value
    # Initialisers also write to tensors that are not wanted. These take the writes.
    decoys = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}
    as_parameters({name: decoys[name] for name in slots.parameter_names})
    unset: list[str] = []
    for number, batch in enumerate(_batches(list(rest), tensors, _BATCH_BYTES)):
        blanks = {name: blank_like(tensors[name]) for name in batch}
        as_parameters({n: t for n, t in blanks.items() if isinstance(tensors[n], nn.Parameter)})
        before = {name: writes_to(blank) for name, blank in blanks.items()}
        with slots.borrowed(), torch.no_grad(), torch.device("cpu"):
            slots.put(decoys | blanks)
            with seeded(torch.device("cpu"), seed, number), _NoReadingDecoys(batch):
                for method in _methods(slots, batch):
                    method()
            values = {name: slots.read(name).detach() for name in batch}
        unset += [name for name in batch if is_blank(values[name])]
        writes = {name: writes_to(blank) - before[name] for name, blank in blanks.items()}
        lost += _set_by_other_code(slots, writes)
        yield from values.items()
    if unset:
        raise ValueError(
            f"These tensors are on the meta device, and nothing gives them a value: "
            f"{listing(unset)}. Load them with `weights=`, build them on the CPU, or set them in "
            "a `reset_parameters` method of their module."
        )
    if lost:
        raise ValueError(
            f"A constructor or other code seems to initialise {listing(lost)}, which has no effect "
            "on the meta device. Move that code into a `reset_parameters` method of the module "
            "that has it, load them with `weights=`, or build them on the CPU."
        )


def _rebuilt(module: nn.Module, wanted: Tree, *seed: int) -> Iterator[tuple[str, Tensor, int]]:
    """What the constructor gives each of `wanted` that it makes, and how often it writes to it."""

    def rebuild(real: set[int] | None, names: list[str], number: int) -> tuple[Tree, dict]:
        guard = _NoReadingDecoys(names)
        with torch.device("cpu"), seeded(torch.device("cpu"), *seed, number):
            return constructors.rebuild(module, real, guard)

    if not wanted:
        return
    is_small = sum(each.nbytes for each in module.parameters()) <= _REBUILD_BYTES
    first, numbers = rebuild(set(), list(wanted), 0)
    keys = [key for key, own in wanted.items() if key in first and first[key].shape == own.shape]
    for number, batch in enumerate(_batches(keys, wanted, _REBUILD_BYTES), start=1):
        twin = first
        if any(first[key].is_meta for key in batch):
            real = {numbers[key] for key in batch if key in numbers}
            twin, _ = rebuild(None if is_small else real, batch, number)
        if unset := [key for key in batch if twin[key].is_meta]:
            raise ValueError(f"{listing(unset)} cannot be made apart. Build the model on the CPU.")
        for key in batch:
            yield key, twin[key].detach().to(wanted[key].dtype), writes_to(twin[key])


def _has_more_writes(own: Tensor, writes: int) -> bool:
    """A meta tensor counts the writes to it, though they do nothing."""
    return own.is_meta and isinstance(own, nn.Parameter) and writes_to(own) > writes


def _set_by_other_code(slots: Slots, writes: dict[str, int]) -> Iterator[str]:
    """Of the parameters that the initialisers wrote to so many times, those that lost a value."""
    sets_weights: Callable[[type], bool] = cache(constructors.sets_weights)
    for name in filter(slots.parameter_set.__contains__, writes):
        parts = name.split(".")
        around = [type(slots.model.get_submodule(".".join(parts[:i]))) for i in range(len(parts))]
        if any(
            hasattr(kind, "initialize_weights") and hasattr(kind, "can_generate") for kind in around
        ):
            continue  # transformers' own loader goes by `_init_weights` alone.
        # A method that the user has written answers for everything below its module.
        unchecked = list(takewhile(_resets_as_its_library_does, around))
        is_adapter = any(hasattr(kind, "reset_lora_parameters") for kind in around)
        is_set = not is_adapter and any(map(sets_weights, unchecked))
        if is_set or _has_more_writes(slots.read(name), writes[name]):
            yield name


def _resets_as_its_library_does(kind: type) -> bool:
    methods = (getattr(kind, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return all(constructors.is_library(method) for method in methods if method)


def check_nothing_left(slots: Slots) -> None:
    """A tensor that is a plain attribute belongs to no state, so nothing would replace it."""
    left = [
        f"{path}.{key}".lstrip(".")
        for path, module in slots.model.named_modules()
        for key, value in vars(module).items()
        # Spectral norm, pruning and weight norm compute theirs before each call.
        if isinstance(value, Tensor)
        and value.is_meta
        and not any(hasattr(module, key + suffix) for suffix in ("_orig", "_v"))
    ]
    if left:
        raise ValueError(
            f"These attributes are tensors on the meta device, but neither parameters nor buffers: "
            f"{listing(left)}. Register them as buffers, or build them on a real device."
        )


def _check_tied(slots: Slots, blank: set[str]) -> None:
    """`model.to("meta")` and accelerate's `init_empty_weights` untie what transformers tied."""
    for path, module in slots.model.named_modules():
        pairs = vars(module).get("all_tied_weights_keys") or {}
        names = (f"{path}.{key}".lstrip(".") for key in pairs)
        if untied := [name for name in names if name in blank and len(slots.aliases[name]) == 1]:
            raise ValueError(
                f"The model's config ties {listing(untied)} to another weight, but they are "
                "apart on the meta device. Call model.tie_weights() before fs.init."
            )


def _batches(names: Sequence[str], tensors: Tree, limit: int) -> Iterator[list[str]]:
    """A module's own tensors stay together, since one may be computed from another."""
    by_module: dict[str, list[str]] = {}
    for name in names:
        by_module.setdefault(name.rpartition(".")[0], []).append(name)
    batch: list[str] = []
    size = 0
    for group in by_module.values():
        batch += group
        size += sum(tensors[name].nbytes for name in group)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def blank_like(like: Tensor) -> Tensor:
    blank = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    if blank.is_floating_point():
        return blank.fill_(torch.nan)
    blank.view(-1).view(torch.uint8).fill_(_UNTOUCHED)
    return blank


def is_blank(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_floating_point():
        return tensor.is_meta or bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.reshape(-1).view(torch.uint8) == _UNTOUCHED).all())


def _methods(slots: Slots, names: list[str]) -> Iterator[Callable[[], object]]:
    """The initialisers of the modules on the way to `names`, children before their parents."""
    paths = {
        ".".join(parts[:depth])
        for parts in (name.split(".") for name in names)
        for depth in range(len(parts))
    }
    methods: list[Callable[[], object]] = []
    last: list[Callable[[], object]] = []  # A parent's method may reach into its adapters.

    def visit(path: str, module: Any, pretrained: Any, peft_config: Any) -> None:
        pretrained = module if hasattr(type(module), "_init_weights") else pretrained
        peft_config = vars(module).get("peft_config", peft_config)
        is_adapter = hasattr(module, "adapter_layer_names") and hasattr(module, "base_layer")
        if is_adapter and not hasattr(module, "reset_lora_parameters"):
            return  # Its layers' own defaults would be wrong for an adapter, so leave them unset.
        for key, child in module.named_children():
            if (inner := f"{path}.{key}".lstrip(".")) in paths:
                visit(inner, child, pretrained, peft_config)
        for name in ("reset_parameters", "_reset_parameters"):
            if hasattr(type(module), name) and _takes(getattr(module, name)):
                methods.append(getattr(module, name))
        if pretrained is not None and _takes(pretrained._init_weights, module):
            methods.append(partial(pretrained._init_weights, module))
        for adapter, config in (peft_config or {}).items() if is_adapter else ():
            last.append(partial(module.reset_lora_parameters, adapter, config.init_lora_weights))

    visit("", slots.model, None, None)
    return iter(methods + last)


def _takes(method: Callable[..., object], *args: object) -> bool:
    try:
        inspect.signature(method).bind(*args)
    except TypeError:
        return False
    return True
