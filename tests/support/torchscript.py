"""torch 2.16 has neither `torch.jit.script` nor `torch.jit.trace`."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="This torch has no TorchScript."
)

script = getattr(torch.jit, "script", lambda code: code)
"""For a test that is about more than TorchScript, and so runs without it."""
