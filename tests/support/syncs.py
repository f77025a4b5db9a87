"""CUDA's own check that the host does not wait for it."""

from contextlib import contextmanager

import torch


@contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
