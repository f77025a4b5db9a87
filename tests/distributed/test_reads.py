"""One rank alone may run or save a sharded module. The others serve it, wherever they are."""

import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import funcshard as fs
from funcshard.distributed.world import connect
from tests.module.test_live import Twins, saved_and_loaded, with_a_frozen_layer
from tests.support.device import DEVICE, assert_close, on_device
from tests.support.models import mlp, mse, regression

ELSEWHERE = {
    "the next step": lambda: None,
    "fs.barrier": fs.barrier,
    "dist.barrier": dist.barrier,
    "an all-reduce": lambda: dist.all_reduce(torch.ones(1)),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("others", ELSEWHERE)
@pytest.mark.parametrize("reader", [0, 1])
def test_one_rank_runs_and_saves_the_module_while_the_others_are_in(others, reader):
    twins, x = Twins(with_a_frozen_layer, shard="params", timeout=30).train(), regression()["x"]
    connect().reads.forget()
    if fs.rank() == reader:
        assert_close(twins.model(on_device(x)), twins.plain(x))
        saved = [saved_and_loaded(each.state_dict()["state"]) for each in twins.optimizers]
        assert_close(*saved)
    ELSEWHERE[others]()
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_one_rank_swaps_other_weights_in_and_out_and_another_loads_for_all(shard):
    twins, x = Twins(with_a_frozen_layer, shard=shard).train(), regression()["x"]
    if fs.rank() == 0:
        kept = {name: tensor.clone() for name, tensor in twins.model.state_dict().items()}
        twins.model.load_state_dict(mlp(1).state_dict())
        assert_close(twins.model(on_device(x)), mlp(1)(x))
        twins.model.load_state_dict(kept)
    twins.train()
    twins.plain.load_state_dict(mlp(2).state_dict())
    if fs.rank() == 1:
        twins.model.load_state_dict(mlp(2).state_dict())
    twins.train()


@pytest.mark.ranks(4)
def test_a_read_on_a_mesh_takes_the_rows_of_its_own_shard_group():
    fs.init(mlp())
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2))
    fs.init(model := mlp(), shard="params", mesh=mesh)
    if fs.rank() == 3:
        assert_close(dict(model.state_dict()), dict(mlp().state_dict()))
    dist.barrier()


@pytest.mark.ranks(2)
def test_what_was_gathered_is_kept_within_a_budget_and_only_until_the_next_step():
    def rounds():
        before = connect().rounds
        model(on_device(regression()["x"]))
        return connect().rounds - before

    model = mlp(sizes=(6, 8, 8, 8, 3))
    state = fs.init(model, shard="params", bucket_size=8)
    assert rounds() > 0 == rounds()
    fs.train_step(mse)(state, regression())
    assert rounds() > 0 == rounds()
    with mock.patch("funcshard.state.live.CACHE_BYTES", 0):
        fs.init(model, shard="params", bucket_size=8)
    assert rounds() == rounds() > 0


@pytest.mark.ranks(2)
def test_a_loss_may_run_the_module_of_a_state_that_it_was_not_given():
    teacher, plain_teacher = mlp(1), mlp(1)
    fs.init(teacher, trainable=[], shard="params")

    def loss(model, batch):
        target = (teacher if model is twins.model else plain_teacher)(batch["x"]).detach()
        return (model(batch["x"]) - target).square().mean()

    twins = Twins(loss=loss, shard="params")
    twins.train(3)


@pytest.mark.ranks(2)
def test_a_read_of_what_another_rank_has_edited_already_is_refused():
    state = fs.init(model := mlp(), shard="params")
    with pytest.raises(RuntimeError, match=r"fs\.barrier\(\)"):
        if fs.rank() == 0:
            time.sleep(0.1)
            model[0].weight.sum()
        state.trainable["0.weight"].mul_(2)
        fs.barrier()
    if fs.rank() == 0:
        state.trainable["0.weight"].mul_(2)
    assert_close(model[0].weight.detach(), mlp()[0].weight.detach() * 2)
    fs.train_step(mse)(state, regression())


SCRIPT = """
import sys, torch, funcshard as fs, torch.distributed as dist
from safetensors.torch import save_file
from tests.support.models import mlp, mse, regression

def main():
    model = mlp()
    state, _ = fs.train_step(mse)(fs.init(model, fs.optim.sgd(0.1), shard="params"), regression())
    rank = fs.rank()
    if sys.argv[2] == "destroyed":
        dist.destroy_process_group()
    if rank == 0:
        save_file(model.state_dict(), sys.argv[1])

main()
"""


@pytest.mark.parametrize("ending", ["returned", "destroyed"])
def test_a_script_saves_on_rank_0_when_the_others_have_ended(ending, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = script, tmp_path / "model.safetensors", ending
    subprocess.run([*command, *arguments], check=True, timeout=80)
    expected = mlp()
    mse(expected, regression()).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    assert_close(load_file(tmp_path / "model.safetensors"), dict(expected.state_dict()))
