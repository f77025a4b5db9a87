"""`fs.BatchSampler`, through a real `DataLoader`."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcshard as fs
from tests.support.plain import LEVELS, Plain, adamw_pair
from tests.support.pool import run_on


def load(examples, batch_size, **options):
    """This rank's batches. Each example is its own index."""
    dataset = range(examples)
    sampler = fs.BatchSampler(dataset, batch_size, **options)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.collate())
    batches = [[] if batch is None else batch.tolist() for batch in loader]
    assert len(loader) == len(batches)
    return batches


def joined(batches):
    return [index for batch in batches for index in batch]


@pytest.mark.parametrize(
    ("examples", "batch_size", "sizes"),
    [(12, 4, [4, 4, 4]), (13, 5, [5, 5, 3]), (3, 8, [3]), (2, 1, [1, 1]), (1, 1, [1])],
)
def test_each_epoch_has_every_example_once_and_no_padding(examples, batch_size, sizes):
    assert fs.BatchSampler(examples, batch_size).steps_per_epoch == len(sizes)
    batches = load(examples, batch_size, stop=3 * len(sizes))
    assert [len(batch) for batch in batches] == 3 * sizes
    for first in range(0, len(batches), len(sizes)):
        assert sorted(joined(batches[first : first + len(sizes)])) == list(range(examples))


def test_every_seed_and_epoch_has_an_order_of_its_own():
    seeds = [0, 1, 2, 2**32, 2**63]
    orders = [tuple(order) for seed in seeds for order in load(20, 20, seed=seed, stop=3)]
    assert len({*orders, tuple(range(20))}) == 3 * len(seeds) + 1


def test_without_shuffling_the_order_is_that_of_the_dataset():
    assert joined(load(7, 3, shuffle=False, seed=5, stop=6)) == 2 * list(range(7))


def test_a_sampler_repeats_itself_and_leaves_the_global_generator_alone():
    sampler = fs.BatchSampler(20, 6, stop=9)
    before = torch.get_rng_state()
    first = list(sampler)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert list(sampler) == first == list(fs.BatchSampler(range(20), 6, stop=9))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(("examples", "batch_size"), [(23, 7), (13, 6), (5, 1)])
def test_the_ranks_share_the_batches_of_one_process_evenly(ranks, examples, batch_size):
    job = partial(load, examples, batch_size, seed=3, start=1, stop=10)
    steps = list(zip(*run_on(ranks, job), strict=True))
    assert [joined(shares) for shares in steps] == job()
    for shares in steps:
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.ranks(1, 3)
def test_it_starts_at_any_step():
    whole = load(11, 4, seed=2, stop=9)
    for start in range(11):
        assert load(11, 4, seed=2, start=start, stop=9) == whole[start:]


@pytest.mark.parametrize(("start", "stop"), [(0, 3), (2, 3), (3, 6), (7, 9)])
def test_by_default_it_stops_at_the_end_of_the_epoch(start, stop):
    assert load(11, 4, start=start) == load(11, 4, stop=9)[start:stop]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("sizes", [(4, 7, 2), (3, 11, 4), (20, 1, 5)], ids=str)
def test_resuming_by_examples_neither_skips_nor_repeats_at_another_batch_size(sizes):
    stream = np.concatenate([np.random.RandomState([0, 2, e]).permutation(11) for e in range(15)])
    for steps in range(1, 6):
        step = seen = 0
        for size in sizes:
            options = {"seed": 2, "start": step, "stop": step + steps, "examples_seen": seen}
            sampler = fs.BatchSampler(11, size, **options)
            for share in sampler:
                batch = stream[seen:][: min(size, 11 - seen % 11)]
                assert share == np.array_split(batch, fs.world_size())[fs.rank()].tolist()
                step, seen = step + 1, seen + len(batch)
                assert sampler.examples_seen(step) == seen
        assert step == 3 * steps


def test_resuming_by_examples_stops_at_the_end_of_that_epoch():
    assert load(11, 4, shuffle=False, start=90, examples_seen=27) == [[5, 6, 7, 8], [9, 10]]
    with pytest.raises(ValueError, match="step must be an integer of at least 90"):
        fs.BatchSampler(11, 4, start=90, examples_seen=27).examples_seen(89)


def test_a_late_start_does_not_replay_the_steps_before_it():
    assert sorted(joined(load(12, 4, start=3 * 10**9))) == list(range(12))


def test_loader_workers_give_the_same_batches():
    assert run_on(3, partial(load, 7, 6, stop=4)) == run_on(3, load_with_a_worker)


def load_with_a_worker():
    sampler = fs.BatchSampler(7, 6, stop=4)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}  # Spawning takes seconds.
    loader = DataLoader(range(7), batch_sampler=sampler, collate_fn=sampler.collate(), **options)
    return [[] if batch is None else batch.tolist() for batch in loader]


def test_collate_wraps_a_users_function_and_can_be_sent_to_spawned_workers():
    collate = pickle.loads(pickle.dumps(fs.BatchSampler.collate(max)))
    assert (collate([1, 5, 2]), collate([])) == (5, None)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shard", LEVELS)
def test_steps_with_empty_shares_equal_plain_pytorch(shard):
    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    torch.manual_seed(0)
    model, dataset = nn.Linear(3, 2), TensorDataset(torch.randn(9, 3), torch.randn(9, 2))
    rule, make_optimizer = adamw_pair()
    plain, state = Plain(model, make_optimizer), fs.init(model, rule, shard=shard)
    step = fs.train_step(loss, microbatches=2)

    sampler = fs.BatchSampler(dataset, 4, shuffle=False, stop=6)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.collate())
    empty = []
    for share, whole in zip(loader, 2 * list(DataLoader(dataset, 4)), strict=True):
        state, metrics = step(state, share)
        expected = loss(plain.model, whole)
        plain.step(expected)
        assert metrics.weight == len(whole[0])
        assert metrics.loss == pytest.approx(expected.item(), rel=1e-5)
        empty.append(share is None)
    assert empty == 2 * [False, False, fs.rank() > 0]
    plain.check(state)


@pytest.mark.parametrize(
    ("options", "subject"),
    [
        ({"dataset": []}, "length of the dataset"),
        ({"dataset": -3}, "length of the dataset"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 8 / 2}, "batch_size"),
        ({"batch_size": None}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"start": -1}, "start"),
        ({"examples_seen": -1}, "examples_seen"),
        ({"stop": -1}, "stop"),
        ({"stop": 1e3}, "stop"),
    ],
)
def test_bad_input_is_named(options, subject):
    with pytest.raises(ValueError, match=f"{subject} must be an integer"):
        fs.BatchSampler(**{"dataset": 10, "batch_size": 4, **options})


def test_a_dataset_needs_a_length():
    with pytest.raises(TypeError, match="len"):
        fs.BatchSampler(iter(range(10)), 4)
