"""Recomputing blocks in backward, for models that have no checkpointing switch of their own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from funcshard.functional.blocks import ModuleSelector, find_blocks, select_modules
from funcshard.functional.rewind import Rewind
from funcshard.functional.slots import patched_forward


def blocks_to_recompute(model: nn.Module, remat: bool | ModuleSelector) -> list[nn.Module]:
    if remat is False:
        return []
    blocks = find_blocks(model) if remat is True else select_modules("remat", remat, model)
    if not blocks:
        raise ValueError("remat found no block to recompute. Name some, as in remat=MyBlock.")
    if lists := [name for name, block in blocks.items() if isinstance(block, nn.ModuleList)]:
        raise ValueError(f"{lists[0]} is a list, which is never called. Use remat='{lists[0]}.*'.")
    return list(dict.fromkeys(blocks.values()))


def recomputing(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    return patched_forward(blocks, _checkpointed)


def _checkpointed(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # torch replays the random state of the GPUs that it finds among the positional arguments.
        weight = next(block.parameters(), None)
        gpu = torch.empty(0, device=getattr(weight, "device", None))
        arguments, count, keys = [*args, *kwargs.values()], len(args), list(kwargs)
        rewind = Rewind(block, arguments)
        result = checkpoint(
            lambda _, *flat: forward(*flat[:count], **dict(zip(keys, flat[count:], strict=True))),
            gpu,
            *arguments,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), rewind),
        )
        rewind.check_tensors()
        return result

    return run
