"""`fs.Microbatches`, and microbatches that count for nothing."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn

import funcshard as fs
from funcshard.step.loss import LossOutput
from tests.support.device import assert_close
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot

every_level = pytest.mark.parametrize("shard", LEVELS)


def parts_of(sizes, rank):
    return (regression(rows, seed=10 * rank + number) for number, rows in enumerate(sizes[rank]))


def joined(sizes):
    parts = [part for rank in range(fs.world_size()) for part in parts_of(sizes, rank)]
    return {key: torch.cat([part[key] for part in parts]) for key in ("x", "y")}


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_ranks_may_have_any_number_of_them(shard, transport):
    def loss(model, batch):
        seen.append(len(batch["x"]))
        return mse(model, batch)

    rule, optimizer = sgd_pair()
    plain = Plain(mlp(), optimizer)
    state = fs.init(mlp(), rule, shard=shard, transport=transport, bucket_size=48)
    step, evaluate = fs.train_step(loss, microbatches=2), fs.eval_step(loss)
    for sizes in ([[3, 0, 1, 5], [2]], [[4], []], [[1], [2, 2, 7]]):
        seen, expected = [], mse(plain.model, joined(sizes))
        found = evaluate(state, fs.Microbatches(parts_of(sizes, fs.rank())))
        _, grads = fs.value_and_grad(loss)(state, fs.Microbatches(parts_of(sizes, fs.rank())))
        state, metrics = step(state, fs.Microbatches([None, *parts_of(sizes, fs.rank())]))
        plain.step(expected)
        assert (found.loss, metrics.loss) == pytest.approx([expected.item()] * 2)
        assert_close(fs.gather(grads), {name: p.grad for name, p in plain.params.items()})
        assert seen == [rows for rows in sizes[fs.rank()] if rows] * 3
    state, metrics = step(state, fs.Microbatches([]))
    assert metrics.skipped
    plain.check(state)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["optimizer", "grads"])
def test_a_generator_that_reuses_its_memory_survives_a_change_of_engine(shard):
    def parts():
        reused = regression(2)
        for part in parts_of(sizes, fs.rank()):
            yield {key: reused[key].copy_(part[key]) for key in part}

    def loss(model, batch):
        calls.append(None)
        if fs.rank() == 0 and len(calls) > 1:
            model(batch["x"]).detach().cpu().numpy()
        return mse(model, batch)

    sizes, calls, (rule, optimizer) = [[2, 2, 2], [2, 2]], [], sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard=shard, bucket_size=48)
    state, metrics = fs.train_step(loss)(state, fs.Microbatches(parts()))
    plain.step(mse(plain.model, joined(sizes)))
    plain.check(state)
    assert metrics.engine == "autograd"


@pytest.mark.ranks(2)
@every_level
def test_an_iterator_that_raises_on_one_rank_consumes_nothing(shard):
    def parts():
        yield regression()
        if fs.rank() == 1:
            raise RuntimeError("bad file")
        yield regression()

    state = fs.init(mlp(), shard=shard, transport="collective", bucket_size=48)
    before = snapshot(state)
    for make in (fs.train_step, fs.value_and_grad, fs.eval_step):
        with pytest.raises(RuntimeError, match=r"rank 1 .*bad file"):
            make(mse)(state, fs.Microbatches(parts()))
    assert_identical(snapshot(state), before)


@pytest.mark.parametrize("as_weight", [float, torch.tensor])
def test_an_evaluation_covers_a_loader_in_bounded_memory(as_weight):
    def parts():
        for number in range(200):
            drawn.append(weakref.ref(x := torch.full((1,), float(number))))
            assert sum(ref() is not None for ref in drawn) <= 2
            yield x
        assert sum(type(each) is LossOutput for each in gc.get_objects()) < 100

    def loss(model, x):
        number = int(x)
        mean = x.sum() if number % 3 else x.sum() * math.nan
        return fs.Weighted(mean, as_weight(number % 3)), {"odd": number} if number % 2 else {}

    drawn = []
    metrics = fs.eval_step(loss)(fs.init(mlp()), fs.Microbatches(parts()))
    counted = [number for number in range(200) for _ in range(number % 3)]
    odd = [number for number in counted if number % 2]
    expected = len(counted), sum(counted) / len(counted), sum(odd) / len(odd)
    assert (metrics.weight, metrics.loss, metrics.aux["odd"]) == pytest.approx(expected)


def test_a_bad_weight_early_in_a_long_evaluation_is_named():
    evaluate = fs.eval_step(lambda model, x: fs.Weighted(x.sum(), x.sum()))
    with pytest.raises(ValueError, match="not negative: -1"):
        evaluate(fs.init(mlp()), fs.Microbatches([-torch.ones(1)] + [torch.ones(1)] * 70)).as_dict()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: fs.Microbatches(regression()), r"fs\.Microbatches\(\[batch\]\)"),
        (lambda: fs.Microbatches(3), "not a int"),
        (lambda: fs.shard_batch(fs.Microbatches([])), "this rank's own"),
        (lambda: fs.eval_step(mse)(fs.init(mlp()), [fs.Microbatches([])]), "the whole batch"),
    ],
)
def test_misuse(use, message):
    with pytest.raises(TypeError, match=message):
        use()


@pytest.mark.ranks(1, 2)
@every_level
@pytest.mark.parametrize("as_weight", [float, torch.tensor])
def test_padding_of_weight_zero_leaves_no_nan_in_batch_norm_or_gradients(shard, as_weight):
    def loss(model, batch):
        return fs.Weighted(mse(model, batch), as_weight(0 if batch["padding"] else 8))

    model, (rule, optimizer) = mlp().append(nn.BatchNorm1d(3)), sgd_pair()
    plain, state = Plain(model, optimizer), fs.init(model, rule, shard=shard)
    data = regression() | {"padding": False}
    padding = data | {"x": torch.full((8, 6), math.nan), "padding": True}
    step = fs.train_step(loss)
    state, _ = step(state, fs.Microbatches([padding, data, padding]))
    plain.step(mse(plain.model, data))
    plain.check(state, buffers=True)

    if fs.world_size() > 1:
        state, _ = step(state, data if fs.rank() else padding)
        plain.step(mse(plain.model, data))
        plain.check(state, buffers=as_weight is float)
        assert all(buffer.isfinite().all() for buffer in state.buffers.values())
