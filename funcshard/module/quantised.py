"""Quantised weights, taken apart into plain tensors and put together again.

The packed values and each tensor of scales are the weight's *parts*. Each is a frozen leaf like any
other, so sharding and checkpoints know nothing of quantisation. A bound weight is assembled from
the state's parts, and the library's own kernels run on it.

This is the only code that knows the attributes of bitsandbytes' classes, and the protocol of
`__tensor_flatten__` that torchao's follow. It imports neither library.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from funcshard.module.tracked import own_class, tags_of

Parts = dict[str, Tensor]
"""By what follows the weight's name in the name of the leaf."""

_REPACKS = "support_avx512bf16_for_cpu"
LAYER_ATTRIBUTES = ("quant_state", "state", _REPACKS)
"""All that `tell_layers` may set."""


class Quantised:
    """How to put one weight together. It holds no values, so the module's copy can be freed."""

    tables: frozenset[str] = frozenset()
    """The parts whose size does not grow with the weight. They are not worth sharding."""
    suffixes: list[str]
    """Of the parts. The packed values come first."""

    def __init__(self, name: str, weight: Any, layers: Sequence[nn.Module]) -> None:
        self.name, self.layers, self.shape, self.cls = (
            name,
            layers,
            weight.shape,
            own_class(type(weight)),
        )

    def take_apart(self, weight: Any) -> Parts:
        """Aliases of the parts of the module's own `weight`."""
        raise NotImplementedError

    def assemble(self, parts: Parts) -> Tensor:
        raise NotImplementedError

    def tell_layers(self, weight: Any, packed: Tensor, bound: bool = False) -> None:
        """Set what the layers keep of the assembled `weight` in attributes of their own."""

    def stored_name(self, name: str, suffix: str) -> str:
        """What transformers calls a part of the weight `name` in a file."""
        return name + suffix


class Subclass(Quantised):
    """A tensor subclass that wraps its parts, as all of torchao's do."""

    def __init__(self, name: str, weight: Any, layers: Sequence[nn.Module]) -> None:
        super().__init__(name, weight, layers)
        self._strides = weight.stride()
        self._keys, self._context = weight.__tensor_flatten__()
        inner = ((key, getattr(weight, key)) for key in self._keys)
        self._nested = {key: Subclass(name, t, ()) for key, t in inner if _is_wrapper(t)}
        parts = self.take_apart(weight)
        self.suffixes = sorted(parts, key=lambda suffix: -parts[suffix].numel())

    def take_apart(self, weight: Any) -> Parts:
        parts: Parts = {}
        for key in self._keys:
            tensor, nested = getattr(weight, key), self._nested.get(key)
            inner = nested.take_apart(tensor) if nested else {"": tensor.detach()}
            parts |= {f".{key}{suffix}": part for suffix, part in inner.items()}
        return parts

    def assemble(self, parts: Parts) -> Tensor:
        inner = {key: parts[f".{key}"] for key in self._keys if key not in self._nested}
        for key, nested in self._nested.items():
            inner[key] = nested.assemble({s: parts[f".{key}{s}"] for s in nested.suffixes})
        weight = self.cls.__tensor_unflatten__(inner, self._context, self.shape, self._strides)
        # NF4Tensor takes its device from the context, which is where the module's own weight was.
        device = inner[self._keys[0]].device
        return weight if weight.device == device else weight.to(device)

    def stored_name(self, name: str, suffix: str) -> str:
        path, dot, key = name.rpartition(".")
        return f"{path}{dot}_{key}_{suffix[1:]}"


class _Bitsandbytes(Quantised):
    """A parameter of packed values, with the other parts in its attributes."""

    _HOLDERS: ClassVar[tuple[str, ...]]

    def __init__(self, name: str, weight: Any, layers: Sequence[nn.Module]) -> None:
        super().__init__(name, weight, layers)
        self._attributes = tags_of(weight) | dict.fromkeys(self._HOLDERS)
        if not weight.is_meta and not self._is_packed(weight):
            raise ValueError(
                f"{name} is not quantised yet, since bitsandbytes does that when a layer is moved. "
                "Call model.to(device) before fs.init. 'cpu' will do."
            )

    def _is_packed(self, weight: Any) -> bool:
        raise NotImplementedError


