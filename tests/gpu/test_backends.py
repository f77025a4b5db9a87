"""Where a state is, and what NCCL and cuDNN do that the CPU's libraries do not."""

import gc

import optree
import pytest
import torch
import torch.distributed as dist
from torch import nn

import funcshard as fs
from tests.support.device import assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair

pytestmark = pytest.mark.gpu
every_level = pytest.mark.parametrize("shard", LEVELS)


@pytest.fixture
def backend(request):
    return "gloo" if request.config.getoption("gloo") else "nccl"


@pytest.mark.ranks(1, 2, 3)
@every_level
def test_a_model_from_the_cpu_trains_on_its_ranks_gpu(shard, backend):
    """Or the other tests, which compare across devices, could pass on the CPU or on gloo."""
    model = mlp().append(nn.BatchNorm1d(3))
    state = fs.init(model, trainable="0.*", ema=fs.EMA(0.9), shard=shard)
    state, _ = fs.train_step(mse)(state, regression())
    trees = state.trainable, state.frozen, state.buffers, state.ema, dict(model.state_dict())
    devices = {tensor.device for tensor in optree.tree_leaves(trees)}
    assert devices == {torch.device("cuda", fs.rank() % torch.cuda.device_count())}
    assert fs.world_size() == 1 or f"cuda:{backend}" in dist.get_backend_config()


@pytest.mark.ranks(1, 2)
@every_level
def test_offload_keeps_the_update_in_pinned_memory_and_the_gpu_holds_what_the_plan_says(shard):
    model = mlp(sizes=(6, 1024, 1024, 1024, 3))
    shared = {"ema": fs.EMA(0.9), "precision": "bf16", "offload": True, "bucket_size": 1 << 16}
    cost = fs.plan(model, world_size=fs.world_size(), **shared).levels[shard]
    for _ in range(2):  # A state is freed once all ranks have let go of it, and said so in a call.
        gc.collect()
        fs.init(nn.Linear(1, 1))
    before = torch.cuda.memory_allocated()
    state = fs.init(model, shard=shard, **shared)
    held = torch.cuda.memory_allocated() - before
    idle = sum(cost.parts[part] for part in ("weights", "frozen", "buffers", "transport"))
    # The caching allocator may hand out up to 1 MiB more than a large buffer asks for.
    assert 0.99 * idle <= held <= 1.05 * idle + (2 << 20)
    assert all(leaf["exp_avg"].is_cpu for leaf in state.opt_state.values())
    for leaf in state.trainable.values():
        assert (leaf.to_local() if fs.world_size() > 1 else leaf).is_pinned()


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize(
    "step",
    [{}, {"autodiff": "autograd", "microbatches": 2}, {"capture": True}],
    ids=["auto", "autograd", "captured on nccl"],
)
def test_an_lstm_trains_though_cudnn_moves_its_weights_into_one_block(
    shard, precision, flattens, step
):
    def loss(model, x):
        if flattens:
            model.flatten_parameters()
        return model(x)[0].float().square().mean()

    torch.manual_seed(0)
    model, x = on_device((nn.LSTM(8, 8, batch_first=True), torch.randn(8, 5, 8)))
    rule, optimizer = sgd_pair(1.0)
    plain, state = Plain(model, optimizer), fs.init(model, rule, precision=precision, shard=shard)
    step, close = (
        fs.train_step(loss, **step),
        {"rtol": 1e-4 if precision == "fp32" else 0.02, "atol": 0},
    )
    for number in range(5):
        state, metrics = step(state, fs.shard_batch(x))
        expected = loss(plain.model, x)
        assert_close(metrics.loss, expected.item(), **close)
        plain.step(expected)
        if number == 2:
            assert_close(loss(model, x), loss(plain.model, x), **close)


@pytest.mark.parametrize("autodiff", ["func", "autograd"])
def test_the_gpus_draws_depend_on_seed_step_and_microbatch_and_spare_the_callers(autodiff):
    @fs.train_step(microbatches=2, autodiff=autodiff)
    def step(model, batch, seen):
        seen.append(torch.rand(4, device="cuda"))
        return mse(model, batch)

    def draws(seed, callers_seed):
        state, seen = fs.init(mlp(), seed=seed), []
        torch.manual_seed(callers_seed)
        expected = torch.rand(4, device="cuda")
        torch.manual_seed(callers_seed)
        for _ in range(2):
            state, _ = step(state, regression(), seen)
        assert_identical(torch.rand(4, device="cuda"), expected)
        return {tuple(noise) for noise in torch.stack(seen).tolist()}

    first = draws(0, 1)
    assert len(first) == 4
    assert first == draws(0, 2)
    assert first.isdisjoint(draws(1, 1))


class FromTheLastRank(torch.autograd.Function):
    """Ranks pass activations round a ring, and gradients back."""

    @staticmethod
    def forward(ctx, x, step=1):
        received, rank, size = torch.empty_like(x), fs.rank(), fs.world_size()
        calls = [(dist.send, x.contiguous(), rank + step), (dist.recv, received, rank - step)]
        for call, tensor, peer in calls if rank else calls[::-1]:
            call(tensor, peer % size)
        return received

    @staticmethod
    def backward(ctx, grad):
        return FromTheLastRank.forward(ctx, grad.contiguous(), -1)


@pytest.mark.ranks(2)
def test_a_gradient_that_is_sent_on_nccl_keeps_its_senders_weight():
    def loss(model, batch):
        return fs.Weighted(FromTheLastRank.apply(model(batch["x"])).square().mean(), 1 + fs.rank())

    rule, optimizer = sgd_pair()
    state, plain = fs.init(mlp(), rule), Plain(mlp(), optimizer)
    state, _ = fs.train_step(loss, autodiff="autograd")(state, regression(4, fs.rank()))
    first, second = (plain.model(regression(4, rank)["x"]).square().mean() for rank in (1, 0))
    plain.step((first + 2 * second) / 3)
    plain.check(state)
