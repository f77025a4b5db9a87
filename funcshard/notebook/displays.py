"""What a state, metrics and a plan show. All of it is known locally, so nothing communicates."""

from collections.abc import Collection, Mapping
from functools import singledispatch

import torch

from funcshard.display.outline import Entry, outline
from funcshard.display.report import Report, Row, Table, shorten
from funcshard.functional.messages import listing
from funcshard.state.config import Config
from funcshard.state.plan import Cost, Plan, cost_of
from funcshard.state.state import State
from funcshard.state.storage import Storage
from funcshard.step.metrics import Metrics

# Middle tones, which stand out on white and on black, and apart for colour-blind readers.
_BLUE, _ORANGE, _GREY = "#3b8edb", "#e69f00", "#8d959e"
_ROLES = {"trainable": _BLUE, "unused": _ORANGE, "frozen": _GREY}
_PARTS = {
    "weights": _BLUE,
    "frozen": _GREY,
    "gradients": "#d55e00",
    "masters": "#7fc8f0",
    "moments": "#1fa67a",
    "ema": "#cc79a7",
    "buffers": "#b5a642",
    "transport": "#8f7ad6",
}
_DTYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16"}
_DTYPES |= {torch.bfloat16: "bf16"}
_MOST_METRICS = 24


@singledispatch
def report(subject: object) -> Report:
    raise TypeError(f"A {type(subject).__name__} has no display.")


@report.register
def _of_state(state: State) -> Report:
    if (latest := state.latest()) is not state:
        advice = f"`state = state.latest()` gives its successor, which is at step {latest.step}."
        return Report("State", ["donated"], notes=[advice])
    origin, content = state._origin(stale_ok=True), state._content
    config = origin.config
    ranks, device = config.shard_group.world.size, config.shard_group.device
    facts = [
        f"step {origin.progress.step:,}",
        f"{_ranks(ranks)} on {device if ranks == 1 else device.type}",
        f"shard={config.shard!r}",
    ]
    if not isinstance(content, Storage):
        note = "It was rebuilt from leaves, and takes its own memory when it is first used."
        names = content.trees.trainable or ()
        return Report("State", facts, [_module_table(config, names, ())], [note])
    modules = _module_table(config, content.names, set(content.unused))
    memory = _memory_table("memory", {"per rank": cost_of(content, 1, 1)}, traffic=False)
    return Report("State", facts, [modules, memory])


@report.register
def _of_metrics(metrics: Metrics) -> Report:
    numbers = metrics.as_dict()
    for quiet, usual in {"skipped": 0, "unused": 0, "loss_scale": 1}.items():
        if numbers.get(quiet) == usual:
            del numbers[quiet]
    rows = [Row([name, _number(value)]) for name, value in numbers.items()]
    if len(rows) > _MOST_METRICS:
        rows[_MOST_METRICS:] = [Row([f"({len(rows) - _MOST_METRICS} more)", ""])]
    facts = ["skipped"] * metrics.skipped + [f"engine={metrics.engine!r}"] * bool(metrics.engine)
    notes = [f"Unused: {listing(map(shorten, metrics.unused), 3)}."] if metrics.unused else []
    return Report("Metrics", facts, [Table(["name", "value"], rows)], notes)


@report.register
def _of_plan(plan: Plan) -> Report:
    facts = [_ranks(plan.world_size), *[f"{plan.replicas} replicas"] * (plan.replicas > 1)]
    facts += [f"{_count(plan.trainable)} trainable", f"{_count(plan.frozen)} frozen"]
    notes = ["Per rank. Activations and gathered weights come on top."]
    notes += ["Traffic is what a rank sends in a step."] * (plan.world_size > 1)
    return Report("Plan", facts, [_memory_table("shard", plan.levels, traffic=True)], notes)


def _module_table(config: Config, trainable: Collection[str], unused: Collection[str]) -> Table:
    entries, trainable = [], set(trainable)
    for name, spec in config.specs.items():
        role = "unused" if name in unused else "trainable" if name in trainable else "frozen"
        dtype = spec.frozen if role == "frozen" else spec.compute
        short = _DTYPES.get(dtype, str(dtype).removeprefix("torch."))
        entries.append(Entry(name.split("."), spec.shape.numel(), role, short))
    nodes = outline(entries)
    whole = nodes[0][1].sizes
    roles = [role for role in _ROLES if role in whole]
    rows = [
        Row(
            [
                node.label if depth else type(config.slots.model).__name__,
                *(_count(node.sizes[role]) if role in node.sizes else "" for role in roles),
                " ".join(sorted(node.dtypes)),
            ],
            depth,
            [(_ROLES[role], node.sizes[role] / max(whole.total(), 1)) for role in roles],
        )
        for depth, node in nodes
    ]
    return Table(["module", *roles, "dtype"], rows, _ROLES)


def _memory_table(heading: str, costs: Mapping[str, Cost], traffic: bool) -> Table:
    parts = [part for part in _PARTS if any(cost.parts[part] for cost in costs.values())]
    offloaded = any(cost.host for cost in costs.values())
    totals = {"device": "on device", "host": "on host"} if offloaded else {"device": "total"}
    if traffic and any(cost.traffic for cost in costs.values()):
        totals["traffic"] = "traffic"
    largest = max(cost.device + cost.host for cost in costs.values())
    rows = [
        Row(
            [
                label,
                *(_bytes(cost.parts[part]) for part in parts),
                *(_bytes(getattr(cost, total)) for total in totals),
            ],
            bar=[(_PARTS[part], cost.parts[part] / largest) for part in parts],
        )
        for label, cost in costs.items()
    ]
    return Table([heading, *parts, *totals.values()], rows, _PARTS)


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count > 1)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"


def _count(count: int) -> str:
    return f"{count:,}" if count < 10_000 else _scaled(count, 1000, ["", "k", "M", "B", "T"])


def _bytes(count: int) -> str:
    return _scaled(count, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def _scaled(value: float, base: int, units: list[str]) -> str:
    """Three digits and a unit."""
    while value >= 999.5 and len(units) > 1:
        value, units = value / base, units[1:]
    return f"{value:.3g}{units[0]}"
