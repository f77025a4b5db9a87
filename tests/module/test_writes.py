"""A write to a weight in forward lands, as under DDP. Ranks that then differ raise."""

import copy
import io
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcshard as fs
from funcshard.step import writes
from tests.support.device import ON_GPU, assert_close, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, sgd_pair, snapshot
from tests.support.signals import on_all_ranks
from tests.support.torchscript import needs_torchscript


def set_row(weight):
    weight.data[0] = 0.25


def add_to_element(weight):
    weight.data[0, 1] += 1


def set_data(weight):
    weight.data = weight.data * 0.5


WRITES = {
    "row": set_row,
    "element": add_to_element,
    "set data": set_data,
    "in place": lambda weight: weight.mul_(0.5),
    "data of a view": lambda weight: weight.t()[1:].unbind()[0].data.fill_(0.5),
    "out": lambda weight: torch.mul(weight, 0.5, out=weight.data),
    "foreach": lambda weight: torch._foreach_mul_([weight], 0.5),
    "init": nn.init.eye_,
    "inplace=True": lambda weight: F.relu(weight, inplace=True),
    "operator": lambda weight: torch.ops.aten.mul_.Scalar(weight.data, 0.5),
    "batch norm": lambda weight: F.batch_norm(
        torch.eye(6).to(weight), *weight.data[:2], training=True
    ),
    "instance norm": lambda weight: F.instance_norm(
        torch.eye(6).to(weight)[None], *weight.data[:2]
    ),
}


def writing(write):
    def loss_fn(model, batch, now=True):
        if now:
            with torch.no_grad():
                write(model[0].weight)
        return mse(model, batch)

    return loss_fn


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("pair", [sgd_pair, adamw_pair])
@pytest.mark.parametrize("trainable", [None, ["2.weight"]])
def test_a_write_on_a_later_step(shard, pair, trainable):
    for write in WRITES.values():
        (rule, optimizer), model, batch = pair(), mlp(), regression()
        loss_fn, plain = writing(write), Plain(model, optimizer, trainable=trainable, ema=0.5)
        state = fs.init(model, rule, shard=shard, trainable=trainable, ema=fs.EMA(0.5))
        step, clone = fs.train_step(loss_fn), state.clone()
        for now in (False, True, False):
            state, _ = step(state, fs.shard_batch(batch), now)
            plain.step(loss_fn(plain.model, batch, now))
        plain.check(state, frozen_atol=1e-7 * ON_GPU)  # A GPU rounds the write otherwise.
        assert_close(dict(model.state_dict()), dict(plain.model.state_dict()))
        assert_identical(
            fs.gather(clone.trainable), {n: mlp().get_parameter(n) for n in state.trainable}
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("write", "options", "reason"),
    [
        (lambda w: w.data[fs.rank()].fill_(1), {}, "different values"),
        (lambda w: w.data[fs.rank()].fill_(1), {"shard": "params"}, "different values"),
        (lambda w: fs.rank() and w.data.zero_(), {"trainable": "2.*"}, "not all of them"),
        (lambda w: fs.rank() and w.detach().zero_(), {"trainable": "2.*"}, "not all of them"),
        (set_row, {"precision": "bf16"}, "16-bit"),
        (lambda w: setattr(w, "data", w.data[:, :] * 2), {"precision": "fp16"}, "16-bit"),
    ],
)
def test_a_write_that_cannot_be_kept_raises_and_leaves_the_ranks_alike(write, options, reason):
    state = fs.init(mlp(), **options)
    with pytest.raises(ValueError, match=rf"wrote to 0\.weight.*{reason}"):
        fs.train_step(writing(write))(state, regression())
    step, copy_of_it = fs.train_step(mse), state.clone()
    assert state.step == 0
    assert_identical(*(snapshot(step(each, regression())[0]) for each in (state, copy_of_it)))
    with fs.bind(state.latest()) as model:
        assert_identical(*on_all_ranks(model[0].weight.clone()))


@pytest.mark.ranks(1, 2)
def test_a_clone_keeps_the_frozen_weights_that_forward_writes_to():
    state = fs.init(mlp(), trainable="2.*")
    before = snapshot(state)
    new, _ = fs.train_step(writing(set_row), donate=False)(state, regression())
    assert_identical(snapshot(state), before)
    assert new.frozen["0.weight"][0].tolist() == [0.25] * 6


