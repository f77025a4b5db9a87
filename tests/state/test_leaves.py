"""Leaves and gradients act on several ranks as they do on one, and edits reach the next step."""

import copy
import io
import pickle
import warnings
from contextlib import suppress

import numpy as np
import optree
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import funcshard as fs
from funcshard.state.state import storage_of
from funcshard.state.take_up import edits_of
from tests.support.device import DEVICE, ON_GPU, assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot
from tests.support.pool import run_on

every_level = pytest.mark.parametrize("shard", LEVELS)
step = fs.train_step(mse)

# On three ranks, 4 rows leave the last with none, and 5 leave it short.
SHAPES = {"matrix": (4, 6), "tall": (5, 2), "row": (1, 3), "vector": (4,), "kernel": (3, 2, 2, 2)}
SHAPES |= {"scalar": (), "empty": (0, 3)}

# `x` is a leaf, `y` another of its shape, and `w` and `mask` are plain.
READS = """
x + y; x * w; w - x; 2 / x; x.lerp(w, 0.3); w.lerp(x, 0.3); x * w[:1]; x[:1] * y; x > w; x // 0.3
torch.where(mask, x, y); x.double(); x.half().sum(); x.to(torch.int32).sum(); x.clone()
x.abs().max(); x.sum(); x.mean(); x.max(); x.min(); x.abs().min(); x.prod(); x.std(); x.median()
x.argmax(); x.norm(); x.norm(1); x.norm(0); x.norm(-1); x.norm(float('inf')); x.norm(dim=0)
x.norm(keepdim=True); x.sum(0); x.mean(-1); x.max(0); x.amax(); x.isfinite().all(); (x > 9).any()
x.count_nonzero(); x.norm().item(); float(x.sum()); int(x.max() * 9); bool(x.sum() > 0)
f'{x.norm():.3f}'; str(x.max()); x.tolist(); x.numpy(); np.asarray(x); x.detach().cpu().numpy()
x.item(); len(x); list(x); x.numel(); torch.equal(x, y); torch.equal(x, x.clone())
torch.allclose(x, w); assert_close(x, x + 0); 0.5 in x; x[0]; x[-1]; x[1:3]; x[::2]; x[:, 1]
x[..., None]; x[None]; x[mask]; x[x > 0]; w[x > 0]; x[[0, 0]]; x.T if x.ndim == 2 else x
x.flatten(); x.flatten().sum(); x.view(-1)[1:].norm(); x.reshape(2, -1)
x.transpose(0, -1).reshape(-1); x.diagonal(); x.chunk(2); x.unbind(-1); x.view(torch.int32)
x.expand(2, *x.shape); x.squeeze(); x.flip(0); x.cumsum(0); x.softmax(0); x.sort(0); x.nonzero()
x.flatten().topk(2); x @ y.mT; nn.functional.linear(w, x); torch.cat([x, w]); torch.stack([x, y])
torch.linalg.svdvals(x); x.flatten().dot(y.flatten()); x.histc(3); x.tril(); x.unique()
x / x.norm(); torch.zeros_like(x); x.new_ones(2); x.new_ones(x.shape); torch.randn_like(x)
torch.bernoulli(x.sigmoid()); w.copy_(x); w.add_(x.sum()); torch.tensor([x.sum(), y.sum()])
x.clone().transpose_(0, -1); x.clone().unsqueeze_(0); torch.tensor([x.argmax()])
torch.tensor([x.any()]); torch.tensor(x); torch.as_tensor(x); copy.deepcopy(x)
pickle.loads(pickle.dumps(x)); torch._foreach_norm([x, w, y]); x.is_same_size(w)
torch._foreach_add([x, w], [y, x]); nn.utils.get_total_norm([x, y])
nn.utils.parameters_to_vector([x]); torch.complex(x, y).conj().imag
torch.func.grad(lambda v: (v * x).sum() + y.norm())(w); fs.ema_update({'a': w}, {'a': x}, 0.9)
fs.ema_update({'a': x}, {'a': w}, torch.tensor(0.9))
"""
EDITS = """
x[:2].clamp_(0, 0.5); x[-1].zero_(); x[1::2].mul_(2); x[:, :1].add_(1); x.flatten()[1:5].fill_(7)
x[mask] = w[mask]; x[x > 0] = 0; x[0] = 1; x[...] = w; x[:1] = y[-1:]; x[[0, -1]] = 2.0
x[0, 1] += 1; x.mul_(mask); x.masked_fill_(mask, 0); x.copy_(w); x.add_(w[0]); x.lerp_(y, 0.5)
x.div_(x.norm()); x.data.mul_(2); x.data[:1].zero_(); x.detach()[1:].neg_(); x.data = w
x.data = x.data * 2; x.abs_(); x.mT.mul_(w.mT); x.diagonal().fill_(3); x.fill_diagonal_(2)
x.tril_(); x.renorm_(2, 0, 0.5); x.index_fill_(0, torch.tensor([0]), 5); x.masked_scatter_(mask, w)
x.copy_(x.flip(0)); x.cumsum_(0); torch.add(y, w, out=x); torch.cumsum(w, 0, out=x)
[row.add_(i) for i, row in enumerate(x)]; x.normal_(); x.uniform_(); x.bernoulli_(0.5)
x[1:].exponential_(); x.add_(torch.rand_like(x)); nn.init.zeros_(x); nn.init.constant_(x, 2)
nn.init.eye_(x); nn.init.dirac_(x); nn.init.orthogonal_(x); nn.init.xavier_normal_(x)
nn.init.kaiming_uniform_(x); nn.init.trunc_normal_(x); nn.init.sparse_(x, 0.5)
torch._foreach_mul_([x, y], 2); torch._foreach_lerp_([x, w], [w, y], 0.5)
torch._foreach_copy_([x], [w])
torch._foreach_addcmul_([x, y], [w, w], [w, x], torch.tensor([2.0, 3.0]))
torch._foreach_zero_([x[:1], y]); x.grad = y; x.clone().zero_(); x.flip(0).zero_(); x[mask].zero_()
p = nn.Parameter(x); (p * p).sum().backward(); nn.utils.clip_grad_norm_(p, 0.1); y.copy_(p.grad)
"""


