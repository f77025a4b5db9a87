"""A model's own names: those that it has without torch's wrappers, at whatever depth they are."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from funcshard.module.slots import buffer_dicts, is_persistent

# The child names of torch.compile and checkpoint_wrapper. DDP's `module` is too common to list.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
# What peft adds to the names of the model that it wraps.
_PEFT = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)


def _wrapped(module: nn.Module) -> str | None:
    """The name of the child that `module` only wraps, if it is a wrapper."""
    parallel = isinstance(module, DistributedDataParallel | nn.DataParallel)
    keys = [key for key, _ in module.named_children()]
    if len(keys) != 1 or not (parallel or keys[0] in _WRAPPED):
        return None
    return None if [*module.parameters(False), *module.buffers(False)] else keys[0]


def unwrap(module: nn.Module) -> nn.Module:
    while key := _wrapped(module):
        module = module.get_submodule(key)
    return module


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[None]:
    """Take the wrappers below `model` out for a while, so that hooks and libraries see none."""
    paths = (
        (*path.rpartition(".")[::2], module)
        for path, module in model.named_modules(remove_duplicate=False)
        if path and _wrapped(module)
    )
    wrappers = [(model.get_submodule(parent), key, module) for parent, key, module in paths]
    wrappers = [(parent, key, module) for parent, key, module in wrappers if not _wrapped(parent)]
    try:
        for parent, key, module in wrappers:
            setattr(parent, key, unwrap(module))
        yield
    finally:
        for parent, key, module in wrappers:
            setattr(parent, key, module)


def own_names(model: nn.Module) -> Callable[[str], str]:
    """Turns the name of a tensor or a module in `model` into its own name."""
    modules = model.named_modules(remove_duplicate=False)
    inside = {join(path, key) for path, module in modules if (key := _wrapped(module))}

    def own_name(name: str) -> str:
        parts = name.split(".")
        kept = (p for end, p in enumerate(parts, 1) if ".".join(parts[:end]) not in inside)
        return ".".join(kept)

    return own_name


def bare_name(own_name: str) -> str:
    """The name that a tensor had before peft wrapped the model."""
    return _PEFT.sub("", own_name)


def stored_names(stored: Collection[str], own: Collection[str]) -> Callable[[str], str]:
    """Like `own_names`, for `stored` names whose model is not at hand. `own` are the wanted names.

    A `module` is taken for DDP's unless the wanted names have one in that place.
    """
    own = set(own)
    parents = {a for name in own for a, b in pairwise(["", *name.split(".")]) if b == "module"}

    def plain(name: str) -> str:
        kept = [""]
        for part in name.split("."):
            if part not in _WRAPPED and (part != "module" or kept[-1] in parents):
                kept.append(part)
        return ".".join(kept[1:])

    def below_ddp(name: str) -> str:
        parts = [part for part in name.split(".") if part not in _WRAPPED]
        return plain(".".join(parts[parts[:1] == ["module"] :]))

    return max(plain, below_ddp, key=lambda rule: len(own.intersection(map(rule, stored))))


def unfilled_buffers(model: nn.Module) -> dict[str, bool]:
    """The buffers that are `None` until forward fills them, and whether each is persistent."""
    return {
        join(path, key): is_persistent(module, key)
        for path, module in model.named_modules()
        if vars(module).get("track_running_stats", True)  # Otherwise a norm never fills them.
        for buffers in buffer_dicts([module])
        for key, buffer in buffers.items()
        if buffer is None
    }


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
