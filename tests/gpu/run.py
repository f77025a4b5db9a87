"""The test suite on CUDA, in groups. It needs only torch, triton and a folder of wheels."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 540
"""How many seconds a group may take."""

REQUIRED = [
    *("cloudpickle", "numpy", "optree", "safetensors"),
    *("pytest", "pytest_timeout", "iniconfig", "packaging", "pluggy", "pygments"),
    *("hypothesis", "sortedcontainers"),
]


def _files(folder, *names):
    return [f"tests/{folder}/test_{name}.py" for name in names]


def _all_but(folder, *others):
    return [f"tests/{folder}", *(f"--ignore={file}" for files in others for file in files)]


_RANDOM = _files("step", "parity", "random_models")
_COMPILE = _files("step", "compile")
_LIBRARIES = _files("module", "architectures", "live_libraries", "quantised", "remat")
_FAULTS = _files("distributed", "faults")
_LIGHTNING = _files("integrations", "lightning", "lightning_manual")
_EXAMPLES = _files("project", "demo", "jobs", "benchmarks")
_DOCTESTS = ["funcshard", "--ignore=funcshard/integrations", "--ignore=funcshard/notebook"]
_NOTEBOOKS = _files("project", "notebooks")

GROUPS = {
    "kernels": ["tests/ops"],
    "cuda": ["tests/gpu"],
    "step": _all_but("step", _RANDOM, _COMPILE),
    "random": _RANDOM,
    "compile": _COMPILE,
    "capture": ["tests/capture"],
    "losses": ["tests/weighing", "tests/data"],
    "module": _all_but("module", _LIBRARIES),
    "libraries": _LIBRARIES,
    "state": ["tests/state", "tests/display"],
    "memory": ["tests/memory"],
    "context": ["tests/context"],
    "optim": ["tests/optim"],
    "checkpoint": ["tests/checkpoint"],
    "distributed": _all_but("distributed", _FAULTS),
    "faults": [*_FAULTS, "tests/launcher", "tests/runtime"],
    "gloo": [
        "--gloo",
        "-k",
        "not nccl",
        *_files("step", "step"),
        *_files("gpu", "streams", "backends"),
    ],
    "transformers": _all_but("integrations", _LIGHTNING),
    "lightning": _LIGHTNING,
    "manual": [*_DOCTESTS, *_all_but("project", _EXAMPLES, _NOTEBOOKS)],
    "examples": _EXAMPLES,
    "notebooks": [*_NOTEBOOKS, "tests/notebook"],
}
"""pytest's arguments for each."""


def is_installed(name):
    return any(metadata.distributions(name=name))


def unpack(wheels, folder):
    """Unpack each wheel whose package is missing, or exit and say how to get those that must be."""
    major, minor = sys.version_info[:2]
    tags = (f"-cp{major}{minor}-", "-abi3-", "-none-")
    usable = [wheel for wheel in sorted(wheels.glob("*.whl")) if any(t in wheel.name for t in tags)]
    found = {wheel.name.partition("-")[0].lower(): wheel for wheel in usable}
    if lacking := " ".join(n for n in REQUIRED if n not in found and not is_installed(n)):
        sys.exit(
            f"Missing: {lacking}. In the checkout, on a Linux machine with a network, run:\n"
            f"  pip download --only-binary :all: --python-version {major}.{minor} "
            f"--dest {wheels.name} {lacking}"
        )
    for name, wheel in found.items():
        if not is_installed(name):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)


def run(name, extra, environment):
    """Whether the group passed. It has a process of its own, since a CUDA error spoils one."""
    print(f"\n{name}", flush=True)
    pytest = [sys.executable, "-m", "pytest", "-q", "--cuda", "--quick", "-rfEs"]
    command = [*pytest, f"--session-timeout={LIMIT}", *GROUPS[name], *extra]
    # With 5, no test was left to run.
    return subprocess.run(command, cwd=ROOT, env=environment).returncode in (0, 5)


def main():
    epilog = f"The groups are {', '.join(GROUPS)}. Arguments after `--` go to pytest."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("groups", nargs="*", help="all of them, by default")
    split = [*sys.argv, "--"].index("--")
    groups, extra = parser.parse_args(sys.argv[1:split]).groups or GROUPS, sys.argv[split + 1 :]
    if unknown := [name for name in groups if name not in GROUPS]:
        parser.error(f"There is no group {unknown[0]}. {epilog}")
    if absent := " and ".join(name for name in ("torch", "triton") if not find_spec(name)):
        sys.exit(f"This Python lacks {absent}. Use one with a CUDA build of torch.")

    with tempfile.TemporaryDirectory() as folder:
        unpack(ROOT / "wheels", folder)
        sys.path.append(folder)
        import torch
        import triton

        if not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} finds no GPU.")
        versions = f"torch {torch.__version__}, triton {triton.__version__}"
        print(f"{versions}, {torch.cuda.device_count()} GPUs", flush=True)
        path = filter(None, [os.environ.get("PYTHONPATH"), folder])
        environment, outcomes = os.environ | {"PYTHONPATH": os.pathsep.join(path)}, {}
        for name in groups:
            started = time.monotonic()
            outcomes[name] = run(name, extra, environment), time.monotonic() - started
    print()
    for name, (passed, seconds) in outcomes.items():
        print(f"{name:14}{'passed' if passed else 'FAILED'}{seconds:6.0f} s")
    sys.exit(not all(passed for passed, _ in outcomes.values()))


if __name__ == "__main__":
    main()
