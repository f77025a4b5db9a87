"""The benchmarks' own checks. No test depends on how long something takes."""

import dataclasses

import numpy as np
import pytest

from benchmarks import agreement, host, speed
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(("bf16", "end"), [(False, 8.9801), (True, 8.982), (True, np.nan)])
def test_a_contender_that_makes_less_progress_is_named_however_little_the_loss_falls(bf16, end):
    losses = {"floor": [9, 9], "ddp": [9, 8.98], "fsdp2": [9, 8.980001], "funcshard": [9, end]}
    assert [text.split()[0] for text in agreement.strays(losses, bf16)] == ["funcshard"]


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

    def launch(take_turns, workload, names, rounds, *rest, nprocs):
        heats.append(list(names))
        seconds = np.outer([len(name) * len(heats) for name in names], np.ones(rounds + 3))
        return [(seconds, seconds)] * nprocs

    monkeypatch.setattr(speed.fs, "launch", launch)
    monkeypatch.setitem(WORKLOADS, "small", dataclasses.replace(WORKLOADS["small"], heat=2))
    names = ["floor", "ddp", "ddp", "fsdp2", "ddp-zero"]
    results = speed.measure("small", speed.parse(["--out", str(tmp_path), "--contenders", *names]))
    assert heats == [["floor", "ddp", "fsdp2"], ["floor", "ddp-zero"]]
    assert [result.quartiles[1] for result in results.values()] == [1, 3 / 5, 1, 8 / 5]


@pytest.mark.parametrize(
    ("module", "flags", "message"),
    [
        (host, ["--rounds", "0"], "at least 1"),
        (host, ["--blocks", "-1"], "at least 1"),
        (host, ["--jobs", "unet"], "invalid choice"),
    ],
)
def test_a_mistaken_size_or_job_is_refused(module, flags, message, capsys):
    with pytest.raises(SystemExit):
        module.parse(flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("job", "elements"), [("full", 4 * 32 * 32 + 3 * 32 * 64 + 2 * 32), ("lora", 4 * 8 * 32)]
)
def test_host_time_is_measured_with_a_bucket_for_each_block(job, elements):
    contenders = host.contenders_for(host.workload_of(job, blocks=3))
    assert contenders["funcshard-func"].keywords["bucket_size"] == elements
