"""Starting ranks: `fs.launch`, torchrun, and a process group of the user's own."""

import os
import subprocess
import sys

import pytest
import torch

import funcshard as fs
from funcshard.distributed.job import channel
from funcshard.distributed.world import connect
from tests.support.models import mlp, mse, regression
from tests.support.pool import run_on

SCRIPT = """
import torch.distributed as dist, funcshard as fs
from tests.support.models import mlp, mse, regression

def train():
    state, step = fs.init(mlp(), fs.optim.sgd(0.1)), fs.train_step(mse, autodiff="autograd")
    for _ in range(3):
        state, metrics = step(state, fs.shard_batch(regression(7)))
    if fs.rank() == 0:
        print(fs.world_size(), metrics.loss)

dist.init_process_group("gloo")
train()
dist.destroy_process_group()
train()
"""


def test_a_script_under_torchrun_with_its_own_process_group_and_without(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [sys.executable, *torchrun, "--nproc-per-node=2", tmp_path / "train.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    state = fs.init(mlp(), fs.optim.sgd(0.1))
    for _ in range(3):
        state, metrics = fs.train_step(mse)(state, regression(7))
    assert [float(word) for word in result.stdout.split()] == pytest.approx([2, metrics.loss] * 2)


def test_ranks_run_a_closure_and_return_results_in_rank_order():
    base = torch.tensor(10)
    results = run_on(2, lambda k: (base * k + fs.rank(), fs.world_size()), 2)
    assert results == [(20, 2), (21, 2)]


SCALE = torch.tensor(1.0)
SENT = """
import torch.nn.functional as F

class Layer(torch.nn.Linear):
    def forward(self, x):
        return F.gelu(super().forward(x)) * SCALE

def losses(model):
    global SCALE
    forward = torch.compile(torch.nn.Sequential(model), backend="eager", fullgraph=True)
    first, SCALE = forward(torch.ones(2)).sum().item(), SCALE * 2
    return first, forward(torch.ones(2)).sum().item()
"""


@pytest.mark.parametrize("module", ["__main__", __name__])
def test_compiled_code_reads_the_globals_that_were_sent_and_not_the_ranks_own(module):
    script = {"__name__": module, "torch": torch, "SCALE": torch.tensor(3.0)}
    exec(SENT, script)
    model = script["Layer"](2, 2)
    expected = model(torch.ones(2)).sum().item()
    assert run_on(2, script["losses"], model) == [pytest.approx((expected, 2 * expected))] * 2


@pytest.mark.ranks(2)
def test_a_rank_that_returns_early_is_an_error_and_no_hang():
    step = fs.train_step(mse, autodiff="autograd")
    state, _ = step(fs.init(mlp()), regression())
    if fs.rank() == 1:
        with pytest.raises(RuntimeError, match=r"rank 0 is at the end of its function.*batch=None"):
            step(state, regression())


@pytest.mark.ranks(2)
def test_a_rank_cannot_launch():
    with pytest.raises(RuntimeError, match="already one of several ranks"):
        fs.launch(print, nprocs=2)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("fan_out", [2, 8])
def test_ranks_on_different_hosts_announce_through_gloo(fan_out):
    world = connect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(channel.descriptors, "host_identity", lambda: f"host {fs.rank() // 2}")
        patch.setattr(channel, "_FAN_OUT", fan_out)
        patch.setattr(world, "channel", channel.Channel(torch.distributed.new_group(), 30))
        for length in (1, 100, 5000):
            expected = ["é" * length * rank for rank in range(world.size)]
            assert world.channel.exchange(expected[world.rank], 30) == expected
        with pytest.raises(ValueError, match=r"transport='peer' is not possible.*one Linux host"):
            fs.init(mlp(), transport="peer")
        state, metrics = fs.train_step(mse)(fs.init(mlp()), fs.shard_batch(regression()))
    assert "transport='collective'" in repr(state)
    assert metrics.loss == pytest.approx(mse(mlp(), regression()).item())
