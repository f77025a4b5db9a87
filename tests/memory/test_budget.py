"""`memory=`: the budget holds, and the result is that of no budget."""

import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

import funcshard as fs
from funcshard.memory import budget
from funcshard.state.move import move
from funcshard.state.state import storage_of
from funcshard.step.fit import Fit
from tests.support.budgets import (
    ADAPTERS,
    BLOCK_BYTES,
    SMALL_UNITS,
    Block,
    loss,
    on_meta,
    peak,
    taken,
    tokens,
    tower,
    trained,
    warnings_logged,
    with_host,
)
from tests.support.device import ON_GPU, assert_close, on_device, on_host
from tests.support.plain import Plain, adamw_pair, assert_identical, snapshot


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("22GB", 22 * 10**9),
        (" 1.5 gib", 3 << 29),
        ("800M", 8 * 10**8),
        (2e9, 2 * 10**9),
        ("512", 512),
    ],
)
def test_sizes_are_read_as_people_write_them(given, size):
    assert budget.parse(given) == size
    assert size <= budget.parse(budget.as_option(size)) <= 1.01 * size


@pytest.mark.parametrize("given", ["lots", "22,5GB", "80%", 0.9, 0, -1, True, float("inf")])
def test_other_values_are_refused(given):
    with pytest.raises(ValueError, match="a size such as '22GB'"):
        fs.init(tower(), memory=given)


@pytest.mark.ranks(1, 2)
def test_with_room_to_spare_nothing_is_sharded_or_recomputed_and_no_bit_changes():
    def run(microbatches, **options):
        state = fs.init(tower(dropout=0.2), ema=fs.EMA(0.9), **options)
        step = fs.train_step(loss, microbatches=microbatches, clip_norm=0.1, autodiff="autograd")
        return trained(state, step, [tokens(seed=seed) for seed in range(3)])

    with warnings_logged() as lines:
        state = run("auto", memory="auto")
    assert_identical(snapshot(state), snapshot(run(1)))
    assert set(state.plan.places.values()) == {"whole"}
    assert (state.plan.recomputed, state.plan.microbatches, lines) == ([], 1, [])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("microbatches", [2, "auto"])
