"""Finding the run-time dependencies on a machine where nothing can be installed."""

import sys
import zipfile
from importlib.util import find_spec

UNPACKABLE = ("cloudpickle", "numpy", "optree", "safetensors")


def provide(wheels, folder):
    """Unpack the wheels of missing packages into `folder`, or exit and say how to get them."""
    if absent := [name for name in ("torch", "triton") if not find_spec(name)]:
        sys.exit(f"This Python lacks {' and '.join(absent)}. Use one with a CUDA build of torch.")
    major, minor = sys.version_info[:2]
    tags = (f"-cp{major}{minor}-", "-abi3-", "-none-any")
    found = {
        name: [w for w in sorted(wheels.glob(f"{name}-*.whl")) if any(t in w.name for t in tags)]
        for name in UNPACKABLE
        if not find_spec(name)
    }
    if lacking := " ".join(name for name, files in found.items() if not files):
        sys.exit(
            f"Missing: {lacking}. In the checkout, on a Linux machine with a network, run:\n"
            f"  pip download --no-deps --only-binary :all: --python-version {major}.{minor} "
            f"--dest {wheels.name} {lacking}"
        )
    for files in found.values():
        with zipfile.ZipFile(files[-1]) as wheel:
            wheel.extractall(folder)
    sys.path.append(str(folder))
