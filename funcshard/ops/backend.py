"""Which implementation serves a tensor, and in what size of piece."""

import os

import torch
from torch import Tensor

INTERPRETER_BLOCK = 1 << 14
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
"""Whether Triton runs kernels in its interpreter, which accepts CPU tensors."""
BLOCK = INTERPRETER_BLOCK if INTERPRETING else 2048
"""How many elements a kernel program takes. The interpreter pays by the program."""


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda or INTERPRETING


def chunk_size(tensor: Tensor) -> int:
    """How many elements a chain of torch operations should take at a time.

    On CPU the operands of a chunk stay in the cache, so the chain reads memory once.
    On CUDA the chunk only bounds the temporaries.
    """
    return 1 << 24 if tensor.is_cuda else torch.get_num_threads() << 19
