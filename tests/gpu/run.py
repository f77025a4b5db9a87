"""All CUDA tests, on whatever GPUs there are. Needs only a Python with torch and triton."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BENCHMARK_LIMIT = 140


def main(options):
    import torch
    import triton

    from tests.gpu.cases import groups
    from tests.gpu.runner import run_groups

    if options.device == "cpu":
        gpus = "no GPU: a rehearsal in Triton's interpreter"
    elif torch.cuda.is_available():
        gpus = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    else:
        return f"torch {torch.__version__} finds no GPU. `--device cpu` rehearses without one."
    print(f"torch {torch.__version__}, triton {triton.__version__}, {gpus}", flush=True)
    device = options.device
    tally = run_groups(groups(device), device, options.only, options.case_limit, options.limit)
    print(", ".join(f"{tally[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))
    if device == "cuda" and not options.only:
        benchmark = [sys.executable, "-m", "benchmarks.kernels"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            subprocess.run(benchmark, env=environment, timeout=BENCHMARK_LIMIT, check=True)
        except subprocess.TimeoutExpired:
            print("The benchmark was cut short. `python -m benchmarks.kernels` runs all of it.")
    return int(tally["failed"] > 0 or not tally["passed"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--case-limit", type=float, default=90, help="in seconds")
    parser.add_argument("--limit", type=float, default=330, help="for all cases, in seconds")
    options = parser.parse_args()

    sys.path.insert(0, str(ROOT))
    from tests.gpu.dependencies import provide

    with tempfile.TemporaryDirectory() as folder:
        provide(ROOT / "wheels", folder)
        sys.exit(main(options))
