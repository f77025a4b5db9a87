"""examples/digits.py, started the way a user starts it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "digits.py"


def run(directory, *arguments):
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | settings
    result = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def percentage(text, label):
    (number,) = re.findall(rf"{label}.*: ([\d.]+)%", text)  # One rank alone reports.
    return float(number)


def test_a_short_run_learns_to_draw_varied_digits(tmp_path):
    result = run(tmp_path, SCRIPT, "--steps", "200")

    assert percentage(result.stdout, "held-out") > 95
    assert percentage(result.stdout, "recognises") > 60  # Chance is 10.
    assert 50 < percentage(result.stdout, "Spread") < 150
    assert re.search(r"State: step 400, 2 ranks on cpu", result.stdout)
    counts = re.search(r"LatentDiffusion +([\d.]+)k +([\d.]+)k", result.stdout).groups()
    denoiser, autoencoder = map(float, counts)
    assert denoiser > autoencoder > 0
    for stage in ("autoencoder", "diffusion"):
        assert re.search(rf"{stage}: 100%.*200/200", result.stderr)

    picture = imread(tmp_path / "out" / "digits.png")[..., :3]
    middle = picture.shape[1] // 2
    samples, curves = picture[:, :middle], picture[:, middle:]
    assert 0.1 < (samples < 0.5).mean() < 0.4  # Digits, and neither a blank nor a black panel.
    assert (curves.max(axis=2) - curves.min(axis=2) > 0.3).mean() > 0.003  # Only lines have colour.


@pytest.mark.slow
def test_under_accelerate_launch_it_uses_the_ranks_that_it_is_given(tmp_path):
    """With `--multi_gpu`, Accelerate starts the ranks through torchrun's own code."""
    launch = ["-m", "accelerate.commands.launch", "--num_processes=2", "--multi_gpu"]
    address = ["--main_process_ip=127.0.0.1", "--main_process_port=0"]
    options = ["--steps", "2", "--nprocs", "3", "--out", "new/folder/picture.png"]
    result = run(tmp_path, *launch, *address, SCRIPT, *options)

    assert re.findall(r"State: step (\d+), (\d+) ranks", result.stdout) == [("4", "2")]
    assert percentage(result.stdout, "recognises") < 30  # An untrained model must not score.
    assert imread(tmp_path / "new" / "folder" / "picture.png").size
