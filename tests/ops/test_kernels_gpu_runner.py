"""Parts of tests/gpu that can run without a GPU, so that it still works when there is one."""

import importlib
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.gpu import dependencies
from tests.gpu.cases import Case, Group
from tests.gpu.runner import run_groups

pytest.importorskip("triton")


def script(*arguments):
    command = [sys.executable, Path(__file__).parents[1] / "gpu" / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_rehearsal_passes():
    only = ["reduce_kernel bfloat16", "random_draws func", "process: weighted float16 func grads"]
    result = script("--device", "cpu", *only, "host_syncs bfloat16 func sgd grads")
    assert result.stdout.endswith("3 passed, 0 failed, 1 skipped\n"), result.stdout + result.stderr
    assert result.returncode == 0


def test_no_gpu_is_a_failure():
    result = script()
    assert result.returncode == 1
    assert "finds no GPU" in result.stderr


def test_a_hang_or_a_crash_fails_its_case_alone():
    hang, crash = Case(lambda _: os.read(os.pipe()[0], 1), ()), Case(lambda _: os._exit(3), ())
    group = Group("group", 1, {}, [crash, Case(lambda _: None, ())])
    assert run_groups([group], "cpu", [], 60, 120) == {"failed": 1, "passed": 1}
    assert run_groups([group._replace(cases=[hang] * 2)], "cpu", [], 0.2, 60) == {"failed": 2}


def test_a_missing_dependency_comes_from_its_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(dependencies, "UNPACKABLE", ("numpy", "only_in_a_wheel"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit, match=r"pip download .* only_in_a_wheel$"):
        dependencies.provide(tmp_path, tmp_path / "unpacked")
    with zipfile.ZipFile(tmp_path / "only_in_a_wheel-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("only_in_a_wheel.py", "answer = 42")
    dependencies.provide(tmp_path, tmp_path / "unpacked")
    assert importlib.import_module("only_in_a_wheel").answer == 42
