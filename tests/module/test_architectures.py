"""Models that others wrote train with no edit and no flag."""

import copy
import io
from collections import OrderedDict, deque, namedtuple
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import funcshard as fs
from funcshard.module import gathered
from funcshard.module.lazy import Lazy
from tests.support.architectures import CASES, CHECKPOINTED, TEXT, build, tokens
from tests.support.device import DEVICE, ON_GPU, assert_close, on_device
from tests.support.mixed import update_error
from tests.support.plain import LEVELS, Plain, sgd_pair

Pair = namedtuple("Pair", "hidden label")


def reference(model, make_optimizer):
    plain = Plain(on_device(copy.deepcopy(model)), make_optimizer, copied=False)
    for module in plain.model.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = False  # The same gradient, in the form that weight decay needs.
    return plain


def plain_step(plain, loss_fn, batch, dtype=None):
    """Batch statistics and contrastive losses depend on the split, so this splits as ranks do."""
    buffers = [
        (module, name, buffer)
        for module in plain.model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    loss = 0.0
    rows = torch.arange(len(next(iter(batch.values()))))
    for share in reversed(rows.tensor_split(fs.world_size())):  # Rank 0's buffers stay.
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            mean = loss_fn(plain.model, on_device({k: v[share] for k, v in batch.items()}))
        loss = loss + mean.float() * len(share) / len(rows)
    return loss.item(), plain.step(loss)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def can_be_saved(model):
    try:
        saved_and_loaded(model)
    except (RuntimeError, AttributeError):  # torch refuses parametrizations and local hooks.
        return False
    return True


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch_and_so_does_the_module(name, shard):
    model, draw, loss_fn = build(name)
    own = dict(model.named_parameters())
    rule, make_optimizer = sgd_pair()
    plain = reference(model, make_optimizer)
    state, step = fs.init(model, rule, shard=shard), fs.train_step(loss_fn)
    for _ in range(2):
        batch = draw()
        state, metrics = step(state, fs.shard_batch(batch))
        expected = plain_step(plain, loss_fn, batch)
        assert (metrics.loss, metrics.grad_norm) == pytest.approx(expected, rel=1e-4)
        assert metrics.unused == plain.unused
    plain.check(state, buffers=True)
    if shard != "params" and not (ON_GPU and name in ("lstm", "gru")):  # cuDNN needs addresses.
        assert metrics.engine == ("autograd" if name in CHECKPOINTED else "func")

    assert all(p is own[key] and p.grad is None for key, p in model.named_parameters())
    batch = on_device(batch)
    with torch.no_grad():  # Weight norm keeps a tensor with a graph, which cannot be copied.
        assert_close(loss_fn(model, batch), loss_fn(plain.model, batch), rtol=1e-3, atol=1e-4)
    models = [copy.deepcopy(model), model]
    if can_be_saved(plain.model):
        models.append(saved_and_loaded(model))
    expected = loss_fn(plain.model, batch)
    for other in models:
        assert_close(loss_fn(other, batch), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CASES)
def test_bf16_agrees_with_plain_autocast(name):
    model, draw, loss_fn = build(name)
    rule, make_optimizer = sgd_pair(0.01, weight_decay=0.0)
    plain = reference(model, make_optimizer)
    state, step = fs.init(model, rule, precision="bf16"), fs.train_step(loss_fn)
    start = fs.gather(state.trainable)
    for _ in range(2):
        batch = draw()
        with torch.backends.mkldnn.flags(name != "lstm"):  # It has none for bf16 on older CPUs.
            loss, _ = plain_step(plain, loss_fn, batch, torch.bfloat16)
            state, metrics = step(state, fs.shard_batch(batch))
        assert metrics.loss == pytest.approx(loss, rel=0.02)
    assert update_error(state, plain, start) < 0.1


def test_only_layer_weights_and_large_leaves_compute_in_16_bits():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(4, 4),
            "spectral": nn.utils.spectral_norm(nn.Linear(256, 256, bias=False)),
            "weight_norm": nn.utils.parametrizations.weight_norm(nn.Linear(256, 256)),
            "bare": nn.ParameterDict(
                {"gate": torch.ones(4, 4), "experts": torch.ones(4, 128, 128)}
            ),
        }
    )
    with fs.bind(fs.init(model, precision="bf16")) as bound:
        narrow = {name for name, p in bound.named_parameters() if p.dtype == torch.bfloat16}
    assert narrow == {"linear.weight", "bare.experts"}


class Hoarder(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("lazy", None)
        self.taps, self.recent = OrderedDict(), deque(maxlen=2)

    def forward(self, input):
        self.last = hidden = super().forward(input)
        self.lazy = hidden.detach()
        self.taps["block"] = [Pair(hidden, "output")]
        self.recent.append(hidden)
        return hidden


def test_activations_that_a_module_keeps_from_torch_func_can_be_copied_and_saved():
    model, batch = Hoarder(), torch.randn(3, 2)
    step = fs.train_step(lambda model, batch: model(batch).sum(), autodiff="func")
    step(fs.init(model, fs.optim.sgd(0.0)), batch)
    expected = nn.functional.linear(on_device(batch), model.weight, model.bias)
    for other in (copy.deepcopy(model), saved_and_loaded(model)):
        for kept in (other.last, other.lazy, other.taps["block"][0].hidden, other.recent[0]):
            assert_close(kept, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("refused", [False, True])
def test_a_rotary_buffer_that_grows_with_the_sequence(refused):
    """`forward` replaces the buffer, and notes in a plain attribute that it has done so."""

    def loss_fn(model, ids):
        loss = model(ids, labels=ids).loss
        if refused:
            loss.detach().cpu().numpy()
        return loss

    torch.manual_seed(0)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    options = {"max_position_embeddings": 2, "rope_parameters": rope, "initializer_range": 0.3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, **options))
    rule, make_optimizer = sgd_pair()
    plain = reference(model, make_optimizer)
    state, step = fs.init(model, rule), fs.train_step(loss_fn)
    for _ in range(2):
        batch = tokens()
        state, metrics = step(state, fs.shard_batch(batch))
        plain.step(loss_fn(plain.model, on_device(batch)))
    assert metrics.engine == ("autograd" if refused else "func")
    plain.check(state, buffers=True)


def test_a_step_that_is_repeated_on_autograd_gets_each_hidden_state_once():
    """transformers registers hooks for them in the first forward, and notes that in a flag."""

    def loss_fn(model, ids):
        output = model(ids, labels=ids, output_hidden_states=True)
        counts.append(len(output.hidden_states))
        output.loss.detach().cpu().numpy()
        return output.loss

    model, counts = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)), []
    assert fs.train_step(loss_fn)(fs.init(model), tokens())[1].engine == "autograd"
    assert counts == [model.config.num_hidden_layers + 1] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_recurrent_kernel_never_gets_a_sharded_weight(kind):
    def copied(value, stock=gathered._copied):
        seen.append(type(result := stock(value)))
        return result

    torch.manual_seed(0)
    seen, model, x = [], kind(4, 4), torch.randn(3, 2, 4)
    (expected := model(x)[0].square().mean()).backward()
    norm = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
    model.zero_grad()
    step = fs.train_step(lambda model, x: model(x)[0].square().mean())
    with mock.patch.object(gathered, "_copied", copied):
        metrics = step(fs.init(model, shard="params"), x)[1]
    assert (metrics.loss, metrics.grad_norm) == pytest.approx((expected.item(), norm.item()), 1e-3)
    assert seen.count(torch.Tensor) >= 6 and not any(issubclass(each, Lazy) for each in seen)
