"""Loads and stores that convert between 16-bit floats and the working dtype.

bf16 goes through integer operations, because Triton's interpreter gets its casts wrong. That way
the code that the interpreter checks is the code that a GPU runs.
"""

import triton
import triton.language as tl


@triton.jit
def load_as(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask=mask, other=0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask=mask, other=0.0)
    return values.to(dtype)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = tl.where(values != values, 0x7FC0, nearest_even).to(tl.uint16)
        tl.store(pointers.to(tl.pointer_type(tl.uint16)), rounded, mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
