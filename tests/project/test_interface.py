"""Programs depend on these signatures. A change to `interface.txt` needs an upgrade step."""

import inspect
from pathlib import Path

import funcshard as fs
from funcshard.checkpoint.background import Saving
from funcshard.integrations import accelerate
from funcshard.integrations.lightning import Strategy
from funcshard.integrations.transformers import sharded
from funcshard.memory.choice import Choice
from funcshard.notebook.ranks import LiveRanks
from funcshard.optim.rule import Step
from funcshard.state.cost import Cost
from funcshard.step.profile import Profile

RETURNED = [fs.State, fs.Metrics, fs.Plan, Choice, Cost, Profile, Saving, LiveRanks, Step]
"""Users get these from funcshard, so their constructors are no part of the interface."""


def signature(function):
    def plain(parameter):
        default = parameter.default
        if isinstance(default, fs.optim.Rule):
            default = default.name
        elif inspect.isfunction(default):
            default = default.__name__
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(plain, inspect.signature(function).parameters.values())))


def describe(name, value):
    if value not in RETURNED:
        yield name + signature(value)
    if isinstance(value, type):
        for key in sorted({*vars(value), *inspect.get_annotations(value)}):
            if not key.startswith("_"):
                member = getattr(value, key, None)
                yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


def interface():
    public = {name: getattr(fs, name) for name in fs.__all__ if name != "optim"}
    public |= {f"optim.{name}": getattr(fs.optim, name) for name in fs.optim.__all__}
    public |= {"integrations.transformers.sharded": sharded}
    public |= {"integrations.accelerate.sharded": accelerate.sharded}
    public |= {kind.__name__: kind for kind in RETURNED}
    # The strategy's other members are Lightning's to call.
    own = [f"integrations.lightning.Strategy{signature(Strategy)}"]
    own += [f"integrations.lightning.Strategy.bind{signature(Strategy.bind)}"]
    return [line for name, value in public.items() for line in describe(name, value)] + own


def test_the_public_signatures_are_the_pinned_ones():
    current, pinned = (
        interface(),
        Path(__file__).with_name("interface.txt").read_text().splitlines(),
    )
    assert current == pinned
