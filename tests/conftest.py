"""Runs tests on real rank processes, which all tests share.

A test marked `@pytest.mark.ranks(1, 3)` runs its whole body on every rank: once in the pytest
process alone, and once on three processes. `run_on(count, fn, *args)` does the same for a function.
"""

import gc
import hashlib
import inspect
import logging
import os
import signal

import cloudpickle
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.pool import close_all, run_on

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The CUDA tests are in tests/gpu.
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


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    seen, kept = set(), set()
    # The order is shuffled, so that values meet evenly, and is the same in every run.
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        parameters = item.callspec.params if hasattr(item, "callspec") else {None: None}
        test = item.nodeid.partition("[")[0]
        values = {(test, name, id(value)) for name, value in parameters.items()}
        if not values <= seen:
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
    run_on(count, lambda: test(**arguments))
    return True


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would search all the libraries that tests import.


def pytest_sessionfinish():
    close_all()
