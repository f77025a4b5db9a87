"""The pieces of a safetensors file that is written a little at a time.

`safetensors.save_file` wants every tensor of a file in host memory at once, and reports a full
disk as an error of its own. Here a file is a header followed by chunks, through ordinary writes.
"""

import json
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

CHUNK = 4 << 20
"""How many bytes pass through the host at a time."""

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}

Form = tuple[torch.dtype, torch.Size]


def size_of(form: Form) -> int:
    return form[0].itemsize * form[1].numel()


def aligned(forms: Mapping[str, Form]) -> dict[str, Form]:
    """The widest dtypes first. The format allows no gaps, and readers need aligned tensors."""
    return dict(sorted(forms.items(), key=lambda item: -item[1][0].itemsize))


def header(forms: Mapping[str, Form], metadata: Mapping[str, str]) -> bytes:
    """What precedes the bytes of tensors of these forms, in this order."""
    table: dict[str, object] = {"__metadata__": metadata}
    at = 0
    for key, (dtype, shape) in forms.items():
        end = at + size_of((dtype, shape))
        table[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [at, end]}
        at = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order. It is a view if `tensor` is contiguous."""
    dense = tensor.detach().resolve_conj().contiguous()
    # A lone element counts as contiguous at any stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def chunks(tensor: Tensor) -> Iterator[np.ndarray]:
    """The bytes of `tensor` on the host."""
    flat = as_bytes(tensor)
    for start in range(0, len(flat), CHUNK):
        yield flat[start : start + CHUNK].cpu().numpy()