def test_a_write_that_torch_func_lets_pass_before_it_refuses_names_the_option():
    def loss_fn(model, batch):
        with torch.no_grad():
            torch.mul(model[0].weight, 0.5, out=model[0].weight)
        model(batch["x"]).detach().cpu().numpy()
        return mse(model, batch)

    with pytest.raises(RuntimeError, match=r'written to 0\.weight.*autodiff="autograd"'):
        fs.train_step(loss_fn)(fs.init(mlp()), regression())


@pytest.mark.ranks(1, 2)
def test_a_write_is_not_made_twice_when_torch_func_refuses():
    def loss_fn(model, batch):
        model.calls += 1
        if model.calls == 2:
            model[0].weight.data.mul_(2)
            model[0].bias.data = model[0].bias.data + 1
        return mse(model, batch)

    model, (rule, optimizer) = mlp(), sgd_pair()
    model.calls = 0
    plain, state, step = Plain(model, optimizer), fs.init(model, rule), fs.train_step(loss_fn)
    for engine in ("func", "autograd", "autograd"):
        state, metrics = step(state, fs.shard_batch(regression()))
        plain.step(loss_fn(plain.model, regression()))
        assert metrics.engine == engine
    plain.check(state)


def test_microbatches_may_each_renormalise_the_rows_that_they_use():
    torch.manual_seed(0)
    model, (rule, optimizer) = nn.Embedding(6, 4, max_norm=0.5), sgd_pair(lr=1)
    plain, state = Plain(model, optimizer), fs.init(model, rule)
    step = fs.train_step(lambda m, ids: (m(ids) - 1).square().mean(), microbatches=2)
    for ids in torch.randint(6, (4, 6)):
        state, _ = step(state, ids)
        plain.step((plain.model(ids) - 1).square().mean())
    plain.check(state)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_writes_that_change_nothing_are_let_be(precision):
    def loss_fn(model, batch):
        weight, kept = model[0].weight, model[0].weight.data
        weight.data.clamp_(-10, 10)
        weight.data = kept * 2
        weight.data = kept
        model[2].bias.data = model[2].bias.data.double()  # Only a cast, as bitsandbytes makes.
        return model[:2](batch["x"]).sum() + model[2].bias.sum()

    def without(model, batch):
        return model[:2](batch["x"]).sum() + model[2].bias.double().sum()

    def trained(fn):
        state = fs.init(mlp(), precision=precision, trainable="0.*")
        return snapshot(fs.train_step(fn)(state, regression())[0])

    assert_identical(trained(loss_fn), trained(without))


@pytest.mark.ranks(1, 2)
def test_a_teacher_in_another_state_follows_its_student(tmp_path):
    def loss_fn(student, batch, teacher):
        for key, query in zip(teacher.parameters(), student.parameters(), strict=True):
            key.data = key.data * 0.9 + query.data * 0.1
        return mse(student, batch) + F.mse_loss(student(batch["x"]), teacher(batch["x"]))

    rule, optimizer = sgd_pair()
    plain, reference = Plain(mlp(), optimizer), mlp(1).requires_grad_(False)
    state, teacher = fs.init(mlp(), rule), fs.init(copy.deepcopy(reference))
    step = fs.train_step(loss_fn)
    for _ in range(3):
        state, _ = step(state, fs.shard_batch(regression()), teacher)
        plain.step(loss_fn(plain.model, regression(), reference))
    plain.check(state)
    fs.save(teacher, tmp_path)
    loaded = fs.load(tmp_path, like=fs.init(mlp(1).requires_grad_(False)))
    assert_close(fs.gather(loaded.frozen), dict(reference.named_parameters()))


@pytest.mark.ranks(1, 2)
def test_a_write_in_value_and_grad_lands():
    loss_fn, (rule, optimizer) = writing(add_to_element), sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule)
    for _ in range(2):
        _, grads = fs.value_and_grad(loss_fn)(state, fs.shard_batch(regression()))
        loss = loss_fn(plain.model, regression())
    state, _ = fs.apply_gradients(state, grads)
    plain.step(loss)
    plain.check(state)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("trainable", ["*", "2.*"])
@pytest.mark.parametrize("weights", ["params", "ema"])
def test_a_write_in_an_evaluation_or_in_bind(shard, trainable, weights):
    def fresh():
        return fs.init(mlp(), shard=shard, trainable=trainable, ema=fs.EMA(0.9))

    def written(state):
        tree = state.ema if weights == "ema" else state.trainable
        return fs.gather((state.frozen | tree)["0.weight"])

    for write in (add_to_element, set_data):
        loss_fn, reference, state = writing(write), mlp(), fresh()
        expected, before = loss_fn(reference, regression()).item(), snapshot(state)
        evaluate = fs.eval_step(loss_fn, weights=weights)
        assert evaluate(state, regression()).loss == pytest.approx(expected)
        if weights == "ema":
            assert_identical(snapshot(state), before)
        else:
            assert_identical(written(state), reference[0].weight)

        state = fresh()
        refusal = pytest.raises(ValueError, match=r"wrote to 0\.weight")
        outcome = refusal if fs.world_size() > 1 else nullcontext()
        with outcome, fs.bind(state, weights=weights) as model:
            loss_fn(model, on_device(regression()))
        assert_identical(written(state), (mlp() if fs.world_size() > 1 else reference)[0].weight)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("trainable", ["*", "*attention*"])
