"""The speed benchmark's own checks. Nothing here is timed."""

import dataclasses

import numpy as np
import pytest

from benchmarks import speed
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(("bf16", "end"), [(False, 8.9801), (True, 8.982), (True, np.nan)])
def test_a_contender_that_makes_less_progress_is_named_however_little_the_loss_falls(bf16, end):
    losses = {"floor": [9, 9], "ddp": [9, 8.98], "fsdp2": [9, 8.980001], "funcshard": [9, end]}
    assert [text.split()[0] for text in speed.strays(losses, bf16)] == ["funcshard"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rounds", "0"], "at least 1"),
        (["--nprocs", "0"], "at least 1"),
        (["--nprocs", "2", "--contenders", "plain", "ddp"], "--nprocs 1"),
        (["--contenders", "floor", "--out", __file__], "must be a folder"),
    ],
)
def test_a_mistaken_flag_is_refused_before_anything_runs(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(SystemExit):
        speed.parse(flags)
    assert message in capsys.readouterr().err


def test_each_heat_is_compared_with_the_baseline_that_ran_in_it(tmp_path, monkeypatch):
    heats = []

    def launch(race, workload, names, rounds, nprocs):
        heats.append(names)
        seconds = np.outer([len(name) * len(heats) for name in names], np.ones(rounds + 3))
        return [(seconds, seconds)] * nprocs

    monkeypatch.setattr(speed.fs, "launch", launch)
    monkeypatch.setitem(WORKLOADS, "small", dataclasses.replace(WORKLOADS["small"], heat=2))
    names = ["floor", "ddp", "ddp", "fsdp2", "ddp-zero"]
    results = speed.measure("small", speed.parse(["--out", str(tmp_path), "--contenders", *names]))
    assert heats == [["floor", "ddp", "fsdp2"], ["floor", "ddp-zero"]]
    assert [result.quartiles[1] for result in results.values()] == [1, 3 / 5, 1, 8 / 5]
