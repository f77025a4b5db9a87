"""An accelerator's loaders and metrics, where groups of ranks share a batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import recursively_apply
from torch import Tensor

from funcshard.context.group import share_draws
from funcshard.distributed.world import connect


def once_a_group(gathered: Any, ranks: int, size: int) -> Any:
    """The rows of each group's first rank. Those of a last batch that was cut short all stay."""

    def firsts(rows: Tensor) -> Tensor:
        if len(rows) % ranks:
            return rows
        return rows.unflatten(0, (ranks // size, size, -1))[:, 0].flatten(0, 1)

    return recursively_apply(firsts, gathered)


class AsGroups:
    """What an accelerator's own methods see of it, if each group is to count as one process."""

    dispatch_batches = False

    def __init__(self, accelerator: Accelerator, size: int) -> None:
        if accelerator.num_processes % size or accelerator.dispatch_batches:
            raise ValueError(
                f"context_parallel={size} must divide the number of ranks, "
                f"{accelerator.num_processes}, and does not go with dispatch_batches=True."
            )
        self._accelerator, self._size = accelerator, size
        self.num_processes = accelerator.num_processes // size
        self.process_index = accelerator.process_index // size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, tensor: Any) -> Any:
        accelerator = self._accelerator
        return once_a_group(accelerator.gather(tensor), accelerator.num_processes, self._size)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Each example once."""
        try:
            recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        is_first = self._accelerator.process_index % self._size == 0
        mine = input_data if is_first or not use_gather_object else []
        return Accelerator.gather_for_metrics(self, mine, use_gather_object)

    def share_draws(self) -> None:
        """All ranks call this together."""
        with connect().collective_call("sharing a group's generators") as coordinator:
            share_draws(coordinator, self._accelerator.process_index, self._size, self.device)


class GroupLoader:
    """A loader whose ranks have the same generators before each batch, which may draw from them."""

    def __init__(self, loader: torch.utils.data.DataLoader, before: Callable[[], None]) -> None:
        vars(self).update(loader=loader, before=before)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.loader.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.before()
        for batch in self.loader:
            yield batch
            self.before()

    def skipping(self, count: int) -> "GroupLoader":
        return GroupLoader(skip_first_batches(self.loader, count), self.before)
