"""On a GPU or in Triton's interpreter, the kernels equal their twins, and those plain PyTorch."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from funcshard.ops.backend import INTERPRETER_BLOCK as BLOCK
from tests.support.device import ON_GPU
from tests.support.interpreter import interpreted
from tests.support.kernel_checks import (
    DTYPES,
    Leaf,
    check_casts,
    check_reduce,
    check_rows,
    check_update,
)

pytest.importorskip("triton")

lengths = st.sampled_from([0, 1, 5, 16, 48, 100, BLOCK, BLOCK + 1, 2 * BLOCK + 16, 2 * BLOCK + 7])
leaves = st.builds(
    Leaf,
    length=lengths,
    gap=st.sampled_from([0, 0, 16, 3]),
    count=st.sampled_from([1, 0, 2, 1000]),
    maximize=st.booleans(),
    coupled=st.booleans(),
    lr=st.sampled_from([0.01, 0.1, 0.0]),
    beta1=st.sampled_from([0.9, 0.3, 0.0]),
    beta2=st.sampled_from([0.999, 0.5]),
    eps=st.sampled_from([1e-8, 0.1]),
    weight_decay=st.sampled_from([0.0, 0.1]),
)


@pytest.fixture(scope="module")
def run():
    if ON_GPU:
        yield lambda check, *args: check(*args, device="cuda")
    else:
        with interpreted(1) as run:
            yield run


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=12)
@given(
    size=lengths,
    weights=st.lists(st.sampled_from([1.0, 0.0, 0.3, 7.0]), max_size=18),
    accumulate=st.booleans(),
)
@example(size=BLOCK + 1, weights=[0.3, 0.0, 7.0] * 6, accumulate=False)
@example(size=100, weights=[], accumulate=True)
@example(size=100, weights=[], accumulate=False)
def test_reduce_is_a_weighted_sum(run, dtype, size, weights, accumulate):
    run(check_reduce, dtype, size, weights, accumulate)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=12)
@given(
    leaves=st.lists(leaves, min_size=1, max_size=4),
    destinations=st.sampled_from([1, 0, 2, 9]),
    adamw=st.sampled_from([True, True, False, "skipped"]),
    decay=st.sampled_from([0.9, None, 0.0, 1.0, 0.3]),
)
@example(
    leaves=[Leaf(32), Leaf(2 * BLOCK), Leaf(16, count=0), Leaf(7, count=3), Leaf(BLOCK + 16)],
    destinations=2,
    adamw=True,
    decay=0.0,
)
@example(leaves=[Leaf(32), Leaf(5, count=0)], destinations=1, adamw=True, decay=1.0)
@example(leaves=[Leaf(32), Leaf(16, gap=3), Leaf(5)], destinations=1, adamw=True, decay=0.9)
@example(leaves=[Leaf(32), Leaf(5, gap=3)], destinations=1, adamw="skipped", decay=0.0)
def test_update_is_adamw_then_ema_then_a_cast(run, dtype, leaves, destinations, adamw, decay):
    run(check_update, dtype, leaves, destinations, adamw, decay)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_casts_are_bit_exact(run, dtype):
    run(check_casts, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 3, 24])
def test_any_number_of_rows_is_summed_or_averaged_in_one_launch(run, dtype, rows):
    run(check_rows, dtype, BLOCK + 1, ([0.3, 0.0, 7.0] * 8)[:rows])
