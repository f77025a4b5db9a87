"""Tensors whose memory is never touched, so that a model of any size runs on a laptop.

They are plain CPU tensors on zero pages, which the system hands out only when they are written. An
operator that reads one is skipped, and returns more of them. All else, such as the work on a mask,
runs for real, so the model takes its usual branches. Fake tensors would refuse those.
"""

import mmap
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from funcshard.memory.shapes import outputs_of
from funcshard.module.operators import pass_on, storages_in, tensors_in, written


class Hollow(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._like(torch.empty(shape, dtype=dtype, device="meta"))

    def _like(self, like: Tensor) -> Tensor:
        # calloc would clear memory that it has had before, which takes most of a dry run.
        size = like.untyped_storage().nbytes()
        zeros = np.frombuffer(mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY), np.uint8, size)
        self._storages.add(storage := torch.from_numpy(zeros).untyped_storage())
        blank = torch.empty(0, dtype=like.dtype, device="cpu")
        return blank.set_(storage, like.storage_offset(), like.shape, like.stride())

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if (handled := pass_on(op, types, args, kwargs := kwargs or {})) is not None:
            return handled[0]
        if op.namespace == "c10d":
            raise RuntimeError("A loss that calls torch.distributed cannot run without its ranks.")
        inputs = tensors_in((args, kwargs))
        is_hollow = any(s in self._storages or s.device.type == "meta" for s in storages_in(inputs))
        if not is_hollow or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        self._storages.update(storages_in(written(op, args, kwargs)))
        if (outputs := outputs_of(op, args, kwargs)) is None or outputs.are_views:
            self._storages.update(storages_in(result := op(*args, **kwargs)))
            return result

        def leaf(at: int, value: Any) -> Any:
            if at in outputs.arguments:
                return inputs[outputs.arguments[at]]
            return self._like(value) if isinstance(value, Tensor) else value

        return outputs.structure.unflatten(leaf(*each) for each in enumerate(outputs.leaves))