def programs(table):
    """A line that sets `p` is one program."""
    lines = table.strip().splitlines()
    return [each for line in lines for each in ([line] if "p = " in line else line.split("; "))]


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    return on_device({n: torch.randn(shape, generator=generator) for n, shape in SHAPES.items()})


def outcome(code, x, y, w):
    """What `code` returns and leaves behind, in plain tensors, or that it raised."""
    scope = {module.__name__: module for module in (copy, pickle, torch)}
    scope |= {"np": np, "nn": nn, "fs": fs, "assert_close": assert_close}
    scope |= {"x": x, "y": y, "w": w, "mask": w > 0}
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = eval(code, scope) if code in programs(READS) else exec(code, scope)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return "raised"
    return fs.gather([result, x, y, w])


def assert_same(actual, expected, code):
    found, wanted = optree.tree_leaves(actual), optree.tree_leaves(expected)
    assert len(found) == len(wanted), (code, actual, expected)
    for one, other in zip(found, wanted, strict=True):
        if isinstance(other, str):
            assert one == other, code
        else:
            close = {"rtol": 1e-5, "atol": 1e-5, "equal_nan": True}
            assert_close(one, other, **close, msg=lambda text: f"{code}: {text}")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("table", [READS, EDITS], ids=["reads", "edits"])
def test_operators_give_what_they_give_on_one_rank(table):
    state = fs.init(nn.ParameterDict(values(0)), ema=fs.EMA(0.5))
    for number, code in enumerate(programs(table)):
        expected = {name: outcome(code, *(values(s)[name] for s in range(3))) for name in SHAPES}
        names = [name for name in SHAPES if expected[name] != "raised"]
        if ON_GPU and not names:  # It needs a tensor on the host.
            continue
        for name in (names[0], list(SHAPES)[1 + number % (len(SHAPES) - 1)]):
            x, y, w = (values(seed)[name] for seed in range(3))
            actual = outcome(code, state.trainable[name].copy_(x), state.ema[name].copy_(y), w)
            assert_same(actual, expected[name], f"{code} on the {name}")


def test_a_slice_is_clamped_on_two_ranks_as_on_one():
    def clamped():
        state = fs.init(nn.ParameterDict({"weight": torch.ones(4)}))
        state.trainable["weight"][:2].clamp_(0, 0.5)
        return fs.eval_step(lambda model, _: model.weight.sum())(state, torch.ones(1)).loss

    assert run_on(2, clamped) == [3, 3]


def edit(params, wholes):
    """Each leaf is changed in another way."""
    params["0.weight"][:3].clamp_(0, 0.1)
    params["0.bias"].data.mul_(2)
    params["2.weight"][wholes["2.weight"] > 0] = 0.25
    params["2.bias"].data = params["2.bias"].data + 1
    params["4.weight"].detach()[-1].data.zero_()
    nn.init.constant_(params["4.bias"], 0.5)


