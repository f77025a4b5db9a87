"""Which implementation serves a tensor, and in what size of piece."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Callable

import torch
from torch import Tensor

from funcshard.runtime.messages import shortened

logger = logging.getLogger("funcshard")

INTERPRETER_BLOCK = 1 << 14
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
"""Whether Triton runs kernels in its interpreter, which accepts CPU tensors."""
BLOCK = INTERPRETER_BLOCK if INTERPRETING else 2048
"""How many elements a kernel program takes. The interpreter pays by the program."""

_CACHE = "TRITON_CACHE_DIR"
_twins_only = False


def uses_triton(tensor: Tensor) -> bool:
    return (tensor.is_cuda or INTERPRETING) and not _twins_only


def use_twins() -> None:
    """For the rest of this process."""
    global _twins_only
    _twins_only = True


def why_triton_fails(launch: Callable[[], object]) -> str | None:
    """Call `launch`, which must be safe to repeat. Returns the error, if it cannot be made to work.

    Triton's cache may be damaged, read-only, or on NFS, where ranks that fill it at once trip each
    other up. So a second attempt has a new cache, which the process keeps if that helps.
    """
    if (first := _error_of(launch)) is None:
        return None
    try:
        cache = tempfile.mkdtemp(prefix="funcshard-triton-")
    except OSError:
        return first
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    before, os.environ[_CACHE] = os.environ.get(_CACHE), cache
    if (second := _error_of(launch)) is None:
        message = "Triton's cache failed (%s), so this rank uses %s. Set %s to a local folder."
        logger.warning(message, first, cache, _CACHE)
    elif before is None:
        del os.environ[_CACHE]
    else:
        os.environ[_CACHE] = before
    return second


def _error_of(launch: Callable[[], object]) -> str | None:
    try:
        launch()
    except (torch.OutOfMemoryError, torch.AcceleratorError):  # The twins would fare no better.
        raise
    except Exception as error:  # Triton passes on those of its compilers, files and imports.
        return shortened(f"{type(error).__name__}: {error}", 500)
    return None


def chunk_size(tensor: Tensor) -> int:
    """How many elements a chain of torch operations should take at a time.

    On CPU the operands of a chunk stay in the cache, so the chain reads memory once.
    On CUDA the chunk only bounds the temporaries.
    """
    return torch.get_num_threads() << 19 if tensor.is_cpu else 1 << 24
