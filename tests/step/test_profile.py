"""`fs.profile` and `fs.rehearse`, held to torch's profiler and to real ranks."""

import dataclasses
import pickle
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity

import funcshard as fs
from funcshard.step.observer import Observer
from tests.step.test_compile import compilations
from tests.support.device import ON_GPU
from tests.support.hostile import late_device
from tests.support.hosts import on_hosts
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, assert_identical, snapshot
from tests.support.pool import run_on


def wide():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))


def square(model, x):
    return model(x).float().square().mean()


def under_torchs_profiler(step, state, batch):
    state, _ = step(state, batch)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step(state, batch)
    return trace


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_the_counts_are_those_of_torchs_profiler_and_the_state_stays(shard, transport):
    def loss(model, batch):
        result = mse(model, batch)
        dist.all_reduce(result.detach().clone())
        return result * (result.item() > 0)

    state = fs.init(mlp(), shard=shard, transport=transport, bucket_size=48, ema=fs.EMA(0.5))
    step, before = fs.train_step(loss, microbatches=2, clip_norm=1.0), snapshot(state)
    report = fs.profile(step, state, regression())
    assert_identical(snapshot(state), before)
    assert state.step == 0

    events = under_torchs_profiler(step, state, regression()).events()
    assert report.collectives == sum(event.name.startswith("c10d::") for event in events)
    # CPU kernels read their scalar arguments too, inside other operators.
    reads = [event for event in events if event.name == "aten::item"]
    assert report.host_reads == sum(event.cpu_parent is None for event in reads) == 2
    assert report.rounds == (3 if shard == "optimizer" else 4)
    assert bool(report.barriers) == (transport == "peer")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_the_bytes_are_those_of_the_plan(shard, transport):
    options = {"precision": "bf16", "keep_gathered": True}
    state = fs.init(wide(), shard=shard, transport=transport, **options)
    report = fs.profile(fs.train_step(square, microbatches=2), state, torch.ones(2, 512))
    planned = fs.plan(wide(), world_size=3, microbatches=2, **options).levels[shard]
    assert report.bytes_sent == pytest.approx(planned.traffic, rel=0.02)
    assert report.bytes_between_hosts == 0


@pytest.mark.cpu("torch's profiler of its memory")
def test_the_peak_is_that_of_torchs_profiler():
    state, step, x = fs.init(wide()), fs.train_step(square), torch.ones(1024, 512)
    report = fs.profile(step, state, x)
    records = under_torchs_profiler(step, state, x).profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in records if e.name() == "[memory]")
    peak = torch.tensor([size for _, size in changes]).cumsum(0).max().item()
    held = 3 * sum(param.nbytes for param in wide().parameters())
    assert report.peak_memory == pytest.approx(held + peak, rel=0.05)


READS = {
    "none": (lambda y: y.sum(), 0),
    "item": (lambda y: y.sum().item(), 1),
    "bool": (lambda y: bool(y.any()), 1),
    "tolist": (lambda y: y.tolist(), 1),
    "cpu and numpy": (lambda y: y.cpu().numpy(), 1),
    "mask": (lambda y: y[y > 0], 1),
    "index": (lambda y: y[torch.arange(2, device=y.device)], 0),
    "nonzero": (lambda y: y.nonzero(), 1),
}


@pytest.mark.parametrize("read", READS)
def test_each_kind_of_wait_for_the_device_is_counted_once(read):
    def loss(model, batch):
        READS[read][0](batch["y"])
        return mse(model, batch)

    step = fs.train_step(loss, autodiff="autograd")
    assert fs.profile(step, fs.init(mlp()), regression()).host_reads == READS[read][1]


UPLOADS = {
    "to": (lambda x: torch.ones(2, device="cpu").to(x.device), 1),
    "copy": (lambda x: x.copy_(torch.ones(3, device="cpu")), 1),
    "index": (lambda x: x[torch.tensor([0, 1], device="cpu")], 1),
    "non-blocking": (lambda x: torch.ones(2, device="cpu").to(x.device, non_blocking=True), 0),
    "scalar": (lambda x: x * torch.tensor(2.0, device="cpu"), 0),
}


@pytest.mark.parametrize("name", UPLOADS)
def test_a_blocking_upload_is_a_wait_too(name):
    """`meta` stands in for the GPU."""
    x = torch.ones(3, device="meta")
    with (observer := Observer(x.device, None)).watching():
        UPLOADS[name][0](x)
    assert observer.host_reads == UPLOADS[name][1]


