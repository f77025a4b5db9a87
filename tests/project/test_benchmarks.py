"""The benchmarks' own checks. No test depends on how long something takes."""

import dataclasses
import math
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

import funcshard as fs
from benchmarks import (
    agreement,
    bandwidth,
    clusters,
    contenders,
    correctness,
    host,
    kernel_time,
    one_gpu,
    overlap,
    replay,
    speed,
    timeline,
)
from benchmarks.gpu_jobs import JOBS
from benchmarks.workloads import WORKLOADS
from funcshard.distributed.collectives import all_gather_single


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
        return [(seconds, seconds, seconds[:, 0])] * nprocs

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
        (one_gpu, ["--steps", "0"], "at least 1"),
        (one_gpu, ["--contenders", "ddp"], "invalid choice"),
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
    chosen = host.contenders_for(host.workload_of(job, blocks=3))
    assert chosen["funcshard-func"].keywords["bucket_size"] == elements


@pytest.mark.slow
def test_the_gpu_jobs_train_alike_when_tiny():
    names = [name for name in JOBS if name != "lora-8b-short"]  # When tiny, it is "lora-8b".
    jobs = one_gpu.run(one_gpu.parse(["--tiny", "--steps", "3", "--jobs", *names]))
    assert list(jobs) == names
    for results in jobs.values():
        assert list(results) == list(one_gpu.CONTENDERS)
        assert one_gpu.disagreements(results) == []
        for result in results.values():
            figures = result.step_seconds, result.kernel_seconds, result.peak_bytes
            assert all(0 < figure < math.inf for figure in figures)
            assert 0 < result.last_loss < result.first_loss
            assert result.first_loss == pytest.approx(results["plain"].first_loss, rel=2e-3)


@pytest.mark.parametrize(
    ("job", "trainable", "frozen"),
    [
        ("llama-1b", 1_235_814_400, 0),
        ("lora-8b", 3_407_872, 8_030_261_248),
        ("sd-unet", 859_520_964, 0),
    ],
)
def test_a_gpu_job_has_the_size_of_the_model_that_it_stands_for(job, trainable, frozen):
    with torch.device("meta"):
        params = list(JOBS[job].build().parameters())
    assert sum(param.nbytes for param in params if param.requires_grad) == 4 * trainable
    assert sum(param.nbytes for param in params if not param.requires_grad) == 2 * frozen


def test_the_rest_go_on_without_a_library_or_enough_memory(monkeypatch, capsys):
    def too_large(workload, device):
        workload.build()
        raise torch.OutOfMemoryError

    monkeypatch.setitem(sys.modules, "diffusers", None)
    monkeypatch.setitem(one_gpu.CONTENDERS, "plain", too_large)
    flags = "--tiny --steps 1 --jobs sd-unet llama-1b --contenders plain funcshard-autograd"
    assert one_gpu.main(flags.split()) == 0
    unet, llama = capsys.readouterr().out.split("llama-1b")
    assert "a library is missing" in unet and "diffusers" in unet
    assert "out of memory" in llama
    assert "funcshard-autograd, no slower than plain PyTorch: not measured" in llama


