"""What is gathered together, when it is asked for, and how long it stays."""

import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import funcshard as fs
from funcshard.functional.blocks import assign_units, find_blocks
from funcshard.functional.slots import Slots
from funcshard.parallel.unshard import Unsharder
from funcshard.runtime.scratch import Scratch
from tests.architectures import build
from tests.models import mlp, mse, regression
from tests.plain import Plain, sgd_pair
from tests.scenario import Block, Routed, routed_loss

BATCH = {"tokens": torch.arange(4), "labels": torch.arange(4)}


def routed():
    torch.manual_seed(0)
    return Routed(8, [16] * 8)


def units_of(model, chosen=None, limit=1):
    """The leaves of each unit."""
    slots = Slots(model)
    sizes = {name: leaf.numel() for name, leaf in slots.parameters().items()}
    unit_of = assign_units(slots, sizes, chosen, limit)
    assert unit_of.keys() == sizes.keys()
    return [{n for n in unit_of if unit_of[n] == unit} for unit in sorted({*unit_of.values()})]


def leaves_under(model, *paths):
    return {n for n, _ in model.named_parameters() if any(n.startswith(f"{p}.") for p in paths)}


def test_repeated_and_declared_blocks_are_found():
    assert list(find_blocks(routed())) == [f"blocks.{index}" for index in range(8)]
    assert list(find_blocks(build("t5").model)) == ["encoder.block.0", "decoder.block.0"]


def test_a_block_is_a_unit_small_ones_join_and_a_huge_one_is_split():
    model = routed()
    assert leaves_under(model, "blocks.3") in units_of(model)
    assert leaves_under(model, "blocks.2", "blocks.3") in units_of(model, limit=620)
    model.blocks[3] = Block(8, 1000)
    assert {"blocks.3.up.weight"} in units_of(model)


@pytest.mark.parametrize("chosen", ["*.up", ["blocks.3.up"], nn.Linear, lambda n, _: "up" in n])
def test_units_overrides_what_is_found(chosen):
    assert {"blocks.3.up.weight", "blocks.3.up.bias"} in units_of(routed(), chosen, limit=1 << 20)


@pytest.mark.parametrize("option", ["units", "remat"])
def test_a_selector_that_finds_no_module_shows_some(option):
    with pytest.raises(ValueError, match=rf"{option}='layers\.\*' matches no.*blocks\.0"):
        fs.init(routed(), **{option: "layers.*"})
    with pytest.raises(TypeError, match=f"{option} takes a glob"):
        fs.init(routed(), **{option: 3})


@contextmanager
def watched():
    """Records when a unit sets out, when a leaf is read, and the memory that either takes."""
    events, memory = [], []
    gather, leaf = Unsharder._gather, Unsharder.leaf

    def on_gather(self, unit):
        gather(self, unit)
        events.append(("gather", unit))
        transfers = self._cache[unit].transfers if unit in self._cache else ()
        memory.extend((unit, weakref.ref(rows.untyped_storage())) for rows, _ in transfers)

    def on_leaf(self, name):
        whole, unit = leaf(self, name), self._units.unit_of[name]
        events.append(("read", unit))
        memory.append((unit, weakref.ref(whole.untyped_storage())))
        return whole

    with mock.patch.multiple(Unsharder, _gather=on_gather, leaf=on_leaf):
        yield events, lambda: {unit for unit, storage in memory if storage() is not None}


@pytest.mark.ranks(2)
def test_the_next_unit_is_prefetched_and_a_wrong_guess_changes_no_result():
    rule, optimizer = sgd_pair()
    plain = Plain(routed(), optimizer)
    state = fs.init(routed(), rule, shard="params", transport="collective", units=Block)

    def run(route):
        """For each of the blocks, whether it had set out before the last read of another."""
        nonlocal state
        with watched() as (events, _):
            state, _ = fs.train_step(routed_loss)(state, BATCH, route)
        plain.step(routed_loss(plain.model, BATCH, route))
        firsts = [events.index(("read", block + 1)) for block in route]
        sets_out = [events.index(("gather", block + 1)) for block in route]
        early = [
            any(k == "read" for k, _ in events[a:b]) for a, b in zip(sets_out, firsts, strict=True)
        ]
        return early, events

    assert run(range(8))[0] == [False] * 8
    assert run(range(8))[0] == [True] * 8
    early, events = run([0, 1, 7])
    assert early == [True, True, False]
    assert ("gather", 3) in events and ("read", 3) not in events
    plain.check(state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["peer", "collective"])
@pytest.mark.parametrize("keep", [False, True])
def test_weights_are_dropped_between_forward_and_backward_unless_kept(transport, keep):
    def loss(model, batch):
        result = routed_loss(model, batch, range(8))
        between.append(alive())
        return result

    options = {"transport": transport, "keep_gathered": keep, "precision": "bf16"}
    state, between = fs.init(routed(), shard="params", units=Block, **options), []
    with watched() as (events, alive):
        fs.train_step(loss, microbatches=2)(state, BATCH)
    if keep:
        assert between == [set(range(10))] * 2
    else:
        assert max(map(len, between)) == {"peer": 0, "collective": 2}[transport]
    gathers = events.count(("gather", 4))
    assert gathers == (0 if transport == "peer" else 1 if keep else 4)
    assert not alive()


def test_scratch_memory_is_used_again_but_only_after_its_last_view():
    scratch = Scratch(torch.device("cpu"))
    first = scratch.empty([512, 512], torch.float32)
    address, view = first.data_ptr(), first[3].detach()
    del first
    second = scratch.empty([512, 512], torch.float32)
    assert second.data_ptr() != address
    del view
    assert scratch.empty([600, 500], torch.bfloat16).data_ptr() == address


def test_scratch_memory_lets_a_block_go_that_only_one_leaf_needed():
    scratch = Scratch(torch.device("cpu"))
    scratch.empty([1 << 20], torch.float32)
    for _ in range(20):
        scratch.empty([1 << 16], torch.float32)
    assert [len(block) for block, _ in scratch._free] == [4 << 16]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("transport", ["peer", "collective"])
@pytest.mark.parametrize("bucket_size", [1 << 12, 1 << 20])
def test_leaves_that_are_large_enough_for_scratch_memory(transport, bucket_size):
    rule, optimizer = sgd_pair()
    model = mlp(sizes=(6, 256, 200, 516, 513, 512, 3))
    plain = Plain(model, optimizer)
    state = fs.init(model, rule, shard="params", transport=transport, bucket_size=bucket_size)
    for _ in range(2):
        state, _ = fs.train_step(mse)(state, fs.shard_batch(regression()))
        plain.step(mse(plain.model, regression()))
    plain.check(state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_autocast_leaves_a_gather_alone(transport):
    model = mlp().half()
    state = fs.init(model, trainable="4.*", shard="params", precision="bf16", transport=transport)
    with fs.bind(state) as bound:
        assert bound[0].weight.tolist() == model[0].weight.tolist()
