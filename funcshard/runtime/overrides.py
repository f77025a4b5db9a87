"""What every `__torch_function__` has to know of torch."""

import sys
import traceback
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def keywords_of(function: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """`F.l1_loss` leaves `weight` out of what it hands to an override, as of torch 2.16."""
    if function is not F.l1_loss or "weight" in (kwargs or ()):
        return kwargs or {}
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame for frame in frames if frame.f_code is F.l1_loss.__code__), None)
    return {**(kwargs or {}), "weight": caller and caller.f_locals["weight"]}


def l1_loss(*args: Any, weight: Tensor | None = None, **kwargs: Any) -> Tensor:
    """`F.l1_loss` for a graph, which torch traces under an override of its own."""
    if weight is None:
        return F.l1_loss(*args, **kwargs)
    reduction = kwargs.get("reduction", "mean")
    errors = F.l1_loss(*args, **kwargs | {"reduction": "none"}) * weight
    if reduction == "none":
        return errors
    return errors.sum() / weight.sum() if reduction == "mean" else errors.sum()