@pytest.mark.cpu("a machine without a GPU")
def test_without_a_gpu_the_benchmark_is_skipped_in_one_line(capsys):
    assert one_gpu.main([]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert "no GPU" in line


def test_a_slower_step_a_slower_kernel_and_another_loss_are_all_named():
    plain = one_gpu.Result(0.1, 0.1, 1, first_loss=12, last_loss=2, bandwidths={})
    kernels = {"update_kernel": 91.0, "reduce_kernel": 89.0}
    results = {
        "plain": plain,
        "funcshard-autograd": plain._replace(last_loss=2.4, bandwidths=kernels),
        "funcshard-func": plain._replace(step_seconds=0.101, last_loss=2.6),
    }
    assert [line.split(": ")[1] for line in one_gpu.targets(results, copy=100)] == [
        "met, 1.000 times its step time",
        "met, 91.0%",
        "missed, 89.0%",
        "missed, 1.010 times its step time",
    ]
    assert [line.split()[0] for line in one_gpu.disagreements(results)] == ["funcshard-func"]


def test_the_targets_of_capture():
    eager = one_gpu.Result(0.15, 0.1, 100, first_loss=12, last_loss=2, bandwidths={})
    captured = eager._replace(step_seconds=0.104, peak_bytes=111)
    results = {"fsdp2": eager, "funcshard-autograd": eager, "funcshard-captured": captured}
    verdicts = [line.split(": ")[1] for line in one_gpu.capture_targets(results, True)]
    assert verdicts == ["missed, 1.442 times", "met, 1.040 times", "missed, 1.110 times"]


def gpu_spans():
    """Events as the profiler gives them on a GPU, with times in microseconds."""

    def event(name, start, end, device_type=DeviceType.CUDA, **options):
        where = {"start_us": start, "end_us": end, "device_type": device_type}
        return FunctionEvent(id=0, name=name, thread=0, **where, **options)

    events = [
        event("cudaLaunchKernel", 0, 900, DeviceType.CPU),
        event("Optimizer.step#AdamW.step", 0, 900, is_user_annotation=True),
        event("void at::native::reduce_kernel<512, 1>(ReduceOp)", 100, 200),
        event("Memcpy DtoD (Device -> Device)", 110, 120),
        event("reduce_kernel", 190, 210),
        event("update_kernel", 600, 650),
        event("update_kernel", 400, 450),
    ]
    return kernel_time.spans_of(events, torch.device("cuda"))


def test_kernel_time_leaves_out_the_host_annotations_gaps_and_overlaps():
    assert kernel_time.busy_seconds(gpu_spans()) == pytest.approx(210e-6)
    assert math.isnan(kernel_time.busy_seconds(gpu_spans(), "absent_kernel"))


def test_bandwidth_counts_each_trainable_leaf_in_its_compute_dtype():
    model = nn.Sequential(*(nn.Linear(10, size, bias=False) for size in (100, 7, 50)))
    precision = fs.Precision(torch.bfloat16, keep_fp32="1.*")
    state = fs.init(model, trainable=["0.*", "1.*"], precision=precision, ema=fs.EMA(0.9))
    assert bandwidth.kernel_bandwidths(state, gpu_spans(), steps=2) == pytest.approx(
        {
            "update_kernel": 2 * (1000 * (2 + 32 + 2) + 70 * (4 + 32)) / 100e-6,
            "reduce_kernel": 2 * (1000 * 2 + 70 * 4) / 20e-6,
        }
    )


def test_an_ema_that_was_never_updated_is_named(monkeypatch):
    workload = dataclasses.replace(WORKLOADS["small"], build=lambda: nn.Linear(16, 16))
    batch = workload.batch(torch.Generator().manual_seed(0))

    def distance(name):
        torch.manual_seed(0)
        trainer = contenders.CONTENDERS[name](workload, torch.device("cpu"))
        for _ in range(4):
            trainer(batch)
        return trainer.ema_distance()

    distances = {name: distance(name) for name in ("floor", "plain", "funcshard")}
    monkeypatch.setattr(contenders.ForeachEMA, "__call__", lambda self: None)
    distances["stuck"] = distance("plain")
    assert [text.split()[0] for text in agreement.stray_emas(distances, bf16=False)] == ["stuck"]


def modelled_gather(waits):
    """The modelled seconds of a matrix product and a gather that was started before it."""
    model, rows, matrix = timeline.Timeline(1000, 1), torch.empty(8000), torch.ones(100, 100)
    with model.running():
        work = all_gather_single(rows, rows[:1000], async_op=True)
        if waits == "before":
            work.wait()
        matrix @ matrix
        work.wait()
    return model.main.time


def on_the_modelled_link():
    times = [modelled_gather(waits) for waits in ("before", "after")]
    return times, overlap.measure(blocks=2, tokens=1024), clusters.host_seconds(blocks=1, steps=1)


def test_the_modelled_link_charges_only_for_what_is_waited_for():
    times, exposed, host_times = fs.rehearse(on_the_modelled_link, world_size=8)
    gather, product = 20e-6 + 1000 * 4 * 7000 / 350e9, 1000 * 2 * 100**3 / 400e12
    assert times == pytest.approx([gather + product, max(gather, product)])
    assert all(0 < waited < step for step, waited in exposed.values())
    assert [rounds for _, rounds in host_times.values()] == [3, 3, 0, 0]


def test_the_comparison_of_trainers_tells_right_weights_from_wrong_ones(monkeypatch):
    ranks = fs.launch(correctness.on_a_rank, "funcshard-params", "block", nprocs=2)
    monkeypatch.setattr(fs, "launch", lambda *_, **__: ranks)
    assert correctness.outcome("funcshard-params", "block") == "matches"
    assert correctness.outcome("funcshard-params", "layer") == "differs silently"


def test_the_calls_of_a_captured_step_do_not_grow_with_the_model():
    assert replay.measure(1, capture=True)[0] == replay.measure(3, capture=True)[0]
