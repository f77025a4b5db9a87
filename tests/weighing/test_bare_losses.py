"""A bare loss means what it means on the whole batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

import funcshard as fs
from tests.support import losses
from tests.support.losses import DYNAMIC, MIXED, NONLINEAR, STATIC, loss_fn, padded, tagger
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot


def check(loss, batches, build=tagger, shard="grads", **options):
    """Steps and evaluations give plain PyTorch's loss and weights."""
    rule, optimizer = sgd_pair(0.002)
    plain, state = Plain(build(), optimizer), fs.init(build(), rule, shard=shard)
    step = fs.train_step(loss, **options)
    evaluate = fs.eval_step(
        loss, **{k: options[k] for k in options.keys() & {"microbatches", "capture"}}
    )
    for batch in batches:
        expected = loss(plain.model, batch)
        found = evaluate(state, fs.shard_batch(batch))
        state, metrics = step(state, fs.shard_batch(batch))
        norm = plain.step(expected)
        assert (found.loss, metrics.loss, metrics.grad_norm) == pytest.approx(
            (expected.item(), expected.item(), norm), rel=1e-4
        )
    plain.check(state)
    return metrics


@pytest.mark.parametrize("name", STATIC | DYNAMIC)
def test_over_microbatches(name):
    for microbatches, autodiff in [(2, "autograd"), (4, "auto"), (3, "auto"), (8, "autograd")]:
        batches = [padded(), padded(7, seed=1)]
        metrics = check(loss_fn(name), batches, microbatches=microbatches, autodiff=autodiff)
        assert metrics.weight == 7


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("shard", LEVELS)
def test_over_ranks(shard):
    for name in [
        "tokens and a penalty",
        "sum",
        "a sum and a penalty",
        "selected",
        "a sum over len",
    ]:
        check(loss_fn(name), [padded(), padded(2)], shard=shard, microbatches=2)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["tokens", "masked", "half a sum", "a mean and a sum"])
def test_captured(name):
    batches = [padded(seed=seed) for seed in range(3)] + [padded(7)] * 3
    batches[2] = {key: value.flip(0) for key, value in batches[2].items()}
    check(loss_fn(name), batches, microbatches=2, capture=True)


@pytest.mark.parametrize("autodiff", ["func", "autograd"])
def test_compiled(autodiff, monkeypatch):
    monkeypatch.setattr("funcshard.module.compiler.compile_graph", traced_only)
    for name in ["tokens", "weighted l1", "half a sum", "a sum over len", "a mean and a sum"]:
        batches = [padded(), padded(7)][: 1 + (name == "a sum over len")]
        metrics = check(loss_fn(name), batches, microbatches=2, compile=True, autodiff=autodiff)
        assert metrics.engine == autodiff
    step = fs.train_step(loss_fn("sqrt"), microbatches=2, compile=True, autodiff=autodiff)
    with pytest.raises(ValueError, match=r"`sqrt`.*fs\.Weighted"):
        step(fs.init(tagger()), padded())
    assert not torch._C._are_functorch_transforms_active()


