"""Mixed precision: which dtype each leaf computes in, and the fp16 loss scale."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList

from funcshard.module.select import Selector, select
from funcshard.module.slots import Slots, Tree
from funcshard.module.without_autocast import explained, parameters_without_autocast
from funcshard.runtime.messages import check_choice, check_count

_NAMES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_LAYERS = nn.Linear | _ConvNd | nn.Embedding | nn.EmbeddingBag | nn.MultiheadAttention
_KEPT = nn.LayerNorm | nn.RMSNorm | nn.RNNBase  # cuDNN wants an RNN's biases and matrices alike.
_RAW_WEIGHTS = ("_orig", "weight_g", "weight_v")
"""What the hooks of spectral norm, pruning and weight norm compute a weight from."""
_LARGE = 1 << 16


@dataclass(frozen=True)
class Precision:
    """How a state computes. Master weights, moments, EMA and gradient sums stay fp32 or wider.

    Args:
        compute: The dtype of autocast, and of trainable weights and their gradients in transit.
            `torch.float32` casts nothing: each leaf computes in the dtype that it came in.
        keep_fp32: Leaves to hold in fp32. These are never cast down, so they need no mention:
            vectors, scalars, the weights of `LayerNorm`, `RMSNorm` and recurrent layers,
            reparametrized weights (spectral norm, weight norm), layers that a module's method
            runs with autocast turned off, and leaves of under 65,536 elements that belong to no
            linear, convolution, embedding or attention layer.
        frozen: A dtype to store floating-point frozen leaves in, with the same exceptions.
        buffers: A dtype to store floating-point buffers in.
        loss_scale: The first loss scale. By default 65536 for fp16, and otherwise no scaling.
        growth_interval: The scale doubles after this many updates in a row, and halves on a skip.
    """

    compute: torch.dtype = torch.float32
    _: KW_ONLY
    keep_fp32: Selector = ()
    frozen: torch.dtype | None = None
    buffers: torch.dtype | None = None
    loss_scale: float | None = None
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        for option in ("compute", "frozen", "buffers"):
            dtype = getattr(self, option)
            if dtype not in _NAMES.values() and (dtype is not None or option == "compute"):
                raise ValueError(
                    f"Precision({option}={dtype!r}) is unknown. "
                    "Use torch.float32, torch.bfloat16 or torch.float16."
                )
        if self.loss_scale is not None and not 0 < self.loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive and finite, not {self.loss_scale!r}.")
        check_count("growth_interval", self.growth_interval)


def as_precision(precision: str | Precision) -> Precision:
    if isinstance(precision, Precision):
        return precision
    check_choice("precision", precision, _NAMES)
    return Precision(_NAMES[precision])


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    if precision.compute == torch.float32:
        return nullcontext()
    kind = torch.autocast if torch.compiler.is_compiling() else _Autocast
    return kind(device.type, precision.compute)


class _Autocast(torch.autocast):
    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if error is not None and (better := explained(error, self.fast_dtype)):
            raise better.with_traceback(trace) from None


class LeafSpec(NamedTuple):
    """A leaf's shape, and its dtype in each role."""

    shape: torch.Size
    master: torch.dtype
    compute: torch.dtype
    frozen: torch.dtype
    elements: int
    """How many parameters it stands for. Packed values count as their weight, and scales as 0."""
    shardable: bool


def leaf_specs(precision: Precision, slots: Slots, leaves: Tree) -> dict[str, LeafSpec]:
    kept = set(select(precision.keep_fp32, leaves, slots.aliases))
    mixed = precision.compute if precision.compute != torch.float32 else None
    delicate = _delicate(slots, leaves) if mixed or precision.frozen else set()

    def cast(name: str, wanted: torch.dtype | None) -> torch.dtype:
        leaf = leaves[name]
        # Packed values may be stored in a floating-point dtype, and scales must keep theirs.
        if not leaf.is_floating_point() or leaf.dtype.itemsize not in (2, 4) or name in slots.parts:
            return leaf.dtype
        if name in kept:
            return torch.float32
        if wanted is None or wanted == leaf.dtype:
            return leaf.dtype
        return torch.float32 if name in delicate else wanted

    specs = {
        name: LeafSpec(
            leaf.shape,
            master=torch.float64 if leaf.dtype == torch.float64 else torch.float32,
            compute=cast(name, mixed),
            frozen=cast(name, precision.frozen),
            elements=leaf.numel(),
            shardable=leaf.ndim > 0,
        )
        for name, leaf in leaves.items()
    }
    for name, (weight, suffix) in slots.parts.items():
        specs[name] = specs[name]._replace(
            elements=weight.shape.numel() if suffix == weight.suffixes[0] else 0,
            shardable=specs[name].shardable and suffix not in weight.tables,
        )
    return specs


def templates(specs: dict[str, LeafSpec]) -> Tree:
    """Each leaf's shape and dtype as a meta tensor, for selectors to look at."""
    return {name: torch.empty(s.shape, dtype=s.compute, device="meta") for name, s in specs.items()}


def _delicate(slots: Slots, leaves: Tree) -> set[str]:
    """The leaves that are never cast down.

    Autocast casts the weights of matrix products and convolutions, and leaves the rest in fp32.
    Many other operators refuse 16-bit weights beside fp32 inputs (`lerp`, `mv`, `layer_norm`) or
    altogether (`slogdet`). So a leaf is cast down only if a standard layer uses it as it is, or if
    it is so large that it must be the matrix of some other layer, and its memory matters.
    """
    found, modules = set(), dict(slots.model.named_modules(remove_duplicate=False))
    uncast = set(parameters_without_autocast(slots.model))
    for name, leaf in leaves.items():
        for alias in () if name in slots.parts else slots.aliases[name]:
            path, _, key = alias.rpartition(".")
            owner = modules[path]
            reparametrized = isinstance(owner, ParametrizationList) or key.endswith(_RAW_WEIGHTS)
            bare = not isinstance(owner, _LAYERS) and leaf.numel() < _LARGE
            if (
                leaf.ndim < 2
                or isinstance(owner, _KEPT)
                or reparametrized
                or bare
                or alias in uncast
            ):
                found.add(name)
    return found


def first_loss_scale(precision: Precision) -> float | None:
    """`None` if the loss is not scaled."""
    if precision.loss_scale is not None:
        return float(precision.loss_scale)
    return 65536.0 if precision.compute == torch.float16 else None
