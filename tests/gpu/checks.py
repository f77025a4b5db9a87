"""What the CUDA cases assert. Each function runs on every rank, and takes the device type first."""

import gc
import os
import tempfile
import unittest

import optree
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import funcshard as fs
from funcshard.ops.backend import BLOCK
from tests.support.hosts import on_hosts
from tests.support.kernel_checks import Leaf, check_casts, check_reduce, check_rows, check_update
from tests.support.kernel_training import batch_for, masked_loss, network, train
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, adamw_pair, assert_identical, sgd_pair, snapshot
from tests.support.scenario import Scenario, play


def reduce_kernel(device, dtype):
    for size in (3 * BLOCK + 16, BLOCK + 7):
        for weights, accumulate in [([], True), ([0.3, 0.0], True), ([0.3, 0.0, 7.0] * 3, False)]:
            check_reduce(dtype, size, weights, accumulate, device)
        for rows in (3, 24):
            check_rows(dtype, size, [0.3, 0.0, 7.0] * (rows // 3), device)


def update_kernel(device, dtype):
    leaves = [
        Leaf(2 * BLOCK + 16),
        Leaf(32, count=0),
        Leaf(0),
        Leaf(48, coupled=True),
        Leaf(7, count=1000, lr=0.1, beta1=0.3),
        Leaf(2 * BLOCK + 5, gap=3, count=2, maximize=True, eps=1e-8),
    ]
    for decay in (0.9, 0.0, 1.0):
        check_update(dtype, leaves, 2, True, decay, device)
    check_update(dtype, leaves, 2, "skipped", 0.9, device)
    check_update(dtype, leaves, 8, False, None, device)


def casts(device, dtype):
    check_casts(dtype, device)


def backend(device, expected):
    """So that a case that is meant for NCCL does not pass on gloo."""
    fs.init(network(), device=device)
    assert f"{device}:{expected}" in dist.get_backend_config()


def routes(device, autodiff, rule, options, compile=False):
    """Ranks take different paths, leave leaves unused, and run out of data."""
    work = [(4, [0, 1, 2]), (3, [2, 2]), (0, []), (5, [1, 0]), (1, [0])]
    steps = [[work[(step + rank) % 5] for rank in range(fs.world_size())] for step in range(4)]
    scenario = Scenario(
        steps,
        frozen=frozenset({2}),
        rule=rule,
        microbatches=2,
        clip_norm=0.1,
        autodiff=autodiff,
        compile=compile,
        options={**options, "device": device, "bucket_size": 192},
    )
    return _on_host(play(scenario))


def compiled(device, autodiff, options):
    """With SGD, so that the update is compiled too."""
    return routes(device, autodiff, "sgd", options, compile=True)


def weighted(device, dtype, autodiff, options):
    return _on_host(train(dtype, autodiff, {**options, "device": device, "bucket_size": 1024}))


def join_as_hosts():
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    os.environ.update(NCCL_HOSTID=f"host{fs.rank()}", NCCL_IB_DISABLE="1")
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl")


def two_levels(device, dtype, options):
    with on_hosts(*"aabb"):
        return weighted(device, dtype, "auto", options)


def late_stream(device, options):
    """One rank's GPU lags far behind its host, so only the order of streams keeps data right."""
    rule, make_optimizer = adamw_pair(eps=0.1)
    state = fs.init(network(), rule, device=device, bucket_size=1024, **options)
    plain = Plain(network().to(device), make_optimizer)

    def lag(_):
        if device == "cuda":
            torch.cuda._sleep(50_000_000)

    @fs.train_step(autodiff="autograd")
    def step(model, batch, late):
        loss, _ = masked_loss(model, batch)
        if late:
            loss.mean.register_hook(lag)
        return loss

    for number in range(4):
        batch = batch_for(number, device)
        state, _ = step(state, fs.shard_batch(batch), number % fs.world_size() == fs.rank())
        plain.step(masked_loss(plain.model, batch)[0].mean)
    plain.check(state)


def side_stream(device, options):
    """The middle of the model runs on a second stream, which lags in forward and in backward."""
    rule, make_optimizer = adamw_pair(eps=0.1)
    state = fs.init(mlp(), rule, device=device, bucket_size=1024, **options)
    plain = Plain(mlp().to(device), make_optimizer)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    @fs.train_step(autodiff="autograd")
    def step(model, batch):
        hidden = model[:2](batch["x"])
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            middle = model[2:4](hidden)
            middle.register_hook(lambda _: torch.cuda._sleep(50_000_000))
        main.wait_stream(side)
        return nn.functional.mse_loss(model[4](middle), batch["y"])

    batch = optree.tree_map(lambda tensor: tensor.to(device), regression())
    for _ in range(3):
        state, _ = step(state, fs.shard_batch(batch))
        plain.step(mse(plain.model, batch))
    plain.check(state)


def recurrent(device, precision, options):
    """cuDNN wants an LSTM's weights in one dtype, and copies them into one block."""

    def loss(model, x):
        model.flatten_parameters()
        return model(x)[0].float().square().mean()

    torch.manual_seed(0)
    model, x = nn.LSTM(8, 8, batch_first=True).to(device), torch.randn(8, 5, 8).to(device)
    rule, make_optimizer = sgd_pair()
    state = fs.init(model, rule, precision=precision, device=device, **options)
    plain, step = Plain(model, make_optimizer), fs.train_step(loss)
    for _ in range(3):
        state, metrics = step(state, fs.shard_batch(x))
        expected = loss(plain.model, x)
        torch.testing.assert_close(metrics.loss, expected.item(), rtol=0.02, atol=0)
        plain.step(expected)


def random_draws(device, autodiff):
    """Draws depend on the seed, step and microbatch alone, and spare the caller's generator."""

    @fs.train_step(microbatches=2, autodiff=autodiff)
    def step(model, batch, seen):
        noise = torch.rand(4, device=device)
        seen.append(noise)
        return model(nn.functional.dropout(batch)).mean() * noise.mean()

    def draws(seed, callers_seed):
        state, seen = fs.init(network(), seed=seed, device=device), []
        torch.manual_seed(callers_seed)
        expected = torch.rand(4, device=device)
        torch.manual_seed(callers_seed)
        for _ in range(2):
            state, _ = step(state, torch.ones(4, 8), seen)
        assert_identical(torch.rand(4, device=device), expected)
        return {tuple(noise) for noise in torch.stack(seen).tolist()}

    first = draws(0, 1)
    assert len(first) == 4
    assert first == draws(0, 2)
    assert first.isdisjoint(draws(1, 1))


def host_syncs(device, dtype, autodiff, rule, options):
    rule, _ = {"adamw": adamw_pair, "sgd": sgd_pair}[rule]()
    precision = fs.Precision(dtype)
    state = fs.init(network(), rule, ema=fs.EMA(0.9), precision=precision, device=device, **options)
    step = fs.train_step(masked_loss, microbatches=2, clip_norm=1.0, autodiff=autodiff)
    batch = fs.shard_batch(batch_for(0, device))
    state, _ = step(state, batch)  # Compiles the kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            state, metrics = step(state, batch)
        with unittest.TestCase().assertRaises(RuntimeError):  # Or the check would be blind.
            batch["x"].sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not metrics.skipped


def offload(device, options):
    """What the update needs is in host memory, and the GPU holds what `fs.plan` says."""
    model = mlp(sizes=(6, 1024, 1024, 1024, 3))
    shared = {"ema": fs.EMA(0.9), "precision": "bf16", "offload": True, "bucket_size": 1 << 16}
    cost = fs.plan(model, world_size=fs.world_size(), **shared).levels[options["shard"]]
    gc.collect()
    before = torch.cuda.memory_allocated()
    state = fs.init(model, device=device, **shared, **options)
    held = torch.cuda.memory_allocated() - before
    idle = sum(cost.parts[part] for part in ("weights", "frozen", "buffers", "transport"))
    # The caching allocator may hand out up to 1 MiB more than a large buffer asks for.
    assert idle <= held <= 1.05 * idle + (2 << 20), (held, idle)
    assert all(leaf["exp_avg"].is_cpu for leaf in state.opt_state.values())
    for leaf in state.trainable.values():
        assert (leaf.to_local() if fs.world_size() > 1 else leaf).is_pinned()


def from_disk(device, options):
    """A model on the meta device loads its slices, starts a missing leaf fresh, and trains."""
    tensors, names = mlp().state_dict(), ["0.weight", "4.bias"]
    del tensors["4.bias"]
    rule, make_optimizer = adamw_pair()
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/model.safetensors")
        blank = mlp().to("meta")
        state = fs.init(blank, rule, trainable=names, weights=folder, device=device, **options)
    plain = Plain(mlp().to(device), make_optimizer, trainable=names)
    plain.model[4].bias.data.copy_(fs.gather(state.trainable)["4.bias"])
    batch = optree.tree_map(lambda tensor: tensor.to(device), regression())
    for _ in range(2):
        state, _ = fs.train_step(mse, autodiff="autograd")(state, fs.shard_batch(batch))
        plain.step(mse(plain.model, batch))
    plain.check(state)


def recomputed_dropout(device, options):
    def trained(remat):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Tanh()) for _ in range(3)]
        model = nn.Sequential(*blocks, nn.Linear(6, 3))
        state = fs.init(model, remat=remat, device=device, bucket_size=64, **options)
        return snapshot(fs.train_step(mse, autodiff="autograd")(state, regression())[0])

    assert_identical(trained(True), trained(False))