@pytest.mark.ranks(1, 3)
@every_level
@pytest.mark.parametrize("trainable", ["*", "4.bias"])
def test_edits_of_trainable_and_frozen_leaves_reach_the_next_step(shard, trainable):
    rule, optimizer = sgd_pair()
    state = fs.init(mlp(), rule, shard=shard, trainable=trainable)
    plain, wholes = Plain(mlp(), optimizer, trainable=list(state.trainable)), mlp().state_dict()
    held = state.trainable | state.frozen
    for number in range(3):
        edit(held if number else state.trainable | state.frozen, wholes)
        with torch.no_grad():
            edit(dict(plain.model.named_parameters()), wholes)
        state, _ = step(state, fs.shard_batch(regression()))
        plain.step(mse(plain.model, regression()))
    plain.check(state)


@pytest.mark.parametrize(
    "way",
    [
        lambda leaf: leaf.data,
        pytest.param(lambda leaf: leaf.numpy(), marks=pytest.mark.cpu("NumPy")),
    ],
)
def test_one_process_follows_writes_that_torch_does_not_count(way):
    state = fs.init(nn.Linear(1, 1, bias=False), fs.optim.sgd(0), precision="bf16")
    weigh = fs.train_step(lambda model, _: model.weight.sum())
    memory = way(state.trainable["weight"])
    for value in (2, 3):
        memory[0, 0] = value
        if value == 3:
            del memory
        state, metrics = weigh(state, torch.ones(1))
        assert metrics.loss == value
    assert not edits_of(storage_of(state))  # With nothing held, a step has nothing to do.


def test_a_leaf_keeps_its_shape():
    state = fs.init(mlp())
    state.trainable["0.bias"].data = torch.ones(2)
    with pytest.raises(ValueError, match=r"trainable\['0.bias'\] was given the shape \(2,\)"):
        step(state, regression())
    assert_identical(state.trainable["0.bias"], mlp()[0].bias)
    step(state, regression())


@pytest.mark.ranks(2)
def test_a_leaf_is_a_dtensor_to_code_that_knows_them():
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    state, whole = fs.init(mlp(), precision="bf16"), mlp()[0].weight.detach()
    leaf = state.trainable["0.weight"]
    assert all(isinstance(each, DTensor) for each in (leaf, leaf * 2, leaf[1], leaf.norm()))
    assert_close(leaf.norm().full_tensor(), whole.norm())
    assert_close(leaf.flatten().to_local(), whole.chunk(2)[fs.rank()].flatten())
    assert_close(leaf.redistribute(placements=[Replicate()]).to_local(), whole)
    for placement in (Shard(0), Shard(1), Replicate()):
        theirs = distribute_tensor(whole.clone(), leaf.device_mesh, [placement])
        assert_close(fs.gather(theirs * leaf), whole**2)
        assert_close(fs.gather(theirs.add_(leaf)), whole * 2)
    with pytest.raises(ValueError, match="read-only"):
        leaf.numpy()[0] = 1
    with pytest.raises(ValueError, match="one tensor over all ranks"):
        dist.all_reduce(leaf)
    assert_close(
        fs.gather(torch.compile(lambda x: x[:2] * 2, backend="aot_eager")(leaf)), whole[:2] * 2
    )

    if fs.rank() == 1:
        assert "local_tensor" in repr(leaf) and "(6,)" in f"{leaf[0]}"
        leaf.to_local().zero_()
    count = fs.eval_step(lambda model, _: model[0].weight.count_nonzero().float())
    assert count(state, torch.ones(1)).loss == 30


@pytest.mark.ranks(2)
def test_a_read_on_one_rank_alone_raises_on_all_and_names_the_leaf():
    state = fs.init(mlp(), timeout=60)
    _, grads = fs.value_and_grad(mse)(state, regression())
    reads = [lambda: grads["0.bias"].norm(), state.trainable["0.bias"].tolist]
    reads += [grads["0.bias"].full_tensor, lambda: torch.save(grads, io.BytesIO())]
    for read in reads:
        with pytest.raises(RuntimeError, match=r"of the sharded .*0\.(bias|weight).*fs.rank"):
            read() if fs.rank() == 0 else step(state, regression())
    twins = state.trainable["0.bias"], grads["0.bias"]
    with pytest.raises(RuntimeError, match="different calls"):
        twins[fs.rank()].sum()
    step(state, regression())


@pytest.mark.ranks(2)
def test_ranks_that_gather_different_trees_of_the_same_shapes_are_told():
    state, other = (fs.init(mlp(), ema=fs.EMA(0.9), timeout=60) for _ in range(2))
    weight = state.trainable["0.weight"]
    for twins in [
        (state.trainable, state.ema),
        (state.trainable, other.trainable),
        (weight[:, :1], weight[:, 1:2]),
    ]:
        with pytest.raises(RuntimeError, match="different calls"):
            fs.gather(twins[fs.rank()])
    with pytest.raises(RuntimeError, match="different calls"):
        (state, other)[fs.rank()].trainable["0.bias"].sum()


