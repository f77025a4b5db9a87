"""Random models, batch containers and calls give what plain PyTorch gives, or a stated refusal.

For a long search, set FUNCSHARD_EXAMPLES to the number of examples for each world size.
"""

import os
import tempfile
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcshard as fs
from tests.support.containers import CONTAINERS
from tests.support.device import TRANSPORTS, assert_close
from tests.support.layers import HOOKS, LAYERS, WIDTH, Dense, ExtraState
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, sgd_pair, snapshot
from tests.support.pool import run_on

ACTIONS = ["step", "halves", "own microbatches", "evaluate", "bind", "reload", "edit", "clone"]
MADE_IN_THE_LOSS = ["numpy", "Python values", "strings"]


@dataclass
class Case:
    layers: list
    order: list
    """Positions in `layers`. A layer that comes twice is in the model under two names."""
    ties: list
    frozen: frozenset
    hooks: dict
    """Like `frozen`, by position in `parameters()`."""
    container: str
    actions: list
    """Each has a route for every example of its batch."""
    rule: str
    step_options: dict
    options: dict


@st.composite
def cases(draw):
    layers = draw(st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=5))
    position, leaf = st.integers(0, len(layers) - 1), st.integers(0, 2 * len(layers) + 1)
    # Reentrant checkpointing calls a shared weight's hook once for each use, which funcshard does
    # not. Only a hook that is a mask gives the same either way.
    hooks = ["mask", "accumulated"] if "Reentrant" in layers else sorted(HOOKS)
    routes = st.lists(st.booleans(), min_size=1, max_size=7)
    actions = st.lists(st.tuples(st.sampled_from(ACTIONS), routes), min_size=1, max_size=5)
    return Case(
        layers=layers,
        order=draw(st.permutations([*range(len(layers)), *draw(st.lists(position, max_size=2))])),
        ties=draw(st.lists(st.tuples(position, position), max_size=2)),
        frozen=draw(st.frozensets(leaf)),
        hooks=draw(st.dictionaries(leaf, st.sampled_from(hooks), max_size=3)),
        container=draw(st.sampled_from(sorted(CONTAINERS))),
        actions=[*draw(actions), ("step", draw(routes))],
        rule=draw(st.sampled_from(["adamw", "sgd"])),
        step_options={
            "microbatches": draw(st.integers(1, 3)),
            "autodiff": draw(st.sampled_from(["auto", "autograd"])),
        },
        options={
            "shard": draw(st.sampled_from(LEVELS)),
            "remat": draw(st.sampled_from([False, False, False, "stack.*"])),
            "offload": draw(st.booleans()),
            "transport": draw(st.sampled_from(TRANSPORTS)),
            "bucket_size": draw(st.sampled_from([16, 64, None])),
        },
    )


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        layers = [LAYERS[name]() for name in case.layers]
        for first, second in case.ties:
            # One has no plain weight. The other would change it between two uses.
            if not {"Parametrised", "Clamping"} & {case.layers[first], case.layers[second]}:
                layers[second].weight = layers[first].weight
        self.stack = nn.ModuleList(layers[position] for position in case.order)
        for position, param in enumerate(self.parameters()):
            if position in case.frozen:
                param.requires_grad = False
            elif position in case.hooks and param.requires_grad:
                HOOKS[case.hooks[position]](param)
        self.head = Dense()

    def forward(self, x, route):
        for layer in self.stack:
            x = layer(x, route)
        return self.head(x, route)


