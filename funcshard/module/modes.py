"""Training and eval mode, for modules whose `train()` does more than set a flag."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from funcshard.module.slots import Slots, patched_forward
from funcshard.module.watched import unwatched

_FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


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
            with with_fused_attention(fused_attention(modules)):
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


def fused_attention(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules of torch that have a fused path in eval mode."""
    forwards = [cls.forward for cls in _FUSED]
    return [m for m in modules if isinstance(m, _FUSED) and type(m).forward in forwards]


def with_fused_attention(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """They leave that path for a weight that is watched, and then pad their output differently."""

    def wrap(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if module.training else unwatched():
                return forward(*args, **kwargs)

        return run

    return patched_forward([module for module in modules if not module.training], wrap)
