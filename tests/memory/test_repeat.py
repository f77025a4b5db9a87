"""A step that runs out of memory on any rank is repeated on all, with plain PyTorch's result."""

import random

import pytest
import torch
from torch import nn

import funcshard as fs
from tests.support.budgets import (
    ADAPTERS,
    BLOCK_BYTES,
    SMALL_UNITS,
    Shortage,
    loss,
    taken,
    tokens,
    tower,
    trained,
    warnings_logged,
)
from tests.support.device import assert_close, on_device
from tests.support.plain import Plain, adamw_pair, assert_identical, snapshot


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("options", [{}, {"shard": "params"}, {"offload": "weights"}], ids=str)
@pytest.mark.parametrize("when", [0, 2])
def test_the_result_is_plain_pytorchs_and_one_line_says_so(stage, options, when):
    model, (rule, optimizer) = tower(4), adamw_pair()
    plain, shortage = Plain(model, optimizer, ema=0.9), Shortage(model[2], stage)
    state = fs.init(model, rule, memory="1GB", ema=fs.EMA(0.9), **options, **SMALL_UNITS)
    step = fs.train_step(loss, microbatches=2, clip_norm=0.5)
    with warnings_logged() as lines:
        for number in range(4):
            if number == when:
                shortage.arm()
            batch = tokens(2 * fs.world_size(), seed=number)
            plain.step(loss(plain.model, batch), clip_norm=0.5)
            state = trained(state, step, [batch])
    plain.check(state)
    expected = f"Step {when} ran out of memory, and was repeated with all 4 blocks recomputed"
    assert [line.startswith(expected) for line in lines] == [True] * (fs.rank() == 0)
    assert when == 0 or state.plan.recomputed


def test_a_repeat_has_the_same_draws_buffers_and_loader():
    def run(fails):
        model = tower(4, dropout=0.2).append(nn.BatchNorm1d(16))
        error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
        shortage, generator = (
            Shortage(model[2], "backward", error),
            torch.Generator().manual_seed(0),
        )

        def noisy(model, x):
            return loss(model, x * random.random() + torch.randn(1, generator=generator).item())

        random.seed(0)
        state, step = fs.init(model, memory="1GB"), fs.train_step(noisy)
        for number in range(3):
            if fails and number == 1:
                shortage.arm()
            state, _ = step(state, fs.Microbatches(tokens(seed=seed) for seed in range(2)))
        assert shortage.left < 0
        return snapshot(state)

    assert_identical(run(fails=True), run(fails=False))


@pytest.mark.ranks(2)
def test_a_shortage_that_no_meter_sees_shrinks_the_microbatches_for_good():
    def fussy(model, x):
        seen.append(len(x))
        if len(x) > 2 and fs.rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss(model, x)

    seen, (rule, optimizer) = [], adamw_pair()
    plain, state = Plain(tower(2), optimizer), fs.init(tower(2), rule, memory="1GB")
    step = fs.train_step(fussy, microbatches="auto")
    for number in range(3):
        seen.clear()
        plain.step(loss(plain.model, batch := tokens(16, seed=number)))
        state = trained(state, step, [batch])
    assert seen == [2] * 4
    plain.check(state)


@pytest.mark.ranks(2)
def test_another_ranks_own_error_is_not_repeated():
    def failing(model, x):
        raise KeyError("label") if fs.rank() else torch.OutOfMemoryError("CUDA out of memory.")

    state = fs.init(tower(2), memory="1GB")
    with pytest.raises(KeyError, match="label"):
        fs.train_step(failing)(state, tokens())
    assert trained(state, fs.train_step(loss), [tokens()]).step == 1


@pytest.mark.parametrize("target", ["batch", "weight"])
def test_a_step_that_has_written_in_place_is_not_run_twice(target):
    def writing(model, x):
        with torch.no_grad():
            (x if target == "batch" else model[0].gain).mul_(2)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    state = fs.init(tower(2), memory="1GB")
    with pytest.raises(RuntimeError, match="would do so twice"):
        fs.train_step(writing)(state, on_device(tokens()))


@pytest.mark.ranks(1, 2)
def test_without_a_budget_the_error_names_it():
    model = tower(4)
    shortage = Shortage(model[2], "forward", torch.OutOfMemoryError("Out of memory."))
    shortage.arm()
    with pytest.raises(torch.OutOfMemoryError) as error:
        fs.train_step(loss, microbatches=2)(fs.init(model), tokens())
    assert "Out of memory. Pass memory='auto' to fs.init" in str(error.value)


@pytest.mark.ranks(1, 2)
def test_an_evaluation_and_the_halves_of_a_step_fit_themselves_too():
    expected, batch = tower(), tokens(32 * fs.world_size())
    state = fs.init(tower(), memory=9 * BLOCK_BYTES + taken(), **ADAPTERS, **SMALL_UNITS)
    (value := loss(expected, batch)).backward()
    metrics = fs.eval_step(loss, microbatches="auto")(state, fs.shard_batch(batch))
    _, grads = fs.value_and_grad(loss, microbatches="auto")(state, fs.shard_batch(batch))
    assert metrics.loss == pytest.approx(value.item(), rel=1e-5)
    assert_close(fs.gather(grads), {name: expected.get_parameter(name).grad for name in grads})
