"""Benchmarks as pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def draw(ratios: dict[str, np.ndarray], names: list[str], path: Path) -> None:
    """`ratios` has a row of quartiles for each contender, by workload."""
    figure = Figure(figsize=(2.5 + 3 * len(ratios), 1 + 0.27 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharey=True, squeeze=False)[0]
    colours = ["#2a78c2" if name.startswith("funcshard") else "#a8adb3" for name in names]
    for panel, (workload, quartiles) in zip(panels, ratios.items(), strict=True):
        low, median, high = quartiles.T
        bars = panel.barh(names, median, xerr=[median - low, high - median], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        panel.set(title=workload, xlabel=f"step time, times {names[0]}")
        panel.margins(x=0.15, y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
    print(f"\nThe chart is in {path}.")


def draw_sweeps(sweeps: dict[str, list[Any]], path: Path) -> None:
    """Each has the runs of `benchmarks.budget`. A line is the best that fits each size."""
    rows = 2 - len(sweeps) % 2
    figure = Figure(figsize=(4 * len(sweeps) / rows, 3 * rows), layout="constrained")
    panels = figure.subplots(rows, len(sweeps) // rows, squeeze=False).T.ravel()
    colours = {"funcshard": "#2a78c2", "FSDP2": "#d55e00", "DDP": "#6b7178"}
    for panel, (title, runs) in zip(panels, sweeps.items(), strict=True):
        end = max(run.memory or run.peak for run in runs) / 1e6
        for name, colour in colours.items():
            points = [(r.memory or r.peak, r.seconds) for r in runs if r.name.startswith(name)]
            sizes, seconds = np.array(sorted(points)).T
            panel.plot(sizes / 1e6, 1 / seconds, "o", color=colour, markersize=4, label=name)
            best = np.maximum.accumulate(1 / seconds)
            panel.step([*sizes / 1e6, end], [*best, best[-1]], where="post", color=colour)
        panel.set(title=title, xlabel="memory of a rank, MB", ylabel="steps a second", ylim=0)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)
    print(f"\nThe chart is in {path}.")