@pytest.mark.parametrize(("options", "blocks"), [(ADAPTERS, 11), ({}, 40)], ids=["lora", "full"])
def test_the_budget_holds_from_init_through_longer_batches_evaluation_and_saving(
    options, blocks, microbatches, tmp_path
):
    memory = (blocks if fs.world_size() == 1 else blocks * 0.85) * BLOCK_BYTES + taken()
    batches = [tokens(4 * fs.world_size(), length) for length in (16, 16, 16, 32, 24, 32)]
    with peak() as most:
        state = fs.init(on_meta(), memory=memory, ema=fs.EMA(0.9), **options, **SMALL_UNITS)
        most.leave_host()
        state = trained(state, fs.train_step(loss, microbatches=microbatches), batches)
        fs.eval_step(loss, weights="ema")(state, fs.Microbatches(iter([tokens(2), tokens(4, 32)])))
        with fs.bind(state, weights="ema") as model:
            model(on_device(tokens(1)))
        fs.save(state, tmp_path / "saved")
    assert 0.7 * memory < most.bytes <= memory
    assert state.plan.peak <= memory


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("options", [ADAPTERS, {}], ids=["lora", "full"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_placement_changes_a_bit(options, precision):
    """Longer and longer rows push the state from whole weights to the host."""
    batches = [tokens(fs.world_size(), length) for length in (2, 2, 40, 40, 72, 72)]
    options = {"ema": fs.EMA(0.9), "precision": precision, **options, **SMALL_UNITS}
    step = fs.train_step(loss, autodiff="autograd")
    expected = snapshot(trained(fs.init(tower(dropout=0.2), **options), step, batches))
    with with_host():
        state = fs.init(tower(dropout=0.2), memory="1GB", **options)
    storage, seen = storage_of(state), set()
    footprint = storage.footprint
    options = [o.placement for offload in (False, not ON_GPU) for o in footprint.options(offload)]
    for batch, placement in zip(
        batches, (options[at * len(options) // 7] for at in (0, 6, 2, 4, 1, 3)), strict=True
    ):
        with storage.collective_call("a move"):
            move(storage, placement, footprint.held(placement))
        with mock.patch.object(Fit, "_place"):
            state = trained(state, step, [batch])
        seen.update(storage.placement.homes)
    assert len(seen) == 2 + (fs.world_size() > 1) - (ON_GPU and not storage.frozen.tree)
    assert_identical(snapshot(state), expected)
    shown = {name: param.clone() for name, param in storage.model.slots.model.named_parameters()}
    assert_identical(shown, expected["trainable"] | expected["frozen"])


@pytest.mark.ranks(2)
def test_a_frozen_unit_that_fits_is_never_sent_again():
    def sent(blocks):
        memory = blocks * BLOCK_BYTES + taken()
        state = fs.init(tower(12), memory=memory, offload=False, **ADAPTERS, **SMALL_UNITS)
        step = fs.train_step(loss)
        state = trained(state, step, [tokens(2, 4)] * 3)
        sharded = sum(state.plan.places[f"{n}.up.weight"] == "sharded" for n in range(12))
        return sharded, fs.profile(step, state, tokens(1, 4)).bytes_sent / BLOCK_BYTES

    assert sent(15) == (0, pytest.approx(0, abs=0.1))
    sharded, blocks = sent(12)
    assert 2 < sharded < 12
    assert sharded - 1.1 < blocks < sharded + 0.1  # A half of each, in forward and in backward.


def test_only_as_many_blocks_are_recomputed_as_have_to_be():
    def recomputed(blocks):
        memory = blocks * BLOCK_BYTES + taken()
        state = fs.init(model := tower(), memory=memory, offload=False, **ADAPTERS)
        state = trained(state, step := fs.train_step(loss), [tokens()] * 3)
        with mock.patch.object(nn.Dropout, "forward", autospec=True, side_effect=lambda _, x: x):
            calls = []
            for name, block in model.named_children():
                block.up.register_forward_hook(lambda *_, name=name: calls.append(name))
            step(state, tokens())
        assert sorted(calls[6:]) == state.plan.recomputed
        return len(calls) - 6

    counts = list(map(recomputed, (9.5, 11, 13, 16)))
    assert counts[0] > counts[1] > counts[2] >= counts[3] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("options", "places", "recomputed"),
    [
        ({"shard": "params"}, {"sharded"}, 0),
        ({"offload": "weights"}, {"host"}, 0),
        ({"remat": "[01]"}, {"whole"}, 2),
    ],
)
def test_options_that_are_given_stay(options, places, recomputed):
    state = fs.init(tower(), memory="1GB", **options)
    plan = trained(state, fs.train_step(loss), [tokens()] * 2).plan
    assert (set(plan.places.values()), len(plan.recomputed)) == (places, recomputed)


def test_a_step_runs_though_torch_cannot_count_its_flops():
    def attended(model, x):
        query = model(x).unflatten(2, (4, -1)).transpose(1, 2)
        keys = query[:, :2]
        return nn.functional.scaled_dot_product_attention(query, keys, keys, enable_gqa=True).mean()

    step, refusing = fs.train_step(attended), mock.Mock(side_effect=AssertionError)
    expected = snapshot(trained(fs.init(tower(), precision="bf16"), step, [tokens()]))
    with mock.patch.dict(flop_registry, dict.fromkeys(flop_registry, refusing)):
        state = trained(fs.init(tower(), precision="bf16", memory="auto"), step, [tokens()])
    assert refusing.called
    assert_close(snapshot(state), expected)


def least_in(error):
    return re.search(r"The least that would is memory='(\w|\.)+'", str(error.value))[0].split("'")[
        1
    ]


@pytest.mark.ranks(1, 2)
def test_a_budget_that_nothing_fits_names_the_least_that_does():
    def start(memory):
        state = fs.init(tower(), memory=memory, offload=False, **ADAPTERS, **SMALL_UNITS)
        return state, fs.train_step(loss)

    taken()  # Or cuBLAS's workspaces would appear between two attempts.
    with pytest.raises(ValueError, match="activations come on top") as error:
        start(1000)
    state, step = start(least_in(error))
    with pytest.raises(torch.OutOfMemoryError, match="microbatches='auto'") as error:
        step(state, tokens(8))
    assert state.step == 0
    least = budget.parse(least_in(error))
    del state, error
    state, step = start(least)
    assert step(state, tokens(8))[0].step == 1
    del state
    state, step = start(least - 0.1 * (least - taken()))
    with pytest.raises(torch.OutOfMemoryError):
        step(state, tokens(8))


@pytest.mark.ranks(1, 2)
def test_the_optimizer_goes_to_the_host_only_when_nothing_else_helps():
    rule, optimizer = adamw_pair()
    plain, memory = Plain(tower(), optimizer), 33 * BLOCK_BYTES / fs.world_size() ** 0.6 + taken()
    with with_host():
        state = fs.init(tower(), rule, memory=memory, **SMALL_UNITS)
    step = fs.train_step(loss)
    for length, offload in (
        (4, False),
        (4, False),
        ({1: 256, 2: 128}[fs.world_size()], True),
        (4, True),
    ):
        batch = tokens(2 * fs.world_size(), length)
        plain.step(loss(plain.model, batch))
        state = trained(state, step, [batch])
        assert storage_of(state).offload == offload
    plain.check(state)


@pytest.mark.ranks(1, 2)
def test_a_resumed_run_keeps_its_microbatches_and_so_its_bits(tmp_path):
    batches = [tokens(8 * fs.world_size(), length, length) for length in (16, 12, 32, 8, 16)]
    memory = 10 * BLOCK_BYTES + taken()

    def start():
        state = fs.init(tower(dropout=0.2), memory=memory, **ADAPTERS, **SMALL_UNITS)
        return state, fs.train_step(loss, microbatches="auto")

    state, step = start()
    fs.save(state := trained(state, step, batches[:1]), tmp_path / "saved")
    expected = on_host(snapshot(state := trained(state, step, batches[1:])))
    assert state.plan.microbatches > 1
    del state, step
    state, step = start()
    with mock.patch.object(Fit, "_choose_capacity", side_effect=AssertionError):
        state = trained(fs.load(tmp_path / "saved", like=state, donate=True), step, batches[1:])
    assert_identical(snapshot(state), expected)


@pytest.mark.parametrize("flaw", ["in place", "torch.func"])
def test_blocks_that_cannot_be_recomputed_are_left_out(flaw):
    class Odd(nn.Linear):
        def forward(self, x):
            if flaw == "in place":
                return super().forward(x.relu_())
            return super().forward(x) + torch.func.grad(lambda x: x.sin().sum())(x)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), Odd(64, 64))
    rule, optimizer = adamw_pair()
    plain, state = Plain(model, optimizer), fs.init(model, rule, memory="1GB")
    plain.step(loss(plain.model, tokens()))
    plain.check(trained(state, fs.train_step(loss), [tokens()]))


def test_what_cannot_follow_a_budget_says_why():
    with pytest.raises(ValueError, match="needs a budget"):
        fs.train_step(loss, microbatches="auto")(fs.init(tower()), tokens())
    with pytest.raises(ValueError, match="could neither give way nor stream"):
        fs.train_step(loss, capture=True)(fs.init(tower(), memory="1GB"), tokens())


def test_a_compiled_step_is_measured_eagerly_and_then_keeps_its_bits():
    def run(**options):
        state = fs.init(tower(3), units=Block, **ADAPTERS, **options)
        step = fs.train_step(loss, compile=True, autodiff="autograd")
        return trained(state, step, [tokens(), tokens(seed=1)])

    eager = lambda graph, inputs: graph  # noqa: E731
    with mock.patch("funcshard.module.compiler.compile_graph", side_effect=eager) as compiled:
        state = run(memory=6 * BLOCK_BYTES + taken(), offload=False)
        assert compiled.called
        assert 0 < len(state.plan.recomputed) < 3
        assert_close(snapshot(state), snapshot(run()))