def test_any_function_of_a_state_and_any_batch_can_be_profiled():
    def logged(state, batch, *, step):
        state, metrics = step(state, batch)
        return state, metrics.loss

    def halves(state, batch, weight):
        gradients = fs.value_and_grad(lambda model, batch: fs.Weighted(mse(model, batch), weight))
        return fs.apply_gradients(state, gradients(state, batch)[1])

    state = fs.init(mlp())
    parts = fs.Microbatches(regression() for _ in range(2))
    assert fs.profile(logged, state, parts, step=fs.train_step(mse)).host_reads == 1
    assert fs.profile(halves, state, regression(), 8).host_reads == 0
    assert fs.profile(halves, state, regression(), torch.tensor(8)).host_reads == (not ON_GPU)
    assert "update" in fs.profile(fs.train_step(mse, donate=False), state, regression()).seconds
    assert "backward" not in fs.profile(fs.eval_step(mse), state, regression()).seconds
    with pytest.raises(TypeError, match="the step first, not a State"):
        fs.profile(state, fs.train_step(mse), regression())
    with pytest.raises(KeyError):
        fs.profile(fs.train_step(mse), state, {"x": torch.ones(2, 6)})
    assert fs.train_step(mse)(state, regression())[0].step == 1


def test_the_report_prints_pickles_and_shows_as_a_table():
    report = fs.profile(fs.train_step(mse), fs.init(mlp()), regression())
    assert pickle.loads(pickle.dumps(report)) == report
    assert {"forward", "backward", "update"} <= report.seconds.keys()
    report = dataclasses.replace(report, collectives=1234, peak_memory=5 << 20)
    lines = [line.split() for line in str(report).splitlines()]
    assert ["collectives", "1,234"] in lines
    assert ["peak", "memory", "5", "MiB"] in lines
    assert report._repr_html_().count("<table") == 2


def counts(shard, hosts=None):
    with (
        on_hosts(*hosts) if hosts else nullcontext(),
        late_device() if hosts and not ON_GPU else nullcontext(),
    ):
        state = fs.init(wide(), shard=shard, precision="bf16", bucket_size=1 << 17)
        report = fs.profile(fs.train_step(square), state, torch.ones(2, 512))
    fields = "rounds", "collectives", "host_reads", "bytes_sent", "bytes_between_hosts"
    return {field: getattr(report, field) for field in fields}, report.rehearsed


def test_a_rehearsal_counts_what_real_ranks_do():
    rehearsed = fs.rehearse(lambda: list(map(counts, LEVELS)), world_size=4, ranks_per_host=2)
    for shard, (found, is_rehearsal) in zip(LEVELS, rehearsed, strict=True):
        assert run_on(4, counts, shard, "aabb")[0] == (found, False)
        assert is_rehearsal


def big_job(folder):
    """As a script would have it, with its own groups and a mesh."""
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    results, x = {"size": (fs.rank(), fs.world_size())}, torch.ones(2, 512)
    mesh = dist.init_device_mesh("cpu", (64, 8), mesh_dim_names=("replicate", "shard"))
    for name, options in {"flat": {}, "mesh": {"mesh": mesh, "offload": True}}.items():
        state = fs.init(wide(), shard="params", precision="bf16", **options)
        for _ in range(21):  # Were they all skipped, the last would raise.
            state, _ = fs.train_step(square)(state, x)
        results[name] = fs.profile(fs.train_step(square), state, x)
    refusals = Counter()
    for write in (fs.save, fs.export):
        try:
            write(state, folder / "real")
        except RuntimeError as error:
            refusals["A rehearsal cannot" in str(error)] += 1
    return results, refusals


def test_a_rehearsal_of_512_ranks_meets_three_times_and_writes_nothing(tmp_path):
    results, refusals = fs.rehearse(big_job, tmp_path, world_size=512)
    assert results["size"] == (0, 512)
    assert results["flat"].rounds == results["mesh"].rounds == 3
    assert "512 ranks, rehearsed" in str(results["flat"])
    assert results["flat"].bytes_between_hosts < results["flat"].bytes_sent / 7
    assert refusals == {True: 2} and not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [0, 2.0, 1 << 20])
def test_a_world_size_that_cannot_be_rehearsed_is_refused(size):
    with pytest.raises(ValueError, match="world_size must be"):
        fs.rehearse(print, world_size=size)


@pytest.mark.parametrize("autodiff", ["func", "autograd"])
def test_a_compiled_step_stays_compiled_while_it_is_counted(autodiff):
    with compilations() as (graphs, _):
        step = fs.train_step(mse, compile=True, autodiff=autodiff)
        state, _ = step(fs.init(mlp()), regression())
        before = len(graphs)
        assert fs.profile(step, state, regression()).peak_memory > 0
    # Once more, under the mode that counts reads on a CPU.
    assert len(graphs) == before if ON_GPU else before < len(graphs) <= 2 * before