def traced_only(graph, inputs):
    """What Inductor does before it generates code."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def test_a_mean_over_labels_in_code_that_the_user_compiled():
    compiled = torch.compile(loss_fn("tokens"), backend="eager", fullgraph=True)
    check(compiled, [padded(), padded(seed=1)], microbatches=2, autodiff="autograd")


def language_model(kind, config, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return kind(config(vocab_size=losses.CLASSES, use_cache=False, **sizes, **heads, **options))


def text(**options):
    batch = padded(**options)
    ids, mask = batch["labels"].clamp(min=0), batch["mask"] | (torch.arange(5) == 0)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": batch["labels"]}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_the_loss_of_a_llama(shard):
    model = language_model(LlamaForCausalLM, LlamaConfig)
    batches = [text(), text(seed=1)]
    check(lambda m, b: m(**b).loss, batches, lambda: copy.deepcopy(model), shard, microbatches=2)


def test_a_routers_balancing_loss_takes_the_weight_of_the_tokens():
    model = language_model(MixtralForCausalLM, MixtralConfig, output_router_logits=True)
    state = fs.init(model)
    bare = fs.eval_step(lambda m, b: m(**b).loss, microbatches=2)
    counted = fs.eval_step(
        lambda m, b: fs.Weighted(m(**b).loss, (b["labels"][:, 1:] >= 0).sum()), microbatches=2
    )
    assert bare(state, text()).loss == pytest.approx(counted(state, text()).loss)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", MIXED)
def test_terms_with_different_denominators_are_right_or_refused(name):
    check(loss_fn(name), [padded(even=True), padded(7, even=True)], microbatches=2)
    state = fs.init(tagger())
    before = snapshot(state)
    for make in (fs.train_step, fs.eval_step):
        with pytest.raises(ValueError, match=r"proportion.*fs\.Weighted"):
            result = make(loss_fn(name), microbatches=2)(state.latest(), fs.shard_batch(padded()))
            (result[1] if make is fs.train_step else result).as_dict()  # A GPU tells only now.
    assert_identical(snapshot(state.latest()), before)


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_function_of_the_whole_batch_is_refused_once_that_is_split(name):
    check(loss_fn(name), [padded()])
    state = fs.init(tagger())
    with pytest.raises(ValueError, match=rf"`{name}`.*fs\.Weighted"):
        fs.train_step(loss_fn(name), microbatches=2)(state, padded())
    weighted = fs.train_step(lambda m, b: fs.Weighted(loss_fn(name)(m, b), 1), microbatches=2)
    assert weighted(state, padded())[1].weight == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("other", "message"), [("sum", "a sum in one"), ("mean", "proportion")])
def test_ranks_whose_losses_count_different_things_are_refused(other, message):
    evaluate = fs.eval_step(loss_fn(other if fs.rank() else "tokens"))
    with pytest.raises(ValueError, match=message):
        assert evaluate(fs.init(tagger()), padded()).loss


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("name", ["tokens", "sum", "accumulated"])
def test_an_evaluation_of_a_loader(name, capture):
    parts, model = [padded(2 + seed % 2, seed) for seed in range(70)], tagger()
    whole = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    expected = loss_fn(name)(model, whole).item()
    evaluate = fs.eval_step(loss_fn(name), capture=capture)
    metrics = evaluate(fs.init(model), fs.Microbatches(iter(parts)))
    assert (metrics.loss, metrics.weight) == pytest.approx((expected, len(whole["x"])), rel=1e-5)


def test_a_sum_beside_other_terms_needs_the_number_of_examples():
    step = fs.train_step(loss_fn("a mean and a sum"))
    with pytest.raises(ValueError, match="number of all examples"):
        step(fs.init(tagger()), fs.Microbatches(iter([padded(), padded()])))


def test_each_bare_number_in_aux_has_its_own_weight():
    def loss(model, batch):
        out = model(batch["x"])
        mean = losses.tokens(out, batch)
        return mean, {"tokens": mean.detach(), "examples": batch["w"].mean()}

    model, batch = tagger(), padded()
    expected = {key: value.item() for key, value in loss(model, batch)[1].items()}
    assert fs.eval_step(loss, microbatches=3)(fs.init(model), batch).aux == pytest.approx(expected)


def test_a_loss_that_a_repeated_block_returns():
    class Head(nn.Linear):
        def forward(self, batch):
            return losses.tokens(super().forward(batch["x"]), batch)

    def heads():
        torch.manual_seed(0)
        return nn.ModuleList([Head(3, losses.CLASSES), Head(3, losses.CLASSES)])

    check(lambda m, b: m[0](b) + m[1](b), [padded(), padded(seed=1)], heads, microbatches=2)


def test_a_sum_over_examples_that_come_in_no_tensor():
    def loss(model, rows):
        return model(torch.tensor(rows, device=model[0].weight.device)).square().sum()

    check(loss, [padded()["x"][:, 0].tolist()], microbatches=2)


@pytest.mark.ranks(2)
def test_a_batch_whose_examples_cannot_be_counted_is_weighed_by_its_reduction():
    def loss(model, batch):
        return (model(batch["patches"]).mean(0) + model(batch["text"])).square().mean()

    def opaque(model, batch):
        return model[0].bias.sum()

    torch.manual_seed(0)
    batches = [
        {"patches": torch.randn(n, 3), "text": torch.randn(m, 3)} for n, m in ((30, 2), (4, 3))
    ]
    model = tagger()
    expected = (2 * loss(model, batches[0]) + 3 * loss(model, batches[1])) / 5
    state = fs.init(model)
    assert fs.eval_step(loss)(state, batches[fs.rank()]).loss == pytest.approx(expected.item())
    with pytest.raises(ValueError, match=r"cannot be counted.*fs\.Weighted"):
        fs.train_step(opaque)(state, batches[fs.rank()])


def test_a_step_without_any_label_is_skipped():
    batch = padded() | {"labels": torch.full((8, 5), -100)}
    _, metrics = fs.train_step(loss_fn("tokens"), microbatches=2)(fs.init(tagger()), batch)
    assert metrics.skipped and metrics.grad_norm == 0


@pytest.mark.parametrize("make", [fs.train_step, fs.value_and_grad])
def test_weighing_reads_nothing_from_the_device(make):
    step = make(loss_fn("tokens and examples"), microbatches=2)
    assert fs.profile(step, fs.init(tagger()), padded(even=True)).host_reads == 0


@pytest.mark.parametrize("options", [{}, {"capture": True}, {"microbatches": 2}])
def test_an_override_keeps_the_weight_of_l1_loss(options):
    model, batch = tagger(), padded()
    expected = F.l1_loss(model(batch["x"]), batch["y"], weight=batch["y"].abs()).item()
    evaluate, state = fs.eval_step(loss_fn("weighted l1"), **options), fs.init(model)
    assert_close([evaluate(state, batch).loss for _ in range(2)], [expected] * 2, rtol=1e-5, atol=0)


def test_a_refusal_that_only_the_device_sees_is_raised_by_the_next_step(monkeypatch):
    monkeypatch.setattr("funcshard.step.totals.Download.ready", lambda self: False)
    state, step = fs.init(tagger()), fs.train_step(loss_fn("tokens and examples"), microbatches=2)
    before = snapshot(state)
    state, metrics = step(state, padded())
    with pytest.raises(ValueError, match="proportion"):
        print(metrics.loss)
    with pytest.raises(ValueError, match=r"step before this one was skipped.*proportion"):
        step(state, padded(even=True))
    assert_identical(snapshot(state), before)
    assert step(state, padded(even=True))[0].updates == 1


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tagger()

    def forward(self, x, labels=None, mask=None):
        out = self.layers(x)
        if labels is not None:
            return losses.tokens(out, {"labels": labels})
        return out if mask is None else out[mask]


@pytest.mark.parametrize("key", ["labels", "mask"])
def test_a_module_that_has_run_unwatched_is_watched_when_it_is_given_more(key):
    def loss(model, batch):
        more = {key: batch[key]} if batch["later"] else {}
        return model[0](batch["x"], **more).mean()

    batches = [padded(seed=seed) | {"later": seed > 0} for seed in range(3)]
    check(loss, batches, lambda: nn.Sequential(Inner()), microbatches=2)


def test_a_forward_that_the_loss_function_patches_stays_patched():
    def loss(model, batch):
        if not hasattr(model, "is_patched"):
            model.is_patched, forward = True, model[0].forward
            model[0].forward = lambda x: 2 * forward(x)
        return model(batch["x"]).square().mean()

    check(loss, [padded()] * 2, lambda: nn.Sequential(Inner()), microbatches=2)
