"""Splitting batches as users build them."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import nn
from transformers import BatchEncoding

import funcshard as fs
from tests.support.device import on_host
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, sgd_pair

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

    _, metrics = fs.train_step(loss, microbatches=count, autodiff="autograd")(fs.init(mlp()), batch)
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


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, **entries):
        self._entries = entries

    def __getattr__(self, name):
        try:
            return self._entries[name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, key):
        return self._entries[key]

    def __setitem__(self, key, value):
        self._entries[key] = value

    def __delitem__(self, key):
        del self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class AttrDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Object:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("names", "x")

    def __init__(self, x, names):
        self.x, self.names = x, names


@dataclasses.dataclass
class Derived:
    names: list
    x: dataclasses.InitVar[torch.Tensor]

    def __post_init__(self, x):
        self.x = x


def encoding(**entries):
    return BatchEncoding(entries)


@pytest.mark.parametrize(
    "make",
    [Pair, Record, encoding, Wrapper, AttrDict, Object, Slotted, Derived, types.SimpleNamespace],
)
@pytest.mark.parametrize("nested", [False, True])
def test_containers_keep_their_type_and_the_callers_stays_whole(make, nested):
    batch = make(x=torch.arange(3), names=list("abc"))
    parts, _ = microbatches_of({"y": torch.ones(3), "inner": batch} if nested else batch, 8)
    parts = [part["inner"] if nested else part for part in parts]
    assert [(type(p), p.x.item(), p.names) for p in parts] == [
        (type(batch), i, [name]) for i, name in enumerate("abc")
    ]
    assert (len(batch.x), len(batch.names), microbatches_of(batch, 1)[1]) == (3, 3, 3)


def test_a_mapping_whose_copies_share_its_entries_stays_whole():
    class Shared(Wrapper):
        def __copy__(self):
            return self

        @property
        def _entries(self):
            return entries

    entries = {"x": torch.arange(4)}
    parts, _ = microbatches_of(object.__new__(Shared), 2)
    assert [part["x"].tolist() for part in parts] == [[0, 1], [2, 3]]
    assert len(entries["x"]) == 4


def test_a_tokenizers_encodings_follow_its_rows():
    tokenizer = Tokenizer(WordLevel({"a": 0, "b": 1}, "a"))
    encodings = tokenizer.encode_batch(list("abba"))
    batch = BatchEncoding({"ids": torch.tensor([e.ids for e in encodings])}, encodings)
    assert [part.tokens(0) for part in microbatches_of(batch, 2)[0]] == [["a"], ["b"]]


SEQUENCES = {
    "tuple": (0, 1, 2, 3),
    "list": [0.5, 1.5, None, 3.5],
    "range": range(4),
    "deque": collections.deque("abcd"),
    "token ids": [[1], [2, 3], [], [4, 5, 6]],
    "pairs": ((0, 1), (2, 3), (4, 5), (6, 7)),
    "words": [["a"], ["b", "c"], ["d"], []],
    "records": [{"id": number} for number in range(4)],
    "objects": [object() for _ in range(4)],
    "scalars": list(torch.arange(4)),
    "images": [torch.ones(3, size, size) for size in range(1, 5)],
    "boxes": [torch.ones(count, 4) for count in (2, 2, 0, 4)],
    "targets": tuple({"boxes": np.ones((count, 4))} for count in (4, 1, 2, 2)),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_any_sequence_with_an_item_for_each_example_is_split_alike(name, caplog):
    items = SEQUENCES[name]
    parts, weight = microbatches_of((torch.arange(4), items), 2)
    assert [repr(on_host(list(part))) for _, part in parts] == [
        repr(list(items)[:2]),
        repr(list(items)[2:]),
    ]
    assert {type(part) for _, part in parts} == {type(items)}
    assert weight == microbatches_of({"first": items, "x": torch.ones(4)}, 1)[1] == 4
    assert not caplog.records


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("batch", "weight"),
    [
        (types.MappingProxyType({"t": torch.tensor(1), "x": torch.zeros(4, 2)}), 4),
        (ones((2, 6), (2, 3)), 2),
        (ones((3, 3, 8, 8), (3,)), 3),
        ([torch.ones(5, 7, dtype=torch.long)] * 3, 5),
        (ones((1, 6), (2, 6), (5, 6), (3, 6)), 4),
        ([tuple(ones((6,), (3,)))] * 2, 2),
        ((ones((3, 5, 5), (3, 7, 9)), [{"boxes": box} for box in ones((1, 4), (5, 4))]), 2),
        ({"x": torch.ones(5), "log": [], "model": nn.Linear(2, 2), "size": (8, 8)}, 5),
        ({"ids": [[1, 2, 3], [4], [5, 6]], "size": (8, 8)}, 3),
        (([[1, 2], [3], [4]], [0, 1, 1]), 3),
        ([[1, 2, 3], [4, 5, 6]], 2),
        (["a", "b", "c"], 3),
        ({"temperature": 2.0}, 1),
        ({}, 1),
        ({"x": torch.ones(0, 2), "size": (8, 8)}, 0),
        ([], 0),
    ],
)
def test_a_clear_batch_weighs_its_examples_without_a_word(batch, weight, caplog):
    assert microbatches_of(batch, 1)[1] == weight
    assert not caplog.records


@pytest.mark.parametrize(
    ("batch", "weight"),
    [
        ({"boxes": torch.zeros(0, 4), "x": torch.ones(8, 2)}, 8),
        ({"boxes": torch.zeros(0, 4), "ids": [[1], [2, 3]]}, 2),
        ({"pixel_values": torch.zeros(7, 4), "input_ids": torch.zeros(2, 5)}, 7),
        ({"negatives": ["a"], "x": torch.zeros(2)}, 2),
        (ones((3, 5, 5), (3, 7, 9)), 3),
        (ones((8, 6), (8, 6), (5, 6)), 8),
        ([{"x": torch.ones(6)}] * 4, 6),
        ({"views": ones((8, 6), (8, 6)), "y": torch.ones(2)}, 2),
        ([4, 5, 6], 3),
        (Object(nodes=torch.ones(5, 2), edges=torch.ones(2, 9)), 1),
        (object(), 1),
    ],
)
def test_an_ambiguous_batch_is_refused_where_its_count_would_matter(batch, weight):
    assert microbatches_of(batch, 1)[1] == weight
    state, twice = fs.init(mlp()), fs.Microbatches([batch] * 2)
    assert fs.eval_step(lambda m, _: fs.Weighted(m[0].bias.sum(), 1))(state, twice).weight == 2
    with pytest.raises(ValueError, match=r"cannot be counted.*fs\.Weighted"):
        fs.train_step(lambda model, _: model[0].bias.sum())(state, twice)


@pytest.mark.parametrize(
    "batch",
    [
        ones((3, 5, 5), (3, 7, 9)),
        {"x": torch.ones(2), "either": ones((2, 4), (2, 4))},
        {"x": torch.ones(3), "colour": (0.5, 0.4, 0.3)},
        {"x": torch.ones(4), "packed": Object(points=torch.ones(9, 3))},
    ],
)
def test_a_split_that_may_be_wrong_is_refused(batch):
    with pytest.raises(ValueError, match=r"cannot be split.*fs\.Microbatches"):
        microbatches_of(batch, 2)


def test_a_batch_that_can_be_read_both_ways_is_read_as_those_before_it():
    def loss(model, batch):
        seen.append((len(batch["boxes"]), len(batch["pair"]), batch["crop"]))
        return model[0].bias.sum()

    seen, state, evaluate = [], fs.init(mlp()), fs.eval_step(loss, microbatches=2)
    for rows in (4, 2):
        lists = {"boxes": ones(*[(2, 4)] * rows), "pair": ones((rows,), (rows,))}
        evaluate(state, {"x": torch.ones(rows), "crop": (8, 9)} | lists)
    assert seen == [(2, 2, (8, 9))] * 2 + [(1, 2, (8, 9))] * 2


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.zeros(4), "y": [torch.zeros(3)]}, r"\['x'\] has 4, batch\['y'\]\[0\] has 3"),
        ({"boxes": torch.zeros(0, 4), "x": torch.ones(8, 2)}, r"\['boxes'\] has 0"),
        (ones((2, 6), (3, 6)), r"batch\[0\] has 2, batch\[1\] has 3"),
        ({"ids": [[0], [1]], "other": [[0]]}, r"\['ids'\] has 2"),
        ({"scale": 2.0}, "holds no tensor"),
    ],
)
def test_a_batch_that_cannot_be_split(batch, message):
    with pytest.raises(ValueError, match=rf"{message}.*fs\.Microbatches"):
        microbatches_of(batch, 2)


@pytest.mark.parametrize("make", [dict, Wrapper])
def test_a_loss_function_may_pop_keys(make):
    batch = make(x=torch.zeros(1, 6))
    fs.train_step(lambda model, batch: model(batch.pop("x")).sum())(fs.init(mlp()), batch)
    assert "x" in batch


@pytest.mark.ranks(3)
def test_shard_batch_deals_out_every_row_once():
    assert fs.shard_batch(torch.arange(7)).tolist() == [[0, 1, 2], [3, 4], [5, 6]][fs.rank()]
    assert fs.shard_batch({"s": ["a"]}) == {"s": [["a"], [], []][fs.rank()]}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("microbatches", [1, 2])
def test_ragged_examples_train_as_in_plain_pytorch(microbatches):
    def mean(model, examples):
        tensors = [x if torch.is_tensor(x) else model[0].bias.new_tensor(x) for x in examples]
        return torch.stack([model(x).square().mean() for x in tensors]).mean()

    torch.manual_seed(0)
    ragged = [torch.randn(rows, 6) for rows in (3, 1, 2, 5, 5)]
    batches = [
        (ragged, lambda batch: batch),
        ([x.tolist() for x in ragged], lambda batch: batch),
        ({"x": ragged[1:], "y": torch.ones(4), "size": (8, 8)}, lambda b: b["x"][: b["size"][1]]),
        ((ragged, (0, 1, 2, 3, 4)), lambda batch: batch[0]),
        ((ragged[:3], (0, 1, 2)), lambda batch: batch[0]),
        ((ragged[:1], torch.ones(1)), lambda batch: batch[0]),
        (types.SimpleNamespace(x=ragged[0]), lambda batch: batch.x),
    ]
    rule, optimizer = sgd_pair()
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule)
    for batch, find in batches:
        step = fs.train_step(lambda m, b, find: mean(m, find(b)), microbatches=microbatches)
        state, metrics = step(state, fs.shard_batch(batch), find)
        plain.step(mean(plain.model, find(batch)))
        assert metrics.weight == len(find(batch))
    plain.check(state)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided, torch.sparse_csr])
def test_a_tensor_that_torch_cannot_cut_points_to_microbatches(layout):
    dense = torch.ones(4, 2)
    csr = layout is torch.sparse_csr
    x = dense.to_sparse_csr() if csr else torch.nested.nested_tensor(list(dense), layout=layout)
    assert microbatches_of({"x": x}, 1)[1] == 4
    with pytest.raises(ValueError, match=r"batch\['x'\].*fs.Microbatches"):
        microbatches_of({"x": x}, 2)


def test_what_one_step_function_found_shared_does_not_bind_another():
    labels = [3, 1, 4, 1]
    assert microbatches_of((torch.ones(8), labels), 2)[0][0][1] == labels
    assert microbatches_of((torch.ones(4), labels), 2)[0][0][1] == labels[:2]


@pytest.mark.ranks(2)
def test_what_shard_batch_found_shared_stays_so_in_a_share_of_that_length():
    share = fs.shard_batch({"x": torch.ones(8), "box": [0, 0, 9, 9]})
    assert microbatches_of(share, 2)[0][0]["box"] == [0, 0, 9, 9]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [torch.tensor, np.array, lambda rows: [str(row) for row in rows]])
@pytest.mark.parametrize("is_drawn", [False, True])
def test_ranks_that_cut_different_batches_find_out(kind, is_drawn):
    def batch(first):
        rows = kind(list(range(first, first + 4)))
        return fs.Microbatches(map(fs.shard_batch, [rows])) if is_drawn else fs.shard_batch(rows)

    state, step = fs.init(mlp(), device="cpu"), fs.train_step(lambda m, _: m[0].bias.sum())
    with pytest.raises(ValueError, match=r"different global batches.*torch\.manual_seed"):
        step(state, batch(100 * (1 + fs.rank()) + 10 * is_drawn + 1000 * len(str(kind([1])))))
    assert step(state, batch(0))[0].updates == 1


@pytest.mark.ranks(2)
def test_a_rank_may_prefetch_or_cut_batches_alone():
    state, step = fs.init(mlp()), fs.train_step(mse)
    for seed in range(3):
        for alone in range(100 * fs.rank()):
            fs.shard_batch(torch.full((2,), alone))
        share = fs.shard_batch(regression(seed=seed))
        if fs.rank():
            fs.shard_batch(regression(seed=seed + 1))
        state, _ = step(state, share)
    assert state.updates == 3


@pytest.mark.ranks(2)
def test_samplers_that_differ_between_ranks_find_out():
    x, state = regression(), fs.init(mlp())
    rows = next(iter(fs.BatchSampler(8, 4, seed=77 + fs.rank())))
    with pytest.raises(ValueError, match="same arguments"):
        fs.train_step(mse)(state, {key: value[rows] for key, value in x.items()})
