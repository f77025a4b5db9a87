"""What modules keep through `get_extra_state` and `set_extra_state`, under torch's keys for it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from funcshard.weights.names import join

KEY = "_extra_state"


def is_key(name: str) -> bool:
    return name.rpartition(".")[2] == KEY


def holders(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose extra state can be both taken and put back."""
    return {
        join(path, KEY): module
        for path, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    }


def put(model: nn.Module, values: Mapping[str, Any]) -> None:
    for key, module in holders(model).items():
        if key in values:
            module.set_extra_state(values[key])
