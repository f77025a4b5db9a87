"""Reductions run under backward and gathers under forward, and neither overtakes the model."""

from unittest import mock

import pytest
import torch
from torch import nn

import funcshard as fs
from funcshard.distributed.all_gather import Arrivals
from funcshard.distributed.collectives import RankGroup
from funcshard.module import awaited
from funcshard.module.tracked import Tracked
from funcshard.runtime import device
from funcshard.state.full_weights import FullWeights
from funcshard.state.state import storage_of
from funcshard.step import reduce
from tests.support.hostile import LateStreams, Race, late_device, late_streams
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, snapshot
from tests.support.scenario import Scenario, play
from tests.support.torchscript import script

pytestmark = pytest.mark.cpu("a stand-in for streams")

X = torch.linspace(-1, 1, 64).view(4, 16)
WORK = [[(4, [0, 1, 2]), (3, [2, 2])]] * 2 + [[(0, []), (1, [0])], [(2, [2, 0]), (2, [1])]]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(8)))


def start(model=None, **options):
    awaited.seen_by_dynamo = False  # Tests share their processes.
    options = {"transport": "collective", "bucket_size": 256, **options}
    return fs.init(model or layers(), adamw_pair()[0], **options)


def backwards(model, x):
    """Runs the layers against the order of their names."""
    for layer in reversed(model):
        x = layer(x)
    return x.float().square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_ranks_on_different_routes_have_no_race(shard, transport):
    awaited.seen_by_dynamo = False
    options = {"shard": shard, "transport": transport, "bucket_size": 96}
    with late_streams(), mock.patch.object(reduce, "_BACKLOG", 2):
        play(Scenario(WORK, microbatches=2, clip_norm=0.1, options=options))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "missing", [(Arrivals, "wait"), (LateStreams, "join"), (reduce.Reducer, "_release")]
)
def test_a_planted_missing_wait_is_caught(missing):
    def dropped(self, *args, **kwargs):
        getattr(self, "_copying", []).clear()

    with pytest.raises(Race), late_streams(), mock.patch.object(*missing, dropped):
        state = start()
        for _ in range(2):
            state, _ = fs.train_step(backwards)(state, X)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("autodiff", ["func", "autograd"])
def test_weights_arrive_in_the_order_of_their_use_while_forward_runs(autodiff):
    def still_on_their_way(*_):
        busy.append([streams.is_busy_with(weight) for weight in weights])

    with late_streams() as streams:
        state, busy, weights = start(model := layers(), precision="bf16"), [], []
        step = fs.train_step(backwards, autodiff=autodiff)
        weights += [w for group in storage_of(state).groups for w in group.full_weights.values()]
        state, _ = step(state, X)
        for layer in model:
            layer.register_forward_hook(still_on_their_way)
        step(state, X)
    assert busy == [[True] * left + [False] * (8 - left) for left in reversed(range(8))]


@pytest.mark.ranks(2)
def test_backward_waits_for_no_reduction_and_two_are_in_flight():
    def start_counted(*args):
        in_flight.append(in_flight[-1] + 1)
        return begin(*args)

    def wait_counted(group, *works):
        in_flight.append(in_flight[-1] - len(works))
        wait(group, *works)

    def loss(model, x):
        x = x.clone().requires_grad_()
        x.register_hook(lambda _: at_the_end.extend([max(in_flight), waits.call_count - before]))
        result, before = backwards(model, x), waits.call_count
        return result

    wait, in_flight, at_the_end = RankGroup.wait, [0], []
    with late_streams() as streams, mock.patch.object(streams, "wait", wraps=streams.wait) as waits:
        state, step = start(precision="bf16"), fs.train_step(loss, autodiff="autograd")
        state, _ = step(state, X)
        begin = RankGroup._start  # The stand-in's.
        counted = mock.patch.multiple(RankGroup, _start=start_counted, wait=wait_counted)
        with counted, mock.patch.object(reduce, "_BACKLOG", 8):
            step(state, X)
    assert at_the_end[2:] == [2, 0]


