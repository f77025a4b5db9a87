"""A decoder's logits, which are most of its activations: made only if the loss asks for them.

The model's own loss does not. For that, each rank takes its part of the tokens, a tile at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import optree
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from funcshard.context import ulysses
from funcshard.context.group import ContextGroup
from funcshard.module.tracked import unwatched

_TILE_BYTES = 1 << 28
"""The logits of more than this are not kept for backward, but made again."""
_LEAST_TOKENS = 256
_FACTS = {"shape", "dtype", "device", "ndim", "size", "dim", "is_cuda", "requires_grad", "layout"}
_FACTS |= {"is_floating_point", "numel", "is_nested"}


class _Blank(torch.autograd.Function):
    """A tensor of the logits' shape, without their memory."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        return (hidden[..., :1] * torch.nan).to(dtype).expand(*hidden.shape[:-1], width)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            "With context_parallel, logits are made when a torch function first needs them, and "
            "an autograd.Function is none. Give it `logits.clone()`."
        )


class Logits(Tensor):
    group: ContextGroup
    hidden: Tensor
    head: Callable[[Tensor], Tensor]
    made: Tensor | None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if name in _FACTS:
            with unwatched():
                return func(*args, **kwargs or {})
        if name == "float" and (logits := args[0]).made is None:  # As accelerate does to outputs.
            head = lambda hidden: logits.head(hidden).float()  # noqa: E731
            return _deferred(logits.group, head, logits.hidden, logits.shape[-1], torch.float32)
        arguments: Any = args, kwargs or {}
        arguments = optree.tree_map(_made, arguments)
        return func(*arguments[0], **arguments[1])


def _made(value: Any) -> Any:
    if not isinstance(value, Logits):
        return value
    if value.made is None:
        with torch.set_grad_enabled(value.requires_grad):
            value.made = value.head(value.hidden)
    return value.made


def _deferred(
    group: ContextGroup, head: Callable, hidden: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    logits = _Blank.apply(hidden, width, dtype)
    logits.__class__ = Logits
    vars(logits).update(group=group, hidden=hidden, head=head, made=None)
    return logits


def deferring(group: ContextGroup, module: nn.Module, forward: Callable) -> Callable:
    """For the forward of a model's head."""

    def run(hidden: Tensor) -> Tensor:
        kind, width = hidden.device.type, getattr(module, "out_features", None)
        if width is None or hidden.ndim != 3 or hidden.shape[1] < group.size:
            return forward(hidden)
        is_on, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)

        def head(hidden: Tensor) -> Tensor:
            with torch.autocast(kind, dtype, is_on):
                return forward(hidden)

        return _deferred(group, head, hidden, width, dtype if is_on else hidden.dtype)

    return run


def loss(
    stock: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """In place of `stock`, the next-token loss of transformers."""
    if not isinstance(logits, Logits) or logits.made is not None:
        options = vocab_size, num_items_in_batch, ignore_index, shift_labels
        return stock(logits, labels, *options, **kwargs)
    group, hidden = logits.group, logits.hidden
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels.to(hidden.device).reshape(hidden.shape[:2])

    def of_tile(hidden: Tensor, targets: Tensor) -> Tensor:
        scores = logits.head(hidden).float().flatten(0, 1)
        each = F.cross_entropy(
            scores, targets.flatten(), ignore_index=ignore_index, reduction="none"
        )
        return each.view(targets.shape)

    # All ranks take as many tiles, since each may have to gather the head's weight.
    count = _tiles(group, hidden, vocab_size)
    parts = (ulysses.split(group, each, 1).tensor_split(count, 1) for each in (hidden, targets))
    run = partial(checkpoint, of_tile, use_reentrant=False) if count > 1 else of_tile
    each = ulysses.gather(group, torch.cat(list(map(run, *parts)), 1), 1)
    # As a loss over one class, it is a mean over the tokens that count, and is weighed as one.
    classes = torch.where(targets == ignore_index, -1, 0).flatten()
    if num_items_in_batch is None:
        return F.nll_loss(-each.reshape(-1, 1), classes, ignore_index=-1)
    return each.sum() / torch.as_tensor(num_items_in_batch).to(each.device)


def _tiles(group: ContextGroup, hidden: Tensor, vocabulary: int) -> int:
    """If logits are many or memory is short, a tile's are about as many as a layer's inputs."""
    rows, length, width = hidden.shape
    tokens = length // group.size
    if not group.is_lean and 4 * rows * tokens * vocabulary <= _TILE_BYTES:
        return 1
    return max(min(vocabulary // width, rows * tokens // _LEAST_TOKENS, tokens), 1)
