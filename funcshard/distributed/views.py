"""A tensor whose rows are spread over the ranks, and the views of it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from funcshard.distributed.shard_group import ShardGroup
from funcshard.module.wrappers import ViewChain


@dataclass(eq=False)
class Base:
    """The memory that a tensor and its views share."""

    group: ShardGroup
    local: Tensor
    shape: torch.Size
    is_split: bool
    """Whether `local` is this rank's rows, and not the full tensor."""
    name: str
    """The leaf that it is or comes from. Ranks compare this before they exchange rows."""
    origin: int
    """The number of the call that made it, which tells two states' leaves of one name apart."""
    timeout: float
    on_write: Callable[[], None] | None = None
    """Set if the memory is a state's."""
    writes: int = 0

    def derive(self, local: Tensor, shape: torch.Size | None = None) -> "View":
        """A new tensor on the same ranks. It is split if it has a `shape` of its own."""
        local = local if shape is None else local.contiguous()
        split, shape = shape is not None, shape or local.shape
        return View.of(Base(self.group, local, shape, split, self.name, self.origin, self.timeout))

    @property
    def label(self) -> str:
        return f"{self.name} {tuple(self.shape)} {self.local.dtype} from call {self.origin}"

    def wrote(self) -> None:
        self.writes += 1
        if self.on_write:
            self.on_write()

    def gather(self, what: str) -> Tensor:
        """The full tensor, which is a copy if it is split."""
        if not self.is_split:
            return self.local
        with self.together(what):
            return self.group.gather_rows(self.local, self.shape)

    @contextmanager
    def together(self, what: str) -> Iterator[None]:
        """Announces the block's transfers, so that a rank that is alone in it gets an error."""
        call = f"{what} of the sharded {self.label}"
        try:
            with self.group.world.collective_call(call, self.timeout) as coordinator:  # noqa: SIM117
                with coordinator.lockstep():
                    yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"{call} needs the rows of all ranks, so every rank must run it. To use a tensor "
                f"on one rank alone, first call fs.gather on all. {error}"
            ) from error


@dataclass(frozen=True, eq=False)
class View:
    """A base, or a view of one. That may take rows from any rank, as `weight[:2]` does."""

    base: Base
    chain: ViewChain
    """From the full base, with the shape and strides that the view would have on one rank."""
    is_split: bool
    """Whether it is cut along dim 0 like any leaf, and each rank holds its own rows of it."""

    @staticmethod
    def of(base: Base) -> "View":
        local = base.local
        if base.is_split:
            like = local.new_empty(base.shape, device="meta")
        else:
            like = local.new_empty_strided(base.shape, local.stride(), device="meta")
        return View(base, ViewChain(like), base.is_split)

    @property
    def like(self) -> Tensor:
        return self.chain.like

    def then(self, step: Callable[[Tensor], Any]) -> Any:
        """The view, or the list of views, that `step` takes of this one."""
        return self.chain.then(step, self._with)

    def _with(self, chain: ViewChain) -> "View":
        if chain.geometry == self.chain.geometry:
            return replace(self)
        return View(self.base, chain, self._keeps_rows(chain))

    def _keeps_rows(self, chain: ViewChain) -> bool:
        """Whether each rank's rows of that view lie within its rows of the base."""
        base, ranks, like = self.base, self.base.group.size, chain.like
        if not (base.is_split and like.ndim and like.numel()):
            return False
        shape, strides, offset, *kind = chain.geometry
        last = offset + sum((n - 1) * gap for n, gap in zip(shape[1:], strides[1:], strict=True))
        width = math.ceil(base.shape[0] / ranks) * base.shape[1:].numel()
        aligned = last < strides[0] and math.ceil(shape[0] / ranks) * strides[0] == width
        return aligned and kind == [base.local.dtype, False, False]

    @property
    def needs_others(self) -> bool:
        """Whether it is neither split nor on every rank in full."""
        return self.base.is_split and not self.is_split

    def local(self) -> Tensor:
        """This rank's rows if it is split, and otherwise the full tensor."""
        if not self.is_split:
            return self.full("a read")
        local, like = self.base.local, self.like
        if not self.chain.steps:
            return local
        rows = self.base.group.rows(len(like))
        offset = local.storage_offset() + like.storage_offset()
        return local.as_strided((rows.stop - rows.start, *like.shape[1:]), like.stride(), offset)

    def full(self, what: str) -> Tensor:
        return self.chain.replay(self.base.gather(what))


def base_of(tensor: Tensor) -> Base | None:
    """The base of a `Sharded` tensor. This avoids the slow import of that class."""
    view = getattr(tensor, "_view", None)
    return view.base if isinstance(view, View) else None


def identity_of(tensor: Tensor) -> tuple:
    """What ranks compare before they put their rows of a `DTensor` together."""
    view = getattr(tensor, "_view", None)
    if not isinstance(view, View):
        return tensor.shape, tensor.dtype
    return view.base.label, *view.chain.geometry
