"""The schedule: a warm step meets a fixed number of times, and any path stays right."""

import itertools
import json
import random
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import funcshard as fs
from funcshard.distributed import schedule
from funcshard.distributed.schedule import Schedule
from funcshard.distributed.world import connect
from funcshard.formats import manifest
from funcshard.state.state import storage_of
from funcshard.step import weights as bound_weights
from tests.support.device import DEVICE, assert_close
from tests.support.hosts import on_hosts
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot
from tests.support.pool import run_on
from tests.support.scenario import Block, Routed, Scenario, play, routed_loss

BATCH = {"tokens": torch.arange(6), "labels": torch.arange(6)}

every_level = pytest.mark.parametrize("shard", LEVELS)
both_transports = pytest.mark.parametrize("transport", ["peer", "collective"])


def routed(depth=6, rule=None, **options):
    torch.manual_seed(0)
    model = Routed(8, [16] * depth)
    model.register_buffer("table", torch.ones(3))
    options = {"bucket_size": 256, "units": Block, "transport": "collective", **options}
    return fs.init(model, rule or fs.optim.adamw(), **options)


@contextmanager
def counted():
    """Yields a function that gives the rounds and the transfers so far."""
    channel = connect().channel
    rounds, transfers = channel.rounds, channel.transfers
    yield lambda: (channel.rounds - rounds, channel.transfers - transfers)


def cost(step, state, *args):
    with counted() as counts:
        state, _ = step(state, *args)
    return state, *counts()


@pytest.mark.ranks(3)
@every_level
@both_transports
@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_warm_step_meets_once_a_microbatch_and_twice_more(shard, transport, microbatches):
    step = fs.train_step(routed_loss, microbatches=microbatches, clip_norm=1.0)
    for depth, rule in [(2, fs.optim.adamw()), (12, fs.optim.sgd(0.1))]:
        state = routed(depth, rule, shard=shard, transport=transport, ema=fs.EMA(0.9))
        state, cold, _ = cost(step, state, BATCH, range(depth))
        state, warm, _ = cost(step, state, BATCH, range(depth))
        assert cold > warm == (3 if shard == "optimizer" else microbatches + 2)


@pytest.mark.ranks(4)
@every_level
def test_so_it_does_across_hosts_and_on_a_mesh(shard):
    def loss(model, batch):
        return routed_loss(model, batch, range(6)), {f"a long name {n}": n for n in range(20)}

    with on_hosts(0, 0, 1, 1):
        for mesh in (None, init_device_mesh(DEVICE, (2, 2))):
            state, step = routed(shard=shard, mesh=mesh), fs.train_step(loss)
            assert cost(step, step(state, BATCH)[0], BATCH)[1] == 3
        many = fs.Microbatches([BATCH] * 17)  # Only the last has much to tell.
        assert cost(step, step(state.latest(), many)[0], many)[1] == (
            3 if shard == "optimizer" else 19
        )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_ranks_that_skip_blocks_or_have_no_data_cost_no_meeting(shard):
    step, draws = fs.train_step(routed_loss), random.Random(fs.rank())
    state, _ = step(routed(shard=shard), BATCH, range(6))
    for number in range(6):
        route = [block for block in range(6) if draws.random() < 0.6]
        batch = None if number % 3 == fs.rank() else BATCH
        state, rounds, _ = cost(step, state, batch, route)
        assert rounds == 3


@pytest.mark.ranks(2)
def test_a_new_path_is_learned_and_an_old_one_is_forgotten():
    step, ahead, back = fs.train_step(routed_loss), range(6), [4, 2, 0]
    state, _ = step(routed(shard="params"), BATCH, ahead)
    state, rounds, _ = cost(step, state, BATCH, back)
    assert rounds > 3
    for route in (back, ahead, back if fs.rank() else ahead):
        state, rounds, both = cost(step, state, BATCH, route)
        assert rounds == 3
    for _ in range(2 * schedule._PATIENCE):
        state, rounds, transfers = cost(step, state, BATCH, back)
    alone = cost(step, step(routed(shard="params"), BATCH, back)[0], BATCH, back)[2]
    assert rounds == 3 and transfers <= alone + 2 < both


@pytest.mark.ranks(2)
def test_an_evaluation_a_teacher_and_the_halves_of_a_step_have_schedules_too():
    def distil(model, batch, teacher, route):
        return routed_loss(model, batch, route) + routed_loss(teacher, batch, route)

    def calls(depth):
        state, teacher, route = (
            routed(depth, shard="params"),
            routed(depth, shard="params"),
            range(depth),
        )
        for _ in range(2):
            with counted() as counts:
                fs.eval_step(routed_loss)(state, BATCH, route)
                state, _ = fs.train_step(distil)(state, BATCH, teacher, route)
                _, grads = fs.value_and_grad(routed_loss)(state, BATCH, route)
                state, _ = fs.apply_gradients(state, grads)
        return counts()[0]

    assert calls(2) == calls(10)