def _on_host(tree):
    return optree.tree_map(torch.Tensor.cpu, tree)


def uploads(device):
    """Each blocks the host until the stream is idle."""
    for upload, waits in [
        (lambda x: torch.tensor([1.0, 2.0], device=x.device), 1),
        (lambda x: torch.ones(2).to(x.device), 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: x[torch.tensor([0, 1])], 1),
        (lambda x: x.clone().__setitem__(0, 1.0), 0),
        (lambda x: x.clone().__setitem__(x > 0, 1.0), 0),
        (lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True), 0),
    ]:
        step = fs.train_step(lambda model, b, f=upload: (f(b["x"]), mse(model, b))[1])
        found = fs.profile(step, fs.init(mlp(), device=device), regression()).host_reads
        assert found == waits, (upload, found)


def replicas(device, shard):
    """Each rank is a shard group of one."""
    fs.init(mlp(), device=device)  # Or the mesh would choose a GPU that may not exist.
    mesh = dist.init_device_mesh(device, (fs.world_size(), 1))
    state, _ = fs.train_step(mse)(fs.init(mlp(), mesh=mesh, shard=shard), regression())
    for name, full in fs.gather(state.trainable).items():
        assert abs(state.trainable[name].norm().item() - full.norm().item()) < 1e-5


class _FromTheLastRank(torch.autograd.Function):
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
        return _FromTheLastRank.forward(ctx, grad.contiguous(), -1)


def sent_gradients(device):
    """NCCL does not count sends, and a gradient that is sent must keep its sender's weight."""

    def loss(model, batch):
        return fs.Weighted(_FromTheLastRank.apply(model(batch["x"])).square().mean(), 1 + fs.rank())

    (rule, make_optimizer), size = sgd_pair(), fs.world_size()
    state, plain = fs.init(mlp(), rule, device=device), Plain(mlp().to(device), make_optimizer)
    state, _ = fs.train_step(loss, autodiff="autograd")(state, regression(4, fs.rank()))
    inputs = [regression(4, (rank - 1) % size)["x"].to(device) for rank in range(size)]
    losses = [weight * plain.model(x).square().mean() for weight, x in enumerate(inputs, 1)]
    plain.step(sum(losses) / sum(range(1, size + 1)))
    plain.check(state)
