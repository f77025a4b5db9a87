"""Saying what funcshard's own tensors are for, so that a meter can tell them from activations."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, Protocol

import torch
from torch import Tensor

from funcshard.runtime.device import host_empty

Account = Literal["activations", "gradients", "shards", "gathered", "host"]
"""`"gradients"` are whole ones on their way into the `"shards"`."""


class Meter(Protocol):
    def booking(self, account: Account) -> AbstractContextManager[None]: ...
    def book(self, account: Account, tensor: Tensor) -> None: ...


meter: Meter | None = None
"""Set while a pass is measured."""


def empty(
    account: Account, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """On the account `"host"`, it is memory that `device` can copy from and to."""
    with meter.booking(account) if meter else nullcontext():
        if account == "host":
            return host_empty(tuple(shape), dtype, device)
        return torch.empty(shape, dtype=dtype, device=device)


def book(account: Account, tensor: Tensor) -> None:
    if meter:
        meter.book(account, tensor)