@pytest.mark.ranks(3)
@every_level
@both_transports
@pytest.mark.parametrize("place", ["batch", "forward", "backward", "loader"])
def test_a_rank_that_fails_in_a_warm_step_is_the_cause_and_nothing_is_lost(shard, transport, place):
    def fail(here):
        if armed and here == place and fs.rank() == 1:
            raise KeyError(place)

    def loss(model, batch):
        hidden = model[:2](batch["x"])
        fail("forward")
        hidden.register_hook(lambda _: fail("backward"))
        return (model[2:](hidden) - batch["y"]).square().mean()

    def loader():
        yield regression()
        fail("loader")
        yield regression()

    (rule, optimizer), armed = sgd_pair(), False
    plain, step = Plain(mlp(), optimizer), fs.train_step(loss)
    state = fs.init(mlp(), rule, shard=shard, transport=transport, bucket_size=48)
    state, _ = step(state, fs.Microbatches(loader()))
    armed, bad = True, place == "batch" and fs.rank() == 1
    with pytest.raises((KeyError, TypeError), match="rank 1 failed"):
        step(state, [fs.Microbatches([])] if bad else fs.Microbatches(loader()))
    armed = False
    state, _ = step(state, fs.Microbatches(loader()))
    for _ in range(2):
        plain.step(mse(plain.model, regression()))
    plain.check(state)


@pytest.mark.ranks(2)
def test_so_is_one_that_has_no_memory_for_the_average_in_a_warm_evaluation():
    state, evaluate = (
        routed(shard="params", ema=fs.EMA(0.9)),
        fs.eval_step(routed_loss, weights="ema"),
    )
    expected = evaluate(state, BATCH, range(6)).loss
    full = mock.patch.object(bound_weights, "FlatShard", side_effect=torch.OutOfMemoryError)
    with (
        full if fs.rank() else nullcontext(),
        pytest.raises(torch.OutOfMemoryError, match="rank 1"),
    ):
        evaluate(state, BATCH, range(6))
    assert evaluate(state, BATCH, range(6)).loss == expected


@pytest.mark.ranks(2)
def test_a_call_inside_a_loss_function_costs_no_wasted_transfer_for_long():
    def loss(model, batch):
        return routed_loss(model, batch, range(6)) * fs.gather(other.trainable)["weight"].sum()

    state, other, step = routed(shard="params"), fs.init(nn.Linear(2, 2)), fs.train_step(loss)
    state, _, first = cost(step, state, BATCH)
    for _ in range(3):
        state, _, transfers = cost(step, state, BATCH)
    assert transfers <= first + 4  # Without a schedule it guesses, and may prefetch in vain.


def wander(state, steps):
    """Each rank has its own path in each step."""
    for number in steps:
        draws = random.Random(10 * number + fs.rank())
        route = draws.sample(range(6), draws.randint(2, 6))
        state, _ = fs.train_step(routed_loss, microbatches=2)(state, BATCH, route)
    return state


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_a_resumed_or_cloned_run_sums_in_the_same_order(shard, tmp_path):
    state = wander(routed(shard=shard), range(3))
    fs.save(state, tmp_path)
    clone = state.clone()
    for _ in range(2):  # Neither may teach the state anything that a step would use.
        fs.value_and_grad(routed_loss)(state, BATCH, [5, 0, 3][fs.rank() :])
        fs.eval_step(routed_loss)(state, BATCH, [1, 0])
    expected = snapshot(wander(state, range(3, 6)))
    for other in (clone, fs.load(tmp_path, like=routed(shard=shard))):
        assert_identical(snapshot(wander(other, range(3, 6))), expected)


@pytest.mark.ranks(2)
def test_a_stored_schedule_that_does_not_fit_is_harmless_or_refused(tmp_path):
    def rewrite(text):
        if fs.rank() == 0:
            fields = json.loads((tmp_path / manifest.NAME).read_text())
            fields["schedules"] = dict.fromkeys(fields["schedules"], text)
            fields["crc32"] = manifest.checksum(fields)
            (tmp_path / manifest.NAME).write_text(json.dumps(fields))
        dist.barrier()

    state = wander(routed(shard="params"), [0])
    fs.save(state, tmp_path)
    rewrite("reduce:999 gather7:0 reduce:2 gather0:3")
    loaded = wander(fs.load(tmp_path, like=state), [1])
    assert_close(fs.gather(loaded.trainable), fs.gather(wander(state, [1]).trainable))
    rewrite("reduce:-1")
    with pytest.raises(ValueError, match=r"damaged.*bad schedule"):
        fs.load(tmp_path, like=loaded)


