"""The device that `fs.init` picks in this run. Models and batches start on the CPU all the same."""

from functools import partial

import optree
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"

_GPUS = range(torch.cuda.device_count() if ON_GPU else 0)
_LINKED = all(torch.cuda.can_device_access_peer(a, b) for a in _GPUS for b in _GPUS if a != b)
TRANSPORTS = ["peer", "collective"] if _LINKED else ["collective"]

# A state is on the device, and what it is compared with is often on the CPU.
assert_close = partial(torch.testing.assert_close, check_device=False)


def on_device(tree):
    """A module, a tensor or a container of them, on this rank's device."""
    return _moved(tree, DEVICE)


def on_host(tree):
    return _moved(tree, "cpu")


def _moved(tree, device):
    def move(leaf):
        return leaf.to(device) if isinstance(leaf, torch.Tensor | torch.nn.Module) else leaf

    return optree.tree_map(move, tree)
