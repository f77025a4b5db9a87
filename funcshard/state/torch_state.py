"""What passes between a `torch.optim.Optimizer` and a storage, apart from the update."""

import logging
from collections.abc import Collection
from weakref import WeakSet

import torch
from torch import Tensor

from funcshard.distributed.world import rank
from funcshard.module.select import Selector
from funcshard.module.slots import Slots
from funcshard.optim.classes import as_tensors, flatten
from funcshard.optim.rule import Optimizer
from funcshard.optim.torch_optimizer import TorchOptimizer
from funcshard.runtime.messages import listing
from funcshard.state.storage import Storage

logger = logging.getLogger("funcshard")

_imported: WeakSet[torch.optim.Optimizer] = WeakSet()


def as_rules(
    optimizer: Optimizer | torch.optim.Optimizer, slots: Slots
) -> tuple[Optimizer, TorchOptimizer | None]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return optimizer, None
    source = TorchOptimizer(optimizer, slots.parameters())
    return source.partition, source


def held_by(
    source: TorchOptimizer | None, names: list[str], selector: Selector | None
) -> list[str]:
    """As in plain PyTorch, a parameter that the optimizer does not have stays as it is."""
    if source is None:
        return names
    held = {name for group in source.params for name in group}
    if selector is not None and (absent := [name for name in names if name not in held]):
        raise ValueError(
            f"These leaves cannot train, since the optimizer does not have them: {listing(absent)}."
        )
    return [name for name in names if name in held]


def import_state(storage: Storage, source: TorchOptimizer) -> None:
    """Go on from what the optimizer holds, if it has stepped or was loaded before `fs.init`."""
    params = {name: param for group in source.params for name, param in group.items()}
    counts = storage.resolve().counts
    for name, group in storage.group_of.items():
        state = source.optimizer.state.get(params[name], {})
        given = as_tensors(flatten(state))
        count = int(state.get("step", 1)) if any(v is not None for v in state.values()) else 0
        if not count and (not given or type(source.optimizer) is torch.optim.Adagrad):
            continue  # Adagrad's constructor makes what its first step would.
        _check_keys(name, given or state, [*group.moments, *group.extras[name]])
        leaf = group.layout.leaves[name]
        for key, buffer in group.moments.items():
            rows = _shaped(name, key, given[key], leaf.shape)[group.layout.rows(leaf)]
            group.shard(name, buffer).copy_(rows)
        for key, tensor in group.extras[name].items():
            tensor.copy_(_shaped(name, key, given[key], tensor.shape))
        counts[storage.number_of[name]] = count
    storage.coordinator.agree(
        counts.tolist(), "The ranks' optimizers hold different states. Load the same on all."
    )
    if source.optimizer in _imported and not counts.any() and rank() == 0:
        logger.warning("An earlier fs.init took this optimizer's state, so this one starts afresh.")
    if counts.any():
        _imported.add(source.optimizer)
    source.take_over()


def _check_keys(name: str, given: Collection[str], wanted: Collection[str]) -> None:
    if set(given) != set(wanted):
        raise ValueError(
            f"For {name}, the optimizer holds {listing(given)}, where its step makes "
            f"{listing(wanted) or 'nothing'}. funcshard cannot take that over. Give it a new one."
        )


def _shaped(name: str, key: str, value: Tensor, shape: torch.Size) -> Tensor:
    """Prodigy keeps some state flat, and a leaf of zeros as one number."""
    if value.ndim and value.numel() != shape.numel():
        raise ValueError(
            f"The optimizer's {key!r} of {name} has the shape {tuple(value.shape)}, where "
            f"funcshard keeps {tuple(shape)}. Give fs.init a new optimizer."
        )
    return value.detach().reshape(shape) if value.ndim else value.detach().expand(shape)
