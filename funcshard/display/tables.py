"""The tables that a state and a plan show, and how numbers are written in them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from funcshard.display.outline import Entry, outline
from funcshard.display.report import Row, Table
from funcshard.module.precision import LeafSpec

# Middle tones, which stand out on white and on black, and apart for colour-blind readers.
_BLUE, _ORANGE, _GREY = "#3b8edb", "#e69f00", "#8d959e"
_FREE = "#8d959e33"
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
    "activations": _ORANGE,
}
_BUDGET = {"weights": _BLUE, "frozen": _GREY, "optimizer": _PARTS["moments"]}
_BUDGET |= {"gathered": _PARTS["transport"], "step": _ORANGE, "other": _PARTS["buffers"]}
_DTYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16"}
_DTYPES |= {torch.bfloat16: "bf16"}


def module_table(
    title: str, specs: Mapping[str, LeafSpec], trainable: Collection[str], unused: Collection[str]
) -> Table:
    entries, trainable = [], set(trainable)
    for name, spec in specs.items():
        role = "unused" if name in unused else "trainable" if name in trainable else "frozen"
        dtype = spec.frozen if role == "frozen" else spec.compute
        short = _DTYPES.get(dtype, str(dtype).removeprefix("torch."))
        entries.append(Entry(name.split("."), spec.elements, role, short))
    nodes = outline(entries)
    whole = nodes[0][1].sizes
    roles = [role for role in _ROLES if role in whole]
    rows = [
        Row(
            [
                node.label if depth else title,
                *(format_count(node.sizes[role]) if role in node.sizes else "" for role in roles),
                " ".join(sorted(node.dtypes)),
            ],
            depth,
            [(_ROLES[role], node.sizes[role] / max(whole.total(), 1)) for role in roles],
        )
        for depth, node in nodes
    ]
    return Table(["module", *roles, "dtype"], rows, _ROLES)


def memory_table(heading: str, costs: Mapping[str, Any], traffic: bool) -> Table:
    """A row for each `Cost`."""
    parts = [part for part in _PARTS if any(cost.parts.get(part) for cost in costs.values())]
    offloaded = any(cost.host for cost in costs.values())
    totals = {"device": "on device", "host": "on host"} if offloaded else {"device": "total"}
    if traffic and any(cost.traffic for cost in costs.values()):
        totals["traffic"] = "traffic"
    largest = max(cost.device + cost.host for cost in costs.values())
    rows = [
        Row(
            [
                label,
                *(format_bytes(cost.parts[part]) for part in parts),
                *(format_bytes(getattr(cost, total)) for total in totals),
            ],
            bar=[(_PARTS[part], cost.parts[part] / largest) for part in parts],
        )
        for label, cost in costs.items()
    ]
    return Table([heading, *parts, *totals.values()], rows, _PARTS)


def budget_table(parts: Mapping[str, int], memory: int) -> Table:
    """What is on the device at a step's peak. The bar is full at the budget."""
    sizes = {part: size for part, size in parts.items() if size}
    whole = max(memory, peak := sum(sizes.values()))
    bar = [(_BUDGET[part], size / whole) for part, size in sizes.items()]
    cells = map(format_bytes, [*sizes.values(), peak, memory])
    return Table(
        ["on device", *sizes, "peak", "budget"],
        [Row(["", *cells], bar=[*bar, (_FREE, 1 - peak / whole)])],
        _BUDGET,
    )


def format_ranks(count: int) -> str:
    return f"{count} rank{'s' * (count > 1)}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"


def format_count(count: int) -> str:
    return f"{count:,}" if count < 10_000 else _scaled(count, 1000, ["", "k", "M", "B", "T"])


def format_bytes(count: int) -> str:
    return _scaled(count, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def _scaled(value: float, base: int, units: list[str]) -> str:
    """Three digits and a unit."""
    while value >= 999.5 and len(units) > 1:
        value, units = value / base, units[1:]
    return f"{value:.3g}{units[0]}"
