"""What forked ranks would each spend seconds on importing."""

import gc
import importlib

gc.disable()  # The server only forks, and its children need not search these modules for garbage.
for name in (
    "support.architectures",
    "support.lightning_runs",
    "support.quantised",
    "checkpoint.test_export",
    "distributed.test_faults",
    "project.test_jobs",
    "optim.test_torch_optim",
    "support.trainers",
    "support.sequences",
    "integrations.test_accelerate",
):
    importlib.import_module(f"tests.{name}")
importlib.import_module("torch.distributed.tensor")
gc.freeze()
gc.enable()
