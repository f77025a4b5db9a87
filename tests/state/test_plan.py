"""`fs.plan` against the bytes that real states hold and send."""

import gc
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import funcshard as fs
from funcshard.distributed.collectives import RankGroup
from funcshard.module.tracked import is_plain
from funcshard.step.update import update_and_average
from tests.support.device import DEVICE
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS

MUON = fs.optim.partition({lambda _, leaf: leaf.ndim == 2: fs.optim.muon(), "*": fs.optim.sgd()})
SETTINGS = {
    "fp32": {"ema": fs.EMA(0.9)},
    "bf16": {"precision": "bf16", "ema": fs.EMA(0.9)},
    "frozen": {
        "trainable": "[02].*",
        "precision": fs.Precision(torch.bfloat16, frozen=torch.bfloat16),
    },
    "muon": {"optimizer": MUON},
    "offload": {"offload": True, "precision": "bf16", "ema": fs.EMA(0.9)},
}


def network():
    return mlp(sizes=(6, 130, 121, 144, 127, 3)).append(nn.BatchNorm1d(3))


def live_bytes():
    """Every tensor of this process, whoever holds it. Some storages are slices of others."""
    tensors = (t for t in gc.get_objects() if issubclass(type(t), torch.Tensor))
    plain = (
        t for t in tensors if is_plain(type(t)) and not t.is_meta and t.layout == torch.strided
    )
    storages = [t.untyped_storage() for t in plain]
    total = end = 0
    for start, size in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        total += max(start + size, end) - max(start, end)
        end = max(start + size, end)
    return total


def held(**options):
    """The bytes that a state holds between steps, and when its update starts."""
    model, found = network(), []

    def measured(*args):
        found.append(live_bytes())
        return update_and_average(*args)

    gc.freeze()  # Hides what exists already, which also keeps the search short.
    try:
        state = fs.init(model, transport="collective", bucket_size=4096, **options)
        with mock.patch("funcshard.step.accumulate.update_and_average", measured):
            state, _ = fs.train_step(mse)(state, regression(rows=2))
        time.sleep(0.02)  # A thread of gloo's lets go of the last transfer's tensors.
        return live_bytes(), *found
    finally:
        gc.unfreeze()


def planned(**options):
    with torch.device("meta"):
        model = network()
    return fs.plan(model, world_size=fs.world_size(), bucket_size=4096, **options)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("setting", SETTINGS)
def test_memory_agrees_with_a_real_state(setting):
    for shard, cost in planned(**SETTINGS[setting]).levels.items():
        idle, most = held(shard=shard, **SETTINGS[setting])
        assert cost.device + cost.host == sum(cost.parts.values()) == pytest.approx(most, rel=0.05)
        if not cost.host:
            assert most - idle == pytest.approx(cost.parts["gradients"], rel=0.05)


@pytest.mark.ranks(4)
def test_memory_agrees_on_a_mesh():
    mesh = init_device_mesh(DEVICE, (2, 2))
    for shard, cost in planned(replicas=2).levels.items():
        assert cost.device == pytest.approx(held(shard=shard, mesh=mesh)[1], rel=0.05)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setting", ["bf16", "muon"])
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.cpu("gloo's transfers")
def test_traffic_agrees_with_what_a_step_sends(shard, setting):
    options = {"keep_gathered": True, **SETTINGS[setting]}
    state = fs.init(network(), shard=shard, transport="collective", bucket_size=4096, **options)
    sent = []
    pairwise, all_to_all = RankGroup._start_pairwise, RankGroup.all_to_all

    def count_rows(shard_group, out, rows):
        sent.append(sum(row.nbytes for row in rows[1:]))
        return pairwise(shard_group, out, rows)

    def count_parts(shard_group, flat, sizes, received):
        sent.append((sum(sizes) - sizes[shard_group.index]) * flat.itemsize)
        return all_to_all(shard_group, flat, sizes, received)

    with mock.patch.multiple(RankGroup, _start_pairwise=count_rows, all_to_all=count_parts):
        fs.train_step(mse, microbatches=2, autodiff="autograd")(state, regression())
    total = torch.tensor(sum(sent))
    torch.distributed.all_reduce(total)
    expected = planned(microbatches=2, **options).levels[shard].traffic
    assert total.item() / 3 == pytest.approx(expected, rel=0.05)


def test_the_transport_stays_small_when_the_gradient_would_fit_in_one_bucket():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16)))
    parts = fs.plan(model, world_size=8).levels["grads"].parts
    assert parts["transport"] == pytest.approx(parts["weights"] / 4, rel=0.01)


def test_a_model_that_fits_nowhere_gets_the_textbook_figures():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1 << 16, 1 << 16, bias=False) for _ in range(3)))
    options = {"trainable": "0.*", "precision": "bf16", "ema": fs.EMA(0.9), "microbatches": 4}
    plan = fs.plan(model, world_size=64, replicas=8, offload=True, **options)
    size = 1 << 32
    assert (plan.trainable, plan.frozen) == (size, 2 * size)
    cost = plan.levels["params"]
    assert cost.device / size == pytest.approx((2 + 4 + 2 * 4) / 8, rel=0.02)
    assert cost.host / size == (16 + 4) / 8
    gathers, reductions, across = 8 * (2 + 2 * 4) * 7 / 8, 4 * 2 * 7 / 8, 2 * 4 / 8 * 7 / 8
    assert cost.traffic / size == gathers + reductions + across


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world_size must be"),
        ({"world_size": 6, "replicas": 4}, "must divide"),
        ({"world_size": 2, "ema": 0.99}, "fs.EMA"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fs.plan(mlp(), **options)


@pytest.mark.ranks(1, 2)
def test_gradients_take_their_memory_only_as_backward_reaches_them():
    model, seen = mlp(sizes=(64,) * 17), []
    batch = torch.ones(1, 64)

    def loss(model, x):
        for part in (model[:8], model[8:24], model[24:]):
            x = part(x)
            x.register_hook(lambda _: seen.append(live_bytes()))
        return x.mean()

    gc.freeze()
    try:
        state = fs.init(model, transport="collective", bucket_size=1024)
        fs.train_step(loss, autodiff="autograd")(state, batch)
    finally:
        gc.unfreeze()
    whole = 16 * 64 * 65 * 4 / fs.world_size()
    assert [(size - seen[0]) / whole for size in seen] == pytest.approx([0, 0.25, 0.75], abs=0.2)


def test_a_large_model_has_larger_buckets_unless_their_size_is_given():
    def transport(layers, **options):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(1 << 15, 1 << 15, bias=False) for _ in range(layers)))
        return fs.plan(model, world_size=8, **options).levels["grads"].parts["transport"] >> 20

    assert (transport(4), transport(5), transport(5, bucket_size=1 << 24)) == (128, 512, 128)
