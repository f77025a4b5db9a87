"""What is gathered together, when it is asked for, and how long it stays."""

import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import funcshard as fs
from funcshard.distributed.unshard import Unsharder
from funcshard.module.blocks import assign_units, find_blocks
from funcshard.module.lazy import Lazy
from funcshard.module.slots import Slots
from funcshard.runtime.scratch import Scratch
from tests.support.architectures import build
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, sgd_pair
from tests.support.scenario import Block, Routed, routed_loss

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

    def on_gather(self, unit, gathered):
        gather(self, unit, gathered)
        events.extend([("gather", unit)] * bool(gathered.transfers))
        memory.extend((unit, weakref.ref(rows.untyped_storage())) for _, rows in gathered.transfers)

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
    assert early[:2] == [True, True]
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
        # The head's bias is a unit so small that it stays.
        assert max(len(units - {9}) for units in between) == {"peer": 0, "collective": 2}[transport]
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


@contextmanager
def dispatched():
    """Yields the operators that reach `Lazy`."""
    ops, real = [], Lazy.__torch_dispatch__.__func__
    counting = classmethod(
        lambda cls, op, *rest, **more: ops.append(op) or real(cls, op, *rest, **more)
    )
    with mock.patch.object(Lazy, "__torch_dispatch__", counting):
        yield ops


def layered():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 2, 3, padding=1), nn.GroupNorm(1, 2), nn.Linear(6, 8), nn.LayerNorm(8)
    return nn.Sequential(*layers, nn.RMSNorm(8), nn.Linear(8, 3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("trainable", [None, ["0.weight"]])
def test_common_layers_run_on_plain_tensors_and_save_none_of_them(trainable):
    def loss(model, x):
        result = model(x).square().mean()
        between.append(alive())
        return result

    (rule, optimizer), x, between = sgd_pair(), torch.linspace(-1, 1, 48).view(4, 2, 6), []
    plain = Plain(layered(), optimizer, trainable=trainable)
    state = fs.init(layered(), rule, trainable=trainable, shard="params", transport="peer")
    with watched() as (_, alive), dispatched() as ops:
        state, _ = fs.train_step(loss)(state, x)
        plain.step(loss(plain.model, x))
    assert {op.overloadpacket.__name__ for op in ops} <= {"detach", "_unsafe_view"}
    assert between[0] == set()
    plain.check(state)


@pytest.mark.ranks(2)
def test_an_input_that_is_overwritten_after_a_layer_used_it_is_refused():
    def loss(model, batch):
        hidden = model[0](batch["x"])
        result = model[2:](hidden).sum()
        hidden.zero_()
        return result

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fs.train_step(loss)(fs.init(mlp(), shard="params"), regression())


class Tagged(torch.Tensor):
    pass


def with_a_penalty(model, x):
    x = x.clone().requires_grad_()
    inputs = x, model[0].weight
    grads = torch.autograd.grad(model(x).sum(), inputs, create_graph=True)
    return sum(grad.square().sum() for grad in grads)


def checkpointed_penalty(model, x):
    result = checkpoint(model, x, use_reentrant=False).square().mean()
    return result * torch.autograd.grad(result, model[0].weight, retain_graph=True)[0].norm()


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x).square().mean()


USES = {
    "double backward": with_a_penalty,
    "checkpoint": checkpointed_penalty,
    "other hooks": offloaded,
    "vmap": lambda model, x: torch.func.vmap(model)(x).square().mean(),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1].square().mean(),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x).square().mean(),
    "subclass": lambda model, x: (
        model(x.as_subclass(Tagged)).square().mean().as_subclass(torch.Tensor)
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use", USES)
def test_the_fast_path_gives_way_to_whatever_else_is_going_on(use):
    (rule, optimizer), x = sgd_pair(), regression()["x"]
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard="params")
    state, _ = fs.train_step(lambda m, x: fs.Weighted(USES[use](m, x), 1))(state, x)
    plain.step(USES[use](plain.model, x))
    plain.check(state)