class Run:
    """A state, and a plain model that is given the same calls."""

    def __init__(self, case, folder):
        self.case, self.folder = case, folder
        self.rule, optimizer = {"adamw": adamw_pair, "sgd": sgd_pair}[case.rule]()
        self.pack, self.read = CONTAINERS[case.container]
        self.plain = Plain(Model(case), optimizer, ema=0.8, copied=False)
        self.state = self.init()
        self.train = fs.train_step(self.loss, clip_norm=0.5, **case.step_options)
        self.differentiate = fs.value_and_grad(self.loss, **case.step_options)
        for model in (self.model, self.plain.model):
            for layer in model.modules():
                if isinstance(layer, ExtraState):
                    layer.gain = 1.5

    def init(self):
        self.model = Model(self.case)
        return fs.init(self.model, self.rule, ema=fs.EMA(0.8), **self.case.options)

    def loss(self, model, batch, moved=True):
        x, route, y = self.read(batch)
        if not moved or self.case.container in MADE_IN_THE_LOSS:
            x, route, y = (column.to(model.head.weight.device) for column in (x, route, y))
        return F.mse_loss(model(x, route), y)

    def step(self, columns, batch=None):
        batch = batch or fs.shard_batch(self.pack(*columns))
        self.state, metrics = self.train(self.state, batch)
        self.follow(columns, metrics.loss, metrics)

    def own_microbatches(self, columns):
        """Pairs of examples, dealt out in turn."""
        parts = list(zip(*(column.split(2) for column in columns), strict=True))
        mine = parts[fs.rank() :: fs.world_size()]
        self.step(columns, fs.Microbatches(self.pack(*part) for part in mine))

    def halves(self, columns):
        batch = fs.shard_batch(self.pack(*columns))
        (first, buffers), grads = self.differentiate(self.state, batch)
        self.state, second = fs.apply_gradients(self.state, grads, buffers=buffers, clip_norm=0.5)
        self.follow(columns, first.loss, second)

    def follow(self, columns, found, metrics):
        loss = self.loss(self.plain.model, self.pack(*columns))
        norm = self.plain.step(loss, clip_norm=0.5)
        assert_close((found, metrics.grad_norm), (loss.item(), norm), rtol=2e-4, atol=1e-6)
        assert metrics.unused == self.plain.unused

    def evaluate(self, columns):
        evaluate = fs.eval_step(self.loss, microbatches=self.case.step_options["microbatches"])
        self.compare(columns, evaluate(self.state, fs.shard_batch(self.pack(*columns))).loss)

    def bind(self, columns):
        with fs.bind(self.state) as model:
            found = self.loss(model, self.pack(*columns), moved=False).item()
        self.compare(columns, found)

    def compare(self, columns, found):
        with torch.no_grad():
            expected = self.loss(self.plain.model.eval(), self.pack(*columns)).item()
        self.plain.model.train()
        assert found == pytest.approx(expected, rel=2e-4)

    def reload(self, columns):
        fs.save(self.state, self.folder)
        self.state = fs.load(self.folder, like=self.init(), donate=len(columns[0]) > 3)

    def edit(self, columns):
        for tree in (self.state.trainable, self.plain.params):
            for leaf in list(tree.values())[:: len(columns[0])]:
                with torch.no_grad():
                    leaf[:3].mul_(0.9)

    def clone(self, columns):
        self.state = self.state.clone()


def play(case, folder):
    run, generator = Run(case, folder), torch.Generator().manual_seed(0)
    for action, route in case.actions:
        x, y = torch.randn(2, len(route), WIDTH, generator=generator)
        before = snapshot(run.state)
        try:
            getattr(run, action.replace(" ", "_"))((x, torch.tensor(route), y))
        except ValueError as error:
            # The guide lists the writes that several ranks cannot keep.
            if (
                "Clamping" not in case.layers
                or fs.world_size() == 1
                or "model wr" not in str(error)
            ):
                raise
            assert_identical(snapshot(run.state), before)
            return "refused"
    run.plain.check(run.state, rtol=1e-3, atol=2e-5, frozen_atol=1e-5 * ("Merging" in case.layers))
    return "matched"


@pytest.mark.parametrize("ranks", [1, 2, 3])
@settings(max_examples=int(os.environ.get("FUNCSHARD_EXAMPLES", 15)))
@given(case=cases())
def test_a_random_run_equals_plain_pytorch(ranks, case):
    with tempfile.TemporaryDirectory() as folder:
        assert len(set(run_on(ranks, play, case, folder))) == 1