class FourBit(_Bitsandbytes):
    """bitsandbytes' `Params4bit`."""

    _HOLDERS = ("quant_state",)

    def __init__(self, name: str, weight: Any, layers: Sequence[nn.Module]) -> None:
        super().__init__(name, weight, layers)
        self._attributes["bnb_quantized"] = True
        state = self._state(weight)
        if getattr(state, "packing_format_for_cpu", False):
            raise ValueError(
                f"bitsandbytes has repacked {name} for inference on this CPU, so no gradient would "
                "pass through it. It does that at the first forward in eval mode. Load the model "
                "again, and run it only after fs.init, as in `with fs.bind(state) as model`."
            )
        # The kernels go by the type's name. With it in a leaf's, no checkpoint can mix the two up.
        self._code = f".{state.quant_type}_map"
        self.tables = frozenset({self._code, ".nested_quant_map", ".nested_offset"})
        self.suffixes = list(self.take_apart(weight))
        self.settings = self._with_parts(state, dict.fromkeys(self.suffixes))
        """A `QuantState` without its tensors."""
        self.shape = torch.Size(state.shape)

    def _is_packed(self, weight: Any) -> bool:
        return weight.quant_state is not None

    def _state(self, weight: Any) -> Any:
        """A layer that was built on the meta device gets the one that quantising would give it."""
        if self._is_packed(weight):
            return weight.quant_state
        keys = "blocksize", "compress_statistics", "quant_type", "quant_storage"
        dtype = weight.dtype if weight.is_floating_point() else None
        with torch.device("cpu"):
            block = torch.ones(1, weight.blocksize, dtype=dtype)
            state = (
                self.cls(block, **{key: vars(weight)[key] for key in keys}).to("cpu").quant_state
            )
        state.shape = weight.shape
        state.to("meta")
        blocks = -(-weight.numel() // state.blocksize)
        state.absmax = state.absmax.new_empty(blocks)
        if state.nested:
            state.state2.absmax = state.state2.absmax.new_empty(
                -(-blocks // state.state2.blocksize)
            )
        return state

    def take_apart(self, weight: Any) -> Parts:
        state, packed = self._state(weight), weight.data
        if not self._is_packed(weight):
            rows = (weight.numel() + 1) // (2 * weight.quant_storage.itemsize)
            packed = packed.new_empty((rows, 1), dtype=weight.quant_storage)
        parts = {"": packed, ".absmax": state.absmax, self._code: state.code}
        if state.nested:
            parts[".nested_absmax"] = state.state2.absmax
            parts |= {".nested_quant_map": state.state2.code, ".nested_offset": state.offset}
        return {suffix: part.detach() for suffix, part in parts.items()}

    def assemble(self, parts: Parts) -> Tensor:
        state = self._with_parts(self.settings, parts)
        vars(parts[""]).update(self._attributes, quant_state=state)
        return parts[""]

    def _with_parts(self, state: Any, parts: Mapping[str, Tensor | None]) -> Any:
        state = _changed(state, absmax=parts[".absmax"], code=parts[self._code])
        if state.nested:
            state.offset = parts[".nested_offset"]
            absmax, code = parts[".nested_absmax"], parts[".nested_quant_map"]
            state.state2 = _changed(state.state2, absmax=absmax, code=code)
        return state

    def tell_layers(self, weight: Any, packed: Tensor, bound: bool = False) -> None:
        for attributes in map(vars, self.layers):
            if "quant_state" in attributes:
                attributes["quant_state"] = weight.quant_state
            # With this, eval mode repacks the weight for good, into a form that has no backward.
            if bound and _REPACKS in attributes:
                attributes[_REPACKS] = None  # A changed boolean would pass for a merged adapter.

    def stored_name(self, name: str, suffix: str) -> str:
        return name + (".quant_map" if suffix == self._code else suffix)


class Int8(_Bitsandbytes):
    """bitsandbytes' `Int8Params`. A layer's first forward moves the parts into its `state`."""

    _HOLDERS = ("CB", "SCB")

    def __init__(self, name: str, weight: Any, layers: Sequence[nn.Module]) -> None:
        if weight.has_fp16_weights:
            raise ValueError(
                f"{name} has has_fp16_weights=True, so its layer caches a quantised copy that no "
                "state could keep up to date. Build it with has_fp16_weights=False and train an "
                "adapter, or use nn.Linear."
            )
        super().__init__(name, weight, layers)
        self.suffixes = ["", ".SCB"]

    def _is_packed(self, weight: Any) -> bool:
        return weight.dtype == torch.int8 and self._scales(weight) is not None

    def _scales(self, weight: Any) -> Tensor | None:
        holders = weight, *(vars(layer).get("state") for layer in self.layers)
        scales = (getattr(holder, "SCB", None) for holder in holders)
        return next((each for each in scales if each is not None), None)

    def take_apart(self, weight: Any) -> Parts:
        packed, scales = weight.data, self._scales(weight)
        if weight.is_meta or scales is None:
            packed, scales = packed.to(torch.int8), packed.new_empty(len(packed), dtype=torch.float)
        return {"": packed, ".SCB": scales.detach()}

    def assemble(self, parts: Parts) -> Tensor:
        vars(parts[""]).update(self._attributes, SCB=parts[".SCB"])
        return parts[""]

    def tell_layers(self, weight: Any, packed: Tensor, bound: bool = False) -> None:
        for attributes in map(vars, self.layers):
            if "state" in attributes:
                attributes["state"] = _changed(attributes["state"], CB=packed, SCB=weight.SCB)

    def stored_name(self, name: str, suffix: str) -> str:
        return name.removesuffix("weight") + "SCB" if suffix else name

    def finds_outliers(self) -> bool:
        """Such a layer asks the device which columns of its input are above the threshold."""
        return any(getattr(vars(each).get("state"), "threshold", 0) > 0 for each in self.layers)


_BITSANDBYTES: dict[str, type[Quantised]] = {"Params4bit": FourBit, "Int8Params": Int8}


def kind_of(weight: Tensor) -> type[Quantised] | None:
    if _is_wrapper(weight):
        return Subclass
    return next(filter(None, map(_BITSANDBYTES.get, _bitsandbytes_classes(weight))), None)


def _bitsandbytes_classes(weight: Tensor) -> Iterator[str]:
    return (c.__name__ for c in type(weight).__mro__ if c.__module__.startswith("bitsandbytes."))


def _is_wrapper(tensor: Tensor) -> bool:
    """A `DTensor` follows the same protocol."""
    return hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "device_mesh")


def _changed(value: Any, **attributes: Any) -> Any:
    value = copy.copy(value)
    vars(value).update(attributes)
    return value
