"""Splitting a module into a pure function and its trainable, frozen and buffer trees."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from funcshard.module.lazy import Lazy
from funcshard.module.select import Selector, select
from funcshard.module.slots import Slots, Tree, alias
from funcshard.runtime.messages import listing
from funcshard.runtime.tracebacks import filtered

_NO_CHECKPOINTING = (
    "`apply` gives the module its own weights back when it returns, so activation checkpointing "
    "would recompute with those. Turn checkpointing off, or use fs.train_step or "
    "fs.value_and_grad, which support it."
)


def trainable_names(
    slots: Slots, leaves: Mapping[str, Tensor], selector: Selector | None
) -> list[str]:
    """The leaves to train, in the module's order. `None` follows `requires_grad`."""
    if selector is None:
        _refuse_quantised([name for name in slots.quantised if slots.read(name).requires_grad])
        return [name for name, leaf in leaves.items() if leaf.requires_grad]
    names = select(selector, leaves, slots.aliases)
    _refuse_quantised([slots.parts[name][0].name for name in names if name in slots.parts])
    integers = [
        f"{name} ({leaves[name].dtype})"
        for name in names
        if not (leaves[name].is_floating_point() or leaves[name].is_complex())
    ]
    if integers:
        raise ValueError(
            f"Integer leaves have no gradient, so these cannot train: {listing(integers)}. "
            "Narrow the selector to leave them frozen."
        )
    return names


def _refuse_quantised(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"Quantised weights have no gradient, so these cannot train: "
            f"{listing(dict.fromkeys(names), 3)}. Train an adapter, as in trainable='*lora_*', or "
            "leave these layers unquantised."
        )


def _plain(leaf: Tensor) -> Tensor:
    return alias(leaf) if not isinstance(leaf, Lazy) else leaf.detach().clone()


@filtered
def functionalize(
    model: nn.Module, *, trainable: Selector | None = None
) -> tuple[Callable[..., tuple[Any, Tree]], Tree, Tree, Tree]:
    """Return `(apply, trainable, frozen, buffers)`.

    `apply(trainable, frozen, buffers, *args, **kwargs)` returns `(output, new_buffers)` and
    changes none of its inputs. The trees share memory with the module, unless it is sharded.

    >>> apply, weights, frozen, buffers = functionalize(nn.Linear(2, 1), trainable="weight")
    >>> def loss(weights, x):
    ...     return apply(weights, frozen, buffers, x)[0].sum()
    >>> torch.func.grad(loss)(weights, torch.ones(2))
    {'weight': tensor([[1., 1.]])}
    """
    slots = Slots(model, whole=True)
    leaves = slots.parameters()
    chosen = {name: _plain(leaves[name]) for name in trainable_names(slots, leaves, trainable)}
    others = {name: _plain(leaf) for name, leaf in leaves.items() if name not in chosen}

    @filtered
    def apply(
        trainable: Tree, frozen: Tree, buffers: Tree, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tree]:
        tensors = {**frozen, **trainable, **{name: b.clone() for name, b in buffers.items()}}
        if odd := tensors.keys() ^ (slots.places.keys() - slots.sparse.keys()):
            raise ValueError(
                "The three trees must hold every parameter and buffer of the model, and nothing "
                f"else. Missing or unknown: {listing(sorted(odd))}."
            )
        with slots.borrowed(), torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTING):
            slots.put(tensors)
            return model(*args, **kwargs), slots.buffers()

    return apply, chosen, others, {name: alias(b) for name, b in slots.buffers().items()}
