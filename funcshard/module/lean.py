"""The last ways to fit a long sequence, once every block is recomputed.

What is left then is each block's input, which can wait on the host, and the activations of the one
block whose backward runs. Most of those are its feed-forward layer's, which can take a few tokens
at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from funcshard.module.slots import patched_forward
from funcshard.runtime import accounts

_TILES = 4
_MIXING = ("Conv1d", "Conv2d", "Conv3d", "Norm", "Router", "Gate", "Experts", "MLP")


def can_lean(blocks: Sequence[nn.Module], has_host: bool) -> bool:
    layers = (each for block in blocks for each in block.modules())
    return bool(blocks) and (has_host or any(map(_is_feed_forward, layers)))


@contextmanager
def leaning(blocks: Sequence[nn.Module], has_host: bool) -> Iterator[None]:
    """Call this once `blocks` are `recomputing`."""
    layers = [each for block in blocks for each in block.modules() if _is_feed_forward(each)]
    layers = [layer for layer in layers if not _drops_out(layer)]  # Tiles would draw other masks.
    with (
        patched_forward(blocks if has_host else [], _inputs_on_host),
        patched_forward(layers, _in_tiles),
    ):
        yield


def _inputs_on_host(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with saved_tensors_hooks(_to_host, _from_host):
            return forward(*args, **kwargs)

    return run


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device | None]:
    """Masks and positions stay, since all blocks have the same ones."""
    if type(tensor) is Tensor and tensor.requires_grad and tensor.ndim > 2:
        kept = accounts.empty("host", tensor.shape, tensor.dtype, tensor.device)
        return kept.copy_(tensor.detach(), non_blocking=True), tensor.device
    return tensor.detach(), None


def _from_host(saved: tuple[Tensor, torch.device | None]) -> Tensor:
    tensor, device = saved
    return tensor if device is None else tensor.to(device, non_blocking=True, copy=True)


def _is_feed_forward(module: nn.Module) -> bool:
    """One of transformers or diffusers that is known to treat each token by itself."""
    kind, inner = type(module), list(module.modules())[1:]
    if not kind.__module__.startswith(("transformers.", "diffusers.")):
        return False
    if not kind.__name__.endswith(("MLP", "FeedForward")):
        return False
    return not any(type(each).__name__.endswith(_MIXING) for each in inner)


def _drops_out(layer: nn.Module) -> bool:
    rates = [each.p for each in layer.modules() if isinstance(each, nn.Dropout)]
    rates += [rate for key, rate in vars(layer).items() if "dropout" in key]
    return layer.training and any(rates)


def _in_tiles(layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[1] < _TILES:
            return forward(*args, **kwargs)
        tiles = args[0].tensor_split(_TILES, 1)
        return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], 1)

    return run