def test_a_read_that_the_other_rank_never_joins_ends_at_the_timeout():
    def read_alone():
        state = fs.init(mlp(), timeout=1)
        if fs.rank() == 0:
            state.trainable["0.bias"].sum()
        with suppress(RuntimeError):
            dist.barrier()

    with pytest.raises(RuntimeError, match=r"sum of the sharded .* every rank must run it"):
        run_on(2, read_alone)


@pytest.mark.ranks(2)
def test_an_edit_of_sharded_rows_on_one_rank_alone_raises(tmp_path):
    state = fs.init(mlp(), ema=fs.EMA(0.5))
    for field, use in [("trainable", lambda: step(state, regression())), ("ema", state.clone)]:
        if fs.rank() == 0:
            getattr(state, field)["0.bias"].zero_()
        with pytest.raises(ValueError, match=rf"Some ranks edited state.{field}\['0.bias'\]"):
            use()
    _, grads = fs.value_and_grad(mse)(state, regression())
    if fs.rank() == 1:
        grads["0.bias"].mul_(2)
        state.opt_state["0.bias"]["exp_avg"].add_(1)
    with pytest.raises(ValueError, match=r"Some ranks edited state.opt_state"):
        fs.save(state, tmp_path)
    with pytest.raises(ValueError, match="Some ranks edited the gradients"):
        fs.apply_gradients(state, grads)
    assert state.step == 0


def with_scalar_and_buffer():
    model = mlp()
    model.gain = nn.Parameter(torch.tensor(1.0))
    model.register_buffer("shift", torch.zeros(()))
    return model


@pytest.mark.ranks(3)
def test_an_edit_of_what_all_ranks_hold_reaches_them_from_the_lowest_that_made_it():
    state = fs.init(with_scalar_and_buffer(), trainable="gain")
    if fs.rank() > 0:
        for leaf in (state.frozen["0.bias"], state.buffers["shift"], state.trainable["gain"]):
            leaf.fill_(fs.rank() + 1)
        state.opt_state["gain"]["step"].fill_(fs.rank() + 1)
    total = fs.train_step(lambda model, _: model[0].bias.mean() + model.shift + model.gain)
    state, metrics = total(state, torch.ones(1))
    assert metrics.loss == pytest.approx(6)
    assert state.opt_state["gain"]["step"] == 3

    state.frozen["0.bias"].zero_()
    if fs.rank() == 1:  # That edit does not make this a call for all ranks.
        with fs.bind(state) as model:
            assert not model[0].bias.any()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_an_edited_frozen_leaf_is_saved_where_the_others_are_left_out(shard, tmp_path):
    state = fs.init(mlp(), trainable="4.*", shard=shard)
    state.frozen["0.weight"][1:].mul_(2)
    fs.save(state, tmp_path, frozen=False)
    loaded = fs.load(tmp_path, like=fs.init(mlp(), trainable="4.*", shard=shard))
    assert_identical(snapshot(loaded), snapshot(state))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("shard", "autodiff"), [("grads", "func"), ("params", "autograd")])
def test_a_loss_reads_the_leaves_of_another_state(shard, autodiff):
    def anchored(model, batch, anchor):
        gap = (model[0].weight - anchor["0.weight"]).square().sum()
        return (
            mse(model, batch) * anchor["4.bias"].norm()
            + gap
            + (batch["x"] @ anchor["0.weight"].T).mean()
        )

    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard=shard)
    other = fs.init(mlp(seed=1)).trainable
    state, _ = fs.train_step(anchored, autodiff=autodiff)(
        state, fs.shard_batch(regression()), other
    )
    plain.step(anchored(plain.model, regression(), mlp(seed=1).state_dict()))
    plain.check(state)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("offload", [False, True])
def test_replicas_stay_equal_when_ranks_have_different_seeds(offload):
    state = fs.init(mlp(), mesh=init_device_mesh(DEVICE, (2, 2)), offload=offload)
    torch.manual_seed(fs.rank())
    state.trainable["0.weight"].add_(torch.randn(10, 6, device=DEVICE))
    _, grads = fs.value_and_grad(mse)(state, regression())
    noisy = {name: grad + torch.randn_like(grad) for name, grad in grads.items()}
    state, _ = fs.apply_gradients(state, noisy)
    flat = torch.cat([leaf.flatten() for leaf in fs.gather(state.trainable).values()])
    first = flat.clone()
    dist.broadcast(first, 0)
    assert_identical(flat, first)
