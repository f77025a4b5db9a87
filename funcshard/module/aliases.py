"""Aliases of a live parameter, such as those in a `state_dict`, after its `.data` is assigned.

In torch the parameter then leaves its memory, and its aliases keep the old values. Here that memory
is the state's, and the new values are about to be written to it. So the aliases have to leave.
"""

import gc
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage, nn

from funcshard.module.slots import span_of
from funcshard.module.tracked import move, storage_of


def on_own_storage(view: Tensor) -> Tensor:
    """The same memory, in a storage that only the result and its aliases use.

    Libraries take views of one storage for tied weights, and torch saves all of a view's storage.
    """
    start, (first, last) = view.storage_offset() * view.itemsize, span_of(view)
    with torch.inference_mode(False):
        storage = view.untyped_storage()[start : start + last - first]
        return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def move_off(storages: Iterable[UntypedStorage | None]) -> None:
    """Give each tensor on one of `storages` a copy of its own. `None` is one that was freed."""
    copies: dict = {storage: storage.clone() for storage in storages if storage is not None}
    # torch cannot list a storage's tensors. This search is made only if there are some.
    for each in gc.get_objects() if copies else ():
        if (
            type(each) in (Tensor, nn.Parameter)
            and (copy := copies.get(storage_of(each))) is not None
        ):
            geometry = each.storage_offset(), each.shape, each.stride()
            with torch.inference_mode(each.is_inference()):
                move(each, each.new_empty(0).set_(copy, *geometry))
