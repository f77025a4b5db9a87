"""Training and eval mode, for modules whose `train()` does more than set a flag."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from funcshard.module.slots import Slots


@contextmanager
def evaluating(slots: Slots) -> Iterator[None]:
    """Eval mode without gradients. Each submodule gets its own mode back on exit.

    Bind the weights around this. A module may merge an adapter into them in `eval()`, or cache
    what it computes from them, and it undoes that only in `train()`.
    """
    modules = list(slots.model.modules())
    modes = [module.training for module in modules]
    with torch.no_grad():
        try:
            slots.model.eval()
            yield
        finally:
            try:
                if any(map(_overrides_train, modules)):
                    slots.model.train()
                    for module, mode in zip(modules, modes, strict=True):  # Parents come first.
                        if module.training != mode:
                            module.train(mode)
            finally:
                for module, mode in zip(modules, modes, strict=True):
                    if module.training != mode:
                        module.training = mode


def _overrides_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or "train" in vars(module)
