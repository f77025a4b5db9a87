"""Runs tests on real rank processes, which all tests share.

A test marked `@pytest.mark.ranks(1, 3)` runs its whole body on every rank: once in the pytest
process alone, and once on three processes. `run_on(count, fn, *args)` does the same for a function.

GPUs are hidden unless `--cuda` is given. With it, the same tests run with their states on CUDA.
"""

import gc
import hashlib
import inspect
import logging
import os
import re
import signal
from pathlib import Path

import cloudpickle
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import pool

# The programs that tests start import this checkout, and whatever this process was given.
_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _path))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
torch.set_num_threads(1)
logging.getLogger("torch.__trace").disabled = True  # pytest would capture all of the compiler's.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    description = "run each value of a test's parameters, but not each combination of them"
    parser.addoption("--quick", action="store_true", help=description)
    parser.addoption("--cuda", action="store_true", help="run on the GPUs")
    description = "with --cuda, put all ranks on one GPU, where gloo replaces NCCL"
    parser.addoption("--gloo", action="store_true", help=description)


def pytest_configure(config):
    if not config.getoption("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Results are compared with the CPU's.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # After the usual check, forks lose CUDA.
    os.environ["USE_HUB_KERNELS"] = "NO"  # On a GPU, transformers would download them.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    if not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} finds no GPU.")
    pool.use_gpus(gloo=config.getoption("gloo"))


def pytest_runtest_setup(item):
    on_gpu = item.config.getoption("cuda")
    if on_gpu and (marker := item.get_closest_marker("cpu")):
        pytest.skip(f"it is for the CPU: {marker.args[0]}")
    if not on_gpu and item.get_closest_marker("gpu"):
        pytest.skip("it needs a GPU and --cuda")
    has_ranks = "lightning" in item.path.name and re.search("2ranks|own_launcher", item.name)
    if on_gpu and has_ranks and torch.cuda.device_count() < 2:
        pytest.skip("Lightning needs a GPU for each rank")
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if on_gpu and any(value == "peer" for value in values if isinstance(value, str)):
        from tests.support.device import TRANSPORTS  # It looks for GPUs, so not at the top.

        if "peer" not in TRANSPORTS:
            pytest.skip("the GPUs have no peer access")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_for_a_library((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_for_a_library((yield), item)


def _skipped_for_a_library(report, node):
    """A machine with GPUs may have no network, and so lack what `make test` installs."""
    if report.failed and node.config.getoption("cuda"):
        found = re.search(r"No module named '(?!funcshard|tests|torch')(\w+)'", report.longreprtext)
        if found:
            report.outcome = "skipped"
            report.longrepr = str(node.path), 0, f"{found[1]} is not installed"
    return report


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    seen, kept = set(), set()
    # The order is shuffled, so that values meet evenly, and is the same in every run.
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        parameters = item.callspec.params if hasattr(item, "callspec") else {None: None}
        test = item.nodeid.partition("[")[0]
        values = {(test, name, id(value)) for name, value in parameters.items()}
        if not (values <= seen or item.get_closest_marker("slow")):
            seen |= values
            kept.add(item)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture
def quick(request):
    return request.config.getoption("quick")


@pytest.fixture(autouse=True)
def rank_count():
    return None


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("rank_count", marker.args, ids=[f"{n}ranks" for n in marker.args])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    count = pyfuncitem.funcargs.get("rank_count")
    if count is None:
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    # By value, so that the ranks run the code whose assertions pytest has rewritten.
    cloudpickle.register_pickle_by_value(pyfuncitem.module)
    pool.run_on(count, lambda: test(**arguments))
    return True


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would search all the libraries that tests import.


def pytest_sessionfinish():
    pool.close_all()
