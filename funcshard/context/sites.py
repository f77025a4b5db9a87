"""The places in a model where a sequence is split or joined, and using them in a call."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import optree
import torch
from torch import Tensor, nn

from funcshard.context.group import ContextGroup
from funcshard.module.slots import forward_hooks, patched_forward
from funcshard.runtime.randomness import RandomState, seeded

Arguments = tuple[tuple, dict[str, Any]]

_HARMLESS = ("funcshard", "torch", "transformers")
"""Their hooks prepare weights, or record results that are joined later."""


class Site(NamedTuple):
    """What is done to the arguments of a module's forward, and to its result."""

    module: nn.Module
    before: Callable[[tuple, dict[str, Any]], Arguments] = lambda *arguments: arguments
    after: Callable[[Any], Any] = lambda result: result


class Plan(Protocol):
    """How one model of a library is split. It holds nothing of any call."""

    blocks: list[nn.Module]
    """Those that work on a part of the sequence."""

    def applied(self, group: ContextGroup) -> AbstractContextManager[list[Site]]:
        """Attention works on parts in this block. Of the sites, the first are the outermost."""


@contextmanager
def splitting(plans: list[Plan], group: ContextGroup) -> Iterator[list[Site]]:
    """The models split their sequences in this block, and are as they were afterwards."""
    if not plans:
        yield []
        return
    first, *rest = plans
    with (
        first.applied(group) as sites,
        patched_forward(first.blocks, partial(_with_own_draws, group)),
        patched_forward([*dict.fromkeys(site.module for site in sites)], partial(_with, sites)),
        splitting(rest, group) as others,
    ):
        yield sites + others


def check_no_hooks(blocks: list[nn.Module]) -> None:
    """A hook that feeds the loss, or edits tokens by position, would take a part for the whole."""
    for module in (each for block in blocks for each in block.modules()):
        for hook in forward_hooks(module):
            function = getattr(hook, "func", hook)
            if (getattr(function, "__module__", None) or "").partition(".")[0] not in _HARMLESS:
                raise ValueError(
                    f"context_parallel cannot split a block whose {type(module).__name__} has the "
                    f"forward hook {getattr(function, '__name__', function)}, which would see only "
                    "a part of the sequence. Remove it. A decoder's hidden states come whole with "
                    "output_hidden_states=True."
                )


def _with(sites: list[Site], module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    own = [site for site in sites if site.module is module]

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _before(own, args, kwargs)
        return _after(own, forward(*args, **kwargs))

    return run


def _before(sites: list[Site], args: tuple, kwargs: dict[str, Any]) -> Arguments:
    for site in sites:
        args, kwargs = site.before(args, kwargs)
    return args, kwargs


def _after(sites: list[Site], result: Any) -> Any:
    for site in reversed(sites):
        result = site.after(result)
    return result


def catch_up(sites: list[Site], module: nn.Module, arguments: Arguments) -> Arguments:
    """For a forward pre-hook in which `splitting` began. torch has looked `forward` up already."""
    if not (own := [site for site in sites if site.module is module]):
        return arguments

    def after(module: nn.Module, args: tuple, result: Any) -> Any:
        handle.remove()
        return result if result is None else _after(own, result)

    arguments = _before(own, *arguments)
    handle = module.register_forward_hook(after, prepend=True, always_call=True)
    return arguments


def _with_own_draws(
    group: ContextGroup, block: nn.Module, forward: Callable[..., Any]
) -> Callable[..., Any]:
    """Dropout differs between the parts of a sequence, and leaves the shared generators alike."""
    generators = RandomState(group.device)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not block.training:
            return forward(*args, **kwargs)
        with seeded(group.device, zlib.crc32(generators.of_torch()), group.index):
            before = generators.of_torch()
            result = forward(*args, **kwargs)
            has_drawn = generators.of_torch() != before
        if has_drawn:  # So that the next block gets another seed.
            torch.rand((), device="cpu")
        return result

    return run


def tensors_in(arguments: Arguments) -> list[Tensor]:
    leaves: list[Any] = optree.tree_leaves(arguments)  # type: ignore[arg-type]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
