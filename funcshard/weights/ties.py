"""Weights that the model ties and a file stores apart, as flan-T5's does its head."""

from collections.abc import Mapping

import torch
from torch import nn

from funcshard.formats.writing import CHUNK, same_bits
from funcshard.module.slots import Slots
from funcshard.optim.torch_optimizer import torch_optimizers_in
from funcshard.weights.files import Stored
from funcshard.weights.names import bare_name, own_names
from funcshard.weights.pretrained import declared_ties


def untie(slots: Slots, found: Mapping[str, Mapping[str, Stored]], optimizer: object) -> bool:
    """Part them as `from_pretrained` does, if only a config ties them. Returns whether any were.

    A torch optimizer gets each new parameter beside the one that it was tied to.
    """
    twice = {name: entries for name, entries in found.items() if len(entries) > 1}
    if not twice:
        return False
    declared, own_name, apart = declared_ties(slots.model), own_names(slots.model), []
    for name, entries in twice.items():
        ties = {alias: declared.get(bare_name(own_name(alias))) for alias in entries}
        first, *others = sorted(entries, key=lambda alias: ties[alias] is not None)
        for alias in (each for each in others if not _are_equal(entries[first], entries[each])):
            if (tie := ties[alias]) is None or name not in slots.parameter_set:
                raise ValueError(
                    f"The model ties {alias} to {first}, but `weights` holds different values for "
                    "them. Build the model without that tie."
                )
            apart.append((name, alias, tie))

    for name, alias, (table, key) in apart:
        own, (path, _, attribute) = slots.read(name), alias.rpartition(".")
        new = nn.Parameter(
            torch.empty(own.shape, dtype=own.dtype, device=own.device), own.requires_grad
        )
        setattr(slots.model.get_submodule(path), attribute, new)
        del table[key]
        for each in torch_optimizers_in(optimizer):
            _add(each, slots.model, own, new, alias)
    return bool(apart)


def _add(
    optimizer: torch.optim.Optimizer, model: nn.Module, own: object, new: nn.Parameter, name: str
) -> None:
    """In the model's order, which is where an optimizer of the untied model would have it."""
    order = {id(parameter): number for number, parameter in enumerate(model.parameters())}
    for group in optimizer.param_groups:
        if any(each is own for each in group["params"]):
            at = sum(order.get(id(each), -1) < order[id(new)] for each in group["params"])
            group["params"].insert(at, new)
            group.get("param_names", []).insert(at, name)


def _are_equal(first: Stored, second: Stored) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    step = max(CHUNK // max(first.shape[1:].numel(), 1), 1)
    chunks: list = (
        [slice(at, at + step) for at in range(0, first.shape[0], step)] if first.shape else [...]
    )
    pairs = ((first.view(rows), second.view(rows)) for rows in chunks)
    return all(same_bits(one, other.to(one.dtype)) for one, other in pairs)
