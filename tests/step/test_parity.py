"""The one promise: any way of running a step gives what plain PyTorch gives on the whole batch."""

import dataclasses
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.device import TRANSPORTS
from tests.support.plain import LEVELS, assert_identical
from tests.support.pool import run_on
from tests.support.scenario import Scenario, play


@st.composite
def scenarios(draw, ranks):
    hiddens = draw(st.lists(st.sampled_from([1, 2, 3, 7, 16, 33]), min_size=1, max_size=4))
    route = st.lists(st.integers(0, len(hiddens) - 1), max_size=5)
    work = st.lists(st.tuples(st.integers(0, 5), route), min_size=ranks, max_size=ranks)
    shard = draw(st.sampled_from(LEVELS))
    remat = draw(st.sampled_from([False, False, "blocks.*"]))
    engines = ["autograd"] if shard == "params" or remat else ["func", "autograd"]
    return Scenario(
        steps=draw(st.lists(work, min_size=2, max_size=4)),
        width=draw(st.sampled_from([1, 3, 8, 16])),
        hiddens=tuple(hiddens),
        tied=draw(st.booleans()),
        frozen=draw(st.frozensets(st.integers(0, 4 * len(hiddens) + 1))),
        rule=draw(st.sampled_from(["adamw", "sgd"])),
        microbatches=draw(st.integers(1, 4)),
        clip_norm=draw(st.sampled_from([None, 0.1, 100.0])),
        autodiff=draw(st.sampled_from(engines)),
        options={
            "shard": shard,
            "remat": remat,
            "offload": draw(st.booleans()),
            "keep_gathered": draw(st.booleans()),
            "transport": draw(st.sampled_from(TRANSPORTS)),
            "bucket_size": draw(st.sampled_from([64, 256, None])),
        },
    )


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@settings(max_examples=int(os.environ.get("FUNCSHARD_EXAMPLES", 15)))
@given(data=st.data())
def test_weights_moments_and_ema_equal_plain_pytorch(ranks, data):
    first, *others = run_on(ranks, play, data.draw(scenarios(ranks)))
    for other in others:
        assert_identical(other, first)


@pytest.mark.parametrize("shard", LEVELS)
def test_repeats_and_transports_give_the_same_bits(shard):
    work = [(4, [0, 1, 2]), (3, [2, 2]), (5, [1, 0])]
    scenario = Scenario(steps=[work] * 3, microbatches=2, clip_norm=0.1)
    results = []
    for transport in ("peer", "peer", "collective"):
        options = {"shard": shard, "transport": transport, "bucket_size": 96}
        results.append(run_on(3, play, dataclasses.replace(scenario, options=options))[0])
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])