def test_rwkv_rescales_its_weights_for_evaluation_alone(shard, trainable):
    from transformers import RwkvConfig, RwkvForCausalLM

    torch.manual_seed(0)
    config = RwkvConfig(vocab_size=11, hidden_size=8, num_hidden_layers=2, rescale_every=1)
    model, ids = RwkvForCausalLM(config), on_device(torch.randint(11, (2, 4)))
    for param in model.parameters():
        nn.init.normal_(param, std=0.5)

    def loss_fn(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    state = fs.init(model, shard=shard, trainable=trainable, ema=fs.EMA(0.9))
    before, expected = snapshot(state), loss_fn(copy.deepcopy(model).eval(), ids).item()
    for weights in ("ema", "params"):
        evaluate = fs.eval_step(loss_fn, weights=weights, microbatches=2)
        assert evaluate(state, ids).loss == pytest.approx(expected)
        with fs.bind(state, weights=weights) as bound:
            assert loss_fn(bound, ids).item() == pytest.approx(expected)
    metrics = fs.value_and_grad(loss_fn)(state, ids)[0][0]
    assert metrics.loss == pytest.approx(loss_fn(model, ids).item())
    assert_identical(snapshot(state), before)


@needs_torchscript
def test_a_write_by_torchscript_lands():
    class Halving(nn.Linear):
        def forward(self, x):
            self.bias.detach().mul_(0.5)
            return F.linear(x, self.weight, self.bias)

    state = fs.init(torch.jit.script(Halving(2, 2)), trainable="weight")
    expected = state.frozen["bias"] / 2
    state, _ = fs.train_step(lambda model, x: model(x).sum())(state, torch.ones(1, 2))
    assert_identical(state.frozen["bias"], expected)


def test_bound_weights_pass_for_plain_ones():
    class Image(torch.Tensor):
        pass

    reference = on_device(mlp())
    with fs.bind(fs.init(mlp())) as model:
        weight = model[0].weight
        assert type(model(on_device(regression()["x"]).as_subclass(Image))) is Image
        assert type(weight * 2) is type(copy.deepcopy(weight.data)) is torch.Tensor
        assert repr(weight) == repr(reference[0].weight.requires_grad_(False))
        assert_identical(weight.detach(), reference[0].weight)
        assert_identical(nn.Parameter(weight), reference[0].weight)
        type(weight)(weight.clone()).data.zero_()
        weight.clone().zero_()
        torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert_identical(torch.load(file, weights_only=True), reference.state_dict())


def test_torchs_encoder_keeps_its_fused_path():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1), torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with fs.bind(fs.init(model)) as bound:
        found = bound(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_identical(found, model.eval()(x, src_key_padding_mask=padding))


def test_code_that_the_user_compiled_is_noticed_too():
    product = torch.compile(torch.matmul, backend="aot_eager", fullgraph=True)

    def loss_fn(model, batch, now):
        if now:
            model[0].weight.data[0] += 1
        return mse(model, batch) + product(batch["x"], model[0].weight.t()).mean()

    rule, optimizer = sgd_pair()
    plain, state = (
        Plain(mlp(), optimizer, trainable=["2.bias"]),
        fs.init(mlp(), rule, trainable="2.bias"),
    )
    step = fs.train_step(torch.compile(loss_fn, backend="aot_eager"), autodiff="autograd")
    for now in (False, True, False):
        state, _ = step(state, regression(), now)
        plain.step(loss_fn(plain.model, regression(), now))
    plain.check(state)


def test_a_checksum_takes_its_weight_in_chunks_and_tells_them_apart(monkeypatch):
    weight = torch.randn(4, 25)
    whole = writes._checksum(weight)
    monkeypatch.setattr(writes, "_CHUNK", 50)
    with mock.patch("torch.arange", wraps=torch.arange) as arange:
        assert writes._checksum(weight) == whole != writes._checksum(weight.flip(0))
    assert {len(range(*call.args)) for call in arange.call_args_list} == {50}