@st.composite
def wanderings(draw, ranks):
    """A few paths, which ranks come back to, so that the schedule is by turns right and wrong."""
    paths = draw(st.lists(st.lists(st.integers(0, 4), max_size=7), min_size=2, max_size=4))
    work = st.tuples(st.sampled_from([0, 1, 3, 4]), st.sampled_from(paths))
    steps = st.lists(st.lists(work, min_size=ranks, max_size=ranks), min_size=4, max_size=8)
    options = {
        "shard": draw(st.sampled_from(["optimizer", "grads", "params", "params"])),
        "remat": draw(st.sampled_from([False, False, "blocks.*"])),
        "keep_gathered": draw(st.sampled_from([False, False, True])),
        "transport": draw(st.sampled_from(["peer", "collective", "collective"])),
        "bucket_size": draw(st.sampled_from([64, 256])),
        "units": "blocks.*",
    }
    frozen, microbatches = draw(st.frozensets(st.integers(0, 21))), draw(st.integers(1, 3))
    hiddens = 3, 16, 9, 33, 7
    return Scenario(draw(steps), 8, hiddens, True, frozen, "sgd", microbatches, options=options)


def play_impatiently(scenario):
    with mock.patch.object(schedule, "_PATIENCE", 3):
        return play(scenario)


@pytest.mark.parametrize("ranks", [2, 3])
@settings(max_examples=10)
@given(data=st.data())
def test_paths_that_change_from_step_to_step_equal_plain_pytorch(ranks, data):
    first, *others = run_on(ranks, play_impatiently, data.draw(wanderings(ranks)))
    for other in others:
        assert_identical(other, first)


def follow(plan, path):
    """What a rank does with `plan`. Returns its report and its trace."""
    plan.rewind()
    for request in path:
        distance = plan.distance(request)
        for left in reversed(range(distance or 0)):
            plan.advance(needed=not left)
        while distance is None and plan.upcoming():
            plan.advance(needed=False)
        if distance is None:
            plan.record(request, missed=True)
    return *plan.report(), plan.trace()


PATHS = st.lists(st.tuples(st.sampled_from(["a", "b"]), st.integers(0, 5)), max_size=12)


@given(st.lists(st.tuples(PATHS, PATHS), max_size=12))
def test_the_list_learns_the_last_paths_and_stays_short(passes):
    plan = Schedule("", {"a": 6, "b": 6})
    for paths in passes:
        missed, masks, traces = zip(*(follow(plan, path) for path in paths), strict=True)
        plan.learn(masks, traces if any(missed) else ())
        assert not any(follow(plan, path)[0] for path in paths)
        assert len(schedule.parse(plan.text)) <= 2 * (12 + 12)


def test_a_state_keeps_only_its_latest_schedules():
    kept = {}
    for number in itertools.chain(range(20), [12]):
        kept = schedule.with_latest(kept, {str(number): "reduce:0", "empty": ""})
    assert list(kept) == [*map(str, range(13, 20)), "12"]


@pytest.mark.ranks(2)
def test_ranks_with_different_loss_functions_share_a_schedule():
    def even(model, batch):
        return routed_loss(model, batch, [0, 2, 4])

    def odd(model, batch):
        return routed_loss(model, batch, [1, 3, 5])

    step = fs.train_step([even, odd][fs.rank()])
    state, rounds, _ = cost(step, step(routed(shard="params"), BATCH)[0], BATCH)
    assert rounds == 3
    assert len(storage_of(state).schedules) == 1


@pytest.mark.ranks(2)
@every_level
@pytest.mark.parametrize("mask", [[1] * 7, [1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0, 0]])
def test_gradient_that_crosses_ranks_has_the_weight_of_the_rank_that_it_came_from(shard, mask):
    def loss(model, batch, total=differentiable.all_reduce):
        hidden = model[0](batch["x"])
        sums = total(torch.cat([hidden.sum(0), hidden.new_tensor([len(hidden)])]))
        errors = (model[1:](hidden - sums[:-1] / sums[-1]) - batch["y"]).square().mean(1)
        count = batch["mask"].sum()
        return fs.Weighted((errors * batch["mask"]).sum() / count.clamp(min=1), count)

    (rule, optimizer), batch = sgd_pair(), regression(len(mask)) | {"mask": torch.tensor(mask)}
    plain, state = Plain(mlp(), optimizer), fs.init(mlp(), rule, shard=shard, bucket_size=48)
    for _ in range(2):
        state, _ = fs.train_step(loss)(state, fs.shard_batch(batch))
        plain.step(loss(plain.model, batch, torch.clone).mean)
    plain.check(state)