def scripted_product(x: torch.Tensor, weight: torch.Tensor):
    return x @ weight


READERS = {
    "attribute": lambda model: model[0].weight.sum(),
    "parameters": lambda model: sum(param.sum() for param in model.parameters()),
    "state_dict": lambda model: model.state_dict()["0.weight"].sum(),
    "TorchScript": lambda model: script(scripted_product)(X, model[0].weight).mean(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reader", READERS)
def test_no_weight_is_read_early_wherever_it_is_read_from(reader):
    def loss(model, x, reads):
        return (READERS[reader](model) if reads else 0) * 0.1 + backwards(model, x)

    plain, step = Plain(layers(), adamw_pair()[1]), fs.train_step(loss, autodiff="autograd")
    with late_streams():
        state = start()
        for reads in (False, True, True):
            state, _ = step(state, X, reads)
        found = state
    for reads in (False, True, True):
        plain.step(loss(plain.model, X, reads))
    plain.check(found)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("whole", [False, True])
def test_nor_by_code_that_the_user_has_compiled(whole):
    """Dynamo stands aside under a dispatch mode, so here the graphs themselves look."""

    def backend(graph, inputs):
        def run(*tensors):
            weights = [t for t in tensors if isinstance(t, Tracked)]
            early.extend(map(streams.is_busy_with, weights))
            return graph(*tensors)

        return run

    def loss(model, x, compiles):
        if not compiles:
            return backwards(model, x)
        return compiled(model, x) if whole else backwards(model[1:], compiled(x))

    model, streams, early = layers(), LateStreams(), []
    compiled = torch.compile(backwards if whole else model[0], backend=backend)
    gather, step = FullWeights.gather, fs.train_step(loss, autodiff="autograd")

    def watched_gather(*args, **kwargs):
        with streams:
            gather(*args, **kwargs)

    with (
        mock.patch.object(device, "streams_of", lambda _: streams),
        mock.patch.object(FullWeights, "gather", watched_gather),
        late_device(),
    ):
        state = start(model)
        for compiles in (False, True, True):
            state, _ = step(state, X, compiles)
    assert early and not any(early)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scripted, self.rnn = script(nn.Linear(16, 16)), nn.GRU(16, 16)
        self.first = nn.Linear(16, 16)

    def forward(self, x):
        return self.scripted(self.rnn(self.first(x))[0]).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, {"remat": "first"}, {"offload": True}])
def test_nor_by_any_call_that_follows_a_step(options, tmp_path):
    def edit(state):
        with torch.no_grad():
            state.trainable["first.weight"].mul_(0.5)

    def alone(state):
        if fs.rank() == 0:
            with fs.bind(state) as model:
                model(X)

    def run():
        state, other, step = (
            start(Mixed(), **options),
            start(),
            fs.train_step(lambda m, x, *_: m(x)),
        )
        evaluate, teach = fs.eval_step(lambda m, x: m(x)), fs.train_step(lambda m, x, t: t(m(x)))
        uses = [alone, lambda s: evaluate(s, X), lambda s: teach(other.latest(), X, s)]
        uses += [edit, edit, fs.State.clone, fs.to_module, lambda s: fs.save(s, tmp_path)]
        for use in uses:
            state, _ = step(state, X)
            use(state)
        return snapshot(state)

    with late_streams():
        found = run()
    assert_identical(found, run())


@pytest.mark.ranks(2)
def test_a_leaf_that_the_user_holds_may_be_edited_straight_after_a_step():
    def run():
        state = start()
        leaf = state.trainable["0.weight"]
        for _ in range(2):
            state, _ = fs.train_step(backwards)(state, X)
            leaf.clamp_(-0.1, 0.1)

    with late_streams():
        run()
    gather = FullWeights.gather
    careless = mock.patch.object(FullWeights, "gather", lambda s, text, **_: gather(s, text, False))
    with pytest.raises(Race), late_streams(), careless:
        run()
