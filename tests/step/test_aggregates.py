"""`fs.Summed`, `fs.Collected` and `fs.Weighted` in `aux` give what one process gives on a set."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import funcshard as fs
from tests.step.test_compile import compilations
from tests.support.device import assert_close, on_device
from tests.support.hostile import late_device, no_host_reads
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, assert_identical, snapshot


def examples(count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(-1, 3, (count,), generator=generator)
    x = torch.randn(count, 6, generator=generator)
    return {"x": x, "labels": labels, "id": torch.arange(count) + 2**60}


def classify(model, batch):
    logits, labels = model(batch["x"]), batch["labels"]
    guesses, known = logits.argmax(1), labels >= 0
    loss = F.cross_entropy(logits, labels, ignore_index=-1)
    classes = torch.arange(3, device=labels.device)
    confusion = (guesses[:, None, None] == classes[:, None]) & (labels[:, None, None] == classes)
    ones = labels == 1
    return fs.Weighted(loss, known.sum()), {
        "rows": fs.Summed(len(labels)),
        "confusion": fs.Summed(confusion.sum(0)),
        "recall": fs.Weighted((ones & (guesses == 1)).sum() / ones.sum(), ones.sum()),
        "predicted": (fs.Collected(logits), fs.Collected(batch["id"]), fs.Collected(known)),
        "loss": loss,
    }


def expected(batch):
    loss, aux = classify(mlp(), batch)
    return {
        "rows": float(aux["rows"].value),
        "confusion": aux["confusion"].value.double(),
        "recall": aux["recall"].mean.item(),
        "predicted": tuple(each.rows.detach() for each in aux["predicted"]),
        "loss": loss.mean.item(),
    }


def check(metrics, batch):
    wanted = expected(batch)
    assert torch.equal(metrics.aux["predicted"][1].cpu(), wanted["predicted"][1])
    assert_close(metrics.aux, wanted, rtol=1e-5, atol=1e-6, equal_nan=True)


def loader(batch, size):
    mine = fs.shard_batch(batch)
    starts = range(0, len(mine["x"]), size)
    return fs.Microbatches({k: v[at : at + size] for k, v in mine.items()} for at in starts)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("count", [2, 23])
def test_no_row_is_repeated_or_dropped(shard, count):
    state, batch = fs.init(mlp(), shard=shard), examples(count)
    check(fs.eval_step(classify, microbatches=2)(state, fs.shard_batch(batch)), batch)
    check(fs.eval_step(classify)(state, loader(batch, 1)), batch)
    check(fs.eval_step(classify, capture=True)(state, loader(batch, 2)), batch)
    check(fs.train_step(classify, microbatches=2)(state, fs.shard_batch(batch))[1], batch)


def test_a_long_evaluation_keeps_its_order():
    def sometimes_more(model, batch):
        loss, aux = classify(model, batch)
        return loss, aux | ({"odd": 1} if batch["id"][0] % 2 else {})

    batch = examples(150)
    metrics = fs.eval_step(sometimes_more)(fs.init(mlp()), loader(batch, 1))
    assert metrics.aux.pop("odd") == 1
    check(metrics, batch)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{"autodiff": "func"}, {"capture": True}, {"compile": True}])
def test_each_step_keeps_its_own(options):
    state, step = fs.init(mlp(), fs.optim.sgd(0.0)), fs.train_step(classify, **options)
    batches, history = [{k: v.roll(n, 0) for k, v in examples(9).items()} for n in range(3)], []
    with compilations():
        for batch in batches:
            state, metrics = step(state, fs.shard_batch(batch))
            history.append(metrics)
    for metrics, batch in zip(history, batches, strict=True):
        check(metrics, batch)


@pytest.mark.ranks(2)
def test_they_cost_no_host_read_round_or_collective():
    def bare(model, batch):
        return classify(model, batch)[0]

    state, batch = fs.init(mlp(), transport="collective"), fs.shard_batch(examples(9))
    full, less = (fs.profile(fs.train_step(f), state, batch) for f in (classify, bare))
    assert (full.rounds, full.collectives, full.host_reads) == (less.rounds, less.collectives, 0)
    with late_device():
        state = fs.init(mlp(), transport="collective")
        with no_host_reads():
            _, metrics = fs.train_step(classify)(state, batch)
        check(metrics, examples(9))


def test_edge_values():
    def loss(model, batch):
        rows = {
            "scalar": fs.Collected(batch["x"][0, 0]),
            "none": fs.Collected(batch["x"][:0]),
            "transposed": fs.Collected(batch["x"].T[:2, :3].bfloat16()),
        }
        return classify(model, batch)[0], {
            "never": fs.Weighted(math.nan, 0),
            "half": fs.Summed(0.1),
            **rows,
        }

    batch = examples(8)
    metrics = fs.eval_step(loss, microbatches=2)(fs.init(mlp()), batch)
    transposed = torch.cat([half.T[:2, :3] for half in batch["x"].chunk(2)]).bfloat16()
    wanted = {"scalar": batch["x"][::4, 0], "none": batch["x"][:0], "transposed": transposed}
    wanted |= {"never": math.nan, "half": 0.2}
    assert_close(pickle.loads(pickle.dumps(metrics)).aux, wanted, rtol=0, atol=0, equal_nan=True)
    assert list(metrics.as_dict()) == ["loss", "weight", "aux/half", "aux/never"]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (fs.Collected(torch.ones(2, 3)), fs.Collected(torch.ones(2, 4)), r"\(3,\).*\(4,\).*pad"),
        (fs.Collected(torch.ones(2)), fs.Collected(torch.arange(2)), "float32.*int64"),
        (fs.Summed(1), fs.Weighted(1, 1), "fs.Summed.*fs.Weighted"),
        (1, fs.Summed(1), "a bare number.*fs.Summed"),
        (1, fs.Collected(["a"]), "dense tensor"),
        (1, torch.ones(2), "fs.Collected"),
        (fs.Weighted(1, 1), fs.Weighted(1, -1), "not negative"),
    ],
)
def test_a_mistake_raises_on_all_ranks_and_changes_nothing(first, second, message):
    def loss(model, number):
        return mse(model, on_device(regression())), {"x": second if number else first}

    state = fs.init(mlp())
    before = snapshot(state)
    with pytest.raises(ValueError, match=message):
        fs.train_step(loss, microbatches=2)(state, fs.shard_batch(torch.arange(2)))[1].as_dict()
    assert_identical(snapshot(state), before)
