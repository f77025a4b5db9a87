"""Recomputing blocks in backward, for models that have no checkpointing switch of their own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from funcshard.functional.blocks import ModuleSelector, find_blocks, select_modules
from funcshard.functional.slots import Slots, Tree


def blocks_to_recompute(model: nn.Module, remat: bool | ModuleSelector) -> list[nn.Module]:
    if remat is False:
        return []
    blocks = find_blocks(model) if remat is True else select_modules("remat", remat, model)
    if not blocks:
        raise ValueError("remat found no block to recompute. Name some, as in remat=MyBlock.")
    return list(dict.fromkeys(blocks.values()))


@contextmanager
def recomputing(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Checkpoint each block's `forward`, which may be one that the user has patched in."""
    patches = [vars(block).get("forward") for block in blocks]
    try:
        for block in blocks:
            vars(block)["forward"] = _checkpointed(block, block.forward)
        yield
    finally:
        for block, patch in zip(blocks, patches, strict=True):
            vars(block).pop("forward", None)
            if patch is not None:
                vars(block)["forward"] = patch


def _checkpointed(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(
            lambda *args: forward(*args, **kwargs),
            *args,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), _Rewind(block)),
        )

    return run


class _Rewind:
    """Recompute with the buffers that forward saw, and drop what the recomputation writes.

    Otherwise BatchNorm would count a batch twice, and spectral norm would get a wrong gradient.
    Double backward enters it more than once.
    """

    def __init__(self, block: nn.Module) -> None:
        self._slots = Slots(block) if any(True for _ in block.buffers()) else None
        self._before = _copies(self._slots.buffers()) if self._slots else {}

    def __enter__(self) -> None:
        if self._slots:
            self._after = self._slots.buffers()
            self._slots.put(_copies(self._before))

    def __exit__(self, *error: object) -> None:
        if self._slots:
            self._slots.put(self._after)


def _copies(buffers: Tree) -> Tree:
    return {name: buffer.clone() for name, buffer in buffers.items()}
