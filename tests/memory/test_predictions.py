"""`fs.plan` with a step, against the peaks of real ones."""

import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support import trainers
from tests.support.budgets import (
    ADAPTERS,
    BLOCK_BYTES,
    loss,
    on_meta,
    peak,
    taken,
    tokens,
    tower,
    trained,
)

BUCKETS = {"bucket_size": 1 << 14}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("options", [ADAPTERS, {"precision": "bf16", "ema": fs.EMA(0.9)}], ids=str)
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_the_peak_is_within_a_tenth(options, remat, shard, microbatches):
    options, batch = {"remat": remat, **options, **BUCKETS}, tokens(8)
    step = fs.train_step(loss, microbatches=microbatches)
    plan = fs.plan(on_meta(), step=step, batch=batch, world_size=fs.world_size(), **options)
    before = 0.94 * taken()
    with peak() as most:
        state = fs.init(on_meta(), shard=shard, transport="collective", **options)
        most.leave_host()
        for _ in range(2):
            state, _ = step(state, batch.clone())
    assert plan.levels[shard].device == pytest.approx(most.bytes - before, rel=0.1)


@pytest.mark.cpu("the simulated GPU has no fused attention")
def test_a_model_that_reads_its_mask_and_its_loss_is_planned_on_meta():
    def step(model, batch):
        result = model(**batch, labels=batch["input_ids"]).loss
        return result, {"read": result.item()}

    batch = {"input_ids": torch.ones(8, 64, dtype=int), "attention_mask": torch.ones(8, 64).triu()}
    step = fs.train_step(step, autodiff="autograd")
    plan = fs.plan(on_meta(trainers.llama, lora=True), step=step, batch=batch)
    state = fs.init(trainers.llama(lora=True))
    measured = fs.profile(step, state, batch).peak_memory
    assert plan.levels["grads"].device == pytest.approx(measured, rel=0.1)


def test_a_model_larger_than_this_machine_is_planned_and_stays_as_it_was():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1 << 15, 1 << 15) for _ in range(16)))
    options = {"step": fs.train_step(loss, microbatches="auto"), "trainable": "*.bias"}
    plan = fs.plan(model, batch=torch.ones(16, 1 << 15), memory="24GB", **options)
    assert plan.fits and plan.chosen.peak <= 24e9 < plan.levels["params"].device
    assert (
        sorted(plan.chosen.places[f"{n}.weight"] for n in range(16))
        == ["host"] * 13 + ["whole"] * 3
    )
    assert "It fits: peak 20" in str(plan) and "background-color" in plan._repr_html_()
    assert all(param.is_meta for param in model.parameters())

    plan = fs.plan(model, batch=torch.ones(16, 1 << 15), memory="8GB", **options)
    assert not plan.fits and "The least that would is memory='9.1" in str(plan)


def test_it_says_what_a_real_state_then_chooses():
    options, step = {"offload": False, **ADAPTERS, **BUCKETS}, fs.train_step(loss)
    chosen = fs.plan(
        on_meta(), step=step, batch=tokens(), memory=11.5 * BLOCK_BYTES, **options
    ).chosen
    state = fs.init(tower(), memory=11 * BLOCK_BYTES + taken(), **options)
    state = trained(state, step, [tokens()] * 2)
    assert 0 < len(chosen.recomputed) < 6
    assert abs(len(chosen.recomputed) - len(state.plan.recomputed)) <= 1
    assert "of 6 blocks recomputed" in str(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": fs.train_step(loss)}, "both `step` and `batch`"),
        ({"step": loss, "batch": tokens()}, "what fs.train_step returns"),
        ({"memory": "auto"}, "no device to ask"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fs.plan(tower(), **options)
