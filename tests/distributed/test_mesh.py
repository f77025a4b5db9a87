"""Meshes, offload, and ranks on several hosts."""

import functools
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import funcshard as fs
from funcshard.state.state import storage_of
from tests.support.device import DEVICE, ON_GPU, assert_close, on_device
from tests.support.hostile import late_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, snapshot
from tests.support.scenario import Scenario, play

WORK = [(4, [0, 1, 2]), (3, [2, 2]), (0, []), (5, [1, 0])]
# In the last step, the second row of a (2, 2) mesh has no data at all.
STEPS = [WORK, WORK[::-1], [(2, [0]), (1, []), (0, []), (0, [])]]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 1)], ids=str)
def test_a_mesh_matches_plain_pytorch_at_every_level(shape):
    mesh = init_device_mesh(DEVICE, shape)
    for shard in LEVELS:
        for transport, offload in [("peer", shard != "grads"), ("collective", shard == "grads")]:
            options = {"shard": shard, "transport": transport, "offload": offload, "mesh": mesh}
            options["bucket_size"] = 256
            play(Scenario(STEPS, frozen={2}, microbatches=2, clip_norm=0.1, options=options))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
def test_leaves_act_as_full_tensors_where_each_rank_is_a_shard_group(shard):
    """With the collectives of a GPU, which a group of one must not run on the default group."""
    mesh = init_device_mesh(DEVICE, (2, 1))
    with late_device():
        model, expected = mlp(), mlp().state_dict()
        state = fs.init(model, mesh=mesh, shard=shard)
        for name, leaf in state.trainable.items():
            assert leaf.norm().item() == pytest.approx(expected[name].norm().item())
            assert leaf.tolist() == expected[name].tolist() == model.state_dict()[name].tolist()


@pytest.mark.ranks(2)
def test_a_rank_with_no_rows_of_a_leaf_copies_nothing():
    """CUDA's `split_with_sizes_copy` divides by the number of elements."""

    def checked(rows, *args, real=torch.split_with_sizes_copy, **kwargs):
        assert rows.numel()
        real(rows, *args, **kwargs)

    model, reference = (mlp(sizes=(8, 1)) for _ in range(2))
    plain, x = Plain(reference, torch.optim.Adafactor), torch.ones(2, 8)
    with mock.patch.object(torch, "split_with_sizes_copy", checked):
        state = fs.init(model, torch.optim.Adafactor(model.parameters()))
        state, _ = fs.train_step(lambda model, x: model(x).square().mean())(state, x)
    plain.step(plain.model(x).square().mean())
    assert_close(fs.gather(state.trainable), plain.params)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("offload", [False, True])
def test_muon_clone_and_the_halves_of_a_step_on_a_mesh(offload):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    options = {"trainable": "*.weight", "offload": offload, "mesh": mesh}
    for shard in LEVELS:
        plain = Plain(
            mlp(),
            functools.partial(torch.optim.Muon, lr=0.01),
            trainable=["0.weight", "2.weight", "4.weight"],
        )
        state = fs.init(mlp(), fs.optim.muon(0.01), shard=shard, **options)
        assert state.trainable["0.weight"].to_local().shape == (5, 6)
        batch = fs.shard_batch(regression())
        state, _ = fs.train_step(mse, autodiff="autograd")(state.clone(), batch)
        _, grads = fs.value_and_grad(mse, autodiff="autograd")(state, batch)
        state, metrics = fs.apply_gradients(state, grads)
        norms = [plain.step(mse(plain.model, regression())) for _ in range(2)]
        assert metrics.grad_norm == pytest.approx(norms[1], rel=1e-2)
        plain.check(state, atol=1e-3)  # Muon iterates in bf16.


@pytest.mark.ranks(4)
def test_a_mesh_of_the_wrong_form_is_refused():
    meshes = [
        init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("shard", "replicate")),
        init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))["dp"],
        DeviceMesh(DEVICE, [[1, 0], [3, 2]]),
    ]
    for mesh in meshes:
        with pytest.raises(ValueError, match=r"all 4 ranks.*\(replicate, shard\)"):
            fs.init(mlp(), mesh=mesh)
    with pytest.raises(TypeError, match="DeviceMesh, not a tuple"):
        fs.init(mlp(), mesh=(2, 2))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offload_stages_through_memory_of_its_own_and_changes_no_bit(shard, precision):
    def trained(offload):
        options = {"shard": shard, "precision": precision, "offload": offload}
        state = fs.init(mlp(), adamw_pair()[0], trainable="[02].*", ema=fs.EMA(0.5), **options)
        for selector in ("[02].*", "*"):
            state = fs.set_trainable(state, selector)
            state, _ = fs.train_step(mse, clip_norm=0.1)(state, fs.shard_batch(regression()))
        with fs.bind(state, weights="ema") as model:
            return state, model(on_device(regression()["x"]))

    (state, output), (expected, expected_output) = trained(True), trained(False)
    close = {} if ON_GPU else {"rtol": 0, "atol": 0}  # A GPU's kernel rounds otherwise.
    assert_close((snapshot(state), output), (snapshot(expected), expected_output), **close)
    for group in storage_of(state).groups:  # On a GPU, these are on the two sides of the bus.
        assert group.master.untyped_storage() is not group.weights.mine.untyped_storage()


TWO_NODES = """
import os, torch, funcshard as fs
from torch.distributed.device_mesh import init_device_mesh
from funcshard.distributed.job import descriptors
from funcshard.distributed import world
from tests.support.scenario import Scenario, play

def check(**options):
    options |= dict(shard="params", bucket_size=256)
    play(Scenario({steps}, frozen=[2], options=options))
    state = fs.init(torch.nn.Linear(2, 2), **options)
    if fs.rank() == 0:
        print(repr(state).split("transport=")[1].split("'")[1], flush=True)

check()
# From here on, each node is a host of its own, whose memory the other cannot map.
descriptors.host_identity = lambda: os.environ["GROUP_RANK"]
world._world = None
check()
check(mesh=init_device_mesh("cpu", (2, 2)))
check(mesh=torch.distributed.DeviceMesh("cpu", [[0, 2], [1, 3]]))
"""


@pytest.mark.cpu("memfd peers")
@pytest.mark.slow
def test_two_nodes_under_torchrun_whether_or_not_they_can_map_each_others_memory(tmp_path):
    (tmp_path / "train.py").write_text(TWO_NODES.format(steps=STEPS))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", tmp_path / "train.py"],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    try:
        outputs = [node.communicate(timeout=140)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()  # torchrun then stops its ranks.
            node.wait()
    assert [node.returncode for node in nodes] == [0, 0]
    assert outputs[0].split() == ["peer", "collective", "peer", "collective"]
