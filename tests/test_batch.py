"""Splitting batches as users build them."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

import funcshard as fs
from tests.models import mlp

Pair = collections.namedtuple("Pair", "x names")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list


def microbatches_of(batch, count):
    """What the loss function is given, and the total weight."""
    seen = []

    def loss(model, batch):
        seen.append(batch)
        return model[0].bias.sum()

    _, metrics = fs.train_step(loss, microbatches=count)(fs.init(mlp()), batch)
    return seen, metrics.weight


def test_tensors_arrays_and_strings_are_split_and_the_rest_passes_through():
    shared = {"scale": 0.5, "mode": "train", "size": (8, 8), "t": torch.tensor(3), "none": None}
    rows = {
        "x": [torch.arange(5)],
        "ids": np.arange(5),
        "text": list("abcde"),
        "tag": tuple("vwxyz"),
    }
    (first, second), weight = microbatches_of(shared | rows, 2)
    assert weight == 5
    assert list(first) == [*shared, *rows]
    assert {key: second[key] for key in shared} == shared
    assert (first["x"][0].tolist(), second["ids"].tolist()) == ([0, 1, 2], [3, 4])
    assert (first["text"], second["tag"]) == (["a", "b", "c"], ("y", "z"))


@pytest.mark.parametrize(
    "make", [Pair, Record, lambda x, names: BatchEncoding({"x": x, "names": names})]
)
def test_containers_keep_their_type(make):
    batch = make(torch.arange(3), list("abc"))
    parts, _ = microbatches_of(batch, 8)
    assert [(type(p), p.x.item(), p.names) for p in parts] == [
        (type(batch), i, [name]) for i, name in enumerate("abc")
    ]
    assert len(batch.x) == 3


@pytest.mark.parametrize(
    ("batch", "weight"),
    [
        ({"z": torch.zeros(3), "a": torch.zeros(7)}, 3),
        (types.MappingProxyType({"t": torch.tensor(1), "x": torch.zeros(4, 2)}), 4),
        ({"negatives": ["a"], "x": torch.zeros(2)}, 2),
        (["a", "b", "c"], 3),
        ({"temperature": 2.0}, 1),
        ({}, 1),
        (object(), 1),
        ([], 0),
    ],
)
def test_an_unsplit_batch_weighs_its_first_tensors_leading_size(batch, weight):
    assert microbatches_of(batch, 1)[1] == weight


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.zeros(4), "y": [torch.zeros(3)]}, r"\['x'\] has 4, batch\['y'\]\[0\] has 3"),
        ({"x": torch.zeros(2), "labels": [0, 1]}, r"\['labels'\] is a list.*make it a tensor"),
        ({"x": torch.zeros(2), "ids": [[0], [1, 2]]}, r"\['ids'\] is a list"),
        ({"scale": 2.0}, "holds no tensor"),
    ],
)
def test_a_batch_that_cannot_be_split(batch, message):
    with pytest.raises(ValueError, match=message):
        microbatches_of(batch, 2)


def test_a_loss_function_may_pop_keys():
    batch = {"x": torch.zeros(1, 6)}
    fs.train_step(lambda model, batch: model(batch.pop("x")).sum())(fs.init(mlp()), batch)
    assert "x" in batch


@pytest.mark.ranks(3)
def test_shard_batch_deals_out_every_row_once():
    assert fs.shard_batch(torch.arange(7)).tolist() == [[0, 1, 2], [3, 4], [5, 6]][fs.rank()]
    assert fs.shard_batch({"s": ["a"]}) == {"s": [["a"], [], []][fs.rank()]}
