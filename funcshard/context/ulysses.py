"""Splitting a sequence, joining it, and attention over all of it.

For attention, an all-to-all trades each rank's part of the sequence, with all heads, for the whole
sequence with some of the heads (DeepSpeed-Ulysses). Each backward is the exact transpose of its
forward. So the ranks differentiate the sum of their equal losses, and the mean of their gradients
is that of one, for weights inside the split layers and outside them alike.
"""

from collections.abc import Callable, Sequence
from math import lcm
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from funcshard.context.group import ContextGroup


def lengths_of(length: int, parts: int) -> list[int]:
    """The first ranks get one more, if it does not divide."""
    return [length // parts + (index < length % parts) for index in range(parts)]


def split(group: ContextGroup, tensor: Tensor, dim: int) -> Tensor:
    """This rank's part, as a copy, so that the whole can be freed."""
    lengths = lengths_of(tensor.shape[dim], group.size)
    part = tensor.narrow(dim, sum(lengths[: group.index]), lengths[group.index])
    return part.clone(memory_format=torch.contiguous_format)


def gather(group: ContextGroup, part: Tensor, dim: int) -> Tensor:
    return _Gather.apply(group, part, dim, group.meet("joining a sequence", part.shape[dim]))


def _resized(tensor: Tensor, *sizes: tuple[int, int]) -> torch.Size:
    shape = list(tensor.shape)
    for dim, size in sizes:
        shape[dim] = size
    return torch.Size(shape)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: ContextGroup, part: Tensor, dim: int, lengths: list[int]
    ) -> Tensor:
        ctx.arguments = group, dim, lengths
        shapes = [[_resized(part, (dim, length))] for length in lengths]
        parts = [each for [each] in group.all_to_all([[part]] * group.size, shapes)]
        parts[group.index] = part  # The tracer of a loss follows it to the result.
        return torch.cat(parts, dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        group, dim, lengths = ctx.arguments
        pieces = [[piece] for piece in grad.split(lengths, dim)]
        received = group.all_to_all(pieces, [[pieces[group.index][0].shape]] * group.size)
        return None, sum(each for [each] in received), None, None


class _Axis(NamedTuple):
    dim: int
    sizes: Sequence[list[int]]
    """For each tensor, each rank's share."""


def _traded(group: ContextGroup, cut: _Axis, join: _Axis, tensors: Sequence[Tensor]) -> tuple:
    pieces = [
        tensor.split(sizes, cut.dim) for tensor, sizes in zip(tensors, cut.sizes, strict=True)
    ]
    mine = [each[group.index] for each in pieces]
    shapes = [
        [_resized(part, (join.dim, size)) for size in sizes]
        for part, sizes in zip(mine, join.sizes, strict=True)
    ]
    received = group.all_to_all([*zip(*pieces, strict=True)], [*zip(*shapes, strict=True)])
    return tuple(torch.cat(each, join.dim) for each in zip(*received, strict=True))


class _Trade(torch.autograd.Function):
    """Tensors that are split along one axis become split along another."""

    @staticmethod
    def forward(ctx: Any, group: ContextGroup, cut: _Axis, join: _Axis, *tensors: Tensor) -> tuple:
        ctx.arguments = group, join, cut
        return _traded(group, cut, join, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *_traded(*ctx.arguments, grads)  # type: ignore[call-arg]


def attention(
    group: ContextGroup, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """All four tensors have the shape (batch, this rank's tokens, heads, features).

    `attend` takes the first three with all tokens, in the order of the ranks.
    """
    check_heads(query.shape[2], group.size)
    if (repeats := lcm(key.shape[2], group.size) // key.shape[2]) > 1:  # Too few grouped keys.
        key, value = (each.repeat_interleave(repeats, 2) for each in (key, value))
    both = group.meet("attention", query.shape[1] << 31 | key.shape[1])
    queries, keys = [each >> 31 for each in both], [each % (1 << 31) for each in both]
    tensors = [each.to(value.dtype) for each in (query, key, value)]
    heads = [[each.shape[2] // group.size] * group.size for each in tensors]
    output = attend(
        *_Trade.apply(group, _Axis(2, heads), _Axis(1, [queries, keys, keys]), *tensors)
    )
    return _Trade.apply(group, _Axis(1, [queries]), _Axis(2, heads[:1]), output)[0]


def own_heads(group: ContextGroup, mask: Any) -> Any:
    """Of a mask that has one for each head."""
    has_heads = isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1
    return mask.chunk(group.size, 1)[group.index] if has_heads else mask


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(
            f"context_parallel={ranks} must divide the model's {heads} attention heads, since each "
            "rank attends with some of them."
        )
