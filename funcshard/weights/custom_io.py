"""Finding a model's own code for `state_dict` and `load_state_dict`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

# These libraries' hooks only rename the keys of old files or wrappers.
_LIBRARIES = frozenset({"diffusers", "peft", "torch", "torchvision", "transformers"})
# Its layers only save and load their scales, which a state holds as leaves.
_QUANTISED_LAYERS = "bitsandbytes.nn.modules"


class Side(NamedTuple):
    methods: tuple[str, ...]
    hooks: tuple[str, ...]


SAVING = Side(("state_dict", "_save_to_state_dict"), ("_state_dict_pre_hooks", "_state_dict_hooks"))
LOADING = Side(
    ("load_state_dict", "_load_from_state_dict"),
    ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def custom_code(model: nn.Module, side: Side) -> list[str]:
    """The names of the methods and hooks that are the user's."""
    return list(dict.fromkeys(name for each in model.modules() for name in users_code(each, side)))


def users_code(module: nn.Module, side: Side) -> list[str]:
    """Like `custom_code`, of this module alone."""
    functions = map(_unwrapped, _functions(module, side))
    own = (f for f in functions if str(f.__module__).partition(".")[0] not in _LIBRARIES)
    return [f.__qualname__ for f in own if f.__module__ != _QUANTISED_LAYERS]


def has_load_hooks(module: nn.Module) -> bool:
    """Whoever they are from. torch's weight norm has one, for the names of its older form."""
    return bool(vars(module).get(LOADING.hooks[0]))


def _functions(module: nn.Module, side: Side) -> Iterator[Any]:
    for holder in map(vars, (module, *type(module).__mro__)):
        yield from (holder[name] for name in side.methods if name in holder)
    for name in side.hooks:
        yield from vars(module).get(name, {}).values()


def _unwrapped(function: Any) -> Any:
    """What has a name and a module: a function, or the class of a callable object."""
    while True:
        if isinstance(function, partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):  # torch wraps the pre-hooks of a load.
            function = function.__wrapped__
        else:
            named = hasattr(function, "__qualname__") and hasattr(function, "__module__")
            return function if named else type(function)
