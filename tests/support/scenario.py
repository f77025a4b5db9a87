"""Random training scenarios, and the check that funcshard gives what plain PyTorch gives."""

from dataclasses import dataclass, field

import torch
from torch import nn

import funcshard as fs
from tests.support.device import assert_close
from tests.support.plain import Plain, adamw_pair, sgd_pair, snapshot


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width, bias=False)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Routed(nn.Module):
    """Runs its blocks in whatever order `route` says, between a tied embedding and head."""

    def __init__(self, width, hiddens, tied=True):
        super().__init__()
        self.embed = nn.Embedding(7, width)
        self.blocks = nn.ModuleList(Block(width, hidden) for hidden in hiddens)
        self.head = nn.Linear(width, 7)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, route):
        x = self.embed(tokens)
        for index in route:
            x = self.blocks[index](x)
        return self.head(x)


def routed_loss(model, batch, route):
    return nn.functional.cross_entropy(model(batch["tokens"], route), batch["labels"])


@dataclass
class Scenario:
    steps: list
    """For each step and rank: the number of examples, and the route through the blocks."""
    width: int = 5
    hiddens: tuple = (3, 16, 9)
    tied: bool = True
    frozen: frozenset = frozenset()
    """Positions in `named_parameters()`."""
    rule: str = "adamw"
    microbatches: int = 1
    clip_norm: float | None = None
    autodiff: str = "auto"
    compile: bool = False
    options: dict = field(default_factory=dict)
    """For `fs.init`."""


def play(scenario):
    """Run on every rank. Checks each step against plain PyTorch, and returns the final tensors."""
    torch.manual_seed(0)
    model = Routed(scenario.width, scenario.hiddens, scenario.tied)
    names = [name for name, _ in model.named_parameters()]
    trainable = [n for i, n in enumerate(names) if i not in scenario.frozen or n == "head.bias"]
    rule, make_optimizer = {"adamw": adamw_pair, "sgd": sgd_pair}[scenario.rule]()
    plain = Plain(model, make_optimizer, trainable=trainable, ema=0.8)
    state = fs.init(model, rule, trainable=trainable, ema=fs.EMA(0.8), **scenario.options)
    step = fs.train_step(
        routed_loss,
        microbatches=scenario.microbatches,
        clip_norm=scenario.clip_norm,
        autodiff=scenario.autodiff,
        compile=scenario.compile,
    )
    for work in scenario.steps:
        batches = [
            {"tokens": torch.randint(7, (n,)), "labels": torch.randint(7, (n,))} for n, _ in work
        ]
        state, metrics = step(state, batches[fs.rank()], work[fs.rank()][1])

        examples = sum(count for count, _ in work)
        assert metrics.skipped == (examples == 0)
        if examples:
            loss = sum(
                routed_loss(plain.model, batch, route) * count / examples
                for batch, (count, route) in zip(batches, work, strict=True)
                if count
            )
            norm = plain.step(loss, scenario.clip_norm)
            found, expected = (metrics.loss, metrics.grad_norm), (loss.item(), norm)
            assert_close(found, expected, rtol=1e-4, atol=1e-6)
            assert metrics.unused == plain.unused
    plain.check(state)
    assert state.step == len(scenario.steps)
    return snapshot(state)
