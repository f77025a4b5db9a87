"""Nested Python values and tensors as bytes, with their exact types and without pickle.

The bytes are a line of JSON, and then the data that it points into. See docs/reference/files.md.
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcshard.distributed.shard_group import is_distributed
from funcshard.formats.writing import DTYPES, as_bytes
from funcshard.runtime.messages import shortened

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {k.__name__: k for k in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}


def encode(value: Any, name: str) -> bytearray:
    """A copy of `value`. Raises `TypeError` for a part that cannot be stored, called by `name`."""
    return _encode({name: value}, lambda nodes: nodes[0])


def encode_all(values: Mapping[str, Any]) -> bytearray:
    """Like `encode` of a list of the values, but an error calls each by its key."""
    return _encode(values, lambda nodes: ["list", nodes])


def _encode(values: Mapping[str, Any], root: Callable[[list[Any]], Any]) -> bytearray:
    data = bytearray()

    def span(content: Any) -> list[int]:
        start = len(data)
        data.extend(content)
        return [start, len(data)]

    def node(value: Any, where: str) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _SEQUENCES.values() or kind is deque:
            items = [node(item, f"{where}[{number}]") for number, item in enumerate(value)]
            if kind in (set, frozenset):  # Equal sets give equal bytes, in any process.
                items.sort(key=repr)
            return [kind.__name__, items, *([value.maxlen] if kind is deque else [])]
        if kind in _MAPPINGS.values():
            pairs = value.items()
            return [kind.__name__, [[node(k, where), node(v, f"{where}[{k!r}]")] for k, v in pairs]]
        if kind in _BYTES.values():
            return [kind.__name__, span(value)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind in (torch.dtype, torch.device):
            return [kind.__name__, str(value).removeprefix("torch.")]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
            shape = value.shape if kind is np.ndarray else None
            return ["numpy", value.dtype.str, shape, span(value.tobytes())]
        if not isinstance(value, Tensor) or not _is_plain(value):
            raise TypeError(
                f"{where} is a {_describe(value)}, which cannot be saved without pickle. Use "
                "tensors, numpy arrays, numbers, strings and bytes, in plain dicts, lists, tuples "
                "and sets."
            )
        content = as_bytes(value.to("cpu", copy=True)).numpy().data
        return ["tensor", node(value.dtype, where)[1], value.shape, span(content), value.is_cpu]

    try:
        nodes = [node(value, name) for name, value in values.items()]
        text = json.dumps(root(nodes), separators=(",", ":"))
    except RecursionError:
        name = next(iter(values))
        raise TypeError(f"{name} holds itself or is nested too deeply to be saved.") from None
    return bytearray(text + "\n", "ascii") + data


def _is_plain(tensor: Tensor) -> bool:
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or is_distributed(tensor)
    return tensor.layout == torch.strided and not special


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return "sparse, meta, quantised, nested or sharded tensor"
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def decode(encoded: bytes, device: torch.device) -> Any:
    """The inverse of `encode`. Call it under `parsing`, since the bytes may be malformed.

    Tensors that were on the CPU return there, as a generator's state must. Others go to `device`.
    """
    text, _, data = encoded.partition(b"\n")

    def value(node: Any) -> Any:
        match node:
            case _ if type(node) in _PLAIN:
                return node
            case [kind, items] if kind in _SEQUENCES:
                return _SEQUENCES[kind]([value(item) for item in items])
            case [kind, pairs] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({value(key): value(item) for key, item in pairs})
            case [kind, [start, end]] if kind in _BYTES:
                return _BYTES[kind](data[start:end])
            case ["deque", items, most]:
                return deque(map(value, items), most)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["dtype", name]:
                return DTYPES[name]
            case ["device", str(name)]:
                return torch.device(name)
            case ["numpy", str(dtype), shape, [start, end]]:
                array = np.frombuffer(data[start:end], dtype)
                return array[0] if shape is None else array.reshape(shape).copy()
            case ["tensor", dtype, shape, [start, end], on_cpu]:
                content = np.frombuffer(data, np.uint8)[start:end]
                tensor = torch.empty(len(content), dtype=torch.uint8, device="cpu")
                tensor.numpy()[:] = content
                return tensor.view(DTYPES[dtype]).view(shape).to("cpu" if on_cpu else device)
        raise ValueError(f"bad value {shortened(str(node), 40)}")

    return value(json.loads(text))
