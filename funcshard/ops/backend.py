"""Which implementation serves a tensor, and in what size of piece."""

import os

import torch
from torch import Tensor

INTERPRETER_BLOCK = 1 << 14


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, which accepts CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda or interpreting()


def block_size() -> int:
    """How many elements a kernel program takes. The interpreter pays by the program."""
    return INTERPRETER_BLOCK if interpreting() else 2048


def chunk_size(tensor: Tensor) -> int:
    """How many elements a chain of torch operations should take at a time.

    On CPU the operands of a chunk stay in the cache, so the chain reads memory once.
    On CUDA the chunk only bounds the temporaries.
    """
    return 1 << 24 if tensor.is_cuda else torch.get_num_threads() << 19
