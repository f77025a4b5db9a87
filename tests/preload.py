"""What forked ranks would each spend seconds on importing."""

import gc
import importlib

gc.disable()  # The server only forks, and its children need not search these modules for garbage.
for name in (
    "architectures",
    "lightning_runs",
    "quantised",
    "test_export",
    "test_faults",
    "test_jobs",
    "test_torch_optim",
    "trainers",
):
    importlib.import_module(f"tests.{name}")
importlib.import_module("torch.distributed.tensor")
gc.freeze()
gc.enable()
